"""PostgreSQL itself judges: binary rows must store what the values' text would."""

from datetime import UTC
from decimal import Decimal, localcontext

import numpy as np
import psycopg
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.storage.binary_rows import BINARY_HEADER, BINARY_TRAILER, binary_rows
from dds_pipelines.storage.connections import connect
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.digits import digits_of

DIGITS = st.text("0123456789", min_size=1, max_size=6) | st.text("0159", min_size=1, max_size=80)
PLAIN = st.tuples(st.sampled_from(["", "-"]), DIGITS, st.just("") | DIGITS.map(".{}".format))
PLAIN = PLAIN.map("".join)
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
VALUES = {
    "smallint": (st.integers(-(2**15), 2**15 - 1), pa.int64()),
    "integer": (st.integers(-(2**31), 2**31 - 1), pa.int32()),
    "bigint": (st.integers(-(2**63), 2**63 - 1), pa.int64()),
    "real": (st.floats(-(2**100), 2**100, width=32), pa.float32()),
    "double precision": (st.floats(allow_nan=False, allow_infinity=False), pa.float64()),
    "boolean": (st.booleans(), pa.bool_()),
    "date": (st.dates(), pa.date32()),
    "timestamp without time zone": (st.datetimes(), pa.timestamp("us")),
    "timestamp(3) without time zone": (st.datetimes(), pa.timestamp("us")),
    "timestamp with time zone": (st.datetimes(timezones=st.just(UTC)), pa.timestamp("us", "UTC")),
    "numeric": (PLAIN, pa.string()),
    "numeric(90,2)": (PLAIN, pa.string()),
    "text": (TEXT, pa.string()),
    "character(8)": (TEXT, pa.string()),
    "character varying(8)": (TEXT, pa.string()),
}


@pytest.fixture
def database(empty_database):
    with connect(empty_database) as connection:
        yield connection


def stored(database, types, write):
    columns = ", ".join(f"c{n} {kind}" for n, kind in enumerate(types))
    with database.transaction(force_rollback=True):
        database.execute(f"CREATE TEMP TABLE t ({columns})")
        write(database.cursor())
        return database.execute("SELECT t::text FROM t").fetchall()


def from_binary(database, types, rows):
    def write(cursor):
        with cursor.copy("COPY t FROM STDIN (FORMAT binary)") as copy:
            copy.write(BINARY_HEADER + bytes_of(rows).to_pybytes() + BINARY_TRAILER)

    return stored(database, types, write)


def from_text(database, types, rows):
    def write(cursor):
        with cursor.copy("COPY t FROM STDIN") as copy:
            for row in rows:
                copy.write_row([None if value is None else str(value) for value in row])

    return stored(database, types, write)


@pytest.mark.services
@settings(max_examples=300)
@given(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4), st.booleans(), st.data())
def test_binary_rows_store_what_their_text_would(database, types, as_text, data):
    row = st.tuples(*(VALUES[kind][0] | VALUES[kind][0] | st.none() for kind in types))
    skipped, *rows = data.draw(st.lists(row, min_size=2, max_size=6))
    columns = [
        pa.array([None if v is None else str(v) for v in values], pa.string())
        if as_text
        else pa.array(values, VALUES[kind][1])
        for kind, values in zip(types, zip(skipped, *rows, strict=True), strict=True)
    ]
    encoded = binary_rows([column[1:] for column in columns], types)
    assert from_binary(database, types, encoded) == from_text(database, types, rows)
    # A slice's hash must not depend on the rows of other slices.
    assert binary_rows([column[1:2] for column in columns], types)[0] == encoded[0]


@settings(max_examples=300)
@given(
    st.sampled_from(list(VALUES)),
    st.text("019-+.eEx: T", max_size=6)
    | st.from_regex(
        r"[02]00[04]-0[02]-[023][09]([ T][02][04](:[06]0(:[06]0(\.[09]{1,7})?)?)?(Z|\+01)?)?",
        fullmatch=True,
    ),
)
def test_odd_text_is_left_to_the_server_or_means_the_same(database, kind, text):
    encoded = binary_rows([pa.array([text])], [kind])
    if encoded is not None and "char" not in kind:
        assert from_binary(database, [kind], encoded) == from_text(database, [kind], [[text]])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("smallint", 2**15),
        ("smallint", "0xFFFF"),
        ("bigint", 1.5),
        ("real", 0.1),
        ("double precision", "1e999"),
        ("real", "1e-50"),
        ("numeric", "1e3"),
        ("numeric", "NaN"),
        ("numeric", "1.2.3"),
        ("numeric", "1" * 81),
        ("date", "0000-01-01"),
        ("timestamp without time zone", "2024-01-01 10:00:00+01"),
        ("timestamp with time zone", "2024-01-01 10:00:00"),
        ("integer[]", "{1}"),
    ],
)
def test_what_only_the_server_can_judge_is_not_encoded(kind, value):
    assert binary_rows([pa.array([value])], [kind]) is None


def test_the_server_still_refuses_what_is_too_long_for_its_column(database):
    for kind in ("character varying(2)", "numeric(2,0)"):
        with pytest.raises(psycopg.DataError):
            from_binary(database, [kind], binary_rows([pa.array(["123"])], [kind]))


@given(st.lists(st.tuples(st.integers(0, 2), PLAIN | st.none()), min_size=1))
def test_digits_add_up_exactly_and_keep_the_scale(rows):
    codes, texts = zip(*rows, strict=True)
    sums = digits_of(pa.array(texts, pa.string())).sums(np.array(codes), 3)
    with localcontext(prec=200):
        expected = [
            sum((Decimal(t) for c, t in rows if c == n and t), Decimal(0)) for n in range(3)
        ]
    assert list(map(str, sums)) == list(map(str, expected))
