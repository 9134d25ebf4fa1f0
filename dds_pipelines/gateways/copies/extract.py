"""Reads slices of a staging table as Arrow batches, in one scan.

The server packs each column of a range of pages into one value. That spares Python the cost per
row, which is most of what a COPY would take.
"""

import gc
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa

from dds_pipelines.core.allocation import reuse_freed_memory
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.copies.columns import (
    INSTANT,
    MOST_DIGITS,
    TEXT,
    TIME,
    TIMESTAMP,
    CopiedColumn,
    CopiedTable,
    Misfit,
)
from dds_pipelines.gateways.copies.destination import CopyDestination
from dds_pipelines.gateways.copies.slice_buffer import SliceBuffer
from dds_pipelines.gateways.refresh.routing import rows_by_slice
from dds_pipelines.gateways.staging.names import (
    FISCAL_YEAR,
    SOURCE_ID,
    TENANT,
    any_key,
    literal,
    one_of,
    quote,
)
from dds_pipelines.storage.connections import KEEP_FREED_MEMORY, Connection
from dds_pipelines.tabular.arrays import from_offsets, mask_of

_PAGES, _LONG_VALUE_BYTES = 256, 4 * 2**20
# Between texts. Where one holds this sign, NUL takes its place, which costs the server more.
_SEPARATOR, _NUL = b"\x1f", b"\0"
# A word that no decimal of a usable size holds.
_BETWEEN_NUMBERS = -(2**15)
_DAY = 86_400_000_000
# From 1970 to PostgreSQL's year 2000, and from there to the years 1 and 10000.
_EPOCH_DAYS, _FIRST_DAY, _END_DAY = 10_957, -730_119, 2_921_940
# For each type of fixed width: its send function, what that sends, and the type in Arrow.
_FIXED = {
    "smallint": ("int2send", ">i2", pa.int16()),
    "integer": ("int4send", ">i4", pa.int32()),
    "bigint": ("int8send", ">i8", pa.int64()),
    "real": ("float4send", ">f4", pa.float32()),
    "double precision": ("float8send", ">f8", pa.float64()),
    "boolean": ("boolsend", "u1", pa.bool_()),
    "uuid": ("uuid_send", "V16", pa.uuid()),
    "date": ("date_send", ">i4", pa.date32()),
    TIME: ("time_send", ">i8", pa.time64("us")),
    TIMESTAMP: ("timestamp_send", ">i8", pa.timestamp("us")),
    INSTANT: ("timestamptz_send", ">i8", pa.timestamp("us", "UTC")),
}
_SESSION = f"""
    {KEEP_FREED_MEMORY};
    SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL work_mem = '64MB';
    SET LOCAL enable_sort = off; SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off
"""


class _Miscounted(Exception):
    """Its columns came with another number of values than there are rows."""


@dataclass(frozen=True)
class _Packing:
    """The cheapest way to pack that has been enough for the rows so far."""

    # The columns for which the server tells which rows are NULL.
    nullable: frozenset[str] = frozenset()
    separator: bytes = _SEPARATOR

    def widened(self, miscounted: Collection[str]) -> "_Packing":
        if not self.nullable.issuperset(miscounted):
            return replace(self, nullable=self.nullable.union(miscounted))
        if self.separator == _NUL:
            raise Misfit
        return replace(self, separator=_NUL)


def release_memory() -> None:
    """Hand back what the last step has freed, which the next one's threads would not reuse."""
    # Only the young objects: a walk through all of Dagster's would delay every table.
    gc.collect(1)
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()


def arrow_type(column: CopiedColumn) -> pa.DataType:
    """The type of the column's values in Arrow and in Parquet."""
    if column.kind == "numeric":
        return pa.decimal128(column.size, column.scale)
    if column.kind in _FIXED:
        return _FIXED[column.kind][2]
    return pa.string() if column.kind == TEXT else pa.binary()


class StagedRows:
    """The rows of some slices of one table. Threads may fill it, and then read it, side by side."""

    def __init__(self, table: CopiedTable, folder: Path, destination: CopyDestination) -> None:
        release_memory()
        # Arrow's own allocator hands each batch's memory back, and holds more for each thread.
        pa.set_memory_pool(pa.system_memory_pool())
        reuse_freed_memory()
        self.table, self._destination, self._packing = table, destination, _Packing()
        self._sent = [column for column in table.columns if column.name != SOURCE_ID]
        self.schema = pa.schema([(column.name, arrow_type(column)) for column in table.columns])
        self._buffer = SliceBuffer(folder, partial(destination.write_ahead, table))
        self._prepared: set[Connection] = set()

    def close(self) -> None:
        self._buffer.close()
        self._destination.drop_drafts()

    def batches(self, key: TenantYear) -> Iterator[pa.RecordBatch]:
        """The rows that the destination has not written ahead."""
        return self._buffer.batches(key, self.schema)

    def scans(
        self, target: Connection, name: str, keys: Collection[TenantYear] | None
    ) -> list[Callable[[SimpleQueue[Connection]], None]]:
        """The steps that read those slices, or all. They borrow connections to this snapshot."""
        [(pages, has_long_values)] = target.execute(
            """SELECT pg_relation_size(oid) / current_setting('block_size')::integer,
                pg_relation_size(reltoastrelid) > 0 FROM pg_class WHERE oid = %s::regclass""",
            [name],
        )
        rows = self._rows(name, keys, has_long_values)
        return [partial(self._scan, *rows, page) for page in range(0, pages, _PAGES)]

    def _rows(
        self, name: str, keys: Collection[TenantYear] | None, has_long_values: bool
    ) -> tuple[str, str]:
        """A query's text from FROM on: before and after the condition on the pages."""
        tenant = TENANT if TENANT in self.schema.names else "NULL::text"
        year = FISCAL_YEAR if FISCAL_YEAR in self.schema.names else "NULL::integer"
        holds = keys and any_key(
            keys,
            lambda tenants: one_of(tenant, tenants, literal),
            lambda number: f"{year} IS NULL" if number is None else f"{year} = {number}",
        )
        rows = f"FROM {name} WHERE {quote(SOURCE_ID)} = {self.table.source_id}"
        rows += f" AND {holds or 'true'} AND"
        if not has_long_values:
            return rows, ""
        # A page may point to gigabytes of long values, so those are sent in several parts.
        long = (_bytes(c) for c in self._sent if c.kind in (TEXT, "bytea"))
        size = " + ".join(f"coalesce(octet_length({value}), 0)::bigint" for value in long) or "0"
        part = f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING)::bigint / {_LONG_VALUE_BYTES}"
        return f'FROM (SELECT *, {part} AS "dds part" {rows}', ') rows GROUP BY "dds part"'

    def _scan(self, start: str, end: str, page: int, idle: SimpleQueue[Connection]) -> None:
        rows = f"{start} ctid >= '({page},0)' AND ctid < '({page + _PAGES},0)' {end}"
        packing, done = self._packing, set[int]()
        while True:
            fault = None
            fields = ", ".join(field for c in self._sent for field in _fields(c, packing))
            query = f"""SELECT {'"dds part"' if end else 0}, count(*), {fields} {rows}"""
            with closing(self._parts(idle, query, is_long=bool(end))) as parts:
                # Left unfinished, the query would be cancelled, and its transaction with it.
                for part, count, *packed in parts:
                    if count and not fault and part not in done:
                        try:
                            self._add(self._batch(count, packing, iter(packed)))
                            done.add(part)
                        except (Misfit, _Miscounted) as error:
                            fault = error
            if not fault:
                return
            if isinstance(fault, Misfit):
                raise fault
            self._packing = packing = packing.widened(fault.args)

    def _parts(
        self, idle: SimpleQueue[Connection], query: str, *, is_long: bool
    ) -> Generator[tuple[Any, ...], None, None]:
        """A short answer frees its connection at once, so that the server need not wait for us."""
        connection = idle.get()
        try:
            if connection not in self._prepared:
                connection.execute(_SESSION)
                self._prepared.add(connection)
            parts = connection.cursor(binary=True).stream(query)
            if is_long:
                yield from parts
            rest = list(parts)
        finally:
            idle.put(connection)
        yield from rest

    def _add(self, batch: pa.RecordBatch) -> None:
        tenants, years = (
            batch[name] if name in self.schema.names else pa.nulls(len(batch), pa.int32())
            for name in (TENANT, FISCAL_YEAR)
        )
        for key, rows in rows_by_slice(tenants, years):
            self._buffer.add(key, batch if len(rows) == len(batch) else batch.take(rows))

    def _batch(self, count: int, packing: _Packing, fields: Iterator[Any]) -> pa.RecordBatch:
        source_ids = np.full(count, self.table.source_id, np.int32)
        arrays, miscounted = {SOURCE_ID: _array(pa.int32(), source_ids)}, []
        for column in self._sent:
            data, lengths = next(fields), next(fields) if column.kind == "bytea" else None
            flags = next(fields) if column.name in packing.nullable else None
            if data is None:
                arrays[column.name] = pa.nulls(count, arrow_type(column))
                continue
            array = self._unpacked(column, data, lengths, packing.separator)
            if len(array) != (flags.count(b"1") if flags else count):
                miscounted.append(column.name)
            elif flags and len(array) < count:
                present = np.frombuffer(flags, np.uint8) == ord("1")
                places = pa.py_buffer(np.cumsum(present, dtype=np.int32) - present)
                buffers = [mask_of(present).buffers()[1], places]
                array = array.take(pa.Array.from_buffers(pa.int32(), count, buffers))
            arrays[column.name] = array
        if miscounted:
            raise _Miscounted(*miscounted)
        return pa.RecordBatch.from_arrays([*map(arrays.get, self.schema.names)], schema=self.schema)

    def _unpacked(
        self, column: CopiedColumn, data: bytes, lengths: bytes | None, separator: bytes
    ) -> pa.Array:
        """The values that are not NULL."""
        if lengths is not None:
            cuts = np.concatenate([[0], np.cumsum(np.frombuffer(lengths, ">i4"))])
            return from_offsets(data, cuts.astype(np.int32), pa.binary())
        if column.kind == TEXT:
            return _split(data, separator)
        if column.kind == "numeric":
            return _decimals(data, column)
        _, code, kind = _FIXED[column.kind]
        values = np.frombuffer(data, code).astype(code.lstrip(">"))
        if column.kind == "boolean":
            return mask_of(values > 0)
        if column.kind == "uuid":
            return _array(pa.binary(16), values).cast(kind)
        if column.kind in ("date", TIMESTAMP, INSTANT):
            unit = 1 if column.kind == "date" else _DAY
            if values.min() < _FIRST_DAY * unit or values.max() >= _END_DAY * unit:
                raise Misfit
            values += _EPOCH_DAYS * unit
        is_lost = code.startswith(">f") and not (
            self._destination.holds_nan or np.isfinite(values).all()
        )
        if is_lost or (column.kind == TIME and values.max() >= _DAY):
            raise Misfit
        return _array(kind, values)


def _joined(value: str, separator: str = "NULL") -> str:
    return f"string_agg({value}, {separator})"


def _bytes(column: CopiedColumn) -> str:
    return quote(column.name) + ("::text" if column.kind == TEXT else "")


def _fields(column: CopiedColumn, packing: _Packing) -> Iterator[str]:
    """The aggregates for the column's values without NULL, their lengths, and their rows."""
    name, is_nullable = quote(column.name), column.name in packing.nullable
    if column.kind in _FIXED:
        yield _joined(f"{_FIXED[column.kind][0]}({name})")
    elif column.kind == "numeric":
        yield _joined(f"numeric_send({name})", f"int2send(({_BETWEEN_NUMBERS})::smallint)")
    elif column.kind == "bytea":
        yield from map(_joined, (name, f"int4send(length({name}))"))
    else:
        is_nul = packing.separator == _NUL
        text = f"textsend({name}::text)" if is_nul else f"{name}::text"
        separator = "decode('00', 'hex')" if is_nul else f"chr({ord(packing.separator)})"
        # An unexpected NULL counts twice, or it could make up for a text that holds the separator.
        joined = _joined(text if is_nullable else f"coalesce({text}, {separator})", separator)
        yield joined if is_nul else f"textsend({joined})"
    if is_nullable:
        yield _joined(f"CASE WHEN {name} IS NULL THEN '0'::bytea ELSE '1' END")


def _array(kind: pa.DataType, values: Any) -> pa.Array:
    # pa.array would load pandas, which takes longer than a small copy.
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values.view(np.uint8))])


def _split(data: bytes, separator: bytes) -> pa.Array:
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(separator))
    cuts = np.empty(2 * len(ends) + 2, np.int32)
    cuts[0], cuts[1:-1:2], cuts[2:-1:2], cuts[-1] = 0, ends, ends + 1, len(data)
    return from_offsets(data, cuts).take(_array(pa.int64(), np.arange(0, len(cuts), 2)))


def _decimals(data: bytes, column: CopiedColumn) -> pa.Array:
    """Each has 16-bit words: count, first digit's place, sign, scale, digits of base 10,000."""
    words = np.frombuffer(data, ">i2").astype(np.int16)
    starts = np.concatenate([[0], np.flatnonzero(words == _BETWEEN_NUMBERS) + 1])
    count, first, sign = (words[field:].take(starts, mode="clip") for field in range(3))
    last, lowest = first - count + 1, -((column.scale + 3) // 4)
    # NaN and the infinities have the sign's top bit.
    if sign.min() < 0 or last.min() < lowest or 4 * int(first.max()) + column.scale > MOST_DIGITS:
        raise Misfit
    # Sums of 32 bits each, with room for what they carry over.
    parts, units, factor = np.zeros((4, len(starts)), np.int64), starts + first, 1 - (sign >> 13)
    for place in range(int(last.min()), int(first.max()) + 1):
        digits = words.take(units + (4 - place), mode="clip") * ((last <= place) & (place <= first))
        if (exponent := 4 * place + column.scale) < 0:
            digits, rest = np.divmod(digits, 10**-exponent)
            if rest.any():
                raise Misfit
        power = 10 ** max(exponent, 0)
        if int(digits.max()) * power >= 10**MOST_DIGITS:
            raise Misfit
        signed = (digits * factor).astype(np.int64)
        for part in range((power.bit_length() + 31) // 32):
            parts[part] += signed * (power >> 32 * part & 0xFFFFFFFF)
    packed = np.empty((len(starts), 4), np.int32)
    for part in range(4):
        packed[:, part] = parts[part] = parts[part] + (parts[part - 1] >> 32 if part else 0)
    return _array(arrow_type(column), packed)
