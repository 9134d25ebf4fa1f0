"""`dds gateway verify`, as a user meets it."""

import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from dds_pipelines.gateways.flow import find_gateway
from dds_pipelines.gateways.run import Runner
from dds_pipelines.runs.worker import Worker


@pytest.mark.services
def test_it_names_each_row_that_differs_and_the_next_run_mends_those_slices(erp, verify, unnoticed):
    assert [change for *_, change, _ in verify()] == ["missing"] * 5
    assert erp.project.sql("SELECT to_regnamespace('staging')") == [(None,)]
    erp.run()
    assert verify() == []
    assert erp.health()["state"] == "ok"

    # Counts and sums stay as they were, and the source's row versions too.
    unnoticed("""UPDATE staging.postings SET note = '' WHERE id = 2;
        UPDATE staging.postings SET id = 7 WHERE id = 4""")
    before = erp.staged("postings::text")
    assert erp.loaded() == set()
    row = {"tenant": "b", "day": "2023-05-01", "amount": "40.00", "note": "four"}
    assert verify() == [
        ("a", 2024, {"id": "2"}, "changed", {"note": ("two", "")}),
        ("b", 2023, {"id": "4"}, "missing", {n: (v, None) for n, v in (row | {"id": "4"}).items()}),
        ("b", 2023, {"id": "7"}, "extra", {n: (None, v) for n, v in (row | {"id": "7"}).items()}),
    ]
    assert erp.staged("postings::text") == before
    assert verify("--tenant", "a", "--year", "2023") == []
    assert verify("--year", "1999") == []
    assert "Neither source nor staging has rows of the fiscal year 1999" in verify.result.err
    assert erp.troubles("--cached") == {("a", 2024): "outdated", ("b", 2023): "outdated"}

    text = erp.dds("gateway", "verify", "erp", "--tenant", "a")
    assert 'tenant a, year 2024: postings, key 2, note "" to two\n' in text.out
    health = erp.health()
    assert health["state"] == "failed"
    assert "1 difference in 1 slice of postings" in str(health)
    assert "two" not in str(health) + text.err
    assert erp.loaded() == {("a", 2024), ("b", 2023)}
    assert erp.health()["state"] == "ok"
    assert verify() == []


def test_values_that_swap_their_rows_are_found(erp, verify):
    erp.run()
    erp.sql("""UPDATE postings SET amount = 15.40 - amount WHERE id IN (2, 3);
        UPDATE postings SET note = CASE id WHEN 2 THEN 'three' ELSE 'two' END WHERE id IN (2, 3)""")
    assert [(key, list(columns)) for *_, key, _, columns in verify()] == [
        ({"id": "2"}, ["amount", "note"]),
        ({"id": "3"}, ["amount", "note"]),
    ]


def test_without_a_key_it_lists_the_rows_that_only_one_side_has(source, verify):
    source.sql("""CREATE TABLE postings (a text, b text);
        INSERT INTO postings VALUES ('x', 'y'), ('x', 'y'), ('p', NULL)""")
    source.configure({"postings": {}}, tenants=None)
    source.run()
    source.sql("""INSERT INTO postings VALUES ('x', 'y'), ('x', 'y');
        UPDATE postings SET a = b, b = a WHERE a = 'p'""")
    assert sorted((d[2:] for d in verify()), key=str) == [
        ({}, "extra", {"a": (None, "p")}),
        ({}, "missing", {"a": ("x", None), "b": ("y", None)}),
        ({}, "missing", {"a": ("x", None), "b": ("y", None)}),
        ({}, "missing", {"b": ("p", None)}),
    ]


def test_columns_that_changed_since_the_load_are_compared_and_staging_is_not_altered(erp, verify):
    erp.run()
    types = erp.types()
    erp.sql("ALTER TABLE postings ALTER amount TYPE numeric(14,4), ADD extra integer")
    assert verify() == []
    erp.sql("UPDATE postings SET amount = 10.0001, extra = 3 WHERE id = 1")
    changed = {"amount": ("10.0001", "10.0000"), "extra": ("3", None)}
    assert verify() == [("a", 2023, {"id": "1"}, "changed", changed)]
    erp.sql("ALTER TABLE postings ALTER id TYPE text")
    assert verify() == [("a", 2023, {"id": "1"}, "changed", changed)]
    assert erp.types() == types


def test_what_cannot_be_read_is_never_equal(erp, tmp_path):
    erp.sql("CREATE VIEW shares AS SELECT id, tenant, 100 / amount AS share FROM postings")
    erp.configure({"postings": {"date_column": "day"}, "shares": {}})
    erp.run()
    erp.sql("UPDATE postings SET amount = 0 WHERE id = 5")
    result = erp.dds("gateway", "verify", "erp", "--json", "--report", tmp_path / "r.html")
    assert (result.code, result.json["equal"], result.json["errors"]) == (1, False, 1)
    assert [d["table"] for d in result.json["differences"]] == ["postings"]
    assert "shares, tenant b: The source answered: division" in (tmp_path / "r.html").read_text()

    erp.sql("DROP VIEW shares; UPDATE postings SET amount = 50 WHERE id = 5")
    result = erp.dds("gateway", "verify", "erp", "--json")
    assert (result.code, result.json["equal"], result.json["differences"]) == (1, False, [])
    assert erp.dds("gateway", "verify", "erp", "--report", tmp_path / "no" / "r.html").code == 2


def test_files_are_read_again_and_our_own_conversions_are_no_difference(
    source, verify, monkeypatch
):
    monkeypatch.setattr("dds_pipelines.gateways.sources.folders.STILL_SECONDS", 0)
    lines = "id;day;amount;note\n1;31.12.2023;1234,50;a\0b\n2;01.01.2024;-0,10;{}\n"
    source.project.write("books/postings.csv", lines.format("old"))
    table = {
        "decimal": ",",
        "columns": {"id": "integer", "day": "date", "amount": "decimal"},
        "date_column": "day",
        "key": ["id"],
    }
    source.configure({"postings": table}, source={"kind": "files", "path": "books"}, tenants=None)
    source.run()
    assert verify() == []
    source.project.write("books/postings.csv", lines.format("new"))
    assert verify() == [(None, 2024, {"id": "2"}, "changed", {"note": ("new", "old")})]


@pytest.mark.services
def test_the_report_holds_what_an_auditor_needs_and_keeps_text_as_text(erp, verify, tmp_path):
    def report():
        verify("--report", tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        digests = re.findall(r'digest</td><td class="number">(\w+)</td><td[^>]*>(\w+)<', page)
        return page, digests

    erp.run()
    page, digests = report()
    assert "<b>Equal.</b> Compared 5 rows in 4 slices." in page
    assert re.search(r"Tenant a, year 2024.*?Sum of amount</td><td[^>]*>15.40<", page, re.S)
    assert len({source for source, staged in digests if source == staged}) == 4
    assert erp.project.sql("SELECT requested_by FROM dds.runs WHERE id = 2")[0][0] in page

    erp.sql("UPDATE postings SET note = '<script src=//x></script>' WHERE id = 5")
    page, later = report()
    assert (later[:3], later[3][1]) == (digests[:3], digests[3][1])
    assert later[3][0] != later[3][1]
    assert "&lt;script src" in page
    assert not re.search("<script|<link|<img", page)

    # The same rows from another kind of source have the same digest.
    with closing(sqlite3.connect(tmp_path / "erp.db")) as other, other:
        other.execute("CREATE TABLE postings (id bigint PRIMARY KEY, note text)")
        other.execute("INSERT INTO postings VALUES (1, 'one')")
    erp.sql("DROP TABLE postings; CREATE TABLE postings AS SELECT 1::bigint id, 'one' note")
    found = []
    for schema, url in (("one", erp.url), ("two", f"sqlite:///{tmp_path}/erp.db")):
        place = {"target": {"schema": schema}, "source": {"kind": "sql", "url": url}}
        erp.configure({"postings": {}}, tenants=None, **place)
        erp.run()
        found += report()[1]
    assert found[0] == found[1]


def test_a_schedule_verifies_after_the_refresh_and_mails_values_only_to_admins(
    erp, ledger, unnoticed
):
    daily = {"cron": "0 2 * * *"}
    erp.configure(schedules={"proof": daily | {"verify": True}, "load": daily}, notify=["a@b.org"])
    folder = erp.project.project_folder
    gateway, now = find_gateway(folder, "erp"), datetime.now(UTC)

    def tick(at):
        gateway.claim_due(ledger, at, ())
        with Worker(folder) as worker:
            runs = worker.adopt(ledger.unfinished("gateway", "erp"))
            return [(r.title, r.state) for r in map(Runner(gateway, worker).attempt, runs)]

    def last_mail():
        return max((folder.var / "mail").glob("*.eml"), key=lambda p: p.stat().st_mtime).read_text()

    assert tick(now) == [("erp: everything", "success")]
    unnoticed("UPDATE staging.postings SET note = 'secret' WHERE id = 1")
    assert tick(now) == [("erp: verify everything", "failed")]
    assert tick(now) == []
    assert "Found 1 difference" in last_mail()
    assert "secret" not in last_mail()
    assert erp.dds("user", "add", "a@b.org", "--role", "admin").code == 0
    erp.dds("gateway", "verify", "erp")
    assert "postings, key 1, note secret to one" in last_mail()

    assert gateway.report_file(2).exists()
    gateway.tidy(ledger, now + timedelta(days=89))
    assert gateway.report_file(2).exists()
    gateway.tidy(ledger, now + timedelta(days=91))
    assert not gateway.report_file(2).exists()


def test_it_follows_the_rules_for_private_data_and_what_it_has_quoted_is_removed(erp, verify):
    def traces():
        texts = "SELECT r::text FROM dds.runs r UNION ALL SELECT message FROM dds.run_log"
        reports = (erp.project.root / "var" / "reports").iterdir()
        return str(erp.project.sql(texts)) + "".join(path.read_text() for path in reports)

    erp.run()
    erp.sql("UPDATE postings SET note = 'secret' WHERE id = 1")
    verify()
    assert "secret" in traces()
    rules = {"hash_columns": ["note"], "exclude_columns": ["amount"], "where": "id <> 5"}
    erp.configure({"postings": {"date_column": "day"} | rules}, hash_key="k" * 32)
    early = erp.dds("gateway", "verify", "erp", "--json")
    assert (early.code, early.json["differences"]) == (1, [])
    assert "Run `dds gateway run erp` first" in early.err
    erp.run()
    erp.sql("UPDATE postings SET amount = 0; UPDATE postings SET note = 'secret' WHERE id > 3")
    [(*_, key, _, columns)] = verify()
    assert (key, list(columns), len(columns["note"][0])) == ({"id": "4"}, ["note"], 64)
    assert "secret" not in traces()
    assert "postings: where id &lt;&gt; 5" in traces()


@pytest.mark.services
def test_the_next_run_loads_a_change_that_a_version_column_has_hidden(source, verify, tmp_path):
    def erp(statement):
        with closing(sqlite3.connect(tmp_path / "erp.db")) as database, database:
            database.executescript(statement)

    erp("""CREATE TABLE postings (id integer PRIMARY KEY, version integer, note text);
        WITH RECURSIVE ids (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM ids WHERE n < 20000)
        INSERT INTO postings SELECT n, n, 'old' FROM ids""")
    place = {"kind": "sql", "url": f"sqlite:///{tmp_path}/erp.db"}
    source.configure({"postings": {"version_column": "version"}}, source=place, tenants=None)
    source.run()
    erp("UPDATE postings SET note = 'new' WHERE id = 12345")
    assert verify() == [(None, None, {"id": "12345"}, "changed", {"note": ("new", "old")})]
    source.run()
    assert verify() == []
