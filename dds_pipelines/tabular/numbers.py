"""Numbers as people write them, turned into plain text: -1234.50."""

from collections.abc import Callable, Iterable
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular.arrays import amend, bytes_of, keep, map_distinct, matches
from dds_pipelines.tabular.evidence import Evidence

_PLAIN = {mark: rf"^-?(0|[1-9]\d*)([{mark}]\d+)?$" for mark in ".,"}
_EXPONENT = r"([eE][+-]?\d{1,3})?"
_TWO_READINGS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
_INT64 = Decimal(-(2**63)), Decimal(2**63 - 1)


def _number(mark: str, thousands: str) -> str:
    grouped = "|".join(rf"[1-9]\d{{0,2}}([{gap}]\d{{3}})+" for gap in (thousands, " ", "'"))
    return rf"^-?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}$"


_WRITTEN_WITH = {".": _number(".", ","), ",": _number(",", ".")}


class NumberReader:
    def __init__(self, mark: str | None, look_ahead: Callable[[], Iterable[pa.Array]]) -> None:
        self._mark = mark
        readings = {".": "as in 1,234.50", ",": "as in 1.234,50"}
        self._evidence = Evidence("decimal", readings, look_ahead)

    def read(self, text: pa.Array) -> pa.Array:
        """Plain text, perhaps with an exponent; null for what is no number."""
        raw = bytes_of(text).to_pybytes()
        mark = "," if b"," in raw else "."
        if matches(text, _PLAIN[mark]).true_count == len(text) - text.null_count:
            if mark.encode() not in raw:
                return text
            if self._is_decimal_mark(mark, text):
                return text if mark == "." else pc.replace_substring(text, ",", ".")
        text = _with_plain_signs(text)
        if self._mark:
            return _rewrite(keep(text, matches(text, _WRITTEN_WITH[self._mark])), self._mark)
        point, comma, _ = self._hear(text)
        in_doubt = pc.and_(pc.and_(point, comma), matches(text, "[.,]"))
        if self._evidence.settle(text, in_doubt, self._examine) == ",":
            point = pc.and_not(point, comma)
        return pc.coalesce(_rewrite(keep(text, point), "."), _rewrite(keep(text, comma), ","))

    def _is_decimal_mark(self, mark: str, plain: pa.Array) -> bool:
        if self._mark:
            return mark == self._mark
        in_doubt = matches(plain, _TWO_READINGS)
        if mark not in self._evidence.witnesses:
            self._evidence.hear(mark, plain, pc.and_not(pc.match_substring(plain, mark), in_doubt))
        return self._evidence.settle(plain, in_doubt, self._examine) in (None, mark)

    def _hear(self, text: pa.Array) -> tuple[pa.Array, pa.Array, bool]:
        point, comma = matches(text, _WRITTEN_WITH["."]), matches(text, _WRITTEN_WITH[","])
        for_point = self._evidence.hear(".", text, pc.and_not(point, comma))
        for_comma = self._evidence.hear(",", text, pc.and_not(comma, point))
        return point, comma, for_point or for_comma

    def _examine(self, text: pa.Array) -> bool:
        return self._hear(_with_plain_signs(text))[2]


def _with_plain_signs(text: pa.Array) -> pa.Array:
    def respell(odd: pa.Array) -> pa.Array:
        for pattern, replacement in (
            (r"\p{Zs}", " "),
            ("’", "'"),
            ("[−–]", "-"),
            (r"^\( *(.*?) *\)$|^(.*\d) ?-$", r"-\1\2"),
            (r"^(?:\+|(-)) *([\d.,])", r"\1\2"),
        ):
            odd = pc.replace_substring_regex(odd, pattern, replacement)
        return odd

    return amend(text, matches(text, r"[^\d.,-]|-$"), respell)


def _rewrite(text: pa.Array, mark: str) -> pa.Array:
    if text.null_count == len(text):
        return text
    raw = bytes_of(text).to_pybytes()
    for gap in " '.,".replace(mark, ""):
        if gap.encode() in raw:
            text = pc.replace_substring(text, gap, "")
    if mark == ",":
        text = pc.replace_substring(text, ",", ".")

    def trim(odd: pa.Array) -> pa.Array:
        odd = pc.replace_substring_regex(odd, r"^(-?)\.", r"\10.")
        return pc.replace_substring_regex(odd, r"^(-?)0*(\d+)(?:(\.\d+)|\.)?", r"\1\2\3")

    return amend(text, matches(text, r"^-?(0\d|\.)|\.$"), trim)


def _with_exponent(numbers: pa.Array, spell: Callable[[Decimal], str | None]) -> pa.Array:
    raw = bytes_of(numbers).to_pybytes()
    if b"e" not in raw and b"E" not in raw:
        return numbers
    return amend(
        numbers,
        matches(numbers, "[eE]"),
        lambda rare: map_distinct(rare, lambda n: spell(Decimal(n))),
    )


def to_decimal(numbers: pa.Array) -> pa.Array:
    return _with_exponent(numbers, lambda number: f"{number:f}")


def to_integer(numbers: pa.Array) -> pa.Array:
    # 2.1E+10 is what a spreadsheet leaves of a long id: its last digits are gone.
    numbers = _with_exponent(
        numbers, lambda n: None if int(n.as_tuple().exponent) > 0 else f"{n:f}"
    )
    numbers = pc.replace_substring_regex(numbers, r"\.0+$", "")
    numbers = keep(numbers, matches(numbers, r"^-?\d{1,19}$"))

    def in_range(number: str) -> str | None:
        return number if _INT64[0] <= Decimal(number) <= _INT64[1] else None

    huge = matches(numbers, r"^-?9\d{18}$")
    return amend(numbers, huge, lambda rare: map_distinct(rare, in_range)).cast(pa.int64())


def to_float(numbers: pa.Array, text: pa.Array) -> pa.Array:
    floats = numbers.cast(pa.float64())
    floats = keep(floats, pc.is_finite(floats))
    if floats.null_count == text.null_count:
        return floats
    named = keep(text, matches(text, r"(?i)^(nan|[+-]?inf(inity)?)$"))
    return pc.coalesce(floats, named.cast(pa.float64()))
