from datetime import timedelta

import dagster as dg
import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.orchestration import upkeep
from dds_pipelines.orchestration.build import build_definitions
from dds_pipelines_tests.stored.small_project import FILES, SOURCES, WINDOW

DAILY = dg.AssetKey(["exports", "daily"])


@pytest.fixture
def instance():
    with dg.DagsterInstance.local_temp(overrides={"telemetry": {"enabled": False}}) as instance:
        yield instance


@pytest.fixture
def tick(project, instance):
    for name, text in FILES.items():
        project.write(f"config/{name}", text)
    project.sql(SOURCES)

    def tick(sensor):
        repository = build_definitions(project.home).get_repository_def()
        context = dg.build_sensor_context(instance=instance, repository_def=repository)
        return repository.get_sensor_def(sensor).evaluate_tick(context).run_requests

    return tick


def test_a_command_line_run_shows_once_on_its_partition(tick, dds, instance):
    assert dds("export", "run", "daily", *WINDOW).code == 0
    tick("dds_history")
    tick("dds_history")
    [record] = instance.fetch_materializations(DAILY, limit=9).records
    assert record.partition_key == "2024-10-27T00:00+0200"


def test_trimming_history_makes_no_window_run_again(tick, project, instance, monkeypatch):
    [request] = tick("dds_dispatch")
    assert tick("dds_dispatch") == []
    job = build_definitions(project.home).resolve_job_def(request.job_name)
    job.execute_in_process(
        instance=instance, partition_key=request.partition_key, tags=request.tags
    )
    assert instance.get_runs() and project.sql("TABLE dds.run_log")

    monkeypatch.setattr(upkeep, "utc_now", lambda: utc_now() + timedelta(days=91))
    tick("dds_upkeep")
    assert not instance.get_runs() and not project.sql("TABLE dds.run_log")
    assert tick("dds_dispatch") == []
    assert project.sql("SELECT state FROM dds.runs") == [("success",)]
