"""The interface between the engine and a source."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.refresh.key_ranges import KeyRanges, Patch
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.model import Found, Table, Tenant


class Source(ABC):
    """A source as the engine sees it. Write a `Connector` instead, unless the source is SQL."""

    # Whether a scan leaves out the years that are not chosen. It can then be repeated.
    narrows_scans = False

    @abstractmethod
    def tables(self) -> Sequence[Table]:
        """The tables that the gateway takes, with the columns that are known before reading."""

    def lists_all_tables(self) -> bool:
        """False if a part of the source could not be asked, so that a table may only seem gone."""
        return True

    @abstractmethod
    def tenants(self) -> Sequence[Tenant]:
        """All tenants. It may have to read every table, so the engine seldom asks."""

    def named_tenants(self) -> Sequence[Tenant]:
        """The tenants that are known without reading the tables."""
        return ()

    @abstractmethod
    def scan(
        self, table: Table, selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        """Count and sum at least the chosen slices. An unreadable tenant has an error as entry."""

    @abstractmethod
    def extract(self, table: Table, keys: Collection[TenantYear], spill: TableSpill) -> None:
        """Write these slices to the spill file, and record there each that fails."""

    def key_ranges(
        self,
        table: Table,
        found: Mapping[TenantYear, Found],
        earlier: Mapping[TenantYear, KeyRanges],
    ) -> dict[TenantYear, KeyRanges]:
        """Of those scanned slices that can have them, and comparable to the `earlier` ones."""
        return {}

    def extract_ranges(
        self, table: Table, patches: Mapping[TenantYear, Patch], spill: TableSpill
    ) -> None:
        """Like `extract`, for a part of each slice. Only for a source that has `key_ranges`."""
        raise NotImplementedError

    def has_snapshot(self, table: Table) -> bool:
        """Whether scan and read see the same rows. If not, the engine scans twice."""
        return True

    def lacks_evidence(self, table: Table) -> bool:
        """Whether it is known before any scan that only reading can show a change."""
        return False

    def interrupt(self) -> None:  # noqa: B027
        """Abort the running query. Another thread calls it when the run is cancelled."""

    def close(self) -> None:  # noqa: B027
        """Release connections and files."""
