"""Tells whether a row looks like other rows of data, by the kinds of value in its cells."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise, zip_longest
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["number", "time", "word"]
Cells: TypeAlias = Sequence[str]

_TIME = re.compile(r"(\d{4}-\d\d?-\d\d?|\d\d?[./-]\d\d?[./-](\d\d){1,2})([ T].*)?|\d\d?:\d\d.*")
_NUMBER = re.compile(r"[-+(]?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?[-)]?", re.I)
_NO_VALUE = re.compile(r"null|none|nan|#?n/?a|\\n|\W*", re.I)
_YEAR = re.compile(r"(19|20)\d\d")


def kind_of(cell: str, missing: Collection[str] = ()) -> Kind | None:
    """Classify a cell. None stands for what any column may hold: no value, or a mixed code."""
    cell = cell.strip()
    if cell in missing or _NO_VALUE.fullmatch(cell):
        return None
    if _TIME.fullmatch(cell):
        return "time"
    if _NUMBER.fullmatch(cell):
        return "number"
    return None if any(map(str.isdigit, cell)) else "word"


def column_kinds(rows: Sequence[Cells], missing: Collection[str] = ()) -> list[set[Kind]]:
    """The kinds of value that occur in each column."""
    columns = zip_longest(*rows, fillvalue="")
    return [{kind for cell in column if (kind := kind_of(cell, missing))} for column in columns]


def compare(
    row: Cells, columns: Sequence[set[Kind]], missing: Collection[str] = ()
) -> tuple[int, int]:
    """How many of the row's numbers and times fit their column, and how many cells do not fit."""
    kinds = (kind_of(cell, missing) for cell in row)
    pairs = [(kind, usual) for kind, usual in zip(kinds, columns, strict=False) if kind and usual]
    fitting = sum(kind in usual and kind != "word" for kind, usual in pairs)
    return fitting, sum(kind not in usual for kind, usual in pairs)


def is_data(header: Cells, rows: Sequence[Cells], is_known: bool, missing: Collection[str]) -> bool:
    """Whether a supposed header is a row of data. `is_known` says that it has an expected name."""
    values = [cell.strip() for cell in header if kind_of(cell, missing) in ("number", "time")]
    # Columns may well be named by numbers, such as years or months.
    if not values or (all(map(str.isdecimal, values)) and (is_known or _is_series(values))):
        return False
    # A column of words may hold anything, so only the others can tell a name from a value.
    columns = [set() if "word" in kinds else kinds for kinds in column_kinds(rows, missing)]
    return not compare(header, columns, missing)[1]


def _is_series(numbers: Cells) -> bool:
    steps = {float(later) - float(earlier) for earlier, later in pairwise(numbers)}
    is_long = len(numbers) > 2 or all(map(_YEAR.fullmatch, numbers))
    return is_long and steps in ({1}, {-1})
