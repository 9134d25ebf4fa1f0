"""Reads slices of a staging table into a temporary file of Arrow batches, in one scan.

The server packs each column of a range of pages into one value. That spares Python the cost per
row, which is most of what a COPY would take.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
from dds_pipelines.gateways.refresh.spill_file import SpillFile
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
_SESSION = """
    SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL work_mem = '64MB';
    SET LOCAL enable_sort = off; SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off
"""


def arrow_type(column: CopiedColumn) -> pa.DataType:
    """The type of the column's values in Arrow and in Parquet."""
    if column.kind == "numeric":
        return pa.decimal128(column.size, column.scale)
    if column.kind in _FIXED:
        return _FIXED[column.kind][2]
    return pa.string() if column.kind == TEXT else pa.binary()


class StagedRows:
    """The rows of some slices of one table. Threads may fill it, and then read it, side by side."""

    def __init__(self, table: CopiedTable, folder: Path, *, holds_nan: bool) -> None:
        self.table, self._holds_nan = table, holds_nan
        self.schema = pa.schema([(column.name, arrow_type(column)) for column in table.columns])
        self._file = SpillFile(folder)
        self._places: defaultdict[TenantYear, list[tuple[int, int, int]]] = defaultdict(list)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._file.close()

    def batches(self, key: TenantYear) -> Iterator[pa.RecordBatch]:
        for _, start, size in sorted(self._places[key]):
            data = pa.py_buffer(b"".join(part for part, _ in self._file.chunks([(start, size, 0)])))
            yield pa.ipc.read_record_batch(data, self.schema)

    def scans(
        self, target: Connection, name: str, keys: Collection[TenantYear]
    ) -> list[Callable[[Connection], None]]:
        """The steps that read the slices, each on any connection that has `target`'s snapshot."""
        [(pages, has_long_values)] = target.execute(
            """SELECT pg_relation_size(oid) / current_setting('block_size')::integer,
                pg_relation_size(reltoastrelid) > 0 FROM pg_class WHERE oid = %s::regclass""",
            [name],
        )
        start, end = self._query(name, keys, has_long_values)

        def scan(page: int) -> Callable[[Connection], None]:
            query = f"{start} ctid >= '({page},0)' AND ctid < '({page + _PAGES},0)' {end}"
            return lambda connection: self._scan(connection, query, page)

        return list(map(scan, range(0, pages, _PAGES)))

    def _query(
        self, name: str, keys: Collection[TenantYear], has_long_values: bool
    ) -> tuple[str, str]:
        """The text before and after the condition on the pages."""
        columns, names = self.table.columns, self.schema.names
        tenant = TENANT if TENANT in names else "NULL::text"
        year = FISCAL_YEAR if FISCAL_YEAR in names else "NULL::integer"
        holds = any_key(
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
            f"{tenant}, {year}, {_joined('tidsend(ctid)')}",
            f"ARRAY[{', '.join(nulls)}]::bytea[]",
            f"ARRAY[{', '.join(map(_joined, lengths))}]::bytea[]",
            *map(_packed, sent),
        ]
        return (
            f"""SELECT {", ".join(fields)} FROM (
                SELECT ctid, *, {part if long else 0} AS "dds part" FROM {name}
                WHERE {quote(SOURCE_ID)} = {self.table.source_id} AND {holds} AND""",
            ') rows GROUP BY 1, 2, "dds part"',
        )

    def _scan(self, connection: Connection, query: str, page: int) -> None:
        connection.execute(_SESSION)
        for tenant, year, *packed in connection.cursor(binary=True).stream(query):
            key = TenantYear(tenant, year)
            data = self._batch(key, *packed).serialize()
            with self._lock:
                self._places[key].append((page, self._file.append(data), data.size))

    def _batch(
        self, key: TenantYear, ids: bytes, nulls: list[Any], lengths: list[Any], *values: Any
    ) -> pa.RecordBatch:
        rows, arrays = _row_numbers(ids), []
        own = {SOURCE_ID: self.table.source_id, TENANT: key.tenant, FISCAL_YEAR: key.year}
        sent, sizes = zip(values, nulls, strict=True), iter(lengths)
        for column in self.table.columns:
            if column.name in own:
                arrays.append(_repeated(own[column.name], len(rows), arrow_type(column)))
                continue
            (data, absent), cuts = next(sent), next(sizes) if column.kind == "bytea" else None
            if data is None:
                arrays.append(pa.nulls(len(rows), arrow_type(column)))
                continue
            array = self._unpacked(column, data, cuts)
            if absent:
                present = ~np.isin(rows, _row_numbers(absent))
                places = pa.py_buffer(np.cumsum(present, dtype=np.int32) - present)
                buffers = [mask_of(present).buffers()[1], places]
                array = array.take(pa.Array.from_buffers(pa.int32(), len(rows), buffers))
            arrays.append(array)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _unpacked(self, column: CopiedColumn, data: bytes, lengths: bytes | None) -> pa.Array:
        """The values that are not NULL."""
        if lengths is not None:
            cuts = np.concatenate([[0], np.cumsum(np.frombuffer(lengths, ">i4"))])
            return from_offsets(data, cuts.astype(np.int32), pa.binary())
        if column.kind == TEXT:
            return _split(data, b"\0")
        if column.kind == "numeric":
            return _decimals(_split(data, b","), column)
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
        is_lost = code.startswith(">f") and not (self._holds_nan or np.isfinite(values).all())
        if is_lost or (column.kind == TIME and values.max() >= _DAY):
            raise Misfit
        return _array(kind, values)


def _joined(value: str, separator: str = "''") -> str:
    return f"string_agg({value}, {separator})"


def _bytes(column: CopiedColumn) -> str:
    return quote(column.name) + ("::text" if column.kind == TEXT else "")


def _packed(column: CopiedColumn) -> str:
    """The aggregate that packs the column's values, apart from NULL."""
    name = quote(column.name)
    if column.kind in _FIXED:
        return _joined(f"{_FIXED[column.kind][0]}({name})")
    if column.kind == "numeric":
        return "textsend({})".format(_joined(f"{name}::text", "','"))
    if column.kind == TEXT:
        # No text holds a NUL.
        return _joined(f"textsend({name}::text)", "decode('00', 'hex')")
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


def _decimals(text: pa.Array, column: CopiedColumn) -> pa.Array:
    # Arrow lets a number wrap around that has too many digits, or gets them from the scale.
    if pc.max(pc.binary_length(text)).as_py() > MOST_DIGITS - column.scale:
        text = pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0*$", r"\1")
        too_long = rf"^-?[1-9]\d{{{MOST_DIGITS - column.scale}}}|\.\d{{{column.scale + 1}}}"
        if pc.match_substring_regex(text, too_long).true_count:
            raise Misfit
    try:
        return text.cast(arrow_type(column))
    except pa.ArrowInvalid:
        raise Misfit from None
