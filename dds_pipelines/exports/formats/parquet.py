"""Writes an export as Parquet, with exact decimals."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dds_pipelines.core.wording import counted
from dds_pipelines.exports.calculation.decimals import as_decimal128
from dds_pipelines.exports.config.target_spec import MOST_PRECISION, DecimalType
from dds_pipelines.exports.formats.layouts import Wide, WideRows, header_of
from dds_pipelines.exports.formats.manifest import manifest, metadata_of
from dds_pipelines.exports.formats.protocol import DoesNotFit, numbers_of
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.parallel import THREADS, in_order
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.tabular.arrays import bytes_of, offsets_of
from dds_pipelines.tabular.numbers import normalized

# One type for all files of a job, since programs that read a folder go by its first file.
_USUAL = DecimalType(precision=38, scale=18)
_TEXT = pa.dictionary(pa.int32(), pa.string())
# A row group of the wide layout. Each costs memory for every column until the file is closed.
_WIDE_CELLS = 2_000_000
# Statistics have a cost for each such piece, and the default is 1,024.
_ROWS_AT_ONCE = 20_000


class _TooNarrow(DoesNotFit):
    pass


@dataclass(frozen=True)
class ParquetFormat:
    """One table, with the manifest and the series' metadata in the file's own metadata."""

    # None takes the usual type, and widens it for a file whose values need that.
    decimals: DecimalType | None
    extension = ".parquet"

    def write(
        self, file: IO[bytes], extract: Extract, now: datetime, about: Mapping[str, Any]
    ) -> None:
        try:
            _Table(extract, self.decimals or _USUAL).write(file, now, about)
        except _TooNarrow:
            if self.decimals:
                raise
            file.seek(0)
            file.truncate()
            _Table(extract, _widened(extract)).write(file, now, about)


class _Table:
    def __init__(self, extract: Extract, decimals: DecimalType) -> None:
        self._extract, self._decimals, self._header = extract, decimals, header_of(extract)
        if len(set(self._header)) < len(self._header):
            name = Counter(self._header).most_common(1)[0][0]
            raise DoesNotFit(f'Parquet cannot hold two columns named "{name}". Change the label.')
        sized = pa.decimal128 if decimals.precision <= 38 else pa.decimal256
        self._number = sized(decimals.precision, decimals.scale)
        self._stamp = pa.timestamp("us", extract.zone.key)
        self._wide = Wide(extract) if extract.job.target.shape.is_wide else None
        if self._wide:
            types = [self._stamp, *[pa.string()] * (self._wide.width - 1)]
            for column in self._wide.columns:
                types[column] = self._number
        else:
            types = [_TEXT, _TEXT, self._stamp, self._number, pa.string()]
        # Only values and flags can be null.
        keys = 1 if self._wide else 3
        fields = enumerate(zip(self._header, types, strict=False))
        self._schema = pa.schema(pa.field(*field, nullable=n >= keys) for n, field in fields)
        self._names = [
            pa.array([getattr(s, n) for s in extract.series]) for n in ("point", "variety")
        ]

    def write(self, file: IO[bytes], now: datetime, about: Mapping[str, Any]) -> None:
        numbers = {field.name for field in self._schema if field.type == self._number}
        writer = pq.ParquetWriter(
            file,
            self._schema,
            use_dictionary=[name for name in self._header if name not in {"timestamp", *numbers}],
            column_encoding={"timestamp": "DELTA_BINARY_PACKED"},
            write_statistics=["point", "variety", "timestamp"],
            write_batch_size=_ROWS_AT_ONCE,
        )
        with (
            writer,
            ThreadPoolExecutor(THREADS, "parquet") as pool,
            ThreadPoolExecutor(1, "parquet writer") as one_thread,
            closing(in_order(pool, self._tasks(), THREADS)) as batches,
        ):
            writes = (partial(writer.write_table, group) for group in self._row_groups(batches))
            deque(in_order(one_thread, writes, 0 if self._wide else 2), maxlen=0)
            described = {"manifest": manifest(self._extract, now, about)} | metadata_of(
                self._extract
            )
            writer.add_key_value_metadata({f"dds.{key}": text for key, text in described.items()})

    def _row_groups(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        group: list[pa.RecordBatch] = []
        for batch in batches:
            group.append(batch)
            if not self._wide or sum(map(len, group)) * self._wide.width >= _WIDE_CELLS:
                yield pa.Table.from_batches(group)
                group = []
        if group:
            yield pa.Table.from_batches(group)

    def _tasks(self) -> Iterator[Callable[[], pa.RecordBatch]]:
        for tile in self._extract.tiles():
            if self._wide:
                yield from (partial(self._by_time, rows) for rows in self._wide.rows(tile))
            else:
                yield partial(self._by_value, tile)

    def _by_value(self, tile: Readings) -> pa.RecordBatch:
        # Each row group stores its dictionaries, so they hold only its own series.
        first, last = tile.series[0], tile.series[-1]
        sizes = np.diff(np.searchsorted(tile.series, np.arange(first, last + 2, dtype=np.int32)))
        columns = []
        for names in self._names:
            own = names[first : last + 1].dictionary_encode()
            rows = np.repeat(np.asarray(own.indices), sizes)
            columns.append(pa.DictionaryArray.from_arrays(rows, own.dictionary, safe=False))
        columns += [pa.array(tile.times, self._stamp), self._numbers(tile)]
        if self._extract.has_quality:
            columns.append(tile.flags_or_null())
        return pa.record_batch(columns, schema=self._schema)

    def _by_time(self, rows: WideRows) -> pa.RecordBatch:
        tile, height = rows.readings, len(rows.times)
        picks = np.full(len(self._extract.series) * height, -1, np.int32)
        picks[tile.series * height + rows.rows] = np.arange(len(tile), dtype=np.int32)
        chosen = pa.array(picks, mask=picks < 0)
        numbers = self._numbers(tile).take(chosen)
        flags = tile.flags_or_null().take(chosen) if self._extract.has_quality else numbers
        columns = [pa.array(rows.times, self._stamp)]
        for number, series in enumerate(self._extract.series):
            columns += [
                c.slice(number * height, height) for c in (numbers, flags)[: 1 + series.has_quality]
            ]
        return pa.record_batch(columns, schema=self._schema)

    def _numbers(self, tile: Readings) -> pa.Array:
        values = numbers_of(tile, "Parquet")
        precision, scale = self._decimals.precision, self._decimals.scale
        # Arrow's cast does not notice every overflow, so values that might not fit are measured.
        longest, raw = np.diff(offsets_of(values)).max(), bytes_of(values).to_pybytes()
        if longest > min(scale + 2, precision - scale) or b"e" in raw or b"E" in raw:
            values = normalized(values)
            whole, places = _digits(values)
            if whole > precision - scale or places > scale:
                raise _TooNarrow(
                    f"The values have up to {counted(whole, 'digit')} before the point and "
                    f"{places} after it, which decimal({precision}, {scale}) cannot hold. "
                    "Raise `parquet.precision` or `parquet.scale` in the target."
                )
        numbers = as_decimal128(values, self._number)
        return values.cast(self._number) if numbers is None else numbers


def _digits(values: pa.Array) -> tuple[int, int]:
    """The most digits before and after the point, of normalized numbers."""
    digits = pc.ascii_ltrim(values.drop_null(), "-0")
    lengths, points = np.diff(offsets_of(digits)), np.asarray(pc.find_substring(digits, "."))
    whole = np.where(points < 0, lengths, points)
    return int(whole.max(initial=0)), int((lengths - whole - 1).max(initial=0))


def _widened(extract: Extract) -> DecimalType:
    found = [_digits(normalized(numbers_of(tile, "Parquet"))) for tile in extract.tiles()]
    whole, places = map(max, zip(*found, strict=True))
    if whole + places > MOST_PRECISION:
        raise DoesNotFit(
            f"The values have up to {whole} digits before the point and {places} after it, and "
            f"Parquet's decimals hold {MOST_PRECISION} in all. Use the format csv."
        )
    precision = 38 if whole + places <= 38 else MOST_PRECISION
    scale = min(max(places, _USUAL.scale), precision - whole)
    extract.remarks.append(
        f"The values need decimal({precision}, {scale}) in place of the usual decimal(38, 18). "
        "Set `parquet` in the target to give all files one type."
    )
    return DecimalType(precision=precision, scale=scale)
