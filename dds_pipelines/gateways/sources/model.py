"""What passes between a source and the engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError, PermanentError, suggest
from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.config.spec import GatewaySpec, TableSpec
from dds_pipelines.storage.connections import Connection, connect
from dds_pipelines.tabular.columns import Column

if TYPE_CHECKING:
    from dds_pipelines.gateways.refresh.spill_file import TableSpill

# NaN and the infinities are text, so that a sum always equals itself.
Sum: TypeAlias = Decimal | str


class TableUnfit(PermanentError):
    """A table does not fit its config or its staging table, and stays so until someone acts."""


@dataclass(frozen=True)
class SqlColumn:
    name: str
    # As PostgreSQL's `format_type` spells it.
    sql_type: str
    # Whether its values decided the type, so that other values may give another.
    is_inferred: bool = False


AnyColumn: TypeAlias = Column | SqlColumn


@dataclass(frozen=True)
class Table:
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
    # Columns that no two of its rows share. `_tenant` is among them if tenants have own tables.
    key: Sequence[str] = ()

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
    return _is_decimal(sql_type) or sql_type in ("smallint", "integer", "bigint")


def _is_decimal(sql_type: str) -> bool:
    return sql_type.startswith("numeric") and not sql_type.endswith("]")


def as_sum(value: Any) -> Sum:
    number = Decimal(value or 0)
    return number if number.is_finite() else str(number)


@dataclass(frozen=True)
class Tenant:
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
    """Without case, outer blanks and leading zeros, and as Navision spells it in a table's name."""
    return re.sub(r"""[."\\/'%\[\]]""", "_", name.strip().lstrip("0").casefold())


@dataclass(frozen=True, slots=True)
class Found:
    """What a source says about a slice before it is read."""

    rows: int | None = None
    sums: Mapping[str, Sum] = field(default_factory=dict)
    # Evidence that cannot miss a change.
    fingerprint: str | None = None
    error: DdsError | None = None


@dataclass(frozen=True)
class Context:
    home: ProjectFolder
    spec: GatewaySpec
    # How messages name the gateway's file.
    file: str
    # Logged, counted and mailed. It may quote data.
    warn: Callable[[str], None]
    # Raises once the run is cancelled. Call it while waiting; the engine calls it for each batch.
    check_cancelled: Callable[[], None]
    # Those that earlier runs have met.
    known_tenants: Callable[[], Sequence[Tenant]] = tuple

    @property
    def timezone(self) -> str:
        return self.spec.timezone or self.home.settings.timezone

    @property
    def chosen_timezone(self) -> str | None:
        """None where nobody chose one, so that a source's own zone can stand in."""
        return self.spec.timezone or (self.timezone if self.timezone != "UTC" else None)

    def year_start(self, tenant: str | None) -> str:
        return self.spec.tenants.fiscal_year_starts.get(tenant or "", self.spec.fiscal_year_start)


def connect_to_target(project_folder: ProjectFolder, spec: GatewaySpec) -> Connection:
    return (
        connect(spec.target.url.get_secret_value()) if spec.target.url else project_folder.connect()
    )


class Source(ABC):
    """A source as the engine sees it. Write a `Connector` instead, unless the source is SQL."""

    # Whether a survey leaves out the years that are not chosen. It can then be repeated.
    narrows_surveys = False

    @abstractmethod
    def tables(self) -> Sequence[Table]: ...

    def lists_all_tables(self) -> bool:
        """False if a part of the source could not be asked, so that a table may only seem gone."""
        return True

    @abstractmethod
    def tenants(self) -> Sequence[Tenant]:
        """All of them. It may have to read every table, so the engine seldom asks."""

    def named_tenants(self) -> Sequence[Tenant]:
        """Those that are known without reading the tables."""
        return ()

    @abstractmethod
    def survey(
        self, table: Table, selection: Selection, spill: "TableSpill"
    ) -> dict[TenantYear, Found]:
        """At least the chosen slices. A tenant that cannot be read has an error under any year."""

    @abstractmethod
    def extract(self, table: Table, keys: Collection[TenantYear], spill: "TableSpill") -> None:
        """Put these slices into the spool, and tell it of each that fails."""

    def has_snapshot(self, table: Table) -> bool:
        """If not, the engine surveys again after reading, and reads again what has changed."""
        return True

    def lacks_evidence(self, table: Table) -> bool:
        """Whether it is known before any survey that only reading can show a change."""
        return False

    def interrupt(self) -> None:  # noqa: B027
        """Called from another thread when the run is cancelled."""

    def close(self) -> None:  # noqa: B027
        """Called once nothing more will be read."""
