"""Runs on two real Celery workers, over a real Redis."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.faults.live_scenario import Scenario
from dds_pipelines_tests.live import command, eventually, free_port, live_platform

PASSWORD = "marked-redis-password"
TERMINATE = "mutation($id: String!) { terminateRun(runId: $id) { __typename } }"
SUCCEEDED = "{ runsOrError(filter: {statuses: [SUCCESS]}) { ... on Runs { results { id } } } }"
STATUS = "query($id: ID!) { runOrError(runId: $id) { ... on Run { status } } }"


@contextmanager
def process_group(line, log):
    with (
        log.open("w") as output,
        subprocess.Popen(line, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def cluster(server, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("workers"), free_port()
    scenario = Scenario(folder / "project", server.new_database(), server.new_database("migrated"))
    scenario.set_variables(DDS_BROKER_URL=f"redis://:{PASSWORD}@127.0.0.1:{port}/0")
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    worker = [*DDS, "--project", str(scenario.root), "worker"]
    with ExitStack() as stack:
        stack.enter_context(
            process_group([*redis, "--requirepass", PASSWORD], folder / "redis.log")
        )
        workers = [stack.enter_context(process_group(worker, folder / f"{n}.log")) for n in "ab"]
        platform = stack.enter_context(live_platform(scenario.root))
        # The first inventory would take one of the source's two slots from the held runs.
        eventually(lambda: platform.graphql(SUCCEEDED)["runsOrError"]["results"])
        yield scenario, platform, workers
    assert not any(PASSWORD in log.read_text() for log in folder.rglob("*.log"))


def finish_round(scenario):
    eventually(lambda: not any(scenario.inbox.iterdir()) and not scenario.states(), 200)
    scenario.check_round_is_whole()


@contextmanager
def held_at_the_source(scenario, platform):
    """Starts a round, and keeps its export and its gateway inside their attempts."""
    scenario.next_round()
    with connect(scenario.source_url) as source, source.transaction():
        source.execute("LOCK readings, postings")
        scenario.start_work(platform)
        eventually(lambda: {("export", "running"), ("gateway", "running")} <= scenario.states())
        yield


@pytest.mark.services
def test_all_flows_run_on_the_workers(cluster):
    scenario, platform, workers = cluster
    with held_at_the_source(scenario, platform):
        assert sum(len(psutil.Process(worker.pid).children()) for worker in workers) >= 2
        assert not platform.processes("spawn_main")
    finish_round(scenario)


@pytest.mark.services
def test_a_cancel_in_dagster_stops_the_run_on_its_worker(cluster):
    scenario, platform, _ = cluster
    running = "SELECT id, dagster_run_id FROM dds.runs WHERE flow = 'gateway' AND state = 'running'"
    with held_at_the_source(scenario, platform):
        [(run, dagster_run)] = scenario.sql(running)
        platform.graphql(TERMINATE, id=dagster_run)
        ended = {"runOrError": {"status": "CANCELED"}}
        eventually(lambda: platform.graphql(STATUS, id=dagster_run) == ended)
        assert scenario.sql(f"SELECT state FROM dds.runs WHERE id = {run}") == [("cancelled",)]
    command(scenario.root, "gateway", "run", "erp", check=True)
    finish_round(scenario)


@pytest.mark.services
def test_the_work_of_a_killed_worker_is_retried_on_the_other(cluster):
    scenario, platform, workers = cluster
    with held_at_the_source(scenario, platform):
        eventually(lambda: not any(scenario.inbox.iterdir()))
        busiest = max(workers, key=lambda worker: len(psutil.Process(worker.pid).children()))
        os.killpg(busiest.pid, signal.SIGKILL)
        eventually(lambda: scenario.sql("SELECT FROM dds.runs WHERE attempt = 2"))
    finish_round(scenario)


def test_a_worker_needs_a_broker_and_a_shared_database(dds, project):
    assert "Set DDS_BROKER_URL" in dds("worker").err
    project.set_variables(DDS_BROKER_URL="redis://127.0.0.1:1/0", DDS_DATABASE_URL="")
    assert "Name it in DDS_DATABASE_URL" in dds("worker").err
