"""A gateway on a real platform."""

import pytest

from dds_pipelines.demo.scaffold import project_files
from dds_pipelines_tests.live import eventually, live_platform

pytestmark = pytest.mark.services

ASSET = """query($key: AssetKeyInput!) { assetNodeOrError(assetKey: $key) { ... on AssetNode {
    partitionKeysByDimension { name partitionKeys }
    partitionStats { numMaterialized }
    internalFreshnessPolicy { __typename }
    freshnessStatusInfo { freshnessStatus }
    } } }"""
CHECKS = """query($key: AssetKeyInput!, $partition: String) {
    assetCheckExecutions(assetKey: $key, checkName: "matches_source", limit: 1,
        partition: $partition) { status } }"""
LAUNCH = """mutation($parameters: ExecutionParams!) { launchRun(executionParams: $parameters) {
    __typename ... on LaunchRunSuccess { run { runId } } ... on PythonError { message } } }"""
BACKFILL = """mutation($parameters: LaunchBackfillParams!) {
    launchPartitionBackfill(backfillParams: $parameters) {
        __typename ... on LaunchBackfillSuccess { backfillId } ... on PythonError { message } } }"""
POSTINGS = {"path": ["gateways", "erp", "postings"]}


def launch_partition(platform, partition):
    [repository] = platform.graphql(
        """{ repositoriesOrError {
            ... on RepositoryConnection { nodes { name location { name } } } } }"""
    )["repositoriesOrError"]["nodes"]
    selector = {
        "repositoryName": repository["name"],
        "repositoryLocationName": repository["location"]["name"],
        "jobName": "gateway_erp__tenant_year",
    }
    tags = [{"key": "dagster/partition", "value": partition}]
    parameters = {"selector": selector, "executionMetadata": {"tags": tags}}
    run = platform.graphql(LAUNCH, parameters=parameters)["launchRun"]["run"]["runId"]
    query = "query($id: ID!) { runOrError(runId: $id) { ... on Run { status endTime } } }"
    eventually(lambda: platform.graphql(query, id=run)["runOrError"]["endTime"])
    return platform.graphql(query, id=run)["runOrError"]["status"]


def test_partitions_appear_by_themselves_and_can_be_refreshed_from_dagster(erp):
    for path, text in project_files(demo=False).items():
        if path.parts[0] != "config":
            erp.project.write(path, text)
    erp.sql("INSERT INTO postings VALUES (6, 'c|d', '2024-01-01', 1, '')")

    with live_platform(erp.project.root) as platform:

        def asset():
            return platform.graphql(ASSET, key=POSTINGS)["assetNodeOrError"]

        def keys():
            return {d["name"]: d["partitionKeys"] for d in asset()["partitionKeysByDimension"]}

        def check(partition):
            found = platform.graphql(CHECKS, key=POSTINGS, partition=partition)
            return [execution["status"] for execution in found["assetCheckExecutions"]]

        eventually(lambda: keys()["fiscal_year"])
        assert keys() == {"fiscal_year": ["2023", "2024"], "tenant": ["a", "b", "c%7Cd"]}
        assert asset()["internalFreshnessPolicy"]

        assert launch_partition(platform, "2024|c%7Cd") == "SUCCESS"
        assert erp.staged() == [6]
        assert (check("2024|c%7Cd"), check("2024|a")) == (["SUCCEEDED"], [])

        picked = {"assetSelection": [POSTINGS], "partitionNames": ["2023|a", "2024|a"]}
        backfill = platform.graphql(BACKFILL, parameters=picked)["launchPartitionBackfill"]
        state = """query($id: String!) {
            partitionBackfillOrError(backfillId: $id) { ... on PartitionBackfill { status } } }"""

        def status():
            answer = platform.graphql(state, id=backfill["backfillId"])
            return answer["partitionBackfillOrError"]["status"]

        eventually(lambda: status() != "REQUESTED")
        assert (status(), erp.staged()) == ("COMPLETED_SUCCESS", [1, 2, 3, 6])

        erp.configure(
            {"postings": {"date_column": "day", "balance": [{"debit": "amount"}]}},
            schedules={"nightly": {"cron": "0 2 * * *", "select": {"tenants": "b"}}},
        )
        eventually(lambda: check("2023|b") == ["FAILED"])
        assert asset()["partitionStats"]["numMaterialized"] == 3
