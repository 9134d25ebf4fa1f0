"""Counts what a window holds against what it should hold.

A series with an interval is expected to have a value in each slot of that length that starts
within the window. Slots are counted from where the job's days start.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from dds_pipelines.core.calendars import format_time, microseconds, moment_at
from dds_pipelines.core.wording import counted
from dds_pipelines.exports.calculation.qualities import require_few
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.series.clocks import Clock
from dds_pipelines.exports.series.findings import Findings, Oddity
from dds_pipelines.exports.series.grid import Grid, Grids
from dds_pipelines.exports.series.readings import Numbers, Readings, starts_of_stretches
from dds_pipelines.exports.sources.catalog import Series

MOST_GAPS_LISTED = 1000


class Gap(NamedTuple):
    """A stretch of slots in which a series has no value."""

    series: Series
    start: datetime
    end: datetime


class Tally:
    """Counts the expected, delivered and missing values of one window, by series."""

    def __init__(self, job: JobConfig, series: Sequence[Series], clock: Clock) -> None:
        self._series, self._grids = series, Grids(series, clock, job.spec.day_start)
        self.rows, self.empty, self.duplicates, self.missing, self.gaps = np.zeros(
            (5, len(series)), np.int64
        )
        self._is_regular, places = self._grids.is_regular, np.arange(len(series))
        starts = np.full(len(series), microseconds(clock.span.start))
        ends = np.array([job.expected_until(one, clock.span) for one in series], np.int64)
        first, self._end = (self._grids.each(Grid.first_from, places, t, 0) for t in (starts, ends))
        self.expected = self._end - first
        self._filled = first - 1
        self._listed: list[tuple[int, int, int]] = []
        self.qualities: Counter[str] = Counter()
        self._digest = _Digest(series) if job.spec.look_back_windows else None

    def add(self, tile: Readings, findings: Findings) -> None:
        starts = starts_of_stretches(tile.series)
        self.rows[tile.series[starts]] += np.diff(starts, append=len(tile))
        if (is_missing := tile.is_missing()).any():
            self.empty += np.bincount(tile.series[is_missing], minlength=len(self.empty))
        if self._digest:
            self._digest.add(tile)
        if tile.qualities is not None:
            for entry in tile.qualities.value_counts().to_pylist():
                self.qualities[entry["values"]] += entry["counts"]
            require_few(self.qualities)
        if not self._is_regular.any():
            return
        is_number = tile.is_number()
        if not is_number.all() or not self._is_regular[tile.series[starts]].all():
            if not (tile := tile.where(is_number & self._is_regular[tile.series])):
                return
            starts = starts_of_stretches(tile.series)
        slots = self._grids.slots(tile.series, tile.times)
        if (steps := self._fill(tile.series, slots, starts)).min() < 1:
            # A window may begin within a slot, which is then not its own.
            is_own = slots >= (self._end - self.expected)[tile.series]
            findings.add(Oddity.crowded_slots, tile.where((steps < 1) & is_own))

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
        places, *slots = np.array(sorted(self._listed), np.int64).reshape(-1, 3).T
        starts, ends = (self._grids.each(Grid.starts, places, some, 0) for some in slots)
        return [
            Gap(self._series[place], moment_at(start), moment_at(end))
            for place, start, end in zip(places, starts, ends, strict=True)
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

    def _fill(self, series: Numbers, slots: Numbers, starts: Numbers) -> Numbers:
        """Returns how many slots each value lies after the one before it."""
        steps = np.empty_like(slots)
        np.subtract(slots[1:], slots[:-1], out=steps[1:])
        steps[starts] = slots[starts] - self._filled[series[starts]]
        after = np.flatnonzero(steps > 1)
        self._note_gaps(series[after], slots[after] - steps[after] + 1, slots[after])
        self._filled[series[starts]] = slots[np.append(starts[1:], len(slots)) - 1]
        return steps

    def _note_gaps(self, series: Numbers, first: Numbers, end: Numbers) -> None:
        # A retired series may send again, but nothing is expected of it.
        end = np.minimum(end, self._end[series])
        series, first, end = (part[first < end] for part in (series, first, end))
        np.add.at(self.gaps, series, 1)
        np.add.at(self.missing, series, end - first)
        room = MOST_GAPS_LISTED - len(self._listed)
        self._listed += zip(*(part[:room].tolist() for part in (series, first, end)), strict=True)


class _Digest:
    """A sum of one hash per reading, so that neither their order nor the tiles matter."""

    def __init__(self, series: Sequence[Series]) -> None:
        self._names = _hashes([repr((s.source, s.point, s.variety)).encode() for s in series])
        self.total = 0

    def add(self, tile: Readings) -> None:
        texts = _text_hashes(tile.values)
        if tile.qualities is not None:
            # The hash of no flag is 0, so that the tile which a reading is in does not matter.
            texts ^= _mixed(_text_hashes(tile.qualities) ^ _hashes([b""]))
        hashes = _mixed(_mixed(self._names[tile.series] ^ tile.times.view(np.uint64)) ^ texts)
        self.total = (self.total + int(hashes.sum())) % 2**64


def _text_hashes(texts: pa.Array) -> Any:
    encoded = texts.dictionary_encode()
    return _hashes(encoded.dictionary.view("binary").to_pylist())[np.asarray(encoded.indices)]


def _hashes(texts: Sequence[bytes]) -> Any:
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))


def _mixed(bits: Any) -> Any:
    """SplitMix64's finalizer."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
