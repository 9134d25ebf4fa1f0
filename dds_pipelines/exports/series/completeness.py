"""Counts what a window holds against what it should hold.

A series with an interval is expected to have a value in each slot of that length that starts
within the window. Slots are counted from the zone's midnight, and those such as 6h and 1d
follow its clock.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, time
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from xxhash import xxh3_64_intdigest

from dds_pipelines.core.calendars import format_time, in_utc, microseconds, moment_at
from dds_pipelines.core.wording import counted
from dds_pipelines.exports.series.clocks import Clock, follows_clock
from dds_pipelines.exports.series.readings import (
    Numbers,
    Readings,
    intervals_of,
    starts_of_stretches,
)
from dds_pipelines.exports.sources.catalog import Series

MOST_GAPS_LISTED = 1000


class Gap(NamedTuple):
    """A stretch of slots in which a series has no value."""

    series: Series
    start: datetime
    end: datetime


class Tally:
    """Counts the expected, delivered and missing values of one window, by series."""

    def __init__(self, series: Sequence[Series], clock: Clock, *, digest: bool) -> None:
        self._series, self._clock = series, clock
        self.rows, self.empty, self.duplicates, self.missing, self.gaps = np.zeros(
            (5, len(series)), np.int64
        )
        lengths = intervals_of(series)
        self._is_regular, self._lengths = lengths > 0, np.maximum(lengths, 1)
        self._distinct_lengths = set(lengths[self._is_regular].tolist())
        self._follows_clock = follows_clock(lengths)
        start, places = microseconds(clock.span.start), np.arange(len(series))
        self._shift = clock.offsets(np.array([start]))[0]
        ends = np.array([microseconds(_expected_until(s, clock)) for s in series], np.int64)
        # The first slot is the one after that of the moment before, since a day may lack 00:00.
        first = self._slots(places, np.full(len(series), start - 1)) + 1
        self._end = self._slots(places, ends - 1) + 1
        self.expected = np.where(self._is_regular, self._end - first, 0)
        self._filled = first - 1
        self._listed: list[tuple[int, int, int]] = []
        self._digest = _Digest(series) if digest else None

    def add(self, tile: Readings) -> None:
        starts = starts_of_stretches(tile.series)
        self.rows[tile.series[starts]] += np.diff(starts, append=len(tile))
        if (is_missing := tile.is_missing()).any():
            self.empty += np.bincount(tile.series[is_missing], minlength=len(self.empty))
        if self._digest:
            self._digest.add(tile)
        if not self._distinct_lengths:
            return
        series, times, is_number = tile.series, tile.times, tile.is_number()
        if not is_number.all() or not self._is_regular[series[starts]].all():
            counted = is_number & self._is_regular[series]
            if not counted.any():
                return
            series, times = series[counted], times[counted]
            starts = starts_of_stretches(series)
        self._fill(series, self._slots(series, times), starts)

    def add_duplicates(self, series: Numbers) -> None:
        self.duplicates += np.bincount(series, minlength=len(self.duplicates))

    def finish(self) -> None:
        short = np.flatnonzero(self._is_regular & (self._filled < self._end - 1))
        self._note_gaps(short, self._filled[short] + 1, self._end[short])

    @property
    def digest(self) -> str | None:
        return f"{self._digest.total:016x}" if self._digest else None

    def totals(self) -> dict[str, int]:
        expected, missing = int(self.expected.sum()), int(self.missing.sum())
        return {
            "empty": int(self.empty.sum()),
            "expected": expected,
            "delivered": expected - missing,
            "missing": missing,
            "gaps": int(self.gaps.sum()),
            "duplicates": int(self.duplicates.sum()),
        }

    def by_series(self) -> Iterator[dict[str, Any]]:
        counts = (self.rows, self.empty, self.duplicates, self.expected, self.missing, self.gaps)
        for series, row in zip(self._series, np.stack(counts, 1).tolist(), strict=True):
            rows, empty, duplicates, expected, missing, gaps = row
            entry = {"source": series.source, "point": series.point, "variety": series.variety}
            entry |= {"rows": rows, "empty": empty, "duplicates": duplicates}
            if series.interval:
                entry |= {"expected": expected, "delivered": expected - missing}
                entry |= {"missing": missing, "gaps": gaps}
            yield entry

    def listed_gaps(self) -> list[Gap]:
        return [
            Gap(self._series[place], *(self._start_of(slot, place) for slot in slots))
            for place, *slots in sorted(self._listed)
        ]

    def shortfall(self, zone: ZoneInfo) -> str | None:
        if not self._listed:
            return None
        totals, gaps = self.totals(), self.listed_gaps()[:3]
        places = "; ".join(
            f"{gap.series.name} from {format_time(gap.start, zone)} to {format_time(gap.end, zone)}"
            for gap in gaps
        )
        count = counted(totals["gaps"], "gap")
        expected = counted(totals["expected"], "expected value")
        verb = "is" if totals["missing"] == 1 else "are"
        return (
            f"{totals['missing']:,} of {expected} {verb} missing, in "
            f"{count}: {places}{'; ...' if totals['gaps'] > len(gaps) else '.'}"
        )

    def _slots(self, series: Numbers, times: Numbers) -> Numbers:
        # Dividing by one number is several times as fast as by an array.
        only = next(iter(self._distinct_lengths)) if len(self._distinct_lengths) == 1 else None
        lengths, shift = only or self._lengths[series], self._shift
        if self._follows_clock.any():
            shift = np.where(self._follows_clock[series], self._clock.offsets(times), shift)
        return np.asarray((times + shift) // lengths)

    def _fill(self, series: Numbers, slots: Numbers, starts: Numbers) -> None:
        steps = np.empty_like(slots)
        np.subtract(slots[1:], slots[:-1], out=steps[1:])
        steps[starts] = slots[starts] - self._filled[series[starts]]
        after = np.flatnonzero(steps > 1)
        self._note_gaps(series[after], slots[after] - steps[after] + 1, slots[after])
        self._filled[series[starts]] = slots[np.append(starts[1:], len(slots)) - 1]

    def _note_gaps(self, series: Numbers, first: Numbers, end: Numbers) -> None:
        # A retired series may send again, but nothing is expected of it.
        end = np.minimum(end, self._end[series])
        series, first, end = (part[first < end] for part in (series, first, end))
        np.add.at(self.gaps, series, 1)
        np.add.at(self.missing, series, end - first)
        room = MOST_GAPS_LISTED - len(self._listed)
        self._listed += zip(*(part[:room].tolist() for part in (series, first, end)), strict=True)

    def _start_of(self, slot: int, place: int) -> datetime:
        local = np.array([slot * self._lengths[place]])
        start = self._clock.in_utc(local) if self._follows_clock[place] else local - self._shift
        return moment_at(start[0])


def _expected_until(series: Series, clock: Clock) -> datetime:
    if series.retired_on is None:
        return clock.span.end
    retired = in_utc(datetime.combine(series.retired_on, time()), clock.zone)
    return min(max(retired, clock.span.start), clock.span.end)


class _Digest:
    """A sum of one hash per reading, so that neither their order nor the tiles matter."""

    def __init__(self, series: Sequence[Series]) -> None:
        self._names = _hashes([repr((s.source, s.point, s.variety)).encode() for s in series])
        self.total = 0

    def add(self, tile: Readings) -> None:
        values = tile.values.dictionary_encode()
        texts = _hashes(values.dictionary.view("binary").to_pylist())[np.asarray(values.indices)]
        hashes = _mixed(_mixed(self._names[tile.series] ^ tile.times.view(np.uint64)) ^ texts)
        self.total = (self.total + int(hashes.sum())) % 2**64


def _hashes(texts: Sequence[bytes]) -> Any:
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))


def _mixed(bits: Any) -> Any:
    """SplitMix64's finalizer."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
