"""Chooses one value where a series has several for one time."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from dds_pipelines.exports.series.readings import Mask, Readings
from dds_pipelines.tabular.numbers import normalized


class Deduplicated(NamedTuple):
    """The readings that were kept, and the conflicting ones that were not."""

    kept: Readings
    # Those left out that were neither empty nor equal to the value that was kept.
    conflicts: Readings


def deduplicate(tile: Readings, repeats: Mask) -> Deduplicated:
    """Keep one of each row and the `repeats` that follow it.

    A number beats an empty value and NaN. Then the highest origin wins, and then the later row.
    """
    groups, has_value = np.cumsum(~repeats) - 1, tile.is_number()
    ranks = (has_value,) if tile.origins is None else (tile.origins, has_value)
    winners = np.lexsort((*ranks, groups))[np.append(~repeats[1:], True)]
    winning = tile.values.take(winners[groups])
    rows = np.flatnonzero(has_value & np.asarray(pc.not_equal(tile.values, winning)))
    differs = pc.not_equal(normalized(tile.values.take(rows)), normalized(winning.take(rows)))
    return Deduplicated(tile.take(winners), tile.take(rows[np.asarray(differs)]))
