"""What passes between a source and the engine."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import MAX_PREC, Context, Decimal
from typing import Any, TypeAlias

from dds_pipelines.core.errors import DdsError, PermanentError, suggest
from dds_pipelines.gateways.config.table_spec import TableSpec
from dds_pipelines.tabular.columns import Column

# NaN and the infinities are text, so that a sum always equals itself.
Sum: TypeAlias = Decimal | str
EXACT = Context(prec=MAX_PREC, traps=[])


class TableUnfit(PermanentError):
    """A table does not fit its config or its staging table, and stays so until someone acts."""


@dataclass(frozen=True)
class SqlColumn:
    """A column whose staged type is given as a PostgreSQL type."""

    name: str
    # As PostgreSQL's `format_type` writes it.
    sql_type: str
    # Whether its values decided the type, so that other values may give another.
    is_inferred: bool = False


AnyColumn: TypeAlias = Column | SqlColumn


@dataclass(frozen=True)
class Table:
    """A source table, and how it is split into slices."""

    name: str
    dataset: str
    # Both: a slice per tenant and fiscal year. Neither: one slice, shared by all.
    by_tenant: bool = True
    by_year: bool = True
    columns: Sequence[AnyColumn] = ()
    spec: TableSpec = field(default_factory=TableSpec.model_construct)
    # Stops this table alone.
    error: DdsError | None = None
    # The tables that its rows reach by `via`, nearest first.
    parents: Sequence[str] = ()
    # Columns that no two of its rows share. `_tenant` and `_fiscal_year` may be among them.
    key: Sequence[str] = ()
    # Columns that every write changes, such as a rowversion. They hold no data of the books.
    version_columns: Sequence[str] = ()
    # Each name or pattern under `hash_columns`, with a digest of the key.
    hash_rules: Mapping[str, str] = field(default_factory=dict)
    # The source's columns that `exclude_columns` keeps out of `columns`.
    excluded_columns: Collection[str] = ()

    @property
    def summed(self) -> list[str]:
        """The columns whose sums are compared."""
        named = self.spec.sums
        if named is None:
            named = tuple(c.name for c in self.columns if _is_decimal(c.sql_type))
        return list(dict.fromkeys([*named, *self.spec.balanced]))

    def check_columns(self) -> None:
        types = {column.name: column.sql_type for column in self.columns}
        for name in sorted(self.spec.exact):
            if name not in types:
                error = TableUnfit(f'{self.name} has no column "{name}". {suggest(name, types)}')
                # The names may be the first row of a file that has no header.
                error.shows_data = True
                raise error
            if not is_exact_number(types[name]):
                raise TableUnfit(
                    f'The column "{name}" of {self.name} is {types[name]}, not a number. '
                    "Take it out of `sums`, `decimals` and `balance`."
                )


def is_exact_number(sql_type: str) -> bool:
    """Whether the type is an integer or a decimal, whose sums are exact."""
    return _is_decimal(sql_type) or sql_type in ("smallint", "integer", "bigint")


def _is_decimal(sql_type: str) -> bool:
    return sql_type.startswith("numeric") and not sql_type.endswith("]")


def as_sum(value: Any) -> Sum:
    """A sum in comparable form. NULL counts as zero."""
    number = Decimal(value or 0)
    return number if number.is_finite() else str(number)


@dataclass(frozen=True)
class Tenant:
    """A company or client whose rows the source keeps apart."""

    key: str
    name: str = ""
    years: Sequence[int] = ()
    # Further names by which a user may choose it.
    aliases: Sequence[str] = ()
    # MM-DD on which its latest fiscal year began. It decides which year is `current`.
    year_start: str | None = None

    def is_meant_by(self, written: str) -> bool:
        names = filter(None, (self.key, self.name, *self.aliases))
        return _loosely(written) in map(_loosely, names)


def _loosely(name: str) -> str:
    """Without case, outer blanks and leading zeros, and as Navision writes it in a table's name."""
    return re.sub(r"""[."\\/'%\[\]]""", "_", name.strip().lstrip("0").casefold())


@dataclass(frozen=True, slots=True)
class Found:
    """What a source says about a slice before it is read."""

    rows: int | None = None
    sums: Mapping[str, Sum] = field(default_factory=dict)
    # Evidence that cannot miss a change.
    fingerprint: str | None = None
    error: DdsError | None = None
    # The lowest and the highest value of the column by which the slice has key ranges.
    span: tuple[int, int] | None = None
    # The sum of the rows' hashes as staging would compute it, if that was asked for.
    digest: int | None = None
