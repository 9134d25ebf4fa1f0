from datetime import timedelta

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.health.rules import assess
from dds_pipelines.project import load_project
from dds_pipelines.runs.flow import Level
from dds_pipelines.runs.heartbeats import DAEMON, beat, queue_heartbeat
from dds_pipelines.runs.launches import store_pauses
from dds_pipelines.runs.retry import RetryPolicy
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.runs.test_worker import claim, fail, succeed

LAYOUT = {"files": {"a.csv": {"table": "Units", "key": ["Id"], "columns": {"Id": {}}}}}


@pytest.fixture
def health(project):
    with project.project_folder.connect() as connection:
        beat(connection, DAEMON, utc_now())
    configure(project, "flagged", health_check=True)
    configure(project, "plain", health_check=False)
    return lambda later=timedelta(): assess(load_project(project.project_folder), utc_now() + later)


def configure(project, name, **fields):
    project.write(f"config/importers/{name}/layout.yaml", LAYOUT | fields)


def work(project, job, how):
    with Worker(project.project_folder) as worker:
        return worker.finish(worker.claim([claim(flow="importer", job=job)]), how)[0]


def levels(health):
    return [(job.name, job.level) for job in health.jobs]


def test_only_a_flagged_failure_alarms_and_the_worst_comes_first(project, health):
    work(project, "plain", fail)
    assert levels(health()) == [("plain", Level.FAILED), ("flagged", Level.OK)]
    assert health().is_healthy
    work(project, "flagged", fail)
    assert not health().is_healthy
    work(project, "flagged", succeed)
    assert health().is_healthy


def test_a_waiting_retry_warns_until_the_same_work_has_succeeded(project, health):
    with Worker(project.project_folder) as worker:
        [run] = worker.claim([claim(flow="importer", job="plain", retry=RetryPolicy())])
        worker.attempt(run, fail)
    assert levels(health())[0] == ("plain", Level.WARNING)
    work(project, "plain", succeed)
    assert dict(levels(health()))["plain"] is Level.OK


def test_an_acknowledged_failure_no_longer_counts(project, health, dds):
    run = work(project, "flagged", fail)
    assert dds("status").code == 1
    assert dds("runs", "acknowledge", run.id).code == 0
    assert dds("status").code == 0 and health().is_healthy


def test_breaking_a_flagged_file_alarms(project, health):
    assert health().is_healthy
    project.write("config/importers/flagged/layout.yaml", "files: [")
    assert not health().is_healthy


def test_a_silent_daemon_alarms(health):
    assert not health(later=timedelta(minutes=5)).is_healthy


def test_two_jobs_cannot_share_a_history(project, health):
    configure(project, "copy", id="plain")
    worst = health().jobs[0]
    assert (worst.name, worst.level) == ("copy", Level.FAILED)


@pytest.mark.parametrize(
    "file", ["importers/new/layout.yaml", "exports/new.yaml", "gateways/new.json"]
)
def test_a_flagged_job_that_was_never_seen_whole_alarms(project, health, file):
    project.write(f"config/{file}", {"health_check": False, "description": "${UNSET}"})
    assert health().is_healthy
    project.write(f"config/{file}", {"health_check": True, "description": "${UNSET}"})
    assert not health().is_healthy


def test_an_attempt_that_hangs_is_overdue(project, health):
    seen = []

    def hang(attempt):
        seen.extend(dict(levels(health(timedelta(hours=h))))["flagged"] for h in (5, 7))
        return succeed(attempt)

    work(project, "flagged", hang)
    assert seen == [Level.OK, Level.OVERDUE]


def test_work_that_waits_behind_runs_that_stand_still_is_overdue(project, ledger, health):
    seen = []

    def take_the_slot(attempt):
        ledger.claim([claim(flow="importer", job="flagged")], utc_now())
        seen.extend(health(timedelta(minutes=m)).jobs[0] for m in (10, 20))
        return succeed(attempt)

    work(project, "plain", take_the_slot)
    assert [job.level for job in seen] == [Level.OK, Level.OVERDUE]
    assert "It waits behind t (run 1)" in seen[1].concerns[0].next_step
    late = [dict(levels(health(timedelta(minutes=m))))["flagged"] for m in (20, 70)]
    assert late == [Level.OK, Level.OVERDUE]


def test_the_windows_that_a_long_backfill_has_in_hand_are_not_overdue(project, health):
    with Worker(project.project_folder) as worker:
        worker.claim([claim(flow="importer", job="flagged")])
        assert dict(levels(health(timedelta(hours=2))))["flagged"] == Level.OK


def test_a_run_that_waits_in_dagsters_queue_becomes_overdue(ledger, health):
    beat(ledger.connection, queue_heartbeat("importer", "flagged"), utc_now())
    late = [dict(levels(health(timedelta(minutes=m))))["flagged"] for m in (20, 70)]
    assert late == [Level.OK, Level.OVERDUE]


def test_stopped_sensor_is_a_warning_about_the_platform(ledger, health):
    assert health().concerns == []
    store_pauses(ledger, [("", "", "dds_retention")])
    [concern] = health().concerns
    assert concern.level is Level.WARNING
    assert "dds_retention is stopped" in concern.reason
    assert levels(health()) == [("flagged", Level.OK), ("plain", Level.OK)]
