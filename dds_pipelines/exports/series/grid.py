"""The slots of an interval: where each starts on a zone's clock, and which holds a time."""

from collections.abc import Callable, Sequence
from datetime import time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import MICROSECOND, Window, microseconds
from dds_pipelines.exports.config.calculation_spec import MONTHS_IN, WEEK
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.series.clocks import DAY, SECOND, Clock, follows_clock
from dds_pipelines.exports.series.readings import Numbers, Readings
from dds_pipelines.exports.sources.catalog import Series

_FIRST_MONDAY = 4 * DAY
_SLACK = timedelta(days=2)


class Grid:
    """Numbers the slots in and around a clock's span, counted from where its days start.

    Slots such as 6h, 1d and 1mo follow the clock, so a clock change makes one longer or shorter.
    """

    def __init__(self, interval: timedelta, clock: Clock, day_start: time = time()) -> None:
        self.interval, self._length = interval, interval // MICROSECOND
        origin = (day_start.hour * 60 + day_start.minute) * 60 * SECOND
        self._edges: Numbers | None = None
        if self._length <= DAY and not follows_clock(np.array(self._length)):
            self._shift = clock.offsets(np.array([microseconds(clock.span.start)]))[0] - origin
            return
        margin = 2 * interval + _SLACK
        span = Window(clock.span.start - margin, clock.span.end + margin)
        self._clock = Clock(clock.zone, span)
        local = _clock_readings(interval, *map(microseconds, span)) + origin
        # A slot that a clock change skips whole is left out.
        self._edges, rows = np.unique(self._clock.in_utc(local), return_index=True)
        self._local_edges = local[rows]

    def slots(self, times: Numbers) -> Numbers:
        if self._edges is None:
            return np.asarray((times + self._shift) // self._length)
        return np.searchsorted(self._edges, times, "right") - 1

    def starts(self, slots: Numbers) -> Numbers:
        if self._edges is None:
            return np.asarray(slots * self._length - self._shift)
        return self._edges[slots]

    def first_from(self, times: Numbers) -> Numbers:
        """The first slot that starts at each time, or after it."""
        return self.slots(times - 1) + 1

    def ends(self, times: Numbers) -> Numbers:
        """Where the intervals end that start at these times, on the grid or off it."""
        if self._edges is None:
            return times + self._length
        slots = self.slots(times)
        local = times + self._clock.offsets(times) + np.diff(self._local_edges)[slots]
        is_on_grid = times == self._edges[slots]
        return np.where(is_on_grid, self._edges[slots + 1], self._clock.in_utc(local))


class Grids:
    """The grids of series whose intervals may differ. The series are numbered from `first`."""

    def __init__(
        self, series: Sequence[Series], clock: Clock, day_start: time, first: int = 0
    ) -> None:
        intervals = sorted({one.interval for one in series if one.interval})
        self._grids = [Grid(interval, clock, day_start) for interval in intervals]
        numbers = {interval: number for number, interval in enumerate(intervals, 1)}
        self._numbers = np.pad(
            [numbers[s.interval] if s.interval else 0 for s in series], (first, 0)
        )
        self.is_regular = self._numbers > 0
        self._is_uniform = len(intervals) == 1 and self.is_regular[first:].all()

    def slots(self, series: Numbers, times: Numbers) -> Numbers:
        return self.each(Grid.slots, series, times, 0)

    def each(
        self,
        method: Callable[[Grid, Numbers], Numbers],
        series: Numbers,
        numbers: Numbers,
        otherwise: Numbers | int,
    ) -> Numbers:
        """Call a method of each row's grid. A series without an interval gets `otherwise`."""
        if self._is_uniform:
            return method(self._grids[0], numbers)
        results, which = np.zeros(len(series), np.int64) + otherwise, self._numbers[series]
        for number, grid in enumerate(self._grids, 1):
            results[which == number] = method(grid, numbers[which == number])
        return results


class IntervalEnds:
    """Moves readings to the ends of their intervals. One without an interval stays."""

    def __init__(
        self, job: JobConfig, series: Sequence[Series], clock: Clock, first: int = 0
    ) -> None:
        self._grids = Grids(series, clock, job.spec.day_start, first)
        zones = {block.spec.source: block.source.timezone for block in job.blocks}
        own = np.array([*[""] * first, *(zones[s.source.partition("/")[0]] or "" for s in series)])
        # A day that is not one of the job's ends by its source's clock.
        self._by_zone = [
            (own == zone, Grids(series, Clock(ZoneInfo(zone), clock.span), time(), first))
            for zone in set(zones.values())
            if zone and zone != clock.zone.key
        ]

    def __call__(self, readings: Readings) -> Readings:
        series, times, grids = readings.series, readings.times, self._grids
        ends = grids.each(Grid.ends, series, times, times)
        for is_there, others in self._by_zone:
            is_off = grids.each(Grid.starts, series, grids.slots(series, times), times) != times
            own_ends = others.each(Grid.ends, series, times, times)
            ends = np.where(is_off & is_there[series], own_ends, ends)
        return readings.at(ends)


def _clock_readings(interval: timedelta, start: int, end: int) -> Numbers:
    if months := MONTHS_IN.get(interval):
        first, last = np.array([start, end], "M8[us]").astype("M8[M]").astype(np.int64)
        chosen: Any = np.arange(first - first % months, last + 1, months).astype("M8[M]")
        return np.asarray(chosen.astype("M8[us]").astype(np.int64))
    length, origin = interval // MICROSECOND, _FIRST_MONDAY if interval == WEEK else 0
    return np.arange(start - (start - origin) % length, end, length)
