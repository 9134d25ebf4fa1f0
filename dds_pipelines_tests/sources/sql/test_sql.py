import sqlite3
import threading
from contextlib import closing

import psycopg
import pytest

from dds_pipelines.core.errors import DdsError, Unreachable
from dds_pipelines.sources.sql.database import QueryFailed, SqlDatabase

ENDLESS = {
    "sqlite": "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT sum(i) FROM n",
    "postgresql": "SELECT pg_sleep(600)",
    "mysql": "SELECT sum(seq % 7) FROM seq_1_to_100000000000",
}


@pytest.fixture(params=["sqlite", "postgresql", pytest.param("mysql", marks=pytest.mark.services)])
def database(request, tmp_path):
    sqlite3.connect(tmp_path / "a file?.db").close()
    url = {
        "sqlite": lambda: "sqlite:///a%20file%3F.db",
        "postgresql": lambda: request.getfixturevalue("empty_database"),
        "mysql": lambda: request.getfixturevalue("mariadb")(),
    }[request.param]()
    with SqlDatabase(url, tmp_path) as opened:
        yield opened


def test_a_source_refuses_writes(database):
    with pytest.raises(QueryFailed):
        database.rows("CREATE TABLE t (n integer)")


def test_a_query_can_be_interrupted_from_another_thread(database):
    ended = threading.Event()

    def interrupt():
        # Again and again, as a cancel does: the query may not have begun yet.
        while not ended.wait(0.3):
            database.interrupt()

    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    with pytest.raises(DdsError):
        list(database.batches(ENDLESS[database.dialect]))
    ended.set()
    thread.join()


def test_decimals_arrive_as_plain_text(empty_database, tmp_path):
    with SqlDatabase(empty_database, tmp_path) as database:
        [batch] = database.batches(
            "SELECT 0.000000000000000000012345678901234567890 AS n, '5%' AS t"
        )
    assert batch.to_pylist() == [{"n": "0.000000000000000000012345678901234567890", "t": "5%"}]


def test_batches_of_large_values_stay_small(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as file, file:
        file.execute("CREATE TABLE t (v)")
        file.executemany("INSERT INTO t VALUES (zeroblob(50000))", [()] * 500)
    with SqlDatabase("sqlite:///a.db", tmp_path) as database:
        batches = list(database.batches("SELECT v FROM t"))
    assert sum(map(len, batches)) == 500
    assert max(batch.nbytes for batch in batches) < 4 * 2**20


def test_a_missing_or_foreign_file_is_named_and_not_created(tmp_path):
    (tmp_path / "notes.db").write_text("These are notes, and no database of any kind.")
    for name, reason in (("none.db", "There is no SQLite file"), ("notes.db", "not a database")):
        with pytest.raises(Unreachable, match=reason):
            SqlDatabase(f"sqlite:///{name}", tmp_path)
    assert not (tmp_path / "none.db").exists()


def test_a_stream_from_postgresql_is_whole_and_takes_few_round_trips(
    empty_database, tmp_path, monkeypatch
):
    trips, fetch = [], psycopg.ServerCursor._fetch_gen
    monkeypatch.setattr(
        psycopg.ServerCursor, "_fetch_gen", lambda *call: trips.append(1) or fetch(*call)
    )
    query = "SELECT generate_series(1, 5000)"
    with SqlDatabase(empty_database, tmp_path) as database, database.stream(query) as result:
        rows = [*result.fetchmany(1234), *result.fetchall()]
    assert rows == [(number,) for number in range(1, 5001)]
    assert 1 < len(trips) < 50
