"""One attempt at a refresh: make a plan, read what it needs, check it and commit it."""

import logging
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import datetime

import psycopg

from dds_pipelines.core.allocation import reuse_freed_memory
from dds_pipelines.core.errors import Cancelled, DdsError, TransientError
from dds_pipelines.core.progress import Progress
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.checks import check_columns, warm_up
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.guards.closed_years import ClosedYearGuard, refuse_truncate
from dds_pipelines.gateways.refresh.guards.losses import HeldSlices, hold_back_losses
from dds_pipelines.gateways.refresh.guards.moves import Moves, Ties
from dds_pipelines.gateways.refresh.plan import RefreshPlan, TablePlan
from dds_pipelines.gateways.refresh.planner import Planner
from dds_pipelines.gateways.refresh.remarks import unmatched, warn_of_strays
from dds_pipelines.gateways.refresh.report import Report, SliceResult
from dds_pipelines.gateways.refresh.spill_file import SpillFile
from dds_pipelines.gateways.refresh.table_sync import TableSync, Unit, group_of
from dds_pipelines.gateways.sources.opening import open_source
from dds_pipelines.gateways.staging import drift
from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines.gateways.staging.pipeline import Pipeline, pipelined_work
from dds_pipelines.gateways.staging.privacy import remove_private_data
from dds_pipelines.gateways.staging.removal import truncate
from dds_pipelines.gateways.staging.state_schema import ensure_state
from dds_pipelines.gateways.staging.transaction import Load, connect_for_loading
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.ledger import Superseded, storable
from dds_pipelines.storage.connections import Connection, fetch_value
from dds_pipelines.storage.errors import translate

log = logging.getLogger(__name__)

MOST_READS = 4
_PROGRESS_SECONDS = 0.5


def refresh(gateway: Gateway, attempt: Attempt, report: Report) -> None:
    """Carry out one attempt. Failures go into the report, unless the run is cancelled."""
    reuse_freed_memory()
    request, started = RefreshRequest.of(attempt.run), time.monotonic()
    place = f'DatenquellenID {gateway.spec.source_id} in the schema "{gateway.schema}"'
    log.info("Refreshing %s as %s: %s.", gateway.name, place, request)
    try:
        with gateway.connect() as target, attempt.on_cancel(target.cancel_safe):
            ensure_state(target, gateway.schema)
            refuse_truncate(gateway, request, target)
            remove_private_data(gateway, target, report)
            again = Ties()
            for reads in range(1, MOST_READS + 1):
                with report.next_read():
                    one = _Refresh(gateway, attempt, report, target, request, again)
                    again = one.run(is_last=reads == MOST_READS)
                if not again.units:
                    break
            if not target.closed:
                gateway.state(target).changes.expire(gateway.spec.changes_retention_days)
    except (DdsError, psycopg.Error) as error:
        _note_failure(attempt, report, error)
    log.info("Finished in %.1f s: %s", time.monotonic() - started, report.sentence())


def _note_failure(attempt: Attempt, report: Report, error: Exception) -> str:
    attempt.check_cancelled()
    if isinstance(error, Cancelled | Superseded):
        raise error
    if isinstance(error, psycopg.Error):
        error = translate(error, "The target failed")
    return report.error("", error)


class _Refresh:
    """One read of the source: of the request, or of the `ties` that the last read has left."""

    def __init__(
        self,
        gateway: Gateway,
        attempt: Attempt,
        report: Report,
        target: Connection,
        request: RefreshRequest,
        ties: Ties,
    ) -> None:
        self._ties, self._again = ties, ties.units
        self.gateway, self.attempt, self.report = gateway, attempt, report
        self.target, self.request, self.state = target, request, gateway.state(target)
        self.read_at: datetime = fetch_value(target, "SELECT clock_timestamp()")
        self.comparison: Comparison | None = None
        # The plan as it was last revised.
        self._plan: RefreshPlan | None = None
        self._progress: Progress | None = None
        self._noted_at = 0.0
        self._parallel = request.parallel or gateway.spec.parallel
        self._pipelines: list[Pipeline] = []

    def run(self, is_last: bool) -> Ties:
        """Plan, read and load. Returns the units that must be read again."""
        failure, again = None, Ties()
        try:
            folder = self.gateway.project_folder.private_folder("tmp")
            with closing(SpillFile(folder)) as file, ExitStack() as afterwards:
                afterwards.callback(self._give_up_pipelines)
                again = self._publish(*self._plan_and_read(file), is_last)
        except (DdsError, psycopg.Error) as error:
            failure = _note_failure(self.attempt, self.report, error)
        finally:
            with suppress(psycopg.Error):
                self.state.clear_progress()
        if not self.target.closed:
            self._record(failure)
        return again

    def _tick(self) -> None:
        self.attempt.check_cancelled()
        if (progress := self._progress) and time.monotonic() - self._noted_at > _PROGRESS_SECONDS:
            self._noted_at = time.monotonic()
            with self.target.transaction():
                run_id = self.attempt.run.id
                self.state.note_progress(run_id, progress.label, progress.done, progress.total)

    def _plan_and_read(self, file: SpillFile) -> tuple[Comparison, RefreshPlan]:
        self._progress, run = Progress("Planning"), self.attempt.run
        with (
            open_source(self.gateway, self.report.warn, self._tick) as source,
            self.attempt.on_cancel(source.interrupt),
        ):
            comparison = self.comparison = Comparison(
                self.gateway,
                source,
                self.state,
                file,
                self.report,
                self.request,
                self._tick,
                self.read_at,
                self._again,
            )
            planner = Planner(comparison, run.started_at if run.attempt > 1 else None)
            plan = planner.plan()
            comparison.note()
            plan = self._align(comparison, plan)
            for work in pipelined_work(plan, self._parallel):
                self._pipelines.append(Pipeline(work, self._begin_load))
            for table in plan.tables:
                self._extract(comparison, table, table.actions.keys())
            plan = self._read_until_steady(comparison, planner, plan)
        self._plan = self._apply_findings_from_rows(comparison, planner, plan)
        return comparison, self._plan

    def _begin_load(self) -> Load:
        target = connect_for_loading(self.gateway)
        return Load(self.gateway, target, self.read_at, self.attempt.run.id, self.report.warn)

    def _give_up_pipelines(self, table: str | None = None) -> None:
        for pipeline in self._pipelines:
            if table is None or table in pipeline.tables:
                pipeline.close()

    def _align(self, comparison: Comparison, plan: RefreshPlan) -> RefreshPlan:
        """Create and change the staging tables. Returns the plan without those where that fails."""
        place = self.gateway.spec.target

        def align(sync: TableSync) -> None:
            table = sync.table
            if table.columns or drift.staged_columns(self.target, place.schema_name, table.name):
                drift.align(self.target, place, table)

        comparison.for_each(align)
        names = [sync.table.name for sync in comparison.syncs]
        drift.locate_writes(self.target, place.schema_name, names)
        return plan.with_tables(table for table in plan.tables if table.name in names)

    def _extract(
        self, comparison: Comparison, table: TablePlan, keys: Collection[TenantYear]
    ) -> None:
        sync, spill = table.sync, table.sync.spill
        if to_read := {key for key in keys if key in table.wanted and key in sync.found}:
            warm_up()
            counts = [sync.rows_to_read(key) for key in to_read]
            if not spill.progress.done:
                total = None if None in counts else sum(filter(None, counts))
                spill.progress = Progress(spill.progress.label, total)
            self._progress = spill.progress
            comparison.source.extract(sync.table, to_read - sync.patches.keys(), spill)
            if patches := {key: sync.patches[key] for key in to_read & sync.patches.keys()}:
                comparison.source.extract_ranges(sync.table, patches, spill)
            spill.requested |= to_read
        read = f"; read {spill.progress.summary()}" if spill.progress.done else ""
        slices = f"{len(to_read):,} of {counted(len(keys), 'slice')} to read"
        log.info("%s: %s, %s%s.", table.name, counted(len(spill.columns), "column"), slices, read)

    def _read_until_steady(
        self, comparison: Comparison, planner: Planner, plan: RefreshPlan
    ) -> RefreshPlan:
        """Read again what has changed meanwhile in a source that offers no snapshot."""
        tables = {table.name: table for table in plan.tables}
        for reads in range(1, MOST_READS + 1):
            changed = comparison.scan_again()
            for sync in comparison.syncs:
                name, keys = sync.table.name, changed.get(sync.table.name, set())
                sync.spill.requested -= keys
                for key in keys:
                    sync.spill.discard(key)
                    if reads == MOST_READS:
                        sync.spill.fail(key, _keeps_changing())
                tables[name] = planner.revised(tables[name], sync, keys)
                if keys:
                    log.info("%s changed while it was read.", name)
                if keys and reads < MOST_READS:
                    tables[name] = planner.narrowed(tables[name], keys)
                    self._extract(comparison, tables[name], keys)
            if not changed:
                break
        return plan.with_tables(tables[sync.table.name] for sync in comparison.syncs)

    def _apply_findings_from_rows(
        self, comparison: Comparison, planner: Planner, plan: RefreshPlan
    ) -> RefreshPlan:
        """The plan without slices whose content is unchanged, and with the columns of the rows."""
        tables = {t.name: planner.revised(t, t.sync, t.wanted) for t in plan.tables}
        comparison.for_each(lambda sync: self._fit_columns(comparison, tables[sync.table.name]))
        plan = plan.with_tables(replace(tables[s.table.name], sync=s) for s in comparison.syncs)
        for table in plan.tables:
            # Where only the rows showed a change, it must show even if this run gets no further.
            sync = table.sync
            changed = sync.spill.requested & table.wanted & sync.stored.keys()
            comparison.note_slices(sync, [k for k in changed if not sync.in_source(k).fingerprint])
        if self.request.truncate is None:
            return plan
        return plan.with_tables(
            replace(t, sync=replace(t.sync, stored={}, staged={}, damaged=frozenset()))
            for t in plan.tables
        )

    def _fit_columns(self, comparison: Comparison, plan: TablePlan) -> None:
        """Add the columns that only the rows revealed, and check the staging table's columns."""
        sync, table, spill = plan.sync, plan.sync.table, plan.sync.spill
        if sync.has_late_columns or not table.columns:
            self._give_up_pipelines(table.name)
            table = replace(table, columns=list(spill.columns.values()))
            sync = comparison.update(sync, table=table)
            drift.align(self.target, self.gateway.spec.target, table)
        if any(spill.slice(key).rows for key in plan.wanted):
            table.check_columns()
            check_columns(table, drift.staged_columns(self.target, self.gateway.schema, plan.name))
            for (column, rule), count in (+spill.amended).items():
                values = counted(count, "value")
                self.report.warn(f'{table.name}, column "{column}": {rule} in {values}.')
        self._note_columns(sync)

    def _note_columns(self, sync: TableSync) -> None:
        """Store the table's columns. Only one that the source had declared can vanish."""
        name, declared = sync.table.name, [c.name for c in sync.spill.table.columns]
        stored = self.state.tables(name)[name]
        current = [column.name for column in sync.table.columns]
        before = {*stored.declared_columns, *stored.vanished_columns}
        vanished = before - set(current) if declared else set(stored.vanished_columns)
        for column in sorted(vanished - set(stored.vanished_columns)):
            self.report.warn(
                f'The column "{column}" of {name} has vanished from the source. It is kept, and '
                "is NULL in the slices loaded from now on."
            )
        self.state.note_columns(name, [*stored.columns, *current], declared, vanished)

    def _publish(self, comparison: Comparison, plan: RefreshPlan, is_last: bool) -> Ties:
        others, tables = self.request.truncate, [table.sync.table for table in plan.tables]
        check = self.attempt.check_cancelled
        plan, closed = ClosedYearGuard(self.gateway, self.state, self.report, check).hold_back(plan)
        held = hold_back_losses(plan, self.report, closed)
        moves = Moves(self.gateway.name, plan, held, self._ties)
        if any(closed.values()):
            moves.tie_by_rows(self.gateway.spec, self.state, self.report.warn, check)
        work = self._loadable(comparison, plan, held, moves)
        publisher = Committer(self.gateway, self.attempt, self.report, work, self.read_at, moves)
        self._progress = publisher.progress
        try:
            if others is None:
                publisher.publish(self._parallel, self._tick, self._pipelines)
            elif self.report.errors:
                raise TransientError("Nothing was truncated, since not all could be read.")
            else:
                publisher.replace_all(
                    lambda t: truncate(t, self.gateway, tables, others), self._tick
                )
        finally:
            publisher.changes.tell(self.report)
        if publisher.progress.done:
            log.info("Loaded %s.", publisher.progress.summary())
        if is_last:
            publisher.fail(dict.fromkeys(moves.unfinished & work.keys(), _keeps_moving()))
        warn_of_strays(self.report, tables)
        if not (self.report.errors or self.request.tables or self._again):
            for remark in unmatched(plan):
                self.report.warn(remark)
        return moves.again

    def _loadable(
        self, comparison: Comparison, plan: RefreshPlan, held: HeldSlices, moves: Moves
    ) -> dict[Unit, list[TableSync]]:
        """The units to load, which are those whose tables could all be read."""
        units: defaultdict[Unit, list[TableSync]] = defaultdict(list)
        failed: dict[Unit, str] = {}
        messages: dict[int, str] = {}
        for table in plan.tables:
            sync, waiting = table.sync, held[table.name]
            self.report.add(waiting.values())
            for key in sorted(table.actions.keys() - waiting.keys(), key=lambda key: key.order):
                unit, error = Unit(sync.group, key), sync.spill.errors.get(key)
                if error and id(error) not in messages:
                    messages[id(error)] = self.report.error(f"{sync.table.name}, {key}", error)
                if message := comparison.block_on(sync, key.tenant) or messages.get(id(error)):
                    failed.setdefault(unit, message)
                if message or key in table.wanted:
                    units[unit].append(sync)
                else:
                    self.report.add([sync.unchanged(key)])
                    if sync.stored[key].error:
                        self.report.mended.add((sync.table.name, key))
        for unit, message in moves.failures(failed).items():
            is_held = any(
                unit.key in held[t.name] for t in plan.tables if t.sync.group == unit.group
            )
            if unit in units and unit not in failed and not is_held:
                self.report.warn(
                    f"The old rows of {unit} stay too, since rows may have moved between it and a "
                    "slice that has failed."
                )
            self.report.add(sync.failed(unit.key, message) for sync in units.pop(unit, ()))
        return dict(units)

    def _record(self, failure: str | None) -> None:
        """Record the failed and unchanged slices. Loaded ones were recorded as they committed."""
        comparison = self.comparison
        if failure:
            self._fail_the_rest(failure)
        results = self.report.slices.values()
        self.state.fail(results, self.read_at)
        tables = {table.name: table for table in self._plan.tables} if self._plan else {}
        confirmed = [
            (s.table, s.key, tables[s.table].sync.stored[s.key])
            for s in results
            if s.outcome == "unchanged" and s.key not in tables[s.table].wanted
        ]
        self.state.confirm(confirmed, self.read_at)
        names = [sync.table.name for sync in comparison.syncs] if comparison else []
        errors = dict.fromkeys(names, failure) | (comparison.table_errors if comparison else {})
        for name, message in errors.items():
            self.state.update_table(name, error=message and storable(message))

    def _fail_the_rest(self, message: str) -> None:
        selection = self.gateway.selection(self.request.select, self.request.only)
        selection = self.comparison.selection if self.comparison else selection
        for table in self.state.own_tables():
            name = table.table_name
            if selection.has_dataset(table.dataset) and name in (self.request.tables or [name]):
                self.report.add(
                    SliceResult(name, key, stored.staged_rows, "failed", message)
                    for key, stored in self.state.slices(name).items()
                    if selection.has(key, table.by_tenant, table.by_year)
                    and (
                        not self._again
                        or Unit(group_of(name, table.by_tenant, table.by_year), key) in self._again
                    )
                    and (name, key) not in self.report.slices
                    and not stored.is_empty
                    and self.gateway.spec.asks_for(name, key)
                )


def _keeps_changing() -> DdsError:
    return TransientError(
        f"It changed during each of {MOST_READS} reads, and the source offers no snapshot. "
        "Refresh at a quieter time, or switch snapshots on."
    )


def _keeps_moving() -> DdsError:
    return TransientError(
        f"After each of {MOST_READS} reads, staging no longer fitted what had been read, so the "
        "old rows stay. Refresh when no other run of this gateway is under way."
    )
