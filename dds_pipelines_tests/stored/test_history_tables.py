"""History tables that an earlier release wrote."""

from pathlib import Path

from dds_pipelines_tests.stored.test_backups import restored


def test_the_guards_know_the_last_delivery_before_the_upgrade(tmp_path, server):
    backup = Path(__file__).with_name("0.1.0.tar.gz")
    project = restored(backup, tmp_path / "project", server.new_database())
    query = "SELECT dated_delivery, rules FROM dds.history_tables"
    assert project.sql(query) == [("units.zip", None)]
