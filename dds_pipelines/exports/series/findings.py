"""Timestamps that needed a rule: counted by window, with the first places where they occur."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import format_time, moment_at
from dds_pipelines.core.wording import counted
from dds_pipelines.exports.series.readings import GUESSED, Numbers, Readings
from dds_pipelines.exports.sources.catalog import Series

_LINE_BITS = 40
_MOST_PLACES = 10


class Oddity(Enum):
    """A kind of odd timestamp. The name is its key in the manifest; the value is its rule."""

    skipped_local_times = (
        "A local time that the clock change skips is read with the offset before the change."
    )
    unsure_local_times = (
        "The clock change repeats a local time, and the order of the rows does not tell which "
        "is meant. Its first occurrence is read as before the change, and its second as after it."
    )
    conflicts = (
        "A series has different values for one time. One is exported: a certain time beats a "
        "skipped or unsure one, then the file modified last wins, and then the later row. "
        "The others are left out."
    )
    repeated_times = (
        "A series without an `interval` has several values for one time, and all are exported."
    )
    other_intervals = (
        "A row whose start and end are not one `interval` apart, such as a day's total among "
        "quarter-hours, is left out."
    )
    crowded_slots = (
        "A series has values at several times in one slot of its `interval`, and all are "
        "exported. Check the `interval`."
    )
    incomplete_buckets = "A bucket that lacks one of its inputs is a gap."
    crowded_buckets = (
        "A bucket has several values in one slot of its series' `interval`, and is a gap. "
        "Check the `interval`."
    )
    straddled_buckets = (
        "The interval of a value reaches over the end of its bucket, so the sum is a gap. "
        "Give the job the `timezone` and `day_start` by which the source cuts its intervals."
    )
    backward_readings = "A meter reading is below the one before it, so its bucket is a gap."
    incomplete_sums = "A sum that lacks the value of one of its series is a gap."


class Findings:
    """Counts odd timestamps by window, and keeps their first places for the warnings."""

    def __init__(self, series: Sequence[Series], edges: Numbers, zone: ZoneInfo) -> None:
        self._series, self._edges, self.zone = series, edges, zone
        self._files: list[str] = []
        self._counts: Counter[tuple[int, Oddity]] = Counter()
        self._places: defaultdict[tuple[int, Oddity], dict[str, None]] = defaultdict(dict)

    def add_files(self, files: Sequence[str]) -> dict[str, int]:
        """A rising number for each file. Added to a line's number, it gives a reading's origin."""
        first = len(self._files) + 1
        self._files += files
        return {file: number << _LINE_BITS for number, file in enumerate(files, first)}

    def add(self, oddity: Oddity, readings: Readings, counted_at: Numbers | None = None) -> None:
        """`counted_at` chooses their windows, in place of their times."""
        times = readings.times if counted_at is None else counted_at
        windows = np.searchsorted(self._edges, times, "right") - 1
        for window in set(windows.tolist()):
            rows = np.flatnonzero(windows == window)
            self._counts[window, oddity] += len(rows)
            places = self._places[window, oddity]
            for row in rows[: _MOST_PLACES + 1 - len(places)]:
                places[self.place(readings, row)] = None

    def copy_of(self, window: int) -> "Findings":
        """One window's findings, to which a pass over its values can add its own."""
        copy = Findings(self._series, self._edges, self.zone)
        copy._files = self._files
        for key in ((window, oddity) for oddity in Oddity):
            copy._counts[key], copy._places[key] = (
                self._counts[key],
                dict(self._places.get(key, ())),
            )
        return copy

    def counts(self, window: int) -> dict[str, int]:
        return {oddity.name: self._counts[window, oddity] for oddity in Oddity}

    def warnings(self, window: int) -> list[str]:
        lines = []
        for oddity in Oddity:
            if count := self._counts[window, oddity]:
                places = list(self._places[window, oddity])
                more = "; ..." if len(places) > _MOST_PLACES else "."
                values = counted(count, "value")
                listed = "; ".join(places[:_MOST_PLACES])
                lines.append(f"{oddity.value} This concerns {values}: {listed}{more}")
        return lines

    def place(self, readings: Readings, row: int) -> str:
        when = format_time(moment_at(readings.times[row]), self.zone)
        origin = 0 if readings.origins is None else int(readings.origins[row]) % GUESSED
        if not origin:
            return f"{self._series[readings.series[row]].name} at {when}"
        number, line = divmod(origin, 1 << _LINE_BITS)
        return f"{self._files[number - 1]}, line {line} ({when})"
