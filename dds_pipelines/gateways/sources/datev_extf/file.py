"""One file in the DATEV format: a line about the batch, a line of titles, then the rows."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.sources.datev_extf.spec import EXTF_TABLES, POSTINGS
from dds_pipelines.gateways.sources.presets import read_preset
from dds_pipelines.sources.csv.records import Opener, utf8_chunks
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.folders import File
from dds_pipelines.sources.table import Batch
from dds_pipelines.sources.table_shape import Row
from dds_pipelines.tabular.arrays import amend, first_row, matches, tidy
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.parsing import ColumnParser

_REQUIRED = (1, 2, 7, 8, 10)
_SIDE, _DOCUMENT_DATE = "Soll/Haben-Kennzeichen", "Belegdatum"
_MARK = re.compile(r'(?:ï»¿)?"?(?:EXTF|DTVF)"?([;,\t])', re.I)
# The titles of a posting batch, or a posting: an amount and its side.
_POSTINGS = re.compile(r"""^"?(Umsatz[^;]*;"?Soll|[\d.,]+"?;"?[SH]"?;)""", re.M)
_ROUNDED = r"^\d([.,]\d+)?E\+[12]\d$"
# What line 1 says about every row of a posting batch, by its position there.
_BATCH_FIELDS = {"_batch": 17, "_record_type": 19, "_accounting_reason": 20, "_batch_currency": 22}


@cache
def _posting_columns() -> list[Column]:
    titles = read_preset("datev_extf")
    return [Column(*title, place in _REQUIRED) for place, title in enumerate(titles.items(), 1)]


@dataclass(frozen=True)
class ExtfFile:
    """One file in the DATEV format, with its header."""

    opener: Opener
    label: str
    options: FileOptions
    table: str
    tenant: str
    year_begins: date
    titles: tuple[str, ...]
    constants: dict[str, str | None]

    def reader(self) -> tuple[CsvTable, list[Column]]:
        """Producers write the titles of postings differently, so their place identifies them."""
        if not self.titles or self.titles[0].strip()[:1].isdigit():
            raise BadData(f"{self.label}: line 2 must hold the column titles.")
        known = _posting_columns() if self.table == POSTINGS else []
        names = (*(column.name for column in known), *self.titles[len(known) :])
        options = self.options.model_copy(update={"names": names})
        table = CsvTable(self.opener, self.label, options, pad_short_rows=True)
        return table, known + [Column(name) for name in table.names[len(known) :]]

    def columns(self) -> list[Column]:
        added = [*map(Column, self.constants), Column("_fiscal_year_start", "date")]
        return self.reader()[1] + added

    def batches(self, warn: Callable[[str], None]) -> Iterator[Batch]:
        table, columns = self.reader()
        parsers = list(map(table.parser, columns))
        constants = {name: pa.scalar(text, pa.string()) for name, text in self.constants.items()}
        constants["_fiscal_year_start"] = pa.scalar(self.year_begins)
        for batch in table.batches():
            values = {parser.column.name: self._values(batch, parser) for parser in parsers}
            values |= {name: pa.repeat(value, len(batch)) for name, value in constants.items()}
            yield Batch(self.label, pa.record_batch(values), batch.lines)
        table.report_nul(parsers, warn)

    def _values(self, batch: Batch, parser: ColumnParser) -> pa.Array:
        name, written = parser.column.name, batch.text(parser.column.name)
        if written.null_count == len(batch) and not parser.column.required:
            return pa.nulls(len(batch), parser.column.arrow_type)
        if parser.column.type == "date":
            completed = with_year(
                tidy(written), self.year_begins if name == _DOCUMENT_DATE else None
            )
            batch = Batch(batch.file, pa.record_batch({name: completed}), batch.lines)
        values = batch.values(parser)
        if (
            parser.column.type == "text"
            and (row := first_row(matches(values, _ROUNDED))) is not None
        ):
            raise BadData(
                f'{batch.place(row, name)}: "{values[row]}" is what a spreadsheet leaves of a long '
                "number. Export the file again, and do not save it from a spreadsheet."
            )
        if name == _SIDE and self.table == POSTINGS:
            values = pc.ascii_upper(values)
            if (row := first_row(pc.invert(matches(values, "^[SH]$")))) is not None:
                raise BadData(f'{batch.place(row, name)}: "{written[row]}" is neither S nor H.')
        return values


def with_year(days: pa.Array, year_begins: date | None) -> pa.Array:
    """TTMMJJJJ, and TTMM within a fiscal year, as TT.MM.JJJJ. A first zero may be missing."""

    def in_fiscal_year(short: pa.Array) -> pa.Array:
        assert year_begins
        short = pc.ascii_lpad(short, 4, "0")
        month_and_day = pc.replace_substring_regex(short, "(..)(..)", r"\2\1")
        early = pc.less(month_and_day, f"{year_begins:%m%d}")
        year = pc.if_else(early, str(year_begins.year + 1), str(year_begins.year))
        return pc.binary_join_element_wise(short, year, "")

    if year_begins:
        days = amend(days, matches(days, r"^\d{3,4}$"), in_fiscal_year)
    return pc.replace_substring_regex(days, r"^(\d\d?)(\d\d)(\d{4})$", r"\1.\2.\3")


def open_extf(file: File, encoding: str, by_tenant: Mapping[str, str]) -> ExtfFile | None:
    """None for a file of another kind. `by_tenant` holds the encodings of some tenants."""
    # Line 1 names the tenant in ASCII, and Latin-1 takes any bytes.
    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    if not (first := _opened(file, encoding if is_wide else "latin-1")):
        return None
    encoding = by_tenant.get(first.tenant) or by_tenant.get(
        first.tenant.partition("-")[2], encoding
    )
    with suppress(BadData):
        first = _opened(file, encoding) or first
    # In a wrong encoding, it fails only its own slice, when it is read.
    return replace(first, options=first.options.model_copy(update={"encoding": encoding}))


def _opened(file: File, encoding: str) -> ExtfFile | None:
    label = file.name
    top = next(utf8_chunks(file.open, 2**15, label, encoding), b"").decode(errors="replace")
    if not (mark := _MARK.match(top)):
        # Passing over a damaged batch would replace its year without its postings.
        if label.rpartition("/")[2].upper().startswith(("EXTF", "DTVF")) or _POSTINGS.search(top):
            raise damaged(label)
        return None
    reader = csv.reader(io.StringIO(top, newline=""), delimiter=mark[1])
    field = dict(enumerate((cell.strip() for cell in next(reader)), 1))
    titles = next((cells for cells in reader if any(map(str.strip, cells))), [])
    table = EXTF_TABLES.get(_number(field, 3, "Formatkategorie", label), "")
    about = {name: field.get(place) or None for name, place in _BATCH_FIELDS.items()}
    return ExtfFile(
        file.open,
        label,
        FileOptions(encoding=encoding, delimiter=mark[1], header_line=reader.line_num, decimal=","),
        table,
        tenant=f"{_number(field, 11, 'Berater', label)}-{_number(field, 12, 'Mandant', label)}",
        year_begins=_year_begins(field.get(13, ""), label),
        titles=tuple(titles[: Row(2, titles).reach]),
        constants=about if table == POSTINGS else {},
    )


def damaged(label: str) -> BadData:
    """The error for a file that lacks a DATEV header."""
    return BadData(
        f"{label} does not begin with EXTF or DTVF and a known format, so it may be damaged. "
        "Restore it or take it out of the folder. If it is whole, check `encoding`."
    )


def _number(field: dict[int, str], place: int, name: str, label: str) -> str:
    if not re.fullmatch("[0-9]{1,9}", text := field.get(place, "")):
        raise BadData(f'{label}, line 1, field {place} ({name}): "{text}" is not a number.')
    return str(int(text))


def _year_begins(text: str, label: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise BadData(f'{label}, line 1, field 13 (WJ-Beginn): "{text}" is not a date.') from None
