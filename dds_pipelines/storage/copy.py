"""Arrow batches into a PostgreSQL table, by COPY."""

import selectors
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from psycopg import sql

from dds_pipelines.storage.connections import Connection
from dds_pipelines.tabular.cells import as_text

_SEND_BYTES = 128 * 1024
_WRITE_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096)


def copy_batches(
    connection: Connection,
    table: sql.Composable,
    batches: Iterable[pa.RecordBatch | pa.Table],
    columns: Sequence[str] | None = None,
) -> int:
    """Append the batches in one COPY, and return the number of rows that the server took.

    Columns go by position into `columns`, by default the names of the first batch. Text may
    fill a column of any type. `batches` runs in the calling thread, and must not use `connection`.
    """
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return 0
    names = sql.SQL(", ").join(map(sql.Identifier, columns or first.schema.names))
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT csv)").format(table, names)
    with connection.cursor() as cursor:
        with cursor.copy(statement) as copy, ThreadPoolExecutor(1, "copy") as sender:
            sending: Future[None] | None = None
            for batch in chain([first], batches):
                data = to_csv(batch)
                if sending:
                    sending.result()
                # The server works on this batch while the next one is read and parsed.
                sending = sender.submit(send, copy, data)
            if sending:
                sending.result()
        return cursor.rowcount


def to_csv(batch: pa.RecordBatch | pa.Table) -> pa.Buffer:
    """COPY's CSV format: all text is quoted, so only NULL is an empty field."""
    arrays = list(map(_writable, batch.columns))
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(arrays, batch.schema.names), sink, _WRITE_OPTIONS)
    return sink.getvalue()


def _writable(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    kind = values.type
    if pa.types.is_timestamp(kind) and kind.tz:
        # Arrow spells a time with a zone twenty times slower than one without.
        in_utc = values.cast(pa.timestamp(kind.unit)).cast(pa.string())
        return pc.binary_join_element_wise(in_utc, "", "Z")
    return values if kind == pa.string() or pa.types.is_primitive(kind) else as_text(values)


def send(copy: psycopg.Copy, data: Any) -> None:
    """Write bytes to a COPY, and wait until they have left this process."""
    server, view = copy.connection.pgconn, memoryview(data).cast("B")
    with selectors.DefaultSelector() as selector:
        selector.register(server.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
        for start in range(0, len(view), _SEND_BYTES):
            copy.write(view[start : start + _SEND_BYTES])
            # Left alone, libpq would hold in memory all that a slower server has not yet taken.
            while server.flush():
                if any(events & selectors.EVENT_READ for _, events in selector.select()):
                    server.consume_input()
