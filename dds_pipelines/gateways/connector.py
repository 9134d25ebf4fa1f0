"""The interface of a connector: it lists tenants and years, and yields typed batches.

Inventory, slices, atomic load, drift, checks and log are the engine's. To add a kind of source,
subclass `GatewaySpec` with a `source` model whose `kind` names it, and return the connector from
`open`. Raise a DdsError for whatever users can mend: it fails only the slices concerned.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.config.table_spec import TableSpec
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import Table, Tenant
from dds_pipelines.tabular.columns import Column

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = [
    "IN_ROWS",
    "Column",
    "Connector",
    "Context",
    "GatewaySpec",
    "Piece",
    "Rows",
    "Table",
    "TableSpec",
    "Tenant",
]


class InRows(Enum):
    """Marks a piece whose rows tell their own tenant or year."""

    IN_ROWS = "in rows"


IN_ROWS = InRows.IN_ROWS


@dataclass(frozen=True)
class Piece:
    """A part of a table that is read in one go, such as a file. A slice may have several.

    With IN_ROWS, the engine splits the rows by the tenant column, or by the table's date, year or
    period column. A date column of type text counts by the date that it starts with, in ISO
    8601 or as 31.01.2024.

    If a piece without a year fails in a table that has years, all that tenant's years are kept.
    """

    tenant: str | InRows | None = None
    year: int | InRows | None = None
    # Such as a hash of the file. While it stays the same, the piece is not read again.
    fingerprint: str | None = None
    # For the inventory, where the number is cheap to know. It is checked too.
    rows: int | None = None
    # The connector's own note of where to read.
    place: Any = None


@dataclass(frozen=True)
class Rows:
    """A batch. It may lack columns of its table, and may bring new ones."""

    # One for each column of `data`, in that order, and of the type that `Column.arrow_type` names.
    columns: Sequence[Column]
    data: "pa.RecordBatch"
    # How many rows the source says the whole piece has. Any batch may tell, an empty one too.
    expected_rows: int | None = None
    # The source's own zone. Unless users chose another, it gives an instant its fiscal year.
    timezone: str | None = None
    # For instants whose zone nobody knows: the dates as they were written, which then count.
    days: "pa.Array | None" = None


class Connector(ABC):
    """A kind of source. It is open for one run or inventory, and called from one thread."""

    # Above 1, so many threads call `read` at once, each for the pieces of other slices.
    threads = 1

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def tables(self) -> Sequence[Table]:
        """The tables, with the columns known beforehand. `spec.declared_tables()` is a start."""

    @abstractmethod
    def tenants(self) -> Sequence[Tenant]:
        """The tenants with their fiscal years. Those that only the rows tell may be missing."""

    @abstractmethod
    def read(self, table: Table, piece: Piece) -> Iterable[Rows]:
        """The rows of one piece, in batches."""

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterable[Piece]:
        """The table's pieces for the chosen `tenants`. By default there is one for each slice."""
        if not table.by_tenant:
            years = sorted({year for tenant in tenants for year in tenant.years})
            return [Piece(None, year) for year in years] if table.by_year else [Piece()]
        if not table.by_year:
            return [Piece(tenant.key) for tenant in tenants]
        return [Piece(tenant.key, year) for tenant in tenants for year in tenant.years]

    def close(self) -> None:  # noqa: B027
        """Release connections and files."""
