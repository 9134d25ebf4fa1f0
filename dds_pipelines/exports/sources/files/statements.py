"""Finds where a file states its units and its zone, so that a run can hold it to the source's."""

from collections.abc import Collection, Iterator
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from dds_pipelines.exports.config.source_spec import FileSource
from dds_pipelines.exports.series.clocks import Clock
from dds_pipelines.exports.series.readings import Mask
from dds_pipelines.exports.sources.files import stated_units, stated_zones
from dds_pipelines.exports.sources.files.rows import FileRows
from dds_pipelines.exports.sources.files.stated_zones import ZoneStatement
from dds_pipelines.exports.sources.files.time_columns import RowTimes, clock_readings
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import tidy
from dds_pipelines.tabular.evidence import Ambiguous

_ROWS_TRIED = 200


class StatingColumns(NamedTuple):
    """The columns that the source does not name, and that hold each row's unit or zone."""

    units: list[str]
    zones: list[str]

    @classmethod
    def find(cls, rows: FileRows, spec: FileSource, read: Collection[str]) -> "StatingColumns":
        others = [name for name in rows.table.names if name not in {*spec.columns, *read}]
        if not others or (top := next(rows.batches([*read, *others]), None)) is None:
            return cls([], [])
        top = top.head(_ROWS_TRIED)
        top = top.where(np.asarray(top.data[spec.time_column[0]].is_valid()) & ~top.is_faulty())
        cells = {name: tidy(top.text(name)) for name in others}
        return cls(
            [name for name in others if stated_units.holds_units(name, cells[name])],
            [name for name in others if stated_zones.holds_zones(cells[name])],
        )


class Statements:
    """What one file says of its units and its zone."""

    def __init__(
        self, rows: FileRows, spec: FileSource, values: Collection[str], columns: StatingColumns
    ) -> None:
        """`values` are the columns of all the source's values."""
        self._rows, self._spec, self._values, self._columns = rows, spec, values, columns
        self._headers = dict(zip(rows.table.names, rows.table.header, strict=False))
        times = (self._headers.get(name, name) for name in spec.time_column)
        above = stated_zones.statements_above(rows.table, times)
        self._zone_above = next((one for one in above if not one.dates_the_file), None)

    def units(self, column: str, batch: Batch) -> str | pa.Array | None:
        """The unit of a column's values, or of each of them."""
        if "unit" in self._spec.disregard:
            return None
        table, header = self._rows.table, self._headers.get(column, column)
        above = stated_units.unit_above(header, self._rows.labels(column))
        values = [name for name in self._values if name in self._headers]
        beside = stated_units.unit_column_of(
            column, values or [column], self._columns.units, table.names
        )
        if beside and not (above and values[1:]):
            return tidy(batch.text(beside))
        # Whoever has written a unit into the column's name has seen it, and no other name fits.
        if "*" not in column and stated_units.unit_above(column, ()):
            return None
        return above or stated_units.unit_in_titles(table)

    def require_zone(
        self, batch: Batch, stamps: RowTimes, wanted: Mask, clock: Clock, job_zone: ZoneInfo
    ) -> None:
        """Of the wanted rows, which have times without an offset."""
        if "timezone" in self._spec.disregard:
            return
        local = clock_readings(stamps.times)
        for statement, concerned in self._zones(batch, stamps, wanted):
            if statement.where != stated_zones.HEADER and stated_zones.are_dates(local):
                continue
            rows = np.flatnonzero(concerned)
            for row in rows[~statement.holds(local[rows], clock, job_zone)][:1].tolist():
                raise Ambiguous(
                    f"{batch.place(row, self._spec.time_column[-1])}: this time would be read in "
                    f"{clock.zone.key}. {statement}. Set `timezone` to the file's zone, or "
                    "download it in the source's. If the file is mistaken, set `disregard` to "
                    "[timezone]."
                )

    def _zones(
        self, batch: Batch, stamps: RowTimes, wanted: Mask
    ) -> Iterator[tuple[ZoneStatement, Mask]]:
        """What is said closest to a time counts: its cell, its header, a column, a title."""
        if stamps.ends is not None:
            cells = stated_zones.zones_after_ranges(stamps.cells)
            yield from _by_row("Its cell", cells, wanted)
            wanted = wanted & np.asarray(cells.is_null())
        above = self._zone_above
        if above and (above.where == stated_zones.HEADER or not self._columns.zones):
            yield above, wanted
        elif self._columns.zones:
            name = self._columns.zones[0]
            yield from _by_row(f'The column "{name}"', tidy(batch.text(name)), wanted)


def _by_row(where: str, cells: pa.Array, wanted: Mask) -> Iterator[tuple[ZoneStatement, Mask]]:
    encoded = cells.fill_null("").dictionary_encode()
    for number, text in enumerate(encoded.dictionary.to_pylist()):
        if (statement := ZoneStatement(where, text)).zones:
            yield statement, wanted & (np.asarray(encoded.indices) == number)
