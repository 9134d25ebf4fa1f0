"""The plan of a refresh: what will happen to each slice. A dry run prints it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.gateway import RefreshRequest
from dds_pipelines.gateways.refresh.table_sync import TableSync


class Action(StrEnum):
    """What a refresh does with one slice."""

    LOAD = "load"
    # The slice is read, and loaded only if its rows differ, and if it is closed not even then.
    COMPARE = "compare"
    SKIP = "skip"
    # The source cannot deliver the slice, or another table that must commit with it.
    FAIL = "fail"


@dataclass(frozen=True)
class TablePlan:
    """The action for each chosen slice of one table."""

    sync: TableSync
    actions: Mapping[TenantYear, Action]
    # The tables that a chain of `via` joins links to this one.
    joined: frozenset[str]

    @property
    def name(self) -> str:
        return self.sync.table.name

    @cached_property
    def wanted(self) -> frozenset[TenantYear]:
        """The slices that need loading, or may need it."""
        loading = (Action.LOAD, Action.COMPARE)
        return frozenset(key for key, action in self.actions.items() if action in loading)


@dataclass(frozen=True)
class RefreshPlan:
    """What a refresh will do, as far as it is known. What the rows reveal gives a new plan."""

    request: RefreshRequest
    selection: Selection
    # By the target's clock, before the source was opened.
    read_at: datetime
    tables: tuple[TablePlan, ...]
    # The tenants that the source no longer has. They keep their rows.
    kept_tenants: frozenset[str]

    def with_tables(self, tables: Iterable[TablePlan]) -> "RefreshPlan":
        return replace(self, tables=tuple(tables))

    def slices(self) -> Iterator[tuple[TablePlan, TenantYear, Action]]:
        """Every chosen slice, by table, tenant and year."""
        for table in sorted(self.tables, key=lambda table: table.name):
            for key in sorted(table.actions, key=lambda key: key.order):
                yield table, key, table.actions[key]
