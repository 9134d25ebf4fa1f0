"""Gives sorted series a longer interval. A bucket without all its inputs gets no value."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from dds_pipelines.exports.calculation.decimals import Decimals
from dds_pipelines.exports.calculation.qualities import merged
from dds_pipelines.exports.config.calculation_spec import Function
from dds_pipelines.exports.series.clocks import SECOND
from dds_pipelines.exports.series.findings import Findings, Oddity
from dds_pipelines.exports.series.grid import Grid, Grids
from dds_pipelines.exports.series.readings import Mask, Numbers, Readings, joined

# How late a meter may stamp a value that is still meant for the start of its slot.
_JITTER = 60 * SECOND
_UFUNCS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


class Aggregator:
    """Gives each bucket the sum, mean, minimum, maximum or last of its values."""

    def __init__(
        self, function: Function, buckets: Grid, inputs: Grids, findings: Findings
    ) -> None:
        self._function, self._buckets, self._inputs = function, buckets, inputs
        self._findings = findings

    def __call__(self, tiles: Iterable[Readings]) -> Iterator[Readings]:
        """A tile's last bucket may go on in the next, where its result so far is the first row."""
        carried: Readings | None = None
        count = surplus = 0
        for tile in tiles:
            rows = joined([carried, tile]) if carried else tile
            slots = self._buckets.slots(rows.times)
            starts = np.flatnonzero(~_repeats(rows.series, slots))
            counts = np.diff(starts, append=len(rows))
            lasts, surpluses = starts + counts - 1, self._surpluses(rows, starts)
            if carried:
                counts[0], surpluses[0] = counts[0] + count - 1, surpluses[0] + surplus
            if self._function == "last":
                values = rows.values.take(lasts)
            else:
                values = Decimals.parse(rows.values).reduced(_UFUNCS[self._function], starts).text()
            qualities = merged(rows.qualities, starts)
            results = Readings(rows.series[lasts], rows.times[lasts], values, None, qualities)
            carried, count, surplus = results.part(-1), counts[-1], surpluses[-1]
            yield self._finished(results.part(0, -1), counts[:-1], surpluses[:-1])
        if carried:
            yield self._finished(carried, np.array([count]), np.array([surplus]))

    def _surpluses(self, rows: Readings, starts: Numbers) -> Numbers:
        """How many values of each bucket share their slot with the value before."""
        is_surplus = _repeats(rows.series, self._inputs.slots(rows.series, rows.times))
        is_surplus &= self._inputs.is_regular[rows.series]
        buckets = np.searchsorted(starts, np.flatnonzero(is_surplus), "right") - 1
        return np.bincount(buckets, minlength=len(starts))

    def _finished(self, results: Readings, counts: Numbers, surpluses: Numbers) -> Readings:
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
