"""Keeps a row that moves between slices from being staged twice, or not at all.

Counts show most moves before the load, and the other slice is then loaded too. The last check
before a commit finds the rest, such as those that an overlapping run brings about. Such units are
read again, and commit together.
"""

import logging
import shlex
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import product

from dds_pipelines.core.errors import DdsError, PermanentError
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.plan import Survey
from dds_pipelines.gateways.refresh.table_sync import TableSync, Unit
from dds_pipelines.gateways.staging.transaction import Load, Replacement, UnitsFailed

log = logging.getLogger(__name__)

# Up to so many old rows, each transaction also searches the slices that the run has yet to replace.
_FEW_OLD_ROWS = 500_000


class RowsMoved(Exception):
    def __init__(self, pairs: Collection[tuple[Unit, Unit]]) -> None:
        # A unit that was being loaded, and one that still holds some of its rows.
        self.pairs = pairs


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


def follow_moves(stock: Survey) -> None:
    """Also choose the slices that have lost what the chosen ones have gained, and the reverse."""
    while True:
        partners = {
            Unit(mirror.group, key)
            for mirror in list(stock.mirrors)
            for key in _partners(stock, mirror)
        } - stock.added
        if not (partners and (added := stock.add(partners))):
            return
        log.info("Rows may have moved, so the run includes %s.", _listed(added))


def _partners(stock: Survey, mirror: TableSync) -> Iterator[TenantYear]:
    gains = {key: gain for key in mirror.chosen if (gain := mirror.gain(key))}
    gained = sum(gain for gain in gains.values() if gain > 0)
    losers = [key for key, gain in gains.items() if gain < 0]
    if not losers and not (
        gained and any(map(mirror.loaded_rows, {*mirror.stored} - mirror.chosen))
    ):
        return
    stock.widen(mirror, to_all_tenants=mirror.has_tenant_column)
    present = stock.present_tenants()
    for key in mirror.known_keys() - mirror.chosen:
        gain = mirror.gain(key)
        if key.tenant and key.tenant not in present:
            continue
        if gain < 0 < gained:
            # A year that the source has archived stays, if a move out of it would show otherwise.
            if -gain <= gained or (not mirror.table.key and mirror.source_rows(key)):
                yield key
        elif gain > 0 and (lost := -sum(gains[k] for k in losers if _may_trade(mirror, k, key))):
            is_new = gain <= lost and mirror.is_chosen(key, stock.standing)
            if mirror.loaded_rows(key) or is_new:
                yield key


def _may_trade(mirror: TableSync, loser: TenantYear, gainer: TenantYear) -> bool:
    """Tenants gain rows all the time, so between two of them the counts must match."""
    return loser.tenant == gainer.tenant or (
        mirror.has_tenant_column and mirror.gain(loser) == -mirror.gain(gainer)
    )


def _listed(units: Collection[Unit]) -> str:
    first = min(units, key=lambda unit: unit.key.order)
    return f"{first} and {len(units) - 1:,} more" if len(units) > 1 else str(first)


class Moves:
    """What a run's transactions know of rows that change their slice. They share it."""

    def __init__(self, stock: Survey, ties: Ties) -> None:
        self.ties, self._read_at = ties, stock.read_at
        # The units that must be read again, each with those that hold some of its rows.
        self.again = Ties()
        self.unfinished: set[Unit] = set()
        self._stock, self._lock = stock, threading.Lock()
        # By table: the slices whose old rows may belong elsewhere by now.
        self._stale: dict[str, set[TenantYear]] = {}
        # Those of them that this run will replace, where searching them each time costs too much.
        self._trusted: dict[str, set[TenantYear]] = {}
        self._last_commit: dict[str, datetime | None] = {}
        for mirror in stock.mirrors:
            self._learn(mirror)

    def _learn(self, mirror: TableSync) -> None:
        name, stored = mirror.table.name, mirror.stored
        self._last_commit[name] = max(
            filter(None, (s.committed_at for s in stored.values())), default=None
        )
        self._stale[name] = stale = {
            key
            for key, known in stored.items()
            if (known.loaded_rows or known.staged_rows)
            and (
                key in mirror.damaged
                or not mirror.is_surveyed(key)
                or mirror.differs(key) is not False
            )
        }
        replaced = {k for k in stale & mirror.wanted if mirror.gain(k) >= 0} - mirror.held.keys()
        is_many = sum(map(mirror.loaded_rows, replaced)) > _FEW_OLD_ROWS
        self._trusted[name] = replaced if is_many else set()
        for keys in _tied_keys(mirror, mirror.chosen):
            self.ties.add(Unit(mirror.group, key) for key in keys)

    def failures(self, own: Mapping[Unit, str]) -> dict[Unit, str]:
        """Before the load: these units, and those that must not commit without them.

        A held table waits for its whole tenant, so only a tie with another tenant fails its unit.
        """
        held = {
            unit: result.error or ""
            for mirror in self._stock.mirrors
            for key, result in mirror.held.items()
            if self.ties.has(unit := Unit(mirror.group, key))
            and any(tied.key.tenant != key.tenant for tied in self.ties.of(unit))
        }
        failed = self.ties.spread(held | dict(own))
        self.give_up(failed)
        return failed

    def give_up(self, units: Iterable[Unit]) -> None:
        """These units keep their old rows."""
        keys = {unit.key for unit in units}
        with self._lock:
            for trusted in self._trusted.values():
                trusted -= keys

    def put_off(self, pairs: Collection[tuple[Unit, Unit]]) -> set[Unit]:
        """Returns the units that wait for the next read."""
        waiting = {tied for unit, _ in pairs for tied in self.ties.of(unit)}
        self.give_up(waiting)
        with self._lock:
            self.unfinished |= waiting
            for unit, other in pairs:
                self.again.add([*self.ties.of(unit), other])
        log.info("Rows have moved to or from %s, which will be read again.", _listed(waiting))
        return waiting

    def note_commit(self, load: Load) -> None:
        with self._lock:
            for part in load.parts:
                self._stale[part.mirror.table.name].difference_update(part.keys)

    def check(self, load: Load) -> None:
        """Raise if a slice outside the transaction holds rows that the transaction has written."""
        pairs: set[tuple[Unit, Unit]] = set()
        failed: dict[Unit, DdsError] = {}
        written: defaultdict[str, list[Replacement]] = defaultdict(list)
        for part in load.parts:
            written[part.mirror.table.name].append(part)
        for parts in written.values():
            mirror = parts[0].mirror
            for key, other in self._doubled(load, mirror, parts):
                pairs.add((Unit(mirror.group, key), Unit(mirror.group, other)))
                if other.tenant in self._stock.kept_tenants:
                    failed[Unit(mirror.group, key)] = self._kept_twice(mirror, other.tenant)
        if failed:
            raise UnitsFailed(failed)
        if pairs:
            raise RowsMoved(pairs)

    def _doubled(
        self, load: Load, mirror: TableSync, parts: list[Replacement]
    ) -> Iterator[tuple[TenantYear, TenantYear]]:
        name, replaced = mirror.table.name, {key for part in parts for key in part.keys}
        if not (ours := [key for key in replaced if mirror.source_rows(key)]):
            return
        # What other runs have loaded or confirmed need not fit what this one has read.
        theirs = load.books.loaded_by_others(name, self._last_commit[name], self._read_at)
        theirs |= {key: stored for part in parts for key, stored in part.overtaken.items()}
        theirs = {k: s for k, s in theirs.items() if s.loaded_rows and k not in replaced}
        yield from product(ours, (k for k, s in theirs.items() if mirror.slicing.has_changed(k, s)))
        if mirror.table.key:
            with self._lock:
                others = (self._stale[name] - self._trusted[name] - replaced) | theirs.keys()
            if load.books.has_foreign_writes(name):
                # Someone may have moved a row into any slice, even since this run took stock.
                others = mirror.staging.slices(load.target) - replaced
            if not mirror.has_tenant_column:
                tenants = {key.tenant for key in ours}
                others = {key for key in others if key.tenant in tenants}
            yield from mirror.staging.sharing_keys(load.target, ours, others) if others else ()
            return
        before = {key: rows for part in parts for key, rows in part.rows_before.items()}
        gainers = [k for k in ours if (mirror.source_rows(k) or 0) > before.get(k, 0)]
        for other, stored in theirs.items():
            rows = mirror.source_rows(other)
            if rows is None and mirror.is_surveyed(other):
                continue
            if (rows or 0) < (stored.loaded_rows or 0):
                near = (k for k in gainers if k.tenant == other.tenant or mirror.has_tenant_column)
                yield from product(near, [other])

    def _kept_twice(self, mirror: TableSync, tenant: str) -> DdsError:
        purge = f"dds gateway purge {self._stock.gateway.name} --tenant {shlex.quote(tenant)} --yes"
        return PermanentError(
            f"Rows of {mirror.table.name} have the same keys as rows that are kept for the "
            f"vanished tenant {tenant}, and would be staged twice. Remove those with `{purge}`."
        )


def _tied_keys(mirror: TableSync, keys: set[TenantYear]) -> Iterator[Iterable[TenantYear]]:
    """Slices that are sliced anew, and those that may have traded rows where no key would tell."""
    by_tenant: defaultdict[str | None, list[TenantYear]] = defaultdict(list)
    for key in keys:
        by_tenant[key.tenant].append(key)
    if any(map(mirror.has_new_tenant_rule, keys)):
        yield keys
    yield from (by_tenant[tenant] for tenant in {key.tenant for key in mirror.resliced()})
    if not mirror.table.key:
        gains = {key: mirror.gain(key) for key in keys}
        by_size: defaultdict[int, list[TenantYear]] = defaultdict(list)
        for key in keys if mirror.has_tenant_column else ():
            by_size[abs(gains[key])].append(key)
        for near in (*by_tenant.values(), *by_size.values()):
            if min(map(gains.__getitem__, near)) < 0 < max(map(gains.__getitem__, near)):
                yield [key for key in near if gains[key]]
