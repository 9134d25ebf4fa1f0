"""Compares source and staging. A refresh is planned from that, and an inventory stores it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

from dds_pipelines.core.errors import (
    Cancelled,
    DdsError,
    UsageError,
    suggest,
)
from dds_pipelines.gateways.config.privacy import ColumnRules
from dds_pipelines.gateways.config.selection import ALL, TenantYear
from dds_pipelines.gateways.config.tenants import with_keys
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.checks import warm_up
from dds_pipelines.gateways.refresh.counting import counting
from dds_pipelines.gateways.refresh.guards.tenants import TenantGuard
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.refresh.scan_log import log_scan
from dds_pipelines.gateways.refresh.spill_file import SpillFile
from dds_pipelines.gateways.refresh.table_set import TableSet
from dds_pipelines.gateways.refresh.table_sync import (
    Group,
    TableSync,
    Unit,
    group_of,
    table_sync_of,
)
from dds_pipelines.gateways.sources.base import Source
from dds_pipelines.gateways.sources.model import Found, Table, TableUnfit, Tenant, is_exact_number
from dds_pipelines.gateways.staging.drift import located_writes
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.gateways.staging.state import ReadOnlyState, StagingState


def _check_names(gateway: Gateway, request: RefreshRequest, tables: Sequence[Table]) -> None:
    datasets = {table.dataset for table in tables} | set(gateway.spec.datasets)
    for kind, given, known in (
        ("dataset", {*request.select.datasets, *request.select.exclude_datasets}, datasets),
        ("table", set(request.accept_loss), {table.name for table in tables}),
    ):
        for name in given - {*ALL, *known}:
            raise UsageError(f'There is no {kind} "{name}". {suggest(name, known)}')


def _as_stored(sync: TableSync) -> dict[TenantYear, Totals]:
    return {
        key: Totals(stored.staged_rows, stored.loaded_sums)
        for key, stored in sync.stored.items()
        if stored.staged_rows and sync.is_chosen(key, sync.reach)
    }


class Comparison(TableSet):
    """Gathers the facts about each table from the source and from staging."""

    def __init__(
        self,
        gateway: Gateway,
        source: Source,
        state: StagingState,
        file: SpillFile,
        report: Report,
        request: RefreshRequest,
        check_cancelled: Callable[[], None],
        read_at: datetime,
        again: Collection[Unit] = (),
    ) -> None:
        selection = gateway.selection(request.select, request.only)
        super().__init__(state, report, read_at, selection, set(again))
        self.gateway, self.source, self.request = gateway, source, request
        self._file, self._check_cancelled = file, check_cancelled
        # What the gateway's file chooses.
        self.standing = selection
        self.is_dry_run = isinstance(state, ReadOnlyState)
        self.kept_tenants: set[str] = set()
        self._stored_tables = state.tables()
        self._named: Sequence[Tenant] = ()
        self._trusts_state = False

    def choose(self) -> None:
        """List the source's tables, and claim those that the request covers."""
        request, self._named = self.request, self.source.named_tenants()
        known = [*self._named, *self.state.tenants()]
        selection = self.gateway.selection(with_keys(request.select, known), request.only)
        starts = {tenant.key: tenant.year_start for tenant in self._named if tenant.year_start}
        self.selection = replace(selection, starts=starts | selection.starts)
        self.standing = replace(
            self.selection, select=with_keys(self.gateway.spec.select, known), only=None
        )
        tables = self._tables = self.source.tables()
        _check_names(self.gateway, request, tables)
        if not self.is_dry_run:
            self.gateway.remember_tables(tables)
        self._note_vanished_tables()
        groups = {unit.group for unit in self.added}
        stored = self._stored_tables
        self._syncs = {
            table.name: table_sync_of(
                self.gateway,
                table,
                self._file,
                self.selection,
                stored.get(table.name),
                request.force,
            )
            for table in tables
            if self.selection.has_dataset(table.dataset)
            and table.name in (request.tables or [table.name])
            and (not groups or group_of(table.name, table.by_tenant, table.by_year) in groups)
        }
        for sync in self.syncs:
            if sync.table.error:
                self.stop(sync, sync.table.error)
        self.for_each(self._claim)

    def keep_shape(self, sync: TableSync) -> None:
        table, stored = sync.table, self._stored_tables.get(sync.table.name)
        if stored is None or (stored.by_tenant, stored.by_year) == (table.by_tenant, table.by_year):
            return
        if any(known.staged_rows for known in self.state.slices(table.name).values()):
            raise TableUnfit(
                f"{table.name} is now split by tenant and year in another way than its staged "
                "rows. Load it anew with `--truncate`, or restore its config."
            )
        self.state.reshape(table)

    def must_read(self) -> bool:
        """Whether rows will be read, whatever the comparison finds."""
        return any(
            sync.table.name not in self._stored_tables or self.source.lacks_evidence(sync.table)
            for sync in self.syncs
        )

    def compare(self, *, trusts_state: bool = False) -> None:
        """Count and sum the slices on both sides, and choose those that the run covers.

        With `trusts_state`, a table that has key ranges and that nobody else has written to is not
        counted in staging, which would take as long as all the rest of a night's run.
        """
        self._trusts_state = trusts_state
        target, schema = self.state.target, self.gateway.schema
        with located_writes(target, schema, list(self._syncs), undo=self.is_dry_run):
            for name, sync in list(self._syncs.items()):
                damaged = frozenset(self.state.damaged(name))
                stored = self.update(sync, stored=self.state.slices(name), damaged=damaged).stored
                sync.spill.is_first = not any(known.loaded_at for known in stored.values())
        if trusts_state and not self.is_dry_run and any(map(self._is_trusted, self.syncs)):
            warm_up()
        vanished = self.state.vanished_tenants()
        self._set_reach(vanished)
        with self._counting(self.syncs):
            for sync in self.remaining():
                self.ask_source(sync)
        met = [*map(Tenant, self.present_tenants()), *self._named]
        tenants = TenantGuard(self.gateway, self.source, self, met)
        tenants.check_year_starts()
        self.kept_tenants = tenants.keep_vanished(vanished)
        vanished -= self.present_tenants()
        for sync in self.syncs:
            self._add_resliced(sync, vanished)
        for sync in self.syncs:
            self.choose_slices(sync)

    @contextmanager
    def _counting(self, syncs: Sequence[TableSync]) -> Iterator[None]:
        trusted = {sync.table.name: _as_stored(sync) for sync in syncs if self._is_trusted(sync)}
        others = [sync for sync in syncs if sync.table.name not in trusted]
        with counting(self.gateway, self._check_cancelled, others) as counts:
            yield
        counts |= trusted
        for name in counts.keys() & self._syncs.keys():
            self.update(self._syncs[name], staged=counts[name])

    def _is_trusted(self, sync: TableSync) -> bool:
        has_ranges = any(stored.has_ranges for stored in sync.stored.values())
        # A table that someone has dropped shows no damage until it has been created anew.
        return self._trusts_state and has_ranges and not (sync.damaged or sync.column_changes)

    def find_patches(self, sync: TableSync, keys: Collection[TenantYear]) -> TableSync:
        """Ask for the key ranges of these slices, and compare them with the stored ones."""
        table, found = sync.table, {k: sync.found[k] for k in keys if sync.in_source(k).span}
        # A second read takes all rows, since it may be the stored ranges that did not fit.
        may_patch = not self._is_again and self.request.truncate is None
        intact = {k: sync.stored[k] for k in found if may_patch and sync.may_patch(k)}
        if (stored := self._stored_tables.get(table.name)) and stored.vanished_columns:
            # A patch is merged, which would empty those columns. A whole slice can prove identical.
            intact = {key: known for key, known in intact.items() if not sync.is_closed(key)}
        earlier = self.state.key_ranges(table.name, intact) if intact else {}
        ranges = self.source.key_ranges(table, found, earlier) if found and table.key else {}
        patches = {
            key: patch
            for key in ranges.keys() & earlier.keys()
            if (patch := ranges[key].patch_since(earlier[key]))
            and is_exact_number(sync.spill.staged_types[patch.column])
        }
        ranges |= {key: old for key, old in sync.ranges.items() if key not in keys}
        patches |= {key: old for key, old in sync.patches.items() if key not in keys}
        return self.update(sync, ranges=ranges, patches=patches)

    def _take_scan(self, sync: TableSync, found: Mapping[TenantYear, Found]) -> TableSync:
        unreadable = frozenset(key.tenant for key, entry in found.items() if entry.error)
        readable = {key: entry for key, entry in found.items() if not entry.error}
        return self.update(sync, has_answered=True, unreadable=unreadable, found=readable)

    def ask_source(self, sync: TableSync) -> None:
        try:
            found = self.source.scan(sync.table, sync.reach, sync.spill)
        except Cancelled:
            raise
        except TableUnfit as error:
            self.stop(sync, error)
            return
        except DdsError as error:
            self._check_cancelled()
            self.block(sync, None, error)
            return
        self._check_cancelled()
        for key, entry in found.items():
            if entry.error and self.has_tenant(key.tenant):
                self.block(sync, key.tenant, entry.error)
        self._take_scan(sync, found)

    def scan_again(self) -> dict[str, set[TenantYear]]:
        """By table, the chosen slices that have changed in a source without a snapshot."""
        changed = {}
        for before in (s for s in self.remaining() if not self.source.has_snapshot(s.table)):
            self.ask_source(before)
            if now := self._syncs.get(name := before.table.name):
                chosen = self.choose_slices(now).chosen
                if keys := {key for key in chosen if before.found.get(key) != now.found.get(key)}:
                    changed[name] = keys
        return changed

    def choose_slices(self, sync: TableSync) -> TableSync:
        keys = (key for key in sync.known_keys() if key.tenant not in self.kept_tenants)
        return self.update(sync, chosen=frozenset(k for k in keys if self.is_chosen(sync, k)))

    def widen(self, sync: TableSync, *, to_all_tenants: bool) -> TableSync:
        """Scan the slices that are not chosen too. What fails there does not fail the run."""
        wide = sync.reach.widened(to_all_tenants=to_all_tenants)
        if wide == sync.reach or not self.source.narrows_scans or not sync.has_answered:
            return sync
        try:
            found = self.source.scan(sync.table, wide, sync.spill)
        except Cancelled:
            raise
        except DdsError:
            self._check_cancelled()
            return sync
        failed = {key.tenant for key, entry in found.items() if entry.error} - sync.unreadable
        if any(map(self.has_tenant, failed)):
            return sync
        return self._take_scan(self.update(sync, reach=wide), found)

    def add(self, units: Collection[Unit]) -> set[Unit]:
        """Choose these units too, as far as all their tables can be scanned, and return those."""
        groups: defaultdict[Group, list[TableSync]] = defaultdict(list)
        for sync in self.syncs:
            if keys := [unit.key for unit in units if unit.group == sync.group]:
                is_beyond = not all(sync.reach.has_tenant(key.tenant) for key in keys)
                groups[sync.group].append(self.widen(sync, to_all_tenants=is_beyond))
        new = {
            unit
            for unit in units
            if all(s.is_scanned(unit.key) for s in groups[unit.group] if s.is_asked_for(unit.key))
        }
        self.added |= new
        self._further_tenants |= {unit.key.tenant for unit in new}
        with self._counting([sync for group in {u.group for u in new} for sync in groups[group]]):
            pass
        for sync in self.syncs:
            self.choose_slices(sync)
        return new

    def present_tenants(self) -> set[str]:
        found = {key.tenant for sync in self.syncs for key in sync.found if key.tenant}
        return found | {tenant.key for tenant in self._named}

    def note(self) -> None:
        """Store what was found, for the inventory."""
        for sync in self.syncs:
            self.note_slices(sync, sync.known_keys())
            if memory := sync.spill.memory:
                self.state.update_table(sync.table.name, memory={sync.signature: memory})
        log_scan(self.state, self.gateway.schema, self.syncs, self.read_at)

    def note_slices(self, sync: TableSync, keys: Collection[TenantYear]) -> None:
        self.state.note_scan(
            (sync.table.name, key, news | {"scanned_at": self.read_at})
            for key in keys
            if sync.is_scanned(key)
            and key.tenant not in self.kept_tenants
            and not self.block_on(sync, key.tenant)
            and (news := sync.news(key))
        )

    def _set_reach(self, vanished: set[str]) -> None:
        """A table that is sliced anew is scanned whole, and so are the others of its units."""
        groups = {unit.group for unit in self.added}
        for sync in self.syncs:
            if tenants := {key.tenant for key in sync.resliced()} - vanished:
                self._further_tenants |= tenants
                groups.add(sync.group)
        for sync in self.syncs:
            is_whole = sync.group in groups
            if is_whole or not self.source.narrows_scans:
                to_all = is_whole or sync.has_tenant_column
                self.update(sync, reach=self.selection.widened(to_all_tenants=to_all))

    def _add_resliced(self, sync: TableSync, vanished: set[str]) -> None:
        resliced = {key for key in sync.resliced() if key.tenant not in vanished}
        tenants, is_all = (
            {k.tenant for k in resliced},
            any(map(sync.has_new_tenant_rule, resliced)),
        )
        self.added |= {
            Unit(sync.group, key)
            for key in (sync.known_keys() if resliced else ())
            if (key.tenant in tenants or (is_all and key.tenant not in vanished))
            and sync.is_chosen(key, sync.reach)
            and (key in resliced or sync.is_chosen(key, self.standing))
        }

    def _note_vanished_tables(self) -> None:
        gone = self._stored_tables.keys() - {table.name for table in self._tables}
        for name in sorted(filter(self.gateway.spec.would_take, gone)):
            stored = self._stored_tables[name]
            if stored.gateway != self.gateway.id or not self.source.lists_all_tables():
                continue
            self.state.update_table(
                name, vanished_at=stored.vanished_at or self.read_at, error=None
            )
            self.doubt(name, lambda key: True)
            if self.selection.has_dataset(stored.dataset) and not self.request.tables:
                self.report.warn(
                    f"The table {name} is no longer in the source. Its rows are kept. If it is "
                    "gone for good, list it under `exclude_tables`."
                )

    def _claim(self, sync: TableSync) -> None:
        table = sync.table
        self.state.claim_table(table, self.gateway.source_identity)
        stored = self._stored_tables.get(table.name)
        before = stored.source_columns if stored else []
        names = sorted({*(column.name for column in table.columns), *table.excluded_columns})
        if table.columns and names != before:
            if table.name not in self.request.accept_loss:
                ColumnRules.of(self.gateway.spec, table.name).check_new_columns(before, names)
            self.state.update_table(table.name, source_columns=names)
