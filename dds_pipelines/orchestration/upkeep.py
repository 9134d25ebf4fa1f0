"""Sensors that start nothing: they show outside runs in Dagster, send mail and apply retention."""

import json
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import dagster as dg

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import describe
from dds_pipelines.demo.upkeep import top_up
from dds_pipelines.orchestration.runless import report_runless
from dds_pipelines.orchestration.wiring import Wiring
from dds_pipelines.project import Project, current_project
from dds_pipelines.runs import launches
from dds_pipelines.runs.heartbeats import beat, heartbeats
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.mail import send_reports

# Dagster gives a tick a minute.
_TICK_BUDGET_SECONDS = 15
_TIDY_EVERY = timedelta(hours=1)
_TIDY = "retention"
_ENDED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]


def upkeep_sensors(root: Path, wirings: Mapping[tuple[str, str], Wiring]) -> dg.Definitions:
    @dg.sensor(minimum_interval_seconds=10, default_status=dg.DefaultSensorStatus.RUNNING)
    def dds_history(context: dg.SensorEvaluationContext) -> None:
        """Shows command-line runs on their assets."""
        with current_project(root).home.connect() as connection:
            _show_runs(context, Ledger(connection), wirings)

    @dg.sensor(minimum_interval_seconds=30, default_status=dg.DefaultSensorStatus.RUNNING)
    def dds_upkeep(context: dg.SensorEvaluationContext) -> None:
        """Sends status reports that are still due, and applies retention."""
        project, now = current_project(root), utc_now()
        with project.home.connect() as connection:
            send_reports(project.home, Ledger(connection), now)
            last = heartbeats(connection).get(_TIDY)
            if last is None or last.problem or now - last.at > _TIDY_EVERY:
                _tidy(project, Ledger(connection), context.instance, now)
        top_up(project.home, now)

    return dg.Definitions(sensors=[dds_history, dds_upkeep])


def _show_runs(
    context: dg.SensorEvaluationContext, ledger: Ledger, wirings: Mapping[tuple[str, str], Wiring]
) -> None:
    """A run with many events takes several ticks, in turn with the others."""
    deadline = time.monotonic() + _TICK_BUDGET_SECONDS
    runs = {f"{r.id}.{r.attempt}": r for r in launches.unshown(ledger, wirings.keys(), limit=500)}
    shown = {mark: n for mark, n in json.loads(context.cursor or "{}").items() if mark in runs}
    try:
        for mark, run in sorted(runs.items(), key=lambda entry: shown.get(entry[0], 0)):
            try:
                events = wirings[run.flow, run.job].events(run, context.instance)
                for event in islice(events, shown.get(mark, 0), None):
                    if time.monotonic() > deadline:
                        return
                    report_runless(context.instance, event)
                    shown[mark] = shown.get(mark, 0) + 1
            except (dg.DagsterError, LookupError, ValueError) as error:
                context.log.warning(f"Run {run.id} no longer fits its assets: {describe(error)}")
            launches.mark_shown(ledger, [run])
            shown.pop(mark, None)
    finally:
        context.update_cursor(json.dumps(shown))


def _tidy(project: Project, ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    problems, finished = [], True
    for job in project.jobs:
        try:
            job.tidy(ledger, now)
        except Exception as error:
            problems.append(f"{job.name}: {describe(error)}")
    try:
        cutoff = now - timedelta(days=project.home.settings.retention.log_days)
        ledger.trim_logs(cutoff)
        finished = trim_dagster_runs(instance, cutoff)
    except Exception as error:
        problems.append(describe(error))
    if finished or problems:
        problem = f"Retention could not be applied. {problems[0]}" if problems else None
        beat(ledger.connection, _TIDY, now, problem)


def trim_dagster_runs(instance: dg.DagsterInstance, cutoff: datetime) -> bool:
    """Whether all old runs are gone. What is due is decided by the ledger, which keeps its runs."""
    deadline = time.monotonic() + _TICK_BUDGET_SECONDS
    old = dg.RunsFilter(statuses=_ENDED, updated_before=cutoff)
    while run_ids := instance.get_run_ids(old, limit=50):
        for run_id in run_ids:
            instance.delete_run(run_id)
        if time.monotonic() > deadline:
            return False
    return True
