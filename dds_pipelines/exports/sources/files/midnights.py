"""Finds times that go on past midnight under the date before, in whichever batch they fall."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.series.clocks import DAY, HOUR
from dds_pipelines.exports.series.readings import Mask, Numbers
from dds_pipelines.exports.sources.files.time_columns import clock_readings
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.times import LOCAL, Times

_PAST_MIDNIGHT = (
    "the times run past midnight under one date. Set `day_start` to the time at which the "
    'date changes, such as "06:00" for gas days. If 00:00 stands for 24:00, set it to "00:00", '
    "and `timestamp_marks` to end."
)


class SeriesNumbers:
    """Gives the name of each row's series a number that holds for the whole file."""

    def __init__(self) -> None:
        self._numbers: dict[str | None, int] = {}

    def __call__(self, names: pa.Array) -> Numbers:
        encoded, known = names.dictionary_encode(null_encoding="encode"), self._numbers
        numbers = [known.setdefault(name, len(known)) for name in encoded.dictionary.to_pylist()]
        return np.asarray(np.array(numbers, np.int64)[np.asarray(encoded.indices)])


class _Rows(NamedTuple):
    """Clock readings by series, and within one in the file's order."""

    series: Numbers
    local: Numbers
    # Their places in the batch, or -1 for those that are carried over from earlier ones.
    places: Numbers

    def followed_by(self, series: Numbers | None, local: Numbers, among: Mask) -> "_Rows":
        places = np.flatnonzero(among)
        own = np.zeros(len(places), np.int64) if series is None else series[places]
        rows = _Rows(*map(np.concatenate, zip(self, (own, local[places], places), strict=True)))
        if series is None:
            return rows
        order = np.argsort(rows.series, kind="stable")
        return _Rows(*(column[order] for column in rows))

    def lasts(self) -> Numbers:
        return np.flatnonzero(np.diff(self.series, append=-1))

    def carried(self, rows: Numbers) -> "_Rows":
        return _Rows(self.series[rows], self.local[rows], np.full(len(rows), -1))


_NO_ROWS = _Rows(*np.empty((3, 0), np.int64))


class Midnights:
    """Finds the 00:00 that follows its series' 23:45 under the same date, and so means 24:00."""

    def __init__(self) -> None:
        self._carried = _NO_ROWS

    def moved_to_next_day(self, times: Times, series: Numbers | None = None) -> Times:
        local = clock_readings(times)
        rows = self._carried.followed_by(series, local, np.asarray(times.local.is_valid()))
        is_midnight = rows.local % DAY == 0
        # Rows that repeat a time share what came before the first of them.
        is_new = (np.diff(rows.local, prepend=-1) != 0) | (np.diff(rows.series, prepend=-1) != 0)
        before = np.maximum.accumulate(np.where(is_new, np.arange(len(is_new)), 0)) - 1
        lasts = rows.lasts()
        self._carried = rows.carried(np.union1d(before[lasts].clip(0), lasts))
        leaps = rows.local[before] - rows.local
        is_late = is_midnight & (before >= 0) & (rows.series[before] == rows.series)
        is_late &= (leaps >= 23 * HOUR) & (leaps < DAY) & (rows.places >= 0)
        days = np.zeros(len(local), np.int64)
        days[rows.places[is_late]] = DAY
        return Times(pc.add(times.local.view(pa.int64()), days).view(LOCAL), times.offset)


class Wraps:
    """Notices a series that leaps to the other end of its date, against the file's order."""

    def __init__(self, day_start: int, column: str) -> None:
        self._day_start, self._column = day_start, column
        self._carried = [_NO_ROWS, _NO_ROWS]
        # By direction in time: the short steps within a date, and the place of the first leap.
        self._steps = {1: 0, -1: 0}
        self._leaps: dict[int, str] = {}

    def watch(self, batch: Batch, times: Times, series: Numbers | None) -> None:
        """Without `series`, all rows count as one."""
        if times.offset.null_count == times.local.null_count:
            return
        local, has_time = clock_readings(times), np.asarray(times.local.is_valid())
        # A 24:00 between 23:00 and 01:00 has the next date, and would hide the leap.
        for number, among in enumerate((has_time, has_time & (local // DAY * DAY != local))):
            rows = self._carried[number].followed_by(series, local - self._day_start, among)
            if len(rows.local):
                self._carried[number] = self._look_at(rows, batch)

    @property
    def doubt(self) -> str | None:
        """After the last batch. Rows in no order at all leap both ways, and show nothing."""
        for way, place in self._leaps.items():
            if self._steps[-way] > 3 * self._steps[way]:
                return f"{place}: {_PAST_MIDNIGHT}"
        return None

    def _look_at(self, rows: _Rows, batch: Batch) -> _Rows:
        """Returns the first and the last row of each series' latest date."""
        local, days = rows.local, rows.local // DAY
        goes_on = (rows.series[1:] == rows.series[:-1]) & (days[1:] == days[:-1])
        firsts = np.flatnonzero(np.append(True, ~goes_on))
        steps = np.diff(local) * (goes_on & (rows.places[1:] >= 0))
        for way, moves in ((1, steps), (-1, -steps)):
            leaps = np.flatnonzero(moves > DAY // 2) + 1
            self._steps[way] += int(np.count_nonzero(moves > 0)) - len(leaps)
            # A day that is only sent again does not leap beyond its first row.
            first = firsts[np.searchsorted(firsts, leaps, "right") - 1]
            for place in rows.places[leaps[way * (local[leaps] - local[first]) > 0]][:1].tolist():
                self._leaps.setdefault(way, batch.place(place, self._column))
        lasts = rows.lasts()
        return rows.carried(np.union1d(firsts[np.searchsorted(firsts, lasts, "right") - 1], lasts))
