"""Gives sorted series a longer interval. A bucket without all its inputs gets no value."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dds_pipelines.exports.calculation.decimals import Decimals
from dds_pipelines.exports.calculation.qualities import merged
from dds_pipelines.exports.config.calculation_spec import Function
from dds_pipelines.exports.series.clocks import SECOND
from dds_pipelines.exports.series.findings import Findings, Oddity
from dds_pipelines.exports.series.grid import Grid, Grids
from dds_pipelines.exports.series.parallel import THREADS, in_order
from dds_pipelines.exports.series.readings import Mask, Numbers, Readings, joined

# How late a meter may stamp a value that is still meant for the start of its slot.
_JITTER = 60 * SECOND
_UFUNCS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


class _Buckets(NamedTuple):
    """Buckets as far as one tile holds them."""

    # Each has the time of its last value.
    results: Readings
    counts: Numbers
    surpluses: Numbers
    first_times: Numbers

    def part(self, start: int, end: int | None = None) -> "_Buckets":
        return _Buckets(self.results.part(start, end), *(some[start:end] for some in self[1:]))


class Aggregator:
    """Gives each bucket the sum, mean, minimum, maximum or last of its values."""

    def __init__(
        self, function: Function, buckets: Grid, inputs: Grids, findings: Findings
    ) -> None:
        self._function, self._buckets, self._inputs = function, buckets, inputs
        self._findings = findings

    def __call__(self, tiles: Iterable[Readings]) -> Iterator[Readings]:
        """Tiles are reduced side by side. The last bucket of one may go on in the next."""
        carried: _Buckets | None = None
        with ThreadPoolExecutor(THREADS, "resample") as pool:
            tasks = (partial(self._reduced, tile) for tile in tiles)
            for buckets in in_order(pool, tasks, THREADS):
                whole = self._continued(carried, buckets) if carried else buckets
                yield self._finished(whole.part(0, -1))
                carried = whole.part(-1)
        if carried:
            yield self._finished(carried)

    def _reduced(self, rows: Readings) -> _Buckets:
        starts = np.flatnonzero(~_repeats(rows.series, self._buckets.slots(rows.times)))
        counts = np.diff(starts, append=len(rows))
        lasts = starts + counts - 1
        if self._function == "last":
            values = rows.values.take(lasts)
        else:
            values = Decimals.parse(rows.values).reduced(_UFUNCS[self._function], starts).text()
        qualities = merged(rows.qualities, starts)
        results = Readings(rows.series[lasts], rows.times[lasts], values, None, qualities)
        return _Buckets(results, counts, self._surpluses(rows, starts), rows.times[starts])

    def _continued(self, last: _Buckets, following: _Buckets) -> _Buckets:
        """Both as one. The results so far of a bucket that they share are reduced once more."""
        first = following.part(0, 1)
        seam = self._reduced(joined([last.results, first.results.at(first.first_times)]))
        if len(seam.results) == 1:
            counts, surpluses = last.counts + first.counts, last.surpluses + first.surpluses
            results = seam.results.at(first.results.times)
            last = _Buckets(results, counts, surpluses + seam.surpluses, last.first_times)
            following = following.part(1)
        numbers = map(np.concatenate, zip(last[1:], following[1:], strict=True))
        return _Buckets(joined([last.results, following.results]), *numbers)

    def _surpluses(self, rows: Readings, starts: Numbers) -> Numbers:
        """How many values of each bucket share their slot with the value before."""
        found = np.flatnonzero(_repeats(rows.series, self._inputs.slots(rows.series, rows.times)))
        found = found[self._inputs.is_regular[rows.series[found]]]
        buckets = np.searchsorted(starts, found, "right") - 1
        return np.bincount(buckets, minlength=len(starts))

    def _finished(self, buckets: _Buckets) -> Readings:
        results, counts, surpluses, _ = buckets
        slots = self._buckets.slots(results.times)
        start, end = self._buckets.starts(slots), self._buckets.starts(slots + 1)
        inputs = self._inputs
        overhang = inputs.each(Grid.ends, results.series, results.times, results.times) - end
        is_straddled = (overhang > _JITTER) & (self._function == "sum")
        results = results.at(start)
        expected = inputs.slots(results.series, end - 1) - inputs.slots(results.series, start - 1)
        is_short = counts - surpluses < expected
        self._findings.add(Oddity.incomplete_buckets, results.where(is_short))
        self._findings.add(Oddity.crowded_buckets, results.where(surpluses > 0))
        self._findings.add(Oddity.straddled_buckets, results.where(is_straddled))
        is_whole = ~is_short & ~is_straddled & (surpluses == 0)
        results = results.where(is_whole)
        if self._function != "mean":
            return results
        return replace(
            results, values=Decimals.parse(results.values).divided(counts[is_whole]).text()
        )


def differences(tiles: Iterable[Readings], buckets: Grid, findings: Findings) -> Iterator[Readings]:
    """The meter reading at each bucket's end, less that at its start.

    The readings in between are not needed. If one runs backwards, its bucket is a gap.
    """
    carried: list[Readings] = []
    for tile in tiles:
        rows = joined([*carried, tile])
        numbers, slots = Decimals.parse(rows.values), buckets.slots(rows.times)
        is_on_edge = buckets.starts(slots) == rows.times
        falls = np.zeros(len(rows), bool)
        falls[1:] = numbers.take(slice(1, None)).minus(numbers.take(slice(-1))).units < 0
        falls[1:] &= rows.series[1:] == rows.series[:-1]
        fallen = rows.where(falls)
        findings.add(Oddity.backward_readings, fallen, counted_at=fallen.times - 1)
        marks = np.flatnonzero(is_on_edge | falls)
        first, last = marks[:-1], marks[1:]
        is_bucket = is_on_edge[first] & ~falls[last] & (slots[last] == slots[first] + 1)
        is_bucket &= rows.series[first] == rows.series[last]
        first, last = first[is_bucket], last[is_bucket]
        carried = [rows.take(np.unique(np.append(marks[-1:], len(rows) - 1)))]
        if len(first):
            values = numbers.take(last).minus(numbers.take(first)).text()
            pairs = np.stack([first, last], 1).ravel()
            flags = None if rows.qualities is None else rows.qualities.take(pairs)
            qualities = merged(flags, np.arange(0, len(pairs), 2))
            yield Readings(rows.series[first], rows.times[first], values, None, qualities)


def _repeats(series: Numbers, slots: Numbers) -> Mask:
    """True where series and slot are those of the row before."""
    return np.append(False, (slots[1:] == slots[:-1]) & (series[1:] == series[:-1]))
