"""`exclude_columns`, `hash_columns` and `where`, for every kind of source."""

# ruff: noqa: F811

import hmac
import random
import secrets
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

from dds_pipelines.gateways.privacy import hashes_of
from dds_pipelines.gateways.refresh.spill_file import SpillFile
from dds_pipelines.storage.connections import connect

from .sources.sql.test_values import maria, use_sqlite  # noqa: F401

KEY = "a-key-of-some-length"
STAFF = """CREATE TABLE staff (id integer PRIMARY KEY, tenant varchar(9), day date,
        mail varchar(20), iban varchar(20), pay_password varchar(20), pay numeric(9,2));
    INSERT INTO staff VALUES (1, 'a', '2023-05-01', 'SECRET@a', 'SECRET1', 'SECRET2', 10.50),
        (2, 'a', '2024-05-01', NULL, 'SECRET3', NULL, 20),
        (3, 'b', '2024-05-01', '', NULL, '', 0)"""
YEARLY = {"date_column": "day"}
RULES = {"exclude_columns": ["IBAN"], "hash_columns": ["id", "mail", "pay"]}
GATEWAY = {"hash_key": KEY, "exclude_columns": "*password*", "tenants": {"column": "tenant"}}


def hashed(text, key=KEY):
    return hmac.digest(key.encode(), text.encode(), "sha256").hex()


HASHED = sorted(
    [
        (hashed("1"), hashed("SECRET@a"), hashed("10.5")),
        (hashed("2"), None, hashed("20")),
        (hashed("3"), hashed(""), hashed("0")),
    ]
)


@pytest.fixture
def spilled(monkeypatch):
    """All that has been written to spill files."""
    written, append = bytearray(), SpillFile.append
    monkeypatch.setattr(
        SpillFile, "append", lambda file, data: written.extend(bytes(data)) or append(file, data)
    )
    return written


def leaks(project):
    """The tables of the target that hold a clear value, be it in a dead row or a statistic."""
    project.sql("CHECKPOINT")
    query = """SELECT relname FROM pg_class WHERE relkind IN ('r', 'm') AND relname !~ '^(pg|sql)_'
        AND position('SECRET' IN pg_read_binary_file(pg_relation_filepath(oid))) > 0
        UNION SELECT tablename FROM pg_stats WHERE histogram_bounds::text LIKE '%SECRET%'"""
    return project.sql(query)


def assert_kept_out(source, spilled, hashes=HASHED):
    result = source.run()
    assert source.staged("id, mail, pay", "staff") == hashes
    assert not {"iban", "pay_password"} & set(source.types("staff"))
    assert spilled and b"SECRET" not in spilled and "SECRET" not in result.err
    assert source.loaded() == set() and source.dds("gateway", "verify", "erp").code == 0


def test_postgres_needs_only_a_grant_on_the_other_columns(source, spilled):
    login = f"reader_{secrets.token_hex(4)}"
    source.sql(f"""{STAFF}; CREATE ROLE {login};
        GRANT SELECT (id, tenant, day, mail, pay) ON staff TO {login}""")
    url = {"kind": "sql", "url": f"{source.url}&options=-crole%3D{login}"}
    source.configure({"staff": YEARLY | RULES}, source=url, **GATEWAY)
    assert_kept_out(source, spilled)
    source.sql("UPDATE staff SET mail = 'SECRET@b' WHERE id = 1")
    result = source.dds("gateway", "verify", "erp", "--json")
    [difference] = result.json["differences"]
    assert difference["columns"]["mail"]["source"] == hashed("SECRET@b")
    assert source.loaded() == {("a", 2023)} and not leaks(source.project)


@pytest.mark.services
def test_mariadb_needs_only_select_on_some_columns_or_on_a_view(source, maria, spilled):
    for statement in STAFF.split(";"):
        maria(statement)
    url = maria("SELECT 1").context.engine.url
    url = sa.URL.create("mysql", url.database, "pw", url.host, url.port, url.database)
    login = f"{url.username}@'127.0.0.1'"
    maria(f"CREATE USER {login} IDENTIFIED BY 'pw'")
    maria("CREATE TABLE gone (id integer)")
    maria("CREATE VIEW days AS SELECT tenant, day FROM staff")
    maria("CREATE VIEW broken AS SELECT id FROM gone")
    for right in ("(id, tenant, day, mail, pay) ON staff", "ON days", "ON broken"):
        maria(f"GRANT SELECT {right} TO {login}")
    tables = {"staff": YEARLY | RULES, "*": YEARLY}
    source.configure(tables, source={"kind": "sql", "url": url.render_as_string(False)}, **GATEWAY)
    assert_kept_out(source, spilled)
    maria("DROP TABLE gone")
    maria("DELETE FROM staff WHERE id = 1")
    assert "broken is stopped" in source.run(code=1).err
    assert source.staged("count(*)", "days") == [2]


def test_sqlite_and_files_give_the_same_hashes(source, spilled, monkeypatch):
    use_sqlite(source, STAFF, {"staff": YEARLY | RULES}, **GATEWAY)
    assert_kept_out(source, spilled)
    monkeypatch.setattr("dds_pipelines.gateways.sources.folders.STILL_SECONDS", 0)
    header = "id,tenant,day,mail,iban,pay_password,pay\n"
    source.project.write("in/staff.csv", f"{header}1,a,2023-05-01,SECRET@a,SECRET1,SECRET2,10.50\n")
    files = GATEWAY | {"source": {"kind": "files", "path": "in"}, "source_id": 2, "name": "files"}
    entry = RULES | {"columns": {"pay": "decimal", "day": "date"}}
    source.configure({"staff": YEARLY | entry}, **files)
    source.run(name="files")
    assert source.staged("count(*), count(DISTINCT (id, mail, pay))", "staff") == [(4, 3)]
    source.project.write("in/staff.csv", f"{header}1,a,2023-05-01,m,i,p,SECRET\n")
    assert "SECRET" not in source.run(name="files", code=1).err and b"SECRET" not in spilled


def test_a_rule_added_later_reaches_every_year_without_the_source(source):
    source.sql(STAFF)
    entry = YEARLY | {"join_keys": {"Ref": ["id"]}}
    source.configure({"staff": entry})
    source.run()
    source.sql("UPDATE staff SET iban = 'SECRET4' WHERE id = 2")
    source.run()
    source.project.sql("""ANALYZE staging.staff;
        CREATE MATERIALIZED VIEW banks AS SELECT iban, id, "Ref" FROM staging.staff""")
    assert leaks(source.project)
    closed = {"closed_years": {2023: "all"}}
    source.configure({"staff": entry | RULES}, **GATEWAY, **closed)
    assert "SECRET" not in str(source.dds("gateway", "verify", "erp"))
    source.sql("ALTER TABLE staff RENAME TO away")
    source.run("--year", "2024", code=1)
    assert source.staged("id, mail, pay", "staff") == HASHED and not leaks(source.project)
    assert "pay_password" not in source.types("staff") and source.staged("iban", "staff")[0] is None
    assert source.staged('"Ref"', "staff") == [f"1|{row[0]}" for row in HASHED]
    source.sql("ALTER TABLE away RENAME TO staff")
    assert source.run().json["warnings"] == 0 and source.troubles(table="staff") == {}
    assert source.staged("id, mail, pay", "staff") == HASHED
    assert source.dds("gateway", "verify", "erp").code == 0


def test_another_key_or_a_lifted_rule_reloads_every_year_and_nothing_is_hashed_twice(erp):
    def notes(options, key=None):
        rule = {"hash_columns": "note"} if key else {}
        erp.configure({"postings": YEARLY | rule}, hash_key=key)
        erp.run(*options)
        return erp.staged("id, note")[0][1]

    assert notes([], KEY) == notes([], KEY) == hashed("one")
    assert notes(["--year", "2024"], "another-key") == hashed("one", "another-key")
    assert notes(["--year", "2024"]) == "one"
    assert notes(["--year", "2024"], KEY) == hashed("one")


@pytest.mark.services
def test_one_gateways_rule_leaves_the_rows_of_another_and_does_not_wait_for_readers(erp):
    erp.configure(name="other", source_id=2)
    erp.run()
    erp.run(name="other")
    rules = {"exclude_columns": "note", "hash_columns": "id"}
    erp.configure({"postings": YEARLY | rules}, hash_key=KEY)
    erp.run()
    erp.sql("UPDATE postings SET amount = 0 WHERE id = 1")
    assert erp.loaded(name="other") and erp.dds("gateway", "verify", "other").code == 0
    query = 'SELECT count(note), max(length(id)) FROM staging.postings GROUP BY "DatenquellenID"'
    assert sorted(erp.project.sql(query)) == [(0, 64), (5, 1)]
    target = {"lock_timeout_seconds": 1}
    erp.configure(
        {"postings": YEARLY | {"exclude_columns": "note"}}, "other", source_id=2, target=target
    )
    with connect(erp.project.url) as reader, reader.transaction():
        reader.execute("SELECT FROM staging.postings")
        assert "VACUUM FULL" in erp.run(name="other").err
    assert erp.staged("count(note)") == [0]


@pytest.mark.services
@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
def test_where_removes_rows_in_every_year_and_lines_with_their_headers(source, kind):
    script = """CREATE TABLE heads (id integer PRIMARY KEY, tenant text, day date, test boolean);
        CREATE TABLE lines (head integer, test boolean);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2400)
        INSERT INTO heads SELECT i, 'a', '2023-01-01', true FROM n;
        INSERT INTO heads VALUES (-1, 'a', '2024-01-01', false), (-2, 'b', '2023-01-01', NULL);
        INSERT INTO lines VALUES (1, false), (-1, false), (-1, true), (-2, false), (0, false)"""

    def run(where, *options, **more):
        lines = {"via": {"table": "heads", "key": {"head": "id"}}}
        tables = {"heads": YEARLY | where, "lines": lines | where}
        if kind == "sqlite":
            use_sqlite(source, "" if where else script, tables, tenants={"column": "tenant"})
        else:
            source.sql("SELECT" if where else script)
            source.configure(tables)
        return source.run(*options, **more)

    run({})
    assert "does not work" in run({"where": "not tset"}, code=1).err
    run({"where": "not test -- real ones, 100%"}, "--year", "2024")
    assert source.staged("id", "heads") == [-1] and source.staged("head", "lines") == [-1, 0]
    assert source.loaded() == set() and source.dds("gateway", "verify", "erp").code == 0
    run({"where": "test"})
    assert source.staged("count(*)", "heads") == [2400]


def test_where_needs_a_closed_year_reopened(erp):
    erp.run()
    assert erp.dds("gateway", "close", "erp", "--year", "2023").code == 0
    tables = {"postings": YEARLY | {"where": "id NOT IN (1, 2)"}}
    erp.configure(tables, closed_years={2023: "all"})
    assert "reopen" in erp.run(code=1).err and erp.staged() == [1, 3, 4, 5]
    erp.configure(tables)
    erp.run("--year", "2024")
    assert erp.staged() == [3, 4, 5]


@pytest.mark.parametrize(
    ("entry", "gateway", "code", "message"),
    [
        ({"exclude_columns": "remark"}, {}, 1, 'no column "remark" to exclude'),
        ({}, {"exclude_columns": "ntoe"}, 1, 'Did you mean "note"?'),
        ({}, {"exclude_columns": "da*"}, 1, "needed for the fiscal year"),
        ({"hash_columns": "tenant"}, {"hash_key": KEY}, 1, "needed for the tenant"),
        ({"hash_columns": "note"}, {}, 2, "needs a key"),
        ({"where": "true) OR (true"}, {}, 2, "not one SQL condition"),
    ],
)
def test_a_rule_that_cannot_work_stages_nothing(erp, entry, gateway, code, message):
    erp.configure({"postings": YEARLY | entry}, **gateway)
    result = erp.dds("gateway", "run", "erp")
    assert result.code == code and message in result.err
    assert erp.project.sql("SELECT to_regclass('staging.postings')") == [(None,)]


def test_a_patterns_rule_also_holds_for_a_table_with_an_entry_of_its_own(erp):
    erp.configure({"journal": {"table": "postings"}, "post*": {"exclude_columns": "note"}})
    erp.run()
    assert "note" not in erp.types("journal")


def test_equal_values_have_one_hash_however_they_are_written_and_others_do_not():
    def hashes(values, sql_type):
        return hashes_of(pa.array(values), sql_type, b"key").to_pylist()

    chance = random.Random(16)
    numbers = list(
        {Decimal(chance.randrange(-(10**9), 10**9)).scaleb(-n % 5 - 4) for n in range(300)}
    )
    expected = hashes([f"{n:.20f}" for n in numbers], "numeric(38,20)")
    assert expected == hashes(list(map(float, numbers)), "double precision")
    assert len(set(expected)) == len(numbers)
    assert hashes([0, 100], "integer") == hashes(["-0.00", "1E+2"], "numeric")
    assert (
        hashes([0, 100], "bigint") == hashes(["0", "100  "], "text") != hashes(["00", "1"], "text")
    )
    times = [datetime.fromtimestamp(chance.randrange(2**31), UTC) for _ in range(50)]
    written = [str(time.astimezone(timezone(timedelta(hours=2)))) for time in times]
    assert hashes(times, "timestamp with time zone") == hashes(written, "timestamp with time zone")


@pytest.mark.services
def test_a_rule_added_later_reaches_the_copies_of_every_year(source):
    source.sql(STAFF)
    copies = {"copies": [{"kind": "parquet", "path": "lake"}]}
    source.configure({"staff": YEARLY}, **copies)
    source.run()
    source.configure({"staff": YEARLY | RULES}, **copies, **GATEWAY)
    source.run("--year", "2024")
    files = sorted((source.project.root / "lake").rglob("*.parquet"))
    rows = [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]
    assert sorted((row["id"], row["mail"], row["pay"]) for row in rows) == HASHED
    assert "SECRET" not in str(rows)


@pytest.mark.services
def test_where_on_mariadb_follows_rows_that_enter_and_leave_by_key_range(source, maria):
    maria("CREATE TABLE postings (id integer PRIMARY KEY, tenant text, day date, note text)")
    maria("INSERT INTO postings SELECT seq, 'a', '2024-01-01', seq % 2 FROM seq_1_to_6000")
    url = {"kind": "sql", "url": str(maria("SELECT 1").context.engine.url)}
    source.configure({"postings": YEARLY | {"where": "note LIKE '1%'"}}, source=url)
    source.run()
    maria("UPDATE postings SET note = 1 - note WHERE id IN (1, 2)")
    source.run()
    assert source.staged() == [2, *range(3, 6000, 2)]


@pytest.mark.services
@pytest.mark.parametrize("rule", ["exclude_columns", "hash_columns"])
def test_a_copied_slice_that_cannot_follow_a_new_rule_is_removed(source, rule):
    source.sql(STAFF.replace("'SECRET3'", "NULL").replace("'', NULL", "'', 'SECRET3'"))
    copies = [{"kind": "parquet", "path": "lake"}, {"kind": "sql", "url": "sqlite:///mart.db"}]
    root, fields = source.project.root, GATEWAY | {"copies": copies}
    source.configure({"staff": YEARLY}, **fields)
    source.run()
    source.project.sql("UPDATE staging.staff SET mail = 'x' WHERE id = 3")
    source.configure({"staff": YEARLY | {rule: ["iban", "mail"]}}, **fields)
    planned = source.run("--dry-run", "--year", "2023").json["column_changes"]["staff"]
    verb = "hashed" if rule == "hash_columns" else "removed"
    assert f'{verb} the column "iban" in every year' in planned and "VACUUM" in str(planned)
    assert "SECRET1" in source.staged("iban", "staff")

    def copied():
        files = (root / "lake").rglob("*.parquet")
        rows = [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]
        assert "SECRET" not in str(rows) and b"SECRET" not in (root / "mart.db").read_bytes()
        with closing(sqlite3.connect(root / "mart.db")) as mart:
            ids = [id for (id,) in mart.execute("SELECT id FROM staff ORDER BY 1")]
        assert ids == sorted(row["id"] for row in rows)
        return ids

    source.run("--year", "2023", code=1)
    assert source.project.sql("SELECT tenant, fiscal_year FROM staging._dds_damage") == [
        ("b", 2024)
    ]
    assert copied() == [1, 2]
    source.run()
    assert copied() == [1, 2, 3] and not source.run("--dry-run").json["column_changes"]


def test_a_private_column_under_a_new_name_stops_its_table(source):
    source.sql(STAFF)
    source.configure({"staff": YEARLY}, **GATEWAY)
    source.run()
    source.sql("ALTER TABLE staff RENAME pay_password TO pin")
    for options in (["--dry-run"], [], []):
        assert 'no rule covers: "pin"' in source.run(*options, code=1).err
    source.configure({"staff": YEARLY | {"exclude_columns": ["pin", "iban"]}}, **GATEWAY)
    source.run()
    source.sql("ALTER TABLE staff ADD iban2 text, ADD room text")
    assert 'no rule covers: "iban2".' in source.run(code=1).err
    assert not {"pin", "iban2"} & set(source.types("staff"))
    source.run("--accept-loss", "staff")
    source.run()
    assert "iban2" in source.types("staff")


@pytest.mark.parametrize("rule", ["exclude_columns", "hash_columns"])
def test_no_advice_lets_a_renamed_column_of_a_file_through(source, rule, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.sources.folders.STILL_SECONDS", 0)
    files = GATEWAY | {"source": {"kind": "files", "path": "in"}}

    def run(column, covered, code):
        source.project.write("in/staff.csv", f"tenant,day,{column}\na,2023-05-01,SECRET\n")
        source.configure({"staff": YEARLY | {rule: covered}}, **files)
        return source.run(code=code).err

    run("mail", "mail", 0)
    assert 'Did you mean "email"?' in (said := run("email", "mail", 1)) and "mail*" not in said
    assert 'no rule covers: "email"' in run("email", "mail*", 1)
    run("email", "*mail", 0)
    assert "SECRET" not in str(source.staged("*", "staff"))
