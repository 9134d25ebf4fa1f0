"""Streams one delivered file as batches that are ready for COPY."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.core.progress import Progress
from dds_pipelines.importers.delivery.contents import DeliveredFile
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
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.parsing import ColumnParser

# Parsing has a fixed cost per batch and column, so the chosen records are gathered first.
BATCH_BYTES = 6 * 2**20
BATCH_ROWS = 100_000
BLOCK_BYTES = 2**20
# Values with two readings. How a parser reads them shows which notation it has settled on.
_DOUBTFUL_NUMBER, _DOUBTFUL_DATE = "1.234", "01/02/2024"


class FileReader:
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
        return (batch.data[header] for batch in self.file.csv.batches([header]))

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
        return self._maker.warnings(self.file.csv.file)

    def batches(self, choose: Callable[[Digests], Mask] | None = None) -> Iterator[pa.RecordBatch]:
        """One pass over the file. Each row has its values, Unreliable, key, hash and line."""
        try:
            with closing(prefetch(self._chosen(choose))) as gathered:
                for block, digests in gathered:
                    yield self._batch(block, digests)
        except BadData as error:
            raise BadRows(str(error), self.file.spec.table) from error

    def _chosen(
        self, choose: Callable[[Digests], Mask] | None
    ) -> Iterator[tuple[RecordBlock, Digests]]:
        member = self.file.member
        held: list[tuple[RecordBlock, Digests]] = []
        self.records = size = count = read = 0
        progress = Progress(self.file.spec.table, member.size >> 20, "MB")
        for block in self.file.csv.blocks(BLOCK_BYTES):
            self._check_cancelled()
            self.records += len(block)
            read += len(bytes_of(block.records))
            progress.advance((read >> 20) - progress.done)
            digests = digests_of(block)
            if choose and not (chosen := choose(digests)).all():
                block, digests = block.take(chosen), digests[chosen]
            if len(block):
                held.append((block, digests))
            size, count = size + len(bytes_of(block.records)), count + len(block)
            if size >= BATCH_BYTES or count >= BATCH_ROWS:
                yield _joined(held)
                held, size, count = [], 0, 0
        if held:
            yield _joined(held)

    def _batch(self, block: RecordBlock, digests: Digests) -> pa.RecordBatch:
        rows = self._maker.rows(self.file.csv.parse(block, self.file.headers))
        hashes = pc.if_else(rows.unreliable.is_valid(), NEVER_MATCHES, as_hex(digests))
        return pa.record_batch(
            [*rows.values, rows.unreliable, rows.key, hashes, pa.array(block.lines)],
            [*self.columns, UNRELIABLE, KEY, HASH, LINE],
        )


def _joined(parts: list[tuple[RecordBlock, Digests]]) -> tuple[RecordBlock, Digests]:
    records = pa.concat_arrays([block.records for block, _ in parts])
    lines = np.concatenate([block.lines for block, _ in parts])
    return RecordBlock(records, lines), np.concatenate([digests for _, digests in parts])
