"""Cuts the data file of an audit export into records and fields.

The CSV reader does not serve here: the standard allows any text as a delimiter or quote, and many
producers do not double a quote within a text.
"""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.sources.gdpdu.index import RecordFormat
from dds_pipelines.sources.csv.records import marked_encoding, refuse_garbling, wrong_encoding
from dds_pipelines.sources.folders import File
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import amend, first_row
from dds_pipelines.tabular.headers import name_key

_CHUNK, _LONGEST_RECORD = 2**20, 4 * 2**20


def text_batches(file: File, layout: RecordFormat) -> Iterator[Batch]:
    """The fields as written. A batch's `lines` are the numbers of its records."""
    names = [field.column.name for field in layout.fields]
    is_first = True
    for rows, numbers in _records(file, layout):
        if layout.column_delimiter:
            columns = [_unquoted(pa.array(cells), layout.quote) for cells in rows]
        else:
            columns = _sliced(pa.array(rows[0]), numbers, layout, file.name)
        batch = Batch(file.name, pa.record_batch(columns, names), numbers)
        if is_first and _holds_titles(batch):
            batch = Batch(file.name, batch.data[1:], numbers[1:])
        is_first = False
        yield batch


def _holds_titles(batch: Batch) -> bool:
    """Whether the first record names the columns, which not every producer declares."""
    names = list(map(name_key, batch.data.schema.names))
    cells = [name_key(column[0].as_py()) for column in batch.data.columns]
    if cells != names and sorted(cells) == sorted(names):
        raise BadData(f"{batch.file} has its columns in another order than index.xml.")
    return 2 * sum(map(str.__eq__, cells, names)) > len(names)


def _records(
    file: File, layout: RecordFormat
) -> Iterator[tuple[list[tuple[str, ...]], np.ndarray]]:
    """The raw fields by column, and the numbers of their records, chunk by chunk."""
    with _opened(file, layout) as stream:
        text, done, is_over = stream.read(_CHUNK).removeprefix("\ufeff"), 0, False
        cutter = _Cutter(layout, text)
        while not is_over:
            is_over = not (more := stream.read(_CHUNK))
            if is_over:
                text = cutter.closed(text)
            elif text.endswith("\r"):
                text, more = text[:-1], "\r" + more
            while done + 1 < layout.first_record and (title := cutter.any_record.match(text)):
                text, done = text[title.end() :], done + 1
            rows, text = cutter.cut(text) if done + 1 >= layout.first_record else ([], text)
            if layout.last_record is not None and done + len(rows) >= layout.last_record:
                rows, text, is_over = rows[: max(layout.last_record - done, 0)], "", True
            places = [place for place, row in enumerate(rows) if not row[0]]
            if places:
                filled = rows if len(places) == len(rows) else [rows[place] for place in places]
                yield list(zip(*filled, strict=True))[1:-1], np.array(places) + done + 1
            done += len(rows)
            if len(text) > _LONGEST_RECORD or (is_over and text not in ("", cutter.stopper)):
                raise BadData(f"{file.name}, record {done + 1}: {cutter.fault(text)}")
            text += more
        if layout.last_record is not None and done < layout.last_record:
            raise BadData(
                f"{file.name} has {counted(done, 'record')}, but index.xml announces "
                f"{layout.last_record:,}. It may be cut off."
            )


@contextmanager
def _opened(file: File, layout: RecordFormat) -> Iterator[io.TextIOWrapper]:
    encoding = marked_encoding(file.open) or layout.encoding
    refuse_garbling(file.open, file.name, encoding)
    with file.open() as stream:
        start, left = stream.read(min(layout.skipped_bytes, 2)), max(layout.skipped_bytes - 2, 0)
        while left and (skipped := stream.read(min(left, _CHUNK))):
            left -= len(skipped)
        if start and encoding == "utf-16":
            encoding += "-be" if start == codecs.BOM_UTF16_BE else "-le"
        try:
            yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError:
            raise wrong_encoding(file.name, encoding) from None


class _Cutter:
    """Regular expressions for the records of one file."""

    def __init__(self, layout: RecordFormat, sample: str) -> None:
        self._layout, self._end = layout, layout.record_delimiter
        ends, starts = re.escape(self._end), self._end[0]
        # Line ends are converted on the way, but in a file with CRLF a bare LF is text.
        if self._end in ("\n", "\r") or (self._end == "\r\n" and self._end not in sample):
            ends, starts = r"(?:\r\n|[\r\n])", "\r\n"
        self._ends, self.stopper = ends, ""
        stops, quote = ends, re.escape(layout.quote)
        if delimiter := re.escape(layout.column_delimiter):
            stops, starts = f"{delimiter}|{ends}", starts + layout.column_delimiter[0]
        field = rf"(?:[^{re.escape(starts)}]++|(?!{stops}).)*+"
        if layout.record_length:
            self._ends, field = "", f".{{{layout.record_length}}}"
        elif delimiter and quote:
            inner = f"[^{re.escape(layout.quote[0])}]++|{quote}{quote}|(?!{quote})."
            # The standard's way, perhaps not yet whole; else up to a quote before a delimiter.
            proper = rf"{quote}(?:{inner})*+(?:{quote}(?={stops})|(?:{quote})?\Z)"
            loose = rf"{quote}(?:(?!{ends}).)*?{quote}(?={stops})"
            field, self.stopper = f"(?>{proper}|{loose}|(?!{quote}){field})", f"{layout.quote}\0"
        self._field = field
        self.any_record = re.compile(field if layout.record_length else f".*?{ends}", re.S)
        record = delimiter.join([f"({field})"] * (len(layout.fields) if delimiter else 1))
        # Some producers end each record with a delimiter. The first record decides.
        spaces = " *" if delimiter and layout.column_delimiter != " " else ""
        blank = f"({spaces}{ends})" if self._ends else "(?!)()"
        self._patterns = [
            re.compile(f"{blank}|{record}{last}{self._ends}|(.+)", re.S) for last in ("", delimiter)
        ]

    def closed(self, text: str) -> str:
        """The file's last text, with a delimiter and a sign that ends any open quote."""
        text = text.removesuffix("\x1a")
        if self._layout.record_length:
            return text if len(text) % self._layout.record_length == 0 else text.rstrip("\r\n")
        is_open = text and not re.search(rf"{self._ends}\Z", text[-len(self._end) - 1 :])
        return text + (self._end if is_open else "") + self.stopper

    def cut(self, text: str) -> tuple[list[tuple[str, ...]], str]:
        """The whole records, and the rest. A record's first group is set if it is blank."""
        for pattern in self._patterns:
            rows = pattern.findall(text)
            rest = rows.pop()[-1] if rows and rows[-1][-1] else ""
            if any(not row[0] for row in rows):
                self._patterns = [pattern]
                break
        return rows, rest

    def fault(self, text: str) -> str:
        """Why the text does not start with a record."""
        layout, count, place = self._layout, 0, 0
        if not layout.column_delimiter:
            return "it is not as long as index.xml says. The file may be cut off."
        step = re.compile(
            f"{self._field}(?:({re.escape(layout.column_delimiter)})|{self._ends})", re.S
        )
        while match := step.match(text, place):
            count, place = count + 1, match.end()
            if match[1] is None:
                return (
                    f"it has {counted(count, 'field')}, but index.xml describes "
                    f'{len(layout.fields)}, separated by "{layout.column_delimiter}".'
                )
        return f"field {count + 1} has a quote that is never closed, or the record never ends."


def _unquoted(cells: pa.Array, quote: str) -> pa.Array:
    def bare(quoted: pa.Array) -> pa.Array:
        inner = pc.utf8_slice_codeunits(quoted, len(quote), -len(quote))
        return pc.replace_substring(inner, quote * 2, quote)

    return amend(cells, pc.starts_with(cells, quote), bare) if quote else cells


def _sliced(
    records: pa.Array, numbers: np.ndarray, layout: RecordFormat, file: str
) -> list[pa.Array]:
    spans = [(field.span, field.column.type) for field in layout.fields if field.span]
    # Blanks at the end of a last text may be missing, but a number must be whole.
    least = max(start if kind == "text" else end for (start, end), kind in spans)
    if (row := first_row(pc.less(pc.utf8_length(records), least))) is not None:
        raise BadData(f"{file}, record {numbers[row]}: it is shorter than index.xml says.")
    return [pc.utf8_slice_codeunits(records, *span) for span, _ in spans]
