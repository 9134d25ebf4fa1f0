"""Another code location shares the instance, and has names like ours."""

import time
from datetime import timedelta

import dagster as dg
import pytest
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import RemoteInstigatorOrigin
from dagster._core.scheduler.instigation import (
    InstigatorState,
    InstigatorStatus,
    TickData,
    TickStatus,
)

from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs import upkeep
from dds_pipelines.defs.build import own_definitions
from dds_pipelines.defs.recovery import recover
from dds_pipelines.project import load_project
from dds_pipelines.runs import launches
from dds_pipelines_tests.orchestration.conftest import evaluate, repository_at, run_of
from dds_pipelines_tests.stored.small_project import FILES

OURS, THEIRS = dg.AssetKey(["exports", "daily"]), dg.AssetKey(["exports", "theirs"])
Status = dg.DagsterRunStatus


def instigator(instance, location, name, status=InstigatorStatus.RUNNING):
    origin = RemoteInstigatorOrigin(repository_at(location), name)
    return instance.add_instigator_state(InstigatorState(origin, InstigatorType.SENSOR, status))


@pytest.fixture(autouse=True)
def dispatch(project, instance):
    """Our definitions are loaded under another name than the usual one."""
    for name, text in FILES.items():
        project.write(f"config/{name}", text)
    return instigator(instance, "renamed", "dds_dispatch")


def add_runs(instance, status):
    """One of ours, and the ids of the others."""
    instance.add_run(run_of("export_daily", "renamed", status=status))
    theirs = [
        run_of("export_daily", "theirs", status=status),
        run_of("merged_into_ours", "renamed", status=status),
        run_of("__ASSET_JOB", "renamed", status=status, asset_selection={dg.AssetKey("report")}),
        dg.DagsterRun("export_from_a_script", status=status),
    ]
    return {instance.add_run(run).run_id for run in theirs}


def test_recovery_ends_only_our_runs(project, ledger, instance):
    theirs = add_runs(instance, Status.STARTED)
    recover(load_project(project.project_folder), ledger, instance, utc_now() + timedelta(hours=1))
    assert set(instance.get_run_ids(dg.RunsFilter(statuses=[Status.STARTED]))) == theirs


def test_retention_trims_only_our_history(project, instance, dispatch, monkeypatch):
    theirs = add_runs(instance, Status.SUCCESS)
    their_sensor = instigator(instance, "theirs", "export_sensor")
    for state in (dispatch, their_sensor):
        names = state.instigator_origin_id, state.instigator_name, state.instigator_type
        tick = TickData(*names, TickStatus.SKIPPED, time.time(), selector_id=state.selector_id)
        instance.create_tick(tick)
    for key in (OURS, THEIRS):
        instance.report_runless_asset_event(dg.AssetMaterialization(key))
        instance.report_runless_asset_event(dg.AssetCheckEvaluation(key, "complete", True))
    instance.report_runless_asset_event(dg.AssetCheckEvaluation(OURS, "their_own", True))

    monkeypatch.setattr(upkeep, "utc_now", lambda: utc_now() + timedelta(days=91))
    evaluate(project, instance, "dds_upkeep")

    assert set(instance.get_run_ids()) == theirs
    assert project.sql("SELECT selector_id FROM dagster.job_ticks") == [(their_sensor.selector_id,)]
    checks = "SELECT asset_key, check_name FROM dagster.asset_check_executions ORDER BY id"
    assert project.sql(checks) == [
        (THEIRS.to_string(), "complete"),
        (OURS.to_string(), "their_own"),
    ]
    events = project.sql("SELECT asset_key FROM dagster.event_logs ORDER BY id")
    assert events == [(THEIRS.to_string(),), (None,), (None,)]


def test_their_stopped_schedule_does_not_pause_ours(project, ledger, instance):
    instigator(instance, "theirs", "export_daily__schedule", InstigatorStatus.STOPPED)
    evaluate(project, instance, "dds_dispatch")
    assert launches.pauses(ledger) == set()
    instigator(instance, "renamed", "export_daily__schedule", InstigatorStatus.STOPPED)
    evaluate(project, instance, "dds_dispatch")
    assert launches.pauses(ledger) == {("export", "daily", "schedule")}


@pytest.mark.services
def test_each_stopped_sensor_of_ours_is_a_concern(project, instance, dds):
    sensors = own_definitions(project.project_folder).get_repository_def().sensor_defs
    names = {sensor.name for sensor in sensors} - {"dds_dispatch"}
    assert {"dds_late_data", "gateway_erp__new_partitions"} <= names
    for name in names:
        instigator(instance, "renamed", name, InstigatorStatus.STOPPED)
    evaluate(project, instance, "dds_dispatch")
    status = dds("status", "--json").json
    concerns = [concern for part in (status, *status["jobs"]) for concern in part["concerns"]]
    stopped = " ".join(c["reason"] for c in concerns if "stopped in Dagster" in c["reason"])
    assert [name for name in names if name.rpartition("__")[2] not in stopped] == []
