"""Leaves out the totals and remarks below a table, and never a row of data."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Protocol, Self, TypeVar

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table_shape import Lines, Row

# A footer is told from the data by comparing it with this many rows above it, or with fewer
# if they are very long.
_ROWS_COMPARED, _MOST_HELD_BYTES = 50, 16 * 2**20
# The `footer_label` for a footer that starts with no fixed text, such as a count.
_ANY_ROW = "*"
_TOTALS = r"(grand |sub)?totals?|sum|(gesamt|end)?summe|gesamt(ergebnis)?|i alt"
_TOTAL = re.compile(_TOTALS, re.I)
_LIKE_A_TOTAL = re.compile(rf"({_TOTALS}|(end)?saldo|balance)\b", re.I)
_FOOTER_LABEL = re.compile(rf"({_TOTALS}|count|anzahl|antal|records|rows|trailer|eof)\b", re.I)
_LETTER = re.compile(r"[^\W\d_]")


class RowBlock(Protocol):
    """Consecutive rows of a file in any format."""

    @property
    def lines(self) -> Lines:
        """The line on which each row starts."""

    @property
    def nbytes(self) -> int:
        """The memory that the rows take."""

    def head(self, count: int) -> Self:
        """The first `count` rows."""


Block = TypeVar("Block", bound=RowBlock)
LastRow = Callable[[Block], Sequence[str | None]]


def without_footer(
    blocks: Iterable[Block], last_row: LastRow[Block], file: str, options: FileOptions
) -> Iterator[Block]:
    """Leave out the stated footer, and refuse an unstated total, which would double every sum."""
    held: deque[Block] = deque()
    stated = options.footer_rows or int(bool(options.footer_label))

    def can_spare_first() -> bool:
        compared = _ROWS_COMPARED * (sum(b.nbytes for b in held) <= _MOST_HELD_BYTES)
        return sum(len(b.lines) for b in held) - len(held[0].lines) >= max(stated, 1) + compared

    for block in blocks:
        if len(block.lines):
            held.append(block)
        while held and can_spare_first():
            yield held.popleft()
    footer = _footer_size(_upwards(list(held), last_row), stated, file, options) if held else 0
    left = sum(len(block.lines) for block in held) - footer
    for block in held:
        if left > 0:
            yield block.head(left)
        left -= len(block.lines)


def _upwards(blocks: Sequence[Block], last_row: LastRow[Block]) -> Iterator[Row]:
    for block in reversed(blocks):
        for count in range(len(block.lines), 0, -1):
            cells = [(cell or "").strip() for cell in last_row(block.head(count))]
            yield Row(int(block.lines[count - 1]), cells)


def _footer_size(upwards: Iterator[Row], stated: int, file: str, options: FileOptions) -> int:
    if not stated and options.footer_rows == 0:
        return 0
    last = list(islice(upwards, stated or 1))
    if label := options.footer_label:
        for size, row in reversed(list(enumerate(last, 1))):
            if label == _ANY_ROW or _label(row).casefold().startswith(label.casefold()):
                return size
    elif stated:
        if _is_footer(last[-1], islice(upwards, _ROWS_COMPARED)):
            return len(last)
        raise BadData(
            f"{file}, line {last[-1].line}: `footer_rows` would leave this row out, but it looks "
            "like data, so the file may be cut off. Set `footer_label` to the text that the "
            f'footer starts with, or to "{_ANY_ROW}" to leave the row out unchecked.'
        )
    if _is_total(last[0], islice(chain(last[1:], upwards), _ROWS_COMPARED)):
        remedy = "Set `footer_rows` to 1 to leave it out, or to 0 to read it as data."
        raise BadData(
            f'{file}, line {last[0].line}: the last row, "{_label(last[0])}", looks like a total. '
            + ("Correct `footer_label`." if label else remedy)
        )
    return 0


def _label(row: Row) -> str:
    return next(filter(None, row.cells), "")


def _words(row: Row) -> int:
    return sum(bool(_LETTER.search(cell)) for cell in row.cells)


def _is_total(row: Row, rows_above: Iterable[Row]) -> bool:
    """A plain "Total" is one. "Total 2024" or "Saldo" is, if it also differs from the data."""
    if not any(re.search(r"\d", cell) for cell in row.cells):
        return False
    if _TOTAL.fullmatch(_label(row).strip(" :")) and _words(row) == 1:
        return True
    if not _LIKE_A_TOTAL.match(_label(row)):
        return False
    columns = zip(*(other.cells for other in rows_above), strict=False)
    return any(
        all(column) and (not cell or (_LETTER.search(cell) and not _LETTER.search("".join(column))))
        for cell, column in zip(row.cells, columns, strict=False)
    )


def _is_footer(row: Row, rows_above: Iterable[Row]) -> bool:
    """Whether something sets the row apart from the data. An empty field alone does not."""
    is_labelled = bool(_FOOTER_LABEL.match(_label(row)))
    if is_labelled and _words(row) == 1:
        return True
    above = [other.cells for other in rows_above]
    columns = zip(*above, strict=False) if above else [()] * len(row.cells)
    cells = [*row.cells, *[""] * max(map(len, above), default=0)]
    # The row's cell in each column that all the rows above fill, with the cells of those.
    usual = [(cell, column) for cell, column in zip(cells, columns, strict=False) if all(column)]
    if not usual:
        return is_labelled
    first, first_column = usual[0]
    is_word = bool(above and _LETTER.search(first)) and not _LETTER.search("".join(first_column))
    if all(cell for cell, _ in usual):
        return is_labelled and is_word
    return is_labelled or is_word or not first or row.filled == 1
