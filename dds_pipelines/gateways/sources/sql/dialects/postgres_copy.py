"""The rows of a query in PostgreSQL's binary COPY format, in blocks."""

import selectors
import time
from collections.abc import Generator, Iterator

import psycopg
from psycopg import pq

from dds_pipelines.storage.binary_rows import BINARY_HEADER, BINARY_TRAILER
from dds_pipelines.storage.connections import Connection

_BLOCK_BYTES, _RECEIVE_BYTES = 2 * 2**20, 2**18
_GATHER_SECONDS = 0.0005


def binary_rows(
    connection: Connection, select: str
) -> Generator[tuple[bytearray, list[int]], None, None]:
    """Whole rows and their lengths, without the format's header and trailer.

    A block is valid until the next one is asked for.
    """
    is_first = True
    for data, lengths in _messages(connection, select):
        if is_first:
            del data[: len(BINARY_HEADER)]
            lengths[0] -= len(BINARY_HEADER)
            is_first = False
        # The trailer is a message of its own, shorter than any row.
        if lengths[-1] == len(BINARY_TRAILER):
            lengths.pop()
        if lengths:
            yield data, lengths


def _messages(connection: Connection, select: str) -> Iterator[tuple[bytearray, list[int]]]:
    server, statement = connection.pgconn, f"COPY ({select}) TO STDOUT (FORMAT binary)"
    take = server.get_copy_data
    data, lengths, most_at_once = bytearray(), list[int](), 0
    with connection.cursor().copy(statement), selectors.DefaultSelector() as selector:
        selector.register(server.socket, selectors.EVENT_READ)
        while True:
            # libpq hands out one row at a time. This loop takes 0.2 µs a row, which is a fifth
            # of psycopg's own and less than half of what itertools needs.
            size = len(data)
            length, row = take(1)
            while length > 0:
                data += row
                lengths.append(length)
                length, row = take(1)
            if length < 0:
                break
            most_at_once = max(most_at_once, len(data) - size)
            if len(data) >= _BLOCK_BYTES:
                yield data, lengths
                # The caller's variable would keep a large row while the next one arrives.
                data.clear()
                data, lengths = bytearray(), []
            _receive(connection, selector)
            # libpq's buffer starts at 16 KB, and grows only if it is asked for more while full.
            if most_at_once < _RECEIVE_BYTES:
                server.consume_input()
        _raise_if_failed(connection)
    if lengths:
        yield data, lengths


def _receive(connection: Connection, selector: selectors.BaseSelector) -> None:
    """The server sends 8 KB at a time. Being woken for each costs both sides more than the rows."""
    if not selector.select(0):
        time.sleep(_GATHER_SECONDS)
    connection.await_socket()


def _raise_if_failed(connection: Connection) -> None:
    server, results = connection.pgconn, []
    while True:
        while server.is_busy():
            connection.await_socket()
        if (result := server.get_result()) is None:
            break
        results.append(result)
    for result in results:
        if result.status != pq.ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(result)
