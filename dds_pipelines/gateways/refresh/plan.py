"""Takes stock of source and target: the first half of a refresh, and all of an inventory."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime

from dds_pipelines.core.errors import (
    Cancelled,
    DdsError,
    PermanentError,
    Unreachable,
    UsageError,
    suggest,
)
from dds_pipelines.gateways.config.selection import ALL, TenantYear
from dds_pipelines.gateways.config.tenants import with_keys
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.counting import counting
from dds_pipelines.gateways.refresh.report import Report, SliceResult
from dds_pipelines.gateways.refresh.spill_file import SpoolFile
from dds_pipelines.gateways.refresh.table_sync import TableSync, Unit, group_of, mirror_of
from dds_pipelines.gateways.sources.model import Context, Source, Table, TableUnfit, Tenant
from dds_pipelines.gateways.staging.drift import locate_writes
from dds_pipelines.gateways.staging.state import StagingState
from dds_pipelines.gateways.survey_log import log_survey

log = logging.getLogger(__name__)


@contextmanager
def open_source(
    gateway: Gateway, warn: Callable[[str], None], check_cancelled: Callable[[], None]
) -> Iterator[Source]:
    context = Context(
        gateway.project_folder,
        gateway.spec,
        gateway.file,
        warn,
        check_cancelled,
        gateway.known_tenants,
    )
    source = gateway.spec.open(context)
    if not isinstance(source, Source):
        from dds_pipelines.gateways.sources.connector_source import ConnectorSource

        source = ConnectorSource(source)
    with closing(source):
        yield source


def _check_names(gateway: Gateway, wish: RefreshRequest, tables: Sequence[Table]) -> None:
    datasets = {table.dataset for table in tables} | set(gateway.spec.datasets)
    for kind, given, known in (
        ("dataset", {*wish.select.datasets, *wish.select.exclude_datasets}, datasets),
        ("table", set(wish.accept_loss), {table.name for table in tables}),
    ):
        for name in given - {*ALL, *known}:
            raise UsageError(f'There is no {kind} "{name}". {suggest(name, known)}')


class Survey:
    def __init__(
        self,
        gateway: Gateway,
        source: Source,
        books: StagingState,
        file: SpoolFile,
        report: Report,
        wish: RefreshRequest,
        check_cancelled: Callable[[], None],
        read_at: datetime,
        again: Collection[Unit] = (),
    ) -> None:
        """`read_at` lies before the source was opened. `again` replaces the wish's slices."""
        self.read_at, self._is_again = read_at, bool(again)
        # The units that are chosen whatever the selection says.
        self.added = set(again)
        self.gateway, self.source, self.books, self.report = gateway, source, books, report
        self._file, self._wish, self._check_cancelled = file, wish, check_cancelled
        self.selection = gateway.selection(wish.select, wish.only)
        # What the gateway's file chooses.
        self.standing = self.selection
        self.mirrors: list[TableSync] = []
        self._tables: Sequence[Table] = ()
        # Tables that were stopped or could not be read, with the reason.
        self.table_errors: dict[str, str] = {}
        # By group of tables and tenant (None for all): what no slice may be loaded without.
        self.blocked: dict[tuple[str, str | None], str] = {}
        self.kept_tenants: set[str] = set()
        self._stored_tables = books.tables()
        self._named: Sequence[Tenant] = ()
        # Those whose slices may be loaded although the selection leaves them out.
        self._further_tenants = {unit.key.tenant for unit in again}
        # Whether a tenant that no survey has met is surely not in the source.
        self._covers_all = False

    def choose(self) -> None:
        wish, self._named = self._wish, self.source.named_tenants()
        known = [*self._named, *self.books.tenants()]
        selection = self.gateway.selection(with_keys(wish.select, known), wish.only)
        starts = {tenant.key: tenant.year_start for tenant in self._named if tenant.year_start}
        self.selection = replace(selection, starts=starts | selection.starts)
        self.standing = replace(
            self.selection, select=with_keys(self.gateway.spec.select, known), only=None
        )
        tables = self._tables = self.source.tables()
        _check_names(self.gateway, wish, tables)
        self.gateway.remember_tables(tables)
        self._note_vanished_tables()
        groups = {unit.group for unit in self.added}
        self.mirrors = [
            mirror_of(
                self.gateway, table, self._file, self.selection, self._stored_tables.get(table.name)
            )
            for table in tables
            if self.selection.has_dataset(table.dataset)
            and table.name in (wish.tables or [table.name])
            and (not groups or group_of(table.name, table.by_tenant, table.by_year) in groups)
        ]
        self._covers_all = len(self.mirrors) == len(tables) and self.selection.year_bounds is None
        for mirror in list(self.mirrors):
            if mirror.table.error:
                self._stop(mirror, mirror.table.error)
        self.for_each(self._claim)

    def remaining(self) -> Iterator[TableSync]:
        """The mirrors, without those that are stopped on the way."""
        return (mirror for mirror in list(self.mirrors) if mirror in self.mirrors)

    def for_each(self, step: Callable[[TableSync], None]) -> None:
        """A table that does not fit is stopped, and the others go on."""
        for mirror in self.remaining():
            try:
                step(mirror)
            except (Cancelled, Unreachable):
                raise
            except DdsError as error:
                self._stop(mirror, error)

    def keep_shape(self, mirror: TableSync) -> None:
        table, stored = mirror.table, self._stored_tables.get(mirror.table.name)
        if stored is None or (stored.by_tenant, stored.by_year) == (table.by_tenant, table.by_year):
            return
        if any(known.staged_rows for known in self.books.slices(table.name).values()):
            raise TableUnfit(
                f"{table.name} is now split by tenant and year in another way than its staged "
                "rows. Load it anew with --truncate, or restore its config."
            )
        self.books.reshape(table)

    def must_read(self) -> bool:
        """Whether rows will be read, whatever taking stock finds."""
        return any(
            mirror.table.name not in self._stored_tables or self.source.lacks_evidence(mirror.table)
            for mirror in self.mirrors
        )

    def take_stock(self) -> None:
        names = [mirror.table.name for mirror in self.mirrors]
        locate_writes(self.books.target, self.gateway.schema, names)
        for mirror in self.mirrors:
            mirror.stored = self.books.slices(mirror.table.name)
            mirror.damaged = self.books.damaged(mirror.table.name)
        vanished = self.books.vanished_tenants()
        self._set_reach(vanished)
        with counting(self.gateway, self._check_cancelled, self.mirrors):
            for mirror in self.remaining():
                self.ask_source(mirror)
        self._judge_tenants(vanished)
        vanished -= self.present_tenants()
        for mirror in self.mirrors:
            self._add_resliced(mirror, vanished)
        for mirror in self.mirrors:
            self.choose_slices(mirror)

    def ask_source(self, mirror: TableSync) -> None:
        try:
            found = self.source.survey(mirror.table, mirror.reach, mirror.spool)
        except Cancelled:
            raise
        except TableUnfit as error:
            self._stop(mirror, error)
            return
        except DdsError as error:
            self._check_cancelled()
            self._block(mirror, None, error)
            return
        self._check_cancelled()
        for key, entry in found.items():
            if entry.error and self._has_tenant(key.tenant):
                self._block(mirror, key.tenant, entry.error)
        mirror.take_survey(found)

    def choose_slices(self, mirror: TableSync) -> None:
        mirror.chosen = {
            key
            for key in mirror.known_keys()
            if self._is_chosen(mirror, key) and key.tenant not in self.kept_tenants
        }

    def widen(self, mirror: TableSync, *, to_all_tenants: bool) -> None:
        """Survey the slices that are not chosen too. What fails there does not fail the run."""
        wide = mirror.reach.widened(to_all_tenants=to_all_tenants)
        if wide == mirror.reach or not self.source.narrows_surveys or not mirror.has_answered:
            return
        try:
            found = self.source.survey(mirror.table, wide, mirror.spool)
        except Cancelled:
            raise
        except DdsError:
            self._check_cancelled()
            return
        failed = {key.tenant for key, entry in found.items() if entry.error} - mirror.unreadable
        if not any(map(self._has_tenant, failed)):
            mirror.reach = wide
            mirror.take_survey(found)

    def add(self, units: Collection[Unit]) -> set[Unit]:
        """Choose these too, as far as all their tables can be surveyed. Returns those."""
        groups: defaultdict[str, list[TableSync]] = defaultdict(list)
        for mirror in self.mirrors:
            if keys := [unit.key for unit in units if unit.group == mirror.group]:
                is_beyond = not all(mirror.reach.has_tenant(key.tenant) for key in keys)
                self.widen(mirror, to_all_tenants=is_beyond)
                groups[mirror.group].append(mirror)
        new = {unit for unit in units if all(m.is_surveyed(unit.key) for m in groups[unit.group])}
        self.added |= new
        self._further_tenants |= {unit.key.tenant for unit in new}
        with counting(
            self.gateway,
            self._check_cancelled,
            [mirror for group in {u.group for u in new} for mirror in groups[group]],
        ):
            for mirror in self.mirrors:
                self.choose_slices(mirror)
        return new

    def present_tenants(self) -> set[str]:
        found = {key.tenant for mirror in self.mirrors for key in mirror.found if key.tenant}
        return found | {tenant.key for tenant in self._named}

    def joined_to(self, name: str) -> list[TableSync]:
        """The mirrors that a chain of `via` joins, in either direction, links to the table."""
        names = {table.name for table in self._tables}
        joins = [{table.name, *table.parents} & names for table in self._tables if table.parents]
        joined = {name}
        while more := {n for join in joins if join & joined for n in join} - joined:
            joined |= more
        return [mirror for mirror in self.mirrors if mirror.table.name in joined - {name}]

    def block_on(self, mirror: TableSync, tenant: str | None) -> str | None:
        return self.blocked.get((mirror.group, None)) or self.blocked.get((mirror.group, tenant))

    def note(self) -> None:
        """Store what was found, for the inventory."""
        for mirror in self.mirrors:
            self.note_slices(mirror, mirror.known_keys())
            if memory := mirror.spool.memory:
                self.books.update_table(mirror.table.name, memory={mirror.signature: memory})
        log_survey(self.books, self.gateway.schema, self.mirrors, self.read_at)

    def note_slices(self, mirror: TableSync, keys: Collection[TenantYear]) -> None:
        self.books.note_survey(
            (mirror.table.name, key, news | {"surveyed_at": self.read_at})
            for key in keys
            if mirror.is_surveyed(key)
            and key.tenant not in self.kept_tenants
            and not self.block_on(mirror, key.tenant)
            and (news := mirror.news(key))
        )

    def _is_chosen(self, mirror: TableSync, key: TenantYear) -> bool:
        is_selected = not self._is_again and mirror.is_chosen(key, self.selection)
        return is_selected or Unit(mirror.group, key) in self.added

    def _has_tenant(self, tenant: str | None) -> bool:
        return self.selection.has_tenant(tenant) or tenant in self._further_tenants

    def _set_reach(self, vanished: set[str]) -> None:
        """A table that is sliced anew is surveyed whole, and so are the others of its units."""
        groups = {unit.group for unit in self.added}
        for mirror in self.mirrors:
            if tenants := {key.tenant for key in mirror.resliced()} - vanished:
                self._further_tenants |= tenants
                groups.add(mirror.group)
        self._covers_all &= all(map(self.selection.has_tenant, self._further_tenants))
        for mirror in self.mirrors:
            is_whole = mirror.group in groups
            if is_whole or not self.source.narrows_surveys:
                to_all = is_whole or mirror.has_tenant_column
                mirror.reach = self.selection.widened(to_all_tenants=to_all)

    def _add_resliced(self, mirror: TableSync, vanished: set[str]) -> None:
        resliced = {key for key in mirror.resliced() if key.tenant not in vanished}
        tenants, is_all = (
            {k.tenant for k in resliced},
            any(map(mirror.has_new_tenant_rule, resliced)),
        )
        self.added |= {
            Unit(mirror.group, key)
            for key in (mirror.known_keys() if resliced else ())
            if (key.tenant in tenants or (is_all and key.tenant not in vanished))
            and mirror.is_chosen(key, mirror.reach)
            and (key in resliced or mirror.is_chosen(key, self.standing))
        }

    def _note_vanished_tables(self) -> None:
        gone = self._stored_tables.keys() - {table.name for table in self._tables}
        for name in sorted(filter(self.gateway.spec.would_take, gone)):
            stored = self._stored_tables[name]
            if stored.gateway != self.gateway.id or not self.source.lists_all_tables():
                continue
            self.books.update_table(
                name, vanished_at=stored.vanished_at or self.read_at, error=None
            )
            self._doubt(name, lambda key: True)
            if self.selection.has_dataset(stored.dataset) and not self._wish.tables:
                self.report.warn(
                    f"The table {name} is no longer in the source. Its rows are kept. If it is "
                    "gone for good, list it under `exclude_tables`."
                )

    def _doubt(self, table: str, is_gone: Callable[[TenantYear], bool]) -> None:
        """What has vanished may come back with other rows, so it must be compared anew."""
        keys = filter(is_gone, self.books.slices(table))
        self.books.doubt((table, key, self.read_at) for key in keys)

    def _claim(self, mirror: TableSync) -> None:
        self.books.claim_table(mirror.table, self.gateway.source_identity)

    def _stop(self, mirror: TableSync, error: DdsError) -> None:
        """The tables that are joined to it stop too, or headers would lack their lines."""
        name = mirror.table.name
        message = self.report.error(f"{name} is stopped", error)
        self._leave_out(mirror, message)
        for other in self.joined_to(name):
            reason = f"{other.table.name} waits for {name}, to which it is joined."
            log.error("%s", reason)
            self._leave_out(other, f"{reason} {message}")

    def _leave_out(self, mirror: TableSync, message: str) -> None:
        self.mirrors = [other for other in self.mirrors if other is not mirror]
        self._covers_all = False
        name = mirror.table.name
        self.table_errors[name] = message
        owner = self.books.tables(name).get(name)
        if owner is None or owner.gateway != self.gateway.id:
            return
        stored = self.books.slices(name)
        keys = [key for key in stored if self._is_chosen(mirror, key) and not stored[key].is_empty]
        self.report.add(
            SliceResult(name, k, stored[k].staged_rows, "failed", message) for k in keys
        )
        # They were not compared, so they have not passed.
        self.books.doubt((name, key, self.read_at) for key in keys)

    def _block(self, mirror: TableSync, tenant: str | None, error: DdsError) -> None:
        self._covers_all = False
        place = mirror.table.name + (f", tenant {tenant}" if tenant else "")
        message = self.table_errors[mirror.table.name] = self.report.error(place, error)
        self.blocked.setdefault((mirror.group, tenant), message)

    def _check_year_starts(self, present: dict[str, Tenant]) -> None:
        """Under a misspelt key, a tenant's rows would land in the wrong fiscal years."""
        starts = self.gateway.spec.tenants.fiscal_year_starts
        if not (unmet := sorted(starts.keys() - present.keys())):
            return
        meant = {key: [t.key for t in present.values() if t.is_meant_by(key)] for key in unmet}
        earlier = {tenant.key for tenant in self.books.tenants()}
        doubtful = {
            k for k in unmet if meant[k] or (self.selection.has_tenant(k) and k not in earlier)
        }
        if doubtful and not (self._covers_all and all(map(self.selection.has_tenant, doubtful))):
            # They may be the keys of tenants that this selection does not reach.
            try:
                present = {tenant.key: tenant for tenant in self.source.tenants()} | present
            except Cancelled:
                raise
            except DdsError:
                doubtful = {key for key in doubtful if meant[key]}
        field = f"{self.gateway.file}: tenants.fiscal_year_starts"
        for key in sorted(doubtful - present.keys()):
            if meant[key]:
                right = '" or "'.join(sorted(meant[key]))
                raise PermanentError(f'{field}: "{key}" is not a tenant\'s key. Write "{right}".')
            self.report.warn(f'{field}: There is no tenant "{key}". {suggest(key, present)}')

    def _judge_tenants(self, vanished: set[str]) -> None:
        """A tenant that the source no longer has at all keeps its rows."""
        present = {key: Tenant(key) for key in self.present_tenants()}
        present |= {tenant.key: tenant for tenant in self._named}
        self._check_year_starts(present)
        staged = {
            key.tenant
            for mirror in self.mirrors
            for key in mirror.staged
            if key.tenant in vanished or not mirror.holds_no_tenant(key)
        }
        missing = {t for t in staged - set(present) if t and self._has_tenant(t)}
        missing -= {tenant for _, tenant in self.blocked}
        if missing and not self._covers_all:
            try:
                present = {tenant.key: tenant for tenant in self.source.tenants()} | present
            except Cancelled:
                raise
            except DdsError as error:
                if not self.report.errors:
                    self.report.error("The tenants cannot be listed", error)
                for mirror in self.mirrors:
                    for tenant in missing:
                        self.blocked.setdefault((mirror.group, tenant), self.report.errors[0])
                missing = set()
        self.kept_tenants = missing - set(present)
        for tenant in sorted(self.kept_tenants):
            self.report.warn(
                f"Tenant {tenant} is no longer in the source. Its rows are kept; remove them with "
                f"`dds gateway purge {self.gateway.name} --tenant {shlex.quote(tenant)} --yes`."
            )
        for table in self.books.own_tables() if self.kept_tenants - vanished else ():
            self._doubt(table.table_name, lambda key: key.tenant in self.kept_tenants)
        self.books.note_tenants(present.values(), self.kept_tenants)
