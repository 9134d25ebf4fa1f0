from datetime import datetime
from decimal import Decimal

import pyarrow as pa

from dds_pipelines.sources.sql.values import exact_array
from dds_pipelines.tabular.columns import SQL_TYPES, Column
from dds_pipelines.tabular.validation import (
    Failure,
    Validator,
    header_failures,
    total_failures,
    warm_up,
)


def test_every_declared_type_passes_as_its_arrow_form():
    warm_up()
    columns = [Column(kind, kind) for kind in SQL_TYPES]
    batch = pa.record_batch({column.name: pa.nulls(2, column.arrow_type) for column in columns})
    assert Validator(columns).failures(batch) == []


def test_all_failures_come_in_one_go():
    validator = Validator(
        [Column("id", "integer", required=True), Column("code"), Column("day", "date")],
        rules={"id": {"positive": lambda ids: ids > 0}},
        unique=["code"],
    )
    batch = pa.record_batch({"id": [1, None, -1], "code": ["a", "a", "b"], "day": [1, 2, 3]})
    assert {(f.column, f.check, f.row) for f in validator.failures(batch)} == {
        ("id", "required", 1),
        ("id", "positive", 2),
        ("code", "unique", 0),
        ("code", "unique", 1),
        ("day", "type", None),
    }


def test_headers_are_compared_both_ways():
    assert set(header_failures(["a", "x", "y"], ["a", "b"])) == {
        Failure("b", "missing_column"),
        Failure("x", "extra_column"),
        Failure("y", "extra_column"),
    }


def test_totals_differ_by_their_last_digit():
    total, nearly = Decimal("1" * 40 + ".01"), Decimal("1" * 40 + ".02")
    expected = {"rows": 3, "sum": total, "empty": None}
    assert total_failures(expected, expected) == []
    assert total_failures(expected | {"sum": nearly}, expected) == [
        Failure("sum", "differs", None, nearly)
    ]
    assert [failure.column for failure in total_failures({}, expected)] == ["rows", "sum"]


def test_times_keep_their_offset_once_pandera_is_loaded():
    assert header_failures(["a"], ["a"]) == []
    moment = datetime.fromisoformat("2024-01-01T00:30+01:00")
    assert exact_array([moment]).to_pylist() == pa.array([moment]).to_pylist() == [moment]
