"""Tells whether a file's times mark the starts or the ends of their intervals."""

from collections.abc import Collection
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import MICROSECOND, offset_at
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.config.source_spec import read_interval
from dds_pipelines.exports.draft.times import TimeCandidate
from dds_pipelines.exports.series.clocks import DAY, HOUR, SECOND
from dds_pipelines.exports.sources.files import vocabulary
from dds_pipelines.exports.sources.files.dated_clocks import time_of_day
from dds_pipelines.exports.sources.files.midnights import Midnights
from dds_pipelines.exports.sources.files.time_columns import clock_readings
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.cells import as_text


class Marks(NamedTuple):
    """A value for `timestamp_marks`, and why. Unset, runs keep watching for signs of ends."""

    setting: Literal["start", "end"] | None = None
    reason: str = ""
    is_confirmed: bool = True


def find_marks(
    times: TimeCandidate,
    intervals: Collection[str],
    zone: ZoneInfo,
    file: str,
    day_start: str | None,
) -> Marks:
    """By the header, and by the first and last time. Half a sign of ends is an error."""
    length = min(read_interval(one) // MICROSECOND for one in intervals)
    doubt = UsageError(
        f'{file}: the times in "{times.names[-1]}" may mark the starts or the ends of their '
        "intervals, and a wrong guess would shift every value. Look up what the portal writes, "
        "and set `timestamp_marks` to start or end."
    )
    cells, is_end = as_text(times.stamps.cells), times.is_called(vocabulary.END)
    if is_end != times.is_called(vocabulary.START):
        # A last day may be meant as a whole, or by the midnight at which it begins.
        if is_end and length == DAY and not matches(cells, ":").true_count:
            raise doubt
        return Marks("end" if is_end else "start", "as the header says")
    local = times.local[times.has_time]
    if day_start:
        edges = set(((local[[0, -1]] - time_of_day(day_start)) % DAY).tolist())
        if edges not in ({0, DAY - length}, {length, 0}) or 2 * length >= DAY:
            raise doubt
        return Marks("end" if length in edges else "start", "as the first and last row show")
    if matches(cells, "[ T]24[:.]00").true_count:
        return Marks("end", "the file has the time 24:00")
    if length >= DAY:
        next_days = (local + DAY).astype("datetime64[us]").astype("datetime64[D]")
        if length > DAY and (next_days == next_days.astype("datetime64[M]")).all():
            return Marks("end", "each date is the last of its month")
        return Marks()
    first, last = _times_of_day(times, zone)
    # The hours of a day in UTC run from 01:00 to 00:00 in Vienna, so those prove nothing.
    counts = not times.is_in_other_zone or length % HOUR != 0
    if counts and (first, last) == (length, 0):
        return Marks("end", "the file begins one interval after midnight")
    is_read_at, is_whole_days = (
        times.is_called(vocabulary.READ_AT),
        (first, last) == (0, DAY - length),
    )
    if is_read_at and not is_whole_days:
        return Marks("end", "a meter is read when its interval is over")
    if is_read_at or (counts and first != 0 and (first == length or last == 0)):
        raise doubt
    return Marks(is_confirmed=is_whole_days)


def _times_of_day(times: TimeCandidate, zone: ZoneInfo) -> tuple[int, int]:
    """Of the earliest and latest row. A file in UTC may hold its own days, or local ones."""
    written = times.stamps.times
    local = clock_readings(Midnights().moved_to_next_day(written) if times.names[1:] else written)
    extremes = np.array([local[times.has_time].min(), local[times.has_time].max()])
    if times.is_in_other_zone and (extremes % DAY).all():
        own, seconds = ZoneInfo(times.zone or "UTC"), (extremes // SECOND).tolist()
        extremes += [(offset_at(zone, s) - offset_at(own, s)) * SECOND for s in seconds]
    first, last = (extremes % DAY).tolist()
    return first, last
