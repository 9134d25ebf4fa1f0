"""Arrow columns as rows of COPY's binary format, which costs the server a third less than text."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular.arrays import bytes_of, matches, offsets_of
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.digits import Digits, Numbers, digits_of

BINARY_HEADER, BINARY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"

# A part of each row: numbers in their wire format, or bytes of any length.
_Piece: TypeAlias = tuple[str, Numbers | int] | pa.Array

_TEXTS = ("text", "character varying", "character")
# For each type: Arrow's type, its wire format, and what besides text it may be cast from.
_FIXED: dict[str, tuple[pa.DataType, str, Callable[[pa.DataType], bool]]] = {
    "smallint": (pa.int16(), ">i2", pa.types.is_integer),
    "integer": (pa.int32(), ">i4", pa.types.is_integer),
    "bigint": (pa.int64(), ">i8", pa.types.is_integer),
    "real": (pa.float32(), ">f4", pa.types.is_float32),
    "double precision": (pa.float64(), ">f8", pa.types.is_float64),
    "boolean": (pa.bool_(), "u1", pa.types.is_boolean),
    "date": (pa.date32(), ">i4", pa.types.is_date32),
    "timestamp without time zone": (
        pa.timestamp("us"),
        ">i8",
        lambda kind: pa.types.is_timestamp(kind) and not kind.tz,
    ),
    "timestamp with time zone": (
        pa.timestamp("us", "UTC"),
        ">i8",
        lambda kind: pa.types.is_timestamp(kind) and bool(kind.tz),
    ),
}
# Days after 1970: PostgreSQL counts from 2000, and its text knows no year 0.
_EPOCH, _YEAR_1, _YEAR_10000 = 10_957, -719_162, 2_932_897
_DAY = 86_400 * 10**6


class _NeedsText(Exception):
    """Only the server can say what the value means."""


def binary_rows(
    columns: Sequence[pa.Array],
    sql_types: Sequence[str],
    digits: Mapping[int, Digits | None] | None = None,
) -> pa.Array | None:
    """Encode rows for binary COPY, or return None unless that surely stores what their text would.

    `digits` are those of the columns, by position, that the caller has cut up already.
    """
    names = [re.sub(r"\(.*\)", "", sql_type) for sql_type in sql_types]
    if not set(names) <= {*_TEXTS, *_FIXED, "numeric"}:
        return None
    pieces: list[_Piece] = [(">i2", len(columns))]
    try:
        for number, (values, name) in enumerate(zip(columns, names, strict=True)):
            if name == "numeric":
                known = (digits or {}).get(number) or digits_of(as_text(values))
                pieces.append(_numeric(values, known))
            else:
                pieces += _text(as_text(values)) if name in _TEXTS else _fixed(values, name)
    except (_NeedsText, pa.ArrowInvalid):
        return None
    return _joined(pieces, len(columns[0]))


def binary_array(data: Any, offsets: Numbers) -> pa.Array:
    """Wrap bytes and their offsets as an Arrow array, without copying them."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _text(values: pa.Array) -> list[_Piece]:
    return [_lengths(values, np.diff(offsets_of(values))), values.view(pa.binary())]


def _fixed(values: pa.Array, name: str) -> list[_Piece]:
    kind, wire_format, is_castable = _FIXED[name]
    if (
        _only_arrow_reads(values.drop_null(), kind)
        if values.type == pa.string()
        else not is_castable(values.type)
    ):
        raise _NeedsText
    numbers = _numbers(values.cast(kind))
    # Arrow reads a number that is too small as zero, which the server refuses.
    is_float_text = pa.types.is_floating(kind) and values.type == pa.string()
    if is_float_text and matches(values.filter(numbers == 0), "[1-9]").true_count:
        raise _NeedsText
    if not values.null_count:
        return [_lengths(values, np.dtype(wire_format).itemsize), (wire_format, numbers)]
    present = _is_present(values)
    lengths = present * np.int32(np.dtype(wire_format).itemsize)
    return [_lengths(values, lengths), _varying(numbers[present].astype(wire_format), lengths)]


def _only_arrow_reads(text: pa.Array, kind: pa.DataType) -> bool:
    """Whether Arrow could accept texts that the server refuses, such as 0xFFFF or a bare hour."""
    raw, offsets = np.frombuffer(bytes_of(text), np.uint8), offsets_of(text)
    if pa.types.is_timestamp(kind):
        timed = offsets[:-1][np.diff(offsets) > len("2024-01-01")] - offsets[0]
        return bool((raw.take(timed + len("2024-01-01 10"), mode="clip") != ord(":")).any())
    return bool(pa.types.is_integer(kind) and (raw > ord("9")).any())


def _numbers(values: pa.Array) -> Numbers:
    kind = values.type
    if pa.types.is_temporal(kind):
        values = values.view(pa.int32() if pa.types.is_date(kind) else pa.int64())
    elif pa.types.is_boolean(kind):
        values = values.cast(pa.uint8())
    numbers: Numbers = (values.fill_null(0) if values.null_count else values).to_numpy()
    # Arrow reads a number that is too large as infinity, which the server refuses.
    if pa.types.is_floating(kind) and not np.isfinite(numbers).all():
        raise _NeedsText
    if pa.types.is_temporal(kind):
        day = 1 if pa.types.is_date(kind) else _DAY
        if numbers.min() < _YEAR_1 * day or numbers.max() >= _YEAR_10000 * day:
            raise _NeedsText
        return numbers - _EPOCH * day
    return numbers


def _numeric(values: pa.Array, digits: Digits | None) -> pa.Array:
    """Encode numerics in 16-bit words: two for the length, count, weight, sign, scale, groups."""
    if digits is None:
        raise _NeedsText
    whole, fraction = (digits.whole + 3) >> 2, (digits.scale + 3) >> 2
    count = whole + fraction
    words = np.zeros((len(values), 6 + len(digits.groups)), ">i2")
    header = (8 + 2 * count, count, whole - 1, digits.is_negative * 0x4000, digits.scale)
    for place, numbers in enumerate((*header, *digits.groups), 1):
        words[:, place] = numbers
    # Each value sends its own groups alone, so that its bytes do not depend on its neighbours.
    is_sent, sizes = np.ones(words.shape, bool), 6 + count
    for place in range(len(digits.groups)):
        distance = place - digits.whole_places
        is_sent[:, 6 + place] = whole >= -distance if distance < 0 else fraction > distance
    if values.null_count:
        is_null = ~_is_present(values)
        words[is_null, :2], is_sent[is_null, 2:], sizes[is_null] = -1, False, 2
    return _varying(words.ravel().compress(is_sent.ravel()), 2 * sizes)


def _is_present(values: pa.Array) -> Numbers:
    present: Numbers = values.is_valid().to_numpy(zero_copy_only=False)
    return present


def _lengths(values: pa.Array, lengths: Numbers | int) -> _Piece:
    return ">i4", np.where(_is_present(values), lengths, -1) if values.null_count else lengths


def _varying(data: Numbers, lengths: Numbers) -> pa.Array:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return binary_array(data.view(np.uint8), offsets)


def _joined(pieces: list[_Piece], rows: int) -> pa.Array:
    """Join the pieces into rows. Neighbours of a fixed size are merged first, which is faster."""
    arrays = []
    for is_fixed, group in groupby(pieces, lambda piece: isinstance(piece, tuple)):
        run = list(group)
        if not is_fixed:
            arrays += run
            continue
        block = np.empty(rows, [("", wire_format) for wire_format, _ in run])
        for field, (_, numbers) in zip(block.dtype.names or (), run, strict=True):
            block[field] = numbers
        offsets = np.arange(0, block.nbytes + 1, block.itemsize, dtype=np.int32)
        arrays.append(binary_array(block.view(np.uint8), offsets))
    return pc.binary_join_element_wise(*arrays, b"", null_handling="replace")
