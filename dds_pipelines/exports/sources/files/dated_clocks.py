"""Rules for a date and a time in two columns, where the date need not be the calendar's."""

from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.config.source_spec import FileSource
from dds_pipelines.exports.series.clocks import DAY, HOUR
from dds_pipelines.exports.series.readings import Numbers
from dds_pipelines.exports.sources.files.time_columns import clock_readings
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import keep, matches, tidy
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.times import LOCAL, Times

_COUNTED_HOURS = (
    "the hours of a day with a clock change are counted from midnight, but a bare number is read "
    "as the hour by the clock. Download the file with times of day, or in UTC."
)


def time_of_day(clock: str) -> int:
    """In microseconds, of a time such as 06:00."""
    return int(clock[:2]) * HOUR + int(clock[3:]) * HOUR // 60


class DatedClocks:
    """Gives one file's times their calendar dates, and stops where those are in doubt."""

    def __init__(self, spec: FileSource, zone: ZoneInfo) -> None:
        self._spec, self._zone, self._column = spec, zone, spec.time_column[-1]
        # The earliest time of day that lies on its own date. An end at 06:00 closes the day.
        start = spec.day_start
        self.first = time_of_day(start) + (spec.timestamp_marks == "end") if start else 0
        self._hours: dict[int, set[int]] = {}

    def by_calendar(self, cells: pa.Array, times: Times) -> Times:
        if not self.first:
            return times
        has_moved = np.asarray(matches(as_text(cells), "[ T]24[:.]00").fill_null(False))
        is_late = (clock_readings(times) % DAY < self.first) & ~has_moved
        return Times(pc.add(times.local.view(pa.int64()), is_late * DAY).view(LOCAL), times.offset)

    def refuse_hour_25(self, batch: Batch) -> None:
        if (hours := self._bare_hours(batch)).max(initial=0) == 25:
            raise Ambiguous(f"{batch.place(int(hours.argmax()), self._column)}: {_COUNTED_HOURS}")

    def watch(self, batch: Batch, times: Times) -> None:
        local, has_time = clock_readings(times), np.asarray(times.local.is_valid())
        hours = self._bare_hours(batch)
        for key in np.unique(((local - hours * HOUR) // DAY * 32 + hours)[has_time & (hours >= 0)]):
            self._hours.setdefault(int(key) // 32, set()).add(int(key) % 32)

    def refuse_counted_hours(self, file: str) -> None:
        for number, hours in self._hours.items():
            day = date(1970, 1, 1) + timedelta(number)
            # By the clock, the numbers of such a day would leave one out, or have one twice.
            if 24 != len(hours) == max(hours) - min(hours) + 1 == self._hours_of(day):
                raise Ambiguous(f"{file}, {day}: {_COUNTED_HOURS}")

    def _hours_of(self, day: date) -> float:
        start = datetime(day.year, day.month, day.day, tzinfo=self._zone)
        return ((start + timedelta(1)).timestamp() - start.timestamp()) / 3600

    def _bare_hours(self, batch: Batch) -> Numbers:
        """-1 for a cell that is no bare number."""
        text = tidy(batch.text(self._column))
        return np.asarray(keep(text, matches(text, r"^\d\d?$")).cast(pa.int64()).fill_null(-1))
