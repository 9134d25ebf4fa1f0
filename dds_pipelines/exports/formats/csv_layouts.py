"""data.csv, long or wide, as tasks that threads can carry out side by side.

Each task picks its rows' fields from a pool of texts with one `take`. Line breaks stand in front
of the rows, where they can be part of a text that is picked anyway.
"""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.config.target_spec import CsvFormat
from dds_pipelines.exports.formats.csv_text import CsvText
from dds_pipelines.exports.formats.timestamps import Stamps
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.readings import Numbers, Readings, starts_of_stretches
from dds_pipelines.tabular.arrays import bytes_of

# Gives the next bytes of the file.
Task: TypeAlias = Callable[[], Any]

MOST_CELLS_AT_ONCE = 600_000
MOST_STAMPS_KEPT = 150_000
_SAMPLE_EVERY = 97


def data_csv(extract: Extract, csv: CsvFormat) -> Iterator[Task]:
    """The tasks whose results, in order, make up data.csv."""
    layout = (_Wide if csv.layout == "wide" else _Long)(extract, csv)
    text = layout.text
    yield partial(text.opening, text.row(layout.header))
    for tile in extract.tiles():
        yield from layout.tasks(tile)
    yield partial(text.encoded, text.newline.encode())


class _Layout:
    def __init__(self, extract: Extract, csv: CsvFormat) -> None:
        self.text, self.series = CsvText(csv), extract.series
        self._stamps = Stamps(csv.timestamp_format, extract.clock)

    def stamps(self, times: Numbers) -> pa.Array:
        return self.text.stamps(self._stamps.format(times))

    def finished(self, pieces: pa.Array) -> Any:
        return self.text.encoded(memoryview(bytes_of(pieces)))


class _Long(_Layout):
    def __init__(self, extract: Extract, csv: CsvFormat) -> None:
        super().__init__(extract, csv)
        text = self.text
        self.header = ["point", "variety", "timestamp", "value"]
        self._known: tuple[Numbers, pa.Array] = np.empty(0, np.int64), pa.array([], pa.string())
        self._keeping = threading.Lock()
        self._first_series: int | None = None
        self._openings = pa.array(
            [f"{text.newline}{text.row((s.point, s.variety))}{text.delimiter}" for s in self.series]
        )

    def tasks(self, tile: Readings) -> Iterator[Task]:
        if self._first_series is None:
            self._first_series = tile.series[0]
        yield partial(self._rows, tile)

    def _rows(self, tile: Readings) -> Any:
        stamps, which = self._stamps_of(tile)
        first, last = tile.series[0], tile.series[-1]
        pool = [self.text.numbers(tile.values), stamps, self._openings[first : last + 1]]
        picks = np.empty((len(tile), 3), np.int32)
        np.add(tile.series, len(tile) + len(stamps) - first, out=picks[:, 0])
        np.add(which, len(tile), out=picks[:, 1])
        picks[:, 2] = np.arange(len(tile), dtype=np.int32)
        return self.finished(pc.take(pa.concat_arrays(pool), picks.ravel(), boundscheck=False))

    def _stamps_of(self, tile: Readings) -> tuple[pa.Array, Numbers]:
        """Series mostly share their timestamps, so those of earlier tiles are tried first."""
        known, stamps = self._known
        if (which := _places(tile, known)) is not None:
            first = which.min()
            return stamps[first : which.max() + 1], which - first
        # Keeping costs memory. It pays for the first series, and for times that others share.
        is_shared = np.count_nonzero(tile.times == tile.times[-1]) > 1
        has_room = len(known) < MOST_STAMPS_KEPT
        if not is_shared and not (has_room and tile.series[0] == self._first_series):
            return self._fields(tile.times), np.arange(len(tile))
        times, which = _distinct(tile.times)
        stamps = self._fields(times)
        if has_room:
            self._keep(times, stamps)
        return stamps, which

    def _fields(self, times: Numbers) -> pa.Array:
        return pc.binary_join_element_wise(self.stamps(times), "", self.text.delimiter)

    def _keep(self, times: Numbers, stamps: pa.Array) -> None:
        with self._keeping:
            known, texts = self._known
            known, rows = np.unique(np.concatenate([known, times]), return_index=True)
            self._known = known, pa.concat_arrays([texts, stamps]).take(rows)


class _Wide(_Layout):
    def __init__(self, extract: Extract, csv: CsvFormat) -> None:
        super().__init__(extract, csv)
        self.header = ["timestamp", *(series.heading for series in self.series)]

    def tasks(self, tile: Readings) -> Iterator[Task]:
        times, rows = _wide_rows(tile)
        step = max(MOST_CELLS_AT_ONCE // len(self.header), 1)
        if len(times) <= step:
            yield partial(self._rows, tile, times, rows)
            return
        # Series with timestamps of their own make far more cells than values.
        order = np.argsort(rows, kind="stable")
        cuts = np.searchsorted(rows[order], np.arange(0, len(times) + step, step))
        for number, first in enumerate(range(0, len(times), step)):
            part = order[cuts[number] : cuts[number + 1]]
            yield partial(
                self._rows, tile.take(part), times[first : first + step], rows[part] - first
            )

    def _rows(self, tile: Readings, times: Numbers, rows: Numbers) -> Any:
        text, width = self.text, len(self.header)
        stamps = pc.binary_replace_slice(self.stamps(times), 0, 0, text.newline)
        pool = pa.concat_arrays([text.numbers(tile.values), stamps, pa.array([text.missing])])
        picks = np.full(len(times) * width, len(pool) - 1, np.int32)
        picks[::width] = np.arange(len(times)) + len(tile)
        picks[rows * width + tile.series + 1] = np.arange(len(tile), dtype=np.int32)
        cells = pc.take(pool, picks, boundscheck=False)
        lines = pa.ListArray.from_arrays(np.arange(len(times) + 1, dtype=np.int32) * width, cells)
        return self.finished(pc.binary_join(lines, text.delimiter))


def _places(tile: Readings, known: Numbers) -> Numbers | None:
    """The place of each reading's time among the sorted `known`, if all are there."""

    def fits(places: Numbers, times: Numbers) -> bool:
        return bool(places.max() < len(known) and (known.take(places) == times).all())

    sample = tile.times[::_SAMPLE_EVERY]
    if not fits(np.searchsorted(known, sample), sample):
        return None
    # A series without gaps needs one search, for its first time.
    starts = starts_of_stretches(tile.series)
    shifts = np.searchsorted(known, tile.times[starts]) - starts
    places = np.repeat(shifts, np.diff(starts, append=len(tile))) + np.arange(len(tile))
    if fits(places, tile.times) or fits(places := np.searchsorted(known, tile.times), tile.times):
        return places
    return None


def _distinct(times: Numbers) -> tuple[Numbers, Numbers]:
    """The distinct times in order, and the place of each time among them."""
    encoded = pa.array(times).dictionary_encode()
    distinct = np.asarray(encoded.dictionary)
    order = np.argsort(distinct, kind="stable")
    ranks = np.empty(len(distinct), np.int32)
    ranks[order] = np.arange(len(distinct))
    return distinct[order], ranks[np.asarray(encoded.indices)]


def _wide_rows(tile: Readings) -> tuple[Numbers, Numbers]:
    """Each row's time, and each reading's row. A duplicate gets a further row of its time."""
    repeats = tile.repeats()
    times = tile.times[: np.searchsorted(tile.series, tile.series[0], "right")]
    # Mostly the first series has every time.
    if repeats.any() or (rows := _places(tile, times)) is None:
        times, rows = _distinct(tile.times)
    if not repeats.any():
        return times, rows
    places = np.arange(len(tile))
    occurrence = places - np.maximum.accumulate(np.where(repeats, 0, places))
    depth = np.zeros(len(times), np.int64)
    np.maximum.at(depth, rows, occurrence + 1)
    return np.repeat(times, depth), (np.cumsum(depth) - depth)[rows] + occurrence
