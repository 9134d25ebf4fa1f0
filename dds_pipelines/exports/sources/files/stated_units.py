"""The units that a file states for its values, and whether they are those of their series."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.series.readings import Mask, Readings
from dds_pipelines.exports.sources.files import vocabulary
from dds_pipelines.exports.sources.request import Request
from dds_pipelines.sources.table import Batch, TabularFile

# A series' point, its variety and its declared unit. Declaring another one starts afresh.
UnitKey = tuple[str, ...]
# Asked only if a file states a unit that the source does not declare.
KnownUnits = Callable[[], Mapping[UnitKey, str]]


def unit_above(header: str, labels: Sequence[str]) -> str | None:
    """The unit in a column's header, or in the rows of labels below it."""
    return next(filter(None, map(vocabulary.unit_in, [header, *labels[::-1]])), None)


def unit_in_titles(table: TabularFile) -> str | None:
    """The unit that the titles name, if they name one only."""
    cells = (vocabulary.without_quantities(cell) for row in table.titles for cell in row.cells)
    found = set(filter(None, map(vocabulary.unit_in, cells)))
    return found.pop() if len(found) == 1 else None


def holds_units(name: str, cells: pa.Array) -> bool:
    """Whether a column names the unit of each row, as its header or these cells show."""
    texts = cells.drop_null()[:100].to_pylist()
    are_units = 2 * sum(map(vocabulary.is_metered, texts)) > len(texts)
    return are_units or vocabulary.UNIT_COLUMN.occur_in(name)


def unit_column_of(
    column: str, values: Iterable[str], units: Sequence[str], names: Sequence[str]
) -> str | None:
    """Columns of units stand each after their values, or else each before them."""
    place = names.index
    right = sorted((name for name in units if place(name) > place(column)), key=place)
    left = sorted((name for name in units if place(name) < place(column)), key=place)
    if left and place(left[0]) < min(map(place, values)):
        return left[-1]
    return right[0] if right else None


class UnitGuard:
    """Holds each series to its declared unit, or else to the first that a file has stated."""

    def __init__(self, request: Request, file: str, known: KnownUnits) -> None:
        """`known` gives what earlier runs have found, and `file` the source's config file."""
        self._request, self._file, self._known = request, file, cache(known)
        self.found: dict[UnitKey, str] = {}
        self._has_passed: dict[str, Mask] = {}

    def check(self, readings: Readings, units: str | pa.Array, batch: Batch, column: str) -> None:
        """`units` is that of all the batch's readings, or has one for each."""
        if isinstance(units, str):
            self._check(readings, units, readings.is_number(), batch, column)
            return
        encoded = units.fill_null("").dictionary_encode()
        for number, unit in enumerate(encoded.dictionary.to_pylist()):
            rows = (np.asarray(encoded.indices) == number) & readings.is_number() & bool(unit)
            self._check(readings, vocabulary.spelt_unit(unit), rows, batch, column)

    def _check(self, readings: Readings, unit: str, rows: Mask, batch: Batch, column: str) -> None:
        places = readings.series - self._request.first
        passed = self._has_passed.setdefault(unit, np.zeros(len(self._request.series), bool))
        new = np.flatnonzero(rows & ~passed[places])
        for row in np.sort(new[np.unique(places[new], return_index=True)[1]]).tolist():
            series = self._request.series[places[row]]
            expected = declared = series.metadata.get("unit", "")
            whose = f'its `unit` is "{declared}"'
            # The user may well spell a unit in a way of their own.
            if not (vocabulary.is_metered(declared) and vocabulary.is_metered(unit)):
                key: UnitKey = series.point, series.variety, declared
                expected = self._known().get(key) or self.found.setdefault(key, unit)
                whose = f'other values were in "{expected}"'
            if vocabulary.spelt_unit(expected).casefold() != unit.casefold():
                raise BadData(
                    f'{batch.place(row, column)}: the file gives {series.name} in "{unit[:40]}", '
                    f"but {whose}. Download it in that unit, or change the variety's "
                    f"`metadata.unit` in {self._file}; a block's `factor` converts. If the file "
                    "is mistaken, set `disregard: [unit]` there."
                )
            passed[places[row]] = True
