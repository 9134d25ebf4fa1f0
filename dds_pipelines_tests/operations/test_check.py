import json

import pytest

from dds_pipelines.cli.main import run
from dds_pipelines_tests.live import free_port


def test_a_new_project_has_no_problems_and_is_not_made_twice(project, dds):
    assert dds("init", project.root).code == 0
    assert (dds("check").code, dds("status").code) == (0, 0)
    assert "sor2importer" in dds("status").out
    assert json.loads((project.root / "schemas/exports.json").read_text())["properties"]["period"]
    again = dds("init", project.root)
    assert again.code == 2 and "is a project already" in again.err


def test_check_lists_the_problems_of_all_files_connections_and_folders(project, dds):
    source = {"kind": "sql", "url": f"postgresql://me:swordfish@127.0.0.1:{free_port()}/erp"}
    gateway = {"source_id": 1, "source": source, "datasets": {"all": {"t": {}}}}
    project.write("config/gateways/erp.yaml", gateway)
    project.write(
        "config/exports/a.yaml", "period: dayly\ntemplate: t\ntarget: t\nstart: 2024-01-01"
    )
    project.write("config/export/lost.yaml", "period: daily")
    project.write("config/exports/plant/lost.yaml", "period: daily")
    project.write("config/platform.yaml", "folders: {spool: config/platform.yaml/spool}")
    result = dds("check", "--json")
    found = {(problem["file"], problem["field"]) for problem in result.json["problems"]}
    assert result.code == 2 and found >= {
        ("config/exports/a.yaml", "period"),
        ("config/exports/a.yaml", "timezone"),
        ("config/export", ""),
        ("config/exports/plant/lost.yaml", ""),
        ("config/gateways/erp.yaml", "source"),
        ("config/platform.yaml", "folders.spool"),
    }
    assert all(problem["remedy"] for problem in result.json["problems"])
    assert "swordfish" not in result.out + result.err


@pytest.mark.parametrize("command", [["check"], ["status"], ["runs", "list"]])
def test_a_database_that_is_down_is_named_without_its_password(project, dds, command):
    project.set_variables(DDS_DATABASE_URL=f"postgresql://me:swordfish@127.0.0.1:{free_port()}/x")
    result = dds(*command)
    assert result.code != 0 and "Cannot connect to postgresql://me:***@" in result.out + result.err
    assert "swordfish" not in result.out + result.err


def test_a_folder_that_is_no_project_is_left_untouched(tmp_path, capsys):
    assert run(["status", "--project", str(tmp_path), "--json"]) == 2
    assert "is not a project" in json.loads(capsys.readouterr().out)["error"]
    assert not any(tmp_path.iterdir())


def test_a_retention_that_no_date_can_hold_is_refused(project, dds):
    days = dict.fromkeys(("export_days", "delivery_days", "log_days"), 9_999_999)
    project.write("config/platform.yaml", {"retention": days})
    problems = dds("check", "--json").json["problems"]
    assert [problem["field"] for problem in problems] == [f"retention.{name}" for name in days]


def test_settings_under_another_ending_are_named_once(project, dds):
    project.write("config/platform.yml", "{}")
    [problem] = dds("check", "--json").json["problems"]
    assert problem["remedy"] == "Rename it to platform.yaml."
