"""Brings the ledger and Dagster back in step after either side lost a process."""

import os
from datetime import UTC, datetime, timedelta

import dagster as dg

from dds_pipelines.orchestration.own_runs import (
    JobIndex,
    end_dagster_run,
    is_our_run,
    our_locations,
)
from dds_pipelines.project import Project
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import LAUNCH_TAG, is_guest
from dds_pipelines.runs.heartbeats import store_queued
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.server.child import STARTED_VARIABLE

_RELAUNCH_AFTER = timedelta(seconds=30)
_FORGET_AFTER = timedelta(minutes=10)
# How long a Dagster run may be busy outside any worker: starting up, or writing its last events.
# The short limit is for runs whose work is over, or would be launched again.
_SHORT_IDLE, _LONG_IDLE = timedelta(minutes=1), timedelta(minutes=5)
_LONGEST_QUEUE = timedelta(hours=12)
_Status = dg.DagsterRunStatus
_UNDER_WAY = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]


def recover(project: Project, ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    """End dead runs on both sides, launch lost ones again, and note those that are queued."""
    ledger.recover(now)
    # Another team's deployment looks after its Dagster runs itself.
    if not is_guest(project.project_folder):
        _end_dead_dagster_runs(ledger, instance, now)
        _note_queued_runs(project, ledger, instance)
    _relaunch_lost_runs(ledger, instance, now)
    _drop_runs_of_removed_jobs(project, ledger, now)


def _end_dead_dagster_runs(ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    is_local = isinstance(instance.run_launcher, dg.DefaultRunLauncher)
    # Local runs are children of the code server, so none has outlived its last start.
    oldest = datetime.fromtimestamp(float(os.getenv(STARTED_VARIABLE, 0)) if is_local else 0, UTC)
    for record in _our_records(instance, _UNDER_WAY):
        run = record.dagster_run
        worker = ledger.worker_of(run.run_id)
        alive, idle_since = worker or (False, record.update_timestamp.replace(tzinfo=UTC))
        is_launched = launch_of(run) is not None
        if alive or (not is_launched and _may_yet_start(record, is_local, now)):
            continue
        limit = _SHORT_IDLE if worker or (is_launched and is_local) else _LONG_IDLE
        if idle_since is None or idle_since < max(now - limit, oldest):
            end_dagster_run(instance, run, "Its process is gone. The ledger decides what follows.")


def _our_records(
    instance: dg.DagsterInstance, statuses: list[dg.DagsterRunStatus]
) -> list[dg.RunRecord]:
    records = instance.get_run_records(dg.RunsFilter(statuses=statuses))
    locations = our_locations(instance) if records else set()
    return [record for record in records if is_our_run(record.dagster_run, locations)]


def _note_queued_runs(project: Project, ledger: Ledger, instance: dg.DagsterInstance) -> None:
    """A user's run is not in the ledger while it waits for a slot, so health learns of it here."""
    index, since = JobIndex(project.jobs), dict[tuple[str, str], datetime]()
    for record in _our_records(instance, [_Status.QUEUED]):
        queued_at = record.create_timestamp.replace(tzinfo=UTC)
        for job in () if launch_of(record.dagster_run) else index.jobs_of(record.dagster_run):
            since[job.flow, job.id] = min(queued_at, since.get((job.flow, job.id), queued_at))
    store_queued(ledger.connection, since)


def _may_yet_start(record: dg.RunRecord, is_local: bool, now: datetime) -> bool:
    """A user's run is not in the ledger until it starts, so nothing would launch it again."""
    status, waited = record.dagster_run.status, now - record.create_timestamp.replace(tzinfo=UTC)
    waits_for_a_worker = status == _Status.STARTING and not is_local and waited < _LONGEST_QUEUE
    return waits_for_a_worker or status == _Status.NOT_STARTED


def _relaunch_lost_runs(ledger: Ledger, instance: dg.DagsterInstance, now: datetime) -> None:
    for launch, runs in launches.launched_but_waiting(ledger).items():
        found = instance.get_runs(dg.RunsFilter(tags={LAUNCH_TAG: str(launch)}), limit=1)
        if found and found[0].status == _Status.CANCELED:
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


def launch_of(run: dg.DagsterRun) -> str | None:
    """The token with which we launched the run, or None for a user's run.

    A re-execution or a Launchpad copy is a user's run, whatever its tags.
    """
    is_copy = run.parent_run_id or "dagster/from_ui" in run.tags
    return None if is_copy else run.tags.get(LAUNCH_TAG)
