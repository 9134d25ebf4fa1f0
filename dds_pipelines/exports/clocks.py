"""Between UTC and a zone's clock, for many timestamps at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import Window, clock_changes, microseconds, offset_at
from dds_pipelines.exports.findings import Findings, Oddity
from dds_pipelines.exports.readings import Numbers, Readings, joined

SECOND = 1_000_000
DAY = 86_400 * SECOND
_LONG_AGO = -(2**62)
_MARGIN = timedelta(days=2)


class Clock:
    """A zone's changes in and around a span. Times and offsets are in microseconds."""

    def __init__(self, zone: ZoneInfo, span: Window) -> None:
        years = range((span.start - _MARGIN).year, (span.end + _MARGIN).year + 1)
        changes = [change for year in years for change in clock_changes(zone, year)]
        first = changes[0].before if changes else offset_at(zone, int(span.start.timestamp()))
        table = np.array([(_LONG_AGO // SECOND, first, first), *changes], np.int64) * SECOND
        self.at, self.before, self.after = np.ascontiguousarray(table.T)
        self.span = span

    def offsets(self, times: Numbers) -> Numbers:
        return np.asarray(self.after[np.searchsorted(self.at, times, "right") - 1])

    def local_bounds(self) -> tuple[int, int]:
        """Clock readings outside these cannot stand for a moment of the span."""
        start, end = map(microseconds, self.span)
        shift = np.abs(self.after - self.before)

        def around(moment: int) -> list[int]:
            near = np.abs(self.at - moment) <= shift
            return [*self.before[near], *self.after[near], *self.offsets(np.array([moment]))]

        return int(start + min(around(start))), int(end + max(around(end)))


class Localizer:
    """Turns clock readings into UTC. Those of a repeated hour wait until all have been seen."""

    def __init__(self, clock: Clock, findings: Findings, *, ordered: bool) -> None:
        """`ordered` says that the order of arrival means something, as a file's does."""
        self.clock, self._findings, self._ordered = clock, findings, ordered
        self._odd_from = clock.at + np.minimum(clock.before, clock.after)
        self._odd_until = clock.at + np.maximum(clock.before, clock.after)
        self._held: list[Readings] = []
        self._from_earlier_files = 0

    def convert(self, local: Readings) -> Readings:
        before, after = self.clock.before, self.clock.after
        change = self._latest_change(local.times)
        odd = local.times < self._odd_until[change]
        if not odd.any():
            return local.at(local.times - after[change])
        readings = local.at(local.times - np.where(odd, before[change], after[change]))
        repeated = odd & (after < before)[change]
        self._findings.add(Oddity.skipped_local_times, readings.where(odd & ~repeated))
        if repeated.any():
            self._held.append(local.where(repeated))
        return readings.where(~repeated)

    def end_of_file(self, newest_first: bool) -> None:
        if newest_first and (held := self._held[self._from_earlier_files :]):
            backwards = joined(held)
            self._held[self._from_earlier_files :] = [
                backwards.take(np.arange(len(backwards))[::-1])
            ]
        self._from_earlier_files = len(self._held)

    def rest(self) -> Iterator[Readings]:
        if not self._held:
            return
        local = joined(self._held)
        change = self._latest_change(local.times)
        hours: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for row, hour in enumerate(zip(local.series.tolist(), change.tolist(), strict=True)):
            hours[hour].append(row)
        is_second, unsure = np.zeros(len(local), bool), np.zeros(len(local), bool)
        for rows in hours.values():
            is_second[rows], unsure[rows] = _passes(local.times[rows].tolist(), self._ordered)
        offsets = np.where(is_second, self.clock.after[change], self.clock.before[change])
        readings = local.at(local.times - offsets)
        self._findings.add(Oddity.unsure_local_times, readings.where(unsure))
        yield readings

    def _latest_change(self, local: Numbers) -> Numbers:
        return np.searchsorted(self._odd_from, local, "right") - 1


def _passes(times: Sequence[int], ordered: bool) -> tuple[list[bool], list[bool]]:
    """For one series' readings of one repeated hour: which are after the change, and in doubt."""
    if ordered and any(later < earlier for earlier, later in pairwise(times)):
        # Each step back starts another pass; overlapping files bring more than two.
        steps = np.cumsum([0, *(later < earlier for earlier, later in pairwise(times))])
        return (steps % 2 == 1).tolist(), [False] * len(times)
    seen: defaultdict[int, int] = defaultdict(int)
    is_second = []
    for time in times:
        is_second.append(seen[time] % 2 == 1)
        seen[time] += 1
    return is_second, [not ordered or seen[time] != 2 for time in times]
