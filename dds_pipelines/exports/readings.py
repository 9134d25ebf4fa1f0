"""Values of time series in bulk: what sources deliver and targets take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from dds_pipelines.tabular.arrays import offsets_of

Numbers: TypeAlias = npt.NDArray[np.signedinteger[Any]]
Mask: TypeAlias = npt.NDArray[np.bool_]


@dataclass(frozen=True)
class Readings:
    # Places in the export's list of series, as int32.
    series: Numbers
    # Microseconds since 1970 in UTC.
    times: Numbers
    # Plain text, which keeps every digit. Empty where the value is missing; never null.
    values: pa.Array
    # For values from files: see `Findings.origins`.
    origins: Numbers | None = None

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: Numbers) -> "Readings":
        origins = None if self.origins is None else self.origins[rows]
        return Readings(self.series[rows], self.times[rows], self.values.take(rows), origins)

    def where(self, mask: Mask) -> "Readings":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def at(self, times: Numbers) -> "Readings":
        return Readings(self.series, times, self.values, self.origins)

    def is_missing(self) -> Mask:
        offsets = offsets_of(self.values)
        return np.asarray(offsets[1:] == offsets[:-1])

    def repeats(self) -> Mask:
        """Of sorted readings: true where series and time are those of the row before."""
        same = np.zeros(len(self), bool)
        same[1:] = (self.times[1:] == self.times[:-1]) & (self.series[1:] == self.series[:-1])
        return same


def joined(parts: Sequence[Readings]) -> Readings:
    if len(parts) == 1:
        return parts[0]
    origins = None
    if any(part.origins is not None for part in parts):
        origins = np.concatenate(
            [np.zeros(len(p), np.int64) if p.origins is None else p.origins for p in parts]
        )
    return Readings(
        np.concatenate([part.series for part in parts]),
        np.concatenate([part.times for part in parts]),
        pa.concat_arrays([part.values for part in parts]),
        origins,
    )


def text_array(offsets: Numbers, data: Any) -> pa.Array:
    """Over `data`, without a copy. `offsets` is int32."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def starts_of_stretches(values: Numbers) -> Numbers:
    """Where each stretch of equal values starts."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
