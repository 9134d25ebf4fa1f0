"""One transaction in the target, in which slices are written and checked."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from itertools import filterfalse
from typing import TypeAlias

from dds_pipelines.core.errors import DdsError
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.checks import check_balances, differences
from dds_pipelines.gateways.refresh.report import CHANGES, SliceOutcome, SliceResult
from dds_pipelines.gateways.refresh.table_sync import TableSync, Unit
from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES
from dds_pipelines.gateways.staging.merge import Merge
from dds_pipelines.gateways.staging.rows import FEW_GROUPS, NOTHING, Feed, Totals
from dds_pipelines.gateways.staging.state import Entry, StoredSlice
from dds_pipelines.storage.connections import Connection, fetch_value, lock

# The tables to load, for each unit.
Work: TypeAlias = Mapping[Unit, Sequence[TableSync]]

# Each unit of a transaction is a lock, and locks take the server's shared memory.
MOST_UNITS = 50
_MOST_LOCKS = 10 * MOST_UNITS
# If more rows than these are most of a slice, it is replaced, and they are only counted.
MANY_CHANGES = 10_000


class UnitsFailed(Exception):
    """Some units of a transaction have failed their checks."""

    def __init__(self, errors: Mapping[Unit, DdsError]) -> None:
        self.errors = errors


class ReadAgain(Exception):
    """What was read of some units does not fit what staging holds by now."""

    def __init__(self, pairs: Collection[tuple[Unit, Unit]]) -> None:
        # A unit that was being loaded, and one that must commit with it. They may be the same.
        self.pairs = pairs


class StartOver(Exception):
    """Rows that a transaction took while the source was being read are not wanted after all."""


def keys_by_table(work: Work) -> dict[str, tuple[TableSync, list[TenantYear]]]:
    """The same work by table: for each, the slices to load."""
    tables: dict[str, tuple[TableSync, list[TenantYear]]] = {}
    for unit, syncs in work.items():
        for sync in syncs:
            tables.setdefault(sync.table.name, (sync, []))[1].append(unit.key)
    return tables


def connect_for_loading(gateway: Gateway) -> Connection:
    """Connect to the target with the planner settings that loading needs."""
    target = gateway.connect()
    target.execute(f"{FEW_GROUPS}; SET work_mem = '32MB'")
    return target


def lock_units(target: Connection, gateway: Gateway, units: Iterable[Unit]) -> None:
    """Lock the units against other writers, in one order, so that writers cannot deadlock."""
    whole = ("gateway units", gateway.schema, gateway.spec.source_id)
    names = sorted(repr((gateway.schema, gateway.spec.source_id, *unit)) for unit in units)
    if len(names) > _MOST_LOCKS:
        lock(target, *whole)
        return
    target.execute("SELECT pg_advisory_xact_lock_shared(hashtextextended(%s, 0))", [repr(whole)])
    query = "SELECT pg_advisory_xact_lock(hashtextextended(name, 0)) FROM unnest(%s::text[]) name"
    target.execute(query, [names])


class Load:
    """What one transaction does in the target. The caller ends it by leaving `transaction`."""

    def __init__(
        self,
        gateway: Gateway,
        target: Connection,
        read_at: datetime,
        run_id: int,
        warn: Callable[[str], None],
    ) -> None:
        self.target, self.state = target, gateway.state(target)
        self.read_at, self.run_id, self.warn = read_at, run_id, warn
        self.writes: list[TableWrite] = []
        self.started = time.monotonic()
        self._commit_lock = ("gateway commit", gateway.schema, gateway.spec.source_id)
        self._feeds: dict[str, Feed] = {}
        with ExitStack() as stack:
            stack.enter_context(target.transaction())
            target.execute(OWN_WRITES)
            self.transaction = stack.pop_all()

    def feed(self, sync: TableSync) -> Feed:
        if (name := sync.table.name) not in self._feeds:
            self._feeds[name] = Feed(self.target, sync.staging, sync.spill)
        return self._feeds[name]

    def add(self, sync: TableSync, keys: list[TenantYear]) -> None:
        """Take these slices of one table into the transaction."""
        self.writes.append(TableWrite(self, sync, keys))

    def finish(self, advance: Callable[[int], None], last_check: Callable[[], None]) -> None:
        """Write the new rows from the spill file, check them, and note them in the state.

        From `last_check` until this transaction ends, no other of the DatenquellenID commits.
        """
        replaced = {write.sync.table.name: write.replaced for write in self.writes}
        for name, feed in self._feeds.items():
            if feed.cursor.is_outdated or feed.cursor.begun.keys() - replaced.get(name, ()):
                raise StartOver
        for write in self.writes:
            write.carry_out(advance)
        lock(self.target, *self._commit_lock)
        last_check()
        now = fetch_value(self.target, "SELECT clock_timestamp()")
        self.state.write(entry for write in self.writes for entry in write.entries(now))


class TableWrite:
    """The refresh of some slices of one table, within a `Load`."""

    def __init__(self, load: Load, sync: TableSync, keys: list[TenantYear]) -> None:
        self.sync, self._load, self._target = sync, load, load.target
        # First, so that the state is read after a TRUNCATE that is under way.
        sync.staging.lock(self._target)
        now = self._now = load.state.slices(sync.table.name, {key.tenant for key in keys})
        self.overtaken = {k: now[k] for k in keys if k in now and self._is_overtaken(now[k])}
        self.keys = keys = [key for key in keys if key not in self.overtaken]
        self.rows_before = {key: now[key].loaded_rows or 0 for key in keys if key in now}
        # The slices that someone else had changed, and how.
        self.damage = load.state.clear_damage(sync.table.name, keys) if keys else {}
        # The slices that are no longer as the plan found them.
        self._moved_on = {k for k in keys if _version(now, k) != _version(sync.stored, k)}
        for key in filter(sync.is_damaged, set(keys) - self._moved_on):
            self.damage.setdefault(key, "the count or a sum is not what was loaded")
        self._read_again((self._moved_on | self.damage.keys()) & sync.patches.keys())
        self._read_again(self._moved_on & sync.identical)
        # What follows FROM to give the rows whose key is new to their slice, if there are any.
        self.added: str | None = None
        self.counts: Counter[tuple[TenantYear, str]] = Counter()
        # The slices in which rows were written, and those whose key does not tell the rows apart.
        self.written: set[TenantYear] = set()
        self.ambiguous: set[TenantYear] = set()
        self.totals = {key: sync.expected(key) for key in keys}
        keys = [key for key in keys if key not in sync.identical]
        # Rows that are known to be the same need no comparison, and are no change.
        doubtful = self._moved_on | self.damage.keys()
        self._same = {key for key in keys if key not in doubtful and sync.is_only_forced(key)}
        self._others = [key for key in keys if key not in self._same]
        self._merges = self._is_worth_merging(self._others)

    @property
    def replaced(self) -> set[TenantYear]:
        """The slices whose rows go straight into the table."""
        return self._same.union(() if self._merges else self._others)

    def _is_overtaken(self, stored: StoredSlice) -> bool:
        """A run that read later has newer rows. Finding them unchanged is not enough for force."""
        latest = stored.loaded_at if self.sync.is_forced else stored.refreshed_at
        return latest is not None and latest > self._load.read_at

    def _read_again(self, keys: Iterable[TenantYear]) -> None:
        if units := [Unit(self.sync.group, key) for key in keys]:
            raise ReadAgain([(unit, unit) for unit in units])

    def carry_out(self, advance: Callable[[int], None]) -> None:
        """Write the slices' rows and check them."""
        sync, table = self.sync, self.sync.table
        if not (keys := [key for key in self.keys if key not in sync.identical]):
            return
        staged = {**self._replace(list(self._same), advance)} if self._same else {}
        if self._others:
            write = self._merge if self._merges else self._replace_and_count
            staged |= write(self._others, advance)
        expected = {key: self.totals[key] for key in keys}
        failed = differences(table, staged, expected)
        # Key ranges that do not add up rest on something false, which all rows may mend.
        self._read_again(failed.keys() & sync.patches.keys())
        rows = sync.staging.rows_of(keys)
        if failed := check_balances(self._target, table, rows, self._load.warn) | failed:
            raise UnitsFailed({Unit(sync.group, key): error for key, error in failed.items()})

    def _is_worth_merging(self, keys: list[TenantYear]) -> bool:
        """Without old rows it only serves to record keys, which a first load does not."""
        sync = self.sync
        has_rows = self.damage or any(self.rows_before.get(k) or k in sync.staged for k in keys)
        is_few = sum(sync.spill.slice(key).rows for key in keys) <= MANY_CHANGES
        is_first = sync.spill.is_first or not sync.stored
        return bool(sync.table.key and (has_rows or (is_few and not is_first)))

    def _replace_and_count(
        self, keys: list[TenantYear], advance: Callable[[int], None]
    ) -> Mapping[TenantYear, Totals]:
        sync, staged = self.sync, self._replace(keys, advance)
        for key in keys:
            self._count_as_replaced(key, self.rows_before.get(key, 0))
        self._load.state.changes.record(self._load.run_id, sync.table.name, self.counts, None)
        self.added = sync.staging.rows_of(keys)
        return staged

    def _replace(
        self, keys: list[TenantYear], advance: Callable[[int], None]
    ) -> Mapping[TenantYear, Totals]:
        sync, target, feed = self.sync, self._target, self._load.feed(self.sync)
        is_known = not (self.damage or self._moved_on)
        known = [sync.staged.get(key, NOTHING) for key in keys] if is_known else None
        sync.staging.delete(target, keys, known, feed.held)
        feed.send(keys, advance)
        held = feed.held
        self.written.update(keys)
        if sync.table.spec.key and sync.table.key and held:
            new = f"{sync.staging.rows_of(keys)} AND {held.new_rows}"
            self.ambiguous |= sync.staging.ambiguous(target, new)
        rows = sum(sync.spill.slice(key).rows for key in keys)
        return sync.staging.written_totals(target, keys, sync.table.summed, held, rows)

    def _merge(
        self, keys: list[TenantYear], advance: Callable[[int], None]
    ) -> Mapping[TenantYear, Totals]:
        sync, staging, target, state = self.sync, self.sync.staging, self._target, self._load.state
        name, summed = sync.table.name, sync.table.summed
        merge = Merge(target, sync, keys, state.tables(name)[name].columns, advance)
        old = staging.totals(target, merge.old, summed)
        ambiguous = staging.ambiguous(target, merge.new)
        self.ambiguous |= ambiguous
        self.counts = counts = merge.compare([key for key in keys if key not in ambiguous])
        # Where the numbers do not add up, the old rows have a key twice.
        unmatched = ambiguous | {
            key
            for key in keys
            if old.get(key, NOTHING).rows + counts[key, "added"] - counts[key, "removed"]
            != sync.spill.slice(key).rows
        }
        for key in unmatched:
            self._count_as_replaced(key, old.get(key, NOTHING).rows)
        unlisted = unmatched | set(filter(self._is_mostly_changed, keys))
        replaced = unlisted | self.damage.keys()
        replaced |= {key for key, totals in old.items() if not totals.is_finite}
        if sync.is_forced:
            replaced.update(filterfalse(sync.is_closed, keys))
        deleted, inserted = merge.write(replaced, summed)
        self.written.update(deleted, inserted)
        if any(rows for (_, change), rows in self.counts.items() if change == "added"):
            self.added = merge.new if unmatched else merge.added
        counted = {place: rows for place, rows in counts.items() if place[0] in unlisted}
        listed = f"{merge.differences} AND ({staging.holds(unlisted)}) IS NOT TRUE"
        state.changes.record(self._load.run_id, name, counted, listed)
        return {
            key: self._settle(key, *(rows.get(key, NOTHING) for rows in (old, deleted, inserted)))
            for key in keys
        }

    def _settle(self, key: TenantYear, old: Totals, deleted: Totals, inserted: Totals) -> Totals:
        """What a merged slice holds now. It also completes what the slice should hold."""
        sync = self.sync
        unread = sync.loaded(key).plus(old, -1) if key in sync.patches else NOTHING
        self.totals[key] = sync.expected(key, unread)
        kept = NOTHING if old.rows == deleted.rows else old.plus(deleted, -1)
        return unread.plus(kept).plus(inserted)

    def _count_as_replaced(self, key: TenantYear, old_rows: int) -> None:
        self.counts[key, "removed"], self.counts[key, "changed"] = old_rows, 0
        self.counts[key, "added"] = self.sync.spill.slice(key).rows

    def _is_mostly_changed(self, key: TenantYear) -> bool:
        changes = sum(self.counts[key, change] for change in CHANGES)
        return changes > max(MANY_CHANGES, self.totals[key].rows // 2)

    def entries(self, now: datetime) -> Iterator[Entry]:
        """The slices' new state."""
        sync, read_at = self.sync, self._load.read_at
        for key, totals in self.totals.items():
            before = self._now[key].committed_at if key in self._now else None
            counts = dict.fromkeys(("source_rows", "staged_rows", "loaded_rows"), totals.rows)
            values = {
                "sums": totals.sums,
                "fingerprint": sync.fingerprint(key),
                "ranges": sync.ranges[key].dump() if key in sync.ranges else None,
                "slicing": sync.slicing.of(key),
                "loaded_at": read_at,
                "refreshed_at": read_at,
                "committed_at": before if before and key not in self.written else now,
                "error": None,
            }
            yield sync.table.name, key, counts | values

    @property
    def mended(self) -> list[TenantYear]:
        """The slices whose last refresh had failed, and that needed no write."""
        failed = (key for key in self.keys if key in self._now and self._now[key].error)
        return [key for key in failed if key not in self.written]

    def results(self) -> Iterator[SliceResult]:
        yield from map(self.sync.unchanged, self.overtaken)
        for key, totals in self.totals.items():
            counts = {change: self.counts[key, change] for change in CHANGES}
            outcome: SliceOutcome = "loaded" if key in self.written else "unchanged"
            yield SliceResult(self.sync.table.name, key, totals.rows, outcome, changes=counts)


def _version(slices: Mapping[TenantYear, StoredSlice], key: TenantYear) -> object:
    stored = slices.get(key)
    return (stored.loaded_at, stored.fingerprint) if stored else (None, None)
