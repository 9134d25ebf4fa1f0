"""The jobs that a mutation would touch, read from its arguments."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import dagster as dg

from dds_pipelines.orchestration.gate_caller import UNKNOWN, Caller, located
from dds_pipelines.orchestration.own_runs import is_our_run
from dds_pipelines.runs.dagster_names import ANY_ASSETS, LOCATION

Arguments: TypeAlias = Mapping[str, Any]
Targets: TypeAlias = Callable[[Caller, Arguments], Iterator[str]]


def launch(caller: Caller, arguments: Arguments) -> Iterator[str]:
    """The jobs of a launch, and of the runs that it re-executes."""
    for launch in launches_in(arguments):
        yield from _selected(caller, launch["selector"])
        lineage = launch.get("executionMetadata") or {}
        for run_id in filter(None, (lineage.get("rootRunId"), lineage.get("parentRunId"))):
            yield from _run(caller, run_id)
    if again := arguments.get("reexecutionParams"):
        yield from _run(caller, again["parentRunId"])


def launches_in(arguments: Arguments) -> list[Any]:
    """The parameters of each launch in a mutation's arguments."""
    given = [arguments.get("executionParams"), *(arguments.get("executionParamsList") or ())]
    return [launch for launch in given if launch]


def runs(caller: Caller, arguments: Arguments) -> Iterator[str]:
    """The jobs of the runs that a mutation names."""
    for run_id in arguments["runIds"] if "runIds" in arguments else [arguments["runId"]]:
        yield from _run(caller, run_id)


def new_backfill(caller: Caller, arguments: Arguments) -> Iterator[str]:
    """The jobs that a new backfill would run."""
    backfill = arguments["backfillParams"]
    if selector := backfill.get("selector"):
        name = _partition_set(caller, selector["partitionSetName"])
        yield name if is_ours(selector["repositorySelector"]) else UNKNOWN
    keys = list(backfill.get("assetSelection") or ())
    keys += [entry["assetKey"] for entry in backfill.get("partitionsByAssets") or () if entry]
    yield from (_asset(caller, key) for key in keys)


def backfill(caller: Caller, arguments: Arguments) -> Iterator[str]:
    """The jobs of an existing backfill."""
    again = arguments.get("reexecutionParams") or {}
    found = caller.workspace.instance.get_backfill(
        arguments.get("backfillId") or again.get("parentRunId", "")
    )
    if found and found.partition_set_origin:
        origin = found.partition_set_origin
        name = _partition_set(caller, origin.partition_set_name)
        yield name if origin.selector.location_name == LOCATION else UNKNOWN
    if found:
        yield from map(caller.name_of, found.asset_selection or ())


def instigator(caller: Caller, arguments: Arguments) -> Iterator[str]:
    """The schedules and sensors that a mutation names."""
    if selector := arguments.get("scheduleSelector") or arguments.get("sensorSelector"):
        name = selector.get("scheduleName") or selector["sensorName"]
        yield located(name, selector["repositoryLocationName"])
        return
    # Dagster checks the right by one of the two ids, and stops the schedule by the other.
    names: dict[str, str] = {}
    for location in caller.workspace.code_locations:
        for repository in location.get_repositories().values():
            entries: list[Any] = [*repository.get_schedules(), *repository.get_sensors()]
            for entry in entries:
                name = located(entry.name, location.name)
                names[entry.get_remote_origin_id()] = names[entry.selector_id] = name
    for given in filter(None, arguments.values()):
        yield from (names.get(part, UNKNOWN) for part in given.split("::"))


def is_ours(selector: Arguments) -> bool:
    """Whether a selector names our code location. Another may use the same names."""
    return bool(selector["repositoryLocationName"] == LOCATION)


def _selected(caller: Caller, selector: Arguments) -> Iterator[str]:
    jobs = {
        str(selector[key]) for key in ("jobName", "pipelineName") if selector.get(key) is not None
    }
    keys = list(selector.get("assetSelection") or ())
    if not is_ours(selector) or (
        ANY_ASSETS in jobs and (not keys or selector.get("solidSelection"))
    ):
        yield UNKNOWN
    keys += [check["assetKey"] for check in selector.get("assetCheckSelection") or ()]
    yield from (located(job, selector["repositoryLocationName"]) for job in jobs - {ANY_ASSETS})
    yield from (_asset(caller, key) for key in keys)


def _run(caller: Caller, run_id: str) -> Iterator[str]:
    run = caller.workspace.instance.get_run_by_id(run_id)
    if not run or not is_our_run(run, [LOCATION]):
        yield UNKNOWN + (f"a run of {run.job_name}" if run else "")
    elif run.job_name != ANY_ASSETS:
        yield run.job_name
    elif run.asset_selection:
        yield from map(caller.name_of, {*run.asset_selection, *(run.asset_check_selection or ())})
    else:
        yield UNKNOWN


def _asset(caller: Caller, key: Arguments) -> str:
    return caller.name_of(dg.AssetKey(key["path"])) if key["path"] else UNKNOWN


def _partition_set(caller: Caller, name: str) -> str:
    for repository in _repositories(caller):
        if repository.has_partition_set(name):
            return str(repository.get_partition_set(name).job_name)
    return UNKNOWN


def _repositories(caller: Caller) -> list[Any]:
    locations = (found for found in caller.workspace.code_locations if found.name == LOCATION)
    return [found for location in locations for found in location.get_repositories().values()]
