"""Opens the table to adopt, in a file or in a database."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from dds_pipelines.core.errors import UsageError
from dds_pipelines.importers.adoption.request import Adoption
from dds_pipelines.importers.importer import Importer
from dds_pipelines.sources.archives.opening import open_archive, open_member
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines.sources.sql.values import exact_array
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.cells import MIXED

_BATCH_CELLS = 200_000


@contextmanager
def open_source(
    importer: Importer, adoption: Adoption, options: FileOptions
) -> Iterator[TabularFile]:
    """The source as a table, whose rows can be read more than once."""
    if path := adoption.file:
        with open_archive(path, path.name, importer.layout.limits, options) as archive:
            if len(archive.members) != 1:
                raise UsageError(f"{path.name} must hold one file. Unpack the one to adopt.")
            yield open_member(archive.members[0], options, (), importer.scratch_folder)
        return
    schema, name = importer.schema, adoption.table
    if adoption.source_table:
        schema, _, name = adoption.source_table.replace('"', "").rpartition(".")
    yield _SqlTable(importer, adoption.url, schema or None, name, options)


class _SqlTable(TabularFile):
    def __init__(
        self,
        importer: Importer,
        url: str | None,
        schema: str | None,
        name: str,
        options: FileOptions,
    ) -> None:
        folder = importer.project_folder
        self._url, self._root = url or folder.database_url, folder.root
        self.file, self.options, self._table = name, options, sa.table(name, schema=schema)
        with SqlDatabase(self._url, self._root) as database:
            nothing = sa.select(sa.text("*")).select_from(self._table).where(sa.false())
            with database.stream(nothing) as result:
                self.names = tuple(result.keys())
                types = [column[1] for column in result.cursor.description]
            # Python has no `infinity`, so PostgreSQL sends dates and timestamps as text.
            is_postgres = database.dialect == "postgresql"
            self._as_text = {
                name
                for name, kind in zip(self.names, types, strict=True)
                if is_postgres and kind in (1082, 1114, 1184)
            }

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen, done = self._chosen(names), 0
        columns = [
            sa.cast(sa.column(n), sa.Text) if n in self._as_text else sa.column(n) for n in chosen
        ]
        query = sa.select(*columns).select_from(self._table)
        with SqlDatabase(self._url, self._root) as database, database.stream(query) as result:
            while rows := result.fetchmany(max(_BATCH_CELLS // len(chosen), 1)):
                data = pa.record_batch(list(map(_cells, zip(*rows, strict=True))), chosen)
                yield Batch(self.file, data, np.arange(done + 1, done + len(rows) + 1))
                done += len(rows)


def _cells(values: Sequence[Any]) -> pa.Array:
    """A decimal becomes text, which must not be read in the notation of the deliveries."""
    cells = exact_array(values)
    if not any(isinstance(value, Decimal) for value in values):
        return cells
    return pa.StructArray.from_arrays([pa.nulls(len(cells), pa.string()), cells], fields=MIXED)
