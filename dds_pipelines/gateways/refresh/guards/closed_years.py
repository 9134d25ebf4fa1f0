"""Keeps the rows of closed years as they are, and says what the source has changed there."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from dds_pipelines.core.errors import PermanentError, UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.differences import RowDifference, row_differences
from dds_pipelines.gateways.flow import GatewayFolder
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.guards.losses import HeldSlices
from dds_pipelines.gateways.refresh.plan import RefreshPlan, TablePlan
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.merge import Merge
from dds_pipelines.gateways.staging.names import quote, staged_column_name
from dds_pipelines.gateways.staging.state import StagingState
from dds_pipelines.storage.connections import Connection

_ROWS_NAMED = 3


class ClosedYearChanged(PermanentError):
    """The source differs from staging in a closed year."""

    shows_data = True


def refuse_truncate(gateway: Gateway, request: RefreshRequest, target: Connection) -> None:
    """Raise if the request would truncate a table that holds any gateway's closed year."""
    if request.truncate is None:
        return
    selection = gateway.selection(request.select)
    datasets = {table.table_name: table.dataset for table in gateway.state(target).own_tables()}
    datasets |= {table.name: table.dataset for table in gateway.known_tables()}
    chosen = [name for name, dataset in datasets.items() if selection.has_dataset(dataset)]
    others = [
        other
        for other in GatewayFolder(gateway.project_folder).valid()[0]
        if other.target_identity == gateway.target_identity
        and other.spec.source_id in request.truncate
    ]
    for owner, name in product([gateway, *others], request.tables or chosen):
        for key, stored in owner.state(target).slices(name).items():
            if stored.staged_rows and owner.spec.closed.guards(name, key):
                raise UsageError(
                    f"TRUNCATE would take the rows of {name} in closed year {key.year}. Reload "
                    "the open years with `--force`, or run "
                    f"`dds gateway reopen {owner.name} --year all` first."
                )


class ClosedYearGuard:
    """Compares the closed slices that a run has read with staging, before anything is loaded."""

    def __init__(
        self,
        gateway: Gateway,
        state: StagingState,
        report: Report,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._gateway, self._state, self._report = gateway, state, report
        self._check_cancelled = check_cancelled

    def hold_back(self, plan: RefreshPlan) -> tuple[RefreshPlan, HeldSlices]:
        """The plan with the slices that need no write, and the slices that have changed."""
        loaded = self._state.loaded_tenant_years() if self._gateway.spec.closed_years else set()
        tables, held = [], {}
        for table in plan.tables:
            keys = sorted(self._guarded(table, loaded), key=lambda key: key.order)
            differing, errors = self._compare(table.sync, keys) if keys else (set(), {})
            identical = frozenset(keys) - differing - table.sync.patches.keys()
            to_write = table.wanted - identical - errors.keys()
            errors |= self._would_lose_values(
                table.sync, set(filter(table.sync.is_closed, to_write))
            )
            tables.append(replace(table, sync=replace(table.sync, identical=identical)))
            held[table.name] = {
                key: table.sync.failed(key, self._report.error("", error))
                for key, error in errors.items()
            }
        # An exempt table waits too, or lines would part from their headers.
        for table in plan.tables:
            exempt = (k for k in table.wanted if not table.sync.is_closed(k))
            for key, name in product(exempt, sorted(table.joined & held.keys())):
                if cause := held[name].get(key):
                    reason = f"{table.name} waits for {name}, to which it is joined. {cause.error}"
                    held[table.name].setdefault(key, table.sync.failed(key, reason))
        return plan.with_tables(tables), held

    def _guarded(self, table: TablePlan, loaded: set[TenantYear]) -> Iterator[TenantYear]:
        """A table or a tenant-year that was never loaded has no rows to guard."""
        sync = table.sync
        if not sync.spill.is_first:
            for key in (table.wanted & loaded) - sync.spill.errors.keys():
                # What someone else did to staging is undone, if the source is as it was loaded.
                if sync.is_closed(key) and not (sync.is_damaged(key) and not sync.differs(key)):
                    yield key

    def _compare(
        self, sync: TableSync, keys: Sequence[TenantYear]
    ) -> tuple[set[TenantYear], dict[TenantYear, ClosedYearChanged]]:
        """The slices that differ at all, and those that do so where they must not."""
        table, target = sync.table, self._state.target
        stored = self._state.tables(table.name)[table.name]
        columns = [name for name in stored.columns if name not in stored.vanished_columns]
        exempt = self._gateway.spec.closed.exempt_columns(table.name, columns)
        exempt.update(table.version_columns, filter(None, [table.spec.version_column]))
        examples: defaultdict[TenantYear, list[RowDifference]] = defaultdict(list)
        counts = dict.fromkeys(keys, 0)
        with target.transaction(force_rollback=True):
            merge = Merge(target, sync, keys, columns, lambda rows: None)
            sides = (target, table, merge.new, merge.old)
            guarded = [name for name in merge.columns if name not in exempt]
            for difference in row_differences(*sides, guarded):
                self._check_cancelled()
                counts[difference.slice] += 1
                if counts[difference.slice] <= _ROWS_NAMED:
                    examples[difference.slice].append(difference)
            differing = set(examples)
            if exempt and len(differing) < len(keys):
                differing.update(row.slice for row in row_differences(*sides, merge.columns))
        errors = {k: self._changed(sync, k, rows, counts[k]) for k, rows in examples.items()}
        return differing, errors

    def _would_lose_values(
        self, sync: TableSync, keys: set[TenantYear]
    ) -> dict[TenantYear, ClosedYearChanged]:
        """Of these slices, those with values in a vanished column, which a write would empty."""
        name, target = sync.table.name, self._state.target
        if not keys:
            return {}
        vanished = self._state.tables(name)[name].vanished_columns
        exempt = self._gateway.spec.closed.exempt_columns(name, vanished)
        staged, errors = staged_columns(target, self._gateway.schema, name), {}
        for column in sorted(set(vanished) - exempt):
            if (field := staged_column_name(column)) in staged:
                rows = f"{sync.staging.rows_of(keys)} AND {quote(field)} IS NOT NULL"
                for key in sync.staging.totals(target, rows, ()):
                    errors[key] = ClosedYearChanged(
                        f"{name} must be written in closed year {key.year}{_of_tenant(key)}, which "
                        f'would empty the column "{column}", since the source no longer has it. '
                        "The staged rows stay. To give its values up, list it under "
                        "`may_change_when_closed`, or let the change in with "
                        f"`{self._gateway.reopen_command(key)}`."
                    )
        return errors

    def _changed(
        self, sync: TableSync, key: TenantYear, examples: Sequence[RowDifference], count: int
    ) -> ClosedYearChanged:
        reopen = self._gateway.reopen_command(key)
        first, *others = map(str, examples)
        others += [counted(n, "more row")] if (n := count - len(examples)) else []
        return ClosedYearChanged(
            f"{first}, in closed year {key.year}{_of_tenant(key)}"
            f"{''.join(f'; also {other}' for other in others)}. The staged rows stay. "
            f"{_advice(sync, key)} with `{reopen}`."
        )


def _of_tenant(key: TenantYear) -> str:
    return f" of tenant {key.tenant}" if key.tenant else ""


def _advice(sync: TableSync, key: TenantYear) -> str:
    """Who may have caused the difference, and the ways out, of which the last is to reopen."""
    if sync.is_damaged(key):
        return (
            "Someone has written to this year in staging, and the run cannot prove that the source "
            "is still as it was loaded. Put the staged rows back or, if the source is right, have "
            "the next run load them"
        )
    loaded_by = sync.stored[key].fingerprint if sync.loaded_rows(key) else sync.signature
    if sync.resliced() or not (loaded_by or sync.signature).startswith(sync.signature):
        return (
            "A setting, such as `hash_key` or `fiscal_year_start`, or the table's columns have "
            "changed since the year was loaded, which may be the cause. Undo that or the change in "
            "the source, or let it in"
        )
    return "Undo the change in the source, or let it in"
