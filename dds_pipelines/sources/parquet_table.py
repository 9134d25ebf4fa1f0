"""A Parquet file as a table. Its columns keep their types."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.csv.records import Opener
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.headers import column_names

_BATCH_CELLS, _COLUMN_BYTES = 250_000, 2**20


class ParquetTable(TabularFile):
    """A Parquet file whose schema has been read."""

    def __init__(
        self, opener: Opener, file: str, options: FileOptions, expected: Collection[str]
    ) -> None:
        self.file, self.options, self._opener = file, options, opener
        with self._open() as parquet:
            schema = parquet.schema_arrow
        self.header = schema.names
        self.names = column_names(self.header, expected, file)
        self._fields = dict(zip(self.names, schema, strict=True))

    def arrow_type(self, name: str) -> pa.DataType:
        return self._fields[name].type

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen, done = self._chosen(names), 0
        stored = [self._fields[name].name for name in chosen]
        with self._open() as parquet:
            size = _batch_rows(parquet.metadata, len(chosen))
            for data in parquet.iter_batches(size, columns=stored, use_threads=False):
                lines = np.arange(done + 1, done + len(data) + 1)
                yield Batch(self.file, data.select(stored).rename_columns(chosen), lines)
                done += len(data)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._opener() as stream:
            try:
                # In nanoseconds, Spark's 9999-12-31 would wrap around to 1816.
                yield pq.ParquetFile(
                    stream, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
                )
            except (pa.ArrowException, OSError) as error:
                raise BadData(f"{self.file} cannot be read as Parquet: {error}") from None


def _batch_rows(metadata: pq.FileMetaData, columns: int) -> int:
    """Fewer if a column has long values in any row group."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    fitting = (
        group.num_rows * _COLUMN_BYTES // size
        for group in groups
        for number in range(group.num_columns)
        if (size := group.column(number).total_uncompressed_size) > _COLUMN_BYTES
    )
    return max(min([_BATCH_CELLS // max(columns, 8), *fitting]), 1)
