from datetime import UTC, date, datetime
from decimal import Decimal

import psycopg
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg import sql

from dds_pipelines.core.errors import BadData
from dds_pipelines.storage.connections import connect
from dds_pipelines.storage.copy import copy_batches

TABLE = sql.Identifier("odd %s table")


@pytest.fixture
def connection(empty_database):
    with connect(empty_database) as connection:
        yield connection


def create(connection, columns):
    connection.execute(sql.SQL("CREATE TABLE {} ({})").format(TABLE, sql.SQL(columns)))


def rows(connection):
    return connection.execute(sql.SQL("SELECT * FROM {}").format(TABLE)).fetchall()


def test_any_text_arrives_unchanged_and_null_stays_apart_from_empty(connection):
    create(connection, '"Betrag %" text')
    awkward = st.sampled_from(["", "\\.", "\\N", "a\n\\.\nb", '"', "\r", "\t", "\\", "NULL"])

    @settings(max_examples=40)
    @given(st.lists(st.none() | awkward | st.text().filter(lambda text: "\0" not in text)))
    def check(values):
        with connection.transaction(force_rollback=True):
            batch = pa.record_batch({"Betrag %": pa.array(values, pa.string())})
            assert copy_batches(connection, TABLE, [batch]) == len(values)
            assert [value for (value,) in rows(connection)] == values

    check()


def test_typed_values_arrive_exactly(connection):
    create(connection, "a numeric, b numeric, c float8, d date, e timestamptz, f bytea, g bool")
    row = (
        "123456789012345678901234567890123456789012.10",
        Decimal("9.10"),
        0.1 + 0.2,
        date(7, 1, 5),
        datetime(2024, 10, 27, 0, 30, 0, 1, UTC),
        b"\x00\xff",
        False,
    )
    batch = pa.record_batch([pa.array([value]) for value in row], list("1234567"))
    copy_batches(connection, TABLE, [batch], columns=list("abcdefg"))
    (stored,) = rows(connection)
    assert (str(stored[0]), str(stored[1]), *stored[2:]) == (row[0], "9.10", *row[2:])


def test_batches_that_only_the_server_can_read_go_between_binary_ones(connection):
    create(connection, "a numeric")
    texts = [["9.10", None], ["NaN", "1e+3"], [], ["-0.5"]]
    batches = [pa.record_batch({"a": pa.array(part, pa.string())}) for part in texts]
    assert copy_batches(connection, TABLE, batches, sql_types=["numeric"]) == 5
    assert [str(value) for (value,) in rows(connection)] == ["9.10", "None", "NaN", "1000", "-0.5"]


def test_no_batches_copy_nothing(connection):
    create(connection, "a int")
    assert copy_batches(connection, TABLE, []) == 0


def test_a_reader_that_fails_half_way_leaves_no_rows(connection):
    create(connection, "a int")

    def batches():
        yield pa.record_batch({"a": range(200_000)})
        raise BadData("cut off")

    with pytest.raises(BadData):
        copy_batches(connection, TABLE, batches())
    assert rows(connection) == []


def test_a_refusal_by_the_server_is_raised_however_much_follows(connection):
    create(connection, "a int")
    batch = pa.record_batch({"a": ["not a number"] * 200_000})
    with pytest.raises(psycopg.errors.InvalidTextRepresentation):
        copy_batches(connection, TABLE, [batch] * 5)
    assert rows(connection) == []
