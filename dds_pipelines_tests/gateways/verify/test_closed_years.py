"""Closing and reopening years, as a user meets it."""

import json

import pytest

from dds_pipelines.gateways.flow import find_gateway

FILE = """\
    # The books.
    source_id: 1
    source: {{kind: sql, url: "{url}"}}
    tenants: {{column: tenant}}  # one per company
    datasets:
      books:
        postings: {{date_column: day}}
        names: {{}}
    notify: [admin@example.org]
    may_change_when_closed:
      post*: [Note]
    """


def closed(erp):
    return find_gateway(erp.project.project_folder, "erp").spec.closed_years


@pytest.mark.services
def test_a_year_is_closed_once_it_is_equal_and_then_keeps_its_rows_until_reopened(erp):
    def gateway(command, *options, code=0):
        result = erp.dds("gateway", command, "erp", *options)
        assert result.code == code, result.err
        return result

    erp.sql("CREATE TABLE names AS SELECT unnest(ARRAY['a', 'b', 'c']) tenant, 'old' AS name")
    path = erp.project.write("config/gateways/erp.yaml", FILE.format(url=erp.url))
    written = path.read_text()
    erp.dds("user", "add", "admin@example.org", "--role", "admin")
    assert "nothing to close" in gateway("close", "--year", 2023, code=2).err
    erp.run()
    erp.sql("UPDATE postings SET amount = 11 WHERE id = 1; UPDATE names SET name = 'new'")
    refusal = gateway("close", "--year", 2023, code=1).out
    assert "key 1, amount 10.00 to 11.00" in refusal
    assert "Nothing was closed" in refusal
    assert path.read_text() == written

    # Other years and tables without a year may differ.
    erp.sql("UPDATE postings SET amount = 10 WHERE id = 1; DELETE FROM postings WHERE id = 2")
    assert "2023 of the tenants a, b, c." in gateway("close", "--year", 2023).out
    assert closed(erp) == {2023: ("a", "b", "c")}
    assert "# one per company" in path.read_text()
    refusal = gateway("purge", "--tenant", "a", "--yes", code=2).err
    assert "has closed years: 2023" in refusal and "erp --year all --tenant a`" in refusal
    assert "2023 closed" in gateway("inventory", "--cached").out
    erp.sql("UPDATE postings SET note = 'paid' WHERE id = 4")
    erp.run()
    assert erp.staged("id, note")[2] == (4, "paid")

    erp.sql("""UPDATE postings SET amount = 100 WHERE id IN (1, 5);
        INSERT INTO postings VALUES (6, 'c', '2023-12-31', 1, 'late')""")
    what = "postings, key 1, amount 10.00 to 100.00, in closed year 2023"
    assert what in erp.run("--force", code=1).err
    assert [(n, int(amount)) for n, amount in erp.staged("id, amount")] == [
        *((1, 10), (3, -5), (4, 40), (5, 100))
    ]
    mails = (erp.project.root / "var" / "mail").glob("*.eml")
    assert what in max(mails, key=lambda mail: mail.stat().st_mtime).read_text()
    status = erp.dds("status").out
    assert what in status
    assert "dds gateway reopen erp --year 2023 --tenant a`" in status
    assert what in gateway("verify", code=1).out

    assert "Nothing is closed" in gateway("reopen", "--year", 2024, code=2).err
    gateway("reopen", "--year", 2023, "--tenant", "a")
    erp.run(code=1)
    assert erp.staged("id, amount")[0] == (1, 100)
    assert 6 not in erp.staged()
    gateway("reopen", "--year", 2023)
    assert path.read_text() == written
    erp.run()
    assert erp.health()["state"] == "ok"
    actions = erp.project.sql("SELECT action FROM dds.audit WHERE subject = 'gateway erp'")
    assert sorted(actions) == [("close year",), ("reopen year",), ("reopen year",)]


def test_a_json_file_without_tenants_and_a_year_that_was_closed_for_all(erp):
    path = erp.configure(tenants=None)
    path = path.rename(path.with_name("erp.json"))
    erp.run()
    assert erp.dds("gateway", "close", "erp", "--year", "..2024").code == 0
    assert json.loads(path.read_text())["closed_years"] == {"2023": "all", "2024": "all"}

    path.unlink()
    erp.configure(closed_years={2023: "all"}, target={"schema": "other"})
    erp.run()
    answer = erp.dds("gateway", "reopen", "erp", "--year", 2023, "--tenant", "a", "--json").json
    assert answer == {"reopened": [{"tenant": "a", "fiscal_year": 2023}]}
    assert closed(erp) == {2023: ("b", "(none)")}


def test_nothing_is_closed_beside_a_running_refresh_or_under_a_misspelt_key(erp, ledger):
    erp.run()
    erp.run("--year", 2024)
    worker = ledger.register_worker(None)
    erp.project.sql(
        "UPDATE dds.runs SET state = 'running', finished_at = NULL, worker = %s WHERE id = 2",
        [worker],
    )
    assert "run 2 may have changed" in erp.dds("gateway", "close", "erp", "--year", 2024).err
    assert erp.dds("gateway", "close", "erp", "--year", 2023).code == 0
    assert closed(erp) == {2023: ("a", "b")}

    erp.configure(closed_years={2023: ["A"]})
    result = erp.dds("check")
    assert (result.code, 'closes nothing. Write "a".' in result.out + result.err) == (2, True)


def test_an_edit_of_a_closed_year_in_staging_is_found_and_undone(erp, verify):
    erp.run()
    assert erp.dds("gateway", "close", "erp", "--year", 2023).code == 0
    erp.project.sql("UPDATE staging.postings SET note = 'forged' WHERE id = 1")
    assert verify() == [("a", 2023, {"id": "1"}, "changed", {"note": ("one", "forged")})]
    assert erp.loaded() == {("a", 2023)}
    assert verify() == []
