import threading
import time
from datetime import timedelta
from functools import partial

import dagster as dg
import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs import build, upkeep
from dds_pipelines.defs.build import own_definitions
from dds_pipelines.orchestration import daemon
from dds_pipelines.orchestration.bulk_events import report_in_bulk
from dds_pipelines.orchestration.checks import with_targets
from dds_pipelines.runs.launches import wake_daemon
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines_tests.orchestration.conftest import evaluate, run_of
from dds_pipelines_tests.stored.small_project import FILES, SOURCES, WINDOW

DAILY = dg.AssetKey(["exports", "daily"])
POSTINGS = dg.AssetKey(["gateways", "erp", "postings"])
TAGS = {"dagster/data_version": "1"}


@pytest.fixture
def tick(project, instance):
    for name, text in FILES.items():
        project.write(f"config/{name}", text)
    project.sql(SOURCES)

    return partial(evaluate, project, instance)


@pytest.mark.services
def test_each_command_line_run_shows_once_on_its_partition(tick, dds, instance):
    for _ in range(2):
        assert dds("export", "run", "daily", *WINDOW).code == 0
        assert dds("gateway", "run", "erp", "--force", "--tenant", "a").code == 0
        tick("dds_history")
    tick("dds_history")
    for asset, key in ((DAILY, "2024-10-27T00:00+0200"), (POSTINGS, "2023|a")):
        records = instance.fetch_materializations(asset, limit=9).records
        assert [record.partition_key for record in records] == [key, key]


def test_events_in_bulk_are_stored_as_dagster_stores_them(project, instance, monkeypatch):
    both = [dg.MultiPartitionKey({"tenant": name, "year": "2024"}) for name in "ab"]
    events = [dg.AssetMaterialization(POSTINGS, metadata={"rows": 1}, partition=p) for p in both]
    events += [dg.AssetObservation(key, tags=TAGS) for key in (POSTINGS, DAILY)]
    results = [dg.AssetCheckEvaluation(POSTINGS, "sums", p == both[0], partition=p) for p in both]
    results += [dg.AssetCheckEvaluation(DAILY, "valid", False, description="Broken")]
    tables = ["event_logs", "asset_event_tags", "asset_keys", "asset_check_executions"]
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000.5)

    def stored():
        # The numbers of other rows than events are never read.
        row = "to_jsonb(t) - 'create_timestamp' - 'id'"
        rows = [project.sql(f"SELECT {row} FROM dagster.{t} t ORDER BY 1") for t in tables]
        project.sql(f"TRUNCATE {', '.join(f'dagster.{t}' for t in tables)} RESTART IDENTITY")
        return rows

    for event in events:
        instance.report_runless_asset_event(event)
    for result in with_targets(instance, results):
        instance.report_runless_asset_event(result)
    expected = stored()
    report_in_bulk(instance, [*events, *results])
    assert all(expected) and stored() == expected


@pytest.mark.services
def test_a_request_ends_the_sensors_sleep_even_after_a_lost_connection(project, monkeypatch):
    monkeypatch.setattr(daemon, "_SHORTEST_PAUSE_SECONDS", 0)
    sleep = daemon.SensorSleep(project.project_folder, threading.Event())

    def slept(seconds):
        began = time.monotonic()
        sleep.wait(seconds)
        return time.monotonic() - began >= seconds

    assert slept(0.1)
    project.sql("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                   WHERE datname = current_database() AND query LIKE 'LISTEN%'""")
    assert slept(0.1) and slept(0.1)
    with project.project_folder.connect() as connection:
        wake_daemon(Ledger(connection))
    # The sensor may have been busy in the first round.
    assert [slept(1) for _ in range(4)] == [False, False, False, True]


def test_schedules_start_their_work_themselves_and_only_once(tick, project, instance):
    nightly = "\n        schedules: {nightly: {cron: '0 2 * * *'}}"
    project.write("config/gateways/erp.yaml", FILES["gateways/erp.yaml"] + nightly)
    repository = own_definitions(project.project_folder).get_repository_def()

    def requested():
        context = dg.build_schedule_context(instance, utc_now(), repository_def=repository)
        ticks = [schedule.evaluate_tick(context) for schedule in repository.schedule_defs]
        return sorted(request.job_name for found in ticks for request in found.run_requests)

    assert requested() == ["export_daily", "gateway_erp"]
    assert requested() == tick("dds_dispatch") == []


def test_the_inbox_sensor_starts_an_import(tick, project):
    project.write("config/importers/register/config.properties", "sdm.stabilizationPeriod=0")
    assert tick("importer_register__inbox") == []
    project.write("var/inbox/register/units.zip", b"")
    assert [request.job_name for request in tick("importer_register__inbox")] == [
        "importer_register"
    ]


@pytest.mark.services
def test_trimming_history_makes_no_window_run_again(tick, project, dds, instance, monkeypatch):
    [request] = tick("dds_dispatch")
    assert tick("dds_dispatch") == []
    job = own_definitions(project.project_folder).resolve_job_def(request.job_name)
    run_id = job.execute_in_process(
        instance=instance, partition_key=request.partition_key, tags=request.tags
    ).run_id
    # As if the daemon had launched it.
    project.sql("DELETE FROM dagster.runs")
    instance.add_run(run_of(job.name, run_id=run_id, status=dg.DagsterRunStatus.SUCCESS))
    assert dds("gateway", "run", "erp").code == 0
    tick("dds_history")
    report_in_bulk(instance, [dg.AssetObservation(DAILY, tags=TAGS)])
    history = ["runs", "event_logs", "asset_event_tags", "asset_check_executions"]
    history = ["dds.run_log", *(f"dagster.{table}" for table in history)]
    before = [project.sql(f"TABLE {table} ORDER BY 1") for table in history]
    tick("dds_upkeep")
    assert all(before) and before == [project.sql(f"TABLE {t} ORDER BY 1") for t in history]

    monkeypatch.setattr(upkeep, "utc_now", lambda: utc_now() + timedelta(days=91))
    tick("dds_upkeep")
    assert not any(project.sql(f"TABLE {table}") for table in history)
    assert tick("dds_dispatch") == []
    assert project.sql("SELECT state FROM dds.runs WHERE flow = 'export'") == [("success",)]


def test_a_job_that_dagster_cannot_load_fails_in_health_until_it_can(tick, dds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(build._WIRE, "importer", lambda *_: 1 / 0)
        tick("dds_dispatch")
    status = dds("status").out
    assert "register: It cannot be started." in status
    assert "ZeroDivisionError: division by zero" in status
    tick("importer_register__inbox")
    assert "cannot be started" not in dds("status").out
