"""Between UTC and a zone's clock, for many timestamps at once."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import Window, clock_changes, offset_at
from dds_pipelines.exports.series.readings import Mask, Numbers

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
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
        # The clock readings that each change skips or repeats.
        self.odd_from = self.at + np.minimum(self.before, self.after)
        self.odd_until = self.at + np.maximum(self.before, self.after)
        self.goes_back = self.after < self.before
        self.zone, self.span = zone, span

    def offsets(self, times: Numbers) -> Numbers:
        return np.asarray(self.after[np.searchsorted(self.at, times, "right") - 1])

    def in_utc(self, local: Numbers) -> Numbers:
        """A reading that a change skips or repeats gets the offset before the change."""
        return np.asarray(local - self.after[np.searchsorted(self.odd_until, local, "right") - 1])

    def latest_change(self, local: Numbers) -> Numbers:
        return np.searchsorted(self.odd_from, local, "right") - 1

    def local_bounds(self, start: int, end: int) -> tuple[int, int]:
        """The clock readings that may stand for a moment from `start` to `end`.

        A repeated hour is included whole, since its readings are only told apart together.
        """
        shift = np.abs(self.after - self.before)

        def around(moment: int) -> list[int]:
            near = np.abs(self.at - moment) <= shift
            return [*self.before[near], *self.after[near], *self.offsets(np.array([moment]))]

        low, high = start + min(around(start)), end + max(around(end))
        touched = self.goes_back & (self.odd_from < high) & (self.odd_until >= low)
        low, high = min([low, *self.odd_from[touched]]), max([high, *self.odd_until[touched] + 1])
        return int(low), int(high)


def follows_clock(lengths: Numbers) -> Mask:
    """Intervals such as 6h and 1d keep their times of day, so a clock change stretches one."""
    return np.isin(lengths, np.array([2, 3, 4, 6, 8, 12, 24]) * HOUR)
