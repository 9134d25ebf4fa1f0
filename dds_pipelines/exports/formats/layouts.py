"""The columns of the long and the wide layout, which all formats share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.readings import Numbers, Readings, starts_of_stretches

MOST_CELLS_AT_ONCE = 600_000
_SAMPLE_EVERY = 97


def header_of(extract: Extract) -> list[str]:
    """The names of the columns. In the wide layout, a series' quality follows its values."""
    if not extract.job.target.shape.is_wide:
        return ["point", "variety", "timestamp", "value", *["quality"] * extract.has_quality]
    names = ["timestamp"]
    for series in extract.series:
        names += [series.heading, *[f"{series.heading} quality"] * series.has_quality]
    return names


class WideRows(NamedTuple):
    """Some rows of the wide layout."""

    readings: Readings
    # Each row's time, and each reading's row.
    times: Numbers
    rows: Numbers


class Wide:
    """Arranges readings in one row per time."""

    def __init__(self, extract: Extract) -> None:
        self._has_quality = np.array([series.has_quality for series in extract.series])
        # Each series' column of values.
        self.columns = np.cumsum(1 + self._has_quality) - self._has_quality
        self.width = int(self.columns[-1] + self._has_quality[-1] + 1)

    def rows(self, tile: Readings) -> Iterator[WideRows]:
        times, rows = _wide_rows(tile)
        step = max(MOST_CELLS_AT_ONCE // self.width, 1)
        if len(times) <= step:
            yield WideRows(tile, times, rows)
            return
        # Series with timestamps of their own make far more cells than values.
        order = np.argsort(rows, kind="stable")
        cuts = np.searchsorted(rows[order], np.arange(0, len(times) + step, step))
        for number, first in enumerate(range(0, len(times), step)):
            part = order[cuts[number] : cuts[number + 1]]
            yield WideRows(tile.take(part), times[first : first + step], rows[part] - first)

    def cells(
        self,
        rows: WideRows,
        stamps: pa.Array,
        values: pa.Array,
        flags: pa.Array | None,
        missing: str,
    ) -> pa.Array:
        """The texts of all cells, row by row. `values` and `flags` have one for each reading."""
        series, count, width = rows.readings.series, len(values), self.width
        pool = [values, stamps, pa.array([missing, ""])]
        absent = count + len(stamps)
        picks = np.full((len(stamps), width), absent, np.int32)
        picks[:, 0] = np.arange(count, absent)
        places = rows.rows * width + self.columns.take(series)
        picks.ravel()[places] = np.arange(count, dtype=np.int32)
        if flags is not None:
            picks[:, self.columns[self._has_quality] + 1] = absent + 1
            flagged = np.flatnonzero(self._has_quality[series])
            picks.ravel()[places[flagged] + 1] = flagged + absent + 2
            pool.append(flags)
        return pc.take(pa.concat_arrays(pool), picks.ravel(), boundscheck=False)


def places_among(tile: Readings, known: Numbers) -> Numbers | None:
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


def distinct(times: Numbers) -> tuple[Numbers, Numbers]:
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
    if repeats.any() or (rows := places_among(tile, times)) is None:
        times, rows = distinct(tile.times)
    if not repeats.any():
        return times, rows
    places = np.arange(len(tile))
    occurrence = places - np.maximum.accumulate(np.where(repeats, 0, places))
    depth = np.zeros(len(times), np.int64)
    np.maximum.at(depth, rows, occurrence + 1)
    return np.repeat(times, depth), (np.cumsum(depth) - depth)[rows] + occurrence
