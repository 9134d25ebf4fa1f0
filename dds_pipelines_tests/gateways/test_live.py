"""A gateway on a real platform, through Dagster's dialogs. The steps share one start."""

import httpx
import pytest
from playwright.sync_api import expect

from dds_pipelines.operations.scaffold import project_files
from dds_pipelines_tests.live import eventually, live_platform
from dds_pipelines_tests.stalling import Relay
from dds_pipelines_tests.web.browser import chromium, log_in

pytestmark = pytest.mark.services

ASSET = """query($key: AssetKeyInput!) { assetNodeOrError(assetKey: $key) { ... on AssetNode {
    partitionKeysByDimension { name partitionKeys }
    internalFreshnessPolicy { __typename }
    assetChecksOrError { ... on AssetChecks {
        checks { executionForLatestMaterialization { status } } } }
    } } }"""
LAUNCH = """mutation($parameters: ExecutionParams!) { launchRun(executionParams: $parameters) {
    __typename ... on LaunchRunSuccess { run { id } } ... on PythonError { message } } }"""
WORK = """{ runsOrError { ... on Runs { results { id jobName status } } }
    partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"""
POSTINGS = {"path": ["gateways", "erp", "postings"]}
ASSET_PAGE = "/assets/gateways/erp/postings"
ENDED = ("SUCCESS", "FAILURE", "CANCELED")


class Ui:
    def __init__(self, platform, page):
        self.platform, self.page = platform, page
        page.set_default_timeout(120_000)
        self.open("/dds/")
        log_in(page, platform.login["email"], platform.login["password"])
        page.wait_for_url("**/dds/")

    def open(self, path):
        self.page.goto(self.platform.url + path)

    def asset(self):
        return self.platform.graphql(ASSET, key=POSTINGS)["assetNodeOrError"]

    def keys(self):
        return {d["name"]: d["partitionKeys"] for d in self.asset()["partitionKeysByDimension"]}

    def check(self):
        [check] = self.asset()["assetChecksOrError"]["checks"]
        return (check["executionForLatestMaterialization"] or {}).get("status")

    def runs(self):
        """Newest first."""
        return self.platform.graphql(WORK)["runsOrError"]["results"]

    def backfills(self):
        found = self.platform.graphql(WORK)["partitionBackfillsOrError"]["results"]
        return [backfill["status"] for backfill in found]

    def status(self, run_id):
        return next(run["status"] for run in self.runs() if run["id"] == run_id)

    def launch(self, job, **tags):
        place = {"repositoryName": "__repository__", "repositoryLocationName": "dds_pipelines"}
        metadata = {"tags": [{"key": f"dagster/{k}", "value": v} for k, v in tags.items()]}
        parameters = {"selector": place | {"jobName": job}, "executionMetadata": metadata}
        return self.platform.graphql(LAUNCH, parameters=parameters)["launchRun"]["run"]["id"]

    def finish(self, start):
        """Start work, and wait until all has ended. Returns the newest run."""
        before = len(self.runs())
        start()
        eventually(lambda: len(self.runs()) > before)
        eventually(lambda: "REQUESTED" not in self.backfills(), 300)
        eventually(lambda: all(run["status"] in ENDED for run in self.runs()), 300)
        return self.runs()[0]

    def materialize(self, path, years, tenants):
        self.open(path)
        self.page.get_by_role("button", name="Materialize").first.click()
        dialog = self.page.get_by_role("dialog")
        for keys in (years, tenants):
            dialog.get_by_text("Select a partition or create one").first.click()
            for key in keys:
                self.page.get_by_role("menuitem").filter(has_text=key).last.click()
            dialog.get_by_text("Launch runs to").click()
        self.finish(dialog.get_by_role("button", name="Launch backfill").click)
        return self.backfills()[0]

    def expect_partitions(self, **counts):
        self.open(f"{ASSET_PAGE}?view=checks")
        self.page.get_by_role("tab", name="Execution history").wait_for()
        self.page.get_by_role("tab", name="Partitions").last.click()
        for status, count in counts.items():
            label = self.page.get_by_text(f"{status} ({count})", exact=True)
            expect(label).to_be_visible(timeout=60_000)


@pytest.mark.timeout(900)
def test_dagsters_dialogs_refresh_what_was_picked_and_show_each_result(erp):
    for path, text in project_files().items():
        if path.parts[0] != "config":
            erp.project.write(path, text)
    erp.sql("INSERT INTO postings VALUES (6, 'c|d', '2024-01-01', 1, '')")

    with live_platform(erp.project.root) as platform, chromium() as browser:
        ui = Ui(platform, browser.new_page())
        eventually(lambda: ui.keys()["fiscal_year"], 300)
        assert ui.keys() == {"fiscal_year": ["2023", "2024"], "tenant": ["a", "b", "c%7Cd"]}
        assert ui.asset()["internalFreshnessPolicy"]
        every_pick_is_refreshed(erp, ui)
        a_re_execution_repeats_its_request(erp, ui)
        a_failed_partition_shows(erp, ui)
        with Relay(erp.url) as relay:
            a_dead_source_leaves_slots_and_can_be_terminated(erp, ui, relay)


def every_pick_is_refreshed(erp, ui):
    job = "/locations/dds_pipelines/jobs/gateway_erp__tenant_year"
    assert ui.materialize(job, ["2024"], ["a", "b", "c%7Cd"]) == "COMPLETED_SUCCESS"
    assert erp.staged() == [2, 3, 5, 6]
    # The second tenant has no rows in 2023, and is not next to the first.
    assert ui.materialize(ASSET_PAGE, ["2023"], ["a", "c%7Cd"]) == "COMPLETED_SUCCESS"
    assert erp.staged() == [1, 2, 3, 5, 6]
    ui.expect_partitions(Passed=5, Missing=1)


def a_re_execution_repeats_its_request(erp, ui):
    def refresh():
        url, chosen = f"{ui.platform.url}/dds/api/gateways/erp/runs", {"tenants": ["b"]}
        body = chosen | {"years": ["2023"]}
        httpx.post(url, json=body, headers=ui.platform.headers, timeout=60).raise_for_status()

    ui.open(f"/runs/{ui.finish(refresh)['id']}")
    erp.sql("UPDATE postings SET note = 'new'")
    ui.finish(ui.page.get_by_role("button", name="Re-execute all").click)
    assert [number for number, note in erp.staged("id, note") if note == "new"] == [4]


def a_failed_partition_shows(erp, ui):
    erp.sql("UPDATE postings SET amount = 0 WHERE id > 1")
    erp.configure(
        {"postings": {"date_column": "day", "balance": [{"debit": "amount"}]}},
        retry={"max_attempts": 1},
    )
    ui.finish(lambda: ui.launch("gateway_erp"))
    ui.finish(lambda: ui.launch("gateway_erp__tenant_year", partition="2024|b"))
    assert ui.check() == "FAILED"
    ui.expect_partitions(Passed=5, Failed=1)
    run = ui.finish(ui.page.get_by_role("button", name="Execute all").click)
    assert (run["status"], ui.check()) == ("SUCCESS", "FAILED")
    ui.expect_partitions(Passed=5, Failed=1)


def a_dead_source_leaves_slots_and_can_be_terminated(erp, ui, relay):
    def terminate(run_id):
        ui.platform.graphql(f'mutation {{ terminateRun(runId: "{run_id}") {{ __typename }} }}')

    relay.is_dead = True
    erp.configure(name="healthy", source_id=2)
    erp.configure(source={"kind": "sql", "url": f"{relay.url}&connect_timeout=900"})
    jobs = "{ repositoriesOrError { ... on RepositoryConnection { nodes { jobs { name } } } } }"
    eventually(lambda: "gateway_healthy" in str(ui.platform.graphql(jobs)))
    # The changed file starts an inventory, which is the first to hang.
    eventually(relay.stalled.is_set)
    for _ in range(3):
        ui.launch("gateway_erp")
    healthy = ui.launch("gateway_healthy")
    eventually(lambda: ui.status(healthy) == "SUCCESS", 300)
    eventually(lambda: erp.project.sql("SELECT 1 FROM dds.runs WHERE state = 'running'"))

    left = [run for run in ui.runs() if run["jobName"].startswith("gateway_erp")][:4]
    assert [run["status"] for run in left] == ["QUEUED", "QUEUED", "STARTED", "STARTED"]
    for run in left:
        terminate(run["id"])
    eventually(lambda: {ui.status(run["id"]) for run in left} == {"CANCELED"}, 30)
    eventually(lambda: not ui.platform.processes("spawn_main"), 60)
