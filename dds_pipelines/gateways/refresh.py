"""One attempt at a refresh: take stock, read what has changed, check it and publish it."""

import logging
import time
from collections import defaultdict
from contextlib import closing, suppress
from datetime import datetime

import psycopg

from dds_pipelines.core.allocation import reuse_freed_memory
from dds_pipelines.core.errors import Cancelled, DdsError, TransientError, Unreachable
from dds_pipelines.core.progress import Progress
from dds_pipelines.gateways import drift
from dds_pipelines.gateways.books_schema import ensure_books
from dds_pipelines.gateways.checks import check_columns, warm_up
from dds_pipelines.gateways.gateway import Gateway, Wish
from dds_pipelines.gateways.head_start import HeadStart
from dds_pipelines.gateways.load import Work
from dds_pipelines.gateways.mirror import Mirror, Unit
from dds_pipelines.gateways.names import digest, staged_column_name
from dds_pipelines.gateways.publish import Publisher
from dds_pipelines.gateways.removal import truncate
from dds_pipelines.gateways.report import Report, SliceResult
from dds_pipelines.gateways.selection import TenantYear
from dds_pipelines.gateways.spool import SpoolFile
from dds_pipelines.gateways.survey import Survey, open_source
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.ledger import Superseded, storable
from dds_pipelines.storage.connections import Connection, fetch_value

log = logging.getLogger(__name__)

MOST_READS = 4
_PROGRESS_SECONDS = 0.5
_ENTRIES_AT_ONCE = 2000


def refresh(gateway: Gateway, attempt: Attempt, report: Report) -> None:
    """Failures go into the report. It raises only when the run is cancelled or given up."""
    reuse_freed_memory()
    wish, started = Wish.of(attempt.run), time.monotonic()
    place = f'DatenquellenID {gateway.spec.source_id} in the schema "{gateway.schema}"'
    log.info("Refreshing %s as %s: %s.", gateway.name, place, wish)
    try:
        with gateway.connect() as target, attempt.on_cancel(target.cancel_safe):
            ensure_books(target, gateway.schema)
            _Refresh(gateway, attempt, report, target, wish).run()
    except (DdsError, psycopg.Error) as error:
        _note_failure(attempt, report, error)
    log.info("Finished in %.1f s: %s", time.monotonic() - started, report.sentence())


def _note_failure(attempt: Attempt, report: Report, error: Exception) -> str:
    attempt.check_cancelled()
    if isinstance(error, Cancelled | Superseded):
        raise error
    if isinstance(error, psycopg.Error) and not isinstance(error, psycopg.DataError):
        error = Unreachable(f"The target failed: {error.diag.message_primary or error}")
    return report.error("", error)


class _Refresh:
    def __init__(
        self, gateway: Gateway, attempt: Attempt, report: Report, target: Connection, wish: Wish
    ) -> None:
        self.gateway, self.attempt, self.report = gateway, attempt, report
        self.target, self.wish, self.books = target, wish, gateway.books(target)
        self.read_at: datetime = fetch_value(target, "SELECT clock_timestamp()")
        self.stock: Survey | None = None
        self._progress: Progress | None = None
        self._noted_at = 0.0
        self._parallel = wish.parallel or gateway.spec.parallel
        self._head_start = HeadStart()

    def run(self) -> None:
        failure = None
        try:
            with (
                closing(SpoolFile(self.gateway.home.private_folder("tmp"))) as file,
                self.attempt.on_cancel(self._head_start.interrupt),
                closing(self._head_start),
            ):
                self._publish(self._read(file))
        except (DdsError, psycopg.Error) as error:
            failure = _note_failure(self.attempt, self.report, error)
        finally:
            with suppress(psycopg.Error):
                self.books.clear_progress()
        if not self.target.closed:
            self._record(failure)

    def _tick(self) -> None:
        self.attempt.check_cancelled()
        if (progress := self._progress) and time.monotonic() - self._noted_at > _PROGRESS_SECONDS:
            self._noted_at = time.monotonic()
            with self.target.transaction():
                run_id = self.attempt.run.id
                self.books.note_progress(run_id, progress.label, progress.done, progress.total)

    def _read(self, file: SpoolFile) -> Survey:
        self._progress = Progress("Taking stock")
        with (
            open_source(self.gateway, self.report.warn, self._tick) as source,
            self.attempt.on_cancel(source.interrupt),
        ):
            stock = self.stock = Survey(
                self.gateway, source, self.books, file, self.report, self.wish, self._tick
            )
            stock.choose()
            if self.wish.truncate is None:
                stock.for_each(stock.keep_shape)
            stock.for_each(self._prepare)
            if self.wish.force or stock.must_read():
                warm_up()
            stock.take_stock()
            stock.note()
            for mirror in stock.mirrors:
                mirror.is_forced = self.wish.force
                if self.wish.truncate is not None:
                    mirror.chosen &= set(mirror.found)
                self._want(stock, mirror, mirror.chosen)
            if self.wish.truncate is None:
                certain = self._certain(stock)
                stages = {Unit(m.group, key).stage for m in stock.mirrors for key in m.wanted}
                self._head_start.begin(self.gateway, certain, stages, self._parallel, self.read_at)
            for mirror in stock.mirrors:
                self._extract(stock, mirror, mirror.chosen)
            self._read_until_steady(stock)
        stock.for_each(self._complete)
        return stock

    def _prepare(self, mirror: Mirror) -> None:
        if mirror.table.columns:
            self._align(mirror)

    def _align(self, mirror: Mirror) -> None:
        columns = drift.align(self.target, self.gateway.spec.target, mirror.table)
        mirror.spool.staged_types = drift.source_types(mirror.table, columns)
        if not mirror.columns:
            # A column that someone dropped, and that was added again, has another number.
            numbers = [
                columns[staged_column_name(c.name)].number for c in mirror.spool.table.columns
            ]
            mirror.signature = digest(mirror.signature, numbers)
        mirror.columns = list(columns)

    def _is_forced(self, mirror: Mirror, key: TenantYear) -> bool:
        """A retry spares what an earlier attempt has loaded."""
        run, stored = self.attempt.run, mirror.stored.get(key)
        if self.wish.truncate is not None:
            return True
        is_done = (
            stored and stored.loaded_at and run.started_at and stored.loaded_at > run.started_at
        )
        return self.wish.force and not (is_done and run.attempt > 1)

    def _want(self, stock: Survey, mirror: Mirror, keys: set[TenantYear]) -> None:
        mirror.wanted -= keys
        mirror.wanted |= {
            key
            for key in keys
            if not stock.block_on(mirror, key.tenant)
            and (self._is_forced(mirror, key) or not mirror.is_unchanged(key, is_read=False))
        }

    def _certain(self, stock: Survey) -> Work:
        """What will be loaded, whatever its rows turn out to be."""
        work: defaultdict[Unit, list[Mirror]] = defaultdict(list)
        for mirror in stock.mirrors:
            for key in mirror.wanted & set(mirror.found) if mirror.columns else ():
                if self._is_forced(mirror, key) or not mirror.may_prove_unchanged(key):
                    work[Unit(mirror.group, key)].append(mirror)
        return work

    def _extract(self, stock: Survey, mirror: Mirror, keys: set[TenantYear]) -> None:
        to_read, spool = keys & mirror.wanted & set(mirror.found), mirror.spool
        if to_read:
            warm_up()
            counts = [mirror.found[key].rows for key in to_read]
            if not spool.progress.done:
                total = None if None in counts else sum(filter(None, counts))
                spool.progress = Progress(spool.progress.label, total)
            self._progress = spool.progress
            stock.source.extract(mirror.table, to_read, spool)
        read = f"; read {spool.progress.summary()}" if spool.progress.done else ""
        size = f"{len(spool.columns)} columns, {len(to_read):,} of {len(keys):,} slice(s) to read"
        log.info("%s: %s%s.", mirror.table.name, size, read)

    def _read_until_steady(self, stock: Survey) -> None:
        """Without a snapshot, totals that are the same before and after stand in for one."""
        for reads in range(1, MOST_READS + 1):
            moved: dict[str, tuple[Mirror, set[TenantYear]]] = {}
            for mirror in [m for m in stock.mirrors if not stock.source.has_snapshot(m.table)]:
                before = mirror.found
                stock.ask_source(mirror)
                mirror.choose(stock.selection, stock.kept_tenants)
                if keys := {k for k in mirror.chosen if before.get(k) != mirror.found.get(k)}:
                    moved[mirror.table.name] = mirror, keys
                mirror.wanted &= mirror.chosen
            for mirror, keys in moved.values():
                log.info("%s changed while it was read.", mirror.table.name)
                for key in keys:
                    mirror.spool.discard(key)
                    if reads == MOST_READS:
                        mirror.wanted.add(key)
                        mirror.spool.fail(key, _keeps_changing())
                if reads < MOST_READS:
                    self._want(stock, mirror, keys)
                    self._extract(stock, mirror, keys)
            if not moved:
                return

    def _complete(self, mirror: Mirror) -> None:
        """What only the rows could tell."""
        table, spool = mirror.table, mirror.spool
        mirror.wanted = {
            key
            for key in mirror.wanted
            if self._is_forced(mirror, key) or not mirror.is_unchanged(key, is_read=True)
        }
        if mirror.has_late_columns or not mirror.columns:
            self._head_start.release(mirror)
            mirror.take_late_columns()
            signature = mirror.signature
            self._align(mirror)
            mirror.signature = signature
        if any(spool.slice(key).rows for key in mirror.wanted):
            mirror.table.check_columns()
            check_columns(mirror.table, mirror.columns)
            for (column, rule), count in (+spool.amended).items():
                self.report.warn(f'{table.name}, column "{column}": {rule} in {count:,} value(s).')
        self._note_columns(mirror)

    def _note_columns(self, mirror: Mirror) -> None:
        """Columns that rows brought by themselves may well be missing from the next rows."""
        name, declared = mirror.table.name, [c.name for c in mirror.spool.table.columns]
        stored = self.books.tables(name)[name]
        current = [column.name for column in mirror.table.columns]
        before = {*stored.declared_columns, *stored.vanished_columns}
        vanished = before - set(current) if declared else set(stored.vanished_columns)
        for column in sorted(vanished - set(stored.vanished_columns)):
            self.report.warn(
                f'The column "{column}" of {name} has vanished from the source. It is kept, and '
                "is NULL in the slices loaded from now on."
            )
        self.books.note_columns(name, [*stored.columns, *current], declared, vanished)

    def _publish(self, stock: Survey) -> None:
        work = self._loadable(stock)
        publisher = Publisher(
            self.gateway, self.attempt, self.report, work, self.read_at, self._head_start
        )
        self._progress = publisher.progress
        if (others := self.wish.truncate) is None:
            publisher.publish(self._parallel, self._tick)
        elif self.report.errors:
            raise TransientError("Nothing was truncated, since not all could be read.")
        else:
            for mirror in stock.mirrors:
                mirror.stored, mirror.staged = {}, {}
            tables = [mirror.table for mirror in stock.mirrors]
            publisher.replace_all(lambda t: truncate(t, self.gateway, tables, others), self._tick)
        if publisher.progress.done:
            log.info("Loaded %s.", publisher.progress.summary())
        self._warn_of_strays(stock)

    def _loadable(self, stock: Survey) -> dict[Unit, list[Mirror]]:
        """A unit is loaded only if all its tables could be read."""
        units: defaultdict[Unit, list[Mirror]] = defaultdict(list)
        failed: dict[Unit, str] = {}
        messages: dict[int, str] = {}
        for mirror in stock.mirrors:
            for key in sorted(mirror.chosen, key=lambda key: key.order):
                unit, error = Unit(mirror.group, key), mirror.spool.errors.get(key)
                if error and id(error) not in messages:
                    messages[id(error)] = self.report.error(f"{mirror.table.name}, {key}", error)
                if message := stock.block_on(mirror, key.tenant) or messages.get(id(error)):
                    failed.setdefault(unit, message)
                if message or key in mirror.wanted:
                    units[unit].append(mirror)
                else:
                    self.report.add([mirror.unchanged(key)])
                    if mirror.stored[key].error:
                        self.report.mended.add((mirror.table.name, key))
        for unit, message in failed.items():
            self.report.add(mirror.failed(unit.key, message) for mirror in units.pop(unit))
        return units

    def _warn_of_strays(self, stock: Survey) -> None:
        tables = {mirror.table.name: mirror.table for mirror in stock.mirrors}
        strays: defaultdict[tuple[str, str], int] = defaultdict(int)
        for result in self.report.slices.values():
            if result.outcome == "loaded" and result.rows:
                table = tables[result.table]
                if table.by_tenant and result.key.tenant is None:
                    strays[table.name, "no tenant"] += result.rows
                if table.by_year and result.key.year is None:
                    strays[table.name, "no date that gives a fiscal year"] += result.rows
        for (name, lack), rows in strays.items():
            self.report.warn(f"{name}: {rows:,} row(s) with {lack} are in a slice of their own.")
        is_split = any(table.by_tenant or table.by_year for table in tables.values())
        is_narrowed = stock.selection.tenants is not None or stock.selection.year_bounds
        if is_split and is_narrowed and not self.report.errors and not self.wish.tables:
            for remark in stock.unmatched():
                self.report.warn(remark)

    def _record(self, failure: str | None) -> None:
        """Loaded slices were recorded as they committed. This notes the others."""
        stock = self.stock
        if failure:
            self._fail_the_rest(failure)
        results = self.report.slices.values()
        self.books.fail(((s.table, s.key, s.error) for s in results if s.error), self.read_at)
        mirrors = {mirror.table.name: mirror for mirror in stock.mirrors} if stock else {}
        confirmed = [
            (
                s.table,
                s.key,
                {"loaded_at": stored.loaded_at, "refreshed_at": self.read_at, "error": None},
            )
            for s in results
            if s.outcome == "unchanged" and (stored := mirrors[s.table].stored.get(s.key))
        ]
        is_overtaken = "s.loaded_at <> excluded.loaded_at OR s.refreshed_at > excluded.refreshed_at"
        for start in range(0, len(confirmed), _ENTRIES_AT_ONCE):
            self.books.write(confirmed[start : start + _ENTRIES_AT_ONCE], unless=is_overtaken)
        errors = dict.fromkeys(mirrors, failure) | (stock.table_errors if stock else {})
        for name, message in errors.items():
            self.books.update_table(name, error=message and storable(message))

    def _fail_the_rest(self, message: str) -> None:
        selection = self.gateway.selection(self.wish.select, self.wish.only)
        selection = self.stock.selection if self.stock else selection
        for table in self.books.own_tables():
            name = table.table_name
            if selection.has_dataset(table.dataset) and name in (self.wish.tables or [name]):
                self.report.add(
                    SliceResult(name, key, stored.staged_rows, "failed", message)
                    for key, stored in self.books.slices(name).items()
                    if selection.has(key, table.by_tenant, table.by_year)
                    and (name, key) not in self.report.slices
                    and not stored.is_empty
                )


def _keeps_changing() -> DdsError:
    return TransientError(
        f"It changed during each of {MOST_READS} reads, and the source offers no snapshot. "
        "Refresh at a quieter time, or switch snapshots on."
    )
