"""Arrow batches into a PostgreSQL table, by COPY."""

from binascii import hexlify
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from itertools import chain, groupby
from typing import Any, cast

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import sql
from psycopg.waiting import Wait

from dds_pipelines.storage.binary_rows import BINARY_HEADER, BINARY_TRAILER, binary_rows
from dds_pipelines.storage.connections import Connection
from dds_pipelines.tabular.arrays import bytes_of, single
from dds_pipelines.tabular.cells import as_text

_SEND_BYTES = 128 * 1024
_PIECES_AHEAD = 2
_ESCAPES = {b"\\": rb"\\", b"\t": rb"\t", b"\n": rb"\n", b"\r": rb"\r"}


def copy_batches(
    connection: Connection,
    table: sql.Composable,
    batches: Iterable[pa.RecordBatch | pa.Table],
    columns: Sequence[str] | None = None,
    sql_types: Sequence[str] | None = None,
) -> int:
    """Append the batches, and return the number of rows that the server took.

    Columns go by position into `columns`, by default the names of the first batch. Text may
    fill a column of any type. `batches` runs in the calling thread, and must not use `connection`.

    With the columns' `sql_types`, batches go in the binary format where they can. That may take
    more than one COPY, so it belongs in a transaction.
    """
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return 0
    names = sql.SQL(", ").join(map(sql.Identifier, columns or first.schema.names))
    encoded = (_encoded(batch, sql_types) for batch in chain([first], batches))
    count = 0
    for is_binary, stretch in groupby(encoded, lambda rows: rows.type == pa.binary()):
        place = sql.SQL("{} ({})").format(table, names)
        count += copy_bytes(connection, place, map(bytes_of, stretch), is_binary)
    return count


def _encoded(batch: pa.RecordBatch | pa.Table, sql_types: Sequence[str] | None) -> pa.Array:
    arrays = list(map(single, batch.columns))
    rows = binary_rows(arrays, sql_types) if sql_types and len(batch) else None
    return text_rows(arrays) if rows is None else rows


def copy_bytes(
    connection: Connection, place: sql.Composable, pieces: Iterable[Any], is_binary: bool
) -> int:
    """Append rows in one of COPY's formats to a table and its columns, and return their number."""
    statement = sql.SQL("COPY {} FROM STDIN" + " (FORMAT binary)" * is_binary).format(place)
    is_at_hand = isinstance(pieces, list)
    if is_binary:
        pieces = chain([BINARY_HEADER], pieces, [BINARY_TRAILER])
    with connection.cursor() as cursor:
        with cursor.copy(statement) as copy, ThreadPoolExecutor(1, "copy") as sender:
            sending: deque[Future[None]] = deque()
            for data in pieces:
                if is_at_hand:
                    send(copy, data)
                    continue
                # The server works on earlier pieces while the next one is read and parsed.
                sending.append(sender.submit(send, copy, data))
                if len(sending) > _PIECES_AHEAD:
                    sending.popleft().result()
            for sent in sending:
                sent.result()
        return cursor.rowcount


def text_rows(columns: Sequence[pa.Array]) -> pa.Array:
    """Each row in COPY's text format, with its line feed. The server reads it faster than CSV."""
    *fields, last = map(_field, columns)
    nulls = {"null_handling": "replace", "null_replacement": r"\N"}
    last = pc.binary_join_element_wise(last, "", "\n", **nulls)
    return pc.binary_join_element_wise(*fields, last, "\t", **nulls)


def text_row_in_pieces(columns: Sequence[pa.Array]) -> Iterator[bytes]:
    """The same for a single row that is too large to copy."""
    for number, values in enumerate(columns, 1):
        if values.null_count:
            yield rb"\N"
        elif values.type == pa.binary():
            yield rb"\\x"
            yield from map(hexlify, _pieces(values))
        elif values.type == pa.string():
            for piece in _pieces(values):
                yield reduce(lambda raw, pair: raw.replace(*pair), _ESCAPES.items(), piece)
        else:
            yield from _pieces(_field(values))
        yield b"\t" if number < len(columns) else b"\n"


def _pieces(values: pa.Array) -> Iterator[bytes]:
    data = bytes_of(values)
    return (data[at : at + _SEND_BYTES].to_pybytes() for at in range(0, len(data), _SEND_BYTES))


def _field(values: pa.Array) -> pa.Array:
    text = single(_writable(values)).cast(pa.string())
    if not pa.types.is_primitive(values.type):
        raw = bytes_of(text).to_pybytes()
        for sign, escape in _ESCAPES.items():
            if sign in raw:
                text = pc.replace_substring(text, sign, escape)
    return text


def _writable(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    kind = values.type
    if pa.types.is_timestamp(kind) and kind.tz:
        # Arrow formats a time with a zone twenty times slower than one without.
        in_utc = values.cast(pa.timestamp(kind.unit)).cast(pa.string())
        return pc.binary_join_element_wise(in_utc, "", "Z")
    return values if kind == pa.string() or pa.types.is_primitive(kind) else as_text(values)


def send(copy: psycopg.Copy, data: Any) -> None:
    """Write bytes to a COPY, and wait until they have left this process."""
    connection, view = cast(Connection, copy.connection), memoryview(data).cast("B")
    for start in range(0, len(view), _SEND_BYTES):
        copy.write(view[start : start + _SEND_BYTES])
        # Left alone, libpq would hold in memory all that a slower server has not yet taken.
        while connection.pgconn.flush():
            connection.await_socket(Wait.RW)
