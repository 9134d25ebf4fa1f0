"""Timestamps that needed a rule: counted by window, with the first places where they occur."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import moment_at, spell
from dds_pipelines.exports.catalog import Series
from dds_pipelines.exports.readings import Numbers, Readings

_LINE_BITS = 40
_MOST_PLACES = 10


class Oddity(Enum):
    """The name is the count's key in the manifest, and the value states the rule."""

    skipped_local_times = (
        "have a local time that the clock change skips, and are read with the offset before it"
    )
    unsure_local_times = (
        "have a local time that the clock change repeats, and no order that tells which is "
        "meant; a time's first occurrence is read as before the change, its second as after it"
    )
    duplicates = (
        "have the timestamp of an earlier value of their series; a file keeps all of them, "
        "and a database the last"
    )


class Findings:
    def __init__(self, series: Sequence[Series], edges: Numbers, zone: ZoneInfo) -> None:
        self._series, self._edges, self._zone = series, edges, zone
        self._files: dict[str, int] = {}
        self._counts: Counter[tuple[int, Oddity]] = Counter()
        self._places: defaultdict[tuple[int, Oddity], dict[str, None]] = defaultdict(dict)

    def origins(self, file: str, lines: Numbers) -> Numbers:
        """File and line as one number, which is never 0."""
        number = self._files.setdefault(file, len(self._files) + 1)
        return lines.astype(np.int64) + (number << _LINE_BITS)

    def add(self, oddity: Oddity, readings: Readings) -> None:
        windows = np.searchsorted(self._edges, readings.times, "right") - 1
        for window in set(windows.tolist()):
            rows = np.flatnonzero(windows == window)
            self._counts[window, oddity] += len(rows)
            places = self._places[window, oddity]
            for row in rows[: _MOST_PLACES + 1 - len(places)]:
                places[self.place(readings, row)] = None

    def forget(self, window: int, oddity: Oddity) -> None:
        self._counts.pop((window, oddity), None)
        self._places.pop((window, oddity), None)

    def counts(self, window: int) -> dict[str, int]:
        return {oddity.name: self._counts[window, oddity] for oddity in Oddity}

    def warnings(self, window: int) -> list[str]:
        lines = []
        for oddity in Oddity:
            if count := self._counts[window, oddity]:
                places = list(self._places[window, oddity])
                more = "; ..." if len(places) > _MOST_PLACES else "."
                lines.append(
                    f"{count:,} value(s) {oddity.value}: {'; '.join(places[:_MOST_PLACES])}{more}"
                )
        return lines

    def place(self, readings: Readings, row: int) -> str:
        when = spell(moment_at(readings.times[row]), self._zone)
        if readings.origins is None or not readings.origins[row]:
            return f"{self._series[readings.series[row]].name} at {when}"
        number, line = divmod(int(readings.origins[row]), 1 << _LINE_BITS)
        return f"{list(self._files)[number - 1]}, line {line} ({when})"
