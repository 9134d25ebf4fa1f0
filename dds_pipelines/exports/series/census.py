"""Counts a window's values by series and time, to tell what a later read has gained or lost.

A total alone would hide a day that has lost its morning and gained its afternoon. Series share
the cells of a small grid, so a gain or loss may be larger than counted, but never smaller.
"""

from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np

from dds_pipelines.core.calendars import Window, microseconds
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.exports.sources.catalog import Series

# Stored with each publication, so neither number can change without a migration.
_SERIES_GROUPS, _TIME_SLICES = 13, 16


class CensusChange(NamedTuple):
    """How many values a window has gained and lost between two reads."""

    gained: int
    lost: int


class Census:
    """The number of a window's values in each cell of a grid of series and time."""

    def __init__(self, series: Sequence[Series], window: Window) -> None:
        groups = np.array([crc32(one.name.encode()) % _SERIES_GROUPS for one in series])
        self._first_cell = groups * _TIME_SLICES
        self._start = microseconds(window.start)
        self._slice_length = -((self._start - microseconds(window.end)) // _TIME_SLICES)
        self.cells = np.zeros(_SERIES_GROUPS * _TIME_SLICES, np.int64)

    def add(self, tile: Readings) -> None:
        cells = (tile.times - self._start) // self._slice_length + self._first_cell[tile.series]
        if not (is_number := tile.is_number()).all():
            cells = cells[is_number]
        self.cells += np.bincount(cells, minlength=len(self.cells))

    def since(self, earlier: Sequence[int]) -> CensusChange:
        """`earlier` holds the cells of an earlier census, or only their total."""
        cells = self.cells if len(earlier) > 1 else self.cells.sum(keepdims=True)
        difference = cells - np.array(earlier)
        return CensusChange(int(difference.clip(min=0).sum()), int(-difference.clip(max=0).sum()))
