"""Removes our old files, logs and Dagster history. The ledger, which decides what is due, stays."""

import time
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta

import dagster as dg
from dagster._core.definitions.repository_definition import SINGLETON_REPOSITORY_NAME
from dagster._core.scheduler.instigation import TickStatus
from dagster._core.storage.tags import REPOSITORY_LABEL_TAG

from dds_pipelines.core.errors import describe
from dds_pipelines.orchestration.own_runs import is_our_run, our_instigators, our_locations
from dds_pipelines.project import Project
from dds_pipelines.runs.dagster_names import is_guest
from dds_pipelines.runs.heartbeats import beat, heartbeats
from dds_pipelines.runs.ledger import Ledger

_EVERY = timedelta(hours=1)
_HEARTBEAT = "retention"
_ENDED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
_RUNS_AT_ONCE = 50
_TICK_DAYS = {TickStatus.SKIPPED: 1, TickStatus.FAILURE: 7, TickStatus.SUCCESS: 30}
# Deleting a run leaves its check results, and a command's events belong to no run.
# Each looks at our oldest rows only, so it takes no longer as the tables grow.
_LEFT_BY_DAGSTER = (
    """WITH results AS (
           DELETE FROM dagster.asset_check_executions
           WHERE evaluation_event_timestamp < %(cutoff)s AT TIME ZONE 'UTC' AND id = ANY(ARRAY(
               SELECT id FROM dagster.asset_check_executions
               WHERE asset_key || check_name = ANY(%(checks)s) ORDER BY id LIMIT 5000))
           RETURNING evaluation_event_storage_id),
       events AS (DELETE FROM dagster.event_logs WHERE id IN (TABLE results) AND run_id = '')
       TABLE results""",
    """WITH events AS (
           DELETE FROM dagster.event_logs
           WHERE timestamp < %(cutoff)s AT TIME ZONE 'UTC' AND id = ANY(ARRAY(
               SELECT id FROM dagster.event_logs
               WHERE run_id = '' AND asset_key = ANY(%(assets)s) ORDER BY id LIMIT 5000))
           RETURNING id),
       tags AS (DELETE FROM dagster.asset_event_tags WHERE event_id IN (TABLE events))
       TABLE events""",
)


def apply_retention(
    project: Project,
    ledger: Ledger,
    instance: dg.DagsterInstance,
    assets: Collection[dg.AssetKey | dg.AssetCheckKey],
    now: datetime,
    deadline: float,
) -> None:
    """Remove old files, logs and Dagster history, about once an hour.

    What is left at the deadline waits for the next call. `assets` are our assets and checks, and
    the history of any others stays, as does all history in a deployment that is not ours.
    """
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
        cutoff = now - timedelta(days=project.project_folder.settings.retention.log_days)
        ledger.trim_logs(cutoff)
        if not is_guest(project.project_folder):
            portions = _trim_dagster(ledger, instance, assets, now, cutoff)
            finished = all(time.monotonic() < deadline for _ in portions)
    except Exception as error:
        problems.append(describe(error))
    if finished or problems:
        problem = f"Retention could not be applied. {problems[0]}" if problems else None
        beat(ledger.connection, _HEARTBEAT, now, problem)


def _trim_dagster(
    ledger: Ledger,
    instance: dg.DagsterInstance,
    assets: Collection[dg.AssetKey | dg.AssetCheckKey],
    now: datetime,
    cutoff: datetime,
) -> Iterator[None]:
    """Remove our history in portions, and pause after each that there was."""
    yield from _trim_runs(instance, cutoff)
    checks = [key for key in assets if isinstance(key, dg.AssetCheckKey)]
    values = {
        "cutoff": cutoff,
        "assets": [key.to_string() for key in assets if isinstance(key, dg.AssetKey)],
        "checks": [key.asset_key.to_string() + key.name for key in checks],
    }
    for query in _LEFT_BY_DAGSTER:
        while ledger.connection.execute(query, values).rowcount:
            yield
    for state in our_instigators(instance, instance.all_instigator_state()):
        for status, days in _TICK_DAYS.items():
            before = (now - timedelta(days=days)).timestamp()
            instance.purge_ticks(state.instigator_origin_id, state.selector_id, before, [status])


def _trim_runs(instance: dg.DagsterInstance, cutoff: datetime) -> Iterator[None]:
    locations = our_locations(instance)
    labels = [f"{SINGLETON_REPOSITORY_NAME}@{location}" for location in locations]
    old = dg.RunsFilter(statuses=_ENDED, updated_before=cutoff, tags={REPOSITORY_LABEL_TAG: labels})
    kept = None
    while runs := instance.get_runs(old, cursor=kept, limit=_RUNS_AT_ONCE):
        for run in runs:
            if is_our_run(run, locations):
                instance.delete_run(run.run_id)
            else:
                kept = run.run_id
        if any(is_our_run(run, locations) for run in runs):
            yield
