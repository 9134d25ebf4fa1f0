"""Turns timestamps without an offset into UTC, across clock changes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from dds_pipelines.exports.series.clocks import DAY, Clock
from dds_pipelines.exports.series.findings import Oddity
from dds_pipelines.exports.series.readings import Numbers, Readings, joined


@dataclass(frozen=True)
class Extent:
    """The earliest and latest clock reading of a file, and the order of its rows."""

    first: int
    last: int
    newest_first: bool


class Localizer:
    """Converts clock readings. Those of a repeated hour are held until their file has ended."""

    def __init__(
        self,
        clock: Clock,
        intervals: Numbers,
        report: Callable[[Oddity, Readings], None],
        *,
        marks_end: bool,
    ) -> None:
        """`intervals` holds each series' interval in microseconds, or 0."""
        self._clock, self._intervals, self._report = clock, intervals, report
        self._marks_end = marks_end
        # Some meters end the hour before the change at 02:00, and others at 03:00.
        self._odd_until = clock.odd_until + (clock.goes_back & marks_end)
        self._held: list[Readings] = []
        # By series and change: the last reading so far, and whether it was after the change.
        self._reached: dict[tuple[int, int], tuple[int, bool]] = {}

    def convert(self, local: Readings) -> Readings:
        clock, change = self._clock, self._clock.latest_change(local.times)
        odd = local.times < self._odd_until[change]
        if not odd.any():
            return local.at(local.times - clock.after[change])
        # A value for a whole day needs no midnight, and does not come twice.
        intervals = self._intervals[local.series]
        odd &= (intervals != DAY) & ((intervals > 0) | (local.times % DAY != 0))
        repeated = odd & clock.goes_back[change]
        skipped = odd & ~repeated
        readings = local.at(clock.in_utc(local.times)).with_guessed_times(skipped)
        if self._marks_end:
            skipped &= local.times != clock.odd_from[change]
        self._report(Oddity.skipped_local_times, readings.where(skipped))
        if repeated.any():
            self._held.append(local.where(repeated))
        return readings.where(~repeated)

    def release(self, file: Extent | None) -> Iterator[Readings]:
        """The held readings of one file, or of a database, whose rows have no order."""
        if not self._held:
            return
        local, self._held = joined(self._held), []
        change = self._clock.latest_change(local.times)
        hours: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for row, hour in enumerate(zip(local.series.tolist(), change.tolist(), strict=True)):
            hours[hour].append(row)
        is_second, unsure = np.zeros((2, len(local)), bool)
        for hour, rows in hours.items():
            if file and file.newest_first:
                rows.reverse()
            times = local.times[rows].tolist()
            is_second[rows], unsure[rows] = zip(*self._passes(hour, times, file), strict=True)
            self._reached[hour] = times[-1], is_second[rows[-1]]
        offsets = np.where(is_second, self._clock.after[change], self._clock.before[change])
        readings = local.at(local.times - offsets).with_guessed_times(unsure)
        self._report(Oddity.unsure_local_times, readings.where(unsure))
        yield readings

    def _passes(
        self, hour: tuple[int, int], times: Sequence[int], file: Extent | None
    ) -> list[tuple[bool, bool]]:
        """For each reading of one series' repeated hour: is it after the change, and in doubt?"""
        start, end = self._clock.odd_from[hour[1]], self._odd_until[hour[1]]
        steps_back = [0, *accumulate(int(later < earlier) for earlier, later in pairwise(times))]
        if file and steps_back[-1]:
            return [(steps % 2 == 1, steps_back[-1] > 1) for steps in steps_back]
        counts = Counter(times)
        if file and len(counts) == len(times):
            begins_inside, ends_inside = file.first >= start, file.last < end
            if begins_inside != ends_inside:
                return [(begins_inside, False)] * len(times)
            if begins_inside:
                # A file of an hour or less goes on where the one before it stopped.
                reached, was_second = self._reached.get(hour, (start - 1, False))
                return [(was_second or times[0] <= reached, True)] * len(times)
        seen: Counter[int] = Counter()
        passes = []
        for time in times:
            if self._marks_end and counts[time] == 1 and time in (start, end - 1):
                passes.append((time != start, False))
            else:
                passes.append((seen[time] % 2 == 1, file is None or counts[time] != 2))
            seen[time] += 1
        return passes
