"""Writes slices in the target. A transaction holds whole units, so none is ever seen half."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial

import psycopg

from dds_pipelines.core.errors import Cancelled, DdsError
from dds_pipelines.core.progress import Progress
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.guards.moves import Moves
from dds_pipelines.gateways.refresh.remarks import Remarks
from dds_pipelines.gateways.refresh.report import CHANGES, Report
from dds_pipelines.gateways.refresh.table_sync import Stage, Unit
from dds_pipelines.gateways.staging.pipeline import Pipeline
from dds_pipelines.gateways.staging.transaction import (
    MOST_UNITS,
    Load,
    ReadAgain,
    StartOver,
    UnitsFailed,
    Work,
    connect_for_loading,
    keys_by_table,
    lock_units,
)
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.storage.connections import Connection
from dds_pipelines.storage.errors import translate

log = logging.getLogger(__name__)

# Small units share a transaction: each one costs several statements for each table.
_FEW_ROWS, _ENOUGH_TRANSACTIONS = 50_000, 24


def packed(bundles: Sequence[list[Unit]], rows: Mapping[Unit, int]) -> Iterator[list[Unit]]:
    """Pack small bundles of units into transactions. A bundle's units stay together."""
    sizes = [sum(rows[unit] for unit in bundle) for bundle in bundles]
    limit = max(_FEW_ROWS, sum(sizes) // _ENOUGH_TRANSACTIONS)
    batch: list[Unit] = []
    size = 0
    for bundle, more in zip(bundles, sizes, strict=True):
        if batch and (size + more > limit or len(batch) >= MOST_UNITS):
            yield batch
            batch, size = [], 0
        batch += bundle
        size += more
    if batch:
        yield batch


class Committer:
    """Loads, checks and commits a refresh's units, stage by stage."""

    def __init__(
        self,
        gateway: Gateway,
        attempt: Attempt,
        report: Report,
        work: Work,
        read_at: datetime,
        moves: Moves,
    ) -> None:
        self._moves, self._ties = moves, moves.ties
        self.gateway, self.attempt, self.report = gateway, attempt, report
        self.work, self.read_at = work, read_at
        self.rows = {u: sum(m.spill.slice(u.key).rows for m in ms) for u, ms in work.items()}
        self.progress = Progress("Loading", sum(self.rows.values()))
        self._idle_targets, self._idle_platforms = deque[Connection](), deque[Connection]()
        self._connections: list[Connection] = []
        self._pipelines: Sequence[Pipeline] = ()
        self._stopped = threading.Event()
        self._counting = threading.Lock()
        self.changes = Remarks()

    def publish(
        self, parallel: int, tick: Callable[[], None], pipelines: Sequence[Pipeline] = ()
    ) -> None:
        """Commit all units. Those that `pipelines` have begun go on in the same transactions."""
        units = sorted(self.work, key=lambda unit: (unit.group, unit.key.order))
        self._pipelines = pipelines
        with self._connected():
            for stage in Stage:
                bundles = self._ties.bundles(unit for unit in units if unit.stage is stage)
                tasks = [self._resumed(p, bundles) for p in pipelines if p.stage is stage]
                batches = bundles if stage is Stage.SHARED else packed(bundles, self.rows)
                tasks += [partial(self._publish, batch) for batch in batches]
                waiting = sum(1 for p in pipelines if p.load and p.stage > stage)
                self._run(tasks, max(1, parallel - waiting), tick)

    def _resumed(self, pipeline: Pipeline, bundles: list[list[Unit]]) -> Callable[[], None]:
        """The task that completes the pipeline's transaction. It takes its units from `bundles`."""
        if not pipeline.load:
            return pipeline.close
        units = [unit for bundle in bundles if pipeline.units & set(bundle) for unit in bundle]
        bundles[:] = [bundle for bundle in bundles if not pipeline.units & set(bundle)]

        def resume() -> None:
            if load := pipeline.take():
                self._connections.append(load.target)
                self._advance(pipeline.rows)
            self._publish(units, load)

        return resume

    def replace_all(self, truncate: Callable[[Connection], None], tick: Callable[[], None]) -> None:
        """TRUNCATE and every unit in one transaction, so that a failure loses nothing."""

        def carry_out() -> None:
            try:
                self._transaction(list(self.work), first=truncate)
            except UnitsFailed as failed:
                raise next(iter(failed.errors.values())) from None

        with self._connected():
            self._run([carry_out], 1, tick)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            with self.attempt.on_cancel(self._interrupt):
                yield
        finally:
            for connection in self._connections:
                connection.close()

    def _run(self, tasks: list[Callable[[], None]], threads: int, tick: Callable[[], None]) -> None:
        pool = ThreadPoolExecutor(threads, "publish")
        try:
            waiting = set(map(pool.submit, tasks))
            while waiting:
                done, waiting = wait(waiting, 0.25, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                tick()
        except BaseException:
            self._interrupt()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _interrupt(self) -> None:
        self._stopped.set()
        for pipeline in self._pipelines:
            pipeline.interrupt()
        for connection in list(self._connections):
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=2)

    def _check_running(self) -> None:
        self.attempt.check_cancelled()
        if self._stopped.is_set():
            raise Cancelled("The run was stopped.")

    def _publish(self, units: list[Unit], begun: Load | None = None) -> None:
        """Load the units in one transaction. If some fail, load the others again without them."""
        try:
            self._transaction(units, begun)
        except StartOver:
            if units:
                self._publish(units)
        except (UnitsFailed, ReadAgain) as stop:
            if isinstance(stop, UnitsFailed):
                left_out = self.fail(stop.errors)
            else:
                left_out = self._moves.put_off(stop.pairs)
            if rest := [unit for unit in units if unit not in left_out]:
                self._publish(rest)
        except psycopg.Error as error:
            self._check_running()
            bundles = self._ties.bundles(units)
            if begun and len(bundles) == 1:
                self._publish(units)
            elif len(bundles) == 1:
                self.fail({units[0]: translate(error, "The target failed", "The old rows stay.")})
            elif bundles:
                for half in (bundles[: len(bundles) // 2], bundles[len(bundles) // 2 :]):
                    self._publish([unit for bundle in half for unit in bundle])

    def fail(self, errors: Mapping[Unit, DdsError]) -> set[Unit]:
        """Returns those units, and the ones that are tied to them."""
        own = {unit: self.report.error(str(unit), error) for unit, error in errors.items()}
        messages = self._ties.spread(own)
        for unit, message in messages.items():
            self.report.add(sync.failed(unit.key, message) for sync in self.work.get(unit, ()))
        return set(messages)

    def _borrow(self, idle: deque[Connection], connect: Callable[[], Connection]) -> Connection:
        """Connections are used again, so there are never more than transactions at once."""
        with suppress(IndexError):
            while (connection := idle.pop()).closed:
                pass
            return connection
        self._connections.append(connection := connect())
        return connection

    def _transaction(
        self,
        units: list[Unit],
        begun: Load | None = None,
        first: Callable[[Connection], None] | None = None,
    ) -> None:
        self._check_running()
        gateway, by_table = self.gateway, keys_by_table({unit: self.work[unit] for unit in units})
        load = begun or self._begin()
        target = load.target
        # The fence must hold until the target has committed, so its transaction ends last.
        with ExitStack() as afterwards, load.transaction:
            afterwards.callback(self._idle_targets.append, target)
            if first:
                first(target)
            else:
                lock_units(target, gateway, units)
            for _, (sync, keys) in sorted(by_table.items()):
                load.add(sync, keys)
            load.finish(self._advance, lambda: None if first else self._moves.check(load))
            platform = target
            if gateway.spec.target.url:
                platform = self._borrow(self._idle_platforms, gateway.project_folder.connect)
                afterwards.callback(self._idle_platforms.append, platform)
                afterwards.enter_context(platform.transaction())
            self.attempt.fence(platform)
        self._moves.note_commit(load)
        self.changes.add(load)
        self._announce(units, load, time.monotonic() - load.started)

    def _begin(self) -> Load:
        target = self._borrow(self._idle_targets, partial(connect_for_loading, self.gateway))
        return Load(self.gateway, target, self.read_at, self.attempt.run.id, self.report.warn)

    def _advance(self, rows: int) -> None:
        self._check_running()
        with self._counting:
            self.progress.advance(rows)

    def _announce(self, units: list[Unit], load: Load, seconds: float) -> None:
        results = [result for write in load.writes for result in write.results()]
        self.report.add(results)
        for write in load.writes:
            self.report.mended.update((write.sync.table.name, key) for key in write.mended)
        if units:
            place = f"{units[0]}" + (f" and {len(units) - 1} more" if len(units) > 1 else "")
            counts = ", ".join(
                f"{sum((result.changes or {}).get(change, 0) for result in results):,} {change}"
                for change in CHANGES
            )
            speed = f"{sum(map(self.rows.__getitem__, units)) / seconds:,.0f} rows/s"
            slices = counted(len(results), "slice")
            log.info(
                "Checked and committed %s: %s in %.1f s (%s); rows: %s.",
                *(place, slices, seconds, speed, counts),
            )
