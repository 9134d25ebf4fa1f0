"""Which queued runs the daemon starts, under the settings that every project has."""

from datetime import timedelta

import dagster as dg
import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.recovery import recover
from dds_pipelines.orchestration.daemon import RunQueueDaemon
from dds_pipelines.project import load_project
from dds_pipelines.runs.heartbeats import heartbeats, queue_heartbeat
from dds_pipelines_tests.orchestration.conftest import run_of
from dds_pipelines_tests.stored.small_project import FILES

DEAD = "postgresql://reader@erp.invalid"
POSTINGS = dg.AssetKey(["gateways", "erp", "postings"])


@pytest.fixture
def queue(project, instance):
    """Nothing is run, so no source is asked. All but `healthy` read the same server."""
    urls = {"erp": f"{DEAD}/erp", "copy": f"{DEAD}:5432/erp", "other": f"{DEAD}/other"}
    for name, text in FILES.items():
        project.write(f"config/{name}", text.replace("${DDS_DATABASE_URL}", urls["erp"]))
    for number, (name, url) in enumerate((urls | {"healthy": f"{DEAD}:5433/erp"}).items()):
        text = FILES["gateways/erp.yaml"].replace("${DDS_DATABASE_URL}", url)
        project.write(f"config/gateways/{name}.yaml", text.replace("id: 1", f"id: {number + 1}"))

    def add(job, status="QUEUED", **details):
        return instance.add_run(run_of(job, status=dg.DagsterRunStatus(status), **details))

    return add


def started(instance):
    runs = RunQueueDaemon(1)._get_runs_to_dequeue(instance, instance.get_concurrency_config(), None)
    return [run.job_name for run in runs]


def test_one_source_gets_half_of_the_slots_however_its_runs_were_started(queue, instance):
    queue("__ASSET_JOB", "STARTED", asset_selection={POSTINGS})
    for job in ("export_daily", "gateway_copy", "gateway_erp__inventory", "gateway_healthy"):
        queue(job)
    queue("importer_register")
    assert started(instance) == ["export_daily", "gateway_healthy", "importer_register"]


def test_one_server_leaves_a_slot_whatever_its_databases(queue, instance):
    for job in ("gateway_erp", "gateway_other") * 3:
        queue(job)
    assert started(instance) == ["gateway_erp", "gateway_other", "gateway_erp"]


def test_runs_of_other_locations_leave_half_of_the_slots(queue, instance):
    for _ in range(5):
        queue("gateway_erp", location="theirs")
    queue("export_daily")
    assert started(instance) == ["gateway_erp", "gateway_erp", "export_daily"]


def test_health_learns_how_long_a_users_run_has_been_queued(queue, project, instance, ledger):
    def since():
        recover(load_project(project.project_folder), ledger, instance, utc_now())
        return heartbeats(ledger.connection).get(queue_heartbeat("gateway", "erp"))

    run = queue("__ASSET_JOB", asset_selection={POSTINGS})
    project.sql("UPDATE dagster.runs SET create_timestamp = create_timestamp - interval '2 hours'")
    assert timedelta(hours=2) < utc_now() - since().at < timedelta(hours=3)
    instance.report_run_canceled(run)
    assert since() is None
