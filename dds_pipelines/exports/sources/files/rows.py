"""The rows of data in one of a source's files, with their times."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from dds_pipelines.exports.config.source_spec import MONTH, FileSource, read_interval
from dds_pipelines.exports.sources.files.time_columns import RowTimes, TimeColumns
from dds_pipelines.sources.resemblance import kind_of
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import first_row
from dds_pipelines.tabular.cells import as_text

MOST_LABEL_ROWS = 10
# Such as 1.8.0 and 1-1:1.9.0, which name a meter's registers.
_OBIS_CODE = re.compile(r"(\d+-\d+:)?\d+\.\d\d?\.\d\d?")


class FileRows:
    """Reads a table without the rows of units or labels that stand below its header."""

    def __init__(self, table: TabularFile, spec: FileSource) -> None:
        self.table, self._spec = table, spec
        monthly = MONTH in map(read_interval, spec.intervals)
        self._starts = TimeColumns(table, spec.time_column, spec, monthly=monthly)
        self._ends = TimeColumns(table, spec.end_column, spec) if spec.end_column else None

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """The named columns and those of the times."""
        spec = self._spec
        batches = self.table.batches([*spec.time_column, *spec.end_column, *names])
        if (top := next(batches, None)) is not None:
            self._labels = top.head(self._count_labels(top))
            yield top.where(np.arange(len(top)) >= len(self._labels))
        yield from batches

    def labels(self, name: str) -> list[str]:
        """What stands between a column's header and its data, once `batches` has begun."""
        return list(filter(None, self._labels.text(name).to_pylist()))

    def stamps(self, batch: Batch) -> RowTimes:
        """A time that cannot be read is an error, since its row could belong to any window."""
        stamps = self._starts.read(batch)
        self._starts.refuse_unreadable(batch, stamps)
        return stamps._replace(ends=self._ends.read(batch).times) if self._ends else stamps

    def _count_labels(self, batch: Batch) -> int:
        stated = self._spec.label_rows
        most = min(max(stated, MOST_LABEL_ROWS), len(batch))
        count = next((row for row in range(stated, most) if holds_data(batch, row)), most)
        if not count:
            return 0
        with_time = first_row(self._starts.read(batch.head(count)).times.local.is_valid())
        return count if with_time is None else with_time


def holds_data(batch: Batch, row: int) -> bool:
    """Whether any cell of the row looks like a number or a time, and not like a label."""
    texts = (as_text(cells[row : row + 1])[0].as_py() or "" for cells in batch.data.columns)
    return any(
        kind_of(cell) in ("number", "time") and not _OBIS_CODE.fullmatch(cell) for cell in texts
    )
