"""Carries out the calculation of one part of an export, between its source and the final sort."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from functools import partial

import numpy as np

from dds_pipelines.core.calendars import MICROSECOND, Window, microseconds, moment_at
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.calculation.decimals import Decimals, is_finite
from dds_pipelines.exports.calculation.plan import SeriesGroup
from dds_pipelines.exports.calculation.qualities import merged
from dds_pipelines.exports.calculation.resampling import Aggregator, differences
from dds_pipelines.exports.config.calculation_spec import HOUR, Resample
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.series.clocks import Clock
from dds_pipelines.exports.series.duplicates import deduplicate
from dds_pipelines.exports.series.external_sort import ExternalSort
from dds_pipelines.exports.series.findings import Findings, Oddity
from dds_pipelines.exports.series.grid import Grid, Grids, IntervalEnds
from dds_pipelines.exports.series.readings import Readings, starts_of_stretches
from dds_pipelines.exports.sources.request import Watch
from dds_pipelines.tabular.arrays import amend, mask_of

_TILE_ROWS = 100_000
# More than any clock change adds to an interval.
_STRETCH = timedelta(hours=3)


class Calculator:
    """Turns a part's inputs into its results.

    `part.numbered` have the numbers from `first` on, and a resampled series keeps its number.
    """

    def __init__(
        self,
        job: JobConfig,
        part: SeriesGroup,
        first: int,
        clock: Clock,
        findings: Findings,
        watch: Watch,
    ) -> None:
        self._job, self._part, self._spec, self._first = job, part, part.block.spec, first
        self._findings, self._watch = findings, watch
        # What the source is asked for.
        self.span = clock.span
        if self._spec.resample:
            self._buckets = Grid(self._spec.resample.length, clock, job.spec.day_start)
            self._require_even_clock(self._spec.resample, clock)
            self.span = self._span_of_inputs(self._spec.resample, clock.span)
        self._clock = Clock(clock.zone, self.span)

    def results(self, batches: Iterable[Readings]) -> Iterable[Readings]:
        spec, sums_first = self._spec, self._part.sums_first
        steps: list[Callable[[Iterable[Readings]], Iterable[Readings]]] = []
        if spec.resample:
            steps.append(partial(self._resampled, spec.resample))
        if spec.sum_as:
            steps.insert(0 if sums_first else 1, self._summed)
        if spec.factor:
            # It comes last, where the values are fewest, unless the order matters: a mean is
            # rounded, and a negative factor turns the lowest value into the highest.
            function = spec.resample and spec.resample.function
            first = function == "mean" or (function in ("min", "max") and spec.factor < 0)
            steps.insert(0 if first else len(steps), partial(map, partial(_scaled, spec.factor)))
        for step in steps:
            batches = step(batches)
        return batches

    def _span_of_inputs(self, resample: Resample, span: Window) -> Window:
        """A bucket belongs to the window in which it starts."""
        slots = self._buckets.first_from(np.array(list(map(microseconds, span))))
        start, end = map(moment_at, self._buckets.starts(slots))
        if resample.function != "difference":
            return Window(start, max(end, start + MICROSECOND))
        if self._part.block.source.timestamp_marks == "end":
            longest = max(one.interval or timedelta() for one in self._part.inputs)
            start -= longest + (_STRETCH if longest > HOUR else timedelta())
        return Window(start, end + MICROSECOND)

    def _require_even_clock(self, resample: Resample, clock: Clock) -> None:
        shifts = (clock.after - clock.before) % (min(resample.length, HOUR) // MICROSECOND)
        if resample.length <= HOUR and shifts.any():
            message = f"The clocks of {clock.zone.key} change by a part of {resample.interval}"
            remedy = "Choose another interval, or another zone for the job."
            raise InvalidConfig(Problem(self._part.block.file, "resample", message, remedy))

    def _resampled(self, resample: Resample, batches: Iterable[Readings]) -> Iterator[Readings]:
        tiles, inputs = self._sorted(batches, by_time=False), self._part.numbered
        if resample.function != "difference":
            grids = Grids(inputs, self._clock, self._job.spec.day_start, self._first)
            return Aggregator(resample.function, self._buckets, grids, self._findings)(tiles)
        if self._part.block.source.timestamp_marks == "end":
            # The source has moved each meter reading to the start of the interval that it ends.
            tiles = map(IntervalEnds(self._job, inputs, self._clock, self._first), tiles)
        return differences(tiles, self._buckets, self._findings)

    def _summed(self, batches: Iterable[Readings]) -> Iterator[Readings]:
        """A time has a sum if every series has a value then, but for those that are retired."""
        until = np.array(
            [self._job.expected_until(one, self._clock.span) for one in self._part.inputs]
        )
        in_order = np.sort(until)
        for tile in self._sorted(batches, by_time=True):
            rows = tile.take(np.argsort(tile.times, kind="stable"))
            starts = starts_of_stretches(rows.times)
            values = Decimals.parse(rows.values).reduced(np.add, starts).text()
            series, times = (
                np.full(len(starts), self._first + len(until), np.int32),
                rows.times[starts],
            )
            sums = Readings(series, times, values, None, merged(rows.qualities, starts))
            is_expected = rows.times < until[rows.series - self._first]
            expected = len(until) - np.searchsorted(in_order, times, "right")
            is_whole = np.add.reduceat(is_expected, starts, dtype=np.int64) == expected
            self._findings.add(Oddity.incomplete_sums, sums.where(~is_whole))
            yield sums.where(is_whole)

    def _sorted(self, batches: Iterable[Readings], *, by_time: bool) -> Iterator[Readings]:
        """Sorted tiles with one finite number for each series and time."""
        edges = np.array(list(map(microseconds, self.span)))
        count = self._first + len(self._part.numbered)
        with closing(ExternalSort(self._job.sort_file(), edges, count, by_time)) as sort:
            for batch in batches:
                sort.add(batch)
            sort.flush()
            for tile in sort.tiles(0, _TILE_ROWS):
                self._watch.check_cancelled()
                kept = tile
                if (repeats := tile.repeats()).any():
                    kept, conflicts = deduplicate(tile, repeats)
                    self._findings.add(Oddity.conflicts, conflicts)
                if kept := kept.where(is_finite(kept.values)):
                    yield kept


def _scaled(factor: Decimal, readings: Readings) -> Readings:
    if not readings:
        return readings
    is_number = mask_of(is_finite(readings.values))
    values = amend(readings.values, is_number, lambda v: Decimals.parse(v).times(factor).text())
    return replace(readings, values=values)
