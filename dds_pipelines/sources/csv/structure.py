"""Finds the delimiter and the header of a CSV file from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.csv.records import (
    QUOTED,
    Dialect,
    Opener,
    decoded,
    open_quote,
    utf8_chunks,
)
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table_shape import (
    SAMPLE_ROWS,
    Row,
    find_header,
    no_header,
    refuse_data_as_header,
)

_SAMPLE_BYTES, _MOST_SAMPLE_BYTES = 2**16, 4 * 2**20
_DELIMITERS = "\t;|,"  # on a tie, the one that is rarer in text wins
# A header may start with a bracket too, as in <DATE>,<OPEN> and [Id];[Name].
_OTHER_FORMATS = {
    "XML or HTML": re.compile(r"\s*<(\?xml|!|(?s:.*?)(</[\w:.-]+>|/>))", re.I),
    "JSON": re.compile(r"""[\s\[]*\{\s*("[^"]*"\s*:|\})|\s*\[\s*[\[\]]|\s*\[[ \t]*[\r\n]"""),
    "PDF": re.compile("%PDF-"),
}
_UNPACK = "Unpack it first."
_SIGNATURES = {
    b"PK\x03\x04": f"a ZIP archive. {_UNPACK} If it is a workbook, its name must end in .xlsx.",
    b"\x1f\x8b": f"a gzip archive. {_UNPACK}",
    b"7z\xbc\xaf": f"a 7z archive. {_UNPACK}",
    b"PAR1\x15": "a Parquet file. Its name must end in .parquet.",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as CSV or plain xlsx.",
}

csv.field_size_limit(2**30)  # `max_line_bytes` is the limit, and has the better message


class CsvStructure(NamedTuple):
    """The dialect of a CSV file, its header, and where its rows start."""

    dialect: Dialect
    header: Row
    lines_above_rows: int
    usual_width: int  # of the rows, in fields
    titles: list[Row]


def find_structure(
    opener: Opener, file: str, options: FileOptions, expected: Collection[str]
) -> CsvStructure:
    """Try each delimiter on the first rows, and take the one that gives the best table."""
    sample, delimiters = _sample(opener, file, options), options.delimiter or _DELIMITERS
    for name, start in () if options.format else _OTHER_FORMATS.items():
        if start.match(sample):
            raise BadData(
                f"{file} holds {name}, which is not read. Save the table as CSV, xlsx or "
                "Parquet. If it is a CSV file after all, set `format` to csv."
            )
    if hint := re.match(r'"?sep=(.)"?[;,\t]*(?=[\r\n])', sample, re.I | re.A):
        sample, delimiters = sample[hint.end() :], options.delimiter or hint[1]
    # The marks that the sample lacks would all read it alike.
    absent = [mark for mark in delimiters if mark not in sample]
    marks = (mark for mark in delimiters if mark not in absent[1:])
    lines = io.StringIO(sample, newline="").readlines()
    best = max((_Reading(lines, mark, expected, options) for mark in marks), key=_Reading.merit)
    if best.header is None:
        raise no_header(file, options)
    if best.has_open_header():
        raise open_quote(file, best.header.line)
    refuse_data_as_header(best.header, best.body, expected, file, options)
    above = max(best.last_lines.get(best.header.line, 0), 1 if hint else 0)
    return CsvStructure(best.dialect(), best.header, above, best.usual_width(), best.titles)


def refuse_binary(opener: Opener, file: str) -> None:
    """Name a file that is no text at all, for which no `encoding` would help."""
    with opener() as stream:
        start = stream.read(8)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise BadData(f"{file} is not CSV text, but {kind}")


def _sample(opener: Opener, file: str, options: FileOptions) -> str:
    data, lines = bytearray(), 0
    for chunk in utf8_chunks(opener, _SAMPLE_BYTES, file, options.encoding):
        data += chunk
        lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
        wanted_rows = SAMPLE_ROWS if len(data) < _MOST_SAMPLE_BYTES else 0
        if lines > (options.header_line or 0) + wanted_rows:
            break
        if len(data) > max(options.max_line_bytes, _SAMPLE_BYTES):
            if lines:
                break
            raise BadData(
                f"{file}, line 1: the row is longer than `max_line_bytes` "
                f"({options.max_line_bytes:,})."
            )
    else:
        data += b"\n"
    text = decoded(bytes(data), 1, file, options.encoding)
    return text[: max(text.rfind("\n"), text.rfind("\r")) + 1]


class _Reading:
    """The top of a file, as it looks with one delimiter."""

    def __init__(
        self, lines: list[str], delimiter: str, expected: Collection[str], options: FileOptions
    ) -> None:
        self.delimiter, self.expected, self._lines = delimiter, expected, lines
        self._is_quoted = options.quoting is not False
        self.last_lines: dict[int, int] = {}  # of each row, by its first line
        stated = options.header_line or 0
        rows = list(islice(self._rows(stated), SAMPLE_ROWS))
        self.header = find_header(rows, expected, options)
        self.titles = [row for row in rows if self.header and row.line < self.header.line]
        self.body = [row for row in rows if self.header and row.line > self.header.line]

    def _rows(self, from_line: int) -> Iterator[Row]:
        line = max(from_line, 1)
        skipped = line - 1
        dialect = Dialect(self.delimiter, quoted=self._is_quoted)
        reader = dialect.reader(islice(self._lines, skipped, None))
        for cells in reader:
            row = Row(line, cells)
            self.last_lines[line] = skipped + reader.line_num
            line = skipped + reader.line_num + 1
            if any(map(str.strip, cells)):
                yield row

    def has_open_header(self) -> bool:
        """Whether a quote in the header is never closed, and so swallows the rows."""
        if not self.header or self.body or self.header.line not in self.last_lines:
            return False
        own = self._lines[self.header.line - 1 : self.last_lines[self.header.line]]
        reader = Dialect(self.delimiter, quoted=self._is_quoted).reader([*own, "one more row"])
        return len(list(reader)) == 1

    def usual_width(self) -> int:
        widths = Counter(len(row.cells) for row in self.body)
        of_header = len(self.header.cells) if self.header else 0
        return max(widths, key=lambda width: (widths[width], width == of_header), default=of_header)

    def merit(self) -> tuple[int, ...]:
        if self.header is None:
            return ()
        # A title of two cells may have been taken for the header that stands below it.
        words = takewhile(lambda row: not re.match(r"\W*\d", row.cells[0]), self.body[:10])
        reaches = {self.header.reach, *(row.reach for row in words)}
        fitting = max(
            sum(len(row.cells) >= reach >= row.reach for row in self.body)
            for reach in reaches
            if reach >= self.header.reach
        )
        return self.header.known(self.expected), len(self.header.cells) > 1, fitting

    def dialect(self) -> Dialect:
        first = self.header.line if self.header and self.header.line else 1
        line = next(islice(self._lines, first - 1, None), "")
        bare = re.sub(QUOTED, "x", line).rstrip().rstrip(self.delimiter)
        marks = bare.count(self.delimiter)
        is_padded = self._is_quoted and 0 < marks == bare.count(f"{self.delimiter} ")
        return Dialect(self.delimiter, is_padded, self._is_quoted)
