"""Dates and times as people write them, turned into a clock reading and an offset."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular import time_patterns as patterns
from dds_pipelines.tabular.arrays import bytes_of, keep, mask_of
from dds_pipelines.tabular.columns import Notation
from dds_pipelines.tabular.evidence import NotationEvidence
from dds_pipelines.tabular.shapes import Shapes
from dds_pipelines.tabular.time_parts import SECOND, Mask, Numbers, TimeParts

LOCAL, UTC = pa.timestamp("us"), pa.timestamp("us", "UTC")
_FIRST_MOMENT = int(np.datetime64("0001-01-01", "us").astype(np.int64))
_ISO = re.compile(r"\d{4}-\d\d-\d\d(.[\d:.]+(?P<offset>[Z+-])?)?")
_FULL_OFFSET = re.compile(r"^$|[+-]\d\d:\d\d$")
# 09:00-10:00 after a date is a period, or else a time in Hawaii.
PERIOD = re.compile(r" (?P<start>\d\d?(?:[:.]\d\d)?) *-(?P<end>\d\d?(?::\d\d)?)(?i: uhr)?$")


class Times(NamedTuple):
    """A column of times, as clock readings and offsets."""

    local: pa.Array  # the clock reading as written, timestamp[us]; null if empty or unreadable
    offset: pa.Array  # seconds east of UTC, int64; null where none is written

    def instants(self) -> pa.Array:
        """In UTC; null where no offset is written."""
        return pc.subtract(self.local.view(pa.int64()), pc.multiply(self.offset, SECOND)).view(UTC)

    def otherwise(self, other: "Times") -> "Times":
        mine = self.local.is_valid()
        return Times(*(pc.if_else(mine, a, b) for a, b in zip(self, other, strict=True)))


def without_offset(local: pa.Array) -> Times:
    """Times from clock readings that have no offset."""
    return Times(local, pa.nulls(len(local), pa.int64()))


class TimeReader:
    """Parses a column's dates and times, and settles the order of day and month."""

    def __init__(self, notation: Notation, look_ahead: Callable[[], Iterable[pa.Array]]) -> None:
        self._order = notation.date_order
        self._unix_digits = patterns.UNIX_FORMATS.get(notation.time_format or "")
        self._format = "" if self._unix_digits else notation.time_format or ""
        self._patterns = (
            (patterns.pattern_of(self._format), patterns.YEAR_FIRST)
            if self._format
            else (patterns.YEAR_FIRST, patterns.DOTTED, patterns.EITHER_ORDER, *patterns.RARE)
        )
        readings = {"dmy": "day first", "mdy": "month first"}
        self._evidence = NotationEvidence("date_order", readings, look_ahead)
        self._look_ahead = look_ahead
        self._has_periods = False if "%z" in self._format else None

    def read(self, text: pa.Array) -> Times:
        if self._unix_digits:
            return _read_unix(text, self._unix_digits)
        times = self._read(text)
        lowest = pc.min(times.offset).as_py()
        if lowest is None or (lowest >= 0 and b"-00" not in bytes_of(text).to_pybytes()):
            return times
        real = _is_real_offset(-np.asarray(times.offset.fill_null(0)))
        shapes = Shapes(text)
        if (like_periods := shapes.fit(PERIOD)).any():
            if self._has_periods is None:
                self._has_periods = _are_periods(chain([text], self._look_ahead()))
            if self._has_periods:
                real &= ~shapes.by_row(like_periods)
        return Times(*(keep(part, mask_of(real)) for part in times))

    def _read(self, text: pa.Array) -> Times:
        # A stated format goes first, since it may be a look-alike of ISO such as %Y-%d-%m.
        if not self._format and (times := _read_iso(text)):
            return times
        parts = TimeParts(Shapes(text, told_apart=self._format), self._patterns)
        if self._order == "mdy":
            return _assemble(parts, parts.read_by(patterns.DOTTED, patterns.EITHER_ORDER))
        if self._order or not parts.read_by(patterns.EITHER_ORDER).any():
            return _assemble(parts, parts.read_by())
        day_first, month_first, _ = self._hear(text, parts)
        in_doubt = pc.not_equal(day_first.local, month_first.local)
        if self._evidence.settle(text, in_doubt, self._examine) == "mdy":
            return month_first.otherwise(day_first)
        return day_first.otherwise(month_first)

    def _hear(self, text: pa.Array, parts: TimeParts) -> tuple[Times, Times, bool]:
        day_first = _assemble(parts, parts.read_by())
        month_first = _assemble(parts, parts.read_by(patterns.EITHER_ORDER))
        as_day, as_month = day_first.local.is_valid(), month_first.local.is_valid()
        for_day = self._evidence.hear("dmy", text, pc.and_not(as_day, as_month))
        for_month = self._evidence.hear("mdy", text, pc.and_not(as_month, as_day))
        return day_first, month_first, for_day or for_month

    def _examine(self, text: pa.Array) -> bool:
        return self._hear(text, TimeParts(Shapes(text), [patterns.EITHER_ORDER]))[2]


def _is_real_offset(seconds_west: Numbers) -> Mask:
    """No zone lies at -00:15 or -13:00."""
    is_western_zone = (seconds_west <= 12 * 3600) & (seconds_west % 1800 == 0)
    return np.asarray((seconds_west <= 0) | is_western_zone)


def _are_periods(column: Iterable[pa.Array]) -> bool:
    """False if a value such as 10:00-05:00 shows offsets, and none such as 12:00-13:00 periods."""
    shows_offsets = False
    for text in column:
        found = pc.extract_regex(text, PERIOD.pattern).drop_null()
        starts, ends = map(_seconds_of_day, found.flatten())
        if not _is_real_offset(ends).all():
            return True
        shows_offsets |= bool(((ends > 0) & (ends <= starts)).any())
    return not shows_offsets


def _seconds_of_day(clock: pa.Array) -> Numbers:
    encoded = clock.dictionary_encode()
    parts = (re.split("[:.]", f"{text}:0") for text in encoded.dictionary.to_pylist())
    seconds = [int(hour) * 3600 + int(minute) * 60 for hour, minute, *_ in parts]
    return np.array(seconds, np.int64).take(np.asarray(encoded.indices))


def _assemble(parts: TimeParts, month_first: Mask) -> Times:
    (days, real_day), (microseconds, real_time) = parts.days(month_first), parts.time_of_day
    seconds, real_offset = parts.offset
    real = real_day & real_time & real_offset
    local = pa.array(days * (86_400 * SECOND) + microseconds, LOCAL, mask=~real)
    if not (has_offset := parts.has("offset")).any():
        return without_offset(local)
    return Times(local, pa.array(seconds, mask=~(real & has_offset)))


def _read_unix(text: pa.Array, digits: int) -> Times:
    """Exactly, and not by way of a float. Eleven digits of seconds reach beyond the year 5000."""
    pattern = rf"^(?P<whole>\d{{1,{17 - digits}}})(?:[.,](?P<fraction>\d{{1,{digits}}})\d*)?$"
    whole, fraction = pc.extract_regex(text, pattern).flatten()
    counted = pc.binary_join_element_wise(whole, pc.ascii_rpad(fraction, digits, "0"), "")
    local = counted.cast(pa.int64()).view(LOCAL)
    return Times(local, keep(pa.repeat(0, len(text)), local.is_valid()))


def _read_iso(text: pa.Array) -> Times | None:
    # A failing cast is slow, so the first value tells which one is worth trying.
    first = next(iter(text.drop_null() if text.null_count else text), None)
    if first is None or not (iso := _ISO.match(first.as_py())):
        return None
    with suppress(pa.ArrowInvalid):
        return _with_offsets(text) if iso["offset"] else without_offset(_clock(text.cast(LOCAL)))
    return None


def _with_offsets(text: pa.Array) -> Times:
    instants = text.cast(UTC).view(LOCAL)
    if pc.ends_with(text, "Z").true_count == len(text) - text.null_count:
        local = _clock(instants)
        zeros = pa.array(np.zeros(len(text), np.int64))
        return Times(local, keep(zeros, local.is_valid()) if local.null_count else zeros)
    if Shapes(text).fit(_FULL_OFFSET).all():
        written = pc.binary_slice(text.view(pa.binary()), 0, -6).view(pa.string())
    else:
        written = pc.replace_substring_regex(text, r"(Z|[+-]\d\d(:?\d\d)?)$", "")
    local = _clock(written.cast(LOCAL))
    return Times(local, pc.divide(pc.subtract(local, instants).view(pa.int64()), SECOND))


def _clock(local: pa.Array) -> pa.Array:
    """Arrow also takes the year 0, which no calendar has."""
    numbers = local.view(pa.int64())
    if (pc.min(numbers).as_py() or 0) >= _FIRST_MOMENT:
        return local
    return keep(local, pc.greater_equal(numbers, _FIRST_MOMENT))
