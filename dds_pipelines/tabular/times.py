"""Dates and times as people write them, turned into a clock reading and an offset."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular import time_patterns as patterns
from dds_pipelines.tabular.arrays import amend, keep, matches
from dds_pipelines.tabular.columns import Notation
from dds_pipelines.tabular.evidence import Evidence

LOCAL, UTC = pa.timestamp("us"), pa.timestamp("us", "UTC")
_SECOND = 1_000_000
_FIRST_MOMENT = int(np.datetime64("0001-01-01", "us").astype(np.int64))

Numbers: TypeAlias = npt.NDArray[np.int64]


class Times(NamedTuple):
    local: pa.Array  # the clock reading as written, timestamp[us]; null if empty or unreadable
    offset: pa.Array  # seconds east of UTC, int64; null where none is written

    def instants(self) -> pa.Array:
        """In UTC; null where no offset is written."""
        return pc.subtract(self.local.cast(pa.int64()), pc.multiply(self.offset, _SECOND)).cast(UTC)

    def otherwise(self, other: "Times") -> "Times":
        mine = self.local.is_valid()
        return Times(*(pc.if_else(mine, a, b) for a, b in zip(self, other, strict=True)))


def without_offset(local: pa.Array) -> Times:
    return Times(local, pa.nulls(len(local), pa.int64()))


class TimeReader:
    def __init__(self, notation: Notation, look_ahead: Callable[[], Iterable[pa.Array]]) -> None:
        self._order = notation.date_order
        self._stated = notation.time_format and patterns.pattern_of(notation.time_format)
        readings = {"dmy": "day first", "mdy": "month first"}
        self._evidence = Evidence("date_order", readings, look_ahead)

    def read(self, text: pa.Array) -> Times:
        # A stated format goes first, since it may be a look-alike of ISO such as %Y-%d-%m.
        if not self._stated and (times := _read_iso(text)):
            return times
        rest = pc.utf8_lower(text)
        rest = amend(rest, matches(rest, "[^ -~]"), _with_plain_spaces)
        times = without_offset(pa.nulls(len(text), LOCAL))
        common = (patterns.YEAR_FIRST, patterns.DOTTED, patterns.EITHER_ORDER)
        for pattern in (self._stated, common[0]) if self._stated else (*common, *patterns.RARE):
            if rest.null_count == len(rest):
                break
            if (fits := matches(rest, pattern)).true_count:
                times = times.otherwise(self._read_as(keep(rest, fits), pattern))
                rest = keep(rest, pc.invert(fits))
        return times

    def _read_as(self, text: pa.Array, pattern: str) -> Times:
        if pattern != patterns.EITHER_ORDER or self._order:
            swapped = self._order == "mdy" and pattern in (patterns.DOTTED, patterns.EITHER_ORDER)
            return _assemble(pc.extract_regex(text, pattern), swapped)
        day_first, month_first, _ = self._hear(text)
        in_doubt = pc.not_equal(day_first.local, month_first.local)
        if self._evidence.settle(text, in_doubt, self._examine) == "mdy":
            return month_first.otherwise(day_first)
        return day_first.otherwise(month_first)

    def _hear(self, text: pa.Array) -> tuple[Times, Times, bool]:
        parts = pc.extract_regex(text, patterns.EITHER_ORDER)
        day_first, month_first = _assemble(parts, False), _assemble(parts, True)
        as_day, as_month = day_first.local.is_valid(), month_first.local.is_valid()
        for_day = self._evidence.hear("dmy", text, pc.and_not(as_day, as_month))
        for_month = self._evidence.hear("mdy", text, pc.and_not(as_month, as_day))
        return day_first, month_first, for_day or for_month

    def _examine(self, text: pa.Array) -> bool:
        return self._hear(_with_plain_spaces(pc.utf8_lower(text)))[2]


def _with_plain_spaces(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"\p{Zs}", " ")


def _read_iso(text: pa.Array) -> Times | None:
    # A failing cast is slow, so one value is tried first.
    sample = text.drop_null()[:1]
    with suppress(pa.ArrowInvalid):
        sample.cast(LOCAL)
        return without_offset(_since_year_one(text.cast(LOCAL)))
    with suppress(pa.ArrowInvalid):
        sample.cast(UTC)
        instants = text.cast(UTC).cast(pa.int64())
        if pc.ends_with(text, "Z").true_count == len(text) - text.null_count:
            local = _since_year_one(instants.cast(LOCAL))
            return Times(local, keep(pa.repeat(0, len(text)), local.is_valid()))
        if matches(text, r"[+-]\d\d:\d\d$").true_count == len(text) - text.null_count:
            clock = pc.binary_slice(text.view(pa.binary()), 0, -6).view(pa.string())
        else:
            clock = pc.replace_substring_regex(text, r"(Z|[+-]\d\d(:?\d\d)?)$", "")
        local = _since_year_one(clock.cast(LOCAL))
        return Times(local, pc.divide(pc.subtract(local.cast(pa.int64()), instants), _SECOND))
    return None


def _since_year_one(local: pa.Array) -> pa.Array:
    return keep(local, pc.greater_equal(local.cast(pa.int64()), _FIRST_MOMENT))


def _digits(text: pa.Array) -> Numbers:
    return np.asarray(pc.ascii_lpad(text, 1, "0").cast(pa.int64()).fill_null(0))


class _Parts:
    """The groups of one pattern. A part that the pattern or a value lacks is empty."""

    def __init__(self, groups: pa.StructArray) -> None:
        self._groups = dict(zip(groups.type.names, groups.flatten(), strict=True))
        self._length = len(groups)

    def text(self, name: str) -> pa.Array | None:
        text = self._groups.get(name)
        return text if text is not None and pc.max(pc.binary_length(text)).as_py() else None

    def number(self, name: str, default: int = 0) -> Numbers:
        text = self.text(name)
        return np.full(self._length, default) if text is None else _digits(text)


def _assemble(groups: pa.StructArray, month_first: bool) -> Times:
    parts = _Parts(groups)
    days, real_day = _days(parts, month_first)
    microseconds, real_time = _time_of_day(parts)
    real = real_day & real_time & np.asarray(groups.is_valid())
    offset = pa.nulls(len(groups), pa.int64())
    if (written := parts.text("offset")) is not None:
        pieces = _Parts(pc.extract_regex(written, r"[+-](?P<h>\d\d??):?(?P<m>\d\d)?$"))
        hours, minutes = pieces.number("h"), pieces.number("m")
        real &= (hours < 24) & (minutes < 60)
        seconds = np.where(matches(written, "-"), -60, 60) * (hours * 60 + minutes)
        offset = pa.array(seconds, mask=~(real & np.asarray(matches(written, "."))))
    return Times(pa.array(days * 86_400 * _SECOND + microseconds, LOCAL, mask=~real), offset)


def _days(parts: _Parts, month_first: bool) -> tuple[Numbers, npt.NDArray[np.bool_]]:
    year, month, day = parts.number("year"), parts.number("month", 1), parts.number("day", 1)
    if parts.text("short_year") is not None:
        year = parts.number("short_year")
        year = year + np.where(year < 69, 2000, 1900)  # as strptime has it
    if (name := parts.text("name")) is not None:
        numbers = pa.array(patterns.MONTHS.values()).take(
            pc.index_in(name, pa.array(list(patterns.MONTHS)))
        )
        month = np.asarray(numbers.fill_null(0))
    if month_first:
        month, day = day, month
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    first, following = (m.astype("datetime64[D]").astype(np.int64) for m in (months, months + 1))
    real = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return first + day - 1, real


def _time_of_day(parts: _Parts) -> tuple[Numbers, npt.NDArray[np.bool_]]:
    hour, minute, second = parts.number("hour"), parts.number("minute"), parts.number("second")
    real = (minute < 60) & (second < 60)
    if (half := parts.text("half")) is not None:
        twelve_hour = np.asarray(matches(half, "m"))
        real &= ~twelve_hour | ((hour >= 1) & (hour <= 12))
        hour = np.where(twelve_hour, hour % 12 + 12 * np.asarray(matches(half, "pm")), hour)
    microseconds = ((hour * 60 + minute) * 60 + second) * _SECOND
    if (fraction := parts.text("fraction")) is not None:
        # Cut, not rounded: 23:59:59.9999999 stays in its day and its fiscal year.
        microseconds += _digits(pc.ascii_rpad(pc.utf8_slice_codeunits(fraction, 0, 6), 6, "0"))
    return microseconds, real & (microseconds <= 86_400 * _SECOND)  # meters write 24:00
