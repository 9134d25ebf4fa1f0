"""Counts what a window holds against what it should hold.

A series with an interval is expected to have a value in each slot of that length that starts
within the window. Slots are counted from the zone's midnight, and daily ones follow its clock.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from xxhash import xxh3_64_intdigest

from dds_pipelines.core.calendars import MICROSECOND, microseconds, moment_at, spell
from dds_pipelines.exports.catalog import Series
from dds_pipelines.exports.clocks import DAY, Clock
from dds_pipelines.exports.readings import Mask, Numbers, Readings, starts_of_stretches

MOST_GAPS_LISTED = 1000


class Gap(NamedTuple):
    series: Series
    start: datetime
    end: datetime


class Tally:
    """Takes the tiles of one window. Its arrays hold one count per series."""

    def __init__(self, series: Sequence[Series], clock: Clock, *, digest: bool) -> None:
        self._series, self._clock = series, clock
        self.rows, self.empty, self.duplicates, self.missing, self.gaps = np.zeros(
            (5, len(series)), np.int64
        )
        lengths = np.array([s.interval // MICROSECOND if s.interval else 0 for s in series])
        self._is_regular, self._lengths = lengths > 0, np.maximum(lengths, 1)
        self._distinct_lengths = set(lengths[self._is_regular].tolist())
        start, end = bounds = np.array([microseconds(moment) for moment in clock.span])
        self._shift, shift_at_end = clock.offsets(bounds)
        first = -(-(start + self._shift) // self._lengths)
        self._end = -(-(end + np.where(lengths == DAY, shift_at_end, self._shift)) // self._lengths)
        self.expected = np.where(self._is_regular, self._end - first, 0)
        self._filled = first - 1
        self._listed: list[tuple[int, int, int]] = []
        self._digest = _Digest(series) if digest else None

    def add(self, tile: Readings, repeats: Mask) -> None:
        starts = starts_of_stretches(tile.series)
        self.rows[tile.series[starts]] += np.diff(starts, append=len(tile))
        is_missing = tile.is_missing()
        for counts, rows in ((self.empty, is_missing), (self.duplicates, repeats)):
            if rows.any():
                counts += np.bincount(tile.series[rows], minlength=len(counts))
        if self._digest:
            self._digest.add(tile)
        if not self._distinct_lengths:
            return
        series, times = tile.series, tile.times
        if is_missing.any() or not self._is_regular[series[starts]].all():
            counted = ~is_missing & self._is_regular[series]
            if not counted.any():
                return
            series, times = series[counted], times[counted]
            starts = starts_of_stretches(series)
        self._fill(series, self._slots(series, times), starts)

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
            f"{gap.series.name} from {spell(gap.start, zone)} to {spell(gap.end, zone)}"
            for gap in gaps
        )
        return (
            f"{totals['missing']:,} of {totals['expected']:,} expected values are missing, in "
            f"{totals['gaps']:,} gap(s): {places}{'; ...' if totals['gaps'] > len(gaps) else '.'}"
        )

    def _slots(self, series: Numbers, times: Numbers) -> Numbers:
        # Dividing by one number is several times as fast as by an array.
        only = next(iter(self._distinct_lengths)) if len(self._distinct_lengths) == 1 else None
        lengths, shift = only or self._lengths[series], self._shift
        if DAY in self._distinct_lengths:
            shift = np.where(lengths == DAY, self._clock.offsets(times), shift)
        return np.asarray((times + shift) // lengths)

    def _fill(self, series: Numbers, slots: Numbers, starts: Numbers) -> None:
        steps = np.empty_like(slots)
        np.subtract(slots[1:], slots[:-1], out=steps[1:])
        steps[starts] = slots[starts] - self._filled[series[starts]]
        after = np.flatnonzero(steps > 1)
        self._note_gaps(series[after], slots[after] - steps[after] + 1, slots[after])
        self._filled[series[starts]] = slots[np.append(starts[1:], len(slots)) - 1]

    def _note_gaps(self, series: Numbers, first: Numbers, end: Numbers) -> None:
        np.add.at(self.gaps, series, 1)
        np.add.at(self.missing, series, end - first)
        room = MOST_GAPS_LISTED - len(self._listed)
        self._listed += zip(*(part[:room].tolist() for part in (series, first, end)), strict=True)

    def _start_of(self, slot: int, place: int) -> datetime:
        time = slot * self._lengths[place] - self._shift
        if self._lengths[place] == DAY:
            time += self._shift - self._clock.offsets(np.array([time]))[0]
        return moment_at(time)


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
