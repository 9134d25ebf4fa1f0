from datetime import date, timedelta
from itertools import pairwise
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.gateways.sources.odata.business_central import fiscal_years
from dds_pipelines.gateways.sources.odata.connector import listing_of
from dds_pipelines_tests.gateways.sources.odata_server import BusinessCentral, entry

ENTRIES = "generalLedgerEntries"
AMOUNT = "123456789012345678.12345678901234567890"


@pytest.fixture
def service(gateway, serve):
    service = BusinessCentral()
    service.server = serve(service)
    service.url = service.server.url
    entries = [entry(0, "2024-03-31", AMOUNT, lastModifiedDateTime="0001-01-01T00:00:00Z")]
    entries += [entry(number, "2024-04-01") for number in range(1, 6)]
    service.north = service.company("Nord, Inc.", ["2023-04-01", "2024-04-01"], entries)
    service.south = service.company("Süd", ["2024-01-01"], [entry(9, "2024-12-31")])
    login = {"kind": "oauth2", "client_id": "app", "client_secret": "secret-of-the-test"}
    login["token_url"] = f"{service.url}/token"
    service.source = {"kind": "business_central", "url": service.url, "auth": login}
    gateway.write(service.source)
    return service


@pytest.mark.parametrize(
    "habits",
    [{}, {"numbers_as_strings": True}, {"link_key": "@nextLink", "relative_links": True}],
    ids=["plain", "IEEE754Compatible", "version 4.01"],
)
def test_companies_are_tenants_and_their_periods_give_the_years(gateway, service, habits):
    vars(service).update(habits)
    gateway.run()
    figures = '_tenant, _fiscal_year, count(*), sum("debitAmount")::text'
    assert gateway.rows(ENTRIES, figures, "GROUP BY 1, 2") == [
        ("Nord, Inc.", 2023, 1, AMOUNT),
        ("Nord, Inc.", 2024, 5, "5"),
        ("Süd", 2024, 1, "1"),
    ]
    assert gateway.warnings == 0
    pages = [r for r in service.server.requests if r.path.endswith(ENTRIES)]
    assert not any({"$top", "$skip"} & set(request.query) for request in pages)
    assert {(r.headers["Prefer"], r.headers["Data-Access-Intent"]) for r in pages} == {
        ("odata.maxpagesize=5000", "ReadOnly")
    }
    assert {r.headers["Accept"] for r in pages} == {"application/json;IEEE754Compatible=true"}
    assert not any(" or " in request.query["$filter"] for request in pages)


def test_blank_values_and_escapes_are_staged_as_sent(gateway, service):
    service.sets[f"{service.south}/{ENTRIES}"] = [entry(9, "0001-01-01", documentType="_x0020_")]
    service.sets[f"{service.south}/accounts"] = [{"id": str(UUID(int=0))}]
    gateway.run("--tenant", "Süd")
    assert gateway.rows(ENTRIES, '"postingDate", "documentType"') == [(date.min, "_x0020_")]
    assert gateway.rows("accounts", "id") == [(str(UUID(int=0)),)]


def test_a_filter_that_business_central_would_ignore_is_a_config_fault(gateway, service):
    table = {"filter": "lines/any(l: l/amount gt 0)"}
    gateway.write(service.source, datasets={"d": {ENTRIES: table}})
    assert "ignores a filter with any()" in gateway.faults()


def test_a_filter_with_or_cannot_widen_the_fiscal_year():
    listing = listing_of("entries", "a eq 1\nOR a eq 2", "day ge 2024-01-01")
    assert listing.query == {"$filter": "(a eq 1\nOR a eq 2) and day ge 2024-01-01"}


def test_the_current_year_is_each_companys_own(gateway, service, in_february_2025):
    loaded = gateway.run("--year", "current", "--dataset", "accounting")
    assert set(loaded) == {(ENTRIES, "Nord, Inc.", 2024)}


def test_types_come_from_the_metadata(gateway, service, project):
    service.sets[f"{service.north}/accounts"] = [
        {
            "number": "0800",
            "address": {"city": "Graz"},
            "share": "INF",
            "picture@odata.mediaEtag": "1",
        }
    ]
    gateway.run()
    types = project.sql(
        "SELECT table_name,"
        " string_agg(column_name || ' ' || udt_name, ', ' ORDER BY ordinal_position)"
        " FROM information_schema.columns WHERE table_schema = 'staging'"
        " AND column_name !~ '^(_|Daten)' GROUP BY 1"
    )
    assert dict(types)["accounts"] == "id text, number text, address text, tags text, share float8"
    assert dict(types)[ENTRIES] == (
        "entryNumber int8, postingDate date, documentType text, creditAmount numeric, "
        "debitAmount numeric, lastModifiedDateTime timestamptz"
    )
    assert gateway.rows("accounts", "number, address") == [("0800", '{"city":"Graz"}')]


def test_entries_outside_all_periods_get_a_slice_of_their_own(gateway, service):
    entries = service.sets[f"{service.south}/{ENTRIES}"]
    entries += [entry(10, "0001-01-01"), entry(11, "2025-01-01")]
    gateway.run()
    assert gateway.rows(ENTRIES, '"entryNumber"', "WHERE _fiscal_year IS NULL") == [(10,), (11,)]
    del entries[1:]
    gateway.run()
    assert gateway.rows(ENTRIES, "*", "WHERE _fiscal_year IS NULL") == []


@pytest.mark.parametrize(
    ("habits", "message"),
    [({"uncounted": 1}, "$count gave"), ({"ignores_filters": True}, "outside the fiscal year")],
)
def test_rows_that_cannot_be_right_leave_the_old_ones(gateway, service, habits, message):
    gateway.run()
    before = gateway.rows(ENTRIES, '"entryNumber", _fiscal_year')
    vars(service).update(habits)
    gateway.run("--tenant", "Nord, Inc.", "--dataset", "accounting", code=1)
    assert message in gateway.log
    assert gateway.rows(ENTRIES, '"entryNumber", _fiscal_year') == before


def test_a_nested_list_that_is_cut_short_fails(gateway, service):
    service.sets[f"{service.north}/accounts"] = [{"tags": ["a"], "tags@odata.nextLink": "more"}]
    gateway.run(code=1)
    assert 'nested list "tags"' in gateway.log


def test_one_company_that_fails_keeps_its_rows_and_spares_the_others(gateway, service):
    gateway.run()
    service.sets[f"{service.north}/accountingPeriods"] = None
    service.sets[f"{service.south}/{ENTRIES}"].append(entry(10, "2024-01-01"))
    gateway.run(code=1)
    assert "Internal_CompanyNotFound" in gateway.log
    assert len(gateway.rows(ENTRIES, "_tenant")) == 8


def test_any_service_is_read_by_entity_set_and_split_by_its_rows(gateway, service):
    days = ["2020-01-01", "2023-12-31", "2024-01-01"]
    service.sets[f"/{ENTRIES}"] = [entry(1, day, documentType="A") for day in days]
    table = {"date_column": "postingDate", "filter": "postingDate ge 2021-01-01"}
    login = {"kind": "bearer", "token": "granted"}
    gateway.write(
        service.source | {"kind": "odata", "auth": login},
        tenants={"column": "documentType"},
        datasets={"d": {ENTRIES: table, "company": {"shared": True}}},
    )
    gateway.run(code=1)
    assert 'no entity set "company". Did you mean "companies"?' in gateway.log
    assert gateway.rows(ENTRIES, "_tenant, _fiscal_year") == [("A", 2023), ("A", 2024)]


def test_sets_within_a_company_have_their_metadata_at_the_root(gateway, service):
    login = {"kind": "bearer", "token": "granted"}
    source = {"kind": "odata", "url": service.url + service.south, "auth": login}
    gateway.write(source, datasets={"d": {ENTRIES: {}}})
    gateway.run()
    assert gateway.rows(ENTRIES, '"entryNumber"') == [(9,)]


def invoice(name, day, *amounts):
    tags = [{"id": "area", "code": name}]
    lines = [
        {"id": f"{name}{n}", "netAmount": amount, "dimensionSetLines": tags}
        for n, amount in enumerate(amounts)
    ]
    return {"id": name, "postingDate": day, "salesInvoiceLines": lines, "dimensionSetLines": tags}


@pytest.mark.services
def test_lines_come_through_their_parents_and_take_their_year(gateway, service):
    invoices = [invoice("a", "2024-03-31", 1, 2, 3, 4, 5), invoice("b", "2024-04-01", 6)]
    service.sets[f"{service.north}/salesInvoices"] = [*invoices, invoice("c", "2024-04-02")]
    tables = {"salesInvoices": {"date_column": "postingDate"}, "salesInvoiceLines": {}}
    gateway.write(service.source, datasets={"sales": tables})
    gateway.run(code=1)
    assert "name those under `parent`" in gateway.log
    tables["salesInvoiceLines"] = {"parent": "salesInvoices"}
    tables["dimensionSetLines"] = {"parent": "salesInvoices"}
    tables["lineDimensions"] = {"parent": "salesInvoiceLines", "table": "dimensionSetLines"}
    gateway.write(service.source, datasets={"sales": tables})
    gateway.run()
    figures = '_parent_id, _fiscal_year, sum("netAmount")'
    assert gateway.rows("salesInvoiceLines", figures, "GROUP BY 1, 2") == [
        ("a", 2023, 15),
        ("b", 2024, 6),
    ]
    assert gateway.rows("dimensionSetLines", "_parent_id") == [("a",), ("b",), ("c",)]
    assert gateway.rows("lineDimensions", "_parent_id, _fiscal_year")[4:] == [
        ("a4", 2023),
        ("b0", 2024),
    ]
    invoices[0]["salesInvoiceLines"][4]["netAmount"] = 50
    gateway.run()
    assert "0 added, 1 changed, 0 removed" in gateway.log
    service.ignores_filters = True
    gateway.write(
        service.source, datasets={"a": {"salesInvoices": tables.pop("salesInvoices")}, "b": tables}
    )
    gateway.run("--dataset", "b", code=1)
    assert "outside the fiscal year" in gateway.log


def test_without_accounting_periods_the_configured_start_gives_the_years(gateway, service):
    service.metadata = service.metadata.replace(b'"accountingPeriods"', b'"other"')
    service.sets[f"{service.south}/{ENTRIES}"].append(entry(10, "0001-01-01"))
    service.sets[f"{service.south}/accountingPeriods"] = None
    gateway.write(
        service.source,
        fiscal_year_start="07-01",
        tenants={"fiscal_year_starts": {"Nord, Inc.": "04-01"}},
    )
    gateway.run()
    assert gateway.rows(ENTRIES, "_tenant, _fiscal_year, count(*)", "GROUP BY 1, 2") == [
        ("Nord, Inc.", 2023, 1),
        ("Nord, Inc.", 2024, 5),
        ("Süd", 2024, 1),
        ("Süd", None, 1),
    ]


def test_count_of_dataverse_is_a_lower_bound_only_at_its_cap(gateway, service, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.sources.odata.connector._DATAVERSE_CAPS", (3,))
    service.metadata = service.metadata.replace(b"Microsoft.NAV", b"Microsoft.Dynamics.CRM")
    service.sets[f"/{ENTRIES}"] = [entry(number, "2024-01-01") for number in range(5)]
    source = service.source | {"kind": "odata", "auth": {"kind": "bearer", "token": "granted"}}
    table = {"table": ENTRIES, "exclude_columns": ["debitAmount"]}
    gateway.write(source, datasets={"d": {"entries": table}})
    service.most_counted = 3
    gateway.run()
    assert len(gateway.rows("entries", '"entryNumber"')) == 5
    selects = {request.query.get("$select") for request in service.server.requests} - {None}
    assert selects == {"entryNumber,postingDate,documentType,creditAmount,lastModifiedDateTime"}
    service.most_counted = 4
    gateway.run(code=1)
    assert "5 rows arrived, but $count gave 4" in gateway.log


@given(st.lists(st.dates(date(2015, 1, 1), date(2025, 1, 1)), min_size=1, max_size=6))
def test_fiscal_years_tile_time_and_each_start_lies_in_the_year_named_after_it(starts):
    years = fiscal_years(starts)
    assert all(earlier.end == later.start for earlier, later in pairwise(years.values()))
    assert all(years[start.year].start <= start < years[start.year].end for start in starts)
    assert years[max(years)].end - max(starts) in (timedelta(365), timedelta(366))
