"""Sensors that start nothing: they show outside runs in Dagster, send mail and apply retention."""

import json
import time
from collections.abc import Mapping
from itertools import islice

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import describe
from dds_pipelines.defs.data_versions import with_versions
from dds_pipelines.defs.wiring import Wiring
from dds_pipelines.health.alerts import send_alerts
from dds_pipelines.orchestration.bulk_events import EVENTS_AT_ONCE, report_in_bulk
from dds_pipelines.orchestration.internals import not_in_previews
from dds_pipelines.orchestration.retention import apply_retention
from dds_pipelines.project import current_project
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import prefixed
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.mail import send_reports

# Dagster gives a tick a minute.
_TICK_BUDGET_SECONDS, _MAIL_SECONDS = 15, 10


def upkeep_sensors(
    project_folder: ProjectFolder, wirings: Mapping[tuple[str, str], Wiring]
) -> dg.Definitions:
    """The sensors `dds_history` and `dds_upkeep`."""
    root, running = project_folder.root, dg.DefaultSensorStatus.RUNNING

    @dg.sensor(
        name=prefixed(project_folder, "dds_history"),
        minimum_interval_seconds=10,
        default_status=running,
    )
    @not_in_previews
    def dds_history(context: dg.SensorEvaluationContext) -> None:
        """Shows command-line runs on their assets."""
        with current_project(root).project_folder.connect() as connection:
            _show_runs(context, Ledger(connection), wirings)

    @dg.sensor(
        name=prefixed(project_folder, "dds_upkeep"),
        minimum_interval_seconds=30,
        default_status=running,
    )
    @not_in_previews
    def dds_upkeep(context: dg.SensorEvaluationContext) -> None:
        """Sends alerts and the status reports that are still due, and applies retention."""
        project, now = current_project(root), utc_now()
        with project.project_folder.connect() as connection:
            send_alerts(project, connection, now)
            send_reports(
                project.project_folder, Ledger(connection), now, time.monotonic() + _MAIL_SECONDS
            )
            deadline = time.monotonic() + _TICK_BUDGET_SECONDS
            assets = [key for wiring in wirings.values() for key in wiring.asset_keys]
            apply_retention(project, Ledger(connection), context.instance, assets, now, deadline)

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
                left = islice(events, shown.get(mark, 0), None)
                while batch := list(islice(left, EVENTS_AT_ONCE)):
                    if time.monotonic() > deadline:
                        return
                    report_in_bulk(context.instance, with_versions(context.instance, batch))
                    shown[mark] = shown.get(mark, 0) + len(batch)
            except (dg.DagsterError, LookupError, ValueError) as error:
                context.log.warning(f"Run {run.id} no longer fits its assets: {describe(error)}")
            launches.mark_shown(ledger, [run])
            shown.pop(mark, None)
    finally:
        context.update_cursor(json.dumps(shown))
