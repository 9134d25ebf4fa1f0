"""Values that differ only in their digits have one shape, such as 11.11.1111.

A column has few shapes, so a rule about formats runs once for each of them, not for each row.
"""

import re
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from dds_pipelines.tabular.arrays import bytes_of, from_offsets, mask_of, offsets_of

Flags = npt.NDArray[np.bool_]  # one for each shape

_DIGITS = frozenset(b"0123456789")


class Shapes:
    """The distinct shapes of a column's values, and the rows that have each."""

    def __init__(self, text: pa.Array, *, told_apart: str = "", leading_zeros: bool = False):
        """The digits in `told_apart` stay, and with `leading_zeros` a 0 in the first two places."""
        self.text = text
        filled = text.fill_null("") if text.null_count else text
        self.data, offsets = bytes_of(filled).to_pybytes(), offsets_of(filled)
        self.offsets = offsets - offsets[0]
        alike = bytes(sorted(_DIGITS - set(told_apart.encode())))
        masked = bytearray(self.data).translate(bytes.maketrans(alike, alike[-1:] * len(alike)))
        if leading_zeros and masked:
            codes, starts = np.frombuffer(self.data, np.uint8), self.offsets[:-1].astype(np.intp)
            for places in (starts, starts + 1):
                zeros = places[np.flatnonzero(codes.take(places, mode="clip") == ord("0"))]
                np.frombuffer(masked, np.uint8).put(zeros, ord("0"), mode="clip")
        encoded = from_offsets(masked, self.offsets).dictionary_encode()
        self.distinct: list[str] = encoded.dictionary.to_pylist()
        self._of_row = encoded.indices.to_numpy().astype(np.intp)

    def fit(self, pattern: re.Pattern[str]) -> Flags:
        return np.fromiter(map(bool, map(pattern.search, self.distinct)), np.bool_)

    def by_row(self, by_shape: Any) -> npt.NDArray[Any]:
        return np.asarray(np.take(by_shape, self._of_row))

    def rows(self, flags: Flags) -> pa.Array:
        """A mask of the rows that have these shapes."""
        return mask_of(self.by_row(flags))
