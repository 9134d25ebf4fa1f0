"""A source that has lost most rows of a table, or the table itself."""

import html
import re

import pytest

from dds_pipelines.gateways.flow import find_gateway
from dds_pipelines.gateways.run import Runner
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.web.conftest import Web

TABLES = {
    "postings": {"date_column": "day"},
    "lines": {"via": {"table": "postings", "key": "id"}},
    "notes": {"date_column": "day"},
}


@pytest.fixture
def ledger_of_120(source):
    """Tenants a and b each have 120 postings over three years, with a line for each."""
    source.sql("""
        CREATE TABLE postings AS SELECT n AS id, chr(97 + n % 2) AS tenant,
            make_date(2022 + n % 3, 1, 1) AS day FROM generate_series(1, 240) n;
        ALTER TABLE postings ADD PRIMARY KEY (id);
        CREATE TABLE lines AS SELECT id FROM postings;
        CREATE TABLE notes AS SELECT * FROM postings WHERE id < 3""")
    source.configure(TABLES)
    source.run()
    return source


def rows(erp, table):
    return dict(erp.project.sql(f"SELECT _tenant, count(*) FROM staging.{table} GROUP BY 1"))


def test_most_of_a_tenants_rows_stay_until_their_loss_is_accepted(ledger_of_120):
    erp = ledger_of_120
    erp.sql("""DELETE FROM lines WHERE id % 2 = 0 AND id <= 122 OR id % 2 = 1 AND id < 120;
        INSERT INTO postings VALUES (300, 'a', '2024-01-01'), (301, 'b', '2024-01-01');
        INSERT INTO notes VALUES (300, 'a', '2024-01-01')""")
    for options in (["--force"], ["--accept-loss", "notes"]):
        result = erp.run(*options, code=1)
        assert "61 of the 120" in result.err
        assert "--accept-loss lines" in result.err
        assert rows(erp, "lines") == {"a": 120, "b": 60}
        assert rows(erp, "postings") == {"a": 120, "b": 121}
        assert rows(erp, "notes") == {"a": 2, "b": 1}
    assert "lines: removed 61 rows" in erp.run("--accept-loss", "lines").err
    assert (rows(erp, "lines")["a"], rows(erp, "postings")["a"]) == (59, 121)
    assert erp.health()["state"] == "ok"


def test_an_emptied_table_is_not_wiped_one_year_at_a_time(ledger_of_120):
    erp = ledger_of_120
    erp.sql("DELETE FROM lines")
    erp.run("--year", "2024", code=1)
    assert rows(erp, "lines") == {"a": 120, "b": 120}
    erp.configure(TABLES | {"lines": TABLES["lines"] | {"may_be_emptied": True}})
    assert erp.run().json["warnings"] == 0
    assert rows(erp, "lines") == {}


def test_one_year_of_three_and_a_small_table_may_be_emptied(ledger_of_120):
    erp = ledger_of_120
    erp.sql("DELETE FROM lines WHERE id % 3 = 0; DELETE FROM notes")
    erp.run("--year", "2022")
    erp.run()
    assert (rows(erp, "lines"), rows(erp, "notes")) == ({"a": 80, "b": 80}, {})


def test_a_year_that_was_not_chosen_is_not_emptied_because_its_keys_are_used_again(erp):
    erp.sql("""INSERT INTO postings SELECT n, 'a', make_date(2015 + n % 3, 1, 1)
        FROM generate_series(100, 399) n""")
    erp.run()
    erp.sql("""DELETE FROM postings WHERE day = '2015-01-01';
        INSERT INTO postings VALUES (102, 'a', '2024-01-01')""")
    assert "--accept-loss postings" in erp.run("--year", "2024", code=1).err
    assert erp.staged("count(*), count(DISTINCT id)") == [(305, 305)]
    erp.run("--year", "2024", "--accept-loss", "postings")
    assert erp.staged("count(*), count(DISTINCT id)") == [(206, 206)]


def test_rows_that_are_kept_for_one_tenant_are_not_staged_for_another_as_well(ledger_of_120):
    erp = ledger_of_120
    erp.sql("ALTER TABLE postings DROP CONSTRAINT postings_pkey")
    erp.sql("UPDATE postings SET tenant = 'b' WHERE id > 10")
    erp.run(code=1)
    assert rows(erp, "postings") == rows(erp, "lines") == {"a": 120, "b": 120}


@pytest.mark.services
def test_the_page_accepts_the_loss_of_one_table_and_tenant(ledger_of_120):
    erp = ledger_of_120
    erp.sql("DELETE FROM lines")
    erp.run(code=1)
    web = Web(erp.project)
    with web.connection:
        browser = web.user("root@example.org", "admin")
        forms = re.findall(r"<form.*?</form>", browser.get("/dds/gateways/erp").text, re.DOTALL)
        first, _ = (form for form in forms if "Accept the loss of 120 rows" in form)
        fields = {}
        for name, value in re.findall(r'name="(.*?)" value="(.*?)"', first):
            fields.setdefault(name, []).append(html.unescape(value))
        assert browser.post("/dds/gateways/erp/refresh", data=fields).status_code == 303
    with Worker(erp.project.project_folder) as worker:
        [run] = worker.ledger.unfinished("gateway", "erp")
        Runner(find_gateway(erp.project.project_folder, "erp"), worker).attempt(run)
    assert rows(erp, "lines") == {"b": 120}


def test_a_dropped_table_under_a_pattern_has_vanished_and_keeps_its_rows(erp):
    erp.sql("CREATE TABLE postings_old AS TABLE postings")
    tables = {"post*": {"date_column": "day"}}
    erp.configure(tables)
    erp.run()
    erp.sql("ALTER TABLE postings_old RENAME TO elsewhere")
    assert "postings_old is no longer in the source" in erp.run().err
    assert set(erp.checks(table="postings_old").values()) == {"vanished"}
    assert (erp.staged(table="postings_old"), erp.health()["state"]) == ([1, 2, 3, 4, 5], "warning")
    erp.configure(tables, exclude_tables=["*_old"])
    assert (erp.run().json["warnings"], erp.health()["state"]) == (0, "ok")
    erp.configure(tables)
    erp.sql("ALTER TABLE elsewhere RENAME TO postings_old")
    erp.run()
    assert erp.troubles(table="postings_old") == {}
