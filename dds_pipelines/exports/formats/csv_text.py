"""Fields and rows as a target's CSV settings want them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.config.target_spec import CsvFormat
from dds_pipelines.exports.formats.protocol import DoesNotFit
from dds_pipelines.exports.series.readings import text_array
from dds_pipelines.tabular.arrays import bytes_of, map_distinct, offsets_of

# What a spreadsheet would evaluate. A plain negative number is harmless.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+([.,]\d+)?")


class CsvText:
    """Quotes, joins and encodes fields by a target's CSV settings."""

    def __init__(self, csv: CsvFormat) -> None:
        self.csv, self.delimiter = csv, csv.delimiter
        self.newline = "\r\n" if csv.line_ending == "crlf" else "\n"
        self._special = re.compile(f'[{re.escape(csv.delimiter)}"\r\n]')
        self._quotes_numbers = csv.quoting == "all" or csv.decimal == csv.delimiter
        self.missing = self._quoted(csv.missing, csv.quoting == "all")

    def field(self, text: str) -> str:
        """Users' text, which a spreadsheet must show rather than evaluate."""
        if self.csv.escape_formulas and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            text = f"'{text}"
        return self._quoted(text, self.csv.quoting != "minimal")

    def row(self, texts: Iterable[str]) -> str:
        return self.delimiter.join(map(self.field, texts))

    def document(self, rows: Iterable[Iterable[str]]) -> bytes:
        return self.opening(self.newline.join(map(self.row, rows)) + self.newline)

    def opening(self, text: str) -> bytes:
        """The start of a file."""
        mark = "\ufeff" if self.csv.starts_with_mark else ""
        return bytes(self.encoded((mark + text).encode()))

    def encoded(self, utf8: Any) -> Any:
        if self.csv.codec == "utf-8":
            return utf8
        try:
            return str(utf8, "utf-8").encode(self.csv.codec)
        except UnicodeEncodeError as error:
            sign = error.object[error.start]
            raise DoesNotFit(
                f'The target\'s encoding, {self.csv.encoding}, has no "{sign}". '
                "Use utf-8, or change the name or label that holds it."
            ) from None

    def stamps(self, stamps: pa.Array) -> pa.Array:
        sample = stamps[0].as_py()
        if self.csv.quoting == "minimal" and not self._special.search(sample):
            return stamps
        return _in_quotes(pc.replace_substring(stamps, '"', '""') if '"' in sample else stamps)

    def flags(self, flags: pa.Array) -> pa.Array:
        return map_distinct(flags, self.field)

    def numbers(self, values: pa.Array) -> pa.Array:
        text, offsets = values, offsets_of(values)
        if self.csv.decimal == ",":
            data = np.frombuffer(bytes_of(values), np.uint8)
            # In ASCII, the comma stands two places before the full stop.
            text = text_array(offsets - offsets[0], data - (data == ord(".")).view(np.uint8) * 2)
        if self._quotes_numbers:
            text = _in_quotes(text)
        if (self.missing or self._quotes_numbers) and (empty := np.diff(offsets) == 0).any():
            return pc.if_else(empty, self.missing, text)
        return text

    def _quoted(self, text: str, always: bool) -> str:
        return (
            '"{}"'.format(text.replace('"', '""')) if always or self._special.search(text) else text
        )


def _in_quotes(text: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('"', text, '"', "")
