"""Stops a source whose timestamps show that they do not mean what its settings say."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NoReturn, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.calendars import MICROSECOND, moment_at
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.source_spec import FileSource, Source, read_interval
from dds_pipelines.exports.series.clocks import DAY, HOUR
from dds_pipelines.exports.series.readings import Mask, Numbers
from dds_pipelines.exports.sources.local_times import Extent
from dds_pipelines.exports.sources.timeline import Timeline, is_about
from dds_pipelines.tabular.arrays import mask_of, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.times import Times

# Rows of a batch, and the series of each of those rows.
SeriesOfRows: TypeAlias = Iterable[tuple[Mask, Numbers]]

# A few rows at 00:00 may be one value sent again. So many are the values of a day.
_MANY_AT_MIDNIGHT = 8
# Fewer may be alike by chance.
_FEWEST_STEPS = 12


class TimeChecks:
    """Looks at the time column of one file or database, batch by batch."""

    def __init__(self, spec: Source, file: str, timeline: Timeline, origin: str) -> None:
        """`file` is the source's config file, and `origin` names what is being read."""
        self._file, self._origin, self._zone = file, origin, timeline.clock.zone
        self._field = "time_column" if isinstance(spec, FileSource) else "values.time_column"
        intervals = timeline.intervals
        self._is_under_a_day = (intervals > 0) & (intervals < DAY)
        self._short_intervals = set(intervals[self._is_under_a_day].tolist())
        self._may_be_ends = spec.timestamp_marks is None and bool(intervals.any())
        # Where the date changes at another time, midnight is no sign.
        self._may_be_ends &= not (isinstance(spec, FileSource) and spec.day_start)
        self._instants: list[int] = []
        self._marks_end, self._intervals = spec.timestamp_marks == "end", np.unique(intervals)
        # Of rows that state their end: the length of one, until any is as long as an interval.
        self._odd_length, self._has_fitting_row = 0, not intervals.any()
        stated = map(read_interval, spec.intervals) if isinstance(spec, FileSource) else ()
        self._spacings = np.array([*self._intervals, *(one // MICROSECOND for one in stated)])

    def ranges(self, lengths: Numbers) -> None:
        """For rows that state both their start and their end."""
        self._may_be_ends = False
        if self._marks_end:
            message = f"The times of {self._origin} are ranges, which are read by their starts"
            raise InvalidConfig(Problem(self._file, "timestamp_marks", message, "Remove it."))
        if not self._has_fitting_row and len(known := lengths[lengths > 0]):
            self._odd_length = int(known[0])
            self._has_fitting_row = any(is_about(known, one).any() for one in self._intervals)

    def batch(self, cells: pa.Array, written: Times, series: Callable[[], SeriesOfRows]) -> None:
        if not (self._may_be_ends or self._short_intervals):
            return
        local = np.asarray(written.local.view(pa.int64()).fill_null(0))
        at_midnight = local // DAY * DAY == local
        if self._short_intervals and at_midnight.all():
            has_clock = pc.match_substring(as_text(cells), ":").true_count
            rows_of_a_day = self._most_rows_at_one_time(local, written, series())
            if rows_of_a_day >= (_MANY_AT_MIDNIGHT if has_clock else 2):
                self.refuse_dates()
        if self._may_be_ends:
            midnights = as_text(cells.filter(mask_of(at_midnight)))
            if matches(midnights, "[ Tt]24[:.]?00").true_count:
                self._refuse_ends("has the time 24:00")
            if written.offset.null_count < len(local):
                self._instants += pc.min_max(written.instants().view(pa.int64())).as_py().values()

    def spacing(self, written: Times) -> None:
        """Of a batch with wanted rows. Ends are moved by `interval`, so that must be their own."""
        if not self._marks_end or not self._intervals.any():
            return
        local = np.asarray(written.local.drop_null().view(pa.int64()).unique())
        if len(steps := np.diff(np.sort(local))) < _FEWEST_STEPS:
            return
        usual = int(np.median(steps))
        if np.mean(steps == usual) > 0.9 and not is_about(np.array(usual), self._spacings).any():
            raise Ambiguous(
                f"{self._origin}: the times are {timedelta(microseconds=usual)} apart, which is "
                "not the source's `interval`, so it is not known where their intervals start. "
                "Download it at the source's interval, or read it with a source of its own."
            )

    def whole_file(self, extent: Extent) -> None:
        if self._odd_length and not self._has_fitting_row:
            length = timedelta(microseconds=self._odd_length)
            message = (
                f"No row of {self._origin} is that long from start to end, but one is {length}"
            )
            remedy = "Correct `interval`, or name other time columns."
            raise InvalidConfig(Problem(self._file, "interval", message, remedy))
        if not self._may_be_ends:
            return
        found = extent.first % DAY in self._short_intervals and extent.last % DAY == 0
        if self._instants:
            # A file in UTC may hold local days. With whole hours, that proves nothing: the
            # hours of a day in UTC run from 01:00 to 00:00 in Vienna.
            first, last = map(self._time_of_day, (min(self._instants), max(self._instants)))
            found |= first in self._short_intervals and first % HOUR != 0 and last == 0
        if found:
            self._refuse_ends("begins one interval after midnight and ends at midnight")

    def refuse_dates(self) -> None:
        """For a time column that holds only dates. They are enough for daily values."""
        if self._short_intervals:
            message = (
                f"In {self._origin} it holds dates without a time of day, but the series have "
                "an `interval` of less than a day"
            )
            remedy = "Name a column with the date and the time, or correct `interval`."
            raise InvalidConfig(Problem(self._file, self._field, message, remedy))

    def _most_rows_at_one_time(self, local: Numbers, written: Times, found: SeriesOfRows) -> int:
        most, has_time = 0, np.asarray(written.local.is_valid())
        for rows, series in found:
            counted = self._is_under_a_day[series] & has_time[rows]
            keys = (local[rows] // DAY * len(self._is_under_a_day) + series)[counted]
            most = max(most, np.unique(keys, return_counts=True)[1].max(initial=0))
        return most

    def _time_of_day(self, instant: int) -> int:
        clock = moment_at(instant).astimezone(self._zone)
        return (clock.hour * 3600 + clock.minute * 60 + clock.second) * HOUR // 3600

    def _refuse_ends(self, sign: str) -> NoReturn:
        message = f"The timestamps seem to mark the ends of their intervals: {self._origin} {sign}"
        remedy = "Set `timestamp_marks: end` if they do, or else `timestamp_marks: start`."
        raise InvalidConfig(Problem(self._file, "timestamp_marks", message, remedy))
