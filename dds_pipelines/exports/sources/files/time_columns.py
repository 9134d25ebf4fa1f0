"""Reads the times of a file's rows: from one column, from a date and a clock, or from a range."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.series.clocks import DAY, SECOND
from dds_pipelines.exports.series.readings import Mask, Numbers
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import keep, matches, tidy
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser
from dds_pipelines.tabular.times import Times

MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m.%Y", "%m-%Y", "%b %Y", "%b-%Y")
CLOCK = r"\d\d?[:.]\d\d(?::\d\d)?(?: *[AaPp][Mm])?"

_RANGES = (
    r"^(?P<start>.+?)(?: +(?:-|to|bis|tot|til) +| *[–—] *)(?P<end>.+)$",
    rf"^(?P<start>.+? {CLOCK}) *- *(?P<end>\d.*)$",
    r"^(?P<start>\d{4}-[^/]+)/(?P<end>\d{4}-.+)$",
)
# Typed cells: a date may come with a midnight, and a workbook holds 24:00 as one whole day.
_MIDNIGHT = r"[T ]00:00(:00(\.0+)?)?$"
_WHOLE_DAY = r"^(1 day, 0:00:00|1900-01-01|1899-12-31)$"


class RowTimes(NamedTuple):
    """The times of a batch's rows."""

    cells: pa.Array  # as written; two columns are joined by a space
    times: Times  # of a range, its start
    ends: Times | None  # where the rows state them
    unreadable: Mask


class TimeColumns:
    """Parses one or two columns of a table that together hold a time or a range."""

    def __init__(
        self, table: TabularFile, names: Sequence[str], notation: Notation, *, monthly: bool = False
    ) -> None:
        """With `monthly`, a month such as 2024-01 is a time too."""
        self._table, self.names = table, names
        self._plain = self._parser(notation, lambda cells: cells)
        self._ranges = self._parser(notation, lambda cells: _halves(cells)[0])
        formats = MONTH_FORMATS if monthly else ()
        self._months = [ColumnParser(self._plain.column, Notation(time_format=f)) for f in formats]

    def read(self, batch: Batch) -> RowTimes:
        try:
            return self._read(self._cells(batch))
        except Ambiguous as error:
            raise Ambiguous(f"{self._place(batch, error.row)}: {error}") from None

    def refuse_unreadable(self, batch: Batch, stamps: RowTimes) -> None:
        for row in np.flatnonzero(stamps.unreadable)[:1].tolist():
            why = self._plain.explain(as_text(stamps.cells)[row].as_py())
            fault = batch.faults.get(int(batch.lines[row]))
            raise BadData(fault or f"{self._place(batch, row)}: {why}")

    def _read(self, cells: pa.Array) -> RowTimes:
        (times, invalid), ends = self._plain.parse_times(cells), None
        if not invalid.true_count:
            return RowTimes(cells, times, None, np.zeros(len(cells), bool))
        rest = keep(as_text(cells), invalid)
        first, second = _halves(rest)
        if second.null_count < len(second):
            starts, ends = (self._ranges.parse_times(half)[0] for half in (first, second))
            times = times.otherwise(Times(*(keep(part, ends.local.is_valid()) for part in starts)))
        for parser in self._months:
            times = times.otherwise(parser.parse_times(rest)[0])
        return RowTimes(cells, times, ends, np.asarray(pc.and_(invalid, times.local.is_null())))

    def _cells(self, batch: Batch) -> pa.Array:
        if len(self.names) == 1:
            return batch.data[self.names[0]]
        day, clock = (tidy(batch.text(name)) for name in self.names)
        day = pc.replace_substring_regex(day, _MIDNIGHT, "") if _has(day, ":") else day
        clock = pc.replace_substring_regex(clock, _WHOLE_DAY, "24:00")
        clock = pc.replace_substring_regex(clock, r"^(\d\d?)$", r"\1:00")
        return pc.binary_join_element_wise(day, clock, " ")

    def _parser(self, notation: Notation, part: Callable[[pa.Array], pa.Array]) -> ColumnParser:
        def look_ahead() -> Iterator[pa.Array]:
            return (part(self._cells(batch)) for batch in self._table.batches(self.names))

        return ColumnParser(Column(self.names[0], "timestamp"), notation, look_ahead)

    def _place(self, batch: Batch, row: int | None) -> str:
        return batch.place(row, '" and "'.join(self.names))


def clock_readings(times: Times) -> Numbers:
    """In microseconds, and 0 for a row without a time."""
    return np.asarray(times.local.view(pa.int64()).fill_null(0))


def lengths_of(starts: Times, ends: Times) -> Numbers:
    """From start to end in microseconds, by the clock unless both have an offset. 0 if unknown."""
    first, last = clock_readings(starts), clock_readings(ends)
    # A day's last row may end at 00:00 under its own date.
    last = last + DAY * (last == first // DAY * DAY)
    last = last - np.asarray(pc.subtract(ends.offset, starts.offset).fill_null(0)) * SECOND
    return np.where(pc.and_(starts.local.is_valid(), ends.local.is_valid()), last - first, 0)


def _has(text: pa.Array, sign: str) -> bool:
    return bool(pc.match_substring(text, sign).true_count)


def _halves(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The start and the end of each range, both with a date. Null for what is no range."""
    # Some portals name the zone after it, as in (CET/CEST).
    text = pc.replace_substring_regex(tidy(as_text(cells)), r" *\([A-Z/]+\)| Uhr\b", "")
    start = end = pa.nulls(len(text), pa.string())
    for pattern in _RANGES:
        first, second = pc.extract_regex(keep(text, start.is_null()), pattern).flatten()
        start, end = pc.coalesce(start, first), pc.coalesce(end, second)
    if (is_clock := matches(end, rf"^{CLOCK}$")).true_count:
        (day,) = pc.extract_regex(start, rf"^(?P<day>.+[ T]){CLOCK}$").flatten()
        end = pc.if_else(is_clock, pc.binary_join_element_wise(day, end, ""), end)
    return start, end
