"""Reads slices of a staging table as Arrow batches, in one scan.

The server packs each column of a range of pages into one value. That spares Python the cost per
row, which is most of what a COPY would take.
"""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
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
from dds_pipelines.gateways.staging.names import (
    FISCAL_YEAR,
    SOURCE_ID,
    TENANT,
    any_key,
    literal,
    one_of,
    quote,
)
from dds_pipelines.storage.connections import Connection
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
# Once it has freed 16 MB in one piece, glibc keeps the memory of one scan for the next.
_SESSION = """
    SELECT length(repeat(repeat('x', 4096), 4096));
    SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL work_mem = '64MB';
    SET LOCAL enable_sort = off; SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off
"""


class _HoldsSeparator(Exception):
    """A text holds the sign that stands between texts."""


def release_memory() -> None:
    """Hand back what the last step has freed, which the next one's threads would not reuse."""
    gc.collect()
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
        self.table, self._destination, self._separator = table, destination, _SEPARATOR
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
    ) -> list[Callable[[Connection], None]]:
        """The steps that read those slices, or all, on connections with `target`'s snapshot."""
        [(pages, has_long_values)] = target.execute(
            """SELECT pg_relation_size(oid) / current_setting('block_size')::integer,
                pg_relation_size(reltoastrelid) > 0 FROM pg_class WHERE oid = %s::regclass""",
            [name],
        )
        queries = {s: self._query(name, keys, has_long_values, s) for s in (_SEPARATOR, _NUL)}

        return [partial(self._scan, queries, page) for page in range(0, pages, _PAGES)]

    def _query(
        self,
        name: str,
        keys: Collection[TenantYear] | None,
        has_long_values: bool,
        separator: bytes,
    ) -> tuple[str, str]:
        """The text before and after the condition on the pages."""
        columns, names = self.table.columns, self.schema.names
        tenant = TENANT if TENANT in names else "NULL::text"
        year = FISCAL_YEAR if FISCAL_YEAR in names else "NULL::integer"
        holds = keys and any_key(
            keys,
            lambda tenants: one_of(tenant, tenants, literal),
            lambda number: f"{year} IS NULL" if number is None else f"{year} = {number}",
        )
        sent = [c for c in columns if c.name not in (SOURCE_ID, TENANT, FISCAL_YEAR)]
        # A page may point to gigabytes of long values, so those are sent in several parts.
        long = [_bytes(c) for c in sent if c.kind in (TEXT, "bytea") and has_long_values]
        size = " + ".join(f"coalesce(octet_length({value}), 0)::bigint" for value in long)
        part = f"sum({size}) OVER (ROWS UNBOUNDED PRECEDING)::bigint / {_LONG_VALUE_BYTES}"
        nulls = (f"{_joined('tidsend(ctid)')} FILTER (WHERE {quote(c.name)} IS NULL)" for c in sent)
        lengths = (f"int4send(length({quote(c.name)}))" for c in sent if c.kind == "bytea")
        fields = [
            f"{tenant}, {year}, {quote('dds part')}, {_joined('tidsend(ctid)')}",
            f"ARRAY[{', '.join(nulls)}]::bytea[]",
            f"ARRAY[{', '.join(map(_joined, lengths))}]::bytea[]",
            *(_packed(column, separator) for column in sent),
        ]
        return (
            f"""SELECT {", ".join(fields)} FROM (
                SELECT ctid, *, {part if long else 0} AS "dds part" FROM {name}
                WHERE {quote(SOURCE_ID)} = {self.table.source_id} AND {holds or "true"} AND""",
            ") rows GROUP BY 1, 2, 3",
        )

    def _scan(
        self, queries: Mapping[bytes, tuple[str, str]], page: int, connection: Connection
    ) -> None:
        if connection not in self._prepared:
            connection.execute(_SESSION)
            self._prepared.add(connection)
        done, fault = set[Any](), None
        for separator in dict.fromkeys([self._separator, _NUL]):
            start, end = queries[separator]
            query = f"{start} ctid >= '({page},0)' AND ctid < '({page + _PAGES},0)' {end}"
            fault = None
            # Left unfinished, the query would be cancelled, and its transaction with it.
            for tenant, year, part, *packed in connection.cursor(binary=True).stream(query):
                if not fault and (tenant, year, part) not in done:
                    try:
                        key = TenantYear(tenant, year)
                        self._buffer.add(key, self._batch(key, separator, *packed))
                        done.add((tenant, year, part))
                    except (Misfit, _HoldsSeparator) as error:
                        fault = error
            if not isinstance(fault, _HoldsSeparator):
                break
            self._separator = _NUL
        if fault:
            raise fault

    def _batch(
        self,
        key: TenantYear,
        separator: bytes,
        ids: bytes,
        nulls: list[Any],
        lengths: list[Any],
        *values: Any,
    ) -> pa.RecordBatch:
        rows, arrays = _row_numbers(ids), []
        order = rows.argsort(kind="stable")
        own = {SOURCE_ID: self.table.source_id, TENANT: key.tenant, FISCAL_YEAR: key.year}
        sent, sizes = zip(values, nulls, strict=True), iter(lengths)
        for column, kind in zip(self.table.columns, self.schema.types, strict=True):
            if column.name in own:
                arrays.append(_repeated(own[column.name], len(rows), kind))
                continue
            (data, absent), cuts = next(sent), next(sizes) if column.kind == "bytea" else None
            if data is None:
                arrays.append(pa.nulls(len(rows), kind))
                continue
            array, gaps = self._unpacked(column, data, cuts, separator), _row_numbers(absent or b"")
            if len(array) + len(gaps) != len(rows):
                raise _HoldsSeparator if column.kind == TEXT else Misfit
            if absent:
                present = np.ones(len(rows), bool)
                present[order[rows.searchsorted(gaps, sorter=order)]] = False
                places = pa.py_buffer(np.cumsum(present, dtype=np.int32) - present)
                buffers = [mask_of(present).buffers()[1], places]
                array = array.take(pa.Array.from_buffers(pa.int32(), len(rows), buffers))
            arrays.append(array)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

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


def _joined(value: str, separator: str = "''") -> str:
    return f"string_agg({value}, {separator})"


def _bytes(column: CopiedColumn) -> str:
    return quote(column.name) + ("::text" if column.kind == TEXT else "")


def _packed(column: CopiedColumn, separator: bytes) -> str:
    """The aggregate that packs the column's values, apart from NULL."""
    name = quote(column.name)
    if column.kind in _FIXED:
        return _joined(f"{_FIXED[column.kind][0]}({name})")
    if column.kind == "numeric":
        return _joined(f"numeric_send({name})", f"int2send(({_BETWEEN_NUMBERS})::smallint)")
    if column.kind == TEXT and separator == _NUL:
        return _joined(f"textsend({name}::text)", "decode('00', 'hex')")
    if column.kind == TEXT:
        return f"textsend({_joined(f'{name}::text', f'chr({ord(separator)})')})"
    return _joined(name)


def _row_numbers(ids: bytes) -> Any:
    places = np.frombuffer(ids, ">u4,>u2")
    return places["f0"].astype(np.int64) << 16 | places["f1"]


def _array(kind: pa.DataType, values: Any) -> pa.Array:
    # pa.array would load pandas, which takes longer than a small copy.
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values.view(np.uint8))])


def _repeated(value: str | int | None, count: int, kind: pa.DataType) -> pa.Array:
    if value is None:
        return pa.nulls(count, kind)
    if isinstance(value, int):
        return _array(kind, np.full(count, value, np.int32))
    data = value.encode()
    return from_offsets(data * count, np.arange(count + 1, dtype=np.int32) * len(data))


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
