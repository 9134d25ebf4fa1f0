from collections import Counter
from datetime import timedelta

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.exports.schedule.claims import recent_windows, window_of
from dds_pipelines_tests.exports.conftest import COLUMNS, Export, mails
from dds_pipelines_tests.live import eventually, live_platform

pytestmark = pytest.mark.services

SELECTOR = {"repositoryLocationName": "dds_pipelines", "repositoryName": "__repository__"}
LAUNCH = """mutation($parameters: ExecutionParams!) {
    launchRun(executionParams: $parameters) { ... on LaunchRunSuccess { run { id } } } }"""
BACKFILL = """mutation($parameters: LaunchBackfillParams!) {
    launchPartitionBackfill(backfillParams: $parameters) {
        ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
RUNS = "{ runsOrError { ... on Runs { results { id status tags { key value } } } } }"
MATERIALIZED = """{ assetNodeOrError(assetKey: {path: ["exports", "meters"]}) {
    ... on AssetNode { partitionStats { numMaterialized numFailed } } } }"""


def dagster_runs(platform):
    found = platform.graphql(RUNS)["runsOrError"]["results"]
    return {
        r["id"]: {t["key"]: t["value"] for t in r["tags"]} | {"status": r["status"]} for r in found
    }


def partition_counts(platform):
    return tuple(platform.graphql(MATERIALIZED)["assetNodeOrError"]["partitionStats"].values())


def test_a_restart_around_a_failing_source_exports_each_window_once(setup, project, ledger):
    now = utc_now()
    setup.csv("", path="later/*.csv")
    retry = {"max_attempts": 50, "interval_seconds": 8}
    setup.job(period="monthly", start="2020-01-01", retry=retry, notify=["a@example.org"])
    job = setup.loaded()
    windows = recent_windows(job, now, 4)
    # As if the platform had been down since it claimed the first of them.
    job.claim_due(ledger, windows[0].end, ())

    def states():
        return Counter(run.state for run in ledger.find(started=True))

    with live_platform(project.root) as platform:
        eventually(lambda: states() == {"retry": 4})
        assert platform.stop() == 0
        assert setup.spooled() == mails(project.root) == []
        rows = [f"{window.start + timedelta(hours=1)},{n}\n" for n, window in enumerate(windows)]
        project.write("later/readings.csv", "time,load\n" + "".join(rows))
        platform.start()
        eventually(lambda: states() == {"success": 4} and len(mails(project.root)) == 4)
        eventually(lambda: partition_counts(platform) == (4, 0))
        in_dagster = dagster_runs(platform)
    runs = sorted(ledger.find(), key=lambda run: run.range_start)
    assert list(map(window_of, runs)) == windows
    assert [Export(path).values for path in setup.spooled()] == [["0"], ["1"], ["2"], ["3"]]
    assert all("Success" in mail["Subject"] for mail in mails(project.root))
    for run in runs:
        assert in_dagster[run.dagster_run_id]["dagster/root_run_id"] == run.first_dagster_run_id


def test_backfill_launchpad_and_cancel_through_dagster(setup, project, ledger):
    setup.postgres((1, "2024-10-27 12:00Z", 1))
    setup.job(start="2099-01-01", backfill_from="2024-01-01", notify=["a@example.org"])
    days = [f"2024-10-{day}T00:00+0{2 if day < 28 else 1}00" for day in range(25, 30)]

    def launch(start, end):
        config = {"ops": {"export_meters__range": {"config": {"start": start, "end": end}}}}
        selector = SELECTOR | {"jobName": "export_meters__adhoc"}
        parameters = {"selector": selector, "runConfigData": config}
        return platform.graphql(LAUNCH, parameters=parameters)["launchRun"]["run"]["id"]

    def asleep():
        return project.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")

    with live_platform(project.root) as platform:
        parameters = {"assetSelection": [{"path": ["exports", "meters"]}], "partitionNames": days}
        assert (
            "backfillId"
            in platform.graphql(BACKFILL, parameters=parameters)["launchPartitionBackfill"]
        )
        eventually(lambda: partition_counts(platform) == (5, 0) and mails(project.root))
        assert [mail["Subject"] for mail in mails(project.root)] == [
            "[dds] Backfill of meters: 5 success"
        ]
        launched = launch("2024-10-27T12:07", "2024-10-27T14:00")
        eventually(lambda: dagster_runs(platform)[launched]["status"] == "SUCCESS")
        assert ledger.get(6).result["rows"] == 1 and ledger.get(6).requested_by
        slow = {"query": "SELECT readings.* FROM readings, pg_sleep(100)", **COLUMNS}
        setup.sql_source("${DDS_DATABASE_URL}", values=slow)
        launched = launch("2024-10-27", "2024-10-28")
        eventually(asleep)
        platform.graphql(f'mutation {{ terminateRun(runId: "{launched}") {{ __typename }} }}')
        eventually(lambda: dagster_runs(platform)[launched]["status"] == "CANCELED", 30)
        eventually(lambda: not asleep(), 10)
    assert ledger.get(7).state == "cancelled" and len(setup.spooled()) == 6
