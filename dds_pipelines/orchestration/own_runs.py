"""Tells our runs, schedules and sensors from those of other code locations on the same instance."""

from collections.abc import Iterable, Mapping

import dagster as dg
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus

from dds_pipelines.importers import SENSOR
from dds_pipelines.project import FLOWS, Project
from dds_pipelines.runs.dagster_names import (
    ANY_ASSETS,
    DISPATCH_SENSOR,
    LOCATION,
    PLATFORM_SENSORS,
    asset_prefix,
    dagster_name,
    prefixed,
    stem,
)
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.launches import Pause, store_pauses
from dds_pipelines.runs.ledger import Ledger

_NAMES = ("dds_", *(f"{flow.name}_" for flow in FLOWS))
_SENSORS = {"gateway": ["new_partitions"], "importer": [SENSOR]}
_ASSETS = ("broken_config", *(f"{flow.name}s" for flow in FLOWS))


def our_locations(instance: dg.DagsterInstance, dispatch: str = DISPATCH_SENSOR) -> set[str]:
    """The names under which workspace.yaml loads our definitions, or has loaded them."""
    sensors = instance.all_instigator_state(instigator_type=InstigatorType.SENSOR)
    return {LOCATION, *(_location(s) for s in sensors if s.instigator_name == dispatch)}


def is_our_run(run: dg.DagsterRun, locations: Iterable[str]) -> bool:
    """Whether the run is ours. Names count too, since users may add to our location."""
    if run.remote_job_origin is None or run.remote_job_origin.location_name not in locations:
        return False
    if run.job_name == ANY_ASSETS:
        return all(key.path[0] in _ASSETS for key in _assets(run))
    return run.job_name.startswith(_NAMES)


def our_instigators(
    instance: dg.DagsterInstance, states: Iterable[InstigatorState]
) -> list[InstigatorState]:
    """Those of the schedules and sensors that are ours."""
    named = [state for state in states if state.instigator_name.startswith(_NAMES)]
    locations = our_locations(instance) if named else set()
    return [state for state in named if _location(state) in locations]


class JobIndex:
    """Finds the exports, gateways and importers that a Dagster run of ours works on."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs: Mapping[object, Job] = {
            name: job for job in jobs for name in (dagster_name(job), asset_prefix(job))
        }

    def jobs_of(self, run: dg.DagsterRun) -> list[Job]:
        names = {stem(run.job_name), *(tuple(key.path[:2]) for key in _assets(run))}
        found = (self._jobs[name] for name in names if name in self._jobs)
        return list({(job.flow, job.id): job for job in found}.values())


def end_dagster_run(instance: dg.DagsterInstance, run: dg.DagsterRun, reason: str) -> None:
    """Mark an unfinished run as failed, or as cancelled if a user had asked for that."""
    current = instance.get_run_by_id(run.run_id)
    if current is None or current.is_finished:
        return
    if current.status == dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(current, reason)
    else:
        instance.report_run_failed(current, reason)


def is_cancelled(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Whether a user has asked to terminate the run."""
    stopped = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)
    return (instance.get_run_by_id(run.run_id) or run).status in stopped


def note_pauses(instance: dg.DagsterInstance, project: Project, ledger: Ledger) -> set[Pause]:
    """Store and return which of the project's schedules and sensors are stopped in Dagster.

    A sensor of the whole platform has no flow and no job.
    """
    folder = project.project_folder
    states = instance.all_instigator_state(instigator_statuses={InstigatorStatus.STOPPED})
    locations = our_locations(instance, prefixed(folder, DISPATCH_SENSOR)) if states else set()
    stopped = {state.instigator_name for state in states if _location(state) in locations}
    pauses = {("", "", name) for name in PLATFORM_SENSORS if prefixed(folder, name) in stopped}
    for job in project.jobs if stopped else ():
        suffixes = (*(schedule.name for schedule in job.schedules), *_SENSORS.get(job.flow, ()))
        pauses |= {(job.flow, job.id, s) for s in suffixes if dagster_name(job, s) in stopped}
    store_pauses(ledger, pauses)
    return pauses


def _assets(run: dg.DagsterRun) -> set[dg.AssetKey]:
    checks = run.asset_check_selection or ()
    return {*(run.asset_selection or ()), *(check.asset_key for check in checks)}


def _location(state: InstigatorState) -> str:
    return state.origin.location_name
