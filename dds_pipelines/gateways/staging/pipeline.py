"""Pipelined loading: transactions that begin, and take rows, while the source is still being read.

They only append rows, and lock no unit. The `Committer` completes them like any other, so nothing
here decides what commits. One that is given up costs only time, since its rows are still in the
spill file.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from time import monotonic

import psycopg

from dds_pipelines.core.errors import Cancelled, DdsError
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.plan import Action, RefreshPlan
from dds_pipelines.gateways.refresh.table_sync import Group, TableSync, Unit
from dds_pipelines.gateways.staging.transaction import MOST_UNITS, Load, Work, keys_by_table
from dds_pipelines.storage.connections import fetch_value

log = logging.getLogger(__name__)

# Fewer rows, or fewer in a second, are not worth an open transaction.
ENOUGH_ROWS = 10_000
PATIENCE_SECONDS = 10.0
_POLL_SECONDS, _LOOK_AROUND_SECONDS = 0.02, 1.0
_IS_IN_THE_WAY = """
    SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND locktype = 'relation'
                   AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))"""


class Pipeline:
    """One transaction that follows the spill file, in a thread of its own."""

    def __init__(self, work: Work, begin: Callable[[], Load]) -> None:
        self.units, self.tables = set(work), keys_by_table(work)
        self.stage = next(iter(work)).stage
        self.load: Load | None = None
        self.rows = 0
        # By table: how many rows had been read when none was left to send.
        self._caught_up = dict.fromkeys(self.tables, 0)
        self._begin, self._is_wanted, self._stopped = begin, True, threading.Event()
        self._thread = threading.Thread(target=self._run, name="pipeline")
        self._thread.start()

    def take(self) -> Load | None:
        """Stop following, and hand the open transaction over if there is one."""
        self._stopped.set()
        self._thread.join()
        load, self.load = self.load, None
        return load

    def interrupt(self) -> None:
        self._is_wanted = False
        self._stopped.set()
        if load := self.load:
            with suppress(psycopg.Error):
                load.target.cancel_safe(timeout=2)

    def close(self) -> None:
        """Roll back, unless the transaction was taken."""
        while self._thread.is_alive():
            self.interrupt()
            self._thread.join(5 * _POLL_SECONDS)
        self._roll_back(self.take())

    def _roll_back(self, load: Load | None) -> None:
        if load:
            with closing(load.target), suppress(psycopg.Error, psycopg.Rollback), load.transaction:
                raise psycopg.Rollback

    def _run(self) -> None:
        syncs = [sync for sync, _ in self.tables.values()]
        while not any(map(_is_read_fast, syncs)):
            if self._stopped.wait(_POLL_SECONDS):
                return
        try:
            self.load = self._begin()
            self._follow(self.load)
        except (DdsError, psycopg.Error) as error:
            log.debug("The rows will be loaded after the read: %s", type(error).__name__)
            load, self.load = self.load, None
            self._roll_back(load)

    def _follow(self, load: Load) -> None:
        load.target.execute("SET LOCAL lock_timeout = '1s'")
        began = wrote = looked = monotonic()
        while not self._stopped.is_set():
            if sum(self._send(load, *table) for table in self.tables.values()):
                wrote = monotonic()
            elif monotonic() - wrote > max(PATIENCE_SECONDS, wrote - began):
                raise Cancelled("The pause has lasted longer than the writing.")
            else:
                self._stopped.wait(_POLL_SECONDS)
            if monotonic() - looked > _LOOK_AROUND_SECONDS:
                looked = monotonic()
                # PostgreSQL could not see a deadlock that runs through our other connections.
                if fetch_value(load.target, _IS_IN_THE_WAY):
                    raise Cancelled("Another session waits for the table.")
        load.target.execute("SET LOCAL lock_timeout = DEFAULT")

    def _send(self, load: Load, sync: TableSync, keys: list[TenantYear]) -> int:
        """Send some of the table's new rows, and return how many."""
        read, before = sync.spill.progress.done, self.rows
        if read > self._caught_up[sync.table.name]:
            if sync.has_late_columns:
                raise Cancelled("The table must be changed first.")
            load.feed(sync).send(keys, self._advance, in_part=True)
            if self.rows == before:
                self._caught_up[sync.table.name] = read
        return self.rows - before

    def _advance(self, rows: int) -> None:
        if not self._is_wanted:
            raise Cancelled("It is no longer wanted.")
        self.rows += rows


def _is_read_fast(sync: TableSync) -> bool:
    progress = sync.spill.progress
    return progress.done > ENOUGH_ROWS * max(1, progress.seconds)


def pipelined_work(plan: RefreshPlan, parallel: int) -> Iterator[Work]:
    """Deal out the largest units whose rows will surely be written whole, if they are many."""
    work: defaultdict[Unit, list[TableSync]] = defaultdict(list)
    rows: defaultdict[Group, dict[Unit, int]] = defaultdict(dict)
    for table in plan.tables if plan.request.truncate is None else ():
        sync = table.sync
        for key in sorted(table.wanted, key=lambda key: key.order):
            if table.actions[key] is Action.LOAD and sync.table.columns and sync.is_replaced(key):
                work[unit := Unit(sync.group, key)].append(sync)
                count = sync.in_source(key).rows
                more = ENOUGH_ROWS + 1 if count is None else count
                rows[sync.group][unit] = rows[sync.group].get(unit, 0) + more
    # Groups commit one after the other, so a transaction keeps to one.
    sizes = max(rows.values(), key=lambda group: sum(group.values()), default={})
    # What commits earlier needs one of the connections.
    stages = [table.sync.group.stage for table in plan.tables if table.wanted]
    parallel -= any(unit.stage > min(stages) for unit in sizes)
    largest = sorted(sizes, key=lambda unit: -sizes[unit])[: MOST_UNITS * parallel]
    for units in (largest[number::parallel] for number in range(parallel)):
        if sum(sizes[unit] for unit in units) > ENOUGH_ROWS:
            yield {unit: work[unit] for unit in units}
