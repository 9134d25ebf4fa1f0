"""A worksheet as a table. Cells that are numbers or dates stay so, whatever their display."""

import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.sources.csv_records import Opener
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table import Batch, Table
from dds_pipelines.sources.table_shape import (
    SAMPLE_ROWS,
    Row,
    find_header,
    no_header,
    without_footer,
)
from dds_pipelines.sources.xlsx_parts import check_unpacked_size, error_cells
from dds_pipelines.tabular.cells import MIXED
from dds_pipelines.tabular.headers import column_names, name_key

_BATCH_CELLS = 200_000


class _Sheet:
    def __init__(self, book: CalamineWorkbook, archive: zipfile.ZipFile, name: str, file: str):
        self.name = name
        self._errors = error_cells(archive, name, file)
        self._cells = book.get_sheet_by_name(name, load_merged_cells=False)

    def rows(self, below: int) -> Iterator[tuple[int, list[Any]]]:
        """Those that are not blank, with their lines."""
        if self._cells.start is None:
            return
        for line, cells in enumerate(self._cells.iter_rows(), 1):
            for place, error in self._errors.get(line, {}).items():
                cells[place - self._cells.start[1]] = error
            if line > below and any(not isinstance(c, str) or c.strip() for c in cells):
                yield line, cells

    def header(self, expected: Collection[str], options: FileOptions) -> Row | None:
        top = islice(self.rows((options.header_line or 1) - 1), SAMPLE_ROWS)
        rows = [Row(line, list(map(_spelt, cells))) for line, cells in top]
        return find_header(rows, expected, options) if rows else None


class XlsxTable(Table):
    def __init__(
        self, opener: Opener, file: str, options: FileOptions, expected: Collection[str]
    ) -> None:
        self.file, self.options = file, options
        try:
            sheets = self._load(opener)
        except (CalamineError, zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
            raise BadData(f"{file} cannot be read as an xlsx workbook: {error}.") from None
        self._sheet, header = self._choose(sheets, expected)
        self._header_line, self._header = header.line, list(header.cells)
        self.names = column_names(header.cells[: header.reach], expected, file)

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen = self._chosen(names)
        whole = without_footer(self._batches(), _last_row, self.file, self.options)
        return (Batch(self.file, batch.data.select(chosen), batch.lines) for batch in whole)

    def _load(self, opener: Opener) -> list[_Sheet]:
        with opener() as stream, zipfile.ZipFile(stream) as archive:
            check_unpacked_size(archive, self.file)
            stream.seek(0)
            book = CalamineWorkbook.from_filelike(stream)
            sheets = [s for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            names = [s.name for s in sheets if s.visible == SheetVisibleEnum.Visible]
            if wanted := self.options.sheet:
                names = [s.name for s in sheets if name_key(s.name) == name_key(wanted)]
                if not names:
                    remedy = suggest(wanted, book.sheet_names)
                    raise BadData(f'{self.file} has no sheet "{wanted}". {remedy}')
            return [_Sheet(book, archive, name, self.file) for name in names]

    def _choose(self, sheets: list[_Sheet], expected: Collection[str]) -> tuple[_Sheet, Row]:
        """Sheets of notes are passed over. Between two that could be meant, only the user knows."""
        tables = [(s, header) for s in sheets if (header := s.header(expected, self.options))]
        if not tables:
            raise no_header(self.file, self.options)
        likely = (
            [(sheet, header) for sheet, header in tables if header.known(expected)]
            or [(sheet, header) for sheet, header in tables if header.filled > 1]
            or tables
        )
        if len(likely) > 1:
            names = ", ".join(f'"{sheet.name}"' for sheet, _ in likely)
            raise BadData(f"{self.file} has tables in {names}. Set `sheet` to one of them.")
        return likely[0]

    def _batches(self) -> Iterator[Batch]:
        rows, width = self._sheet.rows(self._header_line), len(self.names)
        if width > 1:  # tables pasted below one another repeat their header
            rows = (row for row in rows if row[1] != self._header)
        while some := list(islice(rows, max(_BATCH_CELLS // width, 1))):
            for line, cells in some:
                if any(_spelt(cell).strip() for cell in cells[width:]):
                    raise BadData(
                        f"{self.file}, line {line}: a value stands to the right of the last "
                        "column name. Give its column a name, or set `header_line`."
                    )
            columns = list(zip(*(cells for _, cells in some), strict=True))[:width]
            columns += [("",) * len(some)] * (width - len(columns))
            data = pa.record_batch(list(map(_mixed, columns)), list(self.names))
            yield Batch(self.file, data, np.array([line for line, _ in some]))


def _last_row(batch: Batch) -> list[str | None]:
    return [batch.text(name)[-1].as_py() for name in batch.data.schema.names]


def _mixed(cells: Sequence[Any]) -> pa.Array:
    written = [cell or None if isinstance(cell, str) else None for cell in cells]
    plain = [None if isinstance(cell, str) else _spelt(cell) for cell in cells]
    sides = [pa.array(side, pa.string()) for side in (written, plain)]
    return pa.StructArray.from_arrays(sides, fields=list(MIXED))


def _spelt(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        return f"{Decimal(text):f}" if "e-" in text else text
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
