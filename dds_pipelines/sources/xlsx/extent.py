"""How far some rows reach, judged before they are loaded: two cells can span a billion."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from dds_pipelines.sources.xlsx.parts import ElementRun, Places

_SPACE = ord(" ")


class SheetExtent(NamedTuple):
    """The area and the last line that some rows of a worksheet reach."""

    area: int  # no fewer cells than the rectangle around them has
    last_line: int


def extent_of(run: ElementRun, line_above: int) -> SheetExtent:
    """Measure some rows from their XML. A row or cell without `r` follows the one before it."""
    codes, tags = np.frombuffer(run.xml, np.uint8), run.tags()
    rows, cells = run.opening(b"row", tags), run.opening(b"c", tags)
    if not len(tags):
        return SheetExtent(0, line_above)
    signs = np.flatnonzero(codes == ord("="))
    before, after = codes[signs - 1], codes.take(signs + 1, mode="clip")
    spaced = (before <= _SPACE) | (after <= _SPACE)
    wanted = spaced | ((before == ord("r")) & (codes[signs - 2] <= _SPACE))
    signs, spaced = signs[wanted], spaced[wanted]
    owners = tags[np.searchsorted(tags, signs) - 1]
    of_row, of_cell = np.isin(owners, rows, kind="table"), np.isin(owners, cells, kind="table")
    if (spaced & (of_row | of_cell)).any():
        raise ValueError('a row or cell has spaces around "="')
    columns, lines = _references(codes, signs[of_cell])
    stated = np.searchsorted(rows, owners[of_row])
    shifts = np.append(line_above + 1, _references(codes, signs[of_row])[1] - stated)
    places = np.arange(len(rows))
    numbers = places + shifts[np.searchsorted(stated, places, side="right")]
    lines = np.concatenate((lines, numbers, [] if len(rows) else [line_above + 1]))
    fullest = np.diff(np.searchsorted(cells, rows), prepend=0, append=len(cells)).max()
    width = int(columns.max(initial=0) + min(fullest, len(cells) - len(columns)))
    return SheetExtent(
        int(np.ptp(lines) + 1) * width, int(numbers[-1]) if len(rows) else line_above
    )


def _references(codes: npt.NDArray[np.uint8], signs: Places) -> tuple[Places, Places]:
    """Column and line of each ="B7"."""
    columns, lines = np.zeros((2, len(signs)), np.int64)
    inside = np.ones(len(signs), np.bool_)
    for place in range(2, len('="XFD1048576"')):
        code = codes.take(signs + place, mode="clip")
        letter, digit = (code | 32) - ord("a"), code - ord("0")
        inside &= (letter < 26) | (digit < 10)
        if not inside.any():
            return columns, lines
        columns = np.where(inside & (letter < 26), columns * 26 + letter + 1, columns)
        lines = np.where(inside & (digit < 10), lines * 10 + digit, lines)
    raise ValueError("a cell lies outside the sheet")
