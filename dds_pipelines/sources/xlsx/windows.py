"""Reads a worksheet some thousand rows at a time.

calamine holds a sheet and all shared strings in memory, with every empty cell. So each run of rows
is handed to it as a small workbook of its own, with just the strings that those rows use.

That buys memory, and costs time. An export from a sheet of five million cells took 173 MB and
6.9 CPU seconds this way, and 447 MB and 5.0 seconds with the whole sheet in calamine.
"""

import re
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import numpy.typing as npt
from python_calamine import CalamineWorkbook

from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.sources.xlsx.extent import extent_of
from dds_pipelines.sources.xlsx.parts import MAX_ELEMENT_BYTES, ElementRun, Package, TooLarge, runs
from dds_pipelines.sources.xlsx.strings import SharedStrings
from dds_pipelines.tabular.arrays import bytes_of, offsets_of

_MAX_AREA = 500_000  # cells in the rectangle around a window, the empty ones too
_SHARED = re.compile(
    rb"""(t=["']s["'][^<>]*(?<!/)>\s*"""
    rb"(?:<(?:[\w.-]+:)?f\b[^<>]*(?:/>|>[^<]*<[^<>]*>)\s*)?"  # its formula
    rb"(?:<(?:[\w.-]+:)?is>(?s:.{0,4000}?)is>\s*)?"  # text that does not belong there
    rb"<(?:[\w.-]+:)?v\b[^<>]*>)([^<]+)"
)
# Stands in for the result of a formula that was saved without one.
NO_RESULT = "#NO_RESULT!"
_FORMULA_ALONE = re.compile(
    rb"<(?P<prefix>(?:[\w.-]+:)?)c\b(?P<attributes>[^<>]*+)>\s*"
    rb"<(?P=prefix)f\b[^<>]*+(?:(?<=/)>|>[^<]*+<[^<>]*>)\s*"
    rb"(?P<empty><(?P=prefix)v\b[^<>]*+(?:(?<=/)>|>\s*</[^<>]*>)\s*)?</(?P=prefix)c>"
)
_CELL_TYPE = re.compile(rb"""\st=["'](\w*)["']""")


class SheetWindow(NamedTuple):
    """A rectangle of cells from a worksheet."""

    first_line: int
    first_column: int  # 0 is column A
    rows: list[list[Any]]  # all of one length; None is an empty cell


def windows(
    archive: ZipFile, package: Package, part: str, mark_formulas: bool = False
) -> Generator[SheetWindow, None, None]:
    """Read a worksheet from top to bottom, one window at a time."""
    with tempfile.TemporaryFile() as file:
        unread = package.strings_part and runs(archive, package.strings_part, b"sst", b"si")
        strings = SharedStrings(unread or iter(()), file)
        rows = runs(archive, part, b"sheetData", b"row")
        rows = map(_with_marked_formulas, rows) if mark_formulas else rows
        with closing(prefetch(_excerpts(package, rows, strings))) as excerpts:
            yield from (window for window in map(_load, excerpts) if window.rows)
        strings.finish()


def _with_marked_formulas(run: ElementRun) -> ElementRun:
    """calamine reads a formula without a saved result as an empty cell."""

    def marked(cell: re.Match[bytes]) -> bytes:
        if cell["empty"] and _CELL_TYPE.findall(cell["attributes"]) == [b"str"]:
            return cell[0]  # the result is empty text
        attributes = _CELL_TYPE.sub(b"", cell["attributes"])
        return b'<c%b t="str"><v>%b</v></c>' % (attributes, NO_RESULT.encode())

    has_formulas = b"<f" in run.xml or b":f" in run.xml
    return run._replace(xml=_FORMULA_ALONE.sub(marked, run.xml)) if has_formulas else run


def _excerpts(
    package: Package, rows: Iterator[ElementRun], strings: SharedStrings
) -> Iterator[BytesIO]:
    line = 0
    for whole in rows:
        waiting = [whole]
        while waiting:
            extent = extent_of(run := waiting.pop(), line)
            if extent.area > _MAX_AREA or not (own := _with_own_strings(run, strings)):
                waiting += reversed(_halves(run))
                continue
            # Rows need not state their number, so an empty one in front carries the count on.
            above = b'<row r="%d"></row>' % line if line else b""
            sheet = b"%b<worksheet><sheetData>%b%b</sheetData></worksheet>"
            yield package.excerpt(sheet % (run.declaration, above, own[0]), own[1])
            line = extent.last_line


def _load(excerpt: BytesIO) -> SheetWindow:
    with CalamineWorkbook.from_filelike(excerpt) as book:
        sheet = book.get_sheet_by_index(0, load_merged_cells=False)
    row, column = sheet.start or (0, 0)
    return SheetWindow(row + 1, column, sheet.to_python(preserve_errors=True, empty_as_none=True))


def _with_own_strings(run: ElementRun, strings: SharedStrings) -> tuple[bytes, bytes] | None:
    """The rows with their strings numbered anew, and those strings. None if they are too long."""
    pieces = _SHARED.split(run.xml)
    numbers = np.fromiter(map(int, pieces[2::3]), np.int64)
    distinct, places, uses = np.unique(numbers, return_inverse=True, return_counts=True)
    elements, size = [], 0
    for some in strings.take(distinct):
        size += int(np.diff(offsets_of(some)) @ uses[: len(some)])
        if size > MAX_ELEMENT_BYTES:
            return None
        elements.append(bytes_of(some))
        uses = uses[len(some) :]
    pieces[2::3] = _numerals(len(distinct).bit_length())[places].tolist()
    return b"".join(pieces), strings.part(elements)


@cache
def _numerals(bits: int) -> npt.NDArray[np.object_]:
    return np.arange(2**bits).astype("S").astype(object)


def _halves(run: ElementRun) -> list[ElementRun]:
    rows = run.opening(b"row", run.tags())
    if len(rows) < 2:
        raise TooLarge("has a row with more than 8 MB of text, or with cells far outside it")
    middle = rows[len(rows) // 2]
    return [run._replace(xml=run.xml[:middle]), run._replace(xml=run.xml[middle:])]
