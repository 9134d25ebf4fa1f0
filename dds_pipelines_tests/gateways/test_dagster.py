"""A gateway's definitions, run in this process."""

import dagster as dg
import pytest

from dds_pipelines.defs.gateways import wire
from dds_pipelines.gateways.flow import find_gateway
from dds_pipelines.runs.ledger import Ledger

pytestmark = pytest.mark.filterwarnings("ignore::dagster.PreviewWarning")


def wiring(erp):
    return wire(erp.project.project_folder, find_gateway(erp.project.project_folder, "erp"))


def shown(erp, instance, run_id):
    with erp.project.project_folder.connect() as connection:
        events = list(wiring(erp).events(Ledger(connection).get(run_id), instance))
    return [event.partition for event in events if isinstance(event, dg.AssetMaterialization)]


def test_command_line_runs_show_what_changed_and_keep_an_unchanged_table_fresh(erp):
    instance = dg.DagsterInstance.ephemeral()
    erp.run()
    assert shown(erp, instance, 1) == ["2023|a", "2024|a", "2023|b", "2024|b"]
    erp.sql("INSERT INTO postings VALUES (6, 'a', '2019-01-01')")
    erp.run()
    assert shown(erp, instance, 2) == ["2019|a"]
    assert "2019" in instance.get_dynamic_partitions("gateway_erp__fiscal_year")
    erp.run()
    assert shown(erp, instance, 3) == ["2024|b"]


def test_tables_that_a_pattern_finds_become_assets_with_names_of_their_own(erp):
    erp.sql('CREATE TABLE "a-b" (n integer); CREATE TABLE a_b (n integer); CREATE TABLE "Ä $" ()')
    erp.configure({"*": {}})
    assert erp.dds("gateway", "inventory", "erp").code == 0
    specs = wiring(erp).definitions.resolve_all_asset_specs()
    specs = [spec for spec in specs if spec.key.path[0] == "gateways"]
    assert {spec.metadata["source_table"] for spec in specs} == {"postings", "a-b", "a_b", "Ä $"}


def test_the_launchpad_takes_a_selection_and_a_single_tenant_is_partitioned_by_year(erp):
    erp.configure(tenants=None)
    instance, definitions = dg.DagsterInstance.ephemeral(), wiring(erp).definitions
    config = {"ops": {"gateway_erp__refresh": {"config": {"fiscal_years": ["2023"]}}}}
    definitions.resolve_job_def("gateway_erp").execute_in_process(config, instance=instance)
    assert erp.staged() == [1, 4]
    instance.add_dynamic_partitions("gateway_erp__fiscal_year", ["2024"])
    by_year = definitions.resolve_job_def("gateway_erp__year")
    by_year.execute_in_process(partition_key="2024", instance=instance)
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_the_check_alone_verifies_what_was_loaded_and_quotes_no_value(erp):
    erp.run("--year", 2024)
    erp.sql("UPDATE postings SET note = 'secret' WHERE id IN (1, 5)")
    instance, definitions = dg.DagsterInstance.ephemeral(), wiring(erp).definitions
    key = dg.AssetCheckKey(dg.AssetKey(["gateways", "erp", "postings"]), "matches_source")
    job = definitions.resolve_job_def("gateway_erp__tenant_year")
    job = job.get_subset(asset_selection=set(), asset_check_selection={key})
    result = job.execute_in_process(instance=instance)
    results = {str(e.partition): e.passed for e in result.get_asset_check_evaluations()}
    assert results == {"2024|a": True, "2024|b": False, "None": False}
    assert "secret" not in str(instance.all_logs(result.run_id))
    ledger = erp.project.sql("SELECT state, result -> 'differences' FROM dds.runs WHERE id = 2")
    assert ledger == [("failed", 1)]
    assert erp.staged("note") == ["five", "three", "two"]
