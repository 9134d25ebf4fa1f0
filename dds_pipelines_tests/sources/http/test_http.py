import gzip
import json
import ssl
import time
from datetime import date
from decimal import Decimal
from email.utils import formatdate
from pathlib import Path

import httpx
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dds_pipelines.core.errors import BadData, Cancelled, DdsError, Unreachable
from dds_pipelines.sources.http.client import Api, retry_after
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import Listing, Server
from dds_pipelines.sources.json import stream as json_stream
from dds_pipelines.sources.json.batches import JsonBatches
from dds_pipelines.sources.json.records import Cutter
from dds_pipelines.sources.json.stream import JsonRows
from dds_pipelines.sources.json.values import json_of
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines_tests.sources.http.web_server import Reply, to_json

BEARER = {"kind": "bearer", "token": "token-of-the-test"}
ROWS = [{"id": number} for number in range(299)]


def ids(server, listing=None, **settings):
    api = Api(Server(url=server.url, **{"backoff_seconds": 0.001} | settings), Path())
    pages = Pages(api, Listing(path="rows", **listing or {}))
    try:
        return [int(row["id"]) for rows in pages for row in rows]
    finally:
        api.close()


def in_turn(*replies):
    left = iter(replies)
    return lambda _: next(left)


def test_a_short_page_is_not_the_last(serve):
    def answer(request):
        start = int(request.query["offset"])
        return ROWS[start : start + (99 if start == 100 else 100)]

    server = serve(answer)
    assert ids(server, {"paging": {"kind": "offset", "size": 100}}) == list(range(299))
    assert [request.query["offset"] for request in server.requests] == ["0", "100", "199", "299"]


def test_pages_by_number(serve):
    server = serve(lambda request: ROWS[(int(request.query["page"]) - 1) * 200 :][:200])
    assert len(ids(server, {"paging": {"kind": "page"}})) == 299


@pytest.mark.parametrize("rows", [ROWS, ROWS[:5]])
def test_pages_that_are_counted_from_zero_do_not_lose_the_first(serve, rows):
    server = serve(lambda request: rows[int(request.query["page"]) * 100 :][:100])
    with pytest.raises(BadData, match="first` to 0"):
        ids(server, {"paging": {"kind": "page"}})
    assert len(ids(server, {"paging": {"kind": "page", "first": 0}})) == len(rows)


@pytest.mark.parametrize(
    "zero", [[], ROWS[:100], ROWS[200:], ROWS, {"error": "No such page"}, Reply({}, status=404)]
)
def test_pages_that_are_counted_from_one_may_answer_page_zero_in_many_ways(serve, zero):
    pages = {"0": zero, "1": ROWS[:100], "2": ROWS[100:200], "3": ROWS[200:], "4": []}
    server = serve(lambda request: pages[request.query["page"]])
    assert ids(server, {"paging": {"kind": "page"}}) == list(range(299))


def test_a_servers_own_words_count_as_data(serve):
    with pytest.raises(Unreachable, match="4711") as refusal:
        ids(serve(lambda _: Reply({"message": "Invoice 4711 is locked"}, status=409)))
    assert refusal.value.shows_data


def test_a_cursor_is_followed_past_an_empty_page(serve):
    pages = {None: (ROWS[:1], "a b+"), "a b+": ([], 7), "7": (ROWS[1:2], None)}

    def answer(request):
        rows, cursor = pages[request.query.get("cursor")]
        return {"data": {"items": rows}, "meta": {"next": cursor, "total": 2}}

    paging = {"kind": "cursor", "field": "meta.next"}
    assert ids(serve(answer), {"rows": "data.items", "paging": paging, "total": "meta.total"}) == [
        0,
        1,
    ]


def test_a_link_header_is_followed_by_default_and_unchanged(serve):
    link = {"Link": "<rows?$skiptoken=a%2Cb%20c&x='1'>; rel=next"}
    server = serve(in_turn(Reply(ROWS[:1], headers=link), ROWS[1:2]))
    assert ids(server) == [0, 1]
    assert server.requests[1].target == "/rows?$skiptoken=a%2Cb%20c&x='1'"


LINKED = {"rows": "value", "paging": {"kind": "link", "field": "next"}}


@pytest.mark.parametrize(
    ("reply", "listing", "message"),
    [
        (Reply(ROWS, missing_bytes=10), {}, "was cut off"),
        (to_json(ROWS)[:-1], {}, "cut off or broken"),
        (to_json(ROWS)[:-20], {}, "cut off or broken"),
        (
            Reply(gzip.compress(to_json(ROWS))[:-30], headers={"Content-Encoding": "gzip"}),
            {},
            "cut off",
        ),
        (b'{"value": [{"id": 1}], "next', LINKED, "cut off or broken"),
        (to_json(ROWS) * 2, {}, "cut off or broken"),
        (b"", {}, "an empty body"),
        (b"<html>Log in</html>", {}, "XML or HTML"),
        (b'[{"id": "\xe6"}]', {}, "not UTF-8"),
        ([1, 2], {}, "not all objects"),
        ([{"id": 1}, None, {"id": 2}], {}, "not all objects"),
        (b'[{"id": 1} {"id": 2}]', {}, "cut off or broken"),
        (b'[{"id": 01}]', {}, "cut off or broken"),
        (b'[{"id": [1}]]', {}, "cut off or broken"),
        ([*ROWS, {"error": "E7", "error_description": "Disk gone"}], {}, "E7 Disk gone"),
        ({"value": ROWS, "error": {"code": "E7", "message": "Gone"}}, LINKED, "E7 Gone"),
        ({"items": ROWS}, LINKED, "no list where `rows` points.*items"),
        ({"value": ROWS, "next": "rows?page=2"}, LINKED, "repeats a link"),
        ({"value": ROWS, "meta": {"next_page": 2}}, LINKED, 'more pages, by its "meta.next_page"'),
        ({"value": ROWS, "pageInfo": {"hasNextPage": True}}, LINKED, "pageInfo.hasNextPage"),
        ({"value": ROWS, "nextRecordsUrl": "rows/2"}, LINKED, "nextRecordsUrl"),
        ({"value": ROWS, "continuationToken": "x"}, LINKED, "continuationToken"),
        ({"value": ROWS, "last": False}, LINKED, 'more pages, by its "last"'),
        ({"value": ROWS, "total_pages": 2}, {"rows": "value"}, "total_pages"),
        ({"value": ROWS, "totalCount": 300}, {"rows": "value"}, "totalCount"),
        (Reply({"value": ROWS}, headers={"Link": "<more>; rel=next"}), LINKED, "Link header"),
        ({"value": ROWS, "count": 300}, LINKED | {"total": "count"}, "299 rows.*is 300"),
        (ROWS, {"paging": {"kind": "offset"}}, "same page again"),
        (ROWS, {"paging": {"kind": "offset", "size": 50}, "key": "id"}, "same page again"),
        (Reply({"error": "DCO10007"}, 400), {}, "400 Bad Request: DCO10007"),
        (Reply(b"<html>", 403), {}, "403 Forbidden. Check `auth`"),
        (Reply(b"", 500), {}, "500"),
        (Reply(b"", 429, {"Retry-After": "86400"}), {}, "`max_wait_seconds`"),
        (Reply(b"", 302, {"Location": "rows"}), {}, "redirects more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_list_that_may_be_incomplete_fails(serve, reply, listing, message):
    with pytest.raises(DdsError, match=message):
        ids(serve(lambda _: reply), listing)


def test_a_page_that_says_it_is_the_last_may_name_a_next_offset(serve):
    reply = {"value": ROWS, "next_offset": 299, "has_more": False}
    assert len(ids(serve(lambda _: reply), {"rows": "value"})) == len(ROWS)


@pytest.mark.parametrize("way", ["redirect", "link"])
def test_nothing_is_sent_to_another_origin(serve, way):
    other = serve(lambda _: {"value": []})
    replies = {
        "redirect": Reply(b"", 307, {"Location": other.url}),
        "link": {"value": [], "next": other.url},
    }
    with pytest.raises(BadData, match="another origin"):
        ids(serve(lambda _: replies[way]), LINKED, auth=BEARER)
    assert other.requests == []


def test_a_redirect_within_the_origin_keeps_the_login(serve):
    server = serve(in_turn(Reply(b"", 301, {"Location": "/v2/rows"}), ROWS[:1]))
    assert ids(server, auth={"kind": "basic", "username": "ø", "password": "pass"}) == [0]
    assert server.requests[1].headers["Authorization"] == "Basic w7g6cGFzcw=="


def test_secrets_stay_out_of_messages(serve):
    server = serve(lambda request: Reply({"message": request.target + BEARER["token"]}, 400))
    with pytest.raises(Unreachable) as refusal:
        ids(server, auth=BEARER, query={"key": "key-of-the-test"})
    assert server.requests[0].query == {"key": "key-of-the-test"}
    assert "of-the-test" not in str(refusal.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "http://erp.example.org", "auth": BEARER},
        {"url": "https://user:word@erp.example.org"},
        {"url": "erp.example.org"},
        {"url": "https://erp.example.org", "headers": {"X-Key": "a\r\nHost: b"}},
    ],
)
def test_unsafe_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        Server(**settings)


@pytest.mark.parametrize(("lifetime", "refusals"), [(3600, 2), (0, 0)])
def test_a_token_is_renewed_in_mid_paging(serve, lifetime, refusals):
    issued, used, refused = [], set(), []

    def issue(request):
        issued.append(request.form)
        return {"access_token": f"token-{len(issued)}", "expires_in": str(lifetime)}

    def answer(request):  # each token is good for one page
        if request.headers["Authorization"] in used:
            refused.append(request)
            return Reply(b"", 401)
        used.add(request.headers["Authorization"])
        return ROWS[int(request.query["offset"]) :][:200]

    login = {"kind": "oauth2", "client_id": "app", "client_secret": "secret-word", "scope": "all"}
    login["token_url"] = serve(issue).url
    assert len(ids(serve(answer), {"paging": {"kind": "offset"}}, auth=login)) == 299
    assert (len(issued), len(refused)) == (3, refusals)
    assert issued[0] == {
        "grant_type": "client_credentials",
        "client_id": "app",
        "client_secret": "secret-word",
        "scope": "all",
    }


def test_passing_failures_are_retried_after_the_pause_asked_for(serve, monkeypatch):
    pauses = []
    monkeypatch.setattr(Api, "_pause", lambda _, seconds: pauses.append(seconds))
    busy = [Reply(b"", 503, {"Retry-After": "42"}), Reply(b"", 429), Reply(b"", 408)]
    assert ids(serve(in_turn(*busy, ROWS[:1])), backoff_seconds=1) == [0]
    assert pauses[0] == 42
    assert 1 <= pauses[1] <= 2 <= pauses[2] <= 4


def test_retry_after_may_be_a_date():
    response = httpx.Response(503, headers={"Retry-After": formatdate(1030, usegmt=True)})
    assert retry_after(response, now=1000) == 30


@pytest.mark.parametrize(
    ("offers", "message"),
    [
        ("Negotiate, NTLM", "Windows login .* basic, bearer or oauth2"),
        ('Negotiate, Basic realm="x"', "Check `auth`"),
    ],
)
def test_a_server_that_takes_only_a_windows_login_is_named(serve, offers, message):
    with pytest.raises(Unreachable, match=message):
        ids(serve(lambda _: Reply(b"", 401, {"WWW-Authenticate": offers})))


def test_a_wait_can_be_cancelled(serve):
    server = serve(lambda _: Reply(b"", 429, {"Retry-After": "500"}))

    def check_cancelled():
        if server.requests:
            raise Cancelled

    api = Api(Server(url=server.url), Path(), check_cancelled=check_cancelled)
    with pytest.raises(Cancelled):
        list(Pages(api, Listing(path="rows")))


def test_a_silent_server_times_out(serve):
    server = serve(lambda _: time.sleep(1))
    with pytest.raises(Unreachable, match="timed out"):
        ids(server, timeout_seconds=0.1)
    assert len(server.requests) <= 2


def test_a_private_certificate_needs_the_ca_file(serve, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(lambda _: ROWS[:1], tls)
    with pytest.raises(Unreachable, match="`ca_file`"):
        ids(server)
    assert ids(server, ca_file=str(tmp_path / "ca.pem")) == [0]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text('a{}[],":\\ø '),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), max_size=8),
    VALUES,
    st.integers(1, 60),
    st.sampled_from([None, 1]),
    st.data(),
)
def test_rows_are_the_same_however_the_body_is_chunked(rows, extra, size, indent, data):
    document = {"before": extra, "data": {"rows": rows, "after": [{"a": 1}, {"a": 2}]}, "n": 10.5}
    body = json.dumps(document, indent=indent, ensure_ascii=False).encode()

    def read(body):
        chunks = [body[start : start + size] for start in range(0, len(body), size)]
        stream = JsonRows(chunks, "data.rows", "the test")
        return [row for some in stream for row in some], stream.envelope

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_READ_BYTES", size)
        found, envelope = read(body)
        with pytest.raises(BadData):
            read(body[: data.draw(st.integers(0, len(body) - 1))])
    del document["data"]["rows"]
    assert json.loads(json_of([found, envelope])) == [rows, document]


def batches_of(rows, *columns):
    reader = JsonBatches("rows", columns, Notation(decimal=".", exact_text=True))
    batches = list(reader.read(JsonRows([to_json(rows)], None, "rows")))
    return [row for batch in batches for row in batch.to_pylist()], reader


def test_values_arrive_exactly_and_undeclared_fields_as_text():
    amount = Decimal("12345678901234567.890")
    rows = [
        {
            "amount": amount,
            "day": "2024-01-01T00:00:00+01:00",
            "more": {"x": [Decimal("9.10"), "1"]},
        },
        {"amount": "1.234", "new": 10, "flag": True, "text": "a\0\ud83d"},
        {"new": Decimal("10.25"), "flag": "no", "text": " ", "more": "\0"},
    ]
    columns = [Column("amount", "decimal"), Column("day", "date"), Column("more", "json")]
    found, reader = batches_of(rows, *columns, Column("absent", "integer"))
    assert {name: [row[name] for row in found] for name in found[0]} == {
        "amount": [str(amount), "1.234", None],
        "day": [date(2024, 1, 1), None, None],
        "more": ['{"x":[9.10,"1"]}', None, '""'],
        "absent": [None, None, None],
        "new": [None, "10", "10.25"],
        "flag": [None, "true", "no"],
        "text": [None, "a", " "],
    }
    assert reader.repaired_values == 2


NAMES = st.sampled_from(["a", "ø", 'b"', "c\n", ""])
TEXTS = st.text('an{]",\\/u0 \n\tø😀', max_size=6)


@given(
    st.lists(st.lists(st.dictionaries(NAMES, VALUES | TEXTS), max_size=3), max_size=4),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.sampled_from(["", '{"a": NaN}']),
)
def test_cells_are_what_the_standard_library_reads(pages, indent, escaped, lenient):
    def formatted(value, name):
        if value is None or (isinstance(value, str) and name != "a"):
            return value
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    def body(rows):
        objects = [json.dumps(row, indent=indent, ensure_ascii=escaped) for row in rows]
        return f"[{','.join(filter(None, [*objects, lenient]))}]".encode()

    cutter, bodies = Cutter(), list(map(body, pages))
    reader = JsonBatches("rows", [Column("a", "json")], Notation(exact_text=True))
    lists = (rows for body in bodies for rows in JsonRows([body], None, "rows", cutter))
    found = [row for batch in reader.read(lists) for row in batch.to_pylist()]
    sent = [row for body in bodies for row in json.loads(body)]
    names = dict.fromkeys(["a", *(name for row in sent for name in row)])
    assert list(reader.columns) == list(names)
    assert found == [{name: formatted(row.get(name), name) for name in names} for row in sent]


def test_rows_that_pages_repeat_are_taken_once_with_or_without_their_key(serve):
    first, second = [{"id": 1, "k": 7}, {"id": 2}], [{"id": 1, "k": "7"}, {"id": 2}, {"id": 3}]
    server = serve(in_turn(first, second, []))
    assert ids(server, {"paging": {"kind": "page", "first": 1}, "key": "k"}) == [1, 2, 3]


def test_a_value_that_does_not_fit_its_type_is_named():
    with pytest.raises(BadData, match=r'row 2, field "n": "10\.25" is not a whole number'):
        batches_of([{"n": 10}, {"n": Decimal("10.25")}], Column("n", "integer"))


def test_a_server_that_is_down_is_waited_for_once_not_once_per_request(serve):
    server = serve(lambda _: Reply(b"", 502))
    api = Api(Server(url=server.url, backoff_seconds=0.001), Path())
    for _ in range(3):
        with pytest.raises(Unreachable, match="502"):
            list(Pages(api, Listing(path="rows")))
    assert len(server.requests) == 6 + 1 + 1


def test_a_last_page_may_say_that_it_is_the_last(serve):
    ends = {"last": True, "has_more": "false", "next": None, "totalPages": 1, "totalCount": 299}
    assert len(ids(serve(lambda _: {"value": ROWS} | ends), {"rows": "value"})) == 299


def test_a_login_for_this_machine_does_not_go_to_the_environments_proxy(serve, monkeypatch):
    proxy = serve(lambda _: ROWS)
    issuer = serve(lambda _: {"access_token": "token-of-the-test"})
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    login = {"kind": "oauth2", "client_id": "app", "client_secret": "secret-of-the-test"}
    assert len(ids(serve(lambda _: ROWS), auth=login | {"token_url": issuer.url})) == 299
    assert proxy.requests == []
