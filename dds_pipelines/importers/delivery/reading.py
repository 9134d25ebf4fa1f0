"""Streams one delivered file as batches that are ready for COPY."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.gathering import gathered
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.core.progress import Progress
from dds_pipelines.importers.delivery.contents import DeliveredFile, by_header
from dds_pipelines.importers.delivery.rows import ParseCounts, RowMaker
from dds_pipelines.importers.errors import BadRows
from dds_pipelines.importers.history.fingerprints import (
    NEVER_MATCHES,
    Digests,
    Mask,
    as_hex,
    digests_of,
)
from dds_pipelines.importers.history.table import HASH, KEY, LINE, UNRELIABLE, stored_name
from dds_pipelines.sources.csv.records import RecordBlock
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.table import Batch
from dds_pipelines.sources.table_shape import Lines
from dds_pipelines.storage.copy import text_rows
from dds_pipelines.tabular.cells import MIXED, unpacked
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.parsing import ColumnParser

# Parsing has a fixed cost per batch and column, so the chosen records are gathered first.
BATCH_BYTES = 3 * 2**20
BATCH_ROWS = 100_000
BLOCK_BYTES, _BLOCKS_AHEAD = 2**20, 4
# Values with two readings. How a parser reads them shows which notation it has settled on.
_DOUBTFUL_NUMBER, _DOUBTFUL_DATE = "1.234", "01/02/2024"


class _Part(NamedTuple):
    # Unparsed records of a CSV file, or the cells of another format.
    records: pa.Array | pa.RecordBatch
    lines: Lines
    digests: Digests

    def measure(self) -> tuple[int, int]:
        return len(self.lines), self.records.nbytes


class DeliveryReader:
    """Reads a delivered file as typed batches, and parses only the records that are chosen."""

    def __init__(
        self, file: DeliveredFile, defaults: Mapping[str, str], check_cancelled: Callable[[], None]
    ) -> None:
        self.file, self._defaults, self._check_cancelled = file, defaults, check_cancelled
        self.columns = [stored_name(header) for header in file.headers]
        self.records = 0
        self.start_over()

    def start_over(self) -> None:
        """Forget the warnings, counts and notations of what has been read."""
        spec = self.file.spec
        # The columns in which a value with two readings has been met.
        self._doubtful: set[str] = set()
        self._parsers = {
            name: ColumnParser(
                Column(name, spec.column(name).type), spec, partial(self._look_ahead, name)
            )
            for name in self.file.headers
        }
        self._maker = RowMaker(spec, self._parsers, self._defaults)

    def _look_ahead(self, header: str) -> Iterator[pa.Array]:
        self._doubtful.add(header)
        if (name := self.file.sources[header]) is None:
            return iter(())
        return (batch.data[name] for batch in self.file.table.batches([name]))

    def notation(self, header: str) -> str:
        """How the column's values with two readings are read. Raises BadData if that is open."""
        parser = self._parsers[header]
        is_number = parser.column.type in ("integer", "decimal")
        sample = pa.array([_DOUBTFUL_NUMBER if is_number else _DOUBTFUL_DATE])
        return str(parser.parse(sample).values[0])

    def notations(self) -> dict[str, str]:
        """The notation of each column in which one had to be settled."""
        return {header: self.notation(header) for header in sorted(self._doubtful)}

    def parse_counts(self) -> Mapping[str, ParseCounts]:
        return self._maker.parse_counts

    def warnings(self) -> Iterator[str]:
        return self._maker.warnings(self.file.table.file)

    def batches(self, choose: Callable[[Digests], Mask] | None = None) -> Iterator[pa.RecordBatch]:
        """One pass over the file. Each row has its values, Unreliable, key, hash and line."""
        parts = prefetch(self._parts(), ahead=_BLOCKS_AHEAD)
        groups = gathered(self._chosen(parts, choose), _Part.measure, BATCH_ROWS, BATCH_BYTES)
        try:
            with closing(parts), closing(prefetch(groups)) as ahead:
                yield from map(self._batch, ahead)
        except BadData as error:
            raise BadRows(str(error), self.file.spec.table) from error

    def _chosen(
        self, parts: Iterator[_Part], choose: Callable[[Digests], Mask] | None
    ) -> Iterator[_Part]:
        self.records = read = 0
        is_csv = isinstance(self.file.table, CsvTable)
        progress = Progress(self.file.spec.table, (self.file.member.size >> 20) * is_csv, "MB")
        for part in parts:
            self._check_cancelled()
            self.records += len(part.lines)
            read += part.records.nbytes
            progress.advance((read >> 20) - progress.done)
            if choose and not (chosen := choose(part.digests)).all():
                places = np.flatnonzero(chosen)
                part = _Part(part.records.take(places), part.lines[places], part.digests[places])
            if len(part.lines):
                yield part

    def _parts(self) -> Iterator[_Part]:
        table = self.file.table
        if isinstance(table, CsvTable):
            for block in table.blocks(BLOCK_BYTES):
                yield _Part(block.records, block.lines, digests_of(block.records))
            return
        for batch in table.batches(self.file.names):
            data = pa.record_batch(list(map(unpacked, batch.data.columns)), batch.data.schema.names)
            # A worksheet's column has two halves: the cells with text, and those with numbers.
            halves = [c.flatten() if c.type == MIXED else [c] for c in data.columns]
            yield _Part(data, batch.lines, digests_of(text_rows(list(chain(*halves)))))

    def _batch(self, parts: list[_Part]) -> pa.RecordBatch:
        table, records = self.file.table, [part.records for part in parts]
        lines = np.concatenate([part.lines for part in parts])
        if isinstance(table, CsvTable):
            cells = table.parse(RecordBlock(pa.concat_arrays(records), lines), self.file.names)
        else:
            cells = Batch(table.file, pa.concat_batches(records), lines)
        rows = self._maker.rows(by_header(cells, self.file.sources))
        digests = as_hex(np.concatenate([part.digests for part in parts]))
        hashes = pc.if_else(rows.unreliable.is_valid(), NEVER_MATCHES, digests)
        return pa.record_batch(
            [*rows.values, rows.unreliable, rows.key, hashes, pa.array(lines)],
            [*self.columns, UNRELIABLE, KEY, HASH, LINE],
        )
