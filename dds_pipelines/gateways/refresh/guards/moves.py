"""Keeps a row that moves between slices from being staged twice, or not at all.

Counts show most moves before the load, and the other slice is then loaded too. The last check
before a commit finds the rest, such as those that an overlapping run brings about. Such units are
read again, and commit together. A closed year cannot commit, so the slices that may have traded
rows with it wait.
"""

import logging
import shlex
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import product

from dds_pipelines.core.errors import DdsError, PermanentError
from dds_pipelines.gateways.config.privacy import tenant_columns
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.guards.losses import HeldSlices
from dds_pipelines.gateways.refresh.plan import RefreshPlan, TablePlan
from dds_pipelines.gateways.refresh.table_sync import TableSync, Unit
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.staging.merge import Merge
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT
from dds_pipelines.gateways.staging.state import StagingState
from dds_pipelines.gateways.staging.transaction import Load, ReadAgain, TableWrite, UnitsFailed

log = logging.getLogger(__name__)


class Ties:
    """The sets of units that commit together or not at all."""

    def __init__(self) -> None:
        self._sets: dict[Unit, set[Unit]] = {}

    def add(self, units: Iterable[Unit]) -> None:
        sets = {id(s): s for s in (self._sets.setdefault(u, {u}) for u in units)}
        parts = sorted(sets.values(), key=len)
        for part in parts[:-1]:
            parts[-1] |= part
            self._sets |= dict.fromkeys(part, parts[-1])

    def has(self, unit: Unit) -> bool:
        return len(self.of(unit)) > 1

    def of(self, unit: Unit) -> set[Unit]:
        return self._sets.get(unit) or {unit}

    @property
    def units(self) -> set[Unit]:
        return set(self._sets)

    def bundles(self, units: Iterable[Unit]) -> list[list[Unit]]:
        bundles: defaultdict[object, list[Unit]] = defaultdict(list)
        for unit in units:
            bundles[id(self._sets[unit]) if self.has(unit) else unit].append(unit)
        return list(bundles.values())

    def spread(self, failures: Mapping[Unit, str]) -> dict[Unit, str]:
        """Add the units that fail because they are tied to these."""
        spread = dict(failures)
        for [unit, *_] in self.bundles(failures):
            reason = f"It waits for {unit}, since rows may have moved between the two."
            for other in self.of(unit):
                spread.setdefault(other, f"{reason} {failures[unit]}")
        return spread


def follow_moves(comparison: Comparison) -> None:
    """Also choose the slices that have lost what the chosen ones have gained, and the reverse."""
    while True:
        partners = {
            Unit(sync.group, key)
            for sync in comparison.syncs
            for key in (*_partners(comparison, sync), *_closed_partners(comparison, sync))
        } - comparison.added
        if not (partners and (added := comparison.add(partners))):
            return
        log.info("Rows may have moved, so the run includes %s.", _listed(added))


def _partners(comparison: Comparison, sync: TableSync) -> Iterator[TenantYear]:
    gains = {key: gain for key in sync.chosen if (gain := sync.gain(key))}
    gained = sum(gain for gain in gains.values() if gain > 0)
    losers = [key for key, gain in gains.items() if gain < 0]
    if not losers and not (gained and any(map(sync.loaded_rows, {*sync.stored} - sync.chosen))):
        return
    sync = comparison.widen(sync, to_all_tenants=sync.has_tenant_column)
    present = comparison.present_tenants()
    for key in sync.known_keys() - sync.chosen:
        gain = sync.gain(key)
        if key.tenant and key.tenant not in present:
            continue
        if gain < 0 < gained:
            # A year that the source has archived stays, if a move out of it would show otherwise.
            if -gain <= gained or (not sync.table.key and sync.source_rows(key)):
                yield key
        elif gain > 0 and (lost := -sum(gains[k] for k in losers if _may_trade(sync, k, key))):
            is_new = gain <= lost and sync.is_chosen(key, comparison.standing)
            if sync.loaded_rows(key) or is_new:
                yield key


def _closed_partners(comparison: Comparison, sync: TableSync) -> Iterator[TenantYear]:
    """Where no key would reveal a move, each closed slice that may have changed is compared."""
    table = sync.table
    if table.key and table.spec.year_source not in table.key:
        return
    closed = [k for k in sync.stored.keys() - sync.chosen if sync.is_closed(k)]
    if closed and not all(map(sync.is_unchanged, sync.chosen)):
        sync = comparison.widen(sync, to_all_tenants=sync.has_tenant_column)
        # A year that the source has archived is left to the counts.
        yield from (key for key in closed if key in sync.found and sync.differs(key) is not False)


def _may_trade(sync: TableSync, loser: TenantYear, gainer: TenantYear) -> bool:
    """Tenants gain rows all the time, so between two of them the counts must match."""
    return loser.tenant == gainer.tenant or (
        sync.has_tenant_column and sync.gain(loser) == -sync.gain(gainer)
    )


def _listed(units: Collection[Unit]) -> str:
    first = min(units, key=lambda unit: unit.key.order)
    return f"{first} and {len(units) - 1:,} more" if len(units) > 1 else str(first)


class Moves:
    """What a run's transactions know of rows that change their slice. They share it."""

    def __init__(self, gateway: str, plan: RefreshPlan, held: HeldSlices, ties: Ties) -> None:
        self.ties, self._read_at = ties, plan.read_at
        self._gateway, self._plan, self._held = gateway, plan, held
        # The units that must be read again, each with those that hold some of its rows.
        self.again = Ties()
        self.unfinished: set[Unit] = set()
        self._lock = threading.Lock()
        # By table: the slices whose old rows may belong elsewhere by now.
        self._stale: dict[str, set[TenantYear]] = {}
        self._last_commit: dict[str, datetime | None] = {}
        for table in plan.tables:
            self._learn(table)

    def _learn(self, table: TablePlan) -> None:
        name, sync, stored = table.name, table.sync, table.sync.stored
        self._last_commit[name] = max(
            filter(None, (s.committed_at for s in stored.values())), default=None
        )
        self._stale[name] = {
            key
            for key, known in stored.items()
            if (known.loaded_rows or known.staged_rows)
            and (key in sync.damaged or not sync.is_scanned(key) or sync.differs(key) is not False)
        }
        for keys in _tied_keys(sync, table.actions.keys()):
            self.ties.add(Unit(sync.group, key) for key in keys)

    def tie_by_rows(
        self,
        spec: GatewaySpec,
        state: StagingState,
        warn: Callable[[str], None],
        check_cancelled: Callable[[], None],
    ) -> None:
        """Tie the slices that may have traded rows, so that none trades with one that is held."""
        target = state.target
        for table in self._plan.tables:
            sync, held = table.sync, self._held[table.name]
            read = table.wanted - sync.identical - sync.spill.errors.keys()
            keys = [key for key in read if not sync.is_unchanged(key)]
            if not any(sync.spill.slice(key).rows for key in keys) or sync.spill.is_first:
                continue
            with target.transaction(force_rollback=True):
                columns = state.tables(table.name)[table.name].columns
                merge = Merge(target, sync, keys, columns, lambda rows: check_cancelled())
                is_keyed = bool(sync.table.key) and not any(
                    sync.staging.ambiguous(target, rows) for rows in (merge.old, merge.new)
                )
                traded = merge.traded(*_known_by(spec, sync.table, is_keyed))
            pairs = [(a, b) for a, b in traded if sync.has_tenant_column or a.tenant == b.tenant]
            for pair in pairs:
                self.ties.add(Unit(sync.group, key) for key in pair)
            if not is_keyed and any((a in held) != (b in held) for a, b in pairs):
                warn(
                    f"{table.name} has no key that tells its rows apart, so a row that one slice "
                    "has lost may be any that another has gained. With a unique `key` in its "
                    "entry, only the slices that have traded rows wait for a closed year."
                )

    def failures(self, own: Mapping[Unit, str]) -> dict[Unit, str]:
        """Before the load: these units, and those that must not commit without them.

        After a loss a table waits for its whole tenant, so only a tie with another tenant fails it.
        """
        held = {
            unit: result.error or ""
            for table in self._plan.tables
            for key, result in self._held[table.name].items()
            if self.ties.has(unit := Unit(table.sync.group, key))
            and (
                table.sync.is_closed(key)
                or any(tied.key.tenant != key.tenant for tied in self.ties.of(unit))
            )
        }
        return self.ties.spread(held | dict(own))

    def put_off(self, pairs: Collection[tuple[Unit, Unit]]) -> set[Unit]:
        """Returns the units that wait for the next read."""
        waiting = {tied for unit, _ in pairs for tied in self.ties.of(unit)}
        with self._lock:
            self.unfinished |= waiting
            for unit, other in pairs:
                self.again.add([*self.ties.of(unit), *self.ties.of(other)])
        log.info(
            "Staging does not fit what was read of %s, which will be read again.", _listed(waiting)
        )
        return waiting

    def note_commit(self, load: Load) -> None:
        with self._lock:
            for part in load.writes:
                self._stale[part.sync.table.name].difference_update(part.keys)

    def check(self, load: Load) -> None:
        """Raise if a slice outside the transaction holds rows that the transaction has written."""
        pairs: set[tuple[Unit, Unit]] = set()
        failed: dict[Unit, DdsError] = {}
        for part in load.writes:
            sync = part.sync
            for key, other in self._doubled(load, part):
                pairs.add((Unit(sync.group, key), Unit(sync.group, other)))
                if other.tenant in self._plan.kept_tenants:
                    failed[Unit(sync.group, key)] = self._kept_twice(sync, other.tenant)
        if failed:
            raise UnitsFailed(failed)
        if pairs:
            raise ReadAgain(pairs)

    def _doubled(self, load: Load, part: TableWrite) -> Iterator[tuple[TenantYear, TenantYear]]:
        sync, name, replaced = part.sync, part.sync.table.name, set(part.keys)
        if not (ours := [key for key in replaced if sync.source_rows(key)]):
            return
        # What other runs have loaded or confirmed need not fit what this one has read.
        theirs = load.state.loaded_by_others(name, self._last_commit[name], self._read_at)
        theirs |= part.overtaken
        theirs = {k: s for k, s in theirs.items() if s.loaded_rows and k not in replaced}
        yield from product(ours, (k for k, s in theirs.items() if sync.slicing.has_moved(k, s)))
        if sync.table.key:
            added = part.added
            with self._lock:
                others = (self._stale[name] - replaced) | theirs.keys()
            if load.state.has_foreign_writes(name):
                # Someone may have moved a row into any slice, even since this run was planned.
                others = sync.staging.slices(load.target) - replaced
                added = sync.staging.rows_of(ours)
            if not sync.has_tenant_column or TENANT in sync.table.key:
                tenants = {key.tenant for key in ours}
                others = {key for key in others if key.tenant in tenants}
            if added and others and FISCAL_YEAR not in sync.table.key:
                yield from sync.staging.sharing_keys(load.target, added, others)
            return
        gainers = [k for k in ours if (sync.source_rows(k) or 0) > part.rows_before.get(k, 0)]
        for other, stored in theirs.items():
            rows = sync.source_rows(other)
            if rows is None and sync.is_scanned(other):
                continue
            if (rows or 0) < (stored.loaded_rows or 0):
                near = (k for k in gainers if k.tenant == other.tenant or sync.has_tenant_column)
                yield from product(near, [other])

    def _kept_twice(self, sync: TableSync, tenant: str) -> DdsError:
        purge = f"dds gateway purge {self._gateway} --tenant {shlex.quote(tenant)} --yes"
        return PermanentError(
            f"Rows of {sync.table.name} have the same keys as rows that are kept for the "
            f"vanished tenant {tenant}, and would be staged twice. Remove those with `{purge}`."
        )


def _known_by(spec: GatewaySpec, table: Table, is_keyed: bool) -> tuple[list[str], list[str]]:
    """The columns that tell a row within its slice, and those that it keeps in a move.

    Without a key, a move may change any value.
    """
    if not is_keyed:
        versions = {*table.version_columns, table.spec.version_column}
        return [column.name for column in table.columns if column.name not in versions], []
    key = [name for name in table.key if name not in (TENANT, FISCAL_YEAR)]
    placing = (*tenant_columns(spec, table), table.spec.year_source)
    return key, [name for name in key if name not in placing]


def _tied_keys(sync: TableSync, keys: Collection[TenantYear]) -> Iterator[Iterable[TenantYear]]:
    """Slices that are sliced anew, and those that may have traded rows where no key would tell."""
    by_tenant: defaultdict[str | None, list[TenantYear]] = defaultdict(list)
    for key in keys:
        by_tenant[key.tenant].append(key)
    if any(map(sync.has_new_tenant_rule, keys)):
        yield keys
    moved = {k.tenant for k, stored in sync.stored.items() if sync.slicing.has_moved(k, stored)}
    yield from (by_tenant[tenant] for tenant in moved & by_tenant.keys())
    if not sync.table.key:
        gains = {key: sync.gain(key) for key in keys}
        by_size: defaultdict[int, list[TenantYear]] = defaultdict(list)
        for key in keys if sync.has_tenant_column else ():
            by_size[abs(gains[key])].append(key)
        for near in (*by_tenant.values(), *by_size.values()):
            if min(map(gains.__getitem__, near)) < 0 < max(map(gains.__getitem__, near)):
                yield [key for key in near if gains[key]]
