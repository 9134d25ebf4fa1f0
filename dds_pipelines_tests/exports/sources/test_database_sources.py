import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from dds_pipelines.exports.sources import postgres as postgres_source
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.exports.conftest import COLUMNS
from dds_pipelines_tests.live import eventually

AUTUMN = ("--from", "2024-10-27", "--to", "2024-10-28")


def hourly(*values):
    return [(1, f"2024-05-01 {hour:02}:00+02", value) for hour, value in enumerate(values)]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("numeric", ["12345678901234567.89", "0.123456789012345678", "9.10", None, "NaN"]),
        ("double precision", ["0.30000000000000004", "1e-320", "-Infinity", None]),
        ("real", ["0.1", None]),
        ("bigint", ["-9223372036854775808"]),
        ("text", ["-42.50", None]),
    ],
)
def test_postgres_values_arrive_as_they_are(setup, kind, values):
    setup.postgres(*hourly(*values), value=kind)
    assert setup.export().values == [value or "" for value in values]


@pytest.mark.parametrize("text", ["=A1", "1,500", "1\n2"])
def test_text_that_is_no_plain_number_is_refused(setup, text):
    setup.postgres(*hourly("1", text), value="text")
    assert "A/load at 2024-05-01T01:00+02:00" in setup.failure()


def test_timestamps_without_a_zone_are_read_in_the_sources_zone(setup):
    rows = [(1, f"2024-10-27 {t}", n) for n, t in enumerate(["01:00", "01:00", "03:00"])]
    setup.postgres(*rows, time="timestamp")
    assert "timezone: The timestamps carry no offset" in setup.failure(*AUTUMN)
    setup.sql_source("${DDS_DATABASE_URL}", timezone="Europe/London")
    export = setup.export(*AUTUMN)
    stamps = [row["timestamp"][11:] for row in export.rows()]
    assert stamps == ["02:00:00+02:00", "02:00:00+01:00", "04:00:00+01:00"]
    assert export.manifest["counts"]["unsure_local_times"] == 2


def test_every_way_of_reading_gives_the_same_file(setup, project, monkeypatch):
    columns = {**COLUMNS, "quality_column": "flag"}
    with_flags = "numeric, flag integer GENERATED ALWAYS AS (value % 7) STORED"
    setup.postgres(value=with_flags, values={"table": "readings", **columns})
    project.sql("""
        INSERT INTO readings SELECT n % 3, timestamptz '2024-04-30 21:00Z' + n * interval '9 s', n
        FROM generate_series(1, 12000) n ORDER BY md5(n::text)""")
    expected = project.sql("""
        SELECT value::text FROM readings WHERE series_id > 0
        AND ts >= '2024-05-01 00:00+02' AND ts < '2024-05-02 00:00+02' ORDER BY series_id, ts""")
    whole = setup.export()
    assert whole.values == [value for (value,) in expected]
    assert all(int(row["value"]) % 7 == int(row["quality"]) for row in whole.rows())
    monkeypatch.setattr(postgres_source, "PACK_BLOCKS", 7)
    assert setup.export().lines == whole.lines
    monkeypatch.setattr(postgres_source, "_NEARLY_ALL", 0)
    assert setup.export().lines == whole.lines
    monkeypatch.setattr(postgres_source, "PACK_ROWS", 500)
    query = "SELECT * FROM readings WHERE value::text LIKE '%' -- all;"
    setup.sql_source("${DDS_DATABASE_URL}", values={"query": query, **columns})
    assert setup.export().lines == whole.lines


def test_series_ids_and_column_names_stay_text(setup, project):
    project.sql(
        """CREATE TABLE public."Meß werte" ("i'd" varchar(20), ts timestamptz, value integer)"""
    )
    key = "a'\"{},%s\\"
    project.sql('INSERT INTO "Meß werte" VALUES (%s, %s, 7)', [key, "2024-05-01 12:00Z"])
    query = """SELECT "i'd" AS series, 'P' AS point, 'v' AS variety FROM "Meß werte";"""
    values = {**COLUMNS, "table": "public.Meß werte", "series_column": "i'd"}
    setup.sql_source("${DDS_DATABASE_URL}", values=values, catalog={"query": query})
    assert setup.export().values == ["7"]


def test_a_source_query_cannot_write(setup, project):
    setup.postgres(catalog={"query": "DELETE FROM series RETURNING id AS series"})
    assert "read-only" in setup.failure()
    assert project.sql("SELECT count(*) FROM series") == [(2,)]


def test_sqlite(setup, project):
    rows = [
        (1, "2024-04-30 23:59:59", 0),
        (1, "2024-05-01T00:00:00", 0.1),
        (1, "2024-04-30T23:00:00Z", "12345678901234567.89"),
        (2, "2024-05-01 23:59:59.5", None),
        (2, "2024-05-02", 5),
        (3, "2024-05-01 12:00", "of another series"),
    ]
    with closing(sqlite3.connect(project.root / "plant.db")) as database, database:
        database.executescript("""
            CREATE TABLE series (id, station); INSERT INTO series VALUES (1, 'A'), (2, 'B');
            CREATE TABLE readings (series_id, ts, value)""")
        database.executemany("INSERT INTO readings VALUES (?, ?, ?)", rows)
    setup.sql_source("sqlite:///plant.db", timezone="Europe/Vienna")
    assert setup.export().lines == [
        "A,load,2024-05-01T00:00:00+02:00,0.1",
        "A,load,2024-05-01T01:00:00+02:00,12345678901234567.89",
        "B,load,2024-05-01T23:59:59.500000+02:00,",
    ]
    seconds = "SELECT series_id, strftime('%s', ts, '+00:00') + 0 AS ts, value FROM readings"
    setup.sql_source("sqlite:///plant.db", values={"query": seconds, **COLUMNS})
    assert "neither timestamps nor ISO 8601 text" in setup.failure()


def test_sqlite_timestamps_in_another_spelling_are_read_or_named(setup, project):
    def store(script):
        with closing(sqlite3.connect(project.root / "plant.db")) as database:
            database.executescript(script)

    store("""CREATE TABLE series (id, station); INSERT INTO series VALUES (1, 'A');
             CREATE TABLE readings (series_id, ts, value);
             INSERT INTO readings VALUES (1, '2024-05-01 05:00', 1), (1, '01.05.2024 10:00', 2)""")
    setup.sql_source("sqlite:///plant.db", timezone="Europe/Vienna")
    assert setup.export().lines[1] == "A,load,2024-05-01T10:00:00+02:00,2"
    store("INSERT INTO readings VALUES (1, 1714550400, 3)")
    assert '"1714550400", which is not a timestamp' in setup.failure()


@pytest.mark.services
@pytest.mark.parametrize(
    ("time", "kind", "value", "hour"),
    [
        ("DATETIME(6)", "DECIMAL(38,20)", "123456789012345678.00000000000000000010", "12"),
        ("TIMESTAMP NULL", "DOUBLE", "0.30000000000000004", "09"),
        ("DATETIME", "FLOAT", "1.2345678", "12"),
    ],
)
def test_mariadb(setup, mariadb, time, kind, value, hour):
    url = mariadb()
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as database:
        for statement in (
            "SET time_zone = '+05:00'",
            "CREATE TABLE series AS SELECT 1 AS id, 'Ä' AS station",
            f"CREATE TABLE readings (series_id INT, ts {time}, value {kind})",
            f"INSERT INTO readings VALUES (1, '2024-05-01 12:00', {value}), (1, '2024-05-03', 1)",
        ):
            database.exec_driver_sql(statement)
    setup.sql_source(url, timezone="Europe/Vienna")
    assert setup.export().lines == [f"Ä,load,2024-05-01T{hour}:00:00+02:00,{value}"]


@pytest.mark.parametrize(
    "emptying",
    [
        "TRUNCATE readings",
        "DROP TABLE readings; CREATE TABLE readings (series_id int, ts timestamptz, value int)",
    ],
)
def test_a_table_that_is_reloaded_as_the_read_begins_is_not_exported_as_empty(
    setup, project, emptying
):
    setup.postgres(*hourly("1"))
    setup.job(retry={"max_attempts": 2, "interval_seconds": 0})
    with connect(project.url) as loader, ThreadPoolExecutor(1) as pool:
        loader.execute(
            f"BEGIN; {emptying}; INSERT INTO readings VALUES (1, '2024-05-01 10:00Z', 2)"
        )

        def commit_once_awaited():
            eventually(lambda: project.sql("SELECT FROM pg_locks WHERE NOT granted"))
            loader.execute("COMMIT")

        pool.submit(commit_once_awaited)
        assert setup.export().values == ["2"]


def store_keys(setup, url, kind, in_catalog, in_values):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as database:
        database.exec_driver_sql("CREATE TABLE series (id VARCHAR(9), station TEXT)")
        database.exec_driver_sql(
            f"CREATE TABLE readings (series_id {kind}, ts DATETIME, value INT)"
        )
        for key, point in zip(in_catalog, "AB", strict=False):
            database.exec_driver_sql(f"INSERT INTO series VALUES ('{key}', '{point}')")
        for n, key in enumerate(in_values):
            database.exec_driver_sql(
                f"INSERT INTO readings VALUES ('{key}', '2024-05-01 0{n}:00', {n})"
            )
    setup.sql_source(url, timezone="UTC")
    setup.block(points=["A"])


@pytest.mark.parametrize("listed", [1000, 0])
@pytest.mark.parametrize(
    ("kind", "in_catalog", "in_values", "values"),
    [
        ("TEXT COLLATE NOCASE", ["P1"], ["P1", "p1", "P2"], ["0", "1"]),
        ("TEXT COLLATE NOCASE", ["pH", "ph"], ["pH", "ph"], ["0"]),
        ("TEXT", ["P1"], ["P1", "p1"], ["0"]),
        ("TEXT", ["01"], ["01", "1"], ["0"]),
        ("REAL", ["1.0"], ["1", "10"], ["0"]),
    ],
)
def test_the_database_decides_whether_another_spelling_is_the_same_series(
    setup, project, monkeypatch, listed, kind, in_catalog, in_values, values
):
    monkeypatch.setattr("dds_pipelines.exports.sources.sql._MOST_KEYS_LISTED", listed)
    store_keys(setup, f"sqlite:///{project.root}/plant.db", kind, in_catalog, in_values)
    assert setup.export().values == values


def test_a_spelling_that_fits_two_series_is_refused(setup, project):
    url = f"sqlite:///{project.root}/plant.db"
    store_keys(setup, url, "TEXT COLLATE NOCASE", ["pH", "ph"], ["PH"])
    assert '"PH" may be "pH" or "ph"' in setup.failure()


@pytest.mark.services
def test_mariadb_ignores_case_accents_and_trailing_spaces_in_keys(setup, mariadb):
    store_keys(setup, mariadb(), "VARCHAR(9)", ["Pé"], ["Pé", "pe", "Pé ", "Pf"])
    assert setup.export().values == ["0", "1", "2"]
