"""Rows from a database driver as Arrow arrays, with no digit lost."""

import codecs
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from operator import length_hint
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.gathering import gathered
from dds_pipelines.tabular.arrays import amend, map_distinct
from dds_pipelines.tabular.cells import to_json

BATCH_BYTES = 2 * 2**20
_LONGEST_STR = 4 * BATCH_BYTES
_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    date: pa.date32(),
}


class Utf8(bytes):
    """A very long text, undecoded: with one wide letter in it, a `str` takes up to four times."""


def decoded(raw: bytes) -> str | Utf8:
    """A driver's UTF-8 as text that `exact_array` takes."""
    if len(raw) <= _LONGEST_STR:
        return raw.decode()
    pieces = (raw[at : at + BATCH_BYTES] for at in range(0, len(raw), BATCH_BYTES))
    deque(codecs.iterdecode(pieces, "utf-8"), maxlen=0)  # raises unless it is valid
    return Utf8(raw)


def row_batches(rows: Iterable[Sequence[Any]], most: int) -> Iterator[list[Sequence[Any]]]:
    """Batches of a few megabytes. Each row is measured, as it may be far larger than the last."""
    return gathered(
        rows, lambda row: (1, sum(map(length_hint, row), 8 * len(row))), most, BATCH_BYTES
    )


def exact_batch(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> pa.RecordBatch:
    """Convert a driver's rows to an Arrow batch, each column by `exact_array`.

    So decimals are always plain text, and SQLite's columns may change type between batches.
    Times with an offset become instants in UTC.
    """
    return pa.record_batch([exact_array(values) for values in zip(*rows, strict=True)], names)


def plain_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give a driver's own Arrow batch the types that `exact_batch` would have given its rows."""
    return pa.record_batch(list(map(_plain, batch.columns)), batch.schema.names)


def _plain(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_decimal(kind):
        # Arrow writes the zero of a decimal(38,20) as 0E-20.
        text = values.cast(pa.string())
        has_exponent = pc.match_substring(text, "E").fill_null(False)
        return amend(text, has_exponent, lambda some: map_distinct(some, _without_exponent))
    if pa.types.is_large_string(kind) or pa.types.is_time(kind):
        return values.cast(pa.string())
    if pa.types.is_timestamp(kind) and kind.tz:
        return values.cast(pa.timestamp("us", "UTC"))
    if pa.types.is_integer(kind):
        return values.cast(pa.int64())
    return values.cast(pa.binary()) if pa.types.is_large_binary(kind) else values


def _without_exponent(number: str) -> str:
    return f"{Decimal(number):f}"


def exact_array(values: Sequence[Any]) -> pa.Array:
    """Convert a column's values to Arrow: typed if they share a type, and otherwise as text."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1:
        kind = kinds.pop() if kinds else str
        if kind is datetime:
            aware = next(filter(None, values)).tzinfo is not None
            return pa.array(values, pa.timestamp("us", "UTC" if aware else None))
        if kind in _TYPES:
            with suppress(OverflowError):
                return pa.array(values, _TYPES[kind])
    if kinds == {int, float}:
        # Arrow refuses an integer that no float equals.
        with suppress(pa.ArrowInvalid, OverflowError):
            return pa.array(values, pa.float64())
    return pa.array(map(_formatted, values), pa.string(), size=len(values))


def _formatted(value: Any) -> str | Utf8 | None:
    match value:
        case None | str() | Utf8():
            return value
        case Decimal():
            return format(value, "f")
        case bytes() | bytearray() | memoryview():
            return f"\\x{value.hex()}"
        case dict() | list() | tuple():
            return to_json(value)
        case timedelta():
            return f"{value.days} days {value.seconds}.{value.microseconds:06} seconds"
    return str(value)
