import threading
import zipfile
from decimal import Decimal
from pathlib import Path

import pytest

from dds_pipelines.cli.main import run
from dds_pipelines.runs.model import Outcome
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.conftest import ProjectFolder
from dds_pipelines_tests.runs.test_worker import claim
from dds_pipelines_tests.stored import small_project
from dds_pipelines_tests.stored.small_project import WINDOW, deliver, fill

STORED = sorted(Path(__file__).parent.glob("*.tar.gz"))
HISTORY = """SELECT id, name, "ValidTo" > now() FROM register.units ORDER BY id, "ValidFrom" """


def restored(backup, root, url):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDS_DATABASE_URL", url)
        assert run(["restore", str(backup), str(root)]) == 0
    project = ProjectFolder(root, url)
    project.url = project.home.database_url
    return project


def check_it_is_whole_and_goes_on(project):
    history = [("0800", "Clinic", False), ("0800", "Hospital", True), ("0900", "Pharmacy", False)]
    staged = [("a", 2023, Decimal("12345678901234567.89")), ("b", 2024, Decimal("0.1"))]
    staging = "SELECT _tenant, _fiscal_year, amount FROM staging.postings ORDER BY 1"
    [file] = (project.root / "var/spool/out").iterdir()
    assert zipfile.ZipFile(file).read("data.csv").count(b",9.10\r\n") == 25
    assert (project.sql(HISTORY), project.sql(staging)) == (history, staged)
    assert project.sql("SELECT state FROM dds.runs") == [("success",)] * 4
    assert project.sql("SELECT email FROM dds.accounts") == [("analyst@example.org",)]

    small_project.dds(project.root, "check")
    small_project.dds(project.root, "export", "run", "daily", *WINDOW)
    small_project.dds(project.root, "gateway", "run", "erp")
    deliver(project.root, "id;name\n0800;Hospital\n")
    assert file.with_name(file.name.replace("r001", "r002")).exists()
    assert (project.sql(HISTORY), project.sql(staging)) == (history, staged)


def test_every_stored_project_still_opens(tmp_path, server):
    assert STORED
    for backup in STORED:
        check_it_is_whole_and_goes_on(
            restored(backup, tmp_path / backup.name, server.new_database())
        )


def test_a_project_with_a_private_server_is_restored_whole(tmp_path):
    original = ProjectFolder(tmp_path / "original", "")
    fill(original)
    (original.root / "config/sources").rename(tmp_path / "linked")
    (original.root / "config/sources").symlink_to(tmp_path / "linked")
    small_project.dds(original.root, "backup", tmp_path / "backup.tar")
    original.home.cluster.release()
    assert (tmp_path / "backup.tar").stat().st_mode & 0o077 == 0
    copy = restored(tmp_path / "backup.tar", tmp_path / "copy", "")
    check_it_is_whole_and_goes_on(copy)
    copy.home.cluster.release()


def test_a_backup_waits_for_the_run_under_way(project, tmp_path, empty_database):
    backup = threading.Thread(
        target=small_project.dds, args=[project.root, "backup", tmp_path / "backup.tar"]
    )

    def work(attempt):
        backup.start()
        backup.join(0.7)
        return Outcome()

    with Worker(project.home) as worker:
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
