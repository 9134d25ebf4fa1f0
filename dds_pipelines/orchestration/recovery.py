"""Brings the ledger and Dagster back in step after either side lost a process."""

import os
from datetime import UTC, datetime, timedelta

import dagster as dg

from dds_pipelines.orchestration.child import STARTED_VARIABLE
from dds_pipelines.orchestration.names import LAUNCH_TAG
from dds_pipelines.project import Project
from dds_pipelines.runs import launches
from dds_pipelines.runs.ledger import LIVE_WORKERS, Ledger

_RELAUNCH_AFTER = timedelta(seconds=30)
_FORGET_AFTER = timedelta(minutes=10)
# How long a Dagster run may be busy outside any worker: starting up, or writing its last events.
_IDLE_RUN_LIMIT = timedelta(minutes=5)
_LONGEST_QUEUE = timedelta(hours=12)
_ACTIVE = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


def recover(project: Project, ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    ledger.recover(now)
    _end_dead_dagster_runs(ledger, instance, now)
    _relaunch_lost_runs(ledger, instance, now)
    _drop_runs_of_removed_jobs(project, ledger, now)


def _end_dead_dagster_runs(ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    query = f"""SELECT id IN {LIVE_WORKERS}, closed_at FROM dds.workers
                WHERE dagster_run_id = %s ORDER BY id DESC LIMIT 1"""
    cutoff = now - _IDLE_RUN_LIMIT
    if isinstance(instance.run_launcher, dg.DefaultRunLauncher):
        # Such runs are children of the code server, so none has outlived its last start.
        cutoff = max(cutoff, datetime.fromtimestamp(float(os.getenv(STARTED_VARIABLE, 0)), UTC))
    for record in instance.get_run_records(dg.RunsFilter(statuses=_ACTIVE)):
        run = record.dagster_run
        worker = ledger.connection.execute(query, [run.run_id]).fetchone()
        alive, idle_since = worker or (False, record.update_timestamp.replace(tzinfo=UTC))
        if _waits_for_a_worker(instance, record, now):
            continue
        if not alive and (idle_since is None or idle_since < cutoff):
            end_dagster_run(instance, run, "Its process is gone. The ledger decides what follows.")


def _waits_for_a_worker(instance: dg.DagsterInstance, record: dg.RunRecord, now: datetime) -> bool:
    """A user's run is not in the ledger until it starts, so nothing would launch it again."""
    run, waited = record.dagster_run, now - record.create_timestamp.replace(tzinfo=UTC)
    is_queued = run.status == dg.DagsterRunStatus.STARTING and waited < _LONGEST_QUEUE
    is_remote = not isinstance(instance.run_launcher, dg.DefaultRunLauncher)
    return is_queued and is_remote and LAUNCH_TAG not in run.tags


def end_dagster_run(instance: dg.DagsterInstance, run: dg.DagsterRun, reason: str) -> None:
    current = instance.get_run_by_id(run.run_id)
    if current is None or current.is_finished:
        return
    if current.status == dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(current, reason)
    else:
        instance.report_run_failed(current, reason)


def _relaunch_lost_runs(ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    for launch, runs in launches.launched_but_waiting(ledger).items():
        found = instance.get_runs(dg.RunsFilter(tags={LAUNCH_TAG: str(launch)}), limit=1)
        if found and found[0].status == dg.DagsterRunStatus.CANCELED:
            ledger.cancel_all([run.id for run in runs], now)
        elif (not found or found[0].is_finished) and (
            now - (runs[0].launched_at or now) > _RELAUNCH_AFTER
        ):
            launches.release(ledger, launch)


def _drop_runs_of_removed_jobs(project: Project, ledger: Ledger, now: datetime) -> None:
    known = {(job.flow, job.id) for job in project.jobs}
    # A broken file's id is unknown, so any run of its flow may be its own.
    in_doubt = {job.flow for job in project.broken}
    removed = [
        run.id
        for run in launches.launchable(ledger, now - _FORGET_AFTER)
        if (run.flow, run.job) not in known and run.flow not in in_doubt
    ]
    if removed:
        ledger.cancel_all(removed, now)


def is_cancelled(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    stopped = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)
    return (instance.get_run_by_id(run.run_id) or run).status in stopped
