"""Numbers as people write them, turned into plain text: -1234.50."""

import re
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.tabular.arrays import amend, bytes_of, from_offsets, keep, map_distinct, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.evidence import NotationEvidence
from dds_pipelines.tabular.shapes import Flags, Shapes

_EXPONENT = r"([eE][+-]?\d{1,3})?"
_INT64 = Decimal(-(2**63)), Decimal(2**63 - 1)


def _number(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = "|".join(rf"[1-9]\d{{0,2}}([{gap}]\d{{3}})+" for gap in (thousands, " ", "'"))
    return re.compile(rf"^-?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}\Z", re.A)


_WRITTEN_WITH = {".": _number(".", ","), ",": _number(",", ".")}
_UNTRIMMED = {mark: re.compile(rf"^-?(0\d|[{mark}])|[{mark}]$") for mark in ".,"}
_SIMPLE = re.compile(rf"-?(0|[1-9]\d*)([.,]\d+)?{_EXPONENT}", re.A)
_MAYBE_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_HAS_MARK = re.compile("[.,]")
_ODD_SIGNS = re.compile(r"[^\d.,' -]|-$|^- ", re.A)
_REFORMATTINGS = (
    (r"[^\P{Zs} ]", " "),
    ("’", "'"),
    ("[−–]", "-"),
    (r"^\( *(.*?) *\)$|^(.*\d) ?-$", r"-\1\2"),
    (r"^(?:\+ *|(-) +)([\d.,])", r"\1\2"),
)


class NumberReader:
    """Turns a column's numbers into plain text, and settles its decimal mark."""

    def __init__(self, mark: str | None, look_ahead: Callable[[], Iterable[pa.Array]]) -> None:
        self._mark = mark
        readings = {".": "as in 1,234.50", ",": "as in 1.234,50"}
        self._evidence = NotationEvidence("decimal", readings, look_ahead)

    def read(self, text: pa.Array) -> pa.Array:
        """Plain text, perhaps with an exponent; null for what is no number."""
        shapes = _with_plain_signs(text)
        if self._mark:
            return _rewrite(shapes, shapes.fit(_WRITTEN_WITH[self._mark]), self._mark)
        point, comma = self._hear(shapes)
        has_mark = shapes.fit(_HAS_MARK)
        in_doubt = shapes.rows(point & comma & has_mark)
        if self._evidence.settle(shapes.text, in_doubt, self._examine) == ",":
            point &= ~comma
        if not (comma & ~point).any():
            return _rewrite(shapes, point, ".")
        if not (point & has_mark).any():
            return _rewrite(shapes, comma, ",")
        return pc.coalesce(_rewrite(shapes, point, "."), _rewrite(shapes, comma, ","))

    def _hear(self, shapes: Shapes) -> tuple[Flags, Flags]:
        point, comma = shapes.fit(_WRITTEN_WITH["."]), shapes.fit(_WRITTEN_WITH[","])
        for mark, proves_it in ((".", point & ~comma), (",", comma & ~point)):
            if mark not in self._evidence.witnesses and proves_it.any():
                self._evidence.hear(mark, shapes.text, shapes.rows(proves_it))
        return point, comma

    def _examine(self, text: pa.Array) -> bool:
        point, comma = self._hear(_with_plain_signs(text))
        return bool((point != comma).any())


def _with_plain_signs(text: pa.Array) -> Shapes:
    shapes = Shapes(text, leading_zeros=True)
    if not shapes.fit(_ODD_SIGNS).any():
        return shapes
    for pattern, replacement in _REFORMATTINGS:
        odd = np.asarray(matches(pa.array(shapes.distinct), pattern))
        if odd.any():
            reformat = partial(pc.replace_substring_regex, pattern=pattern, replacement=replacement)
            shapes = Shapes(amend(shapes.text, shapes.rows(odd), reformat), leading_zeros=True)
    return shapes


def _rewrite(shapes: Shapes, numbers: Flags, mark: str) -> pa.Array:
    """The values of these shapes, without thousands marks and with a point."""
    text, gaps = shapes.text, " '.,".replace(mark, "").encode()
    if any(code in shapes.data for code in (*gaps, ord(","))):
        lengths = [len(shape.encode().translate(None, gaps)) for shape in shapes.distinct]
        offsets = np.concatenate(([0], shapes.by_row(lengths).cumsum())).astype(np.int32)
        text = from_offsets(shapes.data.translate(bytes.maketrans(b",", b"."), gaps), offsets)
    if not numbers.all():
        text = keep(text, shapes.rows(numbers))
    untrimmed = numbers & shapes.fit(_UNTRIMMED[mark])
    return amend(text, shapes.rows(untrimmed), _trim) if untrimmed.any() else text


def _trim(numbers: pa.Array) -> pa.Array:
    numbers = pc.replace_substring_regex(numbers, r"^(-?)\.", r"\10.")
    return pc.replace_substring_regex(numbers, r"^(-?)0*(\d+)(?:(\.\d+)|\.)?", r"\1\2\3")


def _with_exponent(numbers: pa.Array, to_text: Callable[[Decimal], str | None]) -> pa.Array:
    raw = bytes_of(numbers).to_pybytes()
    if b"e" not in raw and b"E" not in raw:
        return numbers
    return amend(
        numbers,
        matches(numbers, "[eE]"),
        lambda rare: map_distinct(rare, lambda n: to_text(Decimal(n))),
    )


def to_decimal(numbers: pa.Array) -> pa.Array:
    """Write plain numbers without an exponent."""
    return _with_exponent(numbers, lambda number: f"{number:f}")


def normalized(numbers: pa.Array) -> pa.Array:
    """Plain numbers in one format for each value: 2.50 becomes 2.5, and -0.0 becomes 0."""
    trimmed = pc.replace_substring_regex(to_decimal(numbers), r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    return pc.replace_substring_regex(trimmed, "^-0$", "0")


def among(numbers: pa.Array, listed: Collection[Decimal]) -> pa.Array:
    """Which numbers, typed or in plain text, equal a listed one. Never null."""
    # Floats find the few candidates quickly, and their text then decides exactly.
    text = as_text(numbers)
    floats = text.cast(pa.float64())
    near = pc.is_in(pc.add(floats, 0.0), pa.array([float(number) + 0.0 for number in listed]))
    if not near.true_count:
        return near
    texts = text.filter(near)
    equal = [one for one in texts.unique().to_pylist() if Decimal(one) in listed]
    return pc.replace_with_mask(near, near, pc.is_in(texts, pa.array(equal, pa.string())))


def listed_numbers(texts: Iterable[str], mark: str | None) -> set[Decimal]:
    """The texts that are numbers beyond doubt. 00000000 is rather a date, and 9.999 may be 9999."""
    return {
        Decimal(text.replace(",", "."))
        for text in texts
        if _SIMPLE.fullmatch(text) and (not _MAYBE_GROUPED.fullmatch(text) or text[-4] == mark)
    }


def to_integer(numbers: pa.Array) -> pa.Array:
    """Convert plain numbers to int64, with null for a fraction or a number out of range."""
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
    """Convert plain numbers to float64. NaN and infinity count only where `text` names them."""
    floats = numbers.cast(pa.float64())
    floats = keep(floats, pc.is_finite(floats))
    if floats.null_count == text.null_count:
        return floats
    named = keep(text, matches(text, r"(?i)^(nan|[+-]?inf(inity)?)$"))
    return pc.coalesce(floats, named.cast(pa.float64()))
