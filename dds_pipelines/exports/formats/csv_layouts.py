"""data.csv, long or wide, as tasks that threads can carry out side by side.

Each task picks its rows' fields from a pool of texts with one `take`. Line breaks stand in front
of the rows, where they can be part of a text that is picked anyway.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.config.target_spec import CsvFormat
from dds_pipelines.exports.formats.csv_text import CsvText
from dds_pipelines.exports.formats.layouts import Wide, WideRows, distinct, header_of, places_among
from dds_pipelines.exports.formats.timestamps import Stamps
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.parallel import THREADS, in_order
from dds_pipelines.exports.series.readings import Numbers, Readings
from dds_pipelines.tabular.arrays import bytes_of

# Gives the next bytes of the file.
Task: TypeAlias = Callable[[], Any]

MOST_STAMPS_KEPT = 150_000


@dataclass(frozen=True)
class BareCsvFormat:
    """The ZIP's data.csv alone."""

    csv: CsvFormat
    extension = ".csv"

    def write(
        self, file: IO[bytes], extract: Extract, now: datetime, about: Mapping[str, Any]
    ) -> None:
        with (
            ThreadPoolExecutor(THREADS, "csv") as pool,
            closing(in_order(pool, data_csv(extract, self.csv), THREADS + 1)) as pieces,
        ):
            file.writelines(pieces)


def data_csv(extract: Extract, csv: CsvFormat) -> Iterator[Task]:
    """The tasks whose results, in order, make up data.csv."""
    layout = (_Wide if csv.layout == "wide" else _Long)(extract, csv)
    text = layout.text
    yield partial(text.opening, text.row(header_of(extract)))
    for tile in extract.tiles():
        yield from layout.tasks(tile)
    yield partial(text.encoded, text.newline.encode())


class _Layout:
    def __init__(self, extract: Extract, csv: CsvFormat) -> None:
        self.text, self.series = CsvText(csv), extract.series
        self._stamps = Stamps(csv.timestamp_format, extract.clock_of_stamps)
        self._has_quality = extract.has_quality

    def stamps(self, times: Numbers) -> pa.Array:
        return self.text.stamps(self._stamps.format(times))

    def flags(self, tile: Readings) -> pa.Array | None:
        return self.text.flags(tile.flags()) if self._has_quality else None

    def finished(self, pieces: pa.Array) -> Any:
        return self.text.encoded(memoryview(bytes_of(pieces)))


class _Long(_Layout):
    def __init__(self, extract: Extract, csv: CsvFormat) -> None:
        super().__init__(extract, csv)
        text = self.text
        self._known: tuple[Numbers, pa.Array] = np.empty(0, np.int64), pa.array([], pa.string())
        self._keeping = threading.Lock()
        self._first_series: int | None = None
        self._openings = pa.array(
            [f"{text.newline}{text.row((s.point, s.variety))}{text.delimiter}" for s in self.series]
        )

    def tasks(self, tile: Readings) -> Iterator[Task]:
        if self._first_series is None:
            self._first_series = tile.series[0]
        yield partial(self._rows, tile)

    def _rows(self, tile: Readings) -> Any:
        stamps, which = self._stamps_of(tile)
        first, last = tile.series[0], tile.series[-1]
        values = self.text.numbers(tile.values)
        if (flags := self.flags(tile)) is not None:
            values = pc.binary_join_element_wise(values, flags, self.text.delimiter)
        pool = [values, stamps, self._openings[first : last + 1]]
        picks = np.empty((len(tile), 3), np.int32)
        np.add(tile.series, len(tile) + len(stamps) - first, out=picks[:, 0])
        np.add(which, len(tile), out=picks[:, 1])
        picks[:, 2] = np.arange(len(tile), dtype=np.int32)
        return self.finished(pc.take(pa.concat_arrays(pool), picks.ravel(), boundscheck=False))

    def _stamps_of(self, tile: Readings) -> tuple[pa.Array, Numbers]:
        """Series mostly share their timestamps, so those of earlier tiles are tried first."""
        known, stamps = self._known
        if (which := places_among(tile, known)) is not None:
            first = which.min()
            return stamps[first : which.max() + 1], which - first
        # Keeping costs memory. It pays for the first series, and for times that others share.
        is_shared = np.count_nonzero(tile.times == tile.times[-1]) > 1
        has_room = len(known) < MOST_STAMPS_KEPT
        if not is_shared and not (has_room and tile.series[0] == self._first_series):
            return self._fields(tile.times), np.arange(len(tile))
        times, which = distinct(tile.times)
        stamps = self._fields(times)
        if has_room:
            self._keep(times, stamps)
        return stamps, which

    def _fields(self, times: Numbers) -> pa.Array:
        return pc.binary_join_element_wise(self.stamps(times), "", self.text.delimiter)

    def _keep(self, times: Numbers, stamps: pa.Array) -> None:
        with self._keeping:
            known, texts = self._known
            known, rows = np.unique(np.concatenate([known, times]), return_index=True)
            self._known = known, pa.concat_arrays([texts, stamps]).take(rows)


class _Wide(_Layout):
    def __init__(self, extract: Extract, csv: CsvFormat) -> None:
        super().__init__(extract, csv)
        self._wide = Wide(extract)

    def tasks(self, tile: Readings) -> Iterator[Task]:
        return (partial(self._rows, rows) for rows in self._wide.rows(tile))

    def _rows(self, rows: WideRows) -> Any:
        text, tile = self.text, rows.readings
        stamps = pc.binary_replace_slice(self.stamps(rows.times), 0, 0, text.newline)
        values = text.numbers(tile.values)
        cells = self._wide.cells(rows, stamps, values, self.flags(tile), text.missing)
        cuts = np.arange(len(stamps) + 1, dtype=np.int32) * self._wide.width
        return self.finished(pc.binary_join(pa.ListArray.from_arrays(cuts, cells), text.delimiter))
