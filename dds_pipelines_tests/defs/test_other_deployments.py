"""Our definitions beside a team's own, in that team's deployment on SQLite."""

import dagster as dg
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from dds_pipelines.core.errors import UsageError
from dds_pipelines.defs import DdsProject, build_definitions, when_data_changed
from dds_pipelines.runs import dagster_names
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.orchestration.conftest import run_of
from dds_pipelines_tests.stored import small_project
from dds_pipelines_tests.stored.small_project import FILES, SOURCES

POSTINGS = dg.AssetKey(["north", "gateways", "erp", "postings"])
UNITS = dg.AssetKey(["north", "importers", "register", "units"])


@dg.asset(deps=[POSTINGS], automation_condition=when_data_changed())
def balances(): ...


@dg.asset(deps=[UNITS], automation_condition=when_data_changed())
def clinics(): ...


class Deployment:
    def __init__(self, instance, **projects):
        self.instance, self.projects, self.cursor = instance, projects, None
        self.sensor_cursors = {}

    @property
    def definitions(self):
        ours = (build_definitions(p.root, prefix) for prefix, p in self.projects.items())
        return dg.Definitions.merge(dg.Definitions([balances, clinics]), *ours)

    def tick(self, *sensors):
        repository = self.definitions.get_repository_def()
        for sensor in sensors:
            context = dg.build_sensor_context(
                self.instance, self.sensor_cursors.get(sensor), repository_def=repository
            )
            self.sensor_cursors[sensor] = (
                repository.get_sensor_def(sensor).evaluate_tick(context).cursor
            )

    def followers(self):
        """The team's assets that Dagster would run now. They are then taken as done."""
        self.tick("north_dds_history", "north_gateway_erp__new_partitions")
        result = dg.evaluate_automation_conditions(
            self.definitions, self.instance, cursor=self.cursor
        )
        self.cursor = result.cursor
        due = [a.key for a in (balances, clinics) if result.get_num_requested(a.key)]
        for key in due:
            self.instance.report_runless_asset_event(dg.AssetMaterialization(key))
        return [key.to_user_string() for key in due]


@pytest.fixture
def deployment(project, server, tmp_path, monkeypatch):
    monkeypatch.setattr(dagster_names, "_guests", {})
    south = SampleProject(tmp_path / "south", server.new_database("migrated"))
    for each in (project, south):
        for name, text in FILES.items():
            each.write(f"config/{name}", text)
        each.sql(SOURCES)
    with dg.instance_for_test() as instance:
        yield Deployment(instance, north=project, south=south)
    server.drop(south.url)


@pytest.mark.services
def test_two_projects_run_side_by_side_and_touch_nothing_else(deployment, project):
    instance, south = deployment.instance, deployment.projects["south"]
    theirs = instance.add_run(run_of("gateway_own", status=dg.DagsterRunStatus.STARTED))
    with instance.run_storage.connect() as connection:
        connection.exec_driver_sql("UPDATE runs SET update_timestamp = '2001-01-01 00:00:00'")
    config = {"ops": {"north_gateway_erp__refresh": {"config": {"fiscal_years": [2024]}}}}
    job = deployment.definitions.resolve_job_def("north_gateway_erp")
    assert job.execute_in_process(config, instance).success
    assert project.sql("SELECT tenant FROM staging.postings") == [("b",)]
    assert south.sql("SELECT to_regclass('staging.postings')") == [(None,)]

    [shown] = (
        r.asset_materialization for r in instance.fetch_materializations(POSTINGS, 9).records
    )
    assert (shown.partition, shown.metadata["dagster/row_count"].value) == ("2024|b", 1)
    columns = shown.metadata["dagster/column_schema"].value.columns
    assert ("amount", "numeric") in [(column.name, column.type) for column in columns]
    graph = deployment.definitions.resolve_asset_graph()
    assert graph.get(POSTINGS).parent_keys == {dg.AssetKey(["north", "sources", "erp", "postings"])}

    small_project.dds(project.root, "gateway", "run", "erp")
    names = ("dds_dispatch", "dds_history", "dds_upkeep", "gateway_erp__new_partitions")
    deployment.tick(*(f"{prefix}_{name}" for prefix in ("north", "south") for name in names))
    assert instance.get_dynamic_partitions("north_gateway_erp__fiscal_year") == ["2023", "2024"]
    assert instance.get_materialized_partitions(POSTINGS) == {"2023|a", "2024|b"}
    assert instance.get_run_by_id(theirs.run_id).status == dg.DagsterRunStatus.STARTED


@pytest.mark.services
def test_a_later_step_runs_after_a_change_and_only_then(deployment, project):
    def refresh():
        small_project.dds(project.root, "gateway", "run", "erp")

    assert deployment.followers() == []
    refresh()
    small_project.deliver(project.root, "id;name\n1;Clinic\n")
    assert deployment.followers() == ["balances", "clinics"]
    refresh()
    small_project.deliver(project.root, "name;id\nClinic;1\n")
    assert deployment.followers() == deployment.followers() == []
    for amount in (1, 2):
        project.sql("UPDATE postings SET amount = %s WHERE tenant = 'a'", [amount])
        refresh()
        refresh()
        assert deployment.followers() == ["balances"]
    small_project.deliver(project.root, "id;name\n1;Hospital\n")
    assert deployment.followers() == ["clinics"]
    of_earlier_split = dg.AssetMaterialization(POSTINGS, partition="a")
    deployment.instance.report_runless_asset_event(of_earlier_split)
    small_project.dds(project.root, "gateway", "purge", "erp", "--tenant", "a", "--yes")
    assert deployment.followers() == ["balances"]
    assert deployment.followers() == []


def test_projects_that_would_share_a_ledger_are_refused(deployment, project, monkeypatch):
    monkeypatch.setenv("DDS_DATABASE_URL", project.url)
    with pytest.raises(UsageError, match="would share one database"):
        _ = deployment.definitions


def test_a_project_is_a_component(deployment, project):
    with create_defs_folder_sandbox() as sandbox:
        attributes = {"project": str(project.root), "key_prefix": "north"}
        document = {"type": "dds_pipelines.defs.DdsProject", "attributes": attributes}
        folder = sandbox.scaffold_component(DdsProject, defs_yaml_contents=document)
        with sandbox.load_component_and_build_defs(folder) as (_, definitions):
            assert POSTINGS in definitions.resolve_asset_graph().get_all_asset_keys()
