"""What the SQL source needs of a database, whichever its dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from dds_pipelines.gateways.refresh.spill_file import TableSpill

if TYPE_CHECKING:
    import pyarrow as pa

Kind: TypeAlias = Literal[
    "integer", "decimal", "float", "text", "date", "timestamp", "instant", "other"
]


@dataclass(frozen=True)
class SourceColumn:
    """A column of a source database, and how it is read."""

    name: str
    # Its type in staging.
    sql_type: str
    # What it is in the source, as far as slicing and sums care.
    kind: Kind
    # The dialect's own note of how to read it.
    reading: str = ""
    # Whether its values decided the type.
    is_inferred: bool = False
    # Set for text that the database may compare loosely, such as without regard to case.
    collation: str = ""


@dataclass(frozen=True)
class Relation:
    """A table or view of a source database."""

    schema: str | None
    name: str
    columns: Sequence[SourceColumn]
    primary_key: Sequence[str] = ()
    has_snapshot: bool = True
    # Whether the database keeps a version of each row, as PostgreSQL does for real tables.
    has_row_versions: bool = False
    # The database's own number for it.
    number: int = 0
    # Whether other tables inherit from it, whose rows its primary key does not cover.
    has_heirs: bool = False
    # A column that the database itself changes on every write, such as a rowversion.
    version_column: str | None = None


@dataclass(frozen=True)
class Field:
    """A column within a query."""

    sql: str
    column: SourceColumn
    # Turns the source's values into the staged ones, for a hash or a declared type. Only `spill`
    # applies it.
    convert: "Callable[[pa.Array], pa.Array] | None" = None


@dataclass(frozen=True)
class Query:
    """All rows of some slices. `tenant` and `year` are expressions."""

    tenant: str | None
    year: str | None
    fields: Sequence[Field]
    source: str
    condition: str
    # The table under the alias t0.
    relation: Relation
    in_any_order: bool = False
    # Whether an index finds its few rows, so that walking the whole table would be slower.
    is_sparse: bool = False


class Database(ABC):
    """One connection, which reads from one snapshot wherever the database has them."""

    check_cancelled: Callable[[], None]
    default_schema: str | None = None
    count = "COUNT(*)"
    # A table of one row, to join a condition to.
    one_row = "(SELECT 1 AS dds_one)"
    # Whether its systems write 1753-01-01 for no date.
    has_blank_dates = False
    # Whether an instant loses the offset that it was written with.
    forgets_offsets = False
    # Whether `unpadded IN (texts)` finds at least the rows whose `tenant_text` is among them.
    compares_text_loosely = False
    # Whether config may spell a name in any letter case.
    ignores_case = False
    # Whether a checksum of all columns costs less than reading them.
    hashes_whole_rows = True
    # Fewer make a night's read smaller, and the evidence larger.
    rows_per_range = 64

    @abstractmethod
    def close(self) -> None: ...
    @abstractmethod
    def interrupt(self) -> None: ...
    @abstractmethod
    def rows(self, query: str) -> Sequence[Sequence[Any]]: ...
    @abstractmethod
    def schemas(self) -> Sequence[str]: ...
    @abstractmethod
    def table_names(self, schema: str | None) -> Sequence[str]:
        """Tables and views, without the partitions of tables."""

    @abstractmethod
    def describe(self, schema: str | None, name: str) -> Relation | None: ...
    @abstractmethod
    def foreign_keys(self, relation: Relation) -> list[tuple[str, dict[str, str]]]:
        """Each parent in the same schema, with this table's columns mapped to the parent's."""

    @abstractmethod
    def quote(self, name: str) -> str: ...
    @abstractmethod
    def literal(self, text: str) -> str: ...
    @abstractmethod
    def tenant_text(self, field: Field) -> str:
        """Text that compares exactly, and is NULL where empty."""

    @abstractmethod
    def fiscal_year(self, field: Field, start: str, zone: str | None) -> str:
        """Of a date, for years that start on MM-DD. NULL where it is no date."""

    @abstractmethod
    def leading_year(self, field: Field) -> str:
        """The number in the first four characters, or NULL."""

    @abstractmethod
    def exact_sum(self, field: Field) -> str | None:
        """None where the database cannot add the column up exactly."""

    @abstractmethod
    def spill(self, query: Query, spill: TableSpill) -> None: ...

    def tenant_group(self, field: Field) -> str:
        """What to group by, so that each `tenant_text` has one group. Numbers group faster."""
        return field.sql if field.column.kind == "integer" else self.tenant_text(field)

    def unpadded(self, field: Field) -> str:
        """The column under its own collation, without the spaces that `tenant_text` drops."""
        return field.sql

    def collated_literal(self, text: str, column: SourceColumn) -> str:
        """A literal that can be compared with the column."""
        return self.literal(text)

    def has_row_security(self, relation: Relation) -> bool:
        """Whether a policy decides which of its rows this login sees."""
        return False

    def row_version(self, alias: str) -> str:
        """An aggregate that changes whenever a row does. Only for `has_row_versions`."""
        raise NotImplementedError

    def checksum(self, fields: Sequence[Field]) -> str | None:
        """An aggregate: the exact sum of each row's hash of these fields. None if there is none.

        The hash must tell NULL from empty text, and notice values that have swapped places.
        """
        return None

    def staged_values(self, fields: Sequence[Field], types: Mapping[str, str]) -> list[str]:
        """The fields as staging would hold them, if the database is PostgreSQL too."""
        return []

    def quotient(self, value: str, divisor: int) -> str:
        """Of whole numbers, rounded towards zero."""
        return f"({value} / {divisor})"

    def identity(self, relations: Sequence[Relation]) -> object:
        """What changes when the relations' rows read differently although none was written."""
        return None

    def may_narrow_by(self, column: SourceColumn) -> bool:
        """Whether comparing the column with a date is right, so that an index can help."""
        return column.kind in ("date", "timestamp", "instant")

    def date_literal(self, day: date) -> str:
        return f"'{day:%Y%m%d}'"

    def hides_columns(self, relation: Relation) -> bool:
        """Whether the catalogue may leave out the columns that this login cannot read."""
        return False

    def concat(self, texts: Sequence[str]) -> str:
        return f"({' || '.join(texts)})"

    def substring(self, text: str, start: int, length: int) -> str:
        return f"SUBSTR({text}, {start}, {length})"

    def is_before(self, field: Field, time: datetime) -> str:
        return f"{field.sql} < '{time:%Y-%m-%d %H:%M:%S}'"

    def filtered(self, relation: Relation, condition: str) -> str:
        """For FROM: the rows that fit, as t0. Tables that are joined later do not shadow names."""
        return f"{self.name_of(relation)} t0 JOIN {self.one_row} w0 ON {condition}"

    def name_of(self, relation: Relation) -> str:
        return ".".join(self.quote(name) for name in (relation.schema, relation.name) if name)
