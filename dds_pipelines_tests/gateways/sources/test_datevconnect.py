from datetime import date
from decimal import Decimal

import pytest

from dds_pipelines_tests.gateways.sources.datev_server import (
    BASE,
    INCOMPLETE,
    LOGIN,
    Datev,
    posting,
)
from dds_pipelines_tests.sources.http.web_server import Reply, to_json

NORTH, SOUTH = "0b7c5a1e-0000-4000-8000-000000000001", "0b7c5a1e-0000-4000-8000-000000000002"
POSTINGS = "account-postings"
ONLY_POSTINGS = {"datasets": {"accounting": {POSTINGS: {}}}}


@pytest.fixture
def datev(gateway, serve):
    datev = Datev()
    datev.server = serve(datev)
    datev.client(NORTH, "456", "Nord GmbH")
    datev.client(SOUTH, 457, "Süd KG")  # the number is a string or an integer
    datev.north = datev.year(
        NORTH, "2024-01-01", "2024-12-31", [posting(1, "2024-01-01", 850000, 5)]
    )
    datev.south = datev.year(
        SOUTH, "2024-01-01", "2024-12-31", [posting(2, "2024-05-01", 850000, 7)]
    )
    datev.source = {"kind": "datevconnect", "url": datev.server.url + BASE, "auth": LOGIN}
    datev.source |= {"page_size": 2, "max_attempts": 1}
    gateway.write(datev.source, **ONLY_POSTINGS)
    return datev


@pytest.mark.services
def test_the_whole_preset_stages_with_what_rows_leave_out_added(gateway, datev):
    link, quantity = 'BEDI "4711"', Decimal("123456789012.3456")
    nested = {"open_item_information": {"due": Decimal("1.10")}}
    entry = posting(
        1, "2024-01-01", 850000, 5, document_link=link, kost_quantity=quantity, **nested
    )
    datev.lists[f"{datev.north}/{POSTINGS}"] = [entry]
    datev.lists[f"{datev.north}/debitors"] = [{"id": "1", "banks": [{"iban": "DE02"}]}]
    datev.lists[f"{datev.north}/cost-systems"] = [{"id": 1}, {"id": 2}]
    datev.lists[f"{datev.north}/cost-systems/2/cost-centers"] = [{"id": n} for n in "abc"]
    datev.lists[f"{datev.north}/general-ledger-accounts"] = [{"id": n} for n in range(5)]
    gateway.write(datev.source)
    assert len(gateway.run("--tenant", "1001-456")) == 14
    assert gateway.warnings == 0
    columns = "date, document_link, kost_quantity, open_item_information, amount_credit"
    assert gateway.rows(POSTINGS, f"{columns}, _tenant, _fiscal_year") == [
        (date(2024, 1, 1), link, quantity, '{"due":1.10}', None, "1001-456", 2024)
    ]
    assert gateway.rows("debitors", "banks") == [('[{"iban":"DE02"}]',)]
    assert gateway.rows("cost-centers", "id, _parent_id") == [(n, "2") for n in "abc"]
    assert len(gateway.rows("general-ledger-accounts", "id")) == 5
    assert gateway.rows("clients", "number, name") == [("456", "Nord GmbH")]


@pytest.mark.parametrize("known_as", ["1001-457", "457", "Süd KG", SOUTH])
def test_a_tenant_is_chosen_as_its_users_know_it(gateway, datev, known_as):
    assert gateway.run("--tenant", known_as) == {(POSTINGS, "1001-457", 2024): "loaded"}


def test_the_inventory_downloads_no_postings(gateway, datev):
    result = gateway.dds("gateway", "inventory", "g", "--json")
    assert "1001-456" in result.out
    assert "Nord GmbH" in result.out
    assert {request.path.rsplit("/")[-1] for request in datev.server.requests} == {
        "clients",
        "fiscal-years",
    }


def test_ranges_take_each_posting_once_even_outside_the_year(gateway, datev):
    days = [date.fromordinal(date(2022, 12, 20).toordinal() + n) for n in range(400)]
    postings = [posting(n, str(day), 44000000, "-0.01") for n, day in enumerate(days)]
    datev.year(NORTH, "2023-01-01", "2023-12-31", postings)
    gateway.run("--year", "2023")
    assert gateway.rows(POSTINGS, "count(*), count(DISTINCT id)") == [(400, 400)]
    asked = [request.query for request in datev.server.requests if request.path.endswith(POSTINGS)]
    assert len(asked) == 12
    assert all("filter" in query for query in asked)
    assert gateway.warnings == 0


def test_two_short_years_share_a_slice_and_a_column_tells_them_apart(gateway, datev):
    datev.year(NORTH, "2025-01-01", "2025-03-31", [posting(1, "2025-03-31", 1, 1)])
    datev.year(NORTH, "2025-04-01", "2026-03-31", [posting(1, "2026-03-31", 1, 2)])
    assert gateway.run("--year", "2025") == {(POSTINGS, "1001-456", 2025): "loaded"}
    assert gateway.rows(POSTINGS, "_fiscal_year_id, amount_debit") == [
        ("20250101", 1),
        ("20250401", 2),
    ]


def test_postings_that_miss_their_balance_load_with_a_warning(gateway, datev):
    datev.lists[f"{datev.north}/accounting-sums-and-balances"][0] |= {
        "balance_debit_credit_identifier": "H"
    }
    assert set(gateway.run().values()) == {"loaded"}
    assert gateway.warnings == 1
    assert "850000 with 5.00 against -5.00" in gateway.log


def test_open_items_on_overlong_pages_arrive_once_with_fields_the_documents_lack(gateway, datev):
    numbers = [1, "2", "2", "2", "2", "2", "2", "2", 3, 4, 4]
    items = [{"id": n, "open_item_number": number} for n, number in enumerate(numbers)]
    items[0] |= {"balancing_type": "manual", "brand_new": True}
    datev.lists[f"{datev.north}/accounts-receivable"] = items
    gateway.write(datev.source)
    gateway.run("--dataset", "open_items")
    columns = "count(*), count(DISTINCT id), max(balancing_type), max(brand_new)"
    assert gateway.rows("accounts-receivable", columns) == [(11, 11, "manual", "true")]


@pytest.mark.services
def test_a_client_that_an_incomplete_list_lacks_fails_and_keeps_its_rows(gateway, datev):
    gateway.write(datev.source | {"page_size": 10}, **ONLY_POSTINGS)
    gateway.run()
    datev.lists["/clients"][1] = INCOMPLETE
    assert gateway.run(code=1) == {
        (POSTINGS, "1001-456", 2024): "unchanged",
        (POSTINGS, "1001-457", 2024): "failed",
    }
    assert "REW11041" in gateway.log
    assert "purge" not in gateway.log
    gateway.run("--tenant", "456")
    gateway.run("--truncate", "--yes", code=1)
    assert gateway.rows(POSTINGS, "_tenant") == [("1001-456",), ("1001-457",)]


@pytest.mark.parametrize("fault", ["not listed", "years refused"])
def test_years_in_a_data_path_that_does_not_answer_are_kept(gateway, datev, fault):
    datev.client("archive", 456, "Nord GmbH")
    datev.year("archive", "2020-01-01", "2020-12-31", [posting(9, "2020-01-01", 850000, 5)])
    gateway.run()
    if fault == "not listed":
        datev.lists["/clients"][2] = INCOMPLETE
    else:
        datev.faults["archive/fiscal-years"] = Reply(b"", 500)
    for _ in range(2):
        code = gateway.dds("gateway", "run", "g").code
        assert (gateway.rows(POSTINGS, "id"), code) == ([("1",), ("2",), ("9",)], 1)


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        (f"/20240101/{POSTINGS}", to_json([posting(9, "2024-01-05", 1, 1)] * 2)[:-9], "cut off"),
        (f"/20240101/{POSTINGS}", [INCOMPLETE], "REW11041"),
        (f"/20240101/{POSTINGS}", b"<ArrayOfAccountPosting/>", "XML"),
        ("", Reply({"error": "DCO10007", "request_id": "r-17"}, 400), "DCO10007 r-17"),
        (f"/20240101/{POSTINGS}", Reply(b"<html>No licence</html>", 403), "403"),
    ],
    ids=["truncated", "error among rows", "XML", "years refused", "error without JSON"],
)
def test_a_fault_of_one_client_keeps_its_rows_and_spares_the_others(
    gateway, datev, path, fault, message
):
    gateway.run()
    datev.faults[f"{NORTH}/fiscal-years{path}"] = fault
    datev.lists[f"{datev.south}/{POSTINGS}"][0]["id"] = 3
    gateway.run(code=1)
    assert message in gateway.log
    assert gateway.rows(POSTINGS, "id") == [("1",), ("3",)]


def test_a_notice_on_every_page_of_the_clients_does_not_keep_the_list_going(gateway, datev):
    datev.server.answer = lambda r: datev(r) + [INCOMPLETE] * r.path.endswith("/clients")
    assert (len(gateway.run()), gateway.warnings) == (2, 1)


def test_one_client_in_two_data_paths_is_not_staged_twice(gateway, datev):
    datev.client("copy", 456, "Nord GmbH")
    datev.year("copy", "2024-01-01", "2024-12-31", [posting(1, "2024-01-01", 850000, 5)])
    gateway.run(code=1)
    assert "Two clients have the numbers 1001-456" in gateway.log
    assert gateway.rows(POSTINGS, "_tenant") == [("1001-457",)]


def test_a_misspelt_table_is_a_config_fault(gateway):
    gateway.write({"kind": "datevconnect"}, datasets={"d": {"debtors": {}}})
    assert 'Did you mean "debitors"?' in gateway.faults()


@pytest.mark.parametrize("known_as", ["1001-456", "456"])
def test_a_chosen_client_whose_years_cannot_be_listed_fails(gateway, datev, known_as):
    gateway.run()
    datev.faults[f"{NORTH}/fiscal-years"] = Reply(b"", 500)
    assert gateway.run("--tenant", known_as, code=1) == {(POSTINGS, "1001-456", 2024): "failed"}
    assert "purge" not in gateway.log


def test_the_current_year_is_each_clients_own(gateway, datev, in_february_2025):
    datev.year(NORTH, "2025-01-01", "2025-12-31")
    datev.client("west", 458, "West AG")
    datev.year("west", "2024-07-01", "2025-06-30")
    assert {key[1:] for key in gateway.run("--year", "current")} == {
        ("1001-456", 2025),
        ("1001-458", 2024),
    }


def test_failed_slices_of_a_clients_own_current_year_are_found(gateway, datev, in_february_2025):
    datev.client("west", 458, "West AG")
    datev.year("west", "2024-07-01", "2025-06-30")
    datev.faults["west/fiscal-years/20240701/account-postings"] = Reply(b"", 500)
    gateway.run("--year", "current", code=1)
    datev.faults.clear()
    assert gateway.run("--year", "current", "--failed") == {(POSTINGS, "1001-458", 2024): "loaded"}


def test_a_client_that_failed_at_first_sight_is_later_chosen_by_its_number(gateway, datev):
    datev.faults[f"{NORTH}/fiscal-years"] = Reply(b"", 500)
    gateway.run(code=1)
    datev.faults.clear()
    assert gateway.run("--tenant", "456") == {(POSTINGS, "1001-456", 2024): "loaded"}
