"""Where the table is among the rows of a file: below its titles."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.resemblance import is_data
from dds_pipelines.tabular.headers import name_key, without_number

SAMPLE_ROWS = 100

Lines = npt.NDArray[np.int64]


@lru_cache(4)
def _keys(names: tuple[str, ...]) -> frozenset[str]:
    """`Value (2)` may be headed so, or be the second column that is headed `Value`."""
    return frozenset(map(name_key, (*names, *map(without_number, names))))


class Row(NamedTuple):
    """The cells of one row, and the line on which it starts."""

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

    def names(self, expected: Collection[str]) -> Sequence[str]:
        """As a header: up to its last name, or to an empty cell that is expected as `Column 5`."""
        unnamed = range(self.reach + 1, len(self.cells) + 1)
        return self.cells[: max([self.reach, *(n for n in unnamed if f"Column {n}" in expected)])]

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


def refuse_data_as_header(
    header: Row, rows: Sequence[Row], expected: Collection[str], file: str, options: FileOptions
) -> None:
    """Refuse a supposed header that looks like data, since that row would be lost."""
    if options.header_line or options.names:
        return
    below = [row.cells for row in rows if row.line > header.line]
    if is_data(header.cells, below, header.known(expected) > 0, options.missing):
        raise BadData(
            f"{file}, line {header.line}: this looks like a row of data, not like a header. If "
            "the file has no header, list its columns under `names`. If this is the header, set "
            f"`header_line` to {header.line}."
        )


def no_header(file: str, options: FileOptions) -> BadData:
    """The error for a file in which no header was found."""
    if options.header_line:
        return BadData(f"{file}: line {options.header_line}, the `header_line`, is empty.")
    return BadData(f"{file} is empty: it has not even a header.")
