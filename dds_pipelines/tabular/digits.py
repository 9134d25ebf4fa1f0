"""Plain decimals of any length, cut into groups of four digits on either side of the point.

In this form they add up exactly, and it is how PostgreSQL stores them.
"""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from dds_pipelines.tabular.arrays import bytes_of, offsets_of

Numbers = npt.NDArray[Any]

# On each side. One longer value would widen the matrix for all.
_MOST_DIGITS = 80
_MARGIN = _MOST_DIGITS + 4
# Four characters are read as one little-endian word. These keep the value of so many digits.
_FIRST = np.array([0, 0x0F, 0x0F0F, 0x0F0F0F, 0x0F0F0F0F], np.uint32)
_LAST = np.array([0, 0x0F000000, 0x0F0F0000, 0x0F0F0F00, 0x0F0F0F0F], np.uint32)


@dataclass(frozen=True)
class Digits:
    """A column of decimals as a matrix of four-digit groups."""

    # A row for each place, the highest first, and a column for each value. A null is zero.
    groups: Numbers
    # How many of the places lie before the point.
    whole_places: int
    is_negative: Numbers
    # Each value's digits before and after its point.
    whole: Numbers
    scale: Numbers

    def sums(self, codes: Numbers, count: int) -> list[Decimal]:
        """The sum of the values that have each code."""
        totals, signs = [0] * count, np.where(self.is_negative, -1.0, 1.0)
        for place in self.groups:
            # Floats count exactly up to 2**53, which is 900 billion values.
            added = np.bincount(codes, place * signs, count).tolist()
            totals = [total * 10_000 + int(n) for total, n in zip(totals, added, strict=True)]
        scales = np.zeros(count, self.scale.dtype)
        np.maximum.at(scales, codes, self.scale)
        held = 4 * (len(self.groups) - self.whole_places)
        return [
            Decimal(f"{total // 10 ** (held - scale)}e-{scale}")
            for total, scale in zip(totals, scales.tolist(), strict=True)
        ]


def digits_of(text: pa.Array) -> Digits | None:
    """Cut decimals into groups. None unless every value is formatted like -123.45."""
    text = text.fill_null("0") if text.null_count else text
    raw, offsets = np.frombuffer(bytes_of(text), np.uint8), offsets_of(text)
    starts, ends = offsets[:-1] - offsets[0], offsets[1:] - offsets[0]
    if not len(text) or (starts == ends).any() or (point := _points(raw, starts, ends)) is None:
        return None
    is_negative = raw.take(starts) == ord("-")
    whole, scale = point - starts - is_negative, np.maximum(ends - point - 1, 0)
    is_plain = np.count_nonzero(raw - np.uint8(ord("0")) <= 9) == whole.sum() + scale.sum()
    if not is_plain or whole.min() < 1 or max(whole.max(), scale.max()) > _MOST_DIGITS:
        return None
    before = np.arange((whole.max() + 3) // 4 * 4, 0, -4, dtype=np.int32)[:, None]
    after = np.arange(0, scale.max(), 4, dtype=np.int32)[:, None]
    words, point = _words(raw), point + _MARGIN
    groups = np.concatenate(
        [
            words.take(point - before) & _LAST.take(whole - before + 4, mode="clip"),
            words.take(point + 1 + after) & _FIRST.take(scale - after, mode="clip"),
        ]
    )
    # Neighbouring digits become numbers of two digits, and those one of four.
    groups = (groups * 10 + (groups >> 8)) & 0x00FF00FF
    groups = (groups * 100 + (groups >> 16)) & 0xFFFF
    return Digits(groups, len(before), is_negative, whole, scale)


def _points(raw: Numbers, starts: Numbers, ends: Numbers) -> Numbers | None:
    """Where each value has its point, or else its end. None if one has two."""
    found = np.flatnonzero(raw == ord(".")).astype(np.int32)
    if len(found) == len(starts) and ((starts <= found) & (found < ends)).all():
        return found
    owners, points = np.searchsorted(ends, found, "right"), ends.copy()
    points[owners] = found
    return points if np.diff(owners).all() else None


def _words(raw: Numbers) -> Numbers:
    """The four bytes from each place on, with a margin on both sides."""
    padded = np.zeros(len(raw) + 2 * _MARGIN + 3, np.uint8)
    padded[_MARGIN : _MARGIN + len(raw)] = raw
    return np.ndarray(len(padded) - 3, "<u4", padded, strides=1).copy()
