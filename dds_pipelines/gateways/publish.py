"""Replaces slices in the target. A transaction holds whole units, so none is ever seen half."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import TypeAlias

import psycopg

from dds_pipelines.core.errors import BadData, Cancelled, DdsError, Unreachable
from dds_pipelines.core.progress import Progress
from dds_pipelines.gateways.books import Books, Entry, StoredSlice
from dds_pipelines.gateways.checks import differences
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.mirror import NOTHING, Mirror, Unit
from dds_pipelines.gateways.report import Report, SliceResult
from dds_pipelines.gateways.selection import TenantYear
from dds_pipelines.gateways.staging import FEW_GROUPS, Totals
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.storage.connections import Connection

log = logging.getLogger(__name__)

Work: TypeAlias = Mapping[Unit, Sequence[Mirror]]

# Small units share a transaction: each one costs several statements for each table.
_FEW_ROWS, _MOST_UNITS, _ENOUGH_TRANSACTIONS = 50_000, 50, 24
_LONG_AGO = datetime(1, 1, 2, tzinfo=UTC)


class _UnitsFailed(Exception):
    def __init__(self, errors: Mapping[Unit, DdsError]) -> None:
        self.errors = errors


def lock_units(target: Connection, gateway: Gateway, units: Sequence[Unit]) -> None:
    """One writer for each unit. Locks are taken in one order, so writers cannot deadlock."""
    names = sorted(repr((gateway.schema, gateway.spec.source_id, *unit)) for unit in units)
    query = "SELECT pg_advisory_xact_lock(hashtextextended(name, 0)) FROM unnest(%s::text[]) name"
    target.execute(query, [names])


def packed(units: Sequence[Unit], rows: Mapping[Unit, int]) -> Iterator[list[Unit]]:
    limit = max(_FEW_ROWS, sum(rows[unit] for unit in units) // _ENOUGH_TRANSACTIONS)
    batch: list[Unit] = []
    size = 0
    for unit in units:
        if batch and (size + rows[unit] > limit or len(batch) >= _MOST_UNITS):
            yield batch
            batch, size = [], 0
        batch.append(unit)
        size += rows[unit]
    if batch:
        yield batch


class Publisher:
    def __init__(
        self, gateway: Gateway, attempt: Attempt, report: Report, work: Work, read_at: datetime
    ) -> None:
        self.gateway, self.attempt, self.report = gateway, attempt, report
        self.work, self.read_at = work, read_at
        self.rows = {u: sum(m.spool.slice(u.key).rows for m in ms) for u, ms in work.items()}
        self.progress = Progress("Loading", sum(self.rows.values()))
        self._local = threading.local()
        self._connections: list[Connection] = []
        self._stopped = threading.Event()
        self._counting = threading.Lock()

    def publish(self, parallel: int, tick: Callable[[], None]) -> None:
        """Shared tables first, then tenants' tables, then years: no row lacks its parent."""
        units = sorted(self.work, key=lambda unit: (unit.group, unit.key.order))
        shared = [[unit] for unit in units if unit.group.startswith("table")]
        stages = [shared] + [
            list(packed([unit for unit in units if unit.group == group], self.rows))
            for group in ("tenant ", "year", "tenant year")
        ]
        with self._pool(parallel) as pool:
            for batches in stages:
                self._await({pool.submit(self._publish, batch) for batch in batches}, tick)

    def replace_all(self, truncate: Callable[[Connection], None], tick: Callable[[], None]) -> None:
        """TRUNCATE and every unit in one transaction, so that a failure loses nothing."""

        def carry_out() -> None:
            try:
                self._transaction(list(self.work), truncate)
            except _UnitsFailed as failed:
                raise next(iter(failed.errors.values())) from None

        with self._pool(1) as pool:
            self._await({pool.submit(carry_out)}, tick)

    @contextmanager
    def _pool(self, size: int) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(size, "publish")
        try:
            with self.attempt.on_cancel(self._interrupt):
                yield pool
        except BaseException:
            self._interrupt()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            for connection in self._connections:
                connection.close()

    def _await(self, waiting: set[Future[None]], tick: Callable[[], None]) -> None:
        while waiting:
            done, waiting = wait(waiting, 0.25, FIRST_EXCEPTION)
            for future in done:
                future.result()
            tick()

    def _interrupt(self) -> None:
        self._stopped.set()
        for connection in list(self._connections):
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=2)

    def _check_running(self) -> None:
        self.attempt.check_cancelled()
        if self._stopped.is_set():
            raise Cancelled("The run was stopped.")

    def _publish(self, units: list[Unit]) -> None:
        """After a failure the other units are tried again from the spool, without the culprits."""
        try:
            self._transaction(units)
        except _UnitsFailed as failed:
            self._fail(failed.errors)
            if rest := [unit for unit in units if unit not in failed.errors]:
                self._publish(rest)
        except psycopg.Error as error:
            self._check_running()
            if len(units) == 1:
                self._fail({units[0]: _explained(error)})
            else:
                self._publish(units[: len(units) // 2])
                self._publish(units[len(units) // 2 :])

    def _fail(self, errors: Mapping[Unit, DdsError]) -> None:
        for unit, error in errors.items():
            message = self.report.error(str(unit), error)
            self.report.add(mirror.failed(unit.key, message) for mirror in self.work[unit])

    def _connection(self, role: str, connect: Callable[[], Connection]) -> Connection:
        connection: Connection | None = getattr(self._local, role, None)
        if connection is None or connection.closed:
            connection = connect()
            connection.execute(FEW_GROUPS)
            setattr(self._local, role, connection)
            self._connections.append(connection)
        return connection

    def _transaction(
        self, units: list[Unit], first: Callable[[Connection], None] | None = None
    ) -> None:
        self._check_running()
        started = time.monotonic()
        target = self._connection("target", self.gateway.connect)
        by_table: dict[str, tuple[Mirror, list[TenantYear]]] = {}
        for unit in units:
            for mirror in self.work[unit]:
                by_table.setdefault(mirror.table.name, (mirror, []))[1].append(unit.key)
        # The fence must hold until the target has committed, so its transaction ends last.
        with ExitStack() as fence, target.transaction():
            if first:
                first(target)
            else:
                lock_units(target, self.gateway, units)
            books = self.gateway.books(target)
            entries = [
                entry
                for _, (mirror, keys) in sorted(by_table.items())
                for entry in self._replace(books, mirror, keys)
            ]
            books.write(entries)
            platform = target
            if self.gateway.spec.target.url:
                platform = self._connection("platform", self.gateway.home.connect)
                fence.enter_context(platform.transaction())
            self.attempt.fence(platform)
        self._announce(units, by_table, entries, time.monotonic() - started)

    def _replace(self, books: Books, mirror: Mirror, keys: list[TenantYear]) -> list[Entry]:
        target, staging, spool = books.target, mirror.staging, mirror.spool
        now = books.slices(mirror.table.name, {key.tenant for key in keys})
        # A run that read the source after this one did has the newer rows.
        keys = [
            k for k in keys if k not in now or (now[k].refreshed_at or _LONG_AGO) <= self.read_at
        ]
        if not keys:
            return []
        is_untouched = all(_loaded_at(now, k) == _loaded_at(mirror.stored, k) for k in keys)
        known = [mirror.staged.get(key, NOTHING) for key in keys] if is_untouched else None
        staging.delete(target, keys, known)
        page = staging.first_new_page(target)
        for layout in dict.fromkeys(one for key in keys for one in spool.slice(key).segments):
            staging.copy(target, layout, spool.chunks(keys, layout), self._advance)
        rows = sum(spool.slice(key).rows for key in keys)
        written = staging.written_totals(target, keys, mirror.table.summed, page, rows)
        expected = {key: mirror.expected(key) for key in keys}
        if failed := differences(mirror.table, written, expected):
            raise _UnitsFailed({Unit(mirror.group, key): error for key, error in failed.items()})
        return [self._entry(mirror, key, totals) for key, totals in expected.items()]

    def _entry(self, mirror: Mirror, key: TenantYear, totals: Totals) -> Entry:
        values = dict.fromkeys(("source_rows", "staged_rows", "loaded_rows"), totals.rows)
        proof = {"sums": totals.sums, "fingerprint": mirror.fingerprint(key, is_read=True)}
        times = {"loaded_at": self.read_at, "refreshed_at": self.read_at}
        return mirror.table.name, key, {**values, **proof, **times, "error": None}

    def _advance(self, rows: int) -> None:
        self._check_running()
        with self._counting:
            self.progress.advance(rows)

    def _announce(
        self,
        units: list[Unit],
        by_table: Mapping[str, tuple[Mirror, list[TenantYear]]],
        entries: list[Entry],
        seconds: float,
    ) -> None:
        self.report.add(m.unchanged(key) for m, keys in by_table.values() for key in keys)
        self.report.add(SliceResult(t, key, v["loaded_rows"], "loaded") for t, key, v in entries)
        rows = sum(values["loaded_rows"] for *_, values in entries)
        if units:
            place = f"{units[0]}" + (f" and {len(units) - 1} more" if len(units) > 1 else "")
            counts = f"{len(entries):,} slice(s), {rows:,} rows in {seconds:.1f} s"
            log.info(
                "Checked and committed %s: %s (%s rows/s).", place, counts, f"{rows / seconds:,.0f}"
            )


def _loaded_at(slices: Mapping[TenantYear, StoredSlice], key: TenantYear) -> datetime | None:
    return slices[key].loaded_at if key in slices else None


def _explained(error: psycopg.Error) -> DdsError:
    reason = error.diag.message_primary or " ".join(str(error).split())
    if isinstance(error, psycopg.OperationalError):
        return Unreachable(f"The target failed: {reason}. The old rows stay.")
    place = (error.diag.context or "").partition("\n")[0]
    return BadData(f"The target refused the rows: {reason} ({place}). The old rows stay.")
