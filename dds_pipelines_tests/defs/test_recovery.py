"""Dagster runs that nobody carries out."""

import signal
import subprocess
import sys
from datetime import timedelta
from uuid import uuid4

import dagster as dg
import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.recovery import recover
from dds_pipelines.project import load_project
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import LAUNCH_TAG
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.live import eventually
from dds_pipelines_tests.orchestration.conftest import run_of
from dds_pipelines_tests.runs.test_worker import claim

EVENTS = {"created": [], "starting": ["PIPELINE_STARTING"], "started": ["PIPELINE_START"]}


def dagster_run(instance, stage, **details):
    run = instance.add_run(run_of(**details))
    for event in EVENTS[stage]:
        instance.report_dagster_event(dg.DagsterEvent(event, "job"), run.run_id)
    return run.run_id


def has_ended(project, ledger, instance, run_id, seconds):
    recover(
        load_project(project.project_folder),
        ledger,
        instance,
        utc_now() + timedelta(seconds=seconds),
    )
    return instance.get_run_by_id(run_id).is_finished


@pytest.mark.parametrize("stage", EVENTS)
def test_a_launch_that_gets_no_further_is_repeated_after_a_minute(project, ledger, instance, stage):
    token = uuid4()
    launches.mark_launched(ledger, ledger.claim([claim()], utc_now()), token, utc_now())
    run_id = dagster_run(instance, stage, tags={LAUNCH_TAG: str(token)})
    for seconds, is_given_up in ((35, False), (65, True)):
        assert has_ended(project, ledger, instance, run_id, seconds) == is_given_up
        assert bool(launches.launchable(ledger, utc_now())) == is_given_up


def test_a_run_is_ended_a_minute_after_its_work_and_never_during_it(project, ledger, instance):
    run_id = dagster_run(instance, "started")
    with Worker(project.project_folder, dagster_run_id=run_id):
        assert not has_ended(project, ledger, instance, run_id, 3600)
    assert not has_ended(project, ledger, instance, run_id, 35)
    eventually(lambda: has_ended(project, ledger, instance, run_id, 65), 10)


def test_runs_that_nothing_would_launch_again_get_more_time(project, ledger, instance):
    inherited = {"tags": {LAUNCH_TAG: str(uuid4())}, "parent_run_id": "a", "root_run_id": "a"}
    again = dagster_run(instance, "starting", **inherited)
    assert not has_ended(project, ledger, instance, again, 200)
    assert has_ended(project, ledger, instance, again, 310)
    assert not has_ended(project, ledger, instance, dagster_run(instance, "created"), 3600)


ABANDONING_RUN = """
import concurrent.futures, logging, sys, threading, types
from pathlib import Path
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.defs import execution

execution._EXIT_SECONDS = 1
run = types.SimpleNamespace(run_id="run", remote_job_origin=True)
context = types.SimpleNamespace(run=run, instance=None, log=logging.getLogger("step"))
with execution.dagster_worker(context, ProjectFolder(Path(sys.argv[1]))):
    concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait)
"""


@pytest.mark.services
def test_a_runs_process_ends_although_a_thread_waits_for_a_silent_source(project):
    command = [sys.executable, "-c", ABANDONING_RUN, str(project.root)]
    assert subprocess.run(command, timeout=120).returncode == -signal.SIGALRM
