"""Every kind of connector on a real platform."""

import re
from decimal import Decimal
from typing import NamedTuple

import httpx
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines.operations.scaffold import project_files
from dds_pipelines.runs.dagster_names import LOCATION, slug
from dds_pipelines_tests.gateways.sources import datev_server, odata_server
from dds_pipelines_tests.gateways.sources.till_package import install_till
from dds_pipelines_tests.gateways.test_live import ASSET, LAUNCH
from dds_pipelines_tests.live import eventually, live_platform
from dds_pipelines_tests.sources.http.web_server import Reply

pytestmark = pytest.mark.services

YEARS = ("2023", "2024")
CHECKS = """query($key: AssetKeyInput!, $partition: String) {
    assetCheckExecutions(assetKey: $key, checkName: "matches_source", limit: 1,
        partition: $partition) { status } }"""


class Case(NamedTuple):
    """Its tenant has 1 in 2023 and 9.10 in 2024, until `spoil` makes 2024 unreadable."""

    gateway: dict
    table: str
    amount: str
    tenant: str
    spoil: object


def files(project, serve):
    project.write("data/a/2023/1.csv", "amount\n1\n")
    project.write("data/a/2024/1.csv", "amount;text\n4,05;x\n")
    pq.write_table(pa.table({"amount": [Decimal("3.00")]}), project.root / "data/a/2024/2.parquet")
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "amount", 2.05
    book.save(project.root / "data/a/2024/3.xlsx")
    table = {"files": "{tenant}/{year}/*", "sums": ["amount"]}
    gateway = {"source": {"kind": "files", "path": "data"}, "datasets": {"d": {"sales": table}}}
    return Case(
        gateway, "sales", "amount", "a", lambda: project.write("data/a/2024/3.xlsx", "half a file")
    )


def http(project, serve):
    answers = {"/a/2023": [{"net": 1}], "/a/2024": [{"net": Decimal("9.10")}]}
    answers["/years"] = [{"year": year} for year in YEARS]
    gateway = {
        "source": {"kind": "http", "url": serve(lambda request: answers[request.path]).url},
        "tenants": {"keys": ["a"]},
        "fiscal_years": {"request": {"path": "years", "field": "year"}},
        "datasets": {"d": {"bills": {"path": "{tenant}/{year}", "sums": ["net"]}}},
    }
    return Case(
        gateway, "bills", "net", "a", lambda: answers.update({"/a/2024": b'[{"net": 5}, {"ne'})
    )


def datevconnect(project, serve):
    datev = datev_server.Datev()
    datev.client("guid", 456, "Nord GmbH")
    for year, amount in zip(YEARS, ("1", "9.10"), strict=True):
        first = f"{year}-01-01"
        datev.year("guid", first, f"{year}-12-31", [datev_server.posting(1, first, 8, amount)])
    project.set_variables(DATEV_PASSWORD=datev_server.LOGIN["password"])
    source = {"kind": "datevconnect", "url": serve(datev).url + datev_server.BASE}
    source["auth"] = datev_server.LOGIN | {"password": "${DATEV_PASSWORD}"}
    fault = {"20240101/account-postings": Reply({"error": "DCO10007"}, 400)}
    return Case(
        {"source": source},
        "account-postings",
        "amount_debit",
        "1001-456",
        lambda: datev.faults.update(fault),
    )


def entries():
    pairs = zip(YEARS, ("1", "9.10"), strict=True)
    return [odata_server.entry(1, f"{year}-01-01", amount) for year, amount in pairs]


def business_central(project, serve):
    service = odata_server.BusinessCentral()
    service.url = serve(service).url
    service.company("Nord, Inc.", [f"{year}-01-01" for year in YEARS], rows := entries())
    login = {"kind": "oauth2", "client_id": "app", "client_secret": "secret-of-the-test"}
    login["token_url"] = f"{service.url}/token"
    gateway = {"source": {"kind": "business_central", "url": service.url, "auth": login}}
    return Case(
        gateway,
        "generalLedgerEntries",
        "debitAmount",
        "Nord, Inc.",
        lambda: rows[1].update(debitAmount="many"),
    )


def odata(project, serve):
    service = odata_server.BusinessCentral()
    service.url = serve(service).url
    service.sets["/generalLedgerEntries"] = entries()
    login = {"kind": "bearer", "token": "granted"}
    gateway = {
        "source": {"kind": "odata", "url": service.url, "auth": login},
        "tenants": {"single": "a"},
        "datasets": {"d": {"generalLedgerEntries": {"date_column": "postingDate"}}},
    }
    return Case(
        gateway,
        "generalLedgerEntries",
        "debitAmount",
        "a",
        lambda: setattr(service, "uncounted", 1),
    )


def till(project, serve):
    install_till(project.root / "site")
    project.write("tills/a/2023.log", "0001 1\n")
    project.write("tills/a/2024.log", "0001 9.10\n")
    gateway = {"source": {"kind": "till", "path": "tills"}}
    return Case(
        gateway, "receipts", "total", "a", lambda: project.write("tills/a/2024.log", "0001 many\n")
    )


class Watched:
    def __init__(self, platform, project, name, case):
        self.platform, self.project, self.name, self.case = platform, project, name, case
        self.partition = "2024|" + case.tenant.replace(",", "%2C")
        self.key = {"path": ["gateways", name, slug(case.table.replace("-", "- "))]}

    def asset(self):
        return self.platform.graphql(ASSET, key=self.key)["assetNodeOrError"]

    def partitions(self):
        return {d["name"]: d["partitionKeys"] for d in self.asset()["partitionKeysByDimension"]}

    def launch(self):
        selector = {"repositoryName": "__repository__", "repositoryLocationName": LOCATION}
        selector["jobName"] = f"gateway_{self.name}__tenant_year"
        tags = [{"key": "dagster/partition", "value": self.partition}]
        parameters = {"selector": selector, "executionMetadata": {"tags": tags}}
        return self.platform.graphql(LAUNCH, parameters=parameters)["launchRun"]["run"]["id"]

    def ended(self, run):
        query = "query($id: ID!) { runOrError(runId: $id) { ... on Run { status endTime } } }"
        eventually(lambda: self.platform.graphql(query, id=run)["runOrError"]["endTime"])
        return self.platform.graphql(query, id=run)["runOrError"]["status"]

    def check(self):
        found = self.platform.graphql(CHECKS, key=self.key, partition=self.partition)
        return [execution["status"] for execution in found["assetCheckExecutions"]]

    def staged(self):
        return self.project.sql(
            f'SELECT _tenant, _fiscal_year, sum("{self.case.amount}")'
            f' FROM {self.name}."{self.case.table}" GROUP BY 1, 2'
        )

    def health(self):
        page = httpx.get(f"{self.platform.url}/dds/", headers=self.platform.headers, timeout=60)
        return re.search(f'data-job="{self.name}"(.*?)(data-job=|$)', page.text, re.S)[1]


def test_each_connector_loads_a_partition_and_a_failure_keeps_it_and_shows(
    project, dds, serve, monkeypatch
):
    for path, text in project_files().items():
        if path.parts[0] != "config":
            project.write(path, text)
    kinds = (files, http, datevconnect, business_central, odata, till)
    cases = {kind.__name__: kind(project, serve) for kind in kinds}
    for number, (name, case) in enumerate(cases.items(), 1):
        own = {"source_id": number, "target": {"schema": name}, "retry": {"max_attempts": 1}}
        project.write(f"config/gateways/{name}.yaml", case.gateway | own)
    monkeypatch.syspath_prepend(project.root / "site")
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site"))

    with live_platform(project.root) as platform:
        gateways = [Watched(platform, project, *entry) for entry in cases.items()]
        for gateway in gateways:
            found = eventually(lambda g=gateway: all(g.partitions().values()) and g.partitions())
            assert found == {"fiscal_year": [*YEARS], "tenant": [gateway.partition[5:]]}

        for gateway, run in [(gateway, gateway.launch()) for gateway in gateways]:
            assert (gateway.ended(run), gateway.check()) == ("SUCCESS", ["SUCCEEDED"])
            assert gateway.staged() == [(gateway.case.tenant, 2024, Decimal("9.10"))]
            assert "note failed" not in gateway.health()
            gateway.case.spoil()

        # A run of Dagster's costs seconds, and fails in the same way for every connector.
        *others, last = gateways
        launched = last.launch()
        for gateway in others:
            assert dds("gateway", "run", gateway.name, "--year", "2024").code == 1
        assert last.ended(launched) == "FAILURE"
        for gateway in gateways:
            assert gateway.staged() == [(gateway.case.tenant, 2024, Decimal("9.10"))]
            assert "note failed" in gateway.health()
            eventually(lambda g=gateway: g.check() == ["FAILED"])
