"""Sorts rows into the spill file by slice, with no Python loop per row."""

import struct
from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation
from functools import reduce
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.selection import TenantYear, shared_key
from dds_pipelines.gateways.refresh.spill_file import LARGE_BYTES, SpilledFields, TableSpill
from dds_pipelines.gateways.sources.model import EXACT, Table, TableUnfit, as_sum
from dds_pipelines.gateways.staging.rows import own_columns
from dds_pipelines.storage.binary_rows import binary_array, binary_rows
from dds_pipelines.storage.copy import text_row_in_pieces, text_rows
from dds_pipelines.tabular.arrays import bytes_of, offsets_of, without_nul
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.digits import Digits, Numbers, digits_of

NUL_RULE = "NUL characters were removed"
_BYTES = (pa.string(), pa.binary())


def implausible_year(table: Table, year: int) -> TableUnfit:
    """The error for a number or period that gives a year outside `plausible_years`."""
    first, last = table.spec.plausible_years
    return TableUnfit(
        f'The column "{table.spec.year_source}" of {table.name} gives the year {year}, which is '
        f"not within {first} to {last}. A period must start with a year of four digits, and Unix "
        "time must be declared under `columns`. Choose another column, or widen the table's "
        "`plausible_years`."
    )


def spill_binary(
    spill: TableSpill, layout: SpilledFields, data: bytearray, lengths: list[int]
) -> None:
    """Spill whole rows of PostgreSQL's binary COPY format, each to its slice."""
    offsets = np.concatenate([[0], np.cumsum(np.array(lengths, np.int64))]).astype(np.int32)
    heads = _heads(data, offsets, spill.table).dictionary_encode()
    keys = [_key_in(head, spill.table) for head in heads.dictionary.to_pylist()]
    _add(spill, layout, binary_array(data, offsets), keys, _codes(heads))


def spill_batch(
    spill: TableSpill,
    batch: pa.RecordBatch,
    tenants: pa.Array,
    years: pa.Array,
    summed: Sequence[str],
) -> None:
    """Spill each row to the slice that `tenants` and `years` give it, and add up `summed`."""
    cuts = {0, batch.num_rows}
    if batch.get_total_buffer_size() > LARGE_BYTES:
        sizes = sum(
            np.diff(offsets_of(values)) for values in batch.columns if values.type in _BYTES
        )
        large = np.flatnonzero(sizes > LARGE_BYTES)
        cuts.update(large.tolist(), (large + 1).tolist())
    for run in starmap(slice, pairwise(sorted(cuts))):
        _spill_run(spill, batch[run], tenants[run], years[run], summed)


def _spill_run(
    spill: TableSpill,
    batch: pa.RecordBatch,
    tenants: pa.Array,
    years: pa.Array,
    summed: Sequence[str],
) -> None:
    keys, codes = _distinct_keys(tenants, years)
    table, names = spill.table, tuple(batch.schema.names)
    own = [years] * table.by_year + [tenants] * table.by_tenant
    own.append(pa.repeat(spill.source_id, batch.num_rows))
    columns = own + [_storable(spill, name, batch[name]) for name in names]
    digits = {}
    for number, name in enumerate(names, len(own)):
        if name in summed:
            text = as_text(columns[number])
            digits[number] = digits_of(text)
            _add_sums(spill, name, text, digits[number], keys, codes)
    if batch.num_rows == 1 and batch.nbytes > LARGE_BYTES:
        spill.add_row(SpilledFields(names), text_row_in_pieces(columns), keys[0])
        return
    types = spill.binary_types(names)
    rows = types and binary_rows(columns, [*own_columns(table).values(), *types], digits)
    if rows:
        _add(spill, SpilledFields(names, types), rows, keys, codes)
    else:
        _add(spill, SpilledFields(names), text_rows(columns), keys, codes)


def _heads(data: bytearray, offsets: Numbers, table: Table) -> pa.Array:
    """Each row's first bytes: the count of fields, then year and tenant, each after its length."""
    lengths, starts = np.ndarray(len(data) - 3, ">i4", data, strides=1), offsets[:-1]
    ends = starts + 2
    for _ in range(table.by_year + table.by_tenant):
        ends = ends + 4 + np.maximum(lengths[ends], 0)
    cuts = np.empty(2 * len(starts), np.int32)
    cuts[0::2], cuts[1::2] = starts, ends
    return binary_array(data, cuts).take(_arrow(np.arange(0, len(cuts), 2)))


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


def rows_by_slice(tenants: pa.Array, years: pa.Array) -> Iterator[tuple[TenantYear, pa.Array]]:
    """Each slice that occurs, with the numbers of its rows."""
    keys, codes = _distinct_keys(tenants, years)
    order, bounds = _grouped(codes)
    rows = _arrow(np.arange(len(codes)) if order is None else order)
    return (
        (key, rows[start:end]) for key, (start, end) in zip(keys, pairwise(bounds), strict=True)
    )


def _distinct_keys(tenants: pa.Array, years: pa.Array) -> tuple[list[TenantYear], Numbers]:
    by_tenant, by_year = (pc.dictionary_encode(a, null_encoding="encode") for a in (tenants, years))
    names, numbers = by_tenant.dictionary.to_pylist(), by_year.dictionary.to_pylist()
    pairs = _codes(by_tenant).astype(np.int64) * len(numbers)
    distinct = _arrow(pairs + _codes(by_year)).dictionary_encode()
    places = (divmod(pair, len(numbers)) for pair in distinct.dictionary.to_pylist())
    return [shared_key(names[t], numbers[y]) for t, y in places], _codes(distinct)


def _grouped(codes: Numbers) -> tuple[Numbers | None, list[int]]:
    """An order that puts equal codes together, unless they are, and where each group starts."""
    bounds = [0, *np.cumsum(np.bincount(codes)).tolist()]
    if (np.diff(codes) >= 0).all():
        return None, bounds
    # NumPy sorts 16-bit numbers by radix, which is several times faster.
    small = codes.astype(np.uint16) if len(bounds) <= 2**16 else codes
    return np.argsort(small, kind="stable"), bounds


def _add(
    spill: TableSpill, layout: SpilledFields, rows: pa.Array, keys: list[TenantYear], codes: Numbers
) -> None:
    """`codes` give each row's place in `keys`."""
    order, bounds = _grouped(codes)
    rows = rows if order is None else rows.take(_arrow(order))
    at = offsets_of(rows)[bounds].tolist()
    parts = {
        key: (at[n] - at[0], at[n + 1] - at[n], bounds[n + 1] - bounds[n])
        for n, key in enumerate(keys)
    }
    spill.add(layout, bytes_of(rows), parts)


def _codes(encoded: pa.DictionaryArray) -> Numbers:
    return np.frombuffer(encoded.indices.buffers()[1], np.int32, len(encoded))


def _arrow(numbers: Numbers) -> pa.Array:
    # pa.array would wait for pandas to load.
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def _storable(spill: TableSpill, name: str, values: pa.Array) -> pa.Array:
    if values.type != pa.string():
        return values
    values, changed = without_nul(values)
    if changed:
        spill.amended[name, NUL_RULE] += changed
    return values


def _add_sums(
    spill: TableSpill,
    name: str,
    text: pa.Array,
    digits: Digits | None,
    keys: list[TenantYear],
    codes: Numbers,
) -> None:
    parts: list[list[Any]] = [[] for _ in keys]
    if digits:
        parts = [[total] for total in digits.sums(codes, len(keys))]
    else:
        for code, value in zip(codes.tolist(), text.to_pylist(), strict=True):
            parts[code].append(value)
    for key, values in zip(keys, parts, strict=True):
        sums = spill.slice(key).sums
        try:
            numbers = [Decimal(value) for value in values if value is not None]
            sums[name] = as_sum(reduce(EXACT.add, numbers, Decimal(sums.get(name, 0))))
        except InvalidOperation:
            message = f'The column "{name}" of {spill.table.name} holds text that is no number.'
            spill.fail(key, BadData(f"{message} Correct the source, or list it under `as_text`."))
