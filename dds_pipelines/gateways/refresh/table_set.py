"""The tables of one run. One that fails is stopped, and the others go on."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from dds_pipelines.core.errors import Cancelled, DdsError, Unreachable
from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.refresh.report import Report, SliceResult
from dds_pipelines.gateways.refresh.table_sync import Group, TableSync, Unit
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.staging.state import StagingState

log = logging.getLogger(__name__)


class TableSet:
    """A run's tables with the latest facts about each, the slices chosen, and what has failed."""

    def __init__(
        self,
        state: StagingState,
        report: Report,
        read_at: datetime,
        selection: Selection,
        again: set[Unit],
    ) -> None:
        """`read_at` lies before the source was opened. `again` replaces the selection's slices."""
        self.state, self.report, self.read_at, self.selection = state, report, read_at, selection
        self._is_again = bool(again)
        # The units that are chosen whatever the selection says.
        self.added = again
        # The tenants whose slices may be loaded although the selection leaves them out.
        self._further_tenants = {unit.key.tenant for unit in again}
        self._syncs: dict[str, TableSync] = {}
        # All that the source has, chosen or not.
        self._tables: Sequence[Table] = ()
        # Tables that were stopped or could not be read, with the reason.
        self.table_errors: dict[str, str] = {}
        # By group of tables and tenant (None for all): what no slice may be loaded without.
        self.blocked: dict[tuple[Group, str | None], str] = {}

    @property
    def syncs(self) -> list[TableSync]:
        """The latest facts about each table that is not stopped."""
        return list(self._syncs.values())

    def remaining(self) -> Iterator[TableSync]:
        """The tables, without those that are stopped on the way."""
        return (self._syncs[name] for name in list(self._syncs) if name in self._syncs)

    def update(self, sync: TableSync, **facts: Any) -> TableSync:
        """Replace what is known of the table, and return the new value."""
        name = sync.table.name
        self._syncs[name] = replace(self._syncs[name], **facts)
        return self._syncs[name]

    def for_each(self, step: Callable[[TableSync], None]) -> None:
        """Apply the step to each table, and stop those for which it fails."""
        for sync in self.remaining():
            try:
                step(sync)
            except (Cancelled, Unreachable):
                raise
            except DdsError as error:
                self.stop(sync, error)

    def has_tenant(self, tenant: str | None) -> bool:
        return self.selection.has_tenant(tenant) or tenant in self._further_tenants

    def is_chosen(self, sync: TableSync, key: TenantYear) -> bool:
        is_selected = not self._is_again and sync.is_chosen(key, self.selection)
        return is_selected or (Unit(sync.group, key) in self.added and sync.is_asked_for(key))

    @property
    def covers_all(self) -> bool:
        """Whether a chosen tenant that no scan has met is surely not in the source."""
        return (
            len(self._syncs) == len(self._tables)
            and not self.table_errors
            and self.selection.year_bounds is None
            and all(map(self.selection.has_tenant, self._further_tenants))
        )

    def joined_to(self, name: str) -> frozenset[str]:
        """The tables that a chain of `via` joins, in either direction, links to the table."""
        names = {table.name for table in self._tables}
        joins = [{table.name, *table.parents} & names for table in self._tables if table.parents]
        joined = {name}
        while more := {n for join in joins if join & joined for n in join} - joined:
            joined |= more
        return frozenset(joined - {name})

    def block(self, sync: TableSync, tenant: str | None, error: DdsError) -> None:
        """Keep the tenant, or all, from loading in each table that commits with this one."""
        place = sync.table.name + (f", tenant {tenant}" if tenant else "")
        message = self.table_errors[sync.table.name] = self.report.error(place, error)
        self.blocked.setdefault((sync.group, tenant), message)

    def block_on(self, sync: TableSync, tenant: str | None) -> str | None:
        return self.blocked.get((sync.group, None)) or self.blocked.get((sync.group, tenant))

    def stop(self, sync: TableSync, error: DdsError) -> None:
        """Leave the table out, and those that are joined to it, or headers would lack lines."""
        name = sync.table.name
        message = self.report.error(f"{name} is stopped", error)
        self._leave_out(sync, message)
        joined = self.joined_to(name)
        for other in (other for other in self.syncs if other.table.name in joined):
            reason = f"{other.table.name} waits for {name}, to which it is joined."
            log.error("%s", reason)
            self._leave_out(other, f"{reason} {message}")

    def _leave_out(self, sync: TableSync, message: str) -> None:
        name = sync.table.name
        self._syncs.pop(name, None)
        self.table_errors[name] = message
        owner = self.state.tables(name).get(name)
        if owner is None or owner.gateway != self.state.gateway:
            return
        stored = self.state.slices(name)
        keys = [key for key in stored if self.is_chosen(sync, key) and not stored[key].is_empty]
        self.report.add(
            SliceResult(name, k, stored[k].staged_rows, "failed", message) for k in keys
        )
        # They were not compared, so they have not passed.
        self.state.doubt((name, key, self.read_at) for key in keys)

    def doubt(self, table: str, is_gone: Callable[[TenantYear], bool]) -> None:
        """Have what has vanished compared anew, since it may come back with other rows."""
        keys = filter(is_gone, self.state.slices(table))
        self.state.doubt((table, key, self.read_at) for key in keys)
