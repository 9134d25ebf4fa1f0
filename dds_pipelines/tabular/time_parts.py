"""Reads the year, month, day and so on of each value, at the places that its shape gives."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from dds_pipelines.tabular.shapes import Shapes
from dds_pipelines.tabular.time_patterns import MONTHS

SECOND = 1_000_000

Numbers: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]

_PLAIN_SPACES = dict.fromkeys([0xA0, 0x1680, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " ")


class TimeParts:
    """Reads the parts of dates and times, each with a mask of the rows where it is valid."""

    def __init__(self, shapes: Shapes, patterns: Sequence[str]) -> None:
        """The first pattern that fits a value reads it."""
        self._shapes = shapes
        self._matches = [_first_match(shape, patterns) for shape in shapes.distinct]
        self._groups = [match.groupdict() if match else {} for match in self._matches]
        self._written = {name for groups in self._groups for name in groups if groups[name]}

    def read_by(self, *patterns: str) -> Mask:
        fits = [bool(match and match.re.pattern in patterns) for match in self._matches]
        return self._shapes.by_row(np.array(fits, np.bool_))

    def days(self, month_first: Mask) -> tuple[Numbers, Mask]:
        """Since 1970."""
        year, month, day = self._number("year"), self._number("month"), self._number("day")
        if "short_year" in self._written:
            short = self._number("short_year")
            year = year + self.has("short_year") * (short + np.where(short < 69, 2000, 1900))
        if "recent_year" in self._written:
            recent = self._number("recent_year")
            year = year + recent * ((recent >= 1900) & (recent < 3000))
        if "name" in self._written:
            month = self._by_row(lambda g: MONTHS.get(g.get("name", ""), 0)) + month * ~self.has(
                "name"
            )
        month = month + self._by_row(lambda groups: not groups.keys() & {"month", "name"})
        day = day + self._by_row(lambda groups: "day" not in groups)
        if month_first.any():
            month, day = np.where(month_first, day, month), np.where(month_first, month, day)
        # A table of the few months at hand is far quicker than a calendar sum for each row.
        real = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
        months = np.where(real, (year - 1970) * 12 + month - 1, 0)
        earliest = months.min(initial=0)
        table = np.arange(earliest, months.max(initial=0) + 2).astype("datetime64[M]")
        firsts, months = table.astype("datetime64[D]").astype(np.int64), months - earliest
        days = firsts[months] + day - 1
        return days, real & (days < firsts[months + 1])

    @cached_property
    def time_of_day(self) -> tuple[Numbers, Mask]:
        """In microseconds."""
        hour, minute, second = map(self._number, ("hour", "minute", "second"))
        real = (minute < 60) & (second < 60)
        if "half" in self._written:
            twelve_hour, later = self.has("half"), self._by_row(lambda g: g.get("half") == "pm")
            real = real & (~twelve_hour | ((hour >= 1) & (hour <= 12)))
            hour = np.where(twelve_hour, hour % 12 + 12 * later, hour)
        microseconds = ((hour * 60 + minute) * 60 + second) * SECOND
        if "fraction" in self._written:
            # Cut, not rounded: 23:59:59.9999999 stays in its day and its fiscal year.
            unit = self._by_row(lambda groups: 10 ** max(6 - len(groups.get("fraction") or ""), 0))
            microseconds = microseconds + self._number("fraction") * unit
        return microseconds, real & (microseconds <= 86_400 * SECOND)  # meters write 24:00

    @cached_property
    def offset(self) -> tuple[Numbers, Mask]:
        """In seconds east of UTC."""
        hours, minutes = self._number("offset_hours"), self._number("offset_minutes")
        sign = self._by_row(lambda groups: -1 if "-" in (groups.get("offset") or "") else 1)
        return sign * 60 * (hours * 60 + minutes), (hours < 24) & (minutes < 60)

    def has(self, name: str) -> Mask:
        return self._by_row(lambda groups: bool(groups.get(name))).astype(np.bool_)

    def _by_row(self, fact: Callable[[dict[str, Any]], int]) -> Numbers:
        return self._shapes.by_row(np.fromiter(map(fact, self._groups), np.int64))

    def _number(self, name: str) -> Numbers:
        """Of a part's first six digits; 0 where a value lacks the part."""
        shapes, value = self._shapes, np.zeros(1, np.int64)
        if name not in self._written:
            return value
        places, widths = [], []
        for shape, match, groups in zip(shapes.distinct, self._matches, self._groups, strict=True):
            digits = groups.get(name) or ""
            places.append(len(shape[: match.start(name)].encode()) if match and digits else 0)
            widths.append(min(len(digits), 6))
        codes = np.frombuffer(shapes.data, np.uint8)
        starts = shapes.offsets[:-1] + shapes.by_row(places)
        for place in range(max(widths)):
            longer = value * 10 + (codes[place:].take(starts, mode="clip") - ord("0"))
            reaches = np.array(widths) > place
            value = longer if reaches.all() else np.where(shapes.by_row(reaches), longer, value)
        return value


def _first_match(shape: str, patterns: Sequence[str]) -> re.Match[str] | None:
    plain = shape.lower().translate(_PLAIN_SPACES)
    return next(filter(None, (re.fullmatch(pattern, plain, re.A) for pattern in patterns)), None)
