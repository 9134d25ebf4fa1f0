"""What is loaded, what is skipped, and what a failure leaves behind."""

import errno
import os
import signal
import subprocess
import time
from decimal import Decimal
from random import Random

import pytest

from dds_pipelines.gateways.sources.sql.source import SqlSource
from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.interleaving import interleave
from dds_pipelines_tests.live import eventually

ALL = {("a", 2023), ("a", 2024), ("b", 2023), ("b", 2024)}
LINES = {"postings": {"date_column": "day"}, "lines": {"via": {"table": "postings", "key": "id"}}}
REFILL = "CREATE TEMP TABLE c AS TABLE {0}; TRUNCATE {0}; INSERT INTO {0} TABLE c"


def trigger(erp, body, table="postings"):
    erp.project.sql(f"""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN {body}; RETURN NEW; END $$;
        CREATE TRIGGER meddle BEFORE INSERT ON staging.{table}
            FOR EACH ROW EXECUTE FUNCTION meddle()""")


def test_a_staging_table_has_the_source_id_first_and_the_slice_last(erp):
    assert erp.loaded() == ALL
    assert list(erp.types().items()) == [
        ("DatenquellenID", "integer"),
        ("id", "integer"),
        ("tenant", "text"),
        ("day", "date"),
        ("amount", "numeric(12,2)"),
        ("note", "text"),
        ("_tenant", "text"),
        ("_fiscal_year", "integer"),
    ]


def test_only_slices_that_changed_or_were_damaged_are_loaded_again(erp):
    erp.run()
    assert erp.loaded() == set()
    erp.sql("UPDATE postings SET note = 'same count and sum' WHERE id = 1")
    assert erp.loaded() == {("a", 2023)}
    erp.project.sql("UPDATE staging.postings SET amount = 5.10 WHERE id = 3")
    erp.project.sql("DELETE FROM staging.postings WHERE id = 4")
    assert erp.loaded() == {("a", 2024), ("b", 2023)}
    assert erp.staged("sum(amount)") == [Decimal("115.40")]
    assert erp.loaded("--force") == ALL
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_changes_that_write_no_row_lead_to_a_reload(erp):
    erp.sql("CREATE TYPE state AS ENUM ('open'); ALTER TABLE postings ADD s state DEFAULT 'open'")
    erp.sql("ALTER TABLE postings ADD n integer DEFAULT 1")
    erp.run()
    erp.sql("ALTER TYPE state RENAME VALUE 'open' TO 'due'")
    assert erp.loaded() == ALL
    erp.sql("ALTER TABLE postings DROP n; ALTER TABLE postings ADD n integer DEFAULT 2")
    assert erp.loaded() == ALL
    erp.project.sql("ALTER TABLE staging.postings DROP note")
    assert erp.loaded() == ALL
    assert erp.staged("id, s, n, note")[0] == (1, "due", 2, "one")
    erp.configure(fiscal_year_start="06-01")
    erp.run()
    assert erp.staged("id, _fiscal_year")[:3] == [(1, 2022), (2, 2023), (3, 2024)]


def test_a_view_is_read_each_time_and_written_where_its_rows_differ(erp):
    erp.sql("ALTER TABLE postings RENAME TO base; CREATE VIEW postings AS TABLE base")
    erp.run()
    erp.sql("UPDATE base SET note = 'edited' WHERE id = 5")
    assert erp.loaded() == {("b", 2024)}
    assert "edited" in erp.staged("note")


def test_a_moved_posting_leaves_its_old_slice_and_takes_its_lines_along(erp):
    erp.sql("CREATE TABLE lines AS SELECT id, 1.5 AS share FROM postings")
    erp.configure(LINES)
    erp.run()
    erp.sql("UPDATE postings SET day = '2024-01-01' WHERE id = 1")
    assert erp.loaded(table="lines") == {("a", 2023), ("a", 2024)}
    assert erp.staged("id, _fiscal_year", "lines") == erp.staged("id, _fiscal_year")
    assert erp.staged("id, _fiscal_year")[0] == (1, 2024)
    assert set(erp.outcomes()) == ALL - {("a", 2023)}


def test_a_vanished_tenant_is_reported_and_kept_until_it_is_purged(erp):
    erp.run()
    erp.sql("DELETE FROM postings WHERE tenant = 'b' OR id = 1")
    for options in (["--year", "2023"], []):
        assert "Tenant b is no longer in the source" in erp.run(*options).err
        assert erp.staged() == [2, 3, 4, 5]
    assert erp.dds("gateway", "purge", "erp", "--tenant", "b").code == 2
    assert erp.dds("gateway", "purge", "erp", "--tenant", "x", "--yes").code == 2
    assert erp.dds("gateway", "purge", "erp", "--tenant", "b", "--yes").code == 0
    assert (erp.staged(), erp.run().json["warnings"]) == ([2, 3], 0)


def test_a_sum_that_differs_rolls_back_that_tenant_year_in_all_its_tables(erp):
    erp.sql("CREATE TABLE lines AS SELECT id, 1.5 AS share FROM postings")
    erp.configure(LINES)
    erp.run()
    trigger(erp, "IF NEW.id = 4 THEN NEW.amount = NEW.amount + 0.01; END IF")
    erp.sql("UPDATE postings SET note = 'new'; UPDATE lines SET share = 2")
    result = erp.run(code=1)
    assert 'the staged sum of "amount" is 40.01, but the source\'s is 40.00' in result.err
    assert erp.staged("id, note")[2:] == [(3, "new"), (4, "four"), (5, "new")]
    assert erp.staged("id, share", "lines")[2:] == [(3, 2), (4, Decimal("1.5")), (5, 2)]
    assert erp.project.sql("SELECT state, attempt FROM dds.runs ORDER BY id")[-1] == ("failed", 1)

    erp.project.sql("DROP FUNCTION meddle CASCADE")
    assert erp.outcomes("--failed") == {("b", 2023): "loaded"}
    assert (
        erp.project.sql("SELECT 1 FROM dds.runs WHERE state = 'failed' AND settled_at IS NULL")
        == []
    )
    assert erp.outcomes("--failed") == {}


def test_rows_that_the_target_refuses_fail_only_their_tenant_year(erp):
    erp.run()
    trigger(erp, "IF NEW.id = 3 THEN RAISE 'no room'; END IF")
    outcomes = erp.outcomes("--force", code=1)
    assert [key for key, how in outcomes.items() if how != "loaded"] == [("a", 2024)]
    assert erp.staged() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "broken", ["amount / (id - 4) AS amount", "amount, (1 / (id - 4))::text AS note"]
)
def test_a_tenant_that_cannot_be_read_does_not_stop_the_others(erp, broken):
    erp.sql("ALTER TABLE postings RENAME TO base")
    erp.sql(f"CREATE VIEW postings AS SELECT id, tenant, day, {broken} FROM base")
    assert "division by zero" in erp.run(code=1).err
    assert {1, 2, 3} <= set(erp.staged()) <= {1, 2, 3, 5}


def test_a_balance_rule_keeps_an_unbalanced_year_out(source):
    source.sql("""CREATE TABLE postings AS SELECT * FROM (VALUES
        (1, 'a', 2023, 5.0, 0.0), (2, 'a', 2023, 0, 5.00), (3, 'a', 2024, 7, 6.99))
        AS t (id, tenant, year, debit, credit)""")
    rule = [{"debit": "debit", "credit": "credit"}]
    source.configure({"postings": {"year_column": "year", "balance": rule}})
    assert 'the sum of "debit" is 7, but that of "credit" is 6.99' in source.run(code=1).err
    assert source.staged() == [1, 2]


def test_an_unreachable_source_fails_at_once_and_keeps_the_rows(erp):
    erp.run()
    erp.configure(source={"kind": "sql", "url": erp.url.replace("/test_", "/gone_")})
    result = erp.run(code=1)
    assert "Cannot connect" in result.err
    assert {s["outcome"] for s in result.json["slices"]} == {"failed"}
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_writes_during_a_refresh_are_not_seen_by_it(erp, monkeypatch):
    change = "UPDATE postings SET amount = 0; DELETE FROM postings WHERE id = 2"
    interleave(monkeypatch, SqlSource, "extract", lambda: erp.sql(change))
    erp.run()
    assert erp.staged("count(*), sum(amount)") == [(5, Decimal("115.40"))]


@pytest.mark.parametrize(
    ("table", "refill"),
    [
        ("postings", REFILL),
        ("base", REFILL),
        ("postings", "ALTER TABLE postings RENAME TO old; CREATE TABLE postings AS TABLE old"),
    ],
)
def test_a_table_that_is_refilled_under_the_snapshot_empties_nothing(
    erp, monkeypatch, table, refill
):
    if table == "base":
        erp.sql("ALTER TABLE postings RENAME TO base; CREATE VIEW postings AS TABLE base")
    erp.run()
    interleave(monkeypatch, SqlSource, "scan", lambda: erp.sql(refill.format(table)))
    assert "truncated, rewritten or replaced" in erp.run(code=1).err
    assert erp.staged() == [1, 2, 3, 4, 5]


@pytest.mark.services
@pytest.mark.parametrize("stop", ["kill", "cancel"])
def test_a_load_that_is_stopped_halfway_shows_progress_and_never_half_a_tenant_year(erp, stop):
    erp.sql("CREATE TABLE lines AS SELECT id, 'old' AS note FROM postings")
    erp.configure(LINES)
    erp.run()
    erp.sql("UPDATE postings SET note = 'new'; UPDATE lines SET note = 'new'")
    trigger(erp, "IF NEW.id = 4 THEN PERFORM pg_advisory_xact_lock(7); END IF")
    with connect(erp.project.url) as holder:
        holder.execute("SELECT pg_advisory_lock(7)")
        run = subprocess.Popen([*DDS, "--project", erp.project.root, "gateway", "run", "erp"])
        eventually(
            lambda: erp.project.sql("SELECT 1 FROM pg_locks WHERE objid = 7 AND NOT granted")
        )
        eventually(
            lambda: erp.project.sql("SELECT 1 FROM staging._dds_progress WHERE step = 'Loading'")
        )
        assert erp.staged("note", "lines") == ["old"] * 5
        if stop == "kill":
            run.send_signal(signal.SIGKILL)
        else:
            assert erp.dds("runs", "cancel", 2, "--json").json["state"] == "cancelled"
        assert run.wait(30) != 0
    assert "new" not in erp.staged("note") + erp.staged("note", "lines")
    assert list((erp.project.root / "var" / "tmp").iterdir()) == []
    erp.run()
    assert erp.staged("note") == erp.staged("note", "lines") == ["new"] * 5
    assert erp.project.sql("TABLE staging._dds_progress") == []


def test_the_source_is_read_twice_however_many_slices_it_has(source):
    source.sql("""CREATE TABLE postings AS
        SELECT n AS id, n % 40 AS tenant, 2000 + n % 7 AS year FROM generate_series(1, 2000) n""")
    source.configure({"postings": {"year_column": "year"}})
    assert len(source.loaded()) == 280
    scans = "SELECT seq_scan FROM pg_stat_user_tables WHERE seq_scan > 1"
    assert eventually(lambda: source.sql(scans), 20) == [(2,)]


def test_a_target_in_another_database_keeps_its_own_books(erp, server):
    url = server.new_database()
    erp.configure(target={"url": url, "schema": "100% mirror"})
    assert (erp.loaded(), erp.loaded()) == (ALL, set())
    with connect(url) as target:
        query = 'SELECT sum(staged_rows), min(check_result) FROM "100% mirror"._dds_inventory'
        assert target.execute(query).fetchall() == [(5, "passed")]
        target.execute('UPDATE "100% mirror"._dds_format SET version = 99')
    assert "Upgrade dds-pipelines" in erp.run(code=1).err


@pytest.mark.parametrize("fault", ["connection", "disk"])
def test_a_fault_in_mid_stream_keeps_the_old_rows(erp, monkeypatch, fault):
    erp.run()
    erp.sql("""INSERT INTO postings
        SELECT n, 'a', '2024-01-01', 1, repeat('x', 1000) FROM generate_series(10, 9000) n""")

    def strike():
        if fault == "disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        erp.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'COPY (%'")

    interleave(monkeypatch, os, "pwrite", strike)
    message = {"disk": "No space left", "connection": "was lost"}[fault]
    assert message in erp.run(code=1).err
    assert erp.staged() == [1, 2, 3, 4, 5]
    assert erp.loaded() == {("a", 2024)}


def test_an_error_in_mid_copy_leaves_the_source_fit_for_the_next_table(erp, monkeypatch):
    def strike():
        raise OSError(errno.ENOSPC, "No space left on device")

    erp.sql("""CREATE TABLE a_first AS SELECT repeat('x', 1000) FROM generate_series(1, 9000)""")
    erp.configure({"a_first": {"shared": True}, "postings": {"date_column": "day"}})
    interleave(monkeypatch, os, "pwrite", strike)
    assert erp.loaded(code=1) == ALL


def test_a_retry_loads_what_failed_and_mails_the_outcome(erp):
    erp.configure(retry={"interval_seconds": 0}, notify=["ops@example.org"])
    erp.run()
    erp.project.sql("CREATE SEQUENCE tries")
    trigger(erp, "IF NEW.id = 4 AND nextval('tries') < 4 THEN RAISE 'not yet'; END IF")
    assert erp.loaded("--force", "--retry") == {("b", 2023)}
    assert erp.project.sql("SELECT max(attempt) FROM dds.runs") == [(2,)]
    mails = [path.read_text() for path in (erp.project.root / "var" / "mail").iterdir()]
    assert any("1 slice loaded with 1 row, 3 unchanged" in mail for mail in mails)


@pytest.mark.services
def test_loads_killed_at_random_leave_each_tenant_year_wholly_old_or_wholly_new(source):
    source.sql("""CREATE TABLE postings AS SELECT n AS id, n % 3 AS tenant,
            make_date(2020 + n % 2, 1, 1) AS day, 0 AS version FROM generate_series(1, 90000) n;
        ALTER TABLE postings ADD PRIMARY KEY (id);
        CREATE TABLE lines AS SELECT id, version FROM postings""")
    source.configure(LINES)
    source.run()
    state = """SELECT count(*), count(DISTINCT version), max(version) FROM (
            SELECT _tenant, _fiscal_year, version FROM staging.postings UNION ALL
            SELECT _tenant, _fiscal_year, version FROM staging.lines) AS rows
        GROUP BY _tenant, _fiscal_year"""
    chance, line = Random(4), [*DDS, "--project", source.project.root, "gateway", "run", "erp"]
    for version in range(1, 7):
        source.sql(f"UPDATE postings SET version = {version}; UPDATE lines SET version = {version}")
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as run:
            mark = "committed" if version % 2 else "lines: 2 columns"
            assert any(mark in logged for logged in run.stderr)
            time.sleep(chance.uniform(0, 0.15))
            run.kill()
        assert [row[:2] for row in source.project.sql(state)] == [(30000, 1)] * 6
    source.run()
    assert source.project.sql(state) == [(30000, 1, 6)] * 6


@pytest.mark.parametrize("table", ["postings", "seen"])
def test_one_slice_among_many_is_found_on_a_server_that_scans_in_parallel(source, table):
    source.sql(f"""CREATE TABLE postings AS SELECT n AS id, n % 4 AS tenant,
            make_date(2020 + n % 5, 1, 1) AS day, 1.5 AS amount FROM generate_series(1, 20000) n;
        CREATE VIEW seen AS TABLE postings; ANALYZE postings;
        ALTER DATABASE {source.connection.info.dbname} SET parallel_setup_cost = 0;
        ALTER DATABASE {source.connection.info.dbname} SET min_parallel_table_scan_size = 0""")
    source.configure({table: {"date_column": "day"}})
    assert len(source.loaded()) == 20
    source.sql("UPDATE postings SET amount = 2.5 WHERE id = 7")
    assert source.loaded() == {("3", 2022)}
    assert source.loaded() == set()
    assert source.staged("count(DISTINCT id), sum(amount)", table) == [(20000, 30001)]


def test_a_column_that_is_widened_after_the_reading_gets_the_right_values(source, monkeypatch):
    """A bigint's eight bytes would pass for the numeric 0."""
    source.sql("CREATE TABLE postings AS SELECT 7::bigint AS id, 'a' AS tenant, 2024 AS year")
    source.configure({"postings": {"year_column": "year"}})
    widen = "ALTER TABLE staging.postings ALTER id TYPE numeric"
    interleave(monkeypatch, Committer, "publish", lambda: source.project.sql(widen))
    source.run()
    assert source.staged() == [7]


@pytest.mark.services
def test_a_table_whose_name_looks_like_a_pattern_is_loaded(source):
    source.sql('CREATE TABLE "paid?" AS SELECT 7 AS id')
    source.configure({"paid?": {}}, tenants=None)
    source.run()
    assert source.project.sql('SELECT id FROM staging."paid?"') == [(7,)]
