import getpass
from datetime import timedelta

import dagster as dg
from psycopg.conninfo import conninfo_to_dict

from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.recovery import recover
from dds_pipelines.project import load_project
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines_tests.orchestration.conftest import dagster_instance, run_of


def test_a_starting_run_is_not_taken_for_dead_on_a_server_west_of_greenwich(project, monkeypatch):
    name = conninfo_to_dict(project.url)["dbname"]
    project.sql(f"ALTER DATABASE {name} SET timezone = 'America/Los_Angeles'")
    with (
        dagster_instance(project, monkeypatch) as instance,
        project.project_folder.connect() as connection,
    ):
        run = instance.add_run(run_of(status=dg.DagsterRunStatus.NOT_STARTED))
        instance.report_dagster_event(dg.DagsterEvent("PIPELINE_STARTING", "job"), run.run_id)
        for minutes, status in ((1, "STARTING"), (6, "FAILURE")):
            now = utc_now() + timedelta(minutes=minutes)
            recover(load_project(project.project_folder), Ledger(connection), instance, now)
            assert instance.get_run_by_id(run.run_id).status.value == status


def test_the_login_may_come_from_the_environment_of_a_user_without_a_name(project, monkeypatch):
    monkeypatch.delattr(getpass, "getuser")
    monkeypatch.setenv("PGUSER", "dds")
    project.set_variables(DDS_DATABASE_URL=project.url.replace("dds@", ""))
    with dagster_instance(project, monkeypatch) as instance:
        assert instance.get_runs() == []
