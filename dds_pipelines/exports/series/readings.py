"""Values of time series in bulk: what sources deliver and targets take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.calendars import MICROSECOND
from dds_pipelines.exports.sources.catalog import Series
from dds_pipelines.tabular.arrays import bytes_of, keep, offsets_of

Numbers: TypeAlias = npt.NDArray[np.signedinteger[Any]]
Mask: TypeAlias = npt.NDArray[np.bool_]

# Taken from the origin of a reading whose time is a guess, which puts it below all others.
GUESSED = 2**62


@dataclass(frozen=True)
class Readings:
    """A batch of values, as columns of equal length."""

    # Places in the export's list of series, as int32.
    series: Numbers
    # Microseconds since 1970 in UTC.
    times: Numbers
    # Plain text, which keeps every digit. Empty where the value is missing; never null.
    values: pa.Array
    # File and line, from `Findings.add_files`. Of two values for one time, the higher one wins.
    origins: Numbers | None = None
    # Flags such as "estimated", as text. Empty where a value has none; never null.
    qualities: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: Numbers) -> "Readings":
        origins = None if self.origins is None else self.origins[rows]
        qualities = None if self.qualities is None else self.qualities.take(rows)
        values = self.values.take(rows)
        return Readings(self.series[rows], self.times[rows], values, origins, qualities)

    def part(self, start: int, end: int | None = None) -> "Readings":
        rows = slice(start, end)
        origins = None if self.origins is None else self.origins[rows]
        qualities = None if self.qualities is None else self.qualities[rows]
        return Readings(self.series[rows], self.times[rows], self.values[rows], origins, qualities)

    def where(self, mask: Mask) -> "Readings":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def at(self, times: Numbers) -> "Readings":
        return replace(self, times=times)

    def with_guessed_times(self, rows: Mask) -> "Readings":
        if not rows.any():
            return self
        origins = np.zeros(len(self), np.int64) if self.origins is None else self.origins
        return replace(self, origins=origins - rows * GUESSED)

    def flags(self) -> pa.Array:
        """The qualities, which are all empty if the source has none."""
        return pa.repeat("", len(self)) if self.qualities is None else self.qualities

    def flags_or_null(self) -> pa.Array:
        return keep(flags := self.flags(), pc.not_equal(flags, ""))

    def is_missing(self) -> Mask:
        offsets = offsets_of(self.values)
        return np.asarray(offsets[1:] == offsets[:-1])

    def is_number(self) -> Mask:
        """False where the value is missing or NaN, which many programs write for a missing one."""
        if b"N" not in bytes_of(self.values).to_pybytes():
            return ~self.is_missing()
        return np.asarray(~self.is_missing() & np.asarray(pc.not_equal(self.values, "NaN")))

    def repeats(self) -> Mask:
        """Of sorted readings: true where series and time are those of the row before."""
        same = np.zeros(len(self), bool)
        same[1:] = (self.times[1:] == self.times[:-1]) & (self.series[1:] == self.series[:-1])
        return same


def joined(parts: Sequence[Readings]) -> Readings:
    """The batches as one."""
    if len(parts) == 1:
        return parts[0]
    origins = None
    if any(part.origins is not None for part in parts):
        origins = np.concatenate(
            [np.zeros(len(p), np.int64) if p.origins is None else p.origins for p in parts]
        )
    has_qualities = any(part.qualities is not None for part in parts)
    return Readings(
        np.concatenate([part.series for part in parts]),
        np.concatenate([part.times for part in parts]),
        pa.concat_arrays([part.values for part in parts]),
        origins,
        pa.concat_arrays([part.flags() for part in parts]) if has_qualities else None,
    )


def intervals_of(series: Sequence[Series]) -> Numbers:
    """Each series' interval in microseconds, or 0 if it has none."""
    return np.array([s.interval // MICROSECOND if s.interval else 0 for s in series], np.int64)


def text_array(offsets: Numbers, data: Any) -> pa.Array:
    """An Arrow array of text over `data`, without a copy. `offsets` is int32."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def starts_of_stretches(values: Numbers) -> Numbers:
    """Where each stretch of equal values starts."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
