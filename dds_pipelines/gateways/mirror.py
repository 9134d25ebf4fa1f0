"""One table during a run: what the source has, what is staged, and so what to load."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from dds_pipelines.gateways.books import StoredSlice
from dds_pipelines.gateways.drift import StagedColumn
from dds_pipelines.gateways.model import Found, Table, is_exact_number
from dds_pipelines.gateways.names import digest, staged_column_name
from dds_pipelines.gateways.report import SliceResult
from dds_pipelines.gateways.selection import Selection, TenantYear
from dds_pipelines.gateways.spool import TableSpool
from dds_pipelines.gateways.staging import StagingTable, Totals

SHARED = "table "
# Units commit in this order, so that no row lacks its parent.
STAGES = (SHARED, "tenant ", "year", "tenant year")
NOTHING = Totals(0, {})
_EMPTY = Found(0, fingerprint="empty")


class Unit(NamedTuple):
    """What commits together: a tenant-year, a tenant's other tables, or one shared table."""

    group: str
    key: TenantYear

    @property
    def stage(self) -> str:
        return SHARED if self.group.startswith(SHARED) else self.group

    def __str__(self) -> str:
        return self.group.removeprefix(SHARED) if self.stage == SHARED else str(self.key)


def group_of(name: str, by_tenant: bool, by_year: bool) -> str:
    return "tenant " * by_tenant + "year" * by_year or SHARED + name


@dataclass
class Mirror:
    table: Table
    staging: StagingTable
    spool: TableSpool
    # Covers the config and the staged columns: when they change, all evidence lapses.
    signature: str = ""
    # Those of the staging table, once it fits the source.
    columns: list[str] = field(default_factory=list)
    stored: dict[TenantYear, StoredSlice] = field(default_factory=dict)
    staged: dict[TenantYear, Totals] = field(default_factory=dict)
    found: dict[TenantYear, Found] = field(default_factory=dict)
    # The chosen slices, and those of them that need loading.
    chosen: set[TenantYear] = field(default_factory=set)
    wanted: set[TenantYear] = field(default_factory=set)
    is_forced: bool = False

    @property
    def group(self) -> str:
        return group_of(self.table.name, self.table.by_tenant, self.table.by_year)

    def is_chosen(self, key: TenantYear, selection: Selection) -> bool:
        return selection.has(key, self.table.by_tenant, self.table.by_year)

    def choose(self, selection: Selection, kept_tenants: Collection[str]) -> None:
        """A slice that the source no longer has is chosen too, so that it is emptied."""
        noted = {k for k, s in self.stored.items() if not s.is_empty}
        self.chosen = {
            key
            for key in {*self.found, *self.staged, *noted}
            if self.is_chosen(key, selection) and key.tenant not in kept_tenants
        }

    def in_source(self, key: TenantYear) -> Found:
        return self.found.get(key, _EMPTY)

    def summed_before(self, columns: Mapping[str, StagedColumn]) -> list[str]:
        """Also the sums of columns that only the rows of an earlier run brought."""
        earlier = {name for stored in self.stored.values() for name in stored.loaded_sums}
        numbers = {n for n, column in columns.items() if is_exact_number(column.sql_type)}
        return sorted(n for n in {*self.table.summed, *earlier} if staged_column_name(n) in numbers)

    def counts(self, key: TenantYear) -> dict[str, Any]:
        """What the inventory shows. A source that cannot count keeps its last known number."""
        stored, rows = self.stored.get(key), self.in_source(key).rows
        staged = stored.staged_rows if stored else 0
        return {
            "source_rows": stored.source_rows if stored and rows is None else rows,
            "staged_rows": self.staged.get(key, NOTHING).rows if key in self.chosen else staged,
            "loaded_at": stored and stored.loaded_at,
        }

    def has_news(self, key: TenantYear) -> bool:
        stored = self.stored.get(key)
        return not stored or any(getattr(stored, n) != v for n, v in self.counts(key).items())

    def fingerprint(self, key: TenantYear, *, is_read: bool) -> str | None:
        """Where the source offers no evidence, the rows that it delivered are the evidence."""
        evidence = self.in_source(key).fingerprint
        if evidence is None and is_read:
            evidence = self.spool.content_hash(key)
        return evidence and digest(self.signature, evidence)

    def is_unchanged(self, key: TenantYear, *, is_read: bool) -> bool:
        return (
            self._has_its_old_totals(key)
            and key not in self.spool.errors
            and self.stored[key].fingerprint == self.fingerprint(key, is_read=is_read)
        )

    def may_prove_unchanged(self, key: TenantYear) -> bool:
        """Whether only its rows can tell if it needs loading."""
        return self.in_source(key).fingerprint is None and self._has_its_old_totals(key)

    def _has_its_old_totals(self, key: TenantYear) -> bool:
        stored, staged = self.stored.get(key), self.staged.get(key, NOTHING)
        return (
            stored is not None
            and stored.fingerprint is not None
            and self.in_source(key).rows in (None, staged.rows)
            and stored.loaded_rows == staged.rows
            and all(staged.sums.get(name, 0) == total for name, total in stored.loaded_sums.items())
        )

    def expected(self, key: TenantYear) -> Totals:
        """The source's own totals where it has them, else those of the rows that it delivered."""
        found, spooled = self.in_source(key), self.spool.slice(key)
        known = spooled.sums | dict(found.sums)
        sums = {name: known.get(name, Decimal(0)) for name in self.table.summed}
        return Totals(spooled.rows if found.rows is None else found.rows, sums)

    def unchanged(self, key: TenantYear) -> SliceResult:
        return SliceResult(self.table.name, key, self.staged.get(key, NOTHING).rows, "unchanged")

    def failed(self, key: TenantYear, message: str) -> SliceResult:
        return replace(self.unchanged(key), outcome="failed", error=message)

    @property
    def has_late_columns(self) -> bool:
        """Whether the rows brought columns, or wider types, that were not known beforehand."""
        return list(self.spool.columns.values()) != list(self.table.columns)

    def take_late_columns(self) -> None:
        self.table = replace(self.table, columns=list(self.spool.columns.values()))
