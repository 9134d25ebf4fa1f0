"""A CSV file as a table. Cutting its records and parsing their fields also work apart."""

import codecs
import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.sources.csv.records import (
    QUOTED,
    Opener,
    RecordBlock,
    check_encoding,
    decoded,
    field_counts,
    refuse_garbling,
    split_records,
    stray_quotes,
    utf8_chunks,
    without_repeated_header,
)
from dds_pipelines.sources.csv.structure import find_structure, refuse_binary
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.footers import without_footer
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import bytes_of, matches, single
from dds_pipelines.tabular.headers import column_names

BLOCK_BYTES = 4 * 2**20
_WIDE_COLUMNS, _LOOKED_AT_BYTES = 100, 4 * 2**20


class CsvTable(TabularFile):
    """A CSV file whose dialect and header have been found."""

    def __init__(
        self,
        opener: Opener,
        file: str,
        options: FileOptions | None = None,
        expected: Collection[str] = (),
        *,
        pad_short_rows: bool = False,
        tolerant: bool = False,
    ) -> None:
        self.file, self.options = file, options or FileOptions()
        self._opener, self._pad_short_rows = opener, pad_short_rows
        self.tolerant = tolerant
        refuse_binary(opener, file)
        refuse_garbling(opener, file, self.options.encoding)
        self.dialect, header, self._skip_lines, width, self.titles = find_structure(
            opener, file, self.options, expected
        )
        self._header, self.header_line = header.cells[: header.reach], header.line
        self.header = header.names(expected)
        self.names = column_names(self.header, expected, file)
        # Rows may end in bare delimiters that the header lacks, or the reverse, but all alike.
        self._width = max(width, 1 if pad_short_rows or tolerant else len(self._header))
        self._header_width = len(header.cells)

    def blocks(self, block_bytes: int | None = None) -> Iterator[RecordBlock]:
        """The raw records below the header."""
        size = block_bytes or BLOCK_BYTES
        chunks = utf8_chunks(self._opener, size, self.file, self.options.encoding)
        blocks = split_records(chunks, self.dialect, self._skip_lines, self.file, self.options)
        unique = partial(without_repeated_header, header=self._header, dialect=self.dialect)
        return without_footer(map(unique, blocks), self._last_row, self.file, self.options)

    def parse(self, block: RecordBlock, names: Sequence[str] | None = None) -> Batch:
        """The fields of any choice of records, as text."""
        chosen = self._chosen(names)
        check_encoding(block, self.file, self.options.encoding)
        faults: dict[int, str] = {}
        for line, message in stray_quotes(block, self.dialect, self.file):
            self._note(faults, line, message)
        if self.dialect.padded:
            opening = rf"(^|{self.dialect.escaped}) ?({QUOTED})"
            bare = pc.replace_substring_regex(block.records, opening, r"\1\2")
            block = replace(block, records=bare)
        try:
            fields = self._fields(block, self._width, chosen, faults)
        except pa.ArrowInvalid:
            fields = self._uneven_fields(block, chosen, faults)
        return Batch(self.file, fields, block.lines, faults)

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen = self._chosen(names)
        # Each column of a batch has a fixed cost, so wide tables take more bytes at once.
        size = BLOCK_BYTES if len(self.names) > _WIDE_COLUMNS else BLOCK_BYTES // 2
        return map(partial(self.parse, names=chosen), self.blocks(size))

    def _last_row(self, block: RecordBlock) -> list[str]:
        """Of a very long one only the start, since the reader takes ten times its size."""
        start = bytes_of(block.records[-1:])[:_LOOKED_AT_BYTES].to_pybytes()
        last = decoded(start, block.lines[-1], self.file, self.options.encoding)
        return list(next(self.dialect.reader(io.StringIO(last, newline=""))))

    def _fields(
        self, block: RecordBlock, width: int, chosen: list[str], faults: dict[int, str]
    ) -> pa.RecordBatch:
        if not len(block):
            return pa.record_batch([pa.nulls(0, pa.string())] * len(chosen), chosen)
        places = {name: str(place) for place, name in enumerate(self.names)}
        unnamed = [str(place) for place in range(len(self.names), width)]
        wanted = [places[name] for name in chosen] + unnamed
        data = bytes_of(block.records)
        if data[:3].to_pybytes() == codecs.BOM_UTF8:  # Arrow would drop it only from a first row
            data = pa.py_buffer(b"\n" + data.to_pybytes())
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(width))),
                use_threads=False,
                block_size=len(data) + 1,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char=self.dialect.quoted and '"',
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
                include_missing_columns=True,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        if table.num_rows != len(block):
            raise BadData(f"{self.file}: the quotes from line {block.lines[0]} on do not pair up.")
        for place in unnamed:
            for line in block.lines[np.asarray(matches(single(table[place]), r"\S"))]:
                self._note(faults, line, self._ragged(line, width, int(place) + 1))
        return pa.record_batch([single(table[places[name]]) for name in chosen], chosen)

    def _uneven_fields(
        self, block: RecordBlock, chosen: list[str], faults: dict[int, str]
    ) -> pa.RecordBatch:
        widths = field_counts(block, self.dialect)
        ragged = ~np.isin(widths, [self._width, self._header_width]) & (not self._pad_short_rows)
        if self.tolerant:
            # A short row is whole if its line has ended. If not, its last value may lack digits.
            is_cut = block.lines == block.unended_line
            if is_cut.any() and not self._last_row(block)[-1]:
                is_cut[:] = False
            is_cut &= widths < min(self._width, len(self.names))
            ragged &= is_cut | (widths > max(self._width, self._header_width))
        for line, width in zip(block.lines[ragged], widths[ragged], strict=True):
            self._note(faults, line, self._ragged(line, width))
        parts = [
            self._fields(block.take(widths == w), w, chosen, faults) for w in np.unique(widths)
        ]
        return pa.concat_batches(parts).take(np.argsort(np.argsort(widths, kind="stable")))

    def _ragged(self, line: int, width: int, unnamed_field: int | None = None) -> str:
        """The message for a row of `width` fields that is too short, too long or filled too far."""
        mark = "tab" if self.dialect.delimiter == "\t" else f'"{self.dialect.delimiter}"'
        fault = f"the header has {self._header_width}"
        if unnamed_field and unnamed_field <= self._header_width:
            fault = f"field {unnamed_field} holds a value and has no name in the header"
        elif self._width not in (width, self._header_width, len(self.names)):
            fault += f" and most rows have {self._width}"
        is_short = not unnamed_field and width < max(self._width, self._header_width)
        cause = "It may be cut off." if is_short else f"A value that holds a {mark} needs quotes."
        if unnamed_field and unnamed_field <= self._header_width:
            cause += f' To read the field, name it "Column {unnamed_field}".'
        return (
            f"{self.file}, line {line}: the row has {counted(int(width), 'field')}, but {fault}. "
            f"{cause} If the table was misjudged, set `delimiter`, `quoting`, `header_line` or "
            "`footer_rows`."
        )
