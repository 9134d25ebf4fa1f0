"""Decides what a refresh does with each slice."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.checks import warm_up
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.guards.moves import follow_moves
from dds_pipelines.gateways.refresh.plan import Action, RefreshPlan, TablePlan
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging import drift
from dds_pipelines.gateways.staging.foreign_writes import logged_broken_seal
from dds_pipelines.gateways.staging.names import staged_table_name


class Planner:
    """Makes the plan of a refresh from a comparison of source and staging, and revises it."""

    def __init__(self, comparison: Comparison, retry_of: datetime | None = None) -> None:
        """In a retry, `retry_of` is when the first attempt began. What it has loaded is spared."""
        self._comparison, self._retry_of = comparison, retry_of
        self._request, self._truncates = comparison.request, comparison.request.truncate is not None

    def plan(self) -> RefreshPlan:
        comparison, request = self._comparison, self._request
        comparison.choose()
        if not self._truncates:
            comparison.for_each(comparison.keep_shape)
        comparison.for_each(self._prepare)
        if not comparison.is_dry_run and (request.force or comparison.must_read()):
            warm_up()
        comparison.compare(trusts_state=not (request.force or self._truncates))
        if not self._truncates:
            follow_moves(comparison)
        tables = tuple(
            self.revised(TablePlan(sync, {}, comparison.joined_to(sync.table.name)), sync)
            for sync in comparison.syncs
        )
        tables = tuple(self.narrowed(table, table.wanted) for table in tables)
        kept = frozenset(comparison.kept_tenants)
        return RefreshPlan(request, comparison.selection, comparison.read_at, tables, kept)

    def revised(
        self, table: TablePlan, sync: TableSync, keys: Collection[TenantYear] = ()
    ) -> TablePlan:
        """The table's plan with newer facts. These keys, and new ones, are decided anew."""
        chosen = sync.chosen.intersection(sync.found) if self._truncates else sync.chosen
        kept = {key: action for key, action in table.actions.items() if key not in keys}
        actions = {key: kept.get(key) or self._decide(sync, key) for key in chosen}
        return replace(table, sync=sync, actions=actions)

    def narrowed(self, table: TablePlan, keys: Collection[TenantYear]) -> TablePlan:
        """The table's plan with the key ranges to read of these slices."""
        return replace(table, sync=self._comparison.find_patches(table.sync, keys))

    def _decide(self, sync: TableSync, key: TenantYear) -> Action:
        if self._comparison.block_on(sync, key.tenant):
            return Action.FAIL
        if self._is_forced(sync, key):
            return Action.LOAD
        if sync.is_unchanged(key):
            return Action.SKIP
        is_guarded = sync.is_closed(key) and sync.loaded_rows(key)
        return Action.COMPARE if is_guarded or sync.may_prove_unchanged(key) else Action.LOAD

    def _is_forced(self, sync: TableSync, key: TenantYear) -> bool:
        loaded_at = sync.stored[key].loaded_at if key in sync.stored else None
        is_done = loaded_at and self._retry_of and loaded_at > self._retry_of
        return self._truncates or (self._request.force and not is_done)

    def _prepare(self, sync: TableSync) -> None:
        """Plan the staging table's columns first, since a scan may already read rows."""
        comparison, table = self._comparison, sync.table
        target, place = comparison.state.target, comparison.gateway.spec.target
        columns = drift.staged_columns(target, place.schema_name, table.name)
        if not comparison.is_dry_run:
            target.execute(logged_broken_seal(place.schema_name, staged_table_name(table.name)))
        if table.columns or columns:
            changes = drift.plan_changes(target, place, table).changes
            comparison.update(sync, column_changes=tuple(changes))
            sync.spill.staged_types = drift.source_types(table, columns)
