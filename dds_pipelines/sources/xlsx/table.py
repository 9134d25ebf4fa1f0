"""A worksheet as a table."""

import zlib
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.sources.csv.records import Opener
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.footers import without_footer
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.sources.table_shape import (
    SAMPLE_ROWS,
    Lines,
    Row,
    find_header,
    no_header,
    refuse_data_as_header,
)
from dds_pipelines.sources.xlsx.cells import mixed
from dds_pipelines.sources.xlsx.parts import Package, SheetEntry, TooLarge
from dds_pipelines.sources.xlsx.windows import NO_RESULT, SheetWindow, windows
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.headers import column_names, name_key

# Empty cells cost time too. A filled one takes some 35 bytes, so 99 in 100 may be empty.
_FREE_CELLS, _CELLS_PER_BYTE = 2_000_000, 4
_BATCH_CELLS = 200_000
_DAMAGE = (
    *(BadZipFile, zlib.error, EOFError, RuntimeError),  # the last: encrypted or oddly packed
    *(ExpatError, CalamineError, KeyError, ValueError, OverflowError),
)


class _Grid(NamedTuple):
    """Rows that are not blank. Columns without any value are left out."""

    columns: dict[int, pa.StructArray]  # by place, from 0 for column A
    lines: Lines

    def where(self, mask: np.ndarray) -> "_Grid":
        if mask.all():
            return self
        return _Grid({p: cells.filter(mask) for p, cells in self.columns.items()}, self.lines[mask])

    def rows(self, count: int) -> list[tuple[int, dict[int, str]]]:
        text = {place: as_text(cells[:count]).to_pylist() for place, cells in self.columns.items()}
        return [
            (line, {place: cells[row] for place, cells in text.items() if cells[row]})
            for row, line in enumerate(self.lines[:count].tolist())
        ]


class _Found(NamedTuple):
    sheet: SheetEntry
    left: int  # the first column that is in use
    header: Row
    top: list[Row]


class XlsxTable(TabularFile):
    """A worksheet whose header has been found."""

    def __init__(
        self,
        opener: Opener,
        file: str,
        options: FileOptions,
        expected: Collection[str],
        *,
        tolerant: bool = False,
    ) -> None:
        self.file, self.options, self._opener, self.tolerant = file, options, opener, tolerant
        with self._archive() as archive:
            self._package = Package(archive)
        tables = [found for sheet in self._sheets() if (found := self._find(sheet, expected))]
        self._sheet, self._left, self._header, top = self._choose(tables, expected)
        self.titles = [row for row in top if row.line < self._header.line]
        refuse_data_as_header(self._header, top, expected, file, options)
        self.header = self._header.names(expected)
        self.names = column_names(self.header, expected, file)

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Batch]:
        chosen = self._chosen(names)
        whole = without_footer(self._batches(), _last_row, self.file, self.options)
        return (self._calculated(replace(b, data=b.data.select(chosen))) for b in whole)

    def _calculated(self, batch: Batch) -> Batch:
        faults = dict(batch.faults)
        for name, cells in zip(batch.data.schema.names, batch.data.columns, strict=True):
            for row in np.flatnonzero(pc.equal(cells.field(0), NO_RESULT).fill_null(False)):
                message = (
                    f"{batch.place(int(row), name)}: the formula was saved without its result. "
                    "Open the workbook in a spreadsheet program and save it again, or list "
                    f'"{NO_RESULT}" under `missing` to read such cells as empty.'
                )
                self._note(faults, batch.lines[row], message)
        return replace(batch, faults=faults)

    @contextmanager
    def _archive(self) -> Iterator[ZipFile]:
        try:
            with self._opener() as stream, ZipFile(stream) as archive:
                yield archive
        except TooLarge as error:
            raise BadData(f"{self.file} {error}. Save it as CSV or Parquet.") from None
        except _DAMAGE as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadData(f"{self.file} cannot be read as an xlsx workbook: {why}.") from None

    def _sheets(self) -> list[SheetEntry]:
        sheets, wanted = self._package.sheets, self.options.sheet
        if not wanted:
            return [sheet for sheet in sheets if sheet.visible]
        if named := [sheet for sheet in sheets if name_key(sheet.name) == name_key(wanted)]:
            return named
        remedy = suggest(wanted, [sheet.name for sheet in sheets])
        raise BadData(f'{self.file} has no sheet "{wanted}". {remedy}')

    def _windows(self, sheet: SheetEntry, width: int = 0) -> Generator[SheetWindow, None, None]:
        mark_formulas = NO_RESULT not in self.options.missing
        with (
            self._archive() as archive,
            closing(windows(archive, self._package, sheet.part, mark_formulas)) as parts,
        ):
            cells = _FREE_CELLS + _CELLS_PER_BYTE * archive.getinfo(sheet.part).file_size
            for window in parts:
                cells -= len(window.rows) * max(width, len(window.rows[0]))
                if cells < 0:
                    raise BadData(
                        f'{self.file}: sheet "{sheet.name}" has millions of cells, nearly all '
                        "empty. Delete the values far to the right of the table."
                    )
                yield window

    def _find(self, sheet: SheetEntry, expected: Collection[str]) -> _Found | None:
        top: list[tuple[int, dict[int, str]]] = []
        used: set[int] = set()
        with closing(self._windows(sheet)) as parts:
            for grid in map(_grid, parts):
                used.update(grid.columns)
                below = grid.where(grid.lines >= (self.options.header_line or 1))
                top += below.rows(SAMPLE_ROWS - len(top))
                # Without a header, a first column may stay empty for long.
                if len(top) == SAMPLE_ROWS and (0 in used or not self.options.names):
                    break
        if not top:
            return None
        places = range(min(used), max(used) + 1)
        rows = [Row(line, [cells.get(place, "") for place in places]) for line, cells in top]
        header = find_header(rows, expected, self.options)
        return header and _Found(sheet, places.start, header, rows)

    def _choose(self, tables: list[_Found], expected: Collection[str]) -> _Found:
        """Sheets of notes are passed over. Between two that could be meant, only the user knows."""
        if not tables:
            raise no_header(self.file, self.options)
        likely = (
            [table for table in tables if table.header.known(expected)]
            or [table for table in tables if table.header.filled > 1]
            or tables
        )
        if len(likely) > 1:
            names = ", ".join(f'"{table.sheet.name}"' for table in likely)
            raise BadData(f"{self.file} has tables in {names}. Set `sheet` to one of them.")
        return likely[0]

    def _batches(self) -> Iterator[Batch]:
        places = range(self._left, self._left + len(self.names))
        size = max(_BATCH_CELLS // len(places), 1)
        for whole in map(_grid, self._windows(self._sheet, len(places))):
            grid = self._without_header(whole.where(whole.lines > self._header.line))
            faults: dict[int, str] = {}
            for place in sorted(grid.columns.keys() - set(places)):
                side = "left of the first" if place < self._left else "right of the last"
                for line in grid.lines[np.asarray(_filled(grid.columns[place]))]:
                    message = (
                        f"{self.file}, cell {_letters(place)}{line}: a value stands to the {side} "
                        "column name. Give its column a name, or set `header_line`."
                    )
                    self._note(faults, line, message)
            empty = mixed([None] * len(grid.lines))
            data = pa.record_batch([grid.columns.get(p, empty) for p in places], list(self.names))
            for row in range(0, len(data), size):
                yield Batch(self.file, data[row : row + size], grid.lines[row : row + size], faults)

    def _without_header(self, grid: _Grid) -> _Grid:
        """Tables pasted below one another repeat it. A lone name may well be a value too."""
        repeats = np.full(len(grid.lines), len(self.names) > 1)
        for place in {*grid.columns, *range(self._left, self._left + len(self.names))}:
            if not repeats.any():
                break
            name = dict(enumerate(self._header.cells, self._left)).get(place, "")
            if (cells := grid.columns.get(place)) is None:
                repeats &= not name
            else:
                same = pc.equal(cells.field(0), name) if name else as_text(cells).is_null()
                repeats &= np.asarray(same.fill_null(False))
        return grid.where(~repeats)


def _grid(window: SheetWindow) -> _Grid:
    columns = {
        place: mixed(cells)
        for place, cells in enumerate(zip(*window.rows, strict=True), window.first_column)
        if any(cell not in (None, "") for cell in cells)
    }
    filled = np.zeros(len(window.rows), np.bool_)
    for cells in columns.values():
        if filled.all():
            break
        filled |= np.asarray(_filled(cells))
    return _Grid(columns, window.first_line + np.arange(len(filled))).where(filled)


def _filled(cells: pa.StructArray) -> pa.BooleanArray:
    return pc.not_equal(pc.utf8_trim_whitespace(as_text(cells)), "").fill_null(False)


def _last_row(batch: Batch) -> list[str | None]:
    return [batch.text(name)[-1].as_py() for name in batch.data.schema.names]


def _letters(place: int) -> str:
    return (_letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)
