"""An export job in Dagster: an asset with a partition per window, and a job for any range.

Run config holds a range and nothing else, so it cannot reach another job's data.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from time import sleep
from typing import Any

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import Window, format_time
from dds_pipelines.core.errors import UsageError
from dds_pipelines.defs.data_versions import data_version
from dds_pipelines.defs.execution import (
    Context,
    conclude,
    dagster_worker,
    launched_runs,
    requested_by,
    show,
)
from dds_pipelines.defs.wiring import Launch, Wiring
from dds_pipelines.exports import (
    ConfigLoader,
    ExportJob,
    backfill_windows,
    request_runs,
    runs_within,
    window_of,
)
from dds_pipelines.orchestration.bulk_events import Event
from dds_pipelines.orchestration.checks import with_summary
from dds_pipelines.orchestration.internals import owners
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import (
    PARTITIONED_CHECKS,
    asset_prefix,
    dagster_name,
    prefixed,
    prefixed_key,
    slug,
)
from dds_pipelines.runs.mail import run_url
from dds_pipelines.runs.model import Run, State
from dds_pipelines.runs.worker import Worker

KEY_FORMAT = "%Y-%m-%dT%H:%M%z"
_CHECK = PARTITIONED_CHECKS["exports"]
_RANGE_TAGS = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")
_CHECKED = ("expected", "delivered", "missing", "gaps", "duplicates", "conflicts")
_MOST_RUNS_CHECKED = 10_000
_JOIN_POLL_SECONDS = 0.5
_RANGE_CONFIG = {
    "start": dg.Field(str, description="ISO 8601. Without an offset, in the job's time zone."),
    "end": dg.Field(str, description="Likewise. The range ends just before it."),
}


def wire(project_folder: ProjectFolder, job: ExportJob) -> Wiring:
    """Build the Dagster definitions of an export job."""
    export = _Export(job)
    main_job = dagster_name(job)
    return Wiring(
        job, export.definitions(), main_job, export.launches, export.events, upstream=_sources(job)
    )


def _sources(job: ExportJob) -> list[dg.AssetSpec]:
    folder, kinds = job.project_folder, {b.spec.source: b.source.kind for b in job.blocks}
    return [
        dg.AssetSpec(
            list(prefixed_key(folder, "sources", slug(name))),
            group_name=prefixed(folder, "exports"),
            description=f"The time series of the source {name}.",
            kinds={kind},
        )
        for name, kind in kinds.items()
    ]


def partition_key(job: ExportJob, start: datetime) -> str:
    """The key of the window that begins at `start`."""
    local = start.astimezone(job.zone)
    if job.spec.period not in ("quarter_hourly", "hourly") and local.time() != job.spec.day_start:
        # Where a clock change skips midnight, Dagster keeps 00:00 and the offset before it.
        local = datetime.combine(local.date(), job.spec.day_start, job.zone)
    return local.strftime(KEY_FORMAT)


def partitions_of(job: ExportJob) -> dg.TimeWindowPartitionsDefinition:
    """One partition for each window of a periodic job."""
    return dg.TimeWindowPartitionsDefinition(
        start=partition_key(job, job.earliest),
        cron_schedule=job.calendar.cron(),
        timezone=job.spec.timezone,
        fmt=KEY_FORMAT,
    )


class _Export:
    def __init__(self, job: ExportJob) -> None:
        self.job, self.key = job, dg.AssetKey(asset_prefix(job))
        self.windows_job = dagster_name(job)
        self.range_job = dagster_name(job, "adhoc" if job.is_periodic else "")
        self._range_op = dagster_name(job, "range")
        self.partitions = partitions_of(job) if job.is_periodic else None

    def definitions(self) -> dg.Definitions:
        jobs: list[Any] = [self._any_range()]
        if self.partitions is None:
            return dg.Definitions(assets=[self._asset_spec()], jobs=jobs)
        windows = dg.define_asset_job(
            self.windows_job,
            dg.AssetSelection.assets(self.key),
            description=self.job.spec.description or None,
            owners=owners(self.job.spec.author),
        )
        return dg.Definitions(assets=[self._asset()], jobs=[windows, *jobs])

    def launches(self, runs: Sequence[Run], instance: dg.DagsterInstance) -> Iterator[Launch]:
        """Windows in a row share a Dagster run. Any other range gets its own."""
        stretch: list[Run] = []
        for run in sorted(runs, key=window_of):
            if self._partition(window_of(run)) is None:
                start, end = (format_time(moment, self.job.zone) for moment in window_of(run))
                config = {"ops": {self._range_op: {"config": {"start": start, "end": end}}}}
                yield Launch([run], dg.RunRequest(job_name=self.range_job, run_config=config))
                continue
            if stretch and stretch[-1].range_end != run.range_start:
                yield self._launch_windows(stretch)
                stretch = []
            stretch.append(run)
        if stretch:
            yield self._launch_windows(stretch)

    def events(self, run: Run, instance: dg.DagsterInstance) -> Iterator[Event]:
        window, result = window_of(run), run.result
        partition = self._partition(window)
        about: dict[str, Any] = {
            "range": window.formatted(self.job.zone),
            "details": dg.MetadataValue.url(run_url(self.job.project_folder, run.id)),
        }
        if run.state is not State.SUCCESS:
            about |= {"state": str(run.state), "attempt": run.attempt, "error": run.public_error}
            yield dg.AssetObservation(self.key, partition=partition, metadata=about)
            # An earlier export of the window stands, and so does its result.
            if partition and run.error and not _is_materialized(instance, self.key, partition):
                yield self._check(run, partition)
            return
        metadata = {**about, **result, "dagster/row_count": result["rows"]}
        if self.partitions and partition is None:
            # Only whole windows count towards the partitions.
            yield dg.AssetObservation(self.key, metadata=metadata)
            return
        yield dg.AssetMaterialization(
            self.key, partition=partition, metadata=metadata, tags=data_version(True)
        )
        if partition:
            yield self._check(run, partition)

    def _check(self, run: Run, partition: str) -> dg.AssetCheckEvaluation:
        if run.state is not State.SUCCESS:
            reason = f"The window is not exported. {run.public_error}"
            return dg.AssetCheckEvaluation(
                self.key, _CHECK, passed=False, description=reason, partition=partition
            )
        return dg.AssetCheckEvaluation(
            self.key,
            _CHECK,
            passed=not (run.result["missing"] or run.result.get("conflicts")),
            severity=dg.AssetCheckSeverity.WARN,
            metadata={name: run.result[name] for name in _CHECKED if name in run.result},
            partition=partition,
        )

    def _asset_spec(self) -> dg.AssetSpec:
        job, spec = self.job, self.job.spec
        state = "draft" if spec.draft else "active" if spec.active else "inactive"
        return dg.AssetSpec(
            self.key,
            description=spec.description or None,
            group_name=prefixed(job.project_folder, "exports"),
            deps=_sources(job),
            owners=owners(self.job.spec.author),
            partitions_def=self.partitions,
            skippable=True,
            kinds={"csv" if job.target.kind == "files" else "postgres"},
            metadata={
                "state": state,
                **spec.model_dump(include={"period", "timezone", "template", "target"}),
                "file": job.project_folder.label(job.files[0]),
            },
        )

    def _asset(self) -> dg.AssetsDefinition:
        description = "The window is exported, with no value missing and none in conflict."
        check = dg.AssetCheckSpec(
            _CHECK, asset=self.key, description=description, partitions_def=self.partitions
        )

        @dg.multi_asset(
            name=dagster_name(self.job, "windows"),
            specs=[self._asset_spec()],
            check_specs=[check],
            can_subset=True,
            backfill_policy=dg.BackfillPolicy.single_run(),
        )
        def export_windows(context: dg.AssetExecutionContext) -> Iterator[Any]:
            step = self._step if context.selected_asset_keys else self._repeat_checks
            yield from step(context.op_execution_context)

        return export_windows

    def _any_range(self) -> dg.JobDefinition:
        @dg.op(name=self._range_op, config_schema=_RANGE_CONFIG, out={})
        def export_range(context: dg.OpExecutionContext) -> Iterator[Any]:
            yield from self._step(context)

        @dg.job(
            name=self.range_job,
            description=f"Exports any range of {self.job.name}, in {self.job.spec.timezone}.",
            owners=owners(self.job.spec.author),
        )
        def any_range() -> None:
            export_range()

        return any_range

    def _step(self, context: dg.OpExecutionContext) -> Iterator[Event]:
        from dds_pipelines.exports import prepare_arrow

        prepare_arrow()
        project_folder, ended = ProjectFolder(self.job.project_folder.root), []
        with dagster_worker(context, project_folder) as worker:
            job = ConfigLoader(project_folder).job(self.job.name)
            runs = launched_runs(context, worker, job)
            if runs is None:
                runs = self._claim(context, worker, job)
            for run in _ended_in_turn(job, worker, runs):
                ended.append(run)
                yield from show(context, self.events(run, context.instance))
                launches.mark_shown(worker.ledger, [run])
        conclude(context, project_folder, ended)

    def _repeat_checks(self, context: dg.OpExecutionContext) -> Iterator[Event]:
        """The check alone exports nothing: it says what each window's latest export found."""
        job, is_picked = self.job, context.run.is_partitioned
        # Within the worker, or a long run would be taken for dead.
        with dagster_worker(context, job.project_folder) as worker:
            if is_picked:
                runs = runs_within(job, worker.ledger, _chosen_span(context, job))
            else:
                runs = worker.ledger.history(job.flow, job.id, _MOST_RUNS_CHECKED)[::-1]
            failed = {window_of(run): run for run in runs if run.state is State.FAILED}
            exported = {window_of(run): run for run in runs if run.state is State.SUCCESS}
            results = [
                self._check(run, partition)
                for window, run in (failed | exported).items()
                if (partition := self._partition(window))
            ]
            yield from show(context, results if is_picked else with_summary(results))

    def _claim(self, context: dg.OpExecutionContext, worker: Worker, job: ExportJob) -> list[Run]:
        job.require_active()
        if context.op_def.name == self._range_op:
            windows = [job.read_range(context.op_config["start"], context.op_config["end"])]
        else:
            windows = backfill_windows(job, _chosen_span(context, job), worker.clock())
        return request_runs(
            job,
            worker.ledger,
            windows,
            worker.clock(),
            trigger="backfill" if len(windows) > 1 else "adhoc",
            requested_by=requested_by(context),
            worker=worker.id,
        )

    def _launch_windows(self, runs: Sequence[Run]) -> Launch:
        first, last = (partition_key(self.job, window_of(run).start) for run in (runs[0], runs[-1]))
        if first == last:
            return Launch(runs, dg.RunRequest(job_name=self.windows_job, partition_key=first))
        tags = dict(zip(_RANGE_TAGS, (first, last), strict=True))
        return Launch(runs, dg.RunRequest(job_name=self.windows_job, tags=tags))

    def _partition(self, window: Window) -> str | None:
        job, key = self.job, partition_key(self.job, window.start)
        if self.partitions and job.calendar.is_window(window) and window.start >= job.earliest:
            return key if self.partitions.has_partition_key(key) else None
        return None


def _ended_in_turn(job: ExportJob, worker: Worker, runs: Sequence[Run]) -> Iterator[Run]:
    """Each run after an attempt. One that another worker has in hand is waited for."""
    from dds_pipelines.exports import Exporter

    while runs:
        own = worker.adopt(runs)
        if own:
            with Exporter(job, worker, own) as exporter:
                for run in sorted(own, key=window_of):
                    yield worker.attempt(run, exporter, job.config_hash)
        others = list({run.id for run in runs} - {run.id for run in own})
        current = worker.ledger.find(ids=others)
        yield from (run for run in current if run.finished_at)
        if runs := [run for run in current if not run.finished_at]:
            sleep(_JOIN_POLL_SECONDS)
            worker.ledger.recover(worker.clock())


def _is_materialized(instance: dg.DagsterInstance, key: dg.AssetKey, partition: str) -> bool:
    chosen = dg.AssetRecordsFilter(key, asset_partitions=[partition])
    return bool(instance.fetch_materializations(chosen, limit=1).records)


def _chosen_span(context: Context, job: ExportJob) -> Window:
    """From the keys as they were given: Dagster would take 02:07 for the window after it."""
    tags, windows = context.run.tags, []
    for name in _RANGE_TAGS:
        key = tags.get(name) or tags.get("dagster/partition", "")
        try:
            start = datetime.strptime(key, KEY_FORMAT)
        except ValueError:
            raise UsageError("Choose a partition, or use the job for ad hoc ranges.") from None
        if (window := job.calendar.containing(start)).start.timestamp() != start.timestamp():
            raise UsageError(f"No {job.spec.period} window starts at {key}.")
        windows.append(window)
    return Window(windows[0].start, windows[1].end)
