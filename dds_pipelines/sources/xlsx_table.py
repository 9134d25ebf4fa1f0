"""A worksheet as a table. Cells that are numbers or dates stay so, whatever their display."""

import zipfile
from collections.abc import Collection, Iterator, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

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
from dds_pipelines.tabular.cells import MIXED
from dds_pipelines.tabular.headers import column_names, name_key

MAX_UNPACKED_BYTES = 2**30  # a worksheet is held in memory whole
_BATCH_CELLS = 200_000


class XlsxTable(Table):
    def __init__(
        self, opener: Opener, file: str, options: FileOptions, expected: Collection[str]
    ) -> None:
        self.file, self.options = file, options
        try:
            self._sheet = self._load(opener)
        except (CalamineError, zipfile.BadZipFile) as error:
            raise BadData(f"{file} cannot be read as a workbook: {error}.") from None
        top = islice(self._rows((options.header_line or 1) - 1), SAMPLE_ROWS)
        rows = [Row(line, list(map(_spelt, cells))) for line, cells in top]
        if (header := find_header(rows, expected, options)) is None:
            raise no_header(file, options)
        self._header_line = header.line
        self.names = column_names(header.cells[: header.reach], expected, file)

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen = self._chosen(names)
        whole = without_footer(self._batches(), _last_row, self.file, self.options)
        return (Batch(self.file, batch.data.select(chosen), batch.lines) for batch in whole)

    def _load(self, opener: Opener) -> CalamineSheet:
        with opener() as stream:
            if (
                sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
                > MAX_UNPACKED_BYTES
            ):
                raise BadData(f"{self.file} unpacks to more than 1 GB. Save it as CSV or Parquet.")
            stream.seek(0)
            book = CalamineWorkbook.from_filelike(stream)
        if wanted := self.options.sheet:
            for name in book.sheet_names:
                if name_key(name) == name_key(wanted):
                    return book.get_sheet_by_name(name)
            raise BadData(
                f'{self.file} has no sheet "{wanted}". {suggest(wanted, book.sheet_names)}'
            )
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        used = [sheet for sheet in map(book.get_sheet_by_name, shown) if sheet.start is not None]
        if len(used) > 1:
            names = ", ".join(f'"{sheet.name}"' for sheet in used)
            raise BadData(
                f"{self.file} has data in the sheets {names}. Set `sheet` to one of them."
            )
        if not used:
            raise no_header(self.file, FileOptions())
        return used[0]

    def _rows(self, below: int) -> Iterator[tuple[int, list[Any]]]:
        if self._sheet.start is None:
            return
        for line, cells in enumerate(self._sheet.iter_rows(), 1):
            if line > below and any(not isinstance(c, str) or c.strip() for c in cells):
                yield line, cells

    def _batches(self) -> Iterator[Batch]:
        rows, width = self._rows(self._header_line), len(self.names)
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
