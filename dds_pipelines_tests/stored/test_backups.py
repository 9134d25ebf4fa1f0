import os
import tarfile
import threading
import zipfile
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import psycopg
import pyarrow.parquet as pq
import pytest

from dds_pipelines.cli.main import run
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.importers.delivery.inbox import Inbox
from dds_pipelines.operations import backup as backups
from dds_pipelines.runs.model import Outcome
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.interleaving import interleave
from dds_pipelines_tests.live import command
from dds_pipelines_tests.runs.test_worker import claim
from dds_pipelines_tests.stored import small_project
from dds_pipelines_tests.stored.small_project import WINDOW, deliver, fill

STORED = sorted(Path(__file__).parent.glob("*.tar.gz"))
HISTORY = """SELECT id, name, "ValidTo" > now() FROM register.units ORDER BY id, "ValidFrom" """


def restored(backup, root, url):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDS_DATABASE_URL", url)
        assert run(["restore", str(backup), str(root)]) == 0
    project = SampleProject(root, url)
    project.url = project.project_folder.database_url
    return project


def check_it_is_whole_and_goes_on(project):
    history = [("0800", "Clinic", False), ("0800", "Hospital", True), ("0900", "Pharmacy", False)]
    staged = [("a", 2023, Decimal("12345678901234567.89")), ("b", 2024, Decimal("0.1"))]
    staging = "SELECT _tenant, _fiscal_year, amount FROM staging.postings ORDER BY 1"
    [file] = (project.root / "var/spool/out").iterdir()
    assert zipfile.ZipFile(file).read("data.csv").count(b",9.10\r\n") == 25
    assert (project.sql(HISTORY), project.sql(staging)) == (history, staged)
    assert project.sql("SELECT state FROM dds.runs ORDER BY id LIMIT 4") == [("success",)] * 4
    assert project.sql("SELECT email FROM dds.accounts") == [("analyst@example.org",)]

    small_project.dds(project.root, "check")
    small_project.dds(project.root, "export", "run", "daily", *WINDOW)
    small_project.dds(project.root, "gateway", "run", "erp")
    deliver(project.root, "id;name\n0800;Hospital\n")
    assert file.with_name(file.name.replace("r001", "r002")).exists()
    assert (project.sql(HISTORY), project.sql(staging)) == (history, staged)


def check_the_further_parts(project):
    root, rows = project.root, "SELECT id, booked, amount FROM {}journal ORDER BY id"
    changes = "SELECT change, key, columns FROM staging._dds_changes WHERE key IS NOT NULL"
    names = 'SELECT name FROM dated.units ORDER BY "ValidFrom"'
    assert project.sql(rows.format("staging.")) == project.sql(rows.format(""))
    assert project.sql(changes) == [("changed", {"id": 1500}, ["amount"])]
    assert project.sql(names) == [("Clinic",), ("Surgery",), ("Hospital",)]

    small_project.dds(root, "import", "undo", "dated", "--yes")
    assert project.sql(names) == [("Clinic",), ("Hospital",)]
    project.sql("DELETE FROM journal WHERE id = 1600")
    small_project.dds(root, "gateway", "run", "ledger")
    small_project.dds(root, "gateway", "verify", "ledger")
    source = project.sql(rows.format(""))
    # The copy's folder is not in the backup.
    copied = pq.read_table(root / "lake/journal", columns=["id", "booked", "amount"])
    assert sorted(tuple(row.values()) for row in copied.to_pylist()) == source
    project.sql("UPDATE journal SET amount = 0 WHERE id = 1")
    assert run(["--project", str(root), "gateway", "run", "ledger"]) == 1
    assert project.sql(rows.format("staging.")) == source


@pytest.mark.services
@pytest.mark.parametrize("backup", STORED, ids=lambda path: path.name)
def test_every_stored_project_still_opens(tmp_path, empty_database, backup):
    project = restored(backup, tmp_path / "project", empty_database)
    check_it_is_whole_and_goes_on(project)
    if backup.name != "0.1.0.tar.gz":
        check_the_further_parts(project)


@pytest.mark.services
def test_a_project_with_a_private_server_is_restored_whole(tmp_path):
    original = SampleProject(tmp_path / "original", "")
    fill(original)
    (original.root / "config/sources").rename(tmp_path / "linked")
    (original.root / "config/sources").symlink_to(tmp_path / "linked")
    small_project.dds(original.root, "backup", tmp_path / "backup.tar")
    original.project_folder.cluster.release()
    assert (tmp_path / "backup.tar").stat().st_mode & 0o077 == 0
    copy = restored(tmp_path / "backup.tar", tmp_path / "copy", "")
    check_it_is_whole_and_goes_on(copy)
    copy.project_folder.cluster.release()


@pytest.mark.services
def test_a_backup_waits_for_the_run_under_way(project, tmp_path, empty_database):
    backup = threading.Thread(
        target=small_project.dds, args=[project.root, "backup", tmp_path / "backup.tar"]
    )

    def work(attempt):
        backup.start()
        backup.join(0.7)
        return Outcome()

    with Worker(project.project_folder) as worker:
        worker.finish(worker.claim([claim()]), work)
    backup.join()
    copy = restored(tmp_path / "backup.tar", tmp_path / "copy", empty_database)
    assert copy.sql("SELECT state FROM dds.runs") == [("success",)]


def test_a_restore_overwrites_neither_a_folder_nor_a_database(project, dds, tmp_path):
    assert dds("backup", tmp_path / "backup.tar").code == 0
    assert "exists already" in dds("backup", tmp_path / "backup.tar").err
    assert "is not empty" in dds("restore", tmp_path / "backup.tar", project.root).err
    assert (
        "holds a project already" in dds("restore", tmp_path / "backup.tar", tmp_path / "new").err
    )
    assert not any((tmp_path / "new").iterdir())


def test_a_backup_that_was_cut_off_is_refused(dds, tmp_path):
    dds("backup", tmp_path / "backup.tar")
    (tmp_path / "cut.tar").write_bytes((tmp_path / "backup.tar").read_bytes()[:12_000])
    result = dds("restore", tmp_path / "cut.tar", tmp_path / "new")
    assert result.code == 1 and "backup" in result.err


def test_a_run_that_truncates_cannot_empty_a_table_in_the_backup(
    project, dds, ledger, tmp_path, empty_database, monkeypatch
):
    project.sql("CREATE TABLE units AS SELECT 1 AS id")
    [waiting] = ledger.claim([claim()], utc_now())

    def start_and_truncate():
        ledger.connection.execute("SET lock_timeout = 1")
        with suppress(psycopg.errors.LockNotAvailable):
            ledger.start(waiting, utc_now(), 1, "", None)
            project.sql("TRUNCATE units")

    interleave(monkeypatch, backups, "_postgres_tool", start_and_truncate)
    assert dds("backup", tmp_path / "backup.tar").code == 0
    copy = restored(tmp_path / "backup.tar", tmp_path / "copy", empty_database)
    assert copy.sql("SELECT state FROM dds.runs") == [("pending",)]
    assert copy.sql("TABLE units") == [(1,)]


def test_a_delivery_that_is_not_archived_yet_is_not_imported_again(
    project, dds, tmp_path, empty_database, monkeypatch
):
    layout = "importers/register/layout.yaml"
    project.write(f"config/{layout}", small_project.FILES[layout])
    project.write("config/importers/register/config.properties", "sdm.stabilizationPeriod=0")
    with zipfile.ZipFile(project.write("var/inbox/register/units.zip", b""), "w") as delivery:
        delivery.writestr("units.csv", "id;name\n0800;Clinic\n")
    file = tmp_path / "backup.tar"
    interleave(
        monkeypatch, Inbox, "archive", lambda: backups.back_up(project.project_folder, file, 60)
    )
    assert dds("import", "run", "register").code == 0
    copy = restored(file, tmp_path / "copy", empty_database)
    small_project.dds(copy.root, "import", "run", "register")
    for either in (project, copy):
        assert either.sql("SELECT state FROM dds.runs") == [("success",)]
        assert len(list(either.root.glob("var/archive/register/*/units.zip"))) == 1


def test_a_folder_that_cannot_be_read_fails_the_backup(project, dds, tmp_path, monkeypatch):
    closed = project.write("var/archive/register/units.zip", b"").parent

    # Root, who may be running the tests, reads any folder.
    def refusing(read):
        def read_unless_closed(path="."):
            if str(path) == str(closed):
                raise PermissionError(13, "Permission denied", str(path))
            return read(path)

        return read_unless_closed

    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    result = dds("backup", tmp_path / "backup.tar")
    assert result.code == 1 and str(closed) in result.err
    assert not (tmp_path / "backup.tar").exists()


def test_neither_a_pipe_nor_broken_settings_spoil_a_backup(project, dds, tmp_path, empty_database):
    project.write("config/platform.yaml", "folders: [")
    os.mkfifo(project.write("var/inbox/register/units.zip", b"PK").with_name("pipe"))
    assert dds("backup", tmp_path / "backup.tar").code == 0
    copy = restored(tmp_path / "backup.tar", tmp_path / "copy", empty_database)
    assert [path.name for path in copy.root.glob("var/inbox/register/*")] == ["units.zip"]


def test_a_backup_does_not_hold_itself_through_a_linked_var(project, dds, tmp_path):
    (tmp_path / "disk").mkdir()
    (project.root / "var").symlink_to(tmp_path / "disk")
    assert "cannot lie in" in dds("backup", project.root / "var/backup.tar").err


@pytest.fixture
def restore(dds, tmp_path, empty_database, monkeypatch):
    """Backs `project` up, and restores it into `copy` with the variable set for that alone."""

    def restore():
        assert dds("backup", tmp_path / "backup.tar").code == 0
        with monkeypatch.context() as patch:
            patch.setenv("DDS_DATABASE_URL", empty_database)
            return dds("restore", tmp_path / "backup.tar", tmp_path / "copy")

    return restore


def test_a_restored_project_does_not_go_back_to_the_old_database(
    project, restore, tmp_path, empty_database
):
    project.set_variables(OTHER="kept")
    assert restore().code == 0
    copy = ProjectFolder(tmp_path / "copy")
    assert (copy.database_url, copy.variable("OTHER")) == (empty_database, "kept")
    assert (copy.root / ".env").stat().st_mode & 0o077 == 0


def test_a_restore_that_is_killed_leaves_no_project(restore, dds, tmp_path, monkeypatch):
    seen = []

    def look():
        seen.append(dds("--project", tmp_path / "copy", "runs", "list").err)

    interleave(monkeypatch, backups, "_load", look)
    assert restore().code == 0
    assert "is not a project" in seen[0]


def test_files_stay_with_a_database_that_is_loaded(project, restore, tmp_path, monkeypatch):
    newer = "UPDATE dds.alembic_version SET version_num = '9999'"
    interleave(monkeypatch, backups, "_postgres_tool", lambda: project.sql(newer))
    result = restore()
    assert result.code == 1 and "is restored" in result.err and "newer release" in result.err
    assert (tmp_path / "copy/config").is_dir()


def test_a_failed_restore_leaves_the_given_folder_itself_alone(dds, tmp_path):
    tarfile.open(tmp_path / "other.tar", "w").close()
    (tmp_path / "copy").mkdir(0o700)
    assert "not a whole backup" in dds("restore", tmp_path / "other.tar", tmp_path / "copy").err
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o700


@pytest.mark.services
def test_runs_go_on_during_the_dump_and_stay_out_of_the_backup(
    project, dds, tmp_path, empty_database, monkeypatch
):
    def dump_slowly(*call):
        real(*call)
        assert command(project.root, "export", "run", "daily", *WINDOW, timeout=60).returncode == 0

    fill(project)
    real = backups._dump
    monkeypatch.setattr(backups, "_dump", dump_slowly)
    assert dds("backup", tmp_path / "backup.tar").code == 0
    assert len(list(project.root.glob("var/spool/out/*.zip"))) == 2
    check_it_is_whole_and_goes_on(
        restored(tmp_path / "backup.tar", tmp_path / "copy", empty_database)
    )
