"""One transaction in the target, in which slices are deleted, written again and checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TypeAlias

from dds_pipelines.core.errors import DdsError
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.checks import differences
from dds_pipelines.gateways.refresh.table_sync import NOTHING, TableSync, Unit
from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES
from dds_pipelines.gateways.staging.rows import FEW_GROUPS, Totals
from dds_pipelines.gateways.staging.state import Entry, StagingState, StoredSlice
from dds_pipelines.storage.connections import Connection, fetch_value, lock

# The tables to load, for each unit.
Work: TypeAlias = Mapping[Unit, Sequence[TableSync]]

# Each unit of a transaction is a lock, and locks take the server's shared memory.
MOST_UNITS = 50
_MOST_LOCKS = 10 * MOST_UNITS


class UnitsFailed(Exception):
    """Some units of a transaction have failed their checks."""

    def __init__(self, errors: Mapping[Unit, DdsError]) -> None:
        self.errors = errors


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
    target.execute(FEW_GROUPS)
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
    """What one transaction does in the target. The caller begins and ends that transaction."""

    def __init__(self, gateway: Gateway, target: Connection, read_at: datetime) -> None:
        self.target, self.state, self._read_at = target, gateway.state(target), read_at
        self.parts: list[Replacement] = []
        self._commit_lock = ("gateway commit", gateway.schema, gateway.spec.source_id)
        target.execute(OWN_WRITES)

    def add(self, sync: TableSync, keys: list[TenantYear]) -> None:
        """Delete the old rows of these slices of one table."""
        self.parts.append(Replacement(self.state, sync, keys, self._read_at))

    def finish(self, advance: Callable[[int], None], last_check: Callable[[], None]) -> list[Entry]:
        """Write the new rows from the spill file, check them, and note them in the state.

        From `last_check` until this transaction ends, no other of the DatenquellenID commits.
        """
        entries = []
        for part in self.parts:
            entries += part.write(advance)
        lock(self.target, *self._commit_lock)
        last_check()
        now = {"committed_at": fetch_value(self.target, "SELECT clock_timestamp()")}
        self.state.write((table, key, {**values, **now}) for table, key, values in entries)
        return entries


class Replacement:
    """The replacement of some slices of one table, within a `Load`."""

    def __init__(
        self, state: StagingState, sync: TableSync, keys: list[TenantYear], read_at: datetime
    ) -> None:
        self.sync, self._target, self._read_at = sync, state.target, read_at
        # First, so that the state is read after a TRUNCATE that is under way.
        sync.staging.lock(self._target)
        now = state.slices(sync.table.name, {key.tenant for key in keys})
        self.overtaken = {k: now[k] for k in keys if k in now and self._is_overtaken(now[k])}
        self.keys = keys = [key for key in keys if key not in self.overtaken]
        self.rows_before = {key: now[key].loaded_rows or 0 for key in keys if key in now}
        # The slices that someone else had changed, and how.
        self.damage: dict[TenantYear, str] = {}
        if keys:
            self.damage = state.clear_damage(sync.table.name, keys)
            known = None
            if all(_loaded_at(now, key) == _loaded_at(sync.stored, key) for key in keys):
                known = None if self.damage else [sync.staged.get(key, NOTHING) for key in keys]
                for key in filter(sync.is_damaged, keys):
                    self.damage.setdefault(key, "the count or a sum is not what was loaded")
            sync.staging.delete(self._target, keys, known)

    def _is_overtaken(self, stored: StoredSlice) -> bool:
        """A run that read later has newer rows. Finding them unchanged is not enough for force."""
        latest = stored.loaded_at if self.sync.is_forced else stored.refreshed_at
        return latest is not None and latest > self._read_at

    def write(self, advance: Callable[[int], None]) -> list[Entry]:
        """Copy the slices' rows into staging, and check them. Returns their new state."""
        if not self.keys:
            return []
        sync, target, held = self.sync, self._target, None
        for layout, chunks in sync.spill.chunks(self.keys).items():
            held = held or sync.staging.held(target)
            sync.staging.copy(target, layout, chunks, advance, held.types)
        rows = sum(sync.spill.slice(key).rows for key in self.keys)
        written = sync.staging.written_totals(target, self.keys, sync.table.summed, held, rows)
        expected = {key: sync.expected(key) for key in self.keys}
        if failed := differences(sync.table, written, expected):
            raise UnitsFailed({Unit(sync.group, key): error for key, error in failed.items()})
        return [self._entry(key, totals) for key, totals in expected.items()]

    def _entry(self, key: TenantYear, totals: Totals) -> Entry:
        values = dict.fromkeys(("source_rows", "staged_rows", "loaded_rows"), totals.rows)
        proof: dict[str, object] = {
            "sums": totals.sums,
            "fingerprint": self.sync.fingerprint(key),
        }
        proof["slicing"] = self.sync.slicing.of(key)
        times = {"loaded_at": self._read_at, "refreshed_at": self._read_at}
        return self.sync.table.name, key, {**values, **proof, **times, "error": None}


def _loaded_at(slices: Mapping[TenantYear, StoredSlice], key: TenantYear) -> datetime | None:
    return slices[key].loaded_at if key in slices else None
