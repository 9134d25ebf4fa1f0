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
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.checks import check_columns, warm_up
from dds_pipelines.gateways.refresh.losses import hold_back_losses
from dds_pipelines.gateways.refresh.moves import Moves, Ties, follow_moves
from dds_pipelines.gateways.refresh.pipelined_load import HeadStart
from dds_pipelines.gateways.refresh.plan import Survey, open_source
from dds_pipelines.gateways.refresh.remarks import unmatched, warn_of_strays
from dds_pipelines.gateways.refresh.report import Report, SliceResult
from dds_pipelines.gateways.refresh.spill_file import SpoolFile
from dds_pipelines.gateways.refresh.table_sync import TableSync, Unit, group_of
from dds_pipelines.gateways.staging import drift
from dds_pipelines.gateways.staging.commit import Publisher
from dds_pipelines.gateways.staging.removal import truncate
from dds_pipelines.gateways.staging.state_schema import ensure_books
from dds_pipelines.gateways.staging.transaction import Work
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.ledger import Superseded, storable
from dds_pipelines.storage.connections import Connection, fetch_value

log = logging.getLogger(__name__)

MOST_READS = 4
_PROGRESS_SECONDS = 0.5


def refresh(gateway: Gateway, attempt: Attempt, report: Report) -> None:
    """Failures go into the report. It raises only when the run is cancelled or given up."""
    reuse_freed_memory()
    wish, started = RefreshRequest.of(attempt.run), time.monotonic()
    place = f'DatenquellenID {gateway.spec.source_id} in the schema "{gateway.schema}"'
    log.info("Refreshing %s as %s: %s.", gateway.name, place, wish)
    try:
        with gateway.connect() as target, attempt.on_cancel(target.cancel_safe):
            ensure_books(target, gateway.schema)
            again = Ties()
            for reads in range(1, MOST_READS + 1):
                with report.next_read():
                    one = _Refresh(gateway, attempt, report, target, wish, again)
                    again = one.run(is_last=reads == MOST_READS)
                if not again.units:
                    break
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
    """One read of the source: of the wish, or of the `ties` that the read before it has left."""

    def __init__(
        self,
        gateway: Gateway,
        attempt: Attempt,
        report: Report,
        target: Connection,
        wish: RefreshRequest,
        ties: Ties,
    ) -> None:
        self._ties, self._again = ties, ties.units
        self.gateway, self.attempt, self.report = gateway, attempt, report
        self.target, self.wish, self.books = target, wish, gateway.books(target)
        self.read_at: datetime = fetch_value(target, "SELECT clock_timestamp()")
        self.stock: Survey | None = None
        self._progress: Progress | None = None
        self._noted_at = 0.0
        self._parallel = wish.parallel or gateway.spec.parallel
        self._head_start = HeadStart()

    def run(self, is_last: bool) -> Ties:
        """Returns the units that must be read again."""
        failure, again = None, Ties()
        try:
            with (
                closing(SpoolFile(self.gateway.project_folder.private_folder("tmp"))) as file,
                self.attempt.on_cancel(self._head_start.interrupt),
                closing(self._head_start),
            ):
                again = self._publish(self._read(file), is_last)
        except (DdsError, psycopg.Error) as error:
            failure = _note_failure(self.attempt, self.report, error)
        finally:
            with suppress(psycopg.Error):
                self.books.clear_progress()
        if not self.target.closed:
            self._record(failure)
        return again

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
                self.gateway,
                source,
                self.books,
                file,
                self.report,
                self.wish,
                self._tick,
                self.read_at,
                self._again,
            )
            stock.choose()
            if self.wish.truncate is None:
                stock.for_each(stock.keep_shape)
            stock.for_each(self._prepare)
            if self.wish.force or stock.must_read():
                warm_up()
            stock.take_stock()
            if self.wish.truncate is None:
                follow_moves(stock)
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
        for mirror in stock.mirrors:
            # Where only the rows showed a change, it must show even if this run gets no further.
            changed = mirror.read & mirror.wanted & mirror.stored.keys()
            stock.note_slices(mirror, [k for k in changed if not mirror.in_source(k).fingerprint])
        return stock

    def _prepare(self, mirror: TableSync) -> None:
        if mirror.table.columns:
            self._align(mirror)
        elif drift.staged_columns(self.target, self.gateway.schema, mirror.table.name):
            drift.align(self.target, self.gateway.spec.target, mirror.table)

    def _align(self, mirror: TableSync) -> None:
        columns = drift.align(self.target, self.gateway.spec.target, mirror.table)
        mirror.spool.staged_types = drift.source_types(mirror.table, columns)
        mirror.columns = list(columns)

    def _is_forced(self, mirror: TableSync, key: TenantYear) -> bool:
        """A retry spares what an earlier attempt has loaded."""
        run, stored = self.attempt.run, mirror.stored.get(key)
        if self.wish.truncate is not None:
            return True
        is_done = (
            stored and stored.loaded_at and run.started_at and stored.loaded_at > run.started_at
        )
        return self.wish.force and not (is_done and run.attempt > 1)

    def _want(self, stock: Survey, mirror: TableSync, keys: set[TenantYear]) -> None:
        mirror.wanted -= keys
        mirror.wanted |= {
            key
            for key in keys
            if not stock.block_on(mirror, key.tenant)
            and (self._is_forced(mirror, key) or not mirror.is_unchanged(key))
        }

    def _certain(self, stock: Survey) -> Work:
        """What will be loaded, whatever its rows turn out to be."""
        work: defaultdict[Unit, list[TableSync]] = defaultdict(list)
        for mirror in stock.mirrors:
            for key in mirror.wanted & set(mirror.found) if mirror.columns else ():
                if self._is_forced(mirror, key) or not mirror.may_prove_unchanged(key):
                    work[Unit(mirror.group, key)].append(mirror)
        return work

    def _extract(self, stock: Survey, mirror: TableSync, keys: set[TenantYear]) -> None:
        to_read, spool = keys & mirror.wanted & set(mirror.found), mirror.spool
        if to_read:
            warm_up()
            counts = [mirror.found[key].rows for key in to_read]
            if not spool.progress.done:
                total = None if None in counts else sum(filter(None, counts))
                spool.progress = Progress(spool.progress.label, total)
            self._progress = spool.progress
            stock.source.extract(mirror.table, to_read, spool)
            mirror.read |= to_read
        read = f"; read {spool.progress.summary()}" if spool.progress.done else ""
        size = f"{len(spool.columns)} columns, {len(to_read):,} of {len(keys):,} slice(s) to read"
        log.info("%s: %s%s.", mirror.table.name, size, read)

    def _read_until_steady(self, stock: Survey) -> None:
        """Without a snapshot, totals that are the same before and after stand in for one."""
        for reads in range(1, MOST_READS + 1):
            moved: dict[str, tuple[TableSync, set[TenantYear]]] = {}
            for mirror in (m for m in stock.remaining() if not stock.source.has_snapshot(m.table)):
                before = mirror.found
                stock.ask_source(mirror)
                stock.choose_slices(mirror)
                if keys := {k for k in mirror.chosen if before.get(k) != mirror.found.get(k)}:
                    moved[mirror.table.name] = mirror, keys
                mirror.wanted &= mirror.chosen
            for mirror, keys in moved.values():
                log.info("%s changed while it was read.", mirror.table.name)
                mirror.read -= keys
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

    def _complete(self, mirror: TableSync) -> None:
        """What only the rows could tell."""
        table, spool = mirror.table, mirror.spool
        mirror.wanted = {
            key
            for key in mirror.wanted
            if self._is_forced(mirror, key) or not mirror.is_unchanged(key)
        }
        if mirror.has_late_columns or not mirror.columns:
            self._head_start.release(mirror)
            mirror.take_late_columns()
            self._align(mirror)
        if any(spool.slice(key).rows for key in mirror.wanted):
            mirror.table.check_columns()
            check_columns(mirror.table, mirror.columns)
            for (column, rule), count in (+spool.amended).items():
                self.report.warn(f'{table.name}, column "{column}": {rule} in {count:,} value(s).')
        self._note_columns(mirror)

    def _note_columns(self, mirror: TableSync) -> None:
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

    def _publish(self, stock: Survey, is_last: bool) -> Ties:
        if (others := self.wish.truncate) is None:
            hold_back_losses(stock, self.wish.accept_loss)
        else:
            for mirror in stock.mirrors:
                mirror.stored, mirror.staged, mirror.damaged = {}, {}, set()
        moves = Moves(stock, self._ties)
        work = self._loadable(stock, moves)
        publisher = Publisher(
            self.gateway, self.attempt, self.report, work, self.read_at, self._head_start, moves
        )
        self._progress = publisher.progress
        try:
            if others is None:
                publisher.publish(self._parallel, self._tick)
            elif self.report.errors:
                raise TransientError("Nothing was truncated, since not all could be read.")
            else:
                tables = [mirror.table for mirror in stock.mirrors]
                publisher.replace_all(
                    lambda t: truncate(t, self.gateway, tables, others), self._tick
                )
        finally:
            publisher.changes.tell(self.report)
        if publisher.progress.done:
            log.info("Loaded %s.", publisher.progress.summary())
        if is_last:
            publisher.fail(dict.fromkeys(moves.unfinished & work.keys(), _keeps_moving()))
        self._warn(stock)
        return moves.again

    def _loadable(self, stock: Survey, moves: Moves) -> dict[Unit, list[TableSync]]:
        """A unit is loaded only if all its tables could be read."""
        units: defaultdict[Unit, list[TableSync]] = defaultdict(list)
        failed: dict[Unit, str] = {}
        messages: dict[int, str] = {}
        for mirror in stock.mirrors:
            self.report.add(mirror.held.values())
            for key in sorted(mirror.chosen - mirror.held.keys(), key=lambda key: key.order):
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
        for unit, message in moves.failures(failed).items():
            self.report.add(mirror.failed(unit.key, message) for mirror in units.pop(unit, ()))
        return dict(units)

    def _warn(self, stock: Survey) -> None:
        tables = [mirror.table for mirror in stock.mirrors]
        warn_of_strays(self.report, tables)
        is_split = any(table.by_tenant or table.by_year for table in tables)
        is_narrowed = stock.selection.tenants is not None or stock.selection.year_bounds
        if is_split and is_narrowed and not (self.report.errors or self.wish.tables or self._again):
            for remark in unmatched(stock):
                self.report.warn(remark)

    def _record(self, failure: str | None) -> None:
        """Loaded slices were recorded as they committed. This notes the others."""
        stock = self.stock
        if failure:
            self._fail_the_rest(failure)
        results = self.report.slices.values()
        self.books.fail(results, self.read_at)
        mirrors = {mirror.table.name: mirror for mirror in stock.mirrors} if stock else {}
        confirmed = [
            (s.table, s.key, mirror.stored[s.key])
            for s in results
            if s.outcome == "unchanged" and s.key not in (mirror := mirrors[s.table]).wanted
        ]
        self.books.confirm(confirmed, self.read_at)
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
                    and (
                        not self._again
                        or Unit(group_of(name, table.by_tenant, table.by_year), key) in self._again
                    )
                    and (name, key) not in self.report.slices
                    and not stored.is_empty
                )


def _keeps_changing() -> DdsError:
    return TransientError(
        f"It changed during each of {MOST_READS} reads, and the source offers no snapshot. "
        "Refresh at a quieter time, or switch snapshots on."
    )


def _keeps_moving() -> DdsError:
    return TransientError(
        f"After each of {MOST_READS} reads, some of its rows were staged in another slice, so the "
        "old rows stay. Refresh when no other run of this gateway is under way."
    )
