"""Cells as readers deliver them: text, values that already have a type, or a mix of both."""

import json
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular.arrays import amend, bytes_of, keep, map_distinct, matches, single
from dds_pipelines.tabular.columns import ColumnType

# A worksheet column. A cell that was a number or a date is formatted plainly in any notation.
MIXED = pa.struct([("written", pa.string()), ("plain", pa.string())])


def unpacked(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert cells to one array, with one type for all kinds of text."""
    cells = single(cells)
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if cells.type in (pa.large_string(), pa.string_view(), pa.null()):
        return cells.cast(pa.string())
    return cells


def as_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Format typed values exactly: a float as the shortest text that gives it back."""
    cells = unpacked(cells)
    if cells.type == MIXED:
        return pc.coalesce(*cells.flatten())
    if pa.types.is_nested(cells.type):
        return keep(pa.array(map(to_json, cells.to_pylist()), pa.string()), cells.is_valid())
    if cells.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(cells.type):
        # Not by distinct value: `take` would reserve the mean size of those for every row.
        texts = (None if value is None else f"\\x{value.hex()}" for value in cells.to_pylist())
        return pa.array(texts, pa.string(), size=len(cells))
    if isinstance(cells.type, pa.BaseExtensionType):
        return pa.array([None if v is None else str(v) for v in cells.to_pylist()], pa.string())
    text = cells.cast(pa.string())
    # Arrow would write an id of eleven digits as 1.2345678901e+10. From 1e+16 on the exponent
    # stays, since a float no longer knows its last digits.
    return without_exponent(text, r"e\+1[0-5]$") if pa.types.is_floating(cells.type) else text


def without_exponent(numbers: pa.Array, pattern: str) -> pa.Array:
    """Write out in full the numbers whose exponent fits the pattern."""
    if b"e" not in bytes_of(numbers).to_pybytes():
        return numbers
    return amend(
        numbers,
        matches(numbers, pattern),
        lambda some: map_distinct(some, lambda number: f"{Decimal(number):f}"),
    )


def widened(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Integers or times in another width or unit, if the cast changes no value."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_integer(cells.type) and pa.types.is_integer(kind):
            return cells.cast(kind)
        are_times = pa.types.is_timestamp(cells.type) and pa.types.is_timestamp(kind)
        if are_times and bool(cells.type.tz) == bool(kind.tz):
            ends = pc.min_max(pc.year(cells.view(pa.timestamp(cells.type.unit)))).as_py().values()
            return cells.cast(kind) if all(n is None or 1 <= n <= 9999 for n in ends) else None
    return None


def to_json(value: Any) -> str:
    """Format a value as compact JSON."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def type_of(arrow_type: pa.DataType) -> ColumnType:
    """The column type that holds such values without loss."""
    if pa.types.is_dictionary(arrow_type):
        return type_of(arrow_type.value_type)
    if pa.types.is_timestamp(arrow_type):
        return "timestamptz" if arrow_type.tz else "timestamp"
    kinds: dict[ColumnType, bool] = {
        "decimal": pa.types.is_decimal(arrow_type) or arrow_type == pa.uint64(),
        "integer": pa.types.is_integer(arrow_type),
        "float": pa.types.is_floating(arrow_type),
        "boolean": pa.types.is_boolean(arrow_type),
        "date": pa.types.is_date(arrow_type),
        "json": pa.types.is_nested(arrow_type) and arrow_type != MIXED,
    }
    return next((kind for kind, fits in kinds.items() if fits), "text")
