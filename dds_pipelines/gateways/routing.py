"""Sorts rows into the spool by slice, with no Python loop per row."""

import struct
from collections.abc import Sequence
from decimal import MAX_PREC, Context, Decimal, InvalidOperation
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.model import Sum, Table, as_sum
from dds_pipelines.gateways.selection import TenantYear, shared_key
from dds_pipelines.gateways.spool import Layout, TableSpool
from dds_pipelines.storage.copy import to_csv
from dds_pipelines.tabular.arrays import bytes_of, exact_sum, matches, offsets_of, without_nul
from dds_pipelines.tabular.cells import as_text

Numbers = npt.NDArray[Any]

NUL_RULE = "NUL characters were removed"
_EXACT = Context(prec=MAX_PREC, traps=[])
_FEW_ROWS = 300


def spool_binary(spool: TableSpool, layout: Layout, data: bytearray, lengths: list[int]) -> None:
    """`data` is whole rows of PostgreSQL's binary COPY format."""
    offsets = np.concatenate([[0], np.cumsum(np.array(lengths, np.int64))]).astype(np.int32)
    heads = _heads(data, offsets, spool.table).dictionary_encode()
    keys = [_key_in(head, spool.table) for head in heads.dictionary.to_pylist()]
    order, bounds = _grouped(np.frombuffer(heads.indices.buffers()[1], np.int32, len(heads)))
    rows = _binary(data, offsets)
    _add(spool, layout, rows if order is None else rows.take(_arrow(order)), keys, bounds)


def spool_batch(
    spool: TableSpool,
    batch: pa.RecordBatch,
    tenants: pa.Array,
    years: pa.Array,
    summed: Sequence[str],
) -> None:
    """`tenants` and `years` hold a value for each row. The `summed` columns are added up."""
    if not batch.num_rows:
        return
    keys, codes = _distinct_keys(tenants, years)
    order, bounds = _grouped(codes)
    table, names = spool.table, batch.schema.names
    own = [years] * table.by_year + [tenants] * table.by_tenant
    own.append(pa.repeat(spool.source_id, batch.num_rows))
    values = [_storable(spool, name, batch[name]) for name in names]
    whole = pa.record_batch(own + values, [str(n) for n in range(len(own) + len(names))])
    if order is not None:
        whole = whole.take(_arrow(order))
    _add(spool, Layout("csv", tuple(names)), _csv_rows(whole), keys, bounds)
    for name in set(summed) & set(names):
        _add_sums(spool, name, as_text(whole.column(len(own) + names.index(name))), keys, bounds)


def _heads(data: bytearray, offsets: Numbers, table: Table) -> pa.Array:
    """Each row's first bytes: the count of fields, then year and tenant, each after its length."""
    raw, starts = np.frombuffer(data, np.uint8), offsets[:-1]
    ends = starts + 2
    for _ in range(table.by_year + table.by_tenant):
        length = raw[ends[:, None] + np.arange(4, dtype=np.int32)].view(">i4")[:, 0]
        ends = ends + 4 + np.maximum(length, 0)
    cuts = np.empty(2 * len(starts), np.int32)
    cuts[0::2], cuts[1::2] = starts, ends
    return _binary(data, cuts).take(_arrow(np.arange(0, len(cuts), 2)))


def _key_in(head: bytes, table: Table) -> TenantYear:
    at, year, tenant = 2, None, None
    if table.by_year:
        if struct.unpack_from("!i", head, at)[0] >= 0:
            at += 4
            year = struct.unpack_from("!i", head, at)[0]
        at += 4
    if table.by_tenant and struct.unpack_from("!i", head, at)[0] >= 0:
        tenant = head[at + 4 :].decode()
    return shared_key(tenant, year)


def _distinct_keys(tenants: pa.Array, years: pa.Array) -> tuple[list[TenantYear], Numbers]:
    by_tenant, by_year = (pc.dictionary_encode(a, null_encoding="encode") for a in (tenants, years))
    names, numbers = by_tenant.dictionary.to_pylist(), by_year.dictionary.to_pylist()
    pairs = by_tenant.indices.to_numpy().astype(np.int64) * len(numbers)
    distinct = _arrow(pairs + by_year.indices.to_numpy()).dictionary_encode()
    places = (divmod(pair, len(numbers)) for pair in distinct.dictionary.to_pylist())
    return [shared_key(names[t], numbers[y]) for t, y in places], distinct.indices.to_numpy()


def _grouped(codes: Numbers) -> tuple[Numbers | None, list[int]]:
    """An order that puts equal codes together, unless they are, and where each group starts."""
    bounds = [0, *np.cumsum(np.bincount(codes)).tolist()]
    if (np.diff(codes) >= 0).all():
        return None, bounds
    # NumPy sorts 16-bit numbers by radix, which is several times faster.
    small = codes.astype(np.uint16) if len(bounds) <= 2**16 else codes
    return np.argsort(small, kind="stable"), bounds


def _add(
    spool: TableSpool, layout: Layout, rows: pa.Array, keys: list[TenantYear], bounds: list[int]
) -> None:
    at = offsets_of(rows)[bounds].tolist()
    parts = {
        key: (at[n] - at[0], at[n + 1] - at[n], bounds[n + 1] - bounds[n])
        for n, key in enumerate(keys)
    }
    spool.add(layout, bytes_of(rows), parts)


def _binary(data: Any, offsets: Numbers) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _arrow(numbers: Numbers) -> pa.Array:
    # pa.array would wait for pandas to load.
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def _storable(spool: TableSpool, name: str, values: pa.Array) -> pa.Array:
    if values.type != pa.string():
        return values
    values, changed = without_nul(values)
    if changed:
        spool.amended[name, NUL_RULE] += changed
    return values


def _csv_rows(batch: pa.RecordBatch) -> pa.Array:
    data = to_csv(batch)
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw == ord("\n"))
    if len(ends) != batch.num_rows:
        # A line break inside a value has an odd number of quotes before it.
        ends = ends[np.searchsorted(np.flatnonzero(raw == ord('"')), ends) % 2 == 0]
    return _binary(data, np.concatenate([[0], ends + 1]).astype(np.int32))


def _add_sums(
    spool: TableSpool, name: str, text: pa.Array, keys: list[TenantYear], bounds: list[int]
) -> None:
    is_plain = matches(text, r"^-?\d+(\.\d+)?$").true_count == len(text) - text.null_count
    for key, (start, end) in zip(keys, pairwise(bounds), strict=True):
        part, sums = text[start:end], spool.slice(key).sums
        try:
            numbers = [exact_sum(part)] if is_plain and len(part) > _FEW_ROWS else _decimals(part)
            sums[name] = _total(sums.get(name, Decimal(0)), numbers)
        except InvalidOperation:
            message = f'The column "{name}" of {spool.table.name} holds text that is no number.'
            spool.fail(key, BadData(f"{message} Correct the source, or list it under `as_text`."))


def _decimals(text: pa.Array) -> list[Decimal]:
    return [Decimal(value) for value in text.to_pylist() if value is not None]


def _total(start: Sum, numbers: list[Decimal]) -> Sum:
    return as_sum(reduce(_EXACT.add, numbers, Decimal(start)))
