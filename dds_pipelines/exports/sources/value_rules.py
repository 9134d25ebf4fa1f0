"""What holds for the values of every source, whichever reader delivers them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.series.readings import Mask, Numbers
from dds_pipelines.tabular.arrays import first_row, matches, tidy, without_nul
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.parsing import ColumnParser

_POSTGRES_WORDS = (("nan", "NaN"), ("inf", "Infinity"))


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
        for word, replacement in _POSTGRES_WORDS:
            text = pc.replace_substring(text, word, replacement)
    return text.fill_null("")


def flag_text(cells: pa.Array) -> pa.Array:
    """The flags of values as tidy text, which is empty where there is none."""
    return tidy(without_nul(as_text(cells))[0]).fill_null("")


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
