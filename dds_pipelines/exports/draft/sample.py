"""The rows of a file from which a draft is made."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.sources.files import vocabulary
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import open_table
from dds_pipelines.sources.resemblance import kind_of
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import tidy, without_nul
from dds_pipelines.tabular.headers import Wildcard

_MOST_CELLS = 2_000_000
_MOST_TITLES = 40
# A header may end in empty cells, above a column that holds something all the same.
_UNNAMED = [f"Column {place}" for place in range(1, 200)]


class Sample(TabularFile):
    """A file's first rows and its last ones, as a table in memory. A small file is whole."""

    def __init__(self, path: Path, label: str, options: FileOptions) -> None:
        with_footer = options.model_copy(update={"footer_rows": 0})
        table = open_table(path, with_footer, _UNNAMED, name=label, tolerant=True)
        if not options.header_line and (names := _header_below(table)):
            table = open_table(path, with_footer, [*names, *_UNNAMED], name=label, tolerant=True)
        self.file, self.options, self.names, self.titles = label, options, table.names, table.titles
        kept: list[Batch] = []
        for batch in table.batches():
            if sum(map(len, kept[:-2])) * len(self.names) > _MOST_CELLS:
                del kept[-2]
            kept.append(batch)
        if not kept:
            raise BadData(f"{label} has no rows below its header.")
        self.rows = Batch(
            label,
            pa.concat_batches([batch.data for batch in kept]),
            np.concatenate([batch.lines for batch in kept]),
            dict(chain.from_iterable(batch.faults.items() for batch in kept)),
        )
        self.text = cache(self._text)

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        yield self.rows

    def lasting_name(self, name: str) -> str:
        """The name by which this download and the next one find a column."""
        if f"{name} (2)" in self.names:
            return f"{name} (1)"
        lasting = vocabulary.lasting_name(name)
        is_unique = lasting == name or sum(map(Wildcard(lasting).fits, self.names)) == 1
        return lasting if is_unique else name

    def joined(self, names: Sequence[str]) -> pa.Array:
        """The name that these columns give each row together."""
        return pc.binary_join_element_wise(*map(self.text, names), " ")

    def _text(self, name: str) -> pa.Array:
        return tidy(without_nul(self.rows.text(name))[0])


def _header_below(table: TabularFile) -> list[str]:
    """If a wide title was taken for the header: the names in the row that heads the times."""
    if (batch := next(table.batches(), None)) is None:
        return []
    top = batch.head(_MOST_TITLES)
    columns = [[(cell or "").strip() for cell in top.text(n).to_pylist()] for n in table.names]
    for name, cells in zip(table.names, columns, strict=True):
        first = next((row for row, cell in enumerate(cells) if kind_of(cell) == "time"), 0)
        if vocabulary.TIME.occur_in(name) and kind_of(name) == "word":
            return []
        for row in reversed(range(first)):
            if kind_of(cells[row]) == "word" and vocabulary.TIME.occur_in(cells[row]):
                names = [column[row] for column in columns]
                return [one for one in names if one and names.count(one) == 1] or [
                    f"{names[0]} (1)"
                ]
    return []
