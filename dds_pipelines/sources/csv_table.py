"""CSV in three steps that also work apart: find the header, cut records, parse fields."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.csv_records import (
    QUOTED,
    Dialect,
    Opener,
    RecordBlock,
    check_encoding,
    check_quotes,
    decoded,
    split_records,
    utf8_chunks,
    without_repeated_header,
)
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table import Batch, Table
from dds_pipelines.sources.table_shape import (
    SAMPLE_ROWS,
    Row,
    find_header,
    no_header,
    without_footer,
)
from dds_pipelines.tabular.arrays import bytes_of, first_row, matches, single
from dds_pipelines.tabular.headers import column_names

BLOCK_BYTES = 4 * 2**20
_SAMPLE_BYTES = 2**16
_DELIMITERS = "\t;|,"  # on a tie, the one that is rarer in text wins

csv.field_size_limit(2**30)  # `max_line_bytes` is the limit, and has the better message


class CsvTable(Table):
    def __init__(
        self,
        opener: Opener,
        file: str,
        options: FileOptions | None = None,
        expected: Collection[str] = (),
        *,
        pad_short_rows: bool = False,
    ) -> None:
        self.file, self.options = file, options or FileOptions()
        self._opener, self._pad_short_rows = opener, pad_short_rows
        sample, delimiters = self._sample(), self.options.delimiter or _DELIMITERS
        if hint := re.match(r'"?sep=(.)"?[;,\t]*(?=[\r\n])', sample, re.I | re.A):
            sample, delimiters = sample[hint.end() :], self.options.delimiter or hint[1]
        readings = [_Reading(sample, mark, expected, self.options) for mark in delimiters]
        best = max(readings, key=_Reading.merit)
        if best.header is None:
            raise no_header(file, self.options)
        self.names = column_names(best.header.cells[: best.header.reach], expected, file)
        self._header = best.header.cells[: best.header.reach]
        self.dialect = best.dialect()
        self.header_line = best.header.line
        self._skip_lines = max(best.last_lines.get(best.header.line, 0), 1 if hint else 0)
        # Rows may end in bare delimiters that the header lacks, or the reverse, but all alike.
        self._width = max(best.usual_width(), 1 if pad_short_rows else len(self.names))
        self._widths = {self._width, len(best.header.cells)}

    def blocks(self, block_bytes: int | None = None) -> Iterator[RecordBlock]:
        """The raw records below the header."""
        size = block_bytes or BLOCK_BYTES
        chunks = utf8_chunks(self._opener, size, self.file, self.options.encoding)
        blocks = split_records(chunks, self.dialect, self._skip_lines, self.file, self.options)
        blocks = (without_repeated_header(block, self._header, self.dialect) for block in blocks)
        return without_footer(blocks, self._last_row, self.file, self.options)

    def parse(self, block: RecordBlock, names: Sequence[str] | None = None) -> Batch:
        """The fields of any choice of records, as text."""
        chosen = self._chosen(names)
        check_encoding(block, self.file, self.options.encoding)
        check_quotes(block, self.dialect, self.file)
        if self.dialect.padded:
            opening = rf"(^|{self.dialect.escaped}) ?({QUOTED})"
            block = RecordBlock(
                pc.replace_substring_regex(block.records, opening, r"\1\2"), block.lines
            )
        with suppress(pa.ArrowInvalid):
            return Batch(self.file, self._fields(block, self._width, chosen), block.lines)
        return Batch(self.file, self._uneven_fields(block, chosen), block.lines)

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen = self._chosen(names)
        return (self.parse(block, chosen) for block in self.blocks(BLOCK_BYTES // 2))

    def _sample(self) -> str:
        data, lines = b"", 0
        for chunk in utf8_chunks(self._opener, _SAMPLE_BYTES, self.file, self.options.encoding):
            data += chunk
            lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
            if lines > SAMPLE_ROWS + (self.options.header_line or 0):
                break
            if len(data) > max(self.options.max_line_bytes, _SAMPLE_BYTES):
                if lines:
                    break
                raise BadData(
                    f"{self.file}, line 1: the row is longer than `max_line_bytes` "
                    f"({self.options.max_line_bytes:,})."
                )
        else:
            data += b"\n"
        text = decoded(data, 1, self.file, self.options.encoding)
        return text[: max(text.rfind("\n"), text.rfind("\r")) + 1]

    def _last_row(self, block: RecordBlock) -> list[str]:
        last = decoded(block.records[-1].as_py(), block.lines[-1], self.file, self.options.encoding)
        text = io.StringIO(last, newline="")
        return next(csv.reader(text, delimiter=self.dialect.delimiter, skipinitialspace=True))

    def _fields(self, block: RecordBlock, width: int, chosen: list[str]) -> pa.RecordBatch:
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
            pyarrow.csv.ParseOptions(delimiter=self.dialect.delimiter, newlines_in_values=True),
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
            if (row := first_row(matches(single(table[place]), r"\S"))) is not None:
                raise self._ragged(block.lines[row], int(place) + 1)
        return pa.record_batch([single(table[places[name]]) for name in chosen], chosen)

    def _uneven_fields(self, block: RecordBlock, chosen: list[str]) -> pa.RecordBatch:
        quoted = rf"(^|{self.dialect.escaped}){QUOTED}"
        bare = pc.replace_substring_regex(block.records, quoted, r"\1")
        widths = pc.count_substring(bare, self.dialect.delimiter).to_numpy() + 1
        ragged = np.flatnonzero(~np.isin(widths, list(self._widths)))
        if len(ragged) and not self._pad_short_rows:
            raise self._ragged(block.lines[ragged[0]], widths[ragged[0]])
        parts = [self._fields(block.take(widths == w), w, chosen) for w in np.unique(widths)]
        return pa.concat_batches(parts).take(np.argsort(np.argsort(widths, kind="stable")))

    def _ragged(self, line: int, width: int) -> BadData:
        mark = "tab" if self.dialect.delimiter == "\t" else f'"{self.dialect.delimiter}"'
        return BadData(
            f"{self.file}, line {line}: the row has {width} field{'s' * int(width != 1)}, "
            f"but the header has {len(self.names)}. A value that holds a {mark} needs quotes. "
            "If the table was misjudged, set `delimiter`, `header_line` or `footer_rows`."
        )


class _Reading:
    """The top of a file, as it looks with one delimiter."""

    def __init__(
        self, sample: str, delimiter: str, expected: Collection[str], options: FileOptions
    ) -> None:
        self.delimiter, self.expected, self._sample = delimiter, expected, sample
        self.last_lines: dict[int, int] = {}  # of each row, by its first line
        stated = options.header_line or 0
        rows = list(islice(self._rows(stated), SAMPLE_ROWS))
        self.header = find_header(rows, expected, options)
        self.body = [row for row in rows if self.header and row.line > self.header.line]

    def _rows(self, from_line: int) -> Iterator[Row]:
        line = max(from_line, 1)
        skipped = line - 1
        lines = islice(io.StringIO(self._sample, newline=""), skipped, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.delimiter != " ")
        for cells in reader:
            row = Row(line, cells)
            self.last_lines[line] = skipped + reader.line_num
            line = skipped + reader.line_num + 1
            if any(map(str.strip, cells)):
                yield row

    def usual_width(self) -> int:
        widths = Counter(len(row.cells) for row in self.body)
        of_header = len(self.header.cells) if self.header else 0
        return max(widths, key=lambda width: (widths[width], width == of_header), default=of_header)

    def merit(self) -> tuple[int, ...]:
        if self.header is None:
            return ()
        reach = self.header.reach
        fitting = sum(len(row.cells) >= reach >= row.reach for row in self.body)
        return self.header.known(self.expected), len(self.header.cells) > 1, fitting

    def dialect(self) -> Dialect:
        first = self.header.line if self.header and self.header.line else 1
        line = next(islice(io.StringIO(self._sample, newline=""), first - 1, None), "")
        bare = re.sub(QUOTED, "x", line).rstrip().rstrip(self.delimiter)
        marks = bare.count(self.delimiter)
        return Dialect(self.delimiter, 0 < marks == bare.count(f"{self.delimiter} "))
