"""History tables that an earlier release wrote."""

import json
from pathlib import Path

from dds_pipelines_tests.stored.small_project import dds, deliver
from dds_pipelines_tests.stored.test_backups import restored

ROWS = "SELECT t::text FROM register.units t ORDER BY 1"


def test_a_history_from_before_the_upgrade_is_read_extended_and_undone(tmp_path, server, capsys):
    backup = Path(__file__).with_name("0.1.0.tar.gz")
    project = restored(backup, tmp_path / "project", server.new_database())
    stored = project.sql(ROWS)

    def answer(*arguments):
        capsys.readouterr()
        dds(project.root, "import", *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    changes = answer("diff", "register")["changes"]
    assert [(c["unique_key"], c["change"]) for c in changes] == [
        ("0800", "changed"),
        ("0900", "removed"),
    ]
    deliver(project.root, "id;name\n0800;Hospital\n")
    assert project.sql(ROWS) == stored
    assert project.sql("SELECT count(*) FROM register.units_changes('2000-01-01', now())") == [(2,)]
    older = project.write("older.csv", "id;name\n0800;Clinic\n0700;Dentist\n")
    answer("run", "register", older, "--valid-from", "2001-01-01")
    assert len(project.sql(ROWS)) == len(stored) + 1
    for _ in range(2):
        answer("undo", "register", "--yes")
        assert project.sql(ROWS) == stored
    answer("undo", "register", "--yes")
    assert project.sql("SELECT name FROM register.units_current ORDER BY id") == [
        ("Clinic",),
        ("Pharmacy",),
    ]
