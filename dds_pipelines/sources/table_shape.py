"""Where the table is among the rows of a file: below titles, and above totals."""

import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
import numpy.typing as npt

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.tabular.headers import name_key

SAMPLE_ROWS = 100

Lines = npt.NDArray[np.int64]

_TOTAL = re.compile(r"(grand |sub)?totals?|sum|(gesamt|end)?summe|gesamt(ergebnis)?|i alt", re.I)


@lru_cache(4)
def _keys(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(name_key, names))


class Row(NamedTuple):
    line: int
    cells: Sequence[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def reach(self) -> int:
        """The number of cells up to the last one that holds something."""
        place = len(self.cells)
        while place and not self.cells[place - 1].strip():
            place -= 1
        return place

    def known(self, expected: Collection[str]) -> int:
        keys = name_key("\0".join(self.cells)).split("\0")
        return len(_keys(tuple(expected)).intersection(keys))


def find_header(rows: Sequence[Row], expected: Collection[str], options: FileOptions) -> Row | None:
    """The header among the first rows that are not blank. Line 0 means that there is none."""
    if options.header_line:
        stated = next((row for row in rows if row.line == options.header_line), None)
        return Row(stated.line, options.names) if stated and options.names else stated
    if options.names:
        repeats_them = rows and rows[0].known(options.names) == len(options.names)
        return Row(rows[0].line if repeats_them else 0, options.names)
    if not rows:
        return None
    by_shape = _first_full_row(rows)
    if by_shape.known(expected) == len(_keys(tuple(expected))):
        return by_shape
    # A line such as "Date: 1 May" above the table may hold one of the names too.
    return max([by_shape, *rows], key=lambda row: row.known(expected))


def _first_full_row(rows: Sequence[Row]) -> Row:
    reaches = Counter(reach for row in rows if (reach := row.reach) > 1)
    usual = max(reaches, key=lambda reach: (reaches[reach], reach), default=1)
    for place, row in enumerate(rows):
        if row.filled * 2 <= usual:
            continue
        # Details such as "Exported;2024-05-01" are narrower than the table and set off from it.
        wide = next((later for later in rows[place:] if later.reach >= usual), row)
        if wide.line - row.line > rows.index(wide) - place:
            continue
        if any(letter.isalpha() for cell in row.cells for letter in cell):
            return row
        break
    return rows[0]


def no_header(file: str, options: FileOptions) -> BadData:
    if options.header_line:
        return BadData(f"{file}: line {options.header_line}, the `header_line`, is empty.")
    return BadData(f"{file} is empty: it has not even a header.")


class Rows(Protocol):
    @property
    def lines(self) -> Lines: ...

    def head(self, count: int) -> Self: ...


Block = TypeVar("Block", bound=Rows)


def without_footer(
    blocks: Iterable[Block],
    last_row: Callable[[Block], Sequence[str | None]],
    file: str,
    options: FileOptions,
) -> Iterator[Block]:
    """Read as data, a row of totals would double every sum and pass every check."""
    held: deque[Block] = deque()
    footer = options.footer_rows or 0
    for block in blocks:
        if len(block.lines):
            held.append(block)
        while held and sum(len(b.lines) for b in held) - len(held[0].lines) >= max(footer, 1):
            yield held.popleft()
    if held and options.footer_rows is None:
        cells = [(cell or "").strip(" :") for cell in last_row(held[-1])]
        label = next(filter(None, cells), "")
        words = [cell for cell in cells if re.search(r"[^\W\d_]", cell)]
        if _TOTAL.fullmatch(label) and len(words) == 1 and any(map(_has_digit, cells)):
            raise BadData(
                f'{file}, line {held[-1].lines[-1]}: the last row, "{label}", looks like a total. '
                "Set `footer_rows` to 1 to leave it out, or to 0 to read it as data."
            )
    left = sum(len(block.lines) for block in held) - footer
    for block in held:
        if left > 0:
            yield block.head(left)
        left -= len(block.lines)


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))
