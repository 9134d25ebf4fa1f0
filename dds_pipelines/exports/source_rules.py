"""What holds for the values of every source, whichever reader delivers them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.calendars import microseconds
from dds_pipelines.core.errors import BadData, InvalidConfig, Problem
from dds_pipelines.exports.clocks import SECOND, Clock, Localizer
from dds_pipelines.exports.readings import Mask, Numbers, Readings
from dds_pipelines.exports.request import Request
from dds_pipelines.tabular.arrays import first_row, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.parsing import ColumnParser
from dds_pipelines.tabular.times import Times

_AS_POSTGRES_SPELLS = (("nan", "NaN"), ("inf", "Infinity"))


class Timeline:
    """Places one source's timestamps, with and without an offset, against a request."""

    def __init__(self, zone: str | None, file: str, request: Request, *, ordered: bool) -> None:
        self._zone, self._file, self._request, self._ordered = zone, file, request, ordered
        self._localizer: Localizer | None = None

    @property
    def localizer(self) -> Localizer:
        """For timestamps without an offset. No zone is assumed for them."""
        if self._zone is None:
            message, remedy = "The timestamps carry no offset", "State their zone, such as UTC."
            raise InvalidConfig(Problem(self._file, "timezone", message, remedy))
        if self._localizer is None:
            clock = Clock(ZoneInfo(self._zone), self._request.span)
            self._localizer = Localizer(clock, self._request.findings, ordered=self._ordered)
        return self._localizer

    def bounds(self, local: bool) -> tuple[int, int]:
        start, end = map(microseconds, self._request.span)
        return self.localizer.clock.local_bounds() if local else (start, end)

    def wanted(self, written: Times) -> Iterator[tuple[Mask, Numbers, bool]]:
        """The rows that may lie in the span, their times, and whether those are clock readings."""
        has_time = np.asarray(written.local.is_valid())
        has_offset = np.asarray(written.offset.is_valid())
        clock = np.asarray(written.local.cast(pa.int64()).fill_null(0))
        times = clock - np.asarray(written.offset.fill_null(0)) * SECOND
        for rows, local in ((has_time & ~has_offset, True), (has_time & has_offset, False)):
            if rows.any():
                start, end = self.bounds(local)
                if (inside := rows & (times >= start) & (times < end)).any():
                    yield inside, times[inside], local

    def in_utc(self, readings: Readings, local: bool) -> Readings:
        return self.localizer.convert(readings) if local else readings

    def end_of_file(self, newest_first: bool) -> None:
        if self._localizer:
            self._localizer.end_of_file(newest_first)

    def rest(self) -> Iterable[Readings]:
        """Those of a repeated hour, which `in_utc` has held back."""
        return self._localizer.rest() if self._localizer else ()


class RowIndex:
    """Finds the series that each row belongs to, by the name that the row bears."""

    def __init__(self, places_and_names: Iterable[tuple[int, str]]) -> None:
        # Several series may read the same rows, and one look-up finds only one of them.
        layers: defaultdict[int, dict[str, int]] = defaultdict(dict)
        uses: Counter[str] = Counter()
        for place, name in places_and_names:
            layers[uses[name]][name] = place
            uses[name] += 1
        self._layers = [
            (pa.array(list(layer)), np.array(list(layer.values()), np.int32))
            for layer in layers.values()
        ]

    def find(self, names: pa.Array) -> Iterator[tuple[Mask, Numbers]]:
        for wanted, places in self._layers:
            found = pc.index_in(names, wanted)
            if found.null_count < len(found):
                yield np.asarray(found.is_valid()), places[np.asarray(found.drop_null())]


def float_text(floats: pa.Array) -> pa.Array:
    """The shortest text that gives each float back."""
    text = floats.cast(pa.string())
    if pc.all(pc.is_finite(floats)).as_py() is False:
        for word, spelling in _AS_POSTGRES_SPELLS:
            text = pc.replace_substring(text, word, spelling)
    return text.fill_null("")


def stored_numbers(cells: pa.Array, place: Callable[[int], str]) -> pa.Array:
    """A database's values as plain text. A column of text must hold numbers all the same."""
    if pa.types.is_floating(cells.type):
        return float_text(cells)
    if pa.types.is_boolean(cells.type):
        cells = cells.cast(pa.int8())
    text = as_text(cells).fill_null("")
    if matches(text, r"^(-?(0|[1-9]\d*)(\.\d+)?)?$").true_count == len(text):
        return text
    values, invalid = ColumnParser(Column("value", "decimal"), Notation(decimal=".")).parse(text)
    # A comma may be a decimal mark here, so it is not taken for a thousands separator.
    if (row := first_row(pc.or_(invalid, pc.match_substring(text, ",")))) is not None:
        remedy = "Correct it, or convert the column in `values.query`."
        raise BadData(f'{place(row)}: "{text[row].as_py()[:80]}" is not a plain number. {remedy}')
    return values.fill_null("")
