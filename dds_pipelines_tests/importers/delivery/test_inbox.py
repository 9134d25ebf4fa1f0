"""The inbox, its lock, the status and the logs."""

import os
import re
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import UsageError
from dds_pipelines.importers import status
from dds_pipelines.importers.config.loader import load_importer
from dds_pipelines.importers.delivery.inbox import Inbox
from dds_pipelines.runs.flow import Level
from dds_pipelines.runs.worker import Worker
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.importers.conftest import many, units, zipped
from dds_pipelines_tests.live import eventually

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d"
ENDED = rf"Last import started at: {TIME} and ended at: {TIME}\. Processing took \d+ seconds\. "


def tick(register, ledger, later=0, paused=()):
    """What the sensor does. Returns the deliveries that have an unfinished run."""
    importer = load_importer(register.project.project_folder, "register")
    importer.claim_due(ledger, utc_now() + timedelta(seconds=later), paused)
    return [run.parameters["delivery"] for run in ledger.unfinished("importer", "register")]


@contextmanager
def import_held_up(register):
    """An import in a process of its own, which waits for a lock just before it writes."""
    register.load(units("1;old;"))
    register.deliver(units("1;new;"))
    with connect(register.project.url) as blocker, blocker.transaction():
        blocker.execute('LOCK register."Units" IN SHARE MODE')
        line = [*DDS, "--project", register.project.root, "import", "run", "register"]
        with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
            try:
                waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND locktype = 'relation'"
                eventually(lambda: register.project.sql(waiting))
                yield process
            finally:
                process.kill()


def test_deliveries_are_taken_in_name_order_and_archived(register):
    names = ["a.zip", "b/1.zip", "b/deeper/2.zip", "c.zip"]
    for name in reversed(names):
        register.deliver(units(f"1;{name};"), name)
    register.deliver(b"partial", ".c.zip.XyZ")
    assert [result["delivery"] for result in register.run().json["deliveries"]] == names
    assert [path.name for path in register.inbox.iterdir()] == [".c.zip.XyZ"]
    assert len(list((register.project.root / "var/archive/register").rglob("*.zip"))) == 4


def test_a_name_that_comes_again_is_a_new_delivery_until_retention_removes_it(register, ledger):
    for name in "ab":
        os.utime(register.deliver(zipped(units(f"1;{name};"), 0)), (0, 0))
        assert register.run().code == 0 and register.current() == [("1", name)]
    importer = load_importer(register.project.project_folder, "register")
    for days, left in ((89, 2), (91, 0)):
        importer.tidy(ledger, utc_now() + timedelta(days=days))
        assert len(list(importer.inbox.archive_folder.rglob("*.zip"))) == left


def test_a_given_delivery_that_has_been_taken_meanwhile_is_no_error(register):
    path = register.deliver(units("1;a;"))
    result = register.run(path, "delivery.zip")
    assert result.code == 0 and len(result.json["deliveries"]) == 1 and not register.is_locked


def test_a_hard_error_in_a_file_from_elsewhere_leaves_the_inbox_open(register):
    register.load(many(200))
    path = register.project.write("small.zip", zipped(many(3)))
    assert register.run(path).code == 1 and not register.is_locked
    register.unlock("--accept-shrink", path)
    assert register.run(path).code == 0 and len(register.current()) == 3
    register.load(many(200))
    assert register.run(path).code == 1


def test_a_file_name_that_is_no_text_is_imported(register):
    assert register.load(units("1;a;"), os.fsdecode(b'k\xf8b"\n.zip'))["state"] == "success"
    assert len(register.log("-sla").splitlines()) == 1


def test_the_sensor_claims_the_first_delivery_once_it_has_stopped_growing(register, ledger):
    register.properties(period=60)
    for name in ("a.zip", "b.zip"):
        os.utime(register.deliver(units("1;a;"), name), (0, 0))
    assert tick(register, ledger) == tick(register, ledger, 61, paused=["inbox"]) == []
    assert tick(register, ledger, 61) == tick(register, ledger, 62) == ["a.zip"]
    register.properties()
    register.run()
    assert [run.state for run in ledger.history("importer", "register")] == ["success"] * 2


@pytest.mark.services
def test_a_growing_zip_waits_and_holds_back_later_names(register):
    register.properties(period=0.6)
    content = zipped(units("1;a;"))
    register.deliver(units("1;b;"), "b.zip")
    path = register.deliver(b"", "a.zip")

    def copy_slowly():
        with path.open("ab", buffering=0) as file:
            for start in range(0, len(content), 8):
                file.write(content[start : start + 8])
                time.sleep(0.05)

    threading.Thread(target=copy_slowly).start()
    results = register.run().json["deliveries"]
    assert [(r["delivery"], r["state"]) for r in results] == [
        ("a.zip", "success"),
        ("b.zip", "success"),
    ]


def test_a_subfolder_waits_for_its_youngest_file(register):
    register.deliver(b"", "night/a.zip")
    time.sleep(0.02)
    youngest = register.deliver(b"", "night/b.zip").stat().st_ctime
    waiting = status.inbox_state(register.project.project_folder, "register").waiting
    assert [d.changed_at.timestamp() for d in waiting] == pytest.approx([youngest] * 2, abs=1e-3)


def test_from_ok_through_a_hard_error_and_unlock_back_to_ok(register, ledger):
    assert register.status() == (0, "OK", "Last import: Never run")
    register.deliver(units("1;a;"), "b.zip")
    register.refuse(b"corrupt", "a.zip")
    code, first, second = register.status()
    assert (code, first) == (1, f"Inbox is locked: Inbox[{register.inbox}]")
    assert re.fullmatch(ENDED + "Outcome was FAILURE", second)
    assert "Inbox is locked" in register.run().err and tick(register, ledger) == []
    (concern,) = load_importer(register.project.project_folder, "register").concerns(
        ledger, utc_now()
    )
    assert concern.level is Level.FAILED and "a.zip" in concern.reason
    register.unlock("--reject", "a.zip")
    assert not ledger.find(unsettled=True)
    assert [p.read_bytes() for p in register.project.root.glob("var/rejected/*/*/a.zip")] == [
        b"corrupt"
    ]
    assert register.run().code == 0
    code, first, second = register.status()
    assert (code, first) == (0, "OK") and re.fullmatch(ENDED + "Outcome was SUCCESS", second)


def test_removing_the_lock_file_lets_the_importer_go_on(register, ledger):
    register.refuse(units("secret;a;", "secret;b;"))
    assert "secret" not in (register.inbox / "LOCKED").read_text()
    register.deliver(units("1;a;"))
    (register.inbox / "LOCKED").unlink()
    assert tick(register, ledger) == ["delivery.zip"]


def test_the_pages_can_name_only_deliveries_in_the_inbox(register):
    outside = register.project.write("outside.zip", b"")
    for name in ("../../../outside.zip", str(outside), "LOCKED", ""):
        with pytest.raises(UsageError, match="holds no delivery"):
            Inbox(register.project.project_folder, "register").named(name)
    assert outside.exists()


@pytest.mark.services
def test_a_killed_import_is_not_running_and_is_taken_up_again(register, ledger):
    with import_held_up(register) as process:
        code, first, second = register.status()
        assert (code, first) == (0, "OK, import is running")
        assert re.fullmatch(rf"Last import started at: {TIME} and is still running", second)
        process.send_signal(signal.SIGKILL)
        eventually(lambda: register.status()[2].endswith("Outcome was FAILURE"), 10)
    assert register.status()[1] == "OK" and register.current() == [("1", "old")]
    assert eventually(lambda: tick(register, ledger), 10) == ["delivery.zip"]
    assert register.run().code == 0 and register.current() == [("1", "new")]
    assert re.findall(r"Result=(\w+)", register.log("-sla")) == ["OK", "ERROR", "OK"]


@pytest.mark.services
def test_a_cancelled_import_writes_nothing_and_is_not_taken_up_again(register, ledger):
    with import_held_up(register) as process:
        (run,) = ledger.unfinished("importer", "register")
        assert register.dds("runs", "cancel", run.id).code == 0
        assert process.wait(20) == 1
    assert ledger.get(run.id).state == "cancelled" and register.current() == [("1", "old")]
    assert tick(register, ledger) == [] and register.is_locked
    register.unlock()
    assert tick(register, ledger) == ["delivery.zip"]


def test_cancelling_a_waiting_run_locks_the_inbox(register, ledger):
    register.deliver(units("1;a;"))
    tick(register, ledger)
    ledger.cancel(ledger.unfinished("importer", "register")[0].id, utc_now())
    assert tick(register, ledger) == [] and register.is_locked


def test_a_delivery_that_keeps_killing_its_process_locks_the_inbox(register, ledger):
    register.deliver(units("1;a;"))
    for _ in range(3):
        assert tick(register, ledger) == ["delivery.zip"]
        with Worker(register.project.project_folder) as worker:
            (run,) = ledger.unfinished("importer", "register")
            worker.ledger.start(run, utc_now(), worker.id, "", None)
        eventually(lambda: ledger.recover(utc_now()))
    assert (
        tick(register, ledger) == [] and "died 3 times" in (register.inbox / "LOCKED").read_text()
    )


@pytest.fixture
def leftover(register, monkeypatch):
    """A delivery whose process died between the commit and archiving."""
    path = register.deliver(units("1;older;"))
    with monkeypatch.context() as patch:
        patch.setattr(Inbox, "archive", lambda *_: 1 / 0)
        assert register.run().code == 1
    return path


def test_a_delivery_that_was_imported_but_not_archived_is_only_archived(register, leftover):
    assert register.run("--dry-run").json["deliveries"] == [] and leftover.exists()
    assert register.run().json["deliveries"] == [] and not list(register.inbox.iterdir())


@pytest.mark.parametrize("place", ["newer.zip", "var/inbox/register/a.zip"])
@pytest.mark.parametrize("out_of_sight", [False, True])
def test_a_leftover_never_undoes_a_later_import(register, leftover, place, out_of_sight):
    if out_of_sight:
        hidden = register.inbox.rename(register.inbox.with_name("unmounted"))
    assert register.run(register.project.write(place, zipped(units("1;newer;")))).code == 0
    if out_of_sight:
        hidden.replace(register.inbox)
    else:
        assert not leftover.exists()
    assert register.run().json["deliveries"] == [] and not leftover.exists()
    assert register.current() == [("1", "newer")]


def test_a_leftover_is_not_imported_behind_an_earlier_name(register, leftover):
    register.deliver(units("1;newer;"), "a.zip")
    assert [result["delivery"] for result in register.run().json["deliveries"]] == ["a.zip"]
    assert register.current() == [("1", "newer")] and not leftover.exists()


def test_the_sensor_archives_a_leftover_and_claims_no_run_for_it(register, leftover, ledger):
    assert tick(register, ledger) == [] and not leftover.exists()
    assert len(ledger.history("importer", "register")) == 1


def test_a_leftover_that_cannot_be_moved_locks_the_inbox(register, leftover, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("shutil.move", refuse)
    result = register.run(register.project.write("newer.zip", zipped(units("1;newer;"))))
    assert result.code == 1 and "Cannot move delivery.zip" in result.err and register.is_locked


def test_the_sensor_ends_a_waiting_run_whose_delivery_is_gone(register, ledger):
    path = register.deliver(units("1;a;"))
    assert tick(register, ledger) == ["delivery.zip"]
    path.unlink()
    assert (
        tick(register, ledger) == [] and not register.is_locked and not ledger.find(unsettled=True)
    )
    register.deliver(units("1;b;"))
    assert tick(register, ledger) == ["delivery.zip"]


def test_a_new_link_to_an_imported_file_is_a_new_delivery(register):
    register.inbox.mkdir(parents=True)
    files = {name: register.project.write(name, zipped(units(f"1;{name};"))) for name in "ab"}
    for name in "aba":
        (register.inbox / "delivery.zip").symlink_to(files[name])
        assert register.run().code == 0 and register.current() == [("1", name)]
        assert not list(register.inbox.iterdir())


def test_overdue_comes_only_after_a_first_run(register):
    register.properties("spooler.max.days.between.runs=2")

    def state(days):
        found = status.importer_status(
            register.project.project_folder, "register", utc_now() + timedelta(days=days)
        )
        return found.http_code, found.state

    assert state(30) == (200, "OK")
    register.load(units("1;a;"))
    assert (state(1), state(3)) == ((200, "OK"), (500, "Is overdue"))


def test_the_status_answers_while_the_database_is_down(register, server):
    register.project.set_variables(DDS_DATABASE_URL=server.url("no_such_database"))
    assert register.status() == (1, "Database is _NOT_ running correctly", "Last import: Unknown")
    register.deliver(b"", "LOCKED")
    assert register.status()[1].startswith("Inbox is locked")


def test_the_sla_log_has_the_old_line_for_each_import(register):
    register.load(many(3))
    register.refuse(b"corrupt")
    good, bad = register.log("-sla").splitlines()
    time = r'"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}"'
    assert re.fullmatch(
        r"\d\d-\d\d-\d{4} \d\d:\d\d:\d\d,\d{3} \[\w+\] INFO  dk.sdsd.nsp.slalogdata - "
        'LogPoint="register.process" LogPointUniqId="SDM4.register.process" '
        rf'StartTime={time} EndTime={time} Duration="\d+ microseconds" '
        r'MessageId="register-\d{13}" RequestSize=0 ReplySize=0 Result=OK (\w+="<empty>" ){6}'
        r'GenericCallParms\(2\)= { \("input","delivery.zip"\) , \("processed_records","3"\) }',
        good,
    )
    assert "Result=ERROR" in bad


def test_both_logs_rotate(register, monkeypatch):
    monkeypatch.setattr("dds_pipelines.importers.logs.ROTATE_AT_BYTES", 200)
    monkeypatch.setattr("dds_pipelines.importers.logs.FILES_KEPT", 1)
    for _ in range(3):
        register.load(units("1;a;"))
    names = sorted(path.name for path in (register.project.root / "var/logs").iterdir())
    assert names == ["register-sla.log", "register-sla.log.1", "register.log", "register.log.1"]


def test_a_delivery_that_nobody_takes_up_is_overdue_after_an_hour(register, ledger):
    register.deliver(units("1;a;"))
    importer = load_importer(register.project.project_folder, "register")

    def reasons(minutes):
        now = utc_now() + timedelta(minutes=minutes)
        return [
            (c.level, "waited in the inbox" in c.reason) for c in importer.concerns(ledger, now)
        ]

    assert (reasons(50), reasons(70)) == ([], [(Level.OVERDUE, True)])
    assert register.run().code == 0
    assert reasons(70) == []
