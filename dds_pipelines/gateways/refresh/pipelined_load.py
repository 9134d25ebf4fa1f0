"""Starts to write large units while their source is still being read.

It only saves time. It commits nothing, reports no failure, waits for nobody and makes nobody wait:
whatever it gives up is loaded from the spill file afterwards.
"""

import logging
import threading
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from time import monotonic

import psycopg

from dds_pipelines.core.errors import Cancelled, DdsError
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.plan import RefreshPlan
from dds_pipelines.gateways.refresh.table_sync import Group, Stage, TableSync, Unit
from dds_pipelines.gateways.staging.transaction import (
    MOST_UNITS,
    Load,
    Work,
    connect_for_loading,
    keys_by_table,
    lock_units,
)
from dds_pipelines.storage.connections import fetch_value

log = logging.getLogger(__name__)

# With fewer rows or a slower source there is too little to gain.
ENOUGH_ROWS, ENOUGH_ROWS_A_SECOND = 10_000, 10_000
PATIENCE_SECONDS = 10.0
_POLL_SECONDS, _LOOK_AROUND_SECONDS = 0.02, 1.0
_ROUND_BYTES = 16 * 2**20
_IS_IN_THE_WAY = """
    SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND locktype IN ('relation', 'advisory')
                   AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))"""


class Lane:
    """One transaction that follows the spill file."""

    def __init__(self, gateway: Gateway, work: Work, read_at: datetime) -> None:
        self._gateway, self._read_at = gateway, read_at
        self.units, self.tables = list(work), keys_by_table(work)
        self.load: Load | None = None
        self.may_write = True
        self._is_over, self._is_abandoned = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="pipelined-load")
        self._thread.start()

    def take(self, work: Work) -> Load | None:
        """Its open transaction, if all that it has written is still wanted."""
        self._is_over.set()
        self._thread.join()
        if not (self.load and self.load.is_within(work) and all(u in work for u in self.units)):
            self.abandon()
        return self.load

    def interrupt(self) -> None:
        if load := self.load:
            with suppress(psycopg.Error):
                load.target.cancel_safe(timeout=2)

    def abandon(self) -> None:
        self._is_abandoned = True
        self._is_over.set()
        self._thread.join(_POLL_SECONDS)
        while self._thread.is_alive():
            self.interrupt()
            self._thread.join(_POLL_SECONDS * 5)
        self._roll_back()

    def _roll_back(self) -> None:
        load, self.load = self.load, None
        if load:
            load.close()

    def _run(self) -> None:
        is_sound = False
        try:
            if self._is_worthwhile():
                load = Load(self._gateway, connect_for_loading(self._gateway), self._read_at)
                self.load = load
                load.target.execute("SET LOCAL lock_timeout = '1s'")
                lock_units(load.target, self._gateway, self.units)
                self._follow(load)
                load.target.execute("SET LOCAL lock_timeout = DEFAULT")
                is_sound = True
        except (DdsError, psycopg.Error) as error:
            log.debug("The pipelined load was given up: %s", error)
        finally:
            if not is_sound:
                self._roll_back()

    def _is_worthwhile(self) -> bool:
        while not self._is_over.wait(_POLL_SECONDS) and self.may_write:
            for sync, keys in self.tables.values():
                progress = sync.spill.progress
                if progress.done >= max(ENOUGH_ROWS, progress.seconds * ENOUGH_ROWS_A_SECOND):
                    return True
                # Such a source is a database or a file. While it searches, old rows can go.
                if (progress.total or 0) >= ENOUGH_ROWS and sync.in_source(keys[0]).fingerprint:
                    return True
        return False

    def _follow(self, load: Load) -> None:
        caught_up = dict.fromkeys(self.tables, -1)
        wrote_at = looked_at = monotonic()
        while not self._is_over.is_set():
            if self._write(load, caught_up):
                wrote_at = monotonic()
            elif monotonic() - wrote_at > max(PATIENCE_SECONDS, wrote_at - load.started):
                raise Cancelled("The pause has lasted longer than the writing.")
            else:
                self._is_over.wait(_POLL_SECONDS)
            if monotonic() - looked_at > _LOOK_AROUND_SECONDS:
                looked_at = monotonic()
                # PostgreSQL could not see a deadlock that runs through our other connections.
                if fetch_value(load.target, _IS_IN_THE_WAY):
                    raise Cancelled("Another session waits for it.")

    def _write(self, load: Load, caught_up: dict[str, int]) -> bool:
        """One round. `caught_up` is how far each table had been read when nothing was left."""
        for name, (sync, keys) in self.tables.items():
            rows = sync.spill.progress.done
            has_news = (rows or sync.spill.progress.total) and rows != caught_up[name]
            if self.may_write and has_news and not sync.has_late_columns:
                load.add(sync, keys)
                [part] = (part for part in load.parts if part.sync is sync)
                if part.send(self._check_wanted, _ROUND_BYTES):
                    return True
                caught_up[name] = rows
        return False

    def _check_wanted(self, rows: int) -> None:
        if self._is_abandoned:
            raise Cancelled("It is no longer wanted.")


class PipelinedLoad:
    """The transactions that write while the source is still being read."""

    def __init__(self) -> None:
        self._lanes: list[Lane] = []
        self._handed_over: list[Lane] = []

    @property
    def waiting(self) -> int:
        """How many open transactions wait for a later stage."""
        return sum(1 for lane in self._lanes if lane.load and lane not in self._handed_over)

    def begin(self, gateway: Gateway, plan: RefreshPlan, parallel: int) -> None:
        """Start transactions for the largest of the units that are sure to be loaded."""
        work, read_at = plan.certain_work(), plan.read_at
        stages = {table.sync.group.stage for table in plan.tables if table.wanted}
        groups: defaultdict[Group, dict[Unit, int]] = defaultdict(dict)
        for unit in sorted(work, key=lambda unit: unit.key.order):
            counts = (sync.in_source(unit.key).rows for sync in work[unit])
            groups[unit.group][unit] = sum(ENOUGH_ROWS if n is None else n for n in counts)
        # Groups commit one after the other, so a transaction keeps to one.
        rows = max(groups.values(), key=lambda group: sum(group.values()), default={})
        # What commits earlier needs one of the connections.
        if any(unit.stage != min(stages) for unit in rows):
            parallel -= 1
        largest = sorted(rows, key=lambda unit: -rows[unit])[: MOST_UNITS * parallel]
        for number in range(parallel):
            units = largest[number::parallel]
            if sum(rows[unit] for unit in units) >= ENOUGH_ROWS:
                self._lanes.append(Lane(gateway, {unit: work[unit] for unit in units}, read_at))

    def release(self, sync: TableSync) -> None:
        """Let go of a table whose columns must change."""
        for lane in self._lanes:
            if sync.table.name in lane.tables:
                lane.abandon()

    def pause(self) -> int:
        """Leave the writing to the publisher. Returns how many rows were written."""
        for lane in self._lanes:
            lane.may_write = False
        loads = filter(None, (lane.load for lane in self._lanes))
        return sum(part.backlog.rows_taken for load in loads for part in load.parts)

    def hand_over(self, work: Work, stage: Stage) -> list[tuple[list[Unit], Load]]:
        """The open transactions of that stage, with the units that each holds."""
        lanes = [lane for lane in self._lanes if lane.units[0].stage == stage]
        self._handed_over += lanes
        return [(lane.units, load) for lane in lanes if (load := lane.take(work))]

    def interrupt(self) -> None:
        for lane in self._lanes:
            lane.interrupt()

    def close(self) -> None:
        for lane in self._lanes:
            lane.abandon()
