"""Strikes a live platform while all three flows are at work.

The seed picks the fault and its moment. LIVE_FAULT_SEEDS names the seeds, as in `17` or `0-27`.
"""

import random
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import psycopg
import pytest

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.faults.conftest import seeds
from dds_pipelines_tests.faults.live_faults import FAULTS, fill_disk
from dds_pipelines_tests.faults.live_scenario import Scenario
from dds_pipelines_tests.live import command, eventually, live_platform
from dds_pipelines_tests.runs.test_mail import MailServer

pytestmark = [pytest.mark.services, pytest.mark.filterwarnings("ignore:Session.login_data")]

SEEDS = seeds("LIVE_FAULT_SEEDS", "0")
FLOWS = {"export", "gateway", "importer"}
# About as long as the quickest flow takes once it is let go.
LATEST_STRIKE_SECONDS = 0.4
ACTIVE_RUNS = """{ runsOrError(filter: {statuses: [QUEUED, STARTING, STARTED, CANCELING]}) {
    ... on Runs { count } } }"""
LATEST_REPORT = """{ runsOrError(filter: {pipelineName: "__ASSET_JOB"}, limit: 1) {
    ... on Runs { results { status creationTime } } } }"""

# A user's own code location, whose asset follows the gateway.
WORKSPACE = """
    load_from:
      - python_module: {module_name: dds_pipelines.definitions, location_name: dds_pipelines}
      - python_file: reports.py"""
REPORTS = """
    import os

    import dagster as dg
    import psycopg
    from dds_pipelines.defs import when_data_changed

    @dg.asset(deps=[["gateways", "erp", "postings"]], automation_condition=when_data_changed())
    def report():
        with psycopg.connect(os.environ["DDS_DATABASE_URL"]) as database:
            database.execute("DROP TABLE IF EXISTS report")
            database.execute("CREATE TABLE report AS SELECT min(round) FROM staging.postings")

    sensor = dg.AutomationConditionSensorDefinition(
        "follow", target="*", default_status=dg.DefaultSensorStatus.RUNNING,
        minimum_interval_seconds=3)
    defs = dg.Definitions(assets=[report], sensors=[sensor])"""


@contextmanager
def own_disk(folder):
    """Whether the folder could be made a small file system of its own."""
    mount = ["mount", "-t", "tmpfs", "-o", f"size={1000 + 20 * len(SEEDS)}m", "tmpfs", str(folder)]
    mounted = subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", str(folder)], check=True)


@pytest.fixture(scope="module")
def stage(server, tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    with own_disk(disk) as has_own_disk:
        scenario = Scenario(disk / "project", server.new_database())
        scenario.write("workspace.yaml", WORKSPACE)
        scenario.write("reports.py", REPORTS)
        with MailServer(scenario) as mail, live_platform(scenario.root) as platform:
            stage = SimpleNamespace(scenario=scenario, platform=platform, mail=mail)
            stage.has_own_disk = has_own_disk
            scenario.next_round()
            scenario.start_work(platform)
            settle(stage)
            scenario.check_round_is_whole()
            yield stage
        # Once its disk is unmounted, nothing could stop the server.
        scenario.project_folder.cluster.release()


def patiently(question):
    """None while the database or the web server is away."""
    with suppress(Unreachable, psycopg.OperationalError, httpx.TransportError):
        return question()


def settle(stage, since=0):
    scenario, platform = stage.scenario, stage.platform

    def work_has_ended():
        if (scenario.inbox / "LOCKED").exists():
            command(scenario.root, "import", "unlock", "register")
        return not any(scenario.inbox.iterdir()) and not scenario.states()

    def dagster_is_idle():
        return platform.graphql(ACTIVE_RUNS)["runsOrError"] == {"count": 0}

    def later_step_has_run():
        """Dagster does not repeat a user's run that a fault has ended, but it must show it."""
        runs = platform.graphql(LATEST_REPORT)["runsOrError"]["results"]
        has_failed = any(r["status"] == "FAILURE" and r["creationTime"] > since for r in runs)
        has_report = scenario.sql("SELECT to_regclass('report')") != [(None,)]
        return has_failed or (has_report and scenario.sql("TABLE report") == [(scenario.round,)])

    def is_reported():
        reports = "SELECT count(DISTINCT coalesce(batch::text, id::text)) FROM dds.runs"
        [(due,)] = scenario.sql(f"{reports} WHERE notify <> '{{}}'")
        return len({message["Message-ID"] for message in stage.mail.messages}) == due

    eventually(lambda: patiently(work_has_ended), 150)
    eventually(lambda: patiently(later_step_has_run))
    eventually(lambda: patiently(dagster_is_idle))
    eventually(lambda: patiently(is_reported))


@contextmanager
def watched(scenario):
    """Reads the results all the while, as a user would."""
    done, seen = threading.Event(), []

    def watch():
        while not done.wait(0.5):
            try:
                patiently(scenario.check_nothing_is_half_visible)
            except Exception as error:
                seen.append(error)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    assert not seen


def start_all_flows_together(stage):
    """Table locks hold each flow inside its attempt until the others are there too."""
    scenario = stage.scenario
    with (
        connect(scenario.source_url) as source,
        connect(scenario.url) as platform,
        source.transaction(),
        platform.transaction(),
    ):
        source.execute("LOCK readings, postings")
        platform.execute("LOCK register.units, register.owners IN EXCLUSIVE MODE")
        scenario.start_work(stage.platform)
        eventually(lambda: running_flows(scenario) == FLOWS)
        time.sleep(1)


def await_the_moment(stage):
    """The seeded one, unless a fast machine would have nothing left to strike by then."""
    moment = time.monotonic() + stage.random.uniform(0, LATEST_STRIKE_SECONDS)
    while time.monotonic() < moment and len(running_flows(stage.scenario)) > 1:
        time.sleep(0.02)


def running_flows(scenario):
    return {flow for flow, state in scenario.states() if state == "running"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("seed", "fault"), [(seed, FAULTS[seed % len(FAULTS)]) for seed in SEEDS])
def test_nothing_is_lost_doubled_or_half_written(stage, seed, fault, tally):
    if fault is fill_disk and not stage.has_own_disk:
        pytest.skip("filling a disk needs the right to mount one")
    print(f"LIVE_FAULT_SEEDS={seed}")
    stage.random, started = random.Random(seed), time.time()
    stage.scenario.next_round()
    with stage.platform.reported_on_failure(), watched(stage.scenario):
        start_all_flows_together(stage)
        await_the_moment(stage)
        if running_flows(stage.scenario):
            tally(fault.__name__, "LivePlatform")
        fault(stage)
        settle(stage, started)
        stage.scenario.check_round_is_whole()
        for arguments in (["gateway", "verify", "erp"], ["status"]):
            answer = command(stage.scenario.root, *arguments)
            assert answer.returncode == 0, answer.stdout
