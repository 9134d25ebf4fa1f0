import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines.storage.table_locks import TableInUse, lock_tables

TABLES = [("public", "free"), ("public", 'odd %s "name"'), ("public", "absent")]
ODD = '"odd %s ""name"""'


@pytest.fixture
def reader(empty_database):
    with connect(f"{empty_database}&application_name=report") as connection:
        connection.execute(f"CREATE TABLE free (); CREATE TABLE {ODD} ()")
        connection.execute(f"BEGIN; SELECT FROM {ODD}")
        yield connection


def truncate(url, seconds):
    with connect(url) as connection, connection.transaction():
        lock_tables(connection, TABLES, seconds)
        connection.execute(f"TRUNCATE free, {ODD}")
        return fetch_value(connection, "SHOW lock_timeout")


@pytest.mark.services
def test_an_idle_reader_is_named_and_new_readers_get_through(empty_database, reader):
    with ThreadPoolExecutor(1) as pool, connect(empty_database) as newcomer:
        waiting = pool.submit(truncate, empty_database, 3)
        queued = "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'relation'"
        while not fetch_value(newcomer, queued):
            time.sleep(0.01)
        newcomer.execute(f"SELECT FROM free, {ODD}")
        assert not waiting.done()
        with pytest.raises(TableInUse) as refusal:
            waiting.result()
    assert f"session {reader.info.backend_pid} (login " in str(refusal.value)
    assert "program report, idle in transaction since" in str(refusal.value)


@pytest.mark.services
def test_a_reader_that_ends_in_time_is_waited_for(empty_database, reader):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(truncate, empty_database, 30)
        time.sleep(1.2)
        assert not waiting.done()
        reader.execute("COMMIT")
        assert waiting.result() == "0"
