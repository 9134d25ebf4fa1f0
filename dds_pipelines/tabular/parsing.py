"""Turns the cells of one column into values of its declared type."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular import numbers
from dds_pipelines.tabular.arrays import (
    bytes_of,
    first_row,
    keep,
    map_distinct,
    mask_of,
    tidy,
    without_nul,
)
from dds_pipelines.tabular.cells import MIXED, as_text, unpacked, widened
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.time_patterns import UNIX_FORMATS
from dds_pipelines.tabular.times import LOCAL, PERIOD, UTC, TimeReader, Times, without_offset

_TRUE = ("true", "t", "yes", "y", "1", "ja", "j", "wahr", "sand", "x")
_FALSE = ("false", "f", "no", "n", "0", "nein", "nej", "falsch", "falsk")
_DATED = ("date", "timestamp", "timestamptz")
_NUMERIC = ("integer", "decimal", "float")
_WHAT = {
    "integer": "a whole number of at most 64 bits",
    "decimal": "a number",
    "float": "a number",
    "boolean": "true or false",
    "date": "a date",
    "timestamp": "a date and time",
    "timestamptz": "a date and time",
    "json": "JSON",
}


class Parsed(NamedTuple):
    """A column's typed values, and the mask of the cells that did not parse."""

    values: pa.Array  # of the column's Arrow type; null where empty or unparseable
    invalid: pa.Array  # true where a cell holds something that is unparseable; never null


class ColumnParser:
    """Parses one column of one file, batch by batch.

    `look_ahead` yields the column's cells from the top. It is called at most once, at the first
    value with two readings. Leave it out only where `parse` gets the whole column at once.
    """

    def __init__(
        self,
        column: Column,
        notation: Notation | None = None,
        look_ahead: Callable[[], Iterable[pa.Array]] = tuple,
    ) -> None:
        self.column, self.notation = column, notation or Notation()
        self.nul_values = 0  # how many have lost a NUL character so far
        self._look_ahead = look_ahead
        listed = self.notation.missing if column.type in _NUMERIC else ()
        self._missing_numbers = numbers.listed_numbers(listed, self.notation.decimal)
        self._numbers = numbers.NumberReader(self.notation.decimal, self._written_text)
        self._times = TimeReader(self.notation, self._written_text)

    def parse(self, cells: pa.Array | pa.ChunkedArray) -> Parsed:
        """Raises Ambiguous (a BadData) where neither the column nor a setting decides."""
        cells = unpacked(cells)
        if cells.type == MIXED:
            written, plain = self.parse(cells.field(0)), self._plain.parse(cells.field(1))
            values = pc.coalesce(written.values, plain.values)
            return Parsed(values, pc.or_(written.invalid, plain.invalid))
        cells = self._clean(cells) if cells.type == pa.string() else self.without_missing(cells)
        if cells.type == pa.string():
            values = self._convert(cells)
        elif cells.type == self.column.arrow_type:
            values = _within_calendar(cells) if self.column.type in _DATED else cells
        elif self.column.type == "integer" and pa.types.is_floating(cells.type):
            # Beyond 2**53 a float no longer knows its last digits.
            whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**53))
            values = keep(cells, whole).cast(pa.int64())
        elif (values := widened(cells, self.column.arrow_type)) is None:
            return self._plain.parse(as_text(cells))
        return Parsed(self.without_missing_numbers(values), _lost(cells, values))

    def parse_times(self, cells: pa.Array | pa.ChunkedArray) -> tuple[Times, pa.Array]:
        """Clock readings and offsets as written, and the mask of unparseable cells.

        For callers with a rule of their own for the hours that clock changes skip and repeat.
        """
        cells = unpacked(cells)
        if cells.type == MIXED:
            written, bad_written = self.parse_times(cells.field(0))
            plain, bad_plain = self._plain.parse_times(cells.field(1))
            return written.otherwise(plain), pc.or_(bad_written, bad_plain)
        if cells.type == pa.string():
            cells = self._clean(cells)
            times = self._times.read(cells)
        elif pa.types.is_timestamp(cells.type):
            local = pc.floor_temporal(cells.cast(pa.timestamp(cells.type.unit)), 1, "microsecond")
            times = without_offset(local.cast(LOCAL))
            if cells.type.tz:
                times = Times(times.local, keep(pa.repeat(0, len(cells)), cells.is_valid()))
        else:
            return self._plain.parse_times(as_text(cells))
        return times, _lost(cells, times.local)

    def explain(self, value: str) -> str:
        """Why a cell is unparseable, and the setting that may help."""
        shown = json.dumps(value if len(value) <= 80 else f"{value[:77]}...", ensure_ascii=False)
        kind, notation = self.column.type, self.notation
        if (
            kind.startswith("timestamp")
            and self.parse_times(pa.array([value]))[0].local[0].is_valid
        ):
            if notation.timezone:
                return f"{shown} is skipped or repeated by a clock change in {notation.timezone}."
            return f"{shown} has an offset. Declare the column as timestamptz, or set `timezone`."
        hint = ""
        if value.startswith("#") or not re.search(r"\d", value):
            hint = " If it stands for no value, list it under `missing`."
        elif kind in _NUMERIC and notation.decimal:
            hint = f' `decimal` is set to "{notation.decimal}".'
        elif kind == "date" or kind.startswith("timestamp"):
            hint = " If it is one, state its format as `time_format`."
            if re.fullmatch(r"\d{5}([.,]\d+)?", value):
                hint = " If it is a spreadsheet's day number, format the cells as dates."
            elif re.fullmatch(r"(\d{10}|\d{13})([.,]\d+)?", value):
                unix = "unix" if float(value.replace(",", ".")) < 1e10 else "unix_ms"
                hint = f" If it counts from 1970, set `time_format: {unix}`."
            elif PERIOD.search(value):
                hint = " It looks like a period. For an offset, set `time_format` with %z."
            elif notation.time_format:
                hint = f' `time_format` is set to "{notation.time_format}".'
        return f"{shown} is not {_WHAT.get(kind, kind)}.{hint}"

    @cached_property
    def _plain(self) -> "ColumnParser":
        """For cells that were typed at their source, and so follow no local notation."""
        unix = self.notation.time_format if self.notation.time_format in UNIX_FORMATS else None
        plain = self.notation.model_copy(update={"decimal": ".", "time_format": unix})
        parser = ColumnParser(self.column, plain)
        parser._missing_numbers = self._missing_numbers
        return parser

    def _written_text(self) -> Iterator[pa.Array]:
        for cells in map(unpacked, self._look_ahead()):
            text = cells.field(0) if cells.type == MIXED else as_text(cells)
            yield self.without_missing(tidy(without_nul(text)[0]))

    def _clean(self, text: pa.Array) -> pa.Array:
        text, changed = without_nul(text)
        self.nul_values += changed
        as_written = self.column.type == "json" or (
            self.column.type == "text" and self.notation.exact_text
        )
        return self.without_missing(text if as_written else tidy(text))

    def without_missing(self, cells: pa.Array) -> pa.Array:
        if not self.notation.missing:
            return cells
        return keep(cells, pc.invert(pc.is_in(as_text(cells), pa.array(self.notation.missing))))

    def without_missing_numbers(self, values: pa.Array) -> pa.Array:
        """Of parsed values. A number under `missing` stands for all its formats."""
        if not self._missing_numbers:
            return values
        return keep(values, pc.invert(numbers.among(values, self._missing_numbers)))

    def _convert(self, text: pa.Array) -> pa.Array:
        match self.column.type:
            case "text":
                return text
            case "json":
                return map_distinct(text, _if_json)
            case "boolean":
                words, truths = _truth_table()
                return truths.take(pc.index_in(pc.ascii_lower(text), words))
            case "integer":
                return self._integers(text)
            case "decimal":
                return numbers.to_decimal(self._numbers.read(text))
            case "float":
                return numbers.to_float(self._numbers.read(text), text)
            case "date":
                # The day as written: in UTC, 2024-01-01T00:00+01:00 would fall into 2023.
                return self._times.read(text).local.cast(pa.date32())
            case _:
                return self._timestamps(text)

    def _integers(self, text: pa.Array) -> pa.Array:
        # Arrow's cast would also take 0x10.
        if not bytes_of(text).to_pybytes().translate(None, b"-0123456789"):
            with suppress(pa.ArrowInvalid):
                return text.cast(pa.int64())
        return numbers.to_integer(self._numbers.read(text))

    def _timestamps(self, text: pa.Array) -> pa.Array:
        times, zone = self._times.read(text), self.notation.timezone
        if self.column.type == "timestamp" and times.offset.null_count == len(text):
            return times.local
        if self.column.type == "timestamptz" and times.offset.null_count == times.local.null_count:
            return times.instants()
        zoneless = keep(times.local, times.offset.is_null())
        if self.column.type == "timestamp":
            if zone is None:
                return zoneless
            there = pc.local_timestamp(times.instants().cast(pa.timestamp("us", zone)))
            return pc.coalesce(zoneless, there)
        if zone is None:
            row = first_row(zoneless.is_valid())
            raise Ambiguous(f'"{text[row]}" has no offset. Set `timezone` to its zone.', row)
        early, late = (
            pc.assume_timezone(zoneless, zone, ambiguous=side, nonexistent=side).cast(UTC)
            for side in ("earliest", "latest")
        )
        return pc.coalesce(times.instants(), keep(early, pc.equal(early, late)))


@cache
def _truth_table() -> tuple[pa.Array, pa.Array]:
    return pa.array(_TRUE + _FALSE), pa.array([word in _TRUE for word in _TRUE + _FALSE])


def _within_calendar(cells: pa.Array) -> pa.Array:
    """Without the years before 1 and after 9999, which Parquet can hold and Python cannot."""
    first, last = (
        (datetime.min, datetime.max) if pa.types.is_timestamp(cells.type) else (date.min, date.max)
    )
    fits = pc.and_(
        pc.greater_equal(cells, pa.scalar(first, cells.type)),
        pc.less_equal(cells, pa.scalar(last, cells.type)),
    )
    return cells if pc.all(fits).as_py() is not False else keep(cells, fits)


def _lost(cells: pa.Array, values: pa.Array) -> pa.Array:
    if values.null_count == cells.null_count:
        return mask_of(np.zeros(len(cells), np.bool_))
    return pc.and_not(cells.is_valid(), values.is_valid())


def _if_json(text: str) -> str | None:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return None
    return text
