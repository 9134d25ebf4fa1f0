"""Sorts readings on disk, so that memory stays level however many there are.

Readings are written in sorted piles. Every 512th key of each pile stays in memory, and these
marks tell where to cut all piles so that the pieces add up to a tile of about the wanted size.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import IO, Any, TypeAlias

import numpy as np
import pyarrow as pa

from dds_pipelines.exports.series.readings import Numbers, Readings, joined, text_array
from dds_pipelines.tabular.arrays import bytes_of, offsets_of

Key: TypeAlias = tuple[int, int]
# Where a text column's offsets and bytes start in the file.
_TextPlace: TypeAlias = tuple[int, int]

PILE_ROWS = 300_000
MARK_EVERY = 512
_LOWEST = -(2**63)


@dataclass(frozen=True)
class _Pile:
    rows: int
    marks: list[Key]
    last: Key
    # Where each column starts in the file.
    series: int
    times: int
    values: _TextPlace
    origins: int | None
    qualities: _TextPlace | None


class ExternalSort:
    """Takes readings in any order, and gives them back by window in batches called tiles.

    A tile is sorted by series and time, and holds all readings of each such pair, in their
    order of arrival. Tiles follow each other by series, or `by_time` with all series in each.
    """

    def __init__(self, file: IO[bytes], edges: Numbers, series_count: int, by_time: bool) -> None:
        """Window i runs from `edges[i]` to `edges[i + 1]`. Readings outside are left out."""
        self._file, self._edges = file, edges
        self._series_count, self._by_time = series_count, by_time
        self._piles: list[_Pile] = []
        self._waiting: list[Readings] = []
        self._waiting_rows = 0

    def add(self, readings: Readings) -> None:
        inside = readings.where(
            (readings.times >= self._edges[0]) & (readings.times < self._edges[-1])
        )
        if len(inside):
            self._waiting.append(inside)
            self._waiting_rows += len(inside)
        if self._waiting_rows >= PILE_ROWS:
            self.flush()

    def flush(self) -> None:
        """Call it once more after the last `add`."""
        if not self._waiting:
            return
        readings = joined(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        readings = _sorted(readings, *self._keys(readings.series, readings.times))
        marked = np.append(np.arange(0, len(readings), MARK_EVERY), len(readings) - 1)
        major, minor = self._keys(readings.series[marked], readings.times[marked])
        *marks, last = zip(major.tolist(), minor.tolist(), strict=True)
        series, times = self._write(readings.series), self._write(readings.times)
        values = self._write_text(readings.values)
        origins = None if readings.origins is None else self._write(readings.origins)
        flags = None if readings.qualities is None else self._write_text(readings.qualities)
        self._piles.append(_Pile(len(readings), marks, last, series, times, values, origins, flags))
        self._file.flush()

    def close(self) -> None:
        # Closing writes what a full disk has refused before.
        with suppress(OSError):
            self._file.close()

    def count(self, window: int) -> int:
        low, high = self._bounds(window)
        return sum(self._place(pile, high) - self._place(pile, low) for pile in self._piles)

    def tiles(self, window: int, rows: int) -> Iterator[Readings]:
        low, high = self._bounds(window)
        inner = self._marks[bisect_right(self._marks, low) : bisect_left(self._marks, high)]
        step = max(rows // MARK_EVERY, 1)
        cuts = (
            [self._place(p, key) for p in self._piles] for key in (low, *inner[step::step], high)
        )
        for starts, ends in pairwise(cuts):
            pieces = zip(self._piles, starts, ends, strict=True)
            if parts := [self._slice(pile, a, b) for pile, a, b in pieces if a < b]:
                tile = joined(parts)
                yield _sorted(tile, tile.series, tile.times)

    @cached_property
    def _marks(self) -> list[Key]:
        return sorted(mark for pile in self._piles for mark in pile.marks)

    def _keys(self, series: Numbers, times: Numbers) -> tuple[Numbers, Numbers]:
        if self._by_time:
            return times, np.zeros(len(times), np.int8)
        if len(self._edges) == 2:
            return series, times
        windows = np.searchsorted(self._edges, times, "right") - 1
        return windows * self._series_count + series, times

    def _bounds(self, window: int) -> tuple[Key, Key]:
        if self._by_time:
            return (int(self._edges[window]), 0), (int(self._edges[window + 1]), 0)
        return (window * self._series_count, _LOWEST), ((window + 1) * self._series_count, _LOWEST)

    def _place(self, pile: _Pile, key: Key) -> int:
        """How many of the pile's readings come before the key."""
        if key <= pile.marks[0]:
            return 0
        if key > pile.last:
            return pile.rows
        start = (bisect_left(pile.marks, key) - 1) * MARK_EVERY
        end = min(start + MARK_EVERY, pile.rows)
        major, minor = self._keys(
            self._read(pile.series, np.int32, start, end),
            self._read(pile.times, np.int64, start, end),
        )
        low, high = major.searchsorted(key[0]), major.searchsorted(key[0], "right")
        return int(start + low + minor[low:high].searchsorted(key[1]))

    def _slice(self, pile: _Pile, start: int, end: int) -> Readings:
        return Readings(
            self._read(pile.series, np.int32, start, end),
            self._read(pile.times, np.int64, start, end),
            self._read_text(pile.values, start, end),
            None if pile.origins is None else self._read(pile.origins, np.int64, start, end),
            None if pile.qualities is None else self._read_text(pile.qualities, start, end),
        )

    def _write_text(self, text: pa.Array) -> _TextPlace:
        offsets = offsets_of(text)
        return self._write(offsets - offsets[0]), self._write(bytes_of(text))

    def _read_text(self, place: _TextPlace, start: int, end: int) -> pa.Array:
        offsets = self._read(place[0], np.int32, start, end + 1)
        text = self._read(place[1], np.int8, int(offsets[0]), int(offsets[-1]))
        return text_array(offsets - offsets[0], text)

    def _write(self, column: Any) -> int:
        place = self._file.tell()
        self._file.write(column)
        return place

    def _read(
        self, column: int, kind: type[np.signedinteger[Any]], start: int, end: int
    ) -> Numbers:
        size = np.dtype(kind).itemsize
        data = os.pread(self._file.fileno(), (end - start) * size, column + start * size)
        return np.frombuffer(data, kind)


def _sorted(readings: Readings, major: Numbers, minor: Numbers) -> Readings:
    """Stable. Sources mostly deliver in order, or at least each series in time order."""
    if _is_sorted(major, minor):
        return readings
    lowest = major.min()
    # NumPy sorts 16 bits by radix, which is several times as fast.
    narrow = (major - lowest).astype(np.uint16) if major.max() - lowest < 2**16 else major
    order = np.argsort(narrow, kind="stable")
    if not _is_sorted(narrow[order], minor[order]):
        order = np.lexsort((minor, narrow))
    return readings.take(order)


def _is_sorted(major: Any, minor: Numbers) -> bool:
    if (major[1:] < major[:-1]).any():
        return False
    return not ((minor[1:] < minor[:-1]) & (major[1:] == major[:-1])).any()
