"""Timestamps as text.

A format is cut into parts that depend on the day, the time of day or the offset alone. Each part
has few distinct values, so Python formats those and Arrow puts the pieces together.
"""

import threading
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.calendars import microseconds
from dds_pipelines.exports.config.target_spec import CLOCK_CODES, DAY_CODES, TIME_CODE
from dds_pipelines.exports.series.clocks import DAY, SECOND, Clock
from dds_pipelines.exports.series.readings import Numbers

_FRACTION_IF_ANY = "%."
_ISO = f"%Y-%m-%dT%H:%M:%S{_FRACTION_IF_ANY}%:z"
_EPOCH = datetime(1970, 1, 1)


class Stamps:
    """Formats timestamps in bulk, by a strftime pattern or as ISO 8601."""

    def __init__(self, pattern: str | None, clock: Clock) -> None:
        self._clock = clock
        first, last = (microseconds(moment) // DAY for moment in clock.span)
        ranges = {
            "day": range(first - 1, last + 2),
            "second": range(86_400),
            "offset": range(clock.after.min() // SECOND, clock.after.max() // SECOND + 1),
        }
        self._parts = [
            (unit, part, _PartTexts(unit, part, ranges[unit]) if unit in ranges else None)
            for unit, part in _parts(pattern or _ISO)
        ]

    def format(self, times: Numbers) -> pa.Array:
        offsets = self._clock.offsets(times)
        local = times + offsets
        days, seconds = local // DAY, local // SECOND
        numbers = {"day": days, "second": seconds - days * 86_400, "offset": offsets // SECOND}
        fractions, pieces = local - seconds * SECOND, []
        for unit, part, texts in self._parts:
            if texts:
                pieces.append(texts.of(numbers[unit]))
            elif part == "%f":
                pieces.append(_six_digits(fractions))
            elif fractions.any():
                dotted = pc.binary_replace_slice(_six_digits(fractions), 0, 0, ".")
                pieces.append(pc.if_else(fractions > 0, dotted, ""))
        return pc.binary_join_element_wise(*pieces, "")


class _PartTexts:
    """The texts of one part, each formatted when it first occurs. It is thread-safe."""

    def __init__(self, unit: str, part: str, possible: range) -> None:
        self._format, self._lowest = partial(_format, unit, part), possible.start
        # 0 stands for a number that has not occurred.
        self._places, self._texts = np.zeros(len(possible), np.int32), pa.array([""])
        self._lock = threading.Lock()

    def of(self, numbers: Numbers) -> pa.Array:
        shifted = numbers - self._lowest
        with self._lock:
            if not (places := self._places[shifted]).all():
                new = np.flatnonzero(np.bincount(shifted[places == 0]))
                texts = pa.array(list(map(self._format, (new + self._lowest).tolist())))
                self._places[new] = np.arange(len(new)) + len(self._texts)
                self._texts = pa.concat_arrays([self._texts, texts])
                places = self._places[shifted]
        return self._texts.take(places)


def _parts(pattern: str) -> Iterator[tuple[str, str]]:
    """Each unit with its part of the pattern. Plain text joins the part before it."""
    unit, part = "day", ""
    for token in filter(None, TIME_CODE.split(pattern)):
        own = _unit_of(token) or ("day" if unit == "fraction" else unit)
        if part and (own != unit or own == "fraction"):
            yield unit, part
            part = ""
        unit, part = own, part + token
    yield unit, part


def _unit_of(token: str) -> str | None:
    if token[0] != "%" or token == "%%":
        return None
    if token[1] in DAY_CODES:
        return "day"
    return "second" if token[1] in CLOCK_CODES else "offset" if "z" in token else "fraction"


def _format(unit: str, part: str, number: int) -> str:
    if unit != "offset":
        return (_EPOCH + timedelta(seconds=number * (86_400 if unit == "day" else 1))).strftime(
            part
        )
    moment = _EPOCH.replace(tzinfo=timezone(timedelta(seconds=number)))
    with_colon = moment.isoformat().removeprefix(_EPOCH.isoformat())
    return moment.strftime(TIME_CODE.sub(lambda c: with_colon if c[0] == "%:z" else c[0], part))


def _six_digits(fractions: Numbers) -> pa.Array:
    return pc.ascii_lpad(pa.array(fractions).cast(pa.string()), 6, "0")
