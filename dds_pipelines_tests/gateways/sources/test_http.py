import threading
import time
from datetime import date
from decimal import Decimal

import pytest

from dds_pipelines_tests.sources.http.web_server import Reply

POSTINGS = {
    "path": "firms/{tenant}/postings",
    "query": {"from": "{year_start}", "to": "{year_end}"},
    "date_column": "day",
    "columns": {"id": "integer", "day": "date", "amount": "decimal", "vat": "decimal"},
}
SETTINGS = {
    "tenants": {"request": {"path": "firms", "key": "code", "name": "title"}},
    "fiscal_years": {"request": {"path": "firms/{tenant}/years", "field": "begins"}},
    "fiscal_year_start": "07-01",
}


class Ledgers:
    def __init__(self):
        self.faults = {}
        self.lists = {
            "/firms": [{"code": "a/1", "title": "North"}, {"code": 2, "title": "South"}],
            "/firms/a/1/years": [{"begins": "2023-07-01"}, {"begins": "2024-07-01"}],
            "/firms/2/years": [{"begins": "2024-07-01"}],
            "/firms/a/1/postings": [
                {"id": 1, "day": "2024-06-30", "amount": Decimal("12345678901234567.89")},
                {"id": 2, "day": "2024-07-01", "amount": Decimal("0.123456789012345678")},
            ],
            "/firms/2/postings": [{"id": 3, "day": "2025-01-01", "amount": 10}],
        }

    def __call__(self, request):
        rows, query = self.lists.get(request.path, []), request.query
        if "from" in query:
            rows = [row for row in rows if query["from"] <= row["day"] <= query["to"]]
        page = {"items": rows[int(query["offset"]) :][: int(query["limit"])]}
        return self.faults.get(request.path, page)


@pytest.fixture
def api(gateway, serve):
    books = Ledgers()
    books.server = serve(books)
    books.source = {"kind": "http", "url": books.server.url, "rows": "items", "max_attempts": 1}
    books.source["paging"] = {"kind": "offset"}
    gateway.write(books.source, datasets={"accounting": {"postings": POSTINGS}}, **SETTINGS)
    return books


def test_each_tenant_and_year_is_requested_and_staged_exactly(gateway, api):
    gateway.run()
    assert gateway.rows("postings", "id, amount::text, vat, _tenant, _fiscal_year") == [
        (1, "12345678901234567.89", None, "a/1", 2023),
        (2, "0.123456789012345678", None, "a/1", 2024),
        (3, "10", None, "2", 2024),
    ]
    assert gateway.rows("postings", "DISTINCT pg_typeof(vat)::text") == [("numeric",)]
    assert "/firms/a%2F1/postings?from=2023-07-01&to=2024-06-30&offset=0&limit=1000" in [
        request.target for request in api.server.requests
    ]


def test_a_tenant_is_chosen_by_name_and_only_its_rows_are_requested(gateway, api):
    assert gateway.run("--tenant", "South") == {("postings", "2", 2024): "loaded"}
    assert "/firms/a/1/postings" not in [request.path for request in api.server.requests]


def test_a_field_that_first_appears_late_is_added_and_reported(gateway, api):
    rows = [{"id": n, "day": "2025-01-01", "amount": 10} for n in range(6000)]
    last = {"id": 0, "day": "2025-01-01", "amount": Decimal("10.25"), "tags": [Decimal("1.10")]}
    api.lists["/firms/2/postings"] = [*rows, last]
    gateway.run("--tenant", "2")
    assert gateway.rows("postings", "sum(amount)::text, max(tags)") == [("60010.25", "[1.10]")]
    assert 'undeclared field "tags"' in gateway.log


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        ("postings", Reply({"items": [{"id": 1}] * 9}, missing_bytes=5), "cut off"),
        ("postings", {"items": [{"error": "E1"}]}, "E1"),
        ("postings", {"items": [{"id": 1}]}, "same page again"),
        ("years", Reply(b"", 403), "403"),
    ],
)
def test_a_faulty_answer_fails_its_tenant_and_keeps_the_old_rows(
    gateway, api, path, fault, message
):
    gateway.run()
    api.faults[f"/firms/2/{path}"] = fault
    outcomes = gateway.run(code=1)
    assert {tenant for (_, tenant, _), outcome in outcomes.items() if outcome == "failed"} == {"2"}
    assert message in gateway.log
    assert gateway.rows("postings", "id") == [(1,), (2,), (3,)]


def test_a_text_that_stands_for_no_value_is_refused_until_it_is_listed(gateway, api):
    api.lists["/firms/2/postings"][0]["vat"] = "n/a"
    gateway.run("--tenant", "2", code=1)
    assert "`missing`" in gateway.log
    tables = {"postings": POSTINGS | {"missing": ["n/a"]}}
    gateway.write(api.source, datasets={"accounting": tables}, **SETTINGS)
    gateway.run("--tenant", "2")
    assert gateway.rows("postings", "amount, vat") == [(10, None)]


def test_a_filter_that_the_server_ignores_does_not_double_rows(gateway, api):
    table = POSTINGS | {"query": {"unknown": "{year}"}}
    gateway.write(api.source, datasets={"accounting": {"postings": table}}, **SETTINGS)
    gateway.run("--tenant", "North", code=1)
    assert "outside the fiscal year" in gateway.log


def test_child_rows_are_requested_per_parent_and_share_its_slice(gateway, api):
    api.lists["/postings/1/lines"] = [{"text": "x"}, {"text": "y"}]
    api.lists["/postings/3/lines"] = [{"text": "z"}]
    lines = {
        "path": "postings/{parent.id}/lines",
        "parent": "postings",
        "columns": {"text": "text"},
    }
    tables = {"postings": POSTINGS, "lines": lines}
    gateway.write(api.source, datasets={"accounting": tables}, **SETTINGS)
    gateway.run()
    assert gateway.rows("lines", "text, _parent_id, _tenant, _fiscal_year") == [
        ("x", "1", "a/1", 2023),
        ("y", "1", "a/1", 2023),
        ("z", "3", "2", 2024),
    ]
    assert gateway.warnings == 0


def test_one_list_is_split_by_its_own_columns(gateway, api):
    api.lists["/all"] = [{"firm": 7, "day": "2024-01-01T00:00:00+01:00"}, {"firm": 8, "day": None}]
    table = {"path": "all", "date_column": "day", "columns": {"day": "date"}}
    gateway.write(api.source, tenants={"column": "firm"}, datasets={"d": {"all": table}})
    gateway.run()
    assert gateway.rows("all", "_tenant, day, _fiscal_year") == [
        ("7", date(2024, 1, 1), 2024),
        ("8", None, None),
    ]


def test_requests_that_cannot_be_filled_in_are_config_faults(gateway):
    tables = {"a": {"path": "{tenant}/{year}/{yaer}"}, "b": {"path": "x", "parent": "b"}}
    gateway.write({"kind": "http", "url": "http://127.0.0.1"}, datasets={"d": tables})
    faults = gateway.faults()
    for message in ("lists the tenants", "lists the years", 'mean "year"', "its own parent"):
        assert message in faults


def test_the_decimal_comma_of_strings_leaves_json_numbers_alone(gateway, api):
    api.lists["/all"] = [{"x": "1.234,5"}, {"x": Decimal("1.250")}, {"x": Decimal("-0.5")}]
    table = {"path": "all", "decimal": ",", "columns": {"x": "decimal"}}
    gateway.write(api.source, datasets={"d": {"all": table}})
    gateway.run()
    assert gateway.rows("all", "x::text") == [("-0.5",), ("1.250",), ("1234.5",)]


@pytest.mark.parametrize("columns", [{}, {"day": "timestamptz"}])
def test_local_midnight_does_not_fall_into_the_year_before(gateway, api, columns):
    api.lists["/all"] = [{"day": "2024-03-01T10:00:00Z"}, {"day": "2024-03-01T10:00:00+00:00"}]
    tables = {"d": {"all": {"path": "all", "date_column": "day", "columns": columns}}}
    gateway.write(api.source, datasets=tables)
    gateway.run()
    api.lists["/all"].append({"day": "2024-01-01T00:00:00+01:00"})
    gateway.run(code=1)
    assert "`timezone`" in gateway.log
    gateway.write(api.source, datasets=tables, timezone="Europe/Vienna")
    gateway.run()
    assert gateway.rows("all", "_fiscal_year") == [(2024,)] * 3


@pytest.mark.parametrize(("setting", "value"), [("year_column", 2024), ("period_column", 2024003)])
def test_an_ignored_filter_is_noticed_by_the_year_or_period_too(gateway, api, setting, value):
    api.lists["/all"] = [{"when": value}]
    api.lists["/years"] = [{"year": 2023}, {"year": 2024}]
    table = {"path": "all", "query": {"unknown": "{year}"}, setting: "when"}
    years = {"request": {"path": "years", "field": "year"}}
    gateway.write(api.source, fiscal_years=years, datasets={"d": {"all": table}})
    gateway.run(code=1)
    assert "outside the fiscal year" in gateway.log
    assert gateway.rows("all", "_fiscal_year") == [(2024,)]


def test_one_request_for_all_tenants_cannot_follow_their_own_year_starts(gateway, api):
    gateway.write(
        api.source,
        tenants={"column": "firm", "fiscal_year_starts": {"7": "07-01"}},
        fiscal_years={"first": 2024},
        datasets={"d": {"all": {"path": "all", "query": {"from": "{year_start}"}}}},
    )
    assert "`fiscal_year_starts`" in gateway.faults()


def test_a_json_number_may_stand_for_no_value_beside_a_decimal_comma(gateway, api):
    api.lists["/all"] = [{"x": Decimal("-999.9")}, {"x": Decimal("-999.95")}]
    table = {"path": "all", "decimal": ",", "missing": ["-999.9"], "columns": {"x": "decimal"}}
    gateway.write(api.source, datasets={"d": {"all": table}})
    gateway.run()
    assert gateway.rows("all", "x::text") == [("-999.95",), (None,)]


def test_years_before_a_raised_first_year_keep_their_rows(gateway, api):
    gateway.run()
    years = SETTINGS["fiscal_years"] | {"first": 2024}
    datasets = {"accounting": {"postings": POSTINGS}}
    gateway.write(api.source, datasets=datasets, **SETTINGS | {"fiscal_years": years})
    assert {year for *_, year in gateway.run()} == {2024}
    assert gateway.rows("postings", "id") == [(1,), (2,), (3,)]
    api.faults["/firms"] = Reply(b"", 403)
    assert {year for *_, year in gateway.run(code=1)} == {2024}


@pytest.mark.services
def test_slices_are_read_side_by_side_and_wait_together(gateway, serve):
    all_four, times = threading.Barrier(4, timeout=20), []

    def answer(request):
        times.append(time.monotonic())
        if len(times) <= 4:
            if all_four.wait() == 0:
                return Reply(b"", 429, {"Retry-After": "1"})
            time.sleep(0.5)
        return [{"id": 1, "firm": request.path[1:]}]

    table = {"path": "{tenant}", "key": "id", "columns": {"firm": "text"}}
    source = {"kind": "http", "url": serve(answer).url}
    gateway.write(source, tenants={"keys": list("abcdef")}, datasets={"d": {"t": table}})
    gateway.run()
    assert gateway.rows("t", "_tenant, firm") == [(key, key) for key in "abcdef"]
    assert min(times[4:]) - times[3] >= 1


def test_a_key_holds_within_its_tenant_and_drops_no_row_that_differs(gateway, serve):
    rows = [{"id": 1, "firm": "a"}, {"id": 1, "firm": "b"}, {"firm": "a", "id": 1}]
    source = {"kind": "http", "url": serve(lambda _: rows).url}
    table = {"path": "all", "key": "id", "columns": {"note": "text"}}
    gateway.write(source, tenants={"column": "firm"}, datasets={"d": {"t": table}})
    gateway.run()
    assert gateway.rows("t", "id, _tenant") == [("1", "a"), ("1", "b")]
    rows[2]["note"] = "another"
    gateway.run(code=1)
    assert "Two different rows have the same id and firm" in gateway.log
