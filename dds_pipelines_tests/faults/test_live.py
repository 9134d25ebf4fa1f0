"""Strikes a live platform while all three flows are at work.

FAULT_ROUNDS says how often each fault strikes, and FAULT_SEED picks the moments.
"""

import os
import random
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import psycopg
import pytest

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.faults.live_faults import FAULTS, fill_disk
from dds_pipelines_tests.faults.live_scenario import Scenario
from dds_pipelines_tests.live import command, eventually, live_platform
from dds_pipelines_tests.runs.test_mail import MailServer

pytestmark = [pytest.mark.services, pytest.mark.filterwarnings("ignore:Session.login_data")]

ROUNDS = int(os.environ.get("FAULT_ROUNDS", "1"))
SEED = os.environ.get("FAULT_SEED", "1")
FLOWS = {"export", "gateway", "importer"}
# About as long as the quickest flow takes once it is let go.
LATEST_STRIKE_SECONDS = 1.2
ACTIVE_RUNS = """{ runsOrError(filter: {statuses: [QUEUED, STARTING, STARTED, CANCELING]}) {
    ... on Runs { count } } }"""


@contextmanager
def own_disk(folder):
    """Whether the folder could be made a small file system of its own."""
    mount = ["mount", "-t", "tmpfs", "-o", f"size={1500 + 500 * ROUNDS}m", "tmpfs", str(folder)]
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
        with MailServer(scenario) as mail, live_platform(scenario.root) as platform:
            stage = SimpleNamespace(
                scenario=scenario, platform=platform, mail=mail, tally=Counter()
            )
            stage.has_own_disk = has_own_disk
            scenario.next_round()
            scenario.start_work(platform)
            settle(stage)
            scenario.check_round_is_whole()
            yield stage
        # Once its disk is unmounted, nothing could stop the server.
        scenario.project_folder.cluster.release()
    print(f"\nSeed {SEED}: {dict(stage.tally)}")


def patiently(question):
    """None while the database or the web server is away."""
    with suppress(Unreachable, psycopg.OperationalError, httpx.TransportError):
        return question()


def settle(stage):
    scenario, platform = stage.scenario, stage.platform

    def work_has_ended():
        if (scenario.inbox / "LOCKED").exists():
            stage.tally["unlocks"] += 1
            command(scenario.root, "import", "unlock", "register")
        return not any(scenario.inbox.iterdir()) and not scenario.states()

    def dagster_is_idle():
        return platform.graphql(ACTIVE_RUNS)["runsOrError"] == {"count": 0}

    def is_reported():
        reports = "SELECT count(DISTINCT coalesce(batch::text, id::text)) FROM dds.runs"
        [(due,)] = scenario.sql(f"{reports} WHERE notify <> '{{}}'")
        return len({message["Message-ID"] for message in stage.mail.messages}) == due

    eventually(lambda: patiently(work_has_ended), 150)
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
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
@pytest.mark.parametrize("number", range(ROUNDS))
def test_nothing_is_lost_doubled_or_half_written(stage, fault, number):
    if fault is fill_disk and not stage.has_own_disk:
        pytest.skip("filling a disk needs the right to mount one")
    stage.random = random.Random(f"{SEED} {fault.__name__} {number}")
    stage.scenario.next_round()
    with stage.platform.reported_on_failure(), watched(stage.scenario):
        start_all_flows_together(stage)
        await_the_moment(stage)
        stage.tally.update(f"struck {flow}" for flow in running_flows(stage.scenario))
        stage.tally["injected"] += 1
        fault(stage)
        settle(stage)
        stage.scenario.check_round_is_whole()
    stage.tally["survived"] += 1
