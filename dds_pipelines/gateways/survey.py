"""Takes stock of source and target: the first half of a refresh, and all of an inventory."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace

from dds_pipelines.core.errors import (
    Cancelled,
    DdsError,
    PermanentError,
    Unreachable,
    UsageError,
    suggest,
)
from dds_pipelines.gateways.books import Books
from dds_pipelines.gateways.drift import staged_columns
from dds_pipelines.gateways.gateway import Gateway, Wish
from dds_pipelines.gateways.mirror import Mirror
from dds_pipelines.gateways.model import Context, Source, Table, TableUnfit, Tenant
from dds_pipelines.gateways.names import digest
from dds_pipelines.gateways.report import Report, SliceResult
from dds_pipelines.gateways.selection import ALL
from dds_pipelines.gateways.spool import SpoolFile, TableSpool
from dds_pipelines.gateways.staging import FEW_GROUPS, StagingTable, own_columns
from dds_pipelines.gateways.tenants import with_keys
from dds_pipelines.storage.connections import Connection

log = logging.getLogger(__name__)


@contextmanager
def open_source(
    gateway: Gateway, warn: Callable[[str], None], check_cancelled: Callable[[], None]
) -> Iterator[Source]:
    context = Context(
        gateway.home, gateway.spec, gateway.file, warn, check_cancelled, gateway.known_tenants
    )
    source = gateway.spec.open(context)
    if not isinstance(source, Source):
        from dds_pipelines.gateways.connector_source import ConnectorSource

        source = ConnectorSource(source)
    with closing(source):
        yield source


class Survey:
    def __init__(
        self,
        gateway: Gateway,
        source: Source,
        books: Books,
        file: SpoolFile,
        report: Report,
        wish: Wish,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.gateway, self.source, self.books, self.report = gateway, source, books, report
        self._file, self._wish, self._check_cancelled = file, wish, check_cancelled
        self.selection = gateway.selection(wish.select, wish.only)
        self.mirrors: list[Mirror] = []
        # Tables that were stopped or could not be read, with the reason.
        self.table_errors: dict[str, str] = {}
        # By group of tables and tenant (None for all): what no slice may be loaded without.
        self.blocked: dict[tuple[str, str | None], str] = {}
        self.kept_tenants: set[str] = set()
        self._stored_tables = books.tables()
        self._named: Sequence[Tenant] = ()
        # Whether a tenant that no survey has met is surely not in the source.
        self._covers_all = False

    def choose(self) -> None:
        wish = self._wish
        self._named = self.source.named_tenants()
        known = [*self._named, *self.books.tenants()]
        selection = self.gateway.selection(with_keys(wish.select, known), wish.only)
        starts = {tenant.key: tenant.year_start for tenant in self._named if tenant.year_start}
        self.selection = replace(selection, starts=starts | selection.starts)
        tables = self.source.tables()
        datasets = {table.dataset for table in tables} | set(self.gateway.spec.datasets)
        for name in {*wish.select.datasets, *wish.select.exclude_datasets} - {*ALL, *datasets}:
            raise UsageError(f'There is no dataset "{name}". {suggest(name, datasets)}')
        self.gateway.remember_tables(tables)
        self.mirrors = [
            self._mirror(table)
            for table in tables
            if self.selection.has_dataset(table.dataset)
            and table.name in (wish.tables or [table.name])
        ]
        self._covers_all = len(self.mirrors) == len(tables) and self.selection.year_bounds is None
        for mirror in list(self.mirrors):
            if mirror.table.error:
                self._stop(mirror, mirror.table.error)
        self.for_each(self._claim)

    def for_each(self, step: Callable[[Mirror], None]) -> None:
        """A table that does not fit is stopped, and the others go on."""
        for mirror in list(self.mirrors):
            try:
                step(mirror)
            except (Cancelled, Unreachable):
                raise
            except DdsError as error:
                self._stop(mirror, error)

    def keep_shape(self, mirror: Mirror) -> None:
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
        for mirror in self.mirrors:
            mirror.stored = self.books.slices(mirror.table.name)
        with self.gateway.connect() as target, ThreadPoolExecutor(1, "totals") as pool:
            counting = pool.submit(self._count_staged, target, list(self.mirrors))
            try:
                for mirror in list(self.mirrors):
                    self.ask_source(mirror)
                while not wait([counting], 0.25).done:
                    self._check_cancelled()
            except BaseException:
                while not wait([counting], 0.05).done:
                    target.cancel_safe()
                raise
            counting.result()
        self._judge_tenants()
        for mirror in self.mirrors:
            mirror.choose(self.selection, self.kept_tenants)

    def ask_source(self, mirror: Mirror) -> None:
        try:
            found = self.source.survey(mirror.table, self.selection, mirror.spool)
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
            if entry.error and self.selection.has_tenant(key.tenant):
                self._block(mirror, key.tenant, entry.error)
        mirror.found = {key: entry for key, entry in found.items() if not entry.error}

    def block_on(self, mirror: Mirror, tenant: str | None) -> str | None:
        return self.blocked.get((mirror.group, None)) or self.blocked.get((mirror.group, tenant))

    def unmatched(self) -> Iterator[str]:
        """A choice that finds nothing is most likely a slip."""
        split = [m for m in self.mirrors if m.table.by_tenant]
        seen = {key.tenant for mirror in split for key in mirror.chosen} | self.kept_tenants
        for tenant in sorted(t for t in (self.selection.tenants or set()) - seen if t and split):
            yield f'The source has no rows of the tenant "{tenant}" in this selection.'
        for backwards in self.selection.backward_years:
            yield f"The fiscal years {backwards} end before they start, so they choose nothing."
        yearly = [mirror for mirror in self.mirrors if mirror.table.by_year]
        years = self.selection.select.fiscal_years
        if yearly and all(map(str.isdigit, years)) and not any(m.chosen for m in yearly):
            yield f"The source has no rows of the fiscal year {', '.join(years)} in this selection."

    def note(self) -> None:
        """Store what was found, for the inventory."""
        for mirror in self.mirrors:
            entries = (
                (mirror.table.name, key, mirror.counts(key))
                for key in {*mirror.found, *mirror.chosen}
                if not self.block_on(mirror, key.tenant) and mirror.has_news(key)
            )
            self.books.write(entries, unless="s.loaded_at IS DISTINCT FROM excluded.loaded_at")
            memory = {self._config_of(mirror.table): mirror.spool.memory}
            if mirror.spool.memory:
                self.books.update_table(mirror.table.name, memory=memory)

    def _mirror(self, table: Table) -> Mirror:
        source_id = self.gateway.spec.source_id
        spool = TableSpool(self._file, table, source_id)
        if stored := self._stored_tables.get(table.name):
            spool.memory = stored.memory.get(self._config_of(table), {})
        staging = StagingTable(self.gateway.schema, source_id, table)
        return Mirror(table, staging, spool, signature=self._config_of(table))

    def _config_of(self, table: Table) -> str:
        """All of the config that decides a slice's rows and checks."""
        spec = self.gateway.spec
        columns = [(column.name, column.sql_type) for column in table.columns]
        return digest(
            self.gateway.source_identity,
            spec.source.model_dump_json(),
            spec.tenants.model_dump_json(exclude={"names", "databases", "schemas"}),
            spec.fiscal_year_start,
            self.gateway.timezone,
            table.spec.model_dump_json(exclude={"index", "join_keys"}),
            columns,
        )

    def _claim(self, mirror: Mirror) -> None:
        self.books.claim_table(mirror.table, self.gateway.source_identity)

    def _stop(self, mirror: Mirror, error: DdsError) -> None:
        self.mirrors.remove(mirror)
        self._covers_all = False
        name = mirror.table.name
        message = self.table_errors[name] = self.report.error(f"{name} is stopped", error)
        owner = self.books.tables(name).get(name)
        if owner is None or owner.gateway != self.gateway.id:
            return
        stored = self.books.slices(name)
        self.report.add(
            SliceResult(name, key, stored[key].staged_rows, "failed", message)
            for key in stored
            if mirror.is_chosen(key, self.selection) and not stored[key].is_empty
        )

    def _block(self, mirror: Mirror, tenant: str | None, error: DdsError) -> None:
        self._covers_all = False
        place = mirror.table.name + (f", tenant {tenant}" if tenant else "")
        message = self.table_errors[mirror.table.name] = self.report.error(place, error)
        self.blocked.setdefault((mirror.group, tenant), message)

    def _count_staged(self, target: Connection, mirrors: list[Mirror]) -> None:
        target.execute(FEW_GROUPS)
        for mirror in mirrors:
            table = mirror.table
            columns = staged_columns(target, self.gateway.schema, table.name)
            if own_columns(table).keys() <= columns.keys():
                summed = [] if mirror.spool.counts_only else mirror.summed_before(columns)
                mirror.staged = mirror.staging.chosen_totals(target, self.selection, summed)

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

    def _judge_tenants(self) -> None:
        """A tenant that the source no longer has at all keeps its rows."""
        present = {
            key.tenant: Tenant(key.tenant) for m in self.mirrors for key in m.found if key.tenant
        }
        present |= {tenant.key: tenant for tenant in self._named}
        self._check_year_starts(present)
        staged = {key.tenant for mirror in self.mirrors for key in mirror.staged if key.tenant}
        missing = {t for t in staged - set(present) if self.selection.has_tenant(t)}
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
        self.books.note_tenants(present.values(), self.kept_tenants)
