"""Writes a delivery without staging it, if one column alone shows that most rows have changed.

Such a marker is often the time of the extract, or a column that the layout has just gained.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from psycopg import sql

from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.importers.history.splice import Splice
from dds_pipelines.importers.history.table import HASH, KEY, LINE, UNRELIABLE, names
from dds_pipelines.storage.binary_rows import binary_rows
from dds_pipelines.storage.copy import copy_bytes, text_rows
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.columns import SQL_TYPES

_SAMPLE_ROWS = 200


class Written(NamedTuple):
    """What has become of one batch."""

    changed: int
    unreliable: int
    # By the server's count: the rows that it has added, less those that it has closed.
    growth: int
    # The new keys, and the rows whose marker is as it was.
    rest: pa.RecordBatch


class _Encoded(NamedTuple):
    batch: pa.RecordBatch
    columns: list[str]
    rows: pa.Array
    markers: pa.Array


def find_marker(splice: Splice, columns: list[str]) -> str | None:
    """The column, if any, in which most of the first staged rows differ from their open rows."""
    count = sql.SQL("count(*) FILTER (WHERE h.{0} IS DISTINCT FROM s.{0})")
    query = """
        WITH s AS (SELECT * FROM {staged} LIMIT {most})
        SELECT (SELECT count(*) FROM s), ARRAY[{counts}] FROM s JOIN {table} h USING ({key})
        WHERE "ValidTo" = {open} AND h.{key} = ANY(ARRAY(SELECT {key} FROM s))"""
    counts = sql.SQL(", ").join(count.format(sql.Identifier(name)) for name in columns)
    rows, differing = next(splice.run(query, most=_SAMPLE_ROWS, counts=counts))
    return columns[np.argmax(differing)] if max(differing) * 2 > rows else None


def write_directly(
    splice: Splice, batches: Iterator[pa.RecordBatch], marker: str, written: sql.Composable
) -> Generator[Written, None, None]:
    """Replace each open row whose marker differs, and note its key and hash in `written`."""
    history, narrow = splice.history, [HASH, LINE, KEY, marker]
    connection, markers = history.connection, history.work_table("markers")
    create = """DROP TABLE IF EXISTS {markers};
                CREATE TABLE {markers} AS SELECT {narrow} FROM {staged} WITH NO DATA"""
    splice.run(create, markers=markers, narrow=names(narrow))
    times = {"ValidFrom": splice.start, "ModifiedDate": splice.loaded_at}
    types = history.columns() | {UNRELIABLE: "jsonb", KEY: "text"}
    types |= dict.fromkeys(times, SQL_TYPES["timestamptz"])

    def encode(batch: pa.RecordBatch) -> _Encoded:
        # A column of jsonb would rule out the binary format.
        unused = [UNRELIABLE] * (batch[UNRELIABLE].null_count == len(batch))
        values = batch.drop_columns([HASH, LINE, *unused])
        columns = [*values.schema.names, *times]
        arrays = [*values.columns, *(pa.repeat(time, len(batch)) for time in times.values())]
        rows = binary_rows(arrays, [types[name] for name in columns])
        rows = text_rows(arrays) if rows is None else rows
        return _Encoded(batch, columns, rows, text_rows(batch.select(narrow).columns))

    # From here on another thread parses, and cannot use the memory that this one has freed.
    pa.default_memory_pool().release_unused()
    # The server has the most to do, so it must never wait for a batch to be encoded.
    with closing(prefetch(map(encode, batches))) as ahead:
        for batch, columns, rows, narrow_rows in ahead:
            copy_bytes(connection, markers, [bytes_of(narrow_rows)], False)
            closed = splice.close_differing(markers, marker, written)
            is_changed = np.isin(batch[LINE].to_numpy(), closed)
            if not is_changed.all():
                rows = rows.filter(is_changed)
            place = sql.SQL("{} ({})").format(history.table, names(columns))
            added = copy_bytes(connection, place, [bytes_of(rows)], rows.type == pa.binary())
            unreliable = len(rows) - batch[UNRELIABLE].filter(is_changed).null_count
            yield Written(len(rows), unreliable, added - len(closed), batch.filter(~is_changed))
