import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.defs.build import own_definitions
from dds_pipelines.runs.dagster_names import slug
from dds_pipelines_tests.stored.small_project import FILES


@pytest.fixture
def project(project):
    for name, text in FILES.items():
        project.write(f"config/{name}", text)
    return project


def test_a_broken_file_is_an_asset_of_its_own_and_the_rest_still_loads(project):
    project.write("config/exports/typo.yaml", "period: dayly")
    project.write("config/gateways/Größe.yaml", "source: [")
    definitions = own_definitions(project.project_folder)
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    broken = [spec.description for spec in specs if spec.group_name == "broken_config"]
    assert len(broken) == 2 and 'Did you mean "daily"?' in "".join(broken)
    assert {"export_daily", "gateway_erp", "importer_register"} <= {
        j.name for j in definitions.jobs
    }


def test_a_run_builds_only_what_its_job_needs(project):
    def assets(job):
        specs = own_definitions(project.project_folder, for_job=job).resolve_all_asset_specs()
        return {spec.key.path[0] for spec in specs}

    assert assets("export_daily") == assets("export_daily__adhoc") == {"exports", "sources"}
    assert assets("__ASSET_JOB") == {"exports", "gateways", "importers", "sources", "inboxes"}


@given(st.text(min_size=1), st.text(min_size=1))
def test_names_stay_apart_in_dagster(one, other):
    dg.AssetsDefinition(specs=[dg.AssetSpec("a", group_name=slug(one))])
    assert slug(one) != slug(other) or one.replace("-", "_") == other.replace("-", "_")
