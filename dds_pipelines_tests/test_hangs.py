"""No run, and no backup, waits for ever: for a silent server, a lock, or its own slow work."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dds_pipelines.core import waiting
from dds_pipelines.core.clock import utc_now
from dds_pipelines.operations import backup
from dds_pipelines.runs import worker as worker_module
from dds_pipelines.runs.model import Claim, Outcome, State
from dds_pipelines.runs.worker import Worker
from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines.storage.connections import connect, is_postgres
from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.exports.conftest import DAY, Setup
from dds_pipelines_tests.live import eventually
from dds_pipelines_tests.stalling import Relay

pytestmark = pytest.mark.services

ROWS = 20_000
QUICK = "&silence_timeout=1&connect_timeout=2"
COMMANDS = {"gateway": ["gateway", "run", "erp"], "export": ["export", "run", "meters", *DAY]}


class Source:
    """A database of readings, with a gateway and an export that read it."""

    def __init__(self, project, dds, url):
        self.project, self.url, self.setup = project, url, Setup(project, dds)
        self.is_postgres = is_postgres(url)
        numbers = f"generate_series(1, {ROWS}) seq" if self.is_postgres else f"seq_1_to_{ROWS}"
        second = "seq * interval '1 s'" if self.is_postgres else "INTERVAL seq SECOND"
        with self.session() as sql:
            sql("CREATE TABLE series AS SELECT 1 AS id, 'A' AS station")
            sql(f"""CREATE TABLE readings AS SELECT 1 AS series_id, seq * 1.5 AS value,
                    TIMESTAMP '2024-05-01 00:00:00' + {second} AS ts FROM {numbers}""")

    @contextmanager
    def session(self):
        if self.is_postgres:
            with connect(f"{self.url}&application_name=report") as connection:
                yield connection.execute
        else:
            with SqlDatabase(self.url, self.project.root) as database:
                database.rows("SET SESSION TRANSACTION READ WRITE")
                yield database.rows

    def read_through(self, url, **gateway):
        self.setup.sql_source(url, timezone="Europe/Vienna")
        gateway |= {"source_id": 1, "source": {"kind": "sql", "url": url}}
        self.project.write(
            "config/gateways/erp.yaml", gateway | {"datasets": {"a": {"readings": {}}}}
        )


@pytest.fixture(params=["postgresql", "mariadb"])
def source(request, project, dds):
    if request.param == "mariadb":
        return Source(project, dds, request.getfixturevalue("mariadb")())
    return Source(project, dds, request.getfixturevalue("empty_database"))


@pytest.fixture
def relay(source):
    with Relay(source.url) as relay:
        yield relay


def test_a_source_that_never_answers_fails_the_run(dds, source, relay):
    relay.is_dead = True
    source.read_through(relay.url + QUICK)
    result = dds(*COMMANDS["export"])
    assert result.code == 1 and "Cannot connect to" in result.err


@pytest.mark.parametrize(("command", "dies"), [("gateway", False), ("export", True)])
def test_a_source_that_stalls_in_mid_stream_fails_the_run(dds, source, relay, command, dies):
    relay.stall_after, relay.dies_on_stall = 100_000, dies
    source.read_through(relay.url + QUICK)
    result = dds(*COMMANDS[command])
    assert result.code == 1 and "has sent nothing" in result.err
    assert (waiting.NO_ANSWER if dies else waiting.NOT_WORKING) in result.err
    relay.stall_after, relay.is_dead = float("inf"), False
    assert dds(*COMMANDS[command]).code == 0


@pytest.mark.parametrize("source", ["postgresql"], indirect=True)
def test_a_target_that_stops_taking_rows_fails_the_run(project, dds, source):
    with source.session() as sql:
        sql("ALTER TABLE readings ADD note text DEFAULT repeat('x', 1000)")
    with Relay(project.url) as target:
        target.stall_after = 200_000
        source.read_through(source.url, target={"url": target.url + QUICK})
        result = dds(*COMMANDS["gateway"])
    assert result.code == 1 and "has sent nothing" in result.err


def test_a_slow_query_is_spared(source, relay):
    if source.is_postgres:
        with connect(relay.url + QUICK) as connection:
            assert connection.execute("SELECT 7 FROM pg_sleep(2.5)").fetchall() == [(7,)]
    else:
        with SqlDatabase(relay.url + QUICK, source.project.root) as database:
            assert database.rows("SELECT 7 + sleep(2.5)") == [(7,)]


def test_a_locked_source_table_fails_the_run_and_names_the_cause(dds, source, relay):
    source.read_through(relay.url + QUICK)
    with source.session() as sql:
        sql("BEGIN; LOCK readings" if source.is_postgres else "LOCK TABLES readings WRITE")
        result = dds(*COMMANDS["gateway"])
    cause = "program report, idle in transaction" if source.is_postgres else "metadata lock"
    assert result.code == 1 and cause in result.err


@pytest.mark.parametrize(
    ("command", "stall_after", "stop"),
    [
        ("gateway", 100_000, "SIGTERM"),
        ("gateway", 0, "cancel"),
        ("export", 100_000, "cancel"),
        ("export", 0, "SIGTERM"),
    ],
)
def test_cancel_and_sigterm_end_a_run_whose_source_is_silent(
    project, dds, ledger, source, relay, command, stall_after, stop
):
    relay.stall_after, relay.dies_on_stall = stall_after, True
    source.read_through(f"{relay.url}&connect_timeout=3600&silence_timeout=3600")
    with subprocess.Popen([*DDS, "--project", project.root, *COMMANDS[command]]) as process:
        try:
            assert relay.stalled.wait(120)
            [run] = ledger.running()
            if stop == "cancel":
                dds("runs", "cancel", run.id)
            else:
                process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 1
        finally:
            process.kill()
    assert ledger.get(run.id).state is State.CANCELLED


def test_abandoned_work_cannot_publish_later(project, ledger, monkeypatch):
    monkeypatch.setattr(worker_module, "STOP_SECONDS", 0.2)
    released, refusals = threading.Event(), []

    def deaf(attempt):
        ledger.cancel(attempt.run.id, utc_now())
        released.wait()
        with project.project_folder.connect() as platform, pytest.raises(Exception) as refusal:
            attempt.succeed(platform, Outcome())
        refusals.append(refusal.typename)

    with Worker(project.project_folder) as worker:
        [run] = worker.claim([Claim(flow="export", job="a", trigger="adhoc", title="t")])
        assert worker.attempt(run, deaf).state is State.CANCELLED
    released.set()
    assert eventually(lambda: refusals) == ["Superseded"]


@pytest.mark.parametrize("source", ["postgresql"], indirect=True)
def test_an_export_fails_when_it_runs_past_its_maximum_duration(source):
    source.read_through(source.url)
    source.setup.job(retry={"max_attempts": 3, "max_duration_seconds": 1, "interval_seconds": 0})
    with source.session() as sql:
        sql(
            "ALTER TABLE series RENAME TO s; CREATE VIEW series AS SELECT s.* FROM s, pg_sleep(600)"
        )
    assert "maximum duration of 1 s" in source.setup.failure()
    assert source.project.sql("SELECT state, attempt FROM dds.runs") == [("failed", 1)]
    assert source.setup.spooled() == []


@pytest.mark.parametrize("source", ["postgresql"], indirect=True)
def test_a_backfill_may_take_longer_than_the_maximum_duration_of_one_window(source):
    source.read_through(source.url)
    source.setup.job(period="hourly", retry={"max_attempts": 1, "max_duration_seconds": 3})
    with source.session() as sql:
        sql(
            "ALTER TABLE series RENAME TO s; CREATE VIEW series AS SELECT s.* FROM s, pg_sleep(3.5)"
        )
    runs = source.setup.backfill("2024-05-01T00:00", "2024-05-01T05:00").json["runs"]
    assert [run["state"] for run in runs] == ["success"] * 5


def test_a_backup_gives_up_on_a_long_run_and_holds_no_other_back(project, dds, ledger, monkeypatch):
    monkeypatch.setattr(backup, "HOLD_SECONDS", 0.3)
    released, file = threading.Event(), project.root.parent / "backup.tar"

    def run(title, work):
        with Worker(project.project_folder) as worker:
            [claimed] = worker.claim(
                [Claim(flow="export", job=title, trigger="adhoc", title=title)]
            )
            return worker.attempt(claimed, work)

    with ThreadPoolExecutor(2) as pool:
        pool.submit(run, "long", lambda attempt: released.wait(120) and Outcome())
        eventually(ledger.running)
        refused = dds("backup", file, "--wait-minutes", 0)
        assert refused.code == 1 and "run 1 (long) has not ended" in refused.err
        assert not file.exists()
        saving = pool.submit(backup.back_up, project.project_folder, file, 120)
        eventually(lambda: list(file.parent.glob(".dds-backup-*")))
        assert run("short", lambda attempt: Outcome()).state is State.SUCCESS
        assert not saving.done()
        released.set()
        saving.result()
    assert file.exists()


def test_a_backup_names_the_session_that_locks_a_table(project, dds, monkeypatch):
    monkeypatch.setattr(backup, "LOCK_WAIT_SECONDS", 1)
    with connect(f"{project.url}&application_name=report") as other:
        other.execute("CREATE TABLE t ()")
        other.execute("BEGIN; LOCK t")
        result = dds("backup", project.root.parent / "backup.tar")
    assert result.code == 1 and "program report, idle in transaction" in result.err
