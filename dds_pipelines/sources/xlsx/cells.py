"""Formats the cells of a worksheet. Numbers and dates come plainly, whatever their display."""

from collections.abc import Sequence
from datetime import date, datetime, time
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CellError

from dds_pipelines.tabular.arrays import keep
from dds_pipelines.tabular.cells import MIXED, as_text, without_exponent


def mixed(cells: Sequence[Any]) -> pa.StructArray:
    """Convert one column's cells to an array of written text and plainly formatted values."""
    kinds = set(map(type, cells)) - {NoneType}
    written, plain = ([pa.nulls(len(cells), pa.string())] for _ in range(2))
    for kind in kinds:
        own = cells if len(kinds) == 1 else [cell if type(cell) is kind else None for cell in cells]
        (written if kind in (str, CellError) else plain).append(_formatted(own, kind))
    sides = [pc.coalesce(*side[1:]) if side[2:] else side[-1] for side in (written, plain)]
    return pa.StructArray.from_arrays(sides, fields=list(MIXED))


def _formatted(cells: Sequence[Any], kind: type) -> pa.Array:
    if kind is str:
        text = pa.array(cells, pa.string())
        return keep(text, pc.not_equal(text, ""))
    if kind is float:
        return without_exponent(as_text(pa.array(cells, pa.float64())), "e-")
    if kind in (bool, int, date):
        return pa.array(cells).cast(pa.string())
    if kind is CellError:
        return pa.array([None if cell is None else cell.value for cell in cells], pa.string())
    to_text: Any = {datetime: datetime.isoformat, time: time.isoformat}.get(kind, str)
    return pa.array([None if cell is None else to_text(cell) for cell in cells], pa.string())
