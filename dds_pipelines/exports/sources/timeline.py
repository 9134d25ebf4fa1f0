"""Places a source's timestamps, as they are written, at the starts of their intervals in UTC."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from dds_pipelines.core.calendars import MICROSECOND, Window, microseconds, moment_at
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.source_spec import MONTH, Source
from dds_pipelines.exports.series.clocks import DAY, HOUR, SECOND, Clock, follows_clock
from dds_pipelines.exports.series.findings import Oddity
from dds_pipelines.exports.series.readings import Mask, Numbers, Readings, intervals_of
from dds_pipelines.exports.sources.local_times import Extent, Localizer
from dds_pipelines.exports.sources.request import Request
from dds_pipelines.tabular.times import Times

_MONTH = MONTH // MICROSECOND


class Timeline:
    """The timestamps of one source, with and without an offset, for one request."""

    def __init__(self, spec: Source, file: str, request: Request, zone: str | None = None) -> None:
        """`zone` overrides the source's `timezone` for timestamps without an offset."""
        self._file, self._findings = file, request.findings
        self._marks_end = spec.timestamp_marks == "end"
        # By a series' place in the export.
        self.intervals = np.pad(intervals_of(request.series), (request.first, 0))
        # The clock that cuts the source's days.
        self.clock = Clock(ZoneInfo(spec.timezone or request.findings.zone.key), request.span)
        self._job_clock = Clock(request.findings.zone, request.span)
        self._follows_clock = follows_clock(self.intervals)
        # The moments that the timestamps of the wanted values name.
        self.span = self._span_of_ends(request) if self._marks_end else request.span
        self._local_clock = Clock(ZoneInfo(zone), request.span) if zone else self.clock
        self._has_zone = bool(zone or spec.timezone)
        self._localizer = Localizer(
            self._local_clock, self.intervals, self._report, marks_end=self._marks_end
        )

    def bounds(self, local: bool) -> tuple[int, int]:
        """Of the wanted timestamps. No zone is assumed for those without an offset."""
        if local and not self._has_zone:
            message, remedy = "The timestamps carry no offset", "State their zone, such as UTC."
            raise InvalidConfig(Problem(self._file, "timezone", message, remedy))
        start, end = map(microseconds, self.span)
        return self._local_clock.local_bounds(start, end) if local else (start, end)

    def wanted(self, written: Times) -> Iterator[tuple[Mask, Numbers, bool]]:
        """The rows that may lie in the span, their times, and whether those are clock readings."""
        has_time = np.asarray(written.local.is_valid())
        has_offset = np.asarray(written.offset.is_valid())
        clock = np.asarray(written.local.cast(pa.int64()).fill_null(0))
        times = clock - np.asarray(written.offset.fill_null(0)) * SECOND
        for rows, local in ((has_time & ~has_offset, True), (has_time & has_offset, False)):
            if rows.any():
                start, end = self.bounds(local)
                if (inside := rows & (times >= start) & (times < end)).any():
                    yield inside, times[inside], local

    def in_utc(self, readings: Readings, local: bool, lengths: Numbers | None = None) -> Readings:
        """`lengths` are those of rows that state their end, by the clock."""
        if lengths is not None:
            readings = self._of_one_interval(readings, local, lengths)
        return self._at_starts(self._localizer.convert(readings) if local else readings)

    def rest(self, file: Extent | None = None) -> Iterator[Readings]:
        """Those of a repeated hour, which `in_utc` has held back. Call it after each file."""
        return map(self._at_starts, self._localizer.release(file))

    def _of_one_interval(self, readings: Readings, local: bool, lengths: Numbers) -> Readings:
        """Leaves out rows such as a day's total, which would pass for its first quarter-hour."""
        intervals, clock = self.intervals[readings.series], self._local_clock
        if local and (lengths < 0).any():
            # "02:00 to 01:15" begins as the clock goes back, so it is the second 01:00.
            change = clock.latest_change(readings.times)
            shifts = (clock.before - clock.after)[change] * (
                readings.times == clock.odd_until[change]
            )
            readings = readings.at(readings.times - shifts * (lengths + shifts == intervals))
        # An end before its start tells nothing. The repeated hour has those.
        fits = (intervals == 0) | (lengths <= 0) | is_about(lengths, intervals)
        if fits.all():
            return readings
        starts = readings.times
        if local:
            starts, ends = clock.in_utc(starts), clock.in_utc(starts + lengths)
            fits |= is_about(ends - starts, intervals)
        self._findings.add(Oddity.other_intervals, readings.at(starts).where(~fits))
        return readings.where(fits)

    def _report(self, oddity: Oddity, readings: Readings) -> None:
        self._findings.add(oddity, self._at_starts(readings))

    def _at_starts(self, readings: Readings) -> Readings:
        if not self._marks_end:
            return readings
        lengths = self.intervals[readings.series]
        starts = readings.times - lengths
        if self._follows_clock.any():
            rows = np.flatnonzero(self._follows_clock[readings.series])
            starts[rows] = self._starts_by_clock(readings.times[rows], lengths[rows])
        if len(rows := np.flatnonzero(lengths == _MONTH)):
            starts[rows] = self._starts_of_months(readings.times[rows])
        return readings.at(starts)

    def _starts_of_months(self, ends: Numbers) -> Numbers:
        """Of the months whose ends are nearest. An end may be written as the 1st or the 31st."""
        starts, is_placed = [], []
        for clock in (self.clock, self._job_clock):
            local = ends + clock.offsets(ends - 1)
            first, following = (_first_of(local - 15 * DAY, later) for later in (0, 1))
            # A gas month ends at 06:00 on the first, and began at that time too.
            starts.append(clock.in_utc(first + np.where(local >= following, local % DAY, 0)))
            is_placed.append(local == following)
        return np.select(is_placed, starts, starts[0])

    def _starts_by_clock(self, ends: Numbers, lengths: Numbers) -> Numbers:
        """By the clock on whose 00:00, 06:00 and so on they end: the source's, else the job's."""
        starts, is_placed = [], []
        for clock in (self.clock, self._job_clock):
            # An interval ends by the clock that ran during it, even if the next day has no 00:00.
            local = ends + clock.offsets(ends - 1)
            starts.append(clock.in_utc(local - lengths))
            is_placed.append(local % lengths == 0)
        return np.select(is_placed, starts, np.where(lengths == DAY, starts[0], ends - lengths))

    def _span_of_ends(self, request: Request) -> Window:
        lengths = self.intervals[request.first :]

        def stretch(moment: int) -> int:
            """How much a clock change lengthens or shortens an interval that starts there."""
            around = np.array([moment - 2 * HOUR, moment + lengths.max() + 2 * HOUR])
            changes = [np.ptp(clock.offsets(around)) for clock in (self.clock, self._job_clock)]
            return int(max(changes)) if self._follows_clock.any() else 0

        start, end = map(microseconds, request.span)
        firsts, lasts = start + lengths - stretch(start), end + lengths + stretch(end)
        if (is_monthly := lengths == _MONTH).any():
            # A month's end may be written as any day from its 16th to the 15th of the next.
            around = np.array([end - 1])
            local = around + max(c.offsets(around)[0] for c in (self.clock, self._job_clock))
            firsts[is_monthly], lasts[is_monthly] = start + 14 * DAY, _first_of(local, 1) + 16 * DAY
        return Window(moment_at(firsts.min()), moment_at(lasts.max()))


def _first_of(local: Numbers, months_later: int) -> Numbers:
    """The clock reading at which each one's month begins, or a later month."""
    months = local.astype("datetime64[us]").astype("datetime64[M]") + months_later
    return np.asarray(months.astype("datetime64[us]").view(np.int64))


def is_about(lengths: Numbers, intervals: Numbers | int) -> Mask:
    """Roughly, since days and months vary, and an end may be written as 00:14 or 00:14:59."""
    return np.asarray((2 * lengths > intervals) & (2 * lengths < 3 * intervals))
