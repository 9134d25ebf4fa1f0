"""Exact decimal arithmetic on arrays, as whole numbers that each have a scale."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.series.readings import Mask, Numbers, text_array
from dds_pipelines.tabular.arrays import amend, bytes_of, mask_of, offsets_of
from dds_pipelines.tabular.numbers import to_decimal

# int64 or, where that could overflow, Python's own integers.
Units: TypeAlias = npt.NDArray[Any]

_INT64_DIGITS = 18
# What a spreadsheet or a float can hold.
_FLOAT_DIGITS = 15
_MOST_PLACES_ADDED = 12
_POWERS = 10 ** np.arange(_INT64_DIGITS + 1)


@dataclass(frozen=True)
class Decimals:
    """The numbers `units / 10**scales`. 9.10 has the scale 2, and keeps it."""

    units: Units
    scales: Numbers

    @classmethod
    def parse(cls, numbers: pa.Array) -> "Decimals":
        """Read plain numbers, of which none is empty, NaN or infinite."""
        if not len(numbers):
            return cls(np.empty(0, np.int64), np.empty(0, np.int64))
        numbers = to_decimal(numbers)
        if (scale := _common_scale(numbers)) is not None:
            return cls(_units_at(numbers, scale), np.full(len(numbers), scale, np.int32))
        data, offsets = bytes_of(numbers).to_pybytes(), offsets_of(numbers)
        offsets = offsets - offsets[0]
        points = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("."))
        if len(points) == len(numbers):
            scales, points_before = offsets[1:] - points - 1, np.arange(len(offsets))
        else:
            points_before = np.searchsorted(points, offsets)
            rows, scales = np.flatnonzero(np.diff(points_before)), np.zeros(len(numbers), np.int64)
            scales[rows] = offsets[rows + 1] - points - 1
        digits = text_array((offsets - points_before).astype(np.int32), data.translate(None, b"."))
        try:
            return cls(np.asarray(digits.cast(pa.int64())), scales)
        except pa.ArrowInvalid:
            return cls(np.array(list(map(int, digits.to_pylist())), object), scales)

    def take(self, rows: Numbers | Mask | slice) -> "Decimals":
        return Decimals(self.units[rows], self.scales[rows])

    def at_scales(self, scales: Numbers) -> Units:
        """The units that they have at scales which are no smaller than their own."""
        if not (shifts := scales - self.scales).any():
            return self.units
        powers = _POWERS[shifts] if shifts.max() <= _INT64_DIGITS else 10 ** shifts.astype(object)
        return np.asarray(_with_room(self.units, 10 ** int(shifts.max())) * powers)

    def reduced(self, function: np.ufunc, starts: Numbers) -> "Decimals":
        """The sum, minimum or maximum of each stretch, at the largest scale in it."""
        sizes, scales = np.diff(starts, append=len(self.units)), self.scales[starts]
        units = self.units
        if self.scales.min() != self.scales.max():
            scales = np.maximum.reduceat(self.scales, starts)
            units = self.at_scales(np.repeat(scales, sizes))
        return Decimals(function.reduceat(_with_room(units, int(sizes.max())), starts), scales)

    def minus(self, other: "Decimals") -> "Decimals":
        scales = np.maximum(self.scales, other.scales)
        return Decimals(_with_room(self.at_scales(scales), 2) - other.at_scales(scales), scales)

    def times(self, factor: Decimal) -> "Decimals":
        whole, _, fraction = f"{factor:f}".partition(".")
        units = int(whole + fraction)
        return Decimals(_with_room(self.units, abs(units)) * units, self.scales + len(fraction))

    def divided(self, counts: Numbers) -> "Decimals":
        """Exact where 15 digits and 12 further places are enough, else rounded half away from 0."""
        sizes = abs(_with_room(self.units, 1))
        whole = sizes // counts
        digits = np.searchsorted(_POWERS, np.minimum(whole, _POWERS[-1]).astype(np.int64), "right")
        places = np.clip(_FLOAT_DIGITS - digits, 0, _MOST_PLACES_ADDED)
        rest = _with_room(sizes % counts, 4 * 10**_MOST_PLACES_ADDED) * _POWERS[places]
        units = whole * _POWERS[places] + (2 * rest + counts) // (2 * counts)
        for step in (8, 4, 2, 1):
            has_zeros = (places >= step) & (units % 10**step == 0)
            units, places = np.where(has_zeros, units // 10**step, units), places - step * has_zeros
        return Decimals(np.where(self.units < 0, -units, units), self.scales + places)

    def text(self) -> pa.Array:
        scales, is_short = self.scales, _with_room(self.units, 5).dtype != object
        # Arrow writes an exponent beyond six places.
        if is_short and len(scales) and scales.min() == scales.max() <= 6:
            units = pa.array(self.units).view(pa.decimal64(_INT64_DIGITS, int(scales[0])))
            return units.cast(pa.string())
        sizes = abs(_with_room(self.units, 1))
        digits = pa.array(list(map(str, sizes)) if sizes.dtype == object else sizes)
        text = digits.cast(pa.string())
        for scale in np.flatnonzero(np.bincount(self.scales)).tolist():
            if scale:
                text = amend(text, mask_of(self.scales == scale), _PointAt(scale))
        return amend(text, mask_of(self.units < 0), lambda t: pc.binary_replace_slice(t, 0, 0, "-"))


@dataclass(frozen=True)
class _PointAt:
    scale: int

    def __call__(self, digits: pa.Array) -> pa.Array:
        padded = pc.ascii_lpad(digits, self.scale + 1, "0")
        return pc.binary_replace_slice(padded, -self.scale, -self.scale, ".")


def as_decimal128(numbers: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Plain numbers as a type that holds them, or None where that takes Arrow's slower cast."""
    if numbers.null_count or not numbers or (scale := _common_scale(numbers)) is None:
        return None
    if not 0 <= kind.scale - scale <= _INT64_DIGITS or kind.byte_width != 16:
        return None
    units, factor = _units_at(numbers, scale), 10 ** (kind.scale - scale)
    words = np.empty((len(units), 2), np.int64)
    words[:, 0] = low = units * factor
    # The product has under 33 digits, so a float tells exactly how often it has wrapped round.
    words[:, 1] = np.rint((units * float(factor) - low) * 2.0**-64) - (low < 0)
    return pa.Array.from_buffers(kind, len(units), [None, pa.py_buffer(words)])


def _common_scale(numbers: pa.Array) -> int | None:
    """Of numbers without an exponent, if all have the same and are short enough for a float."""
    offsets, first = offsets_of(numbers), numbers[0].as_py()
    lengths, scale = np.diff(offsets), len(first.partition(".")[2])
    if not scale or lengths.min() <= scale or lengths.max() > _FLOAT_DIGITS + 1:
        return None
    signs = np.frombuffer(numbers.buffers()[2], np.uint8).take(offsets[1:] - (scale + 1))
    return scale if (signs == ord(".")).all() else None


def _units_at(numbers: pa.Array, scale: int) -> Units:
    """The nearest float to 15 digits is off by less than a quarter of the last, so it is exact."""
    floats: Units = np.asarray(numbers.cast(pa.float64())) * 10.0**scale
    return floats.round().astype(np.int64)


def is_finite(values: pa.Array) -> Mask:
    """False where the value is empty, NaN or infinite."""
    offsets, data = offsets_of(values), bytes_of(values).to_pybytes()
    is_filled = np.asarray(offsets[1:] != offsets[:-1])
    if not any(letter in data for letter in (b"N", b"n")):
        return is_filled
    return np.asarray(is_filled & ~np.asarray(pc.match_substring(values, "n", ignore_case=True)))


def _with_room(units: Units, factor: int) -> Units:
    """The units in a type that holds them even when they are multiplied by the factor."""
    largest = max(int(units.max(initial=1)), -int(units.min(initial=0)))
    return units if largest * factor < 2**62 else units.astype(object)
