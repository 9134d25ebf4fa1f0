import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import BadData, PermanentError, Unreachable
from dds_pipelines.core.waiting import Silence
from dds_pipelines.runs.ledger import Ledger, Superseded
from dds_pipelines.runs.model import Claim, Outcome, State
from dds_pipelines.runs.retry import RetryPolicy
from dds_pipelines.runs.worker import Worker

START = datetime(2024, 5, 1, tzinfo=UTC)
QUICK = RetryPolicy(max_attempts=3, interval_seconds=0)


def claim(**fields):
    return Claim(**{"flow": "export", "job": "meters", "trigger": "adhoc", "title": "t"} | fields)


def succeed(attempt):
    return Outcome(result={"rows": 1})


def fail(attempt):
    raise Unreachable("The source is down.")


@pytest.fixture
def worker(project):
    with Worker(project.project_folder) as worker:
        yield worker


def test_a_key_is_granted_once_however_many_ask(project):
    def ask(_):
        with project.project_folder.connect() as connection:
            return Ledger(connection).claim([claim(key=str(n)) for n in range(50)], utc_now())

    granted = [run.key for runs in ThreadPoolExecutor(4).map(ask, range(4)) for run in runs]
    assert sorted(granted) == sorted(map(str, range(50)))


def test_a_signal_in_the_midst_of_a_query_cancels_the_runs_at_once(project, ledger, monkeypatch):
    def interrupt(silence):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Worker(project.project_folder) as worker:
        [run] = worker.claim([claim()])
        monkeypatch.setattr(Silence, "complaint", interrupt)
        worker.ledger.connection.execute("SELECT pg_sleep(5)")
    assert ledger.get(run.id).state is State.CANCELLED


def test_attempts_are_spaced_from_the_first_start(project):
    now = [START]

    def fail_after(seconds):
        def work(attempt):
            now[0] += timedelta(seconds=seconds)
            fail(attempt)

        return work

    with Worker(project.project_folder, clock=lambda: now[0]) as worker:
        [run] = worker.claim([claim(retry=RetryPolicy(interval_seconds=300))])
        run = worker.attempt(run, fail_after(60))
        assert (run.state, run.due_at) == (State.RETRY, START + timedelta(seconds=300))
        now[0] = run.due_at
        run = worker.attempt(run, fail_after(1800))
        assert (run.state, run.due_at) == (State.RETRY, START + timedelta(seconds=2100))
        run = worker.attempt(run, fail_after(1))
    assert (run.state, run.attempt, run.error) == (State.FAILED, 3, "The source is down.")


def test_a_retry_that_is_picked_up_after_the_maximum_duration_fails(project):
    now = [START]
    with Worker(project.project_folder, clock=lambda: now[0]) as worker:
        [run] = worker.claim([claim(retry=RetryPolicy(max_duration_seconds=600))])
        run = worker.attempt(run, fail)
        now[0] += timedelta(hours=1)
        run = worker.attempt(run, succeed)
    assert (run.state, run.attempt) == (State.FAILED, 1)
    assert "maximum duration" in run.error and "source is down" in run.error


def test_a_permanent_error_is_not_retried(worker):
    def refuse(attempt):
        raise PermanentError("Refused.")

    [run] = worker.finish(worker.claim([claim(retry=QUICK)]), refuse)
    assert (run.state, run.attempt) == (State.FAILED, 1)


def test_one_bad_run_does_not_stop_the_others(worker):
    runs = worker.claim([claim(retry=QUICK, title=title) for title in "abc"])
    ended = worker.finish(runs, lambda a: fail(a) if a.run.title == "b" else succeed(a))
    assert [(run.state, run.attempt) for run in ended] == [
        ("success", 1),
        ("failed", 3),
        ("success", 1),
    ]


def test_an_error_that_quotes_data_is_stored_but_not_public(worker):
    def choke(attempt):
        raise BadData("Line 3: 'x\0y' is no number.")

    [run] = worker.finish(worker.claim([claim()]), choke)
    assert "Line 3" in run.error and "Line 3" not in run.public_error


def test_cancel_stops_a_long_query_and_no_retry_follows(project, worker, ledger):
    def sleep(attempt):
        with project.project_folder.connect() as source, attempt.on_cancel(source.cancel_safe):
            threading.Timer(0.1, ledger.cancel, [attempt.run.id, utc_now()]).start()
            source.execute("SELECT pg_sleep(600)")

    [run] = worker.finish(worker.claim([claim(retry=QUICK)]), sleep)
    assert (run.state, run.attempt) == (State.CANCELLED, 1)


def test_cancel_ends_the_wait_for_a_retry(worker, ledger):
    [run] = worker.claim([claim(retry=RetryPolicy(interval_seconds=3000))])
    run = worker.attempt(run, fail)
    threading.Timer(0.1, ledger.cancel, [run.id, utc_now()]).start()
    assert worker.finish([run], succeed)[0].state is State.CANCELLED


@pytest.mark.parametrize(
    ("cancel_first", "state", "rows"), [(True, "cancelled", 0), (False, "success", 1)]
)
def test_cancel_and_publishing_exclude_each_other(
    project, worker, ledger, cancel_first, state, rows
):
    project.sql("CREATE TABLE result (n int)")

    def publish(attempt):
        if cancel_first:
            ledger.cancel(attempt.run.id, utc_now())
        with project.project_folder.connect() as platform, platform.transaction():
            platform.execute("INSERT INTO result VALUES (1)")
            attempt.succeed(platform, Outcome())
        ledger.cancel(attempt.run.id, utc_now())
        return Outcome()

    [run] = worker.finish(worker.claim([claim()]), publish)
    assert (run.state, project.sql("SELECT count(*) FROM result")) == (state, [(rows,)])


def test_an_attempt_that_was_given_up_cannot_publish(project, worker, ledger):
    def late(attempt):
        ledger.end(attempt.run, Outcome(failure=Unreachable("Given up.")), utc_now())
        with project.project_folder.connect() as platform, pytest.raises(Superseded):
            attempt.fence(platform)
        return Outcome()

    run = worker.attempt(worker.claim([claim(retry=QUICK)])[0], late)
    assert (run.state, run.error) == (State.RETRY, "Given up.")


def test_a_killed_worker_leaves_a_retry_and_a_live_one_is_left_alone(project, ledger):
    [run] = ledger.claim([claim(retry=QUICK)], utc_now())
    script = f"""
import pathlib, time
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.runs.worker import Worker
with Worker(ProjectFolder(pathlib.Path({str(project.root)!r}))) as worker:
    worker.attempt(worker.ledger.get({run.id}), lambda a: (print(flush=True), time.sleep(600)))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert ledger.recover(utc_now()) == []
        process.send_signal(signal.SIGKILL)
    while not (recovered := ledger.recover(utc_now())):
        time.sleep(0.05)
    assert [run.state for run in recovered] == [State.RETRY]


@pytest.mark.parametrize(
    ("by_user", "states"), [(True, ["cancelled"] * 2), (False, ["retry", "pending"])]
)
def test_ctrl_c_cancels_but_a_shutdown_does_not(project, ledger, by_user, states):
    def interrupted(attempt):
        raise KeyboardInterrupt

    worker = Worker(project.project_folder, interrupt_means_cancel=lambda: by_user)
    with pytest.raises(KeyboardInterrupt), worker:
        worker.finish(worker.claim([claim(retry=QUICK), claim()]), interrupted)
    assert [run.state for run in ledger.find()] == states


def test_the_outcome_is_recorded_after_the_connection_was_cut(project, worker):
    def cut(attempt):
        project.sql("SELECT pg_terminate_backend(%s)", [worker.ledger.connection.info.backend_pid])
        return Outcome()

    assert worker.finish(worker.claim([claim()]), cut)[0].state is State.SUCCESS


def test_a_success_settles_only_the_failures_that_it_covers(worker, ledger):
    def days(first, last):
        return claim(range_start=START + timedelta(first), range_end=START + timedelta(last))

    worker.finish(worker.claim([days(0, 1), days(1, 2), days(2, 3)]), fail)
    worker.finish(worker.claim([days(0, 2.5)]), succeed)
    failed = ledger.find(state="failed")
    assert [run.settled_at is not None for run in failed] == [True, True, False]
