"""What a pick refreshes, and what Dagster then shows for each partition and for the asset."""

import threading
from dataclasses import replace
from importlib import import_module
from itertools import product
from types import SimpleNamespace

import dagster as dg
import pytest
from dagster._core.definitions.partitions.context import partition_loading_context
from dagster._core.execution import job_backfill
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs import execution
from dds_pipelines.defs.build import own_definitions
from dds_pipelines.defs.gateway_config import RefreshConfig, config_of, request_of
from dds_pipelines.exports.schedule.claims import backfill_windows, request_runs
from dds_pipelines.gateways.config.selection import Select, TenantYear
from dds_pipelines.gateways.flow import find_gateway
from dds_pipelines.gateways.gateway import RefreshRequest
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.exports.conftest import at, setup  # noqa: F401
from dds_pipelines_tests.gateways.conftest import erp, source  # noqa: F401
from dds_pipelines_tests.live import eventually
from dds_pipelines_tests.orchestration.conftest import evaluate

# ruff: noqa: F811

MATCHES = dg.AssetCheckKey(dg.AssetKey(["gateways", "erp", "postings"]), "matches_source")
COMPLETE = dg.AssetCheckKey(dg.AssetKey(["exports", "meters"]), "complete")
PAIRS = ["2023|a", "2023|b", "2024|a", "2024|b"]
ALL_PASSED = dict.fromkeys(PAIRS, "SUCCEEDED")
DAYS = [f"2024-05-0{day}T00:00+0200" for day in (1, 2, 3)]
BALANCED = {"postings": {"date_column": "day", "balance": [{"debit": "amount"}]}}


class Dagster:
    def __init__(self, project, instance):
        self.project, self.instance = project, instance

    def tick(self, *sensors):
        for sensor in sensors or ("dds_history",):
            requests = evaluate(self.project, self.instance, sensor)
        return requests

    def job(self, name):
        return own_definitions(self.project.project_folder).resolve_job_def(name)

    def execute(self, job, **arguments):
        return job.execute_in_process(instance=self.instance, raise_on_error=False, **arguments)

    def over_range(self, job, first, last, **tags):
        tags |= {"dagster/asset_partition_range_start": first}
        return self.execute(self.job(job), tags=tags | {"dagster/asset_partition_range_end": last})

    def execute_all(self, check):
        """The button on a Checks tab."""
        job = self.job("__ASSET_JOB")
        return self.execute(job.get_subset(asset_selection=set(), asset_check_selection={check}))

    def shown(self, check):
        """The asset's status and that of each partition, by the calls that the UI makes."""
        definition = own_definitions(self.project.project_folder).resolve_asset_graph().get(check)
        log = self.instance.event_log_storage
        with partition_loading_context(dynamic_partitions_store=self.instance):
            state = log.get_asset_check_state([(check, definition.partitions_def)])[check]
            partitions = {
                str(key): status.value
                for status, subset in state.subsets.items()
                for key in subset.subset_value.get_partition_keys()
            }
        return log.get_latest_asset_check_execution_by_key([check])[check].status.value, partitions


@pytest.fixture
def dagster(project, instance):
    return Dagster(project, instance)


@pytest.fixture
def loaded(erp, dagster):
    erp.run()
    dagster.tick()
    return erp


@pytest.mark.services
def test_a_jobs_backfill_refreshes_its_whole_range(loaded, dagster):
    loaded.sql("UPDATE postings SET note = 'new'")
    first = {"dagster/partition/fiscal_year": "2024", "dagster/partition/tenant": "a"}
    assert dagster.over_range("gateway_erp__tenant_year", "2024|a", "2024|b", **first).success
    assert [n for n, note in loaded.staged("id, note") if note == "new"] == [2, 3, 5]


def test_a_scattered_pick_loses_no_partition_between_the_daemons_rounds(instance):
    years, tenants = [str(n) for n in range(2010, 2022)], [f"t{n}" for n in range(14)]
    dimensions = {"fiscal_year": years, "tenant": tenants}
    definition = dg.MultiPartitionsDefinition(
        {name: dg.StaticPartitionsDefinition(keys) for name, keys in dimensions.items()}
    )
    job = SimpleNamespace(
        backfill_policy=dg.BackfillPolicy.single_run(),
        has_partitions_definition=lambda: True,
        get_partitions_definition=lambda: definition,
    )
    picked = ["|".join(pair) for pair in product(years[::2], tenants[::2])]
    backfill = SimpleNamespace(
        backfill_id="b", partition_names=picked, last_submitted_partition_name=None
    )
    ranges, _, has_more = job_backfill._get_partitions_chunk(instance, None, backfill, 25, job)
    assert sorted(one.start for one in ranges) == sorted(picked) and not has_more


@pytest.mark.services
@pytest.mark.parametrize("most_yielded", [20, 1])
def test_pairs_that_the_source_lacks_succeed_as_empty(erp, dagster, monkeypatch, most_yielded):
    monkeypatch.setattr(execution, "MOST_EVENTS_YIELDED", most_yielded)
    erp.sql("DELETE FROM postings WHERE id = 4")
    assert erp.dds("gateway", "inventory", "erp").code == 0
    dagster.tick("gateway_erp__new_partitions")
    result = dagster.over_range("gateway_erp__tenant_year", "2023|a", "2024|b")
    records = dagster.instance.fetch_materializations(MATCHES.asset_key, limit=9).records
    count = "dagster/partition_row_count"
    rows = {r.partition_key: r.asset_materialization.metadata[count].value for r in records}
    assert result.success and rows == dict(zip(PAIRS, [1, 0, 2, 1], strict=True))
    assert {record.run_id for record in records} == {result.run_id}
    assert dagster.shown(MATCHES) == ("SUCCEEDED", ALL_PASSED)
    assert erp.project.sql("SELECT warnings FROM dds.runs") == [([],)]


@pytest.mark.services
def test_a_source_that_is_down_gives_no_empty_successes(erp, dagster):
    dagster.instance.add_dynamic_partitions("gateway_erp__tenant", ["a"])
    dagster.instance.add_dynamic_partitions("gateway_erp__fiscal_year", ["2024"])
    erp.configure(source={"kind": "sql", "url": erp.url.replace("/test_", "/gone_")})
    assert not dagster.over_range("gateway_erp__tenant_year", "2024|a", "2024|a").success
    dagster.tick("gateway_erp__new_partitions")
    assert dagster.shown(MATCHES)[1] == {"2024|a": "EXECUTION_FAILED"}


@pytest.mark.services
def test_a_failed_partition_shows_on_the_asset_until_it_is_mended(erp, dagster):
    erp.sql("UPDATE postings SET amount = 0 WHERE id > 1")
    erp.configure(BALANCED, retry={"max_attempts": 1})
    erp.run(code=1)
    dagster.tick()
    assert dagster.shown(MATCHES) == ("FAILED", ALL_PASSED | {"2023|a": "FAILED"})
    assert dagster.over_range("gateway_erp__tenant_year", "2024|b", "2024|b").success
    assert dagster.shown(MATCHES) == ("FAILED", ALL_PASSED | {"2023|a": "FAILED"})
    erp.sql("UPDATE postings SET amount = 0")
    assert dagster.over_range("gateway_erp__tenant_year", "2023|a", "2023|a").success
    assert dagster.shown(MATCHES) == ("SUCCEEDED", ALL_PASSED)


@pytest.mark.services
def test_execute_all_compares_with_the_source_and_loads_nothing(loaded, dagster):
    assert dagster.execute_all(MATCHES).success
    assert dagster.shown(MATCHES) == ("SUCCEEDED", ALL_PASSED)
    loaded.sql("INSERT INTO postings VALUES (6, 'a', '2023-01-01', 1, '')")
    assert dagster.execute_all(MATCHES).success
    assert dagster.shown(MATCHES) == ("FAILED", ALL_PASSED | {"2023|a": "FAILED"})
    assert loaded.staged() == [1, 2, 3, 4, 5]


def test_the_check_follows_what_an_inventory_or_a_purge_finds(loaded, dagster):
    loaded.project.sql("DELETE FROM staging.postings WHERE id = 2")
    loaded.dds("gateway", "inventory", "erp")
    dagster.tick("gateway_erp__new_partitions")
    assert dagster.shown(MATCHES) == ("FAILED", ALL_PASSED | {"2024|a": "FAILED"})
    assert loaded.dds("gateway", "purge", "erp", "--tenant", "a", "--yes").code == 0
    dagster.tick("gateway_erp__new_partitions")
    assert dagster.shown(MATCHES)[0] == "SUCCEEDED"


@pytest.mark.services
def test_the_check_of_a_shared_table_follows_the_inventory_too(erp, dagster):
    def status():
        dagster.tick("dds_history", "gateway_erp__new_partitions")
        return dagster.instance.get_latest_asset_check_evaluation_record(MATCHES).status.value

    erp.configure({"postings": {}}, tenants=None)
    erp.run()
    assert status() == "SUCCEEDED"
    erp.project.sql("DELETE FROM staging.postings WHERE id = 2")
    erp.dds("gateway", "inventory", "erp")
    assert status() == status() == "FAILED"
    assert erp.project.sql("SELECT count(*) FROM dagster.asset_check_executions") == [(2,)]
    erp.run()
    assert status() == "SUCCEEDED"


@pytest.mark.services
def test_picking_a_vanished_tenant_fails_with_the_reason_until_it_is_purged(loaded, dagster):
    loaded.sql("DELETE FROM postings WHERE tenant = 'b'; UPDATE postings SET note = 'new'")
    result = dagster.over_range("gateway_erp__tenant_year", "2024|a", "2024|b")
    [failure] = result.get_step_failure_events()
    assert "no longer has postings of tenant b" in failure.step_failure_data.error.message
    assert [event.partition for event in result.get_asset_materialization_events()] == ["2024|a"]
    assert dict(loaded.staged("id, note")) == {1: "one", 2: "new", 3: "new", 4: "four", 5: "five"}
    assert dagster.over_range("gateway_erp__tenant_year", "2024|a", "2024|a").success
    assert loaded.dds("gateway", "purge", "erp", "--tenant", "b", "--yes").code == 0
    assert dagster.over_range("gateway_erp__tenant_year", "2024|a", "2024|b").success


@pytest.mark.services
def test_results_of_the_last_release_show_after_the_upgrade(loaded, dagster, monkeypatch):
    project = loaded.project
    project.sql("UPDATE dagster.asset_check_executions SET materialization_event_storage_id = NULL")
    assert dagster.shown(MATCHES)[1] == {}
    versions = "dds_pipelines.storage.migrations.versions"
    migration = import_module(f"{versions}.0010_check_targets")
    monkeypatch.setattr(migration, "op", SimpleNamespace(execute=project.sql))
    migration.upgrade()
    assert dagster.shown(MATCHES) == ("SUCCEEDED", ALL_PASSED)


@pytest.mark.services
def test_a_re_execution_repeats_the_request(loaded, dagster, ledger):
    gateway = find_gateway(loaded.project.project_folder, "erp")
    request = RefreshRequest(force=True).narrowed([TenantYear("a", 2023), TenantYear("b", 2024)])
    ledger.claim([gateway.claim_of(request)], utc_now())
    [request] = dagster.tick("dds_dispatch")
    job = dagster.job(request.job_name)
    assert dagster.execute(job, run_config=request.run_config, tags=request.tags).success
    loaded.sql("UPDATE postings SET note = 'new'")
    tags = {**request.tags, "dagster/from_ui": "true"}
    assert dagster.execute(job, run_config=request.run_config, tags=tags).success
    assert [n for n, note in loaded.staged("id, note") if note == "new"] == [1, 5]


def test_any_request_survives_as_run_config(erp):
    erp.configure(select={"exclude_tenants": "x", "fiscal_years": "current"})
    gateway = find_gateway(erp.project.project_folder, "erp")
    names = st.lists(st.sampled_from(["a", "b|c", "%41", "(none)"]), unique=True).map(tuple)
    years = st.lists(st.sampled_from(["2024", "current", "2020..previous"])).map(tuple)
    select = st.builds(
        Select,
        tenants=names.filter(bool) | st.just(("all",)),
        fiscal_years=years.filter(bool),
        exclude_tenants=names,
        exclude_fiscal_years=years,
    )
    place = st.builds(
        TenantYear, st.sampled_from([None, "a", "b|c", "%41"]), st.none() | st.just(7)
    )

    @given(select, st.frozensets(place), st.sampled_from([[], ["postings"]]), st.booleans())
    def check(select, only, tables, force):
        request = RefreshRequest(select, force, only or None, tables, parallel=2)
        config = config_of(gateway, replace(request, truncate=[], accept_loss=["all"]))
        assert request_of(gateway, RefreshConfig(**config)) == request

    check()


@pytest.fixture
def three_days(setup):
    """The first has a gap, the second is whole, and the third cannot be read."""
    times = ["01 00:00,1", "02 00:00,1", "02 12:00,1", "03 00:00,oops"]
    setup.csv("time,load\n" + "".join(f"2024-05-{row}\n" for row in times), interval="12h")
    return setup


@pytest.mark.services
def test_an_incomplete_window_shows_on_its_partition_and_on_the_asset(three_days, dagster):
    assert dagster.over_range("export_meters", *DAYS[:2]).success
    expected = ("FAILED", {DAYS[0]: "FAILED", DAYS[1]: "SUCCEEDED"})
    assert dagster.shown(COMPLETE) == expected
    assert dagster.execute_all(COMPLETE).success
    assert dagster.shown(COMPLETE) == expected and len(three_days.spooled()) == 2


def test_a_window_that_failed_on_the_command_line_fails_its_check(three_days, dagster):
    three_days.failure("--from", "2024-05-03", "--to", "2024-05-04")
    three_days.export("--from", "2024-05-02", "--to", "2024-05-03")
    dagster.tick()
    expected = ("FAILED", {DAYS[1]: "SUCCEEDED", DAYS[2]: "FAILED"})
    assert dagster.shown(COMPLETE) == expected


@pytest.mark.services
def test_a_picked_window_that_another_worker_drops_is_still_exported(three_days, dagster):
    job, project = three_days.loaded(), three_days.project
    windows = backfill_windows(job, job.calendar.containing(at("2024-05-01")), utc_now())
    claimed = threading.Event()

    def hold():
        with Worker(project.project_folder) as worker:
            request_runs(job, worker.ledger, windows, utc_now(), worker=worker.id)
            claimed.set()
            eventually(three_days.spooled)

    holder = threading.Thread(target=hold)
    holder.start()
    claimed.wait()
    assert dagster.over_range("export_meters", *DAYS[:2]).success
    holder.join()
    assert project.sql("SELECT state FROM dds.runs") == [("success",)] * 2
