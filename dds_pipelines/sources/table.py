"""What all readers of tables in files offer."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table_shape import Lines, Row
from dds_pipelines.tabular.arrays import first_row
from dds_pipelines.tabular.cells import as_text, type_of
from dds_pipelines.tabular.columns import Column, ColumnType, Notation
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser, Parsed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """Some rows of a file. An empty cell is null."""

    file: str
    data: pa.RecordBatch  # text from CSV; other formats keep the types that their cells have
    lines: Lines  # where each row starts; in Parquet, its number
    # By line, what is wrong with a row as a whole. Only a tolerant table passes such rows on.
    faults: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    def head(self, count: int) -> "Batch":
        return Batch(self.file, self.data[:count], self.lines[:count], self.faults)

    def where(self, mask: npt.NDArray[np.bool_]) -> "Batch":
        if mask.all():
            return self
        return Batch(self.file, self.data.filter(mask), self.lines[mask], self.faults)

    def is_faulty(self) -> npt.NDArray[np.bool_]:
        return np.isin(self.lines, list(self.faults))

    def refuse_faults(self) -> None:
        if self.faults and (faulty := self.is_faulty()).any():
            raise BadData(self.faults[int(self.lines[faulty][0])])

    def text(self, name: str) -> pa.Array:
        """The cells as written."""
        return as_text(self.data[name])

    def place(self, row: int | None, name: str) -> str:
        line = "" if row is None else f", line {self.lines[row]}"
        return f'{self.file}{line}, column "{name}"'

    def parse(self, parser: ColumnParser) -> Parsed:
        """Values and the mask of unparseable cells. Only an ambiguous cell is an error."""
        try:
            return parser.parse(self.data[parser.column.name])
        except Ambiguous as error:
            raise Ambiguous(f"{self.place(error.row, parser.column.name)}: {error}") from None

    def values(self, parser: ColumnParser) -> pa.Array:
        """Like `parse`, but an unparseable cell, or an empty required one, is an error too."""
        values, invalid = self.parse(parser)
        name = parser.column.name
        if (row := first_row(invalid)) is not None:
            why = parser.explain(self.text(name)[row].as_py())
            raise BadData(f"{self.place(row, name)}: {why}")
        if parser.column.required and values.null_count:
            raise BadData(f"{self.place(first_row(values.is_null()), name)}: a value is required.")
        return values


class TabularFile(ABC):
    """A table whose header has been read. Its rows can be read any number of times."""

    file: str
    options: FileOptions
    names: tuple[str, ...]  # in the file's order; written as expected where they match
    header: Sequence[str]  # the same, as the file writes them
    titles: Sequence[Row] = ()  # the rows above the header
    # Rows may leave out trailing empty fields, and a bad row is the caller's to refuse.
    tolerant = False

    @abstractmethod
    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        """The named columns, or all, in batches of a few megabytes."""

    def arrow_type(self, name: str) -> pa.DataType:
        """The type that the file itself declares. Only Parquet declares any."""
        return pa.string()

    def stored_type(self, name: str) -> ColumnType:
        return type_of(self.arrow_type(name))

    def require(self, names: Iterable[str]) -> None:
        present = set(self.names)
        if missing := [name for name in names if name not in present]:
            raise BadData(
                "\n".join(
                    f'{self.file} has no column "{name}". {suggest(name, self.names)}'
                    for name in missing[:20]
                )
            )

    def parser(self, column: Column, notation: Notation | None = None) -> ColumnParser:
        """A parser that settles the notation from this file's whole column."""
        return ColumnParser(
            column,
            notation or self.options,
            lambda: (batch.data[column.name] for batch in self.batches([column.name])),
        )

    def typed_batches(
        self, columns: Sequence[Column], warn: Callable[[str], None] = log.warning
    ) -> Iterator[Batch]:
        """Batches of parsed values. The first cell that does not fit is an error."""
        names, parsers = [column.name for column in columns], list(map(self.parser, columns))

        def typed(batch: Batch) -> Batch:
            values = pa.record_batch([batch.values(parser) for parser in parsers], names)
            return Batch(self.file, values, batch.lines)

        yield from map(typed, self.batches(names))
        self.report_nul(parsers, warn)

    def report_nul(self, parsers: Iterable[ColumnParser], warn: Callable[[str], None]) -> None:
        if changed := sum(parser.nul_values for parser in parsers):
            warn(f"{self.file}: NUL characters were removed from {changed} values.")

    def _note(self, faults: dict[int, str], line: int, message: str) -> None:
        if not self.tolerant:
            raise BadData(message)
        faults.setdefault(int(line), message)

    def _chosen(self, names: Sequence[str] | None) -> list[str]:
        self.require(names or ())
        return list(self.names if names is None else dict.fromkeys(names))
