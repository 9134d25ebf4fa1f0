"""Removes old files, logs and Dagster history. The ledger, which decides what is due, stays."""

import time
from datetime import datetime, timedelta

import dagster as dg

from dds_pipelines.core.errors import describe
from dds_pipelines.project import Project
from dds_pipelines.runs.heartbeats import beat, heartbeats
from dds_pipelines.runs.ledger import Ledger

_EVERY = timedelta(hours=1)
_HEARTBEAT = "retention"
_ENDED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
# Deleting a run leaves its check results, and a command's events belong to no run.
# Each looks at the oldest rows only, so it takes no longer as the tables grow.
_LEFT_BY_DAGSTER = (
    """DELETE FROM dagster.asset_check_executions
       WHERE evaluation_event_timestamp < %(cutoff)s AT TIME ZONE 'UTC' AND id = ANY(ARRAY(
           SELECT id FROM dagster.asset_check_executions ORDER BY id LIMIT 5000))""",
    """WITH events AS (
           DELETE FROM dagster.event_logs
           WHERE timestamp < %(cutoff)s AT TIME ZONE 'UTC' AND id = ANY(ARRAY(
               SELECT id FROM dagster.event_logs WHERE run_id = '' ORDER BY id LIMIT 5000))
           RETURNING id),
       tags AS (DELETE FROM dagster.asset_event_tags WHERE event_id IN (TABLE events))
       TABLE events""",
)


def apply_retention(
    project: Project, ledger: Ledger, instance: dg.DagsterInstance, now: datetime, deadline: float
) -> None:
    """About hourly. What is left at the deadline waits for the next call."""
    last = heartbeats(ledger.connection).get(_HEARTBEAT)
    if last and not last.problem and now - last.at <= _EVERY:
        return
    problems, finished = [], True
    for job in project.jobs:
        try:
            job.tidy(ledger, now)
        except Exception as error:
            problems.append(f"{job.name}: {describe(error)}")
    try:
        cutoff = now - timedelta(days=project.home.settings.retention.log_days)
        ledger.trim_logs(cutoff)
        while finished and _trim_dagster(ledger, instance, cutoff):
            finished = time.monotonic() < deadline
    except Exception as error:
        problems.append(describe(error))
    if finished or problems:
        problem = f"Retention could not be applied. {problems[0]}" if problems else None
        beat(ledger.connection, _HEARTBEAT, now, problem)


def _trim_dagster(ledger: Ledger, instance: dg.DagsterInstance, cutoff: datetime) -> int:
    """Removes a portion, and returns its size."""
    run_ids = instance.get_run_ids(dg.RunsFilter(statuses=_ENDED, updated_before=cutoff), limit=50)
    for run_id in run_ids:
        instance.delete_run(run_id)
    rows = (ledger.connection.execute(query, {"cutoff": cutoff}) for query in _LEFT_BY_DAGSTER)
    return len(run_ids) + sum(deleted.rowcount for deleted in rows)
