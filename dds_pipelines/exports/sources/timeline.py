"""Places a source's timestamps, as they are written, at the starts of their intervals in UTC."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from dds_pipelines.core.calendars import Window, microseconds, moment_at
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.source_spec import Source
from dds_pipelines.exports.series.clocks import DAY, HOUR, SECOND, Clock, follows_clock
from dds_pipelines.exports.series.findings import Oddity
from dds_pipelines.exports.series.readings import Mask, Numbers, Readings, intervals_of
from dds_pipelines.exports.sources.local_times import Extent, Localizer
from dds_pipelines.exports.sources.request import Request
from dds_pipelines.tabular.times import Times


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

    def in_utc(self, readings: Readings, local: bool) -> Readings:
        return self._at_starts(self._localizer.convert(readings) if local else readings)

    def rest(self, file: Extent | None = None) -> Iterator[Readings]:
        """Those of a repeated hour, which `in_utc` has held back. Call it after each file."""
        return map(self._at_starts, self._localizer.release(file))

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
        return readings.at(starts)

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
        return Window(
            moment_at(start + lengths.min() - stretch(start)),
            moment_at(end + lengths.max() + stretch(end)),
        )
