"""What is known of one table during a run, and the units in which its slices commit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.config.signatures import Slicing, signature_of, slicing_of
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.key_ranges import KeyRanges, Patch
from dds_pipelines.gateways.refresh.report import SliceResult
from dds_pipelines.gateways.refresh.spill_file import SpillFile, TableSpill
from dds_pipelines.gateways.sources.model import Found, Table, is_exact_number
from dds_pipelines.gateways.staging.drift import StagedColumn
from dds_pipelines.gateways.staging.names import digest, staged_column_name
from dds_pipelines.gateways.staging.rows import NOTHING, StagingTable, Totals
from dds_pipelines.gateways.staging.state import StoredSlice, StoredTable

_EMPTY = Found(0, fingerprint="empty")


class Stage(IntEnum):
    """The order in which units commit, so that no row lacks its parent."""

    SHARED = 1
    TENANT = 2
    YEAR = 3
    TENANT_YEAR = 4


class Group(NamedTuple):
    """The tables whose slices commit together: all of one stage, or a single shared table."""

    stage: Stage
    shared_table: str = ""


class Unit(NamedTuple):
    """What commits together: a tenant-year, a tenant's other tables, or one shared table."""

    group: Group
    key: TenantYear

    @property
    def stage(self) -> Stage:
        return self.group.stage

    def __str__(self) -> str:
        return self.group.shared_table or str(self.key)


def group_of(name: str, by_tenant: bool, by_year: bool) -> Group:
    """The group of a table that is split in this way."""
    if by_year:
        return Group(Stage.TENANT_YEAR if by_tenant else Stage.YEAR)
    return Group(Stage.TENANT) if by_tenant else Group(Stage.SHARED, name)


@dataclass(frozen=True, eq=False)
class TableSync:
    """One table as source and staging were found. Newer facts give a new value."""

    table: Table
    staging: StagingTable
    spill: TableSpill
    # Covers the config and the source's columns: when they change, all evidence lapses.
    signature: str
    slicing: Slicing
    # Whether a row's tenant is one of its values, and so can change.
    has_tenant_column: bool
    # What the source was asked for: at least the chosen slices.
    reach: Selection
    is_forced: bool
    # False for slices that the config keeps from the source, such as years before the first.
    is_asked_for: Callable[[TenantYear], bool]
    # Whether the gateway's file closes the slice's year, and does not exempt the table.
    is_closed: Callable[[TenantYear], bool]
    # What must be done to the staging table before the load.
    column_changes: tuple[str, ...] = ()
    stored: Mapping[TenantYear, StoredSlice] = field(default_factory=dict)
    damaged: frozenset[TenantYear] = frozenset()
    staged: Mapping[TenantYear, Totals] = field(default_factory=dict)
    found: Mapping[TenantYear, Found] = field(default_factory=dict)
    # Whether the source has answered, and the tenants that it could not scan.
    has_answered: bool = False
    unreadable: frozenset[str | None] = frozenset()
    chosen: frozenset[TenantYear] = frozenset()
    # The source's key ranges of the slices to load, and those that changed where few did.
    ranges: Mapping[TenantYear, KeyRanges] = field(default_factory=dict)
    patches: Mapping[TenantYear, Patch] = field(default_factory=dict)
    # Closed slices that were read whole and are staged just so. Only their state is written.
    identical: frozenset[TenantYear] = frozenset()

    @cached_property
    def group(self) -> Group:
        return group_of(self.table.name, self.table.by_tenant, self.table.by_year)

    def is_chosen(self, key: TenantYear, selection: Selection) -> bool:
        table = self.table
        return selection.has(key, table.by_tenant, table.by_year) and self.is_asked_for(key)

    def known_keys(self) -> set[TenantYear]:
        """All its slices, including those that the source no longer has."""
        noted = {k for k, s in self.stored.items() if not s.is_empty or s.loaded_rows}
        return {*self.found, *self.staged, *self.damaged, *noted}

    def is_scanned(self, key: TenantYear) -> bool:
        is_asked = key in self.found or self.is_chosen(key, self.reach)
        return self.has_answered and is_asked and key.tenant not in self.unreadable

    def in_source(self, key: TenantYear) -> Found:
        return self.found.get(key, _EMPTY)

    def loaded_rows(self, key: TenantYear) -> int:
        return (self.stored[key].loaded_rows or 0) if key in self.stored else 0

    def loaded(self, key: TenantYear) -> Totals:
        return Totals(self.loaded_rows(key), self.stored[key].loaded_sums)

    def rows_to_read(self, key: TenantYear) -> int | None:
        return self.patches[key].rows if key in self.patches else self.in_source(key).rows

    def may_patch(self, key: TenantYear) -> bool:
        """Whether staging is known to hold the rows that the stored key ranges describe."""
        stored = self.stored.get(key)
        if not (stored and stored.has_ranges) or self.is_forced or self.is_damaged(key):
            return False
        return (stored.fingerprint or "").startswith(self.signature) and self.loaded(key).is_finite

    def source_rows(self, key: TenantYear) -> int | None:
        """By the source's count or else by ours, as far as either is known."""
        if not self.is_scanned(key):
            return None
        rows = self.in_source(key).rows
        return self.spill.slice(key).rows if rows is None and self._is_read(key) else rows

    def gain(self, key: TenantYear) -> int:
        """How many more rows the source has than were loaded. Zero if that is not known."""
        rows = self.source_rows(key)
        return 0 if rows is None else rows - self.loaded_rows(key)

    def resliced(self) -> set[TenantYear]:
        return {k for k, stored in self.stored.items() if self.slicing.has_changed(k, stored)}

    def has_new_tenant_rule(self, key: TenantYear) -> bool:
        return bool(self.loaded_rows(key)) and self.slicing.has_other_tenants(self.stored[key])

    def holds_no_tenant(self, key: TenantYear) -> bool:
        """Whether its tenant comes from an earlier rule or `where`, or from someone's write."""
        if key in self.stored and self.slicing.has_other_filter(self.stored[key]):
            return True
        return self.has_new_tenant_rule(key) or (key in self.damaged and not self.loaded_rows(key))

    def summed_before(self, columns: Mapping[str, StagedColumn]) -> list[str]:
        """Also the sums of columns that only the rows of an earlier run brought."""
        earlier = {name for stored in self.stored.values() for name in stored.loaded_sums}
        numbers = {n for n, column in columns.items() if is_exact_number(column.sql_type)}
        return sorted(n for n in {*self.table.summed, *earlier} if staged_column_name(n) in numbers)

    def news(self, key: TenantYear) -> dict[str, Any] | None:
        """What the inventory shows, unless it does already. What is not known stays as it was."""
        stored, rows, differs = self.stored.get(key), self.source_rows(key), self.differs(key)
        staged = stored.staged_rows if stored else 0
        counts = {
            "source_rows": stored.source_rows if stored and rows is None else rows,
            "staged_rows": self.staged.get(key, NOTHING).rows if key in self.chosen else staged,
        }
        fingerprint = self.fingerprint(key) if differs else None
        if stored and not differs:
            is_outdated = stored.is_outdated and differs is None
            is_known = all(getattr(stored, name) == count for name, count in counts.items())
            # That rows were read is news, since a slower run may have read other ones.
            if is_known and is_outdated == stored.is_outdated and not self._is_read(key):
                return None
            fingerprint = None if is_outdated else stored.fingerprint
        return counts | {
            "source_fingerprint": fingerprint,
            # When a difference that any scan would see was stored, by the target's clock.
            "noted_at": "now" if differs and key not in self.spill.requested else None,
            "loaded_at": stored and stored.loaded_at,
        }

    def fingerprint(self, key: TenantYear) -> str | None:
        """Where the source offers no evidence, the rows that it delivered are the evidence."""
        found = self.in_source(key)
        evidence = found.fingerprint
        if evidence is None and self._is_read(key):
            evidence = self.spill.content_hash(key)
        # Row versions can repeat, as after a source was put back from a copy, so the sums count.
        return evidence and f"{self.signature} {digest(evidence, sorted(found.sums.items()))}"

    def _is_read(self, key: TenantYear) -> bool:
        return key in self.spill.requested and key not in self.spill.errors

    def differs(self, key: TenantYear) -> bool | None:
        """Whether the source differs from the last load. None if only its rows can tell."""
        stored, found = self.stored.get(key), self.in_source(key)
        if stored is None or not (stored.fingerprint or "").startswith(self.signature):
            return True
        if found.rows not in (None, stored.loaded_rows):
            return True
        if fingerprint := self.fingerprint(key):
            return fingerprint != stored.fingerprint
        sums = stored.loaded_sums
        return any(sums.get(name, total) != total for name, total in found.sums.items()) or None

    def is_damaged(self, key: TenantYear) -> bool:
        """Of a chosen slice: whether staging no longer holds what was loaded."""
        stored, staged = self.stored.get(key), self.staged.get(key, NOTHING)
        if key in self.damaged or stored is None or stored.loaded_rows is None:
            return key in self.damaged
        sums = stored.loaded_sums.items()
        return stored.loaded_rows != staged.rows or any(staged.sums.get(n, 0) != v for n, v in sums)

    def is_unchanged(self, key: TenantYear) -> bool:
        return (
            self.differs(key) is False and key not in self.spill.errors and not self.is_damaged(key)
        )

    def is_only_forced(self, key: TenantYear) -> bool:
        """Whether its rows are known to be the staged ones, and so need no comparison."""
        is_trusted = not (self.is_closed(key) or self.table.spec.version_column)
        return is_trusted and self.is_unchanged(key)

    def is_replaced(self, key: TenantYear) -> bool:
        """Of a slice to load: whether all its rows are written, unless staging changes first."""
        if self.spill.is_first:
            return not (self.table.key and (self.staged or self.damaged))
        return not (self.table.key or self.is_closed(key)) or self.is_only_forced(key)

    def may_prove_unchanged(self, key: TenantYear) -> bool:
        """Whether only its rows can tell if it needs loading."""
        return self.differs(key) is None and not self.is_damaged(key)

    def expected(self, key: TenantYear, unread: Totals = NOTHING) -> Totals:
        """The source's own totals where it has them, else those of its delivered and other rows."""
        found, spilled = self.in_source(key), self.spill.slice(key)
        known = unread.plus(Totals(0, spilled.sums)).sums | dict(found.sums)
        sums = {name: known.get(name, Decimal(0)) for name in self.table.summed}
        return Totals(spilled.rows if found.rows is None else found.rows, sums)

    def unchanged(self, key: TenantYear) -> SliceResult:
        return SliceResult(self.table.name, key, self.staged.get(key, NOTHING).rows, "unchanged")

    def failed(self, key: TenantYear, message: str) -> SliceResult:
        return replace(self.unchanged(key), outcome="failed", error=message)

    @property
    def has_late_columns(self) -> bool:
        """Whether the rows brought columns, or wider types, that were not known beforehand."""
        return list(self.spill.columns.values()) != list(self.table.columns)


def table_sync_of(
    gateway: Gateway,
    table: Table,
    file: SpillFile,
    reach: Selection,
    stored: StoredTable | None,
    is_forced: bool,
) -> TableSync:
    """A table as its config describes it, before source and staging are compared."""
    spec, signature = gateway.spec, signature_of(gateway, table)
    spill = TableSpill(file, table, spec.source_id)
    spill.memory = stored.memory.get(signature, {}) if stored else {}
    staging = StagingTable(gateway.schema, spec.source_id, table)
    by_column = table.by_tenant and bool(table.spec.tenant_column or spec.tenants.column)
    return TableSync(
        table,
        staging,
        spill,
        signature,
        slicing_of(gateway, table),
        by_column,
        reach,
        is_forced,
        partial(spec.asks_for, table.name),
        partial(spec.closed.guards, table.name),
    )
