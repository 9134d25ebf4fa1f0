"""The example project, unchanged, on the public sample data and through Dagster."""

import csv
import io
import re
import subprocess
import zipfile
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from dds_pipelines_tests.live import eventually, live_platform
from dds_pipelines_tests.web.browser import chromium, log_in

PARTITIONS = """{ assetNodeOrError(assetKey: {path: ["gateways", "finance", "FactFinance"]}) {
    ... on AssetNode { partitionStats { numPartitions numMaterialized } } } }"""
STAGED = """SELECT count(*), count(DISTINCT (_tenant, _fiscal_year)), sum("Amount")
            FROM staging."FactFinance" """
LAUNCH = """mutation { launchRun(executionParams: {selector: {jobName: "gateway_finance",
    repositoryName: "__repository__", repositoryLocationName: "dds_pipelines"}}) { __typename } }"""


def successes(project, flow):
    query = "SELECT count(*) FROM dds.runs WHERE flow = %s AND state = 'success'"
    return project.sql(query, [flow])[0][0]


def load_values(file):
    rows = csv.DictReader(io.StringIO(zipfile.ZipFile(file).read("data.csv").decode()))
    values = [Decimal(row["value"]) for row in rows if row["variety"] == "load"]
    return len(values), sum(values)


def open_launch_dialog(page, url):
    page.goto(url)
    page.get_by_role("button", name="Materialize").first.click(timeout=60_000)
    return page.get_by_role("dialog")


def launch(page):
    page.get_by_role("button", name=re.compile("Launch")).click()
    expect(page.get_by_text(re.compile("Launched|Created backfill"))).to_be_visible(timeout=30_000)


@pytest.mark.services
@pytest.mark.timeout(600)
def test_the_example_gives_the_published_figures(example, samples, empty_database):
    load = ["psql", "-q", empty_database, "-f", "load.sql"]
    subprocess.run(load, cwd=samples / "finance", check=True)
    example.set_variables(FINANCE_URL=empty_database)
    (inbox := example.root / "var/inbox/register").mkdir(parents=True)
    for snapshot in samples.glob("register/*.csv"):
        with zipfile.ZipFile(inbox / f"{snapshot.stem}.zip", "w") as delivery:
            delivery.write(snapshot, "constituents.csv")

    with live_platform(example.root) as platform, chromium() as browser:
        page = browser.new_page(base_url=platform.url, viewport={"width": 1400, "height": 900})
        page.goto("/dds/")
        log_in(page, **platform.login)

        def partitions():
            return platform.graphql(PARTITIONS)["assetNodeOrError"]["partitionStats"]

        dialog = open_launch_dialog(page, "/assets/exports/grid_daily")
        dialog.get_by_role("button", name="Show all partitions").click()
        dialog.get_by_role("textbox").fill('["2024-10-26T00:00+0200"..."2024-10-28T00:00+0100"]')
        dialog.get_by_role("textbox").press("Enter")
        launch(page)
        eventually(lambda: successes(example, "export") == 3)
        # The schedule also tries yesterday, for which the sample has no values.
        scheduled = "SELECT state FROM dds.runs WHERE flow = 'export' AND trigger = 'schedule'"
        eventually(lambda: {("retry",), ("failed",)} & set(example.sql(scheduled)))
        [file] = example.root.glob("var/spool/grid/grid-daily_20241026T220000Z_*.zip")
        assert load_values(file) == (100, Decimal("1096052.00"))

        eventually(lambda: partitions()["numPartitions"])
        dialog = open_launch_dialog(page, "/assets/gateways/finance/FactFinance")
        for key in ("2012", "3"):
            dialog.get_by_text("Select a partition or create one").first.click()
            page.get_by_role("menuitem", name=f"{key} {key}", exact=True).click()
            dialog.get_by_text("Launch runs to").click()
        launch(page)
        eventually(lambda: partitions()["numMaterialized"] == 1)
        assert example.sql(STAGED) == [(1444, 1, Decimal("51526070.4000000000007"))]
        platform.graphql(LAUNCH)
        eventually(lambda: partitions()["numMaterialized"] == 32)
        assert example.sql(STAGED) == [(39_409, 32, Decimal("1358640412.6999999990684979"))]

        eventually(lambda: successes(example, "importer") == 10)
        assert example.sql('SELECT count(*) FROM register."Constituents"') == [(755,)]
