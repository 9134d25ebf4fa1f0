"""Timestamps as text.

A format is cut into parts that depend on the day, the time of day or the offset alone. Each part
has few distinct values, so Python spells those and Arrow puts the pieces together.
"""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.clocks import DAY, SECOND, Clock
from dds_pipelines.exports.readings import Numbers
from dds_pipelines.exports.target_spec import CLOCK_CODES, DAY_CODES, TIME_CODE

_FRACTION_IF_ANY = "%."
_ISO = f"%Y-%m-%dT%H:%M:%S{_FRACTION_IF_ANY}%:z"
_EPOCH = datetime(1970, 1, 1)


class Stamps:
    def __init__(self, pattern: str | None, clock: Clock) -> None:
        self._clock = clock
        self._parts = [
            (unit, part, cache(partial(_spell, unit, part)))
            for unit, part in _parts(pattern or _ISO)
        ]

    def spell(self, times: Numbers) -> pa.Array:
        offsets = self._clock.offsets(times)
        local = times + offsets
        days, seconds = local // DAY, local // SECOND
        numbers = {"day": days, "second": seconds - days * 86_400, "offset": offsets // SECOND}
        fractions, pieces = local - seconds * SECOND, []
        for unit, part, spell in self._parts:
            if unit != "fraction":
                pieces.append(_by_distinct(numbers[unit], spell))
            elif part == "%f":
                pieces.append(_six_digits(fractions))
            elif fractions.any():
                dotted = pc.binary_replace_slice(_six_digits(fractions), 0, 0, ".")
                pieces.append(pc.if_else(fractions > 0, dotted, ""))
        return pc.binary_join_element_wise(*pieces, "")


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


def _spell(unit: str, part: str, number: int) -> str:
    if unit != "offset":
        return (_EPOCH + timedelta(seconds=number * (86_400 if unit == "day" else 1))).strftime(
            part
        )
    moment = _EPOCH.replace(tzinfo=timezone(timedelta(seconds=number)))
    with_colon = moment.isoformat().removeprefix(_EPOCH.isoformat())
    return moment.strftime(TIME_CODE.sub(lambda c: with_colon if c[0] == "%:z" else c[0], part))


def _by_distinct(numbers: Numbers, spell: Callable[[int], str]) -> pa.Array:
    """The numbers lie close together, so a table finds the distinct ones."""
    lowest = numbers.min()
    shifted = numbers - lowest
    present = np.zeros(shifted.max() + 1, bool)
    present[shifted] = True
    distinct = np.flatnonzero(present)
    places = np.empty(len(present), np.int32)
    places[distinct] = np.arange(len(distinct))
    return pa.array(list(map(spell, (distinct + lowest).tolist()))).take(places[shifted])


def _six_digits(fractions: Numbers) -> pa.Array:
    return pc.ascii_lpad(pa.array(fractions).cast(pa.string()), 6, "0")
