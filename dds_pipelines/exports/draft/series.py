"""Finds the series of a file: its columns of numbers, what names them, their units and flags."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData, UsageError
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.times import Timing
from dds_pipelines.exports.series.readings import Mask
from dds_pipelines.exports.sources.files import vocabulary
from dds_pipelines.exports.sources.files.stated_units import (
    holds_units,
    unit_above,
    unit_column_of,
    unit_in_titles,
)
from dds_pipelines.exports.sources.timeline import is_about
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.headers import without_number
from dds_pipelines.tabular.parsing import ColumnParser

_NO_VALUE = r"(?i)^(-+|–|\?|null|none|nan|#?n/?a|n/e|n\.v\.|k\.a\.|#nv)$"
_MOST_VARIETIES_LISTED = 50
_MOST_FLAGS = 50


@dataclass(frozen=True)
class Variety:
    """A variety that the file holds, in a column of its own or in some rows."""

    name: str
    column: str
    point: str | None  # if its header names one
    quality_column: str | None
    unit: str | None
    # The rows in which it has a number.
    rows: Mask


class ColumnRoles:
    """The roles of a file's columns, as the rows that have a time show them."""

    def __init__(self, sample: Sample, timing: Timing) -> None:
        self._sample, self._timing, self.rows = sample, timing, timing.start.has_time
        self._cells = cache(lambda name: sample.text(name).filter(self.rows))
        names = [name for name in self._own_table() if name not in timing.columns]
        self._is_number = {name: self._numbers_in(name) for name in names}
        self.flags = [name for name in names if self._is_flag(name)]
        self.values = [name for name in names if name not in self.flags and self._is_value(name)]
        if not self.values:
            raise BadData(f"{sample.file} has no column of numbers beside its times.")
        self._others = [name for name in names if name not in (*self.flags, *self.values)]
        self._units = [name for name in self._others if holds_units(name, self._cells(name))]
        self.point_columns, self.variety_columns = self._naming_columns()
        self._refuse_crowded_times()

    @property
    def left_out(self) -> list[str]:
        """The columns with a name or a value that the draft does not read."""
        used = {*self.values, *self.point_columns, *self.variety_columns, *self._timing.columns}
        used |= {self._flags_of(name) or "" for name in self.values}
        used |= set(self._units)
        unused = (name for name in self._sample.names if name not in used)
        return [name for name in unused if self._filled(name) or not name.startswith("Column ")]

    def missing(self) -> list[str]:
        """The texts that stand for no value."""
        texts = (self._cells(name).unique() for name in self.values)
        return sorted(
            {text for some in texts for text in some.filter(matches(some, _NO_VALUE)).to_pylist()}
        )

    def decimal(self) -> str | None:
        """The decimal mark, if the file settles it. The next download may have only 1,234."""
        columns = [self._cells(name).unique() for name in self.values]
        fits = {mark: [_parsed(c, mark).null_count for c in columns] for mark in ".,"}
        best, other = sorted(fits, key=lambda mark: sum(fits[mark]))
        if self._sample.options.decimal or sum(fits[best]) == sum(fits[other]):
            return None
        is_mixed = any(own > others for own, others in zip(fits[best], fits[other], strict=True))
        return None if is_mixed else best

    def varieties(self) -> Iterator[Variety]:
        if self.variety_columns:
            yield from self._varieties_in_rows()
            return
        short = {name: vocabulary.variety_in(without_number(name)) for name in self.values}
        keys = [(vocabulary.point_in(name), short[name]) for name in self.values]
        for column, (point, name) in zip(self.values, keys, strict=True):
            is_unique = keys.count((point, name)) == 1
            rows = self._is_number[column]
            yield Variety(
                name if is_unique else vocabulary.lasting_name(column).replace("*", "").strip(),
                column,
                point,
                self._flags_of(column),
                self.unit(column, rows),
                rows,
            )

    def _varieties_in_rows(self) -> Iterator[Variety]:
        (column,) = self.values
        names = self._sample.joined(self.variety_columns)
        for name in names.filter(self.rows).unique()[:_MOST_VARIETIES_LISTED].to_pylist():
            rows = np.asarray(pc.equal(names, name).fill_null(False)) & self.rows
            unit = self.unit(column, rows) or vocabulary.unit_in(name)
            yield Variety(name, column, None, self._flags_of(column), unit, rows)

    def _own_table(self) -> Sequence[str]:
        """Where tables stand side by side, each has a time column of the same name."""
        names, own = self._sample.names, self._timing.start.names[0]
        starts = [
            place for place, name in enumerate(names) if without_number(name) == without_number(own)
        ]
        if len(starts) == 1:
            return names
        width, first = starts[1] - starts[0], names.index(own) - starts[0]
        return names[first : first + width]

    def _numbers_in(self, name: str) -> Mask:
        text = self._sample.text(name).dictionary_encode()
        valid = pc.or_(*(_parsed(text.dictionary, mark).is_valid() for mark in ".,"))
        return np.asarray(pc.and_(valid.take(text.indices).fill_null(False), self.rows))

    def _filled(self, name: str) -> int:
        cells = self._cells(name)
        return int(len(cells) - cells.null_count)

    def _is_numeric(self, name: str) -> bool:
        stated = self._filled(name) - matches(self._cells(name), _NO_VALUE).true_count
        numbers = np.count_nonzero(self._is_number[name])
        return bool(numbers and stated - numbers <= max(stated // 10, 1))

    def _is_flag(self, name: str) -> bool:
        if vocabulary.FLAG.occur_in(name) and not vocabulary.unit_in(name):
            return len(self._cells(name).unique()) <= _MOST_FLAGS
        is_unnamed = name.startswith("Column ") and self._filled(name) > 0
        return (is_unnamed or vocabulary.ESTIMATE.occur_in(name)) and not self._is_numeric(name)

    def _is_value(self, name: str) -> bool:
        if not self._is_numeric(name):
            return False
        cells = self._cells(name).drop_null()
        if vocabulary.unit_in(name) or matches(cells, r"^\d+$").true_count < len(cells):
            return not re.fullmatch("(?i)fa[ck]tor", name)
        # Whole numbers that repeat may name a meter. A reading changes from row to row.
        if 2 * len(cells.unique()) > len(cells) > 2:
            return not vocabulary.IDENTIFIER.occur_in(name) or len(self._is_number) == 1
        is_named = any(words.occur_in(name) for words in (vocabulary.IDENTIFIER, *vocabulary.POINT))
        return not is_named and matches(cells, r"^(0\d|\d{10})").true_count < len(cells)

    def _naming_columns(self) -> tuple[list[str], list[str]]:
        """Those whose headers say so, and as many more as it takes to tell all rows apart."""
        full = [name for name in self._others if self._filled(name) == self.rows.sum()]
        points = [name for words in vocabulary.POINT for name in full if words.occur_in(name)][:1]
        varieties = [n for n in full if vocabulary.VARIETY.occur_in(n) and n not in points][:1]
        codes = list(filter(self._may_be_code, self.values)) if self.values[1:] else []
        while name := self._next_name([*points, *varieties], [*full, *codes]):
            is_variety = points or vocabulary.KIND.occur_in(name)
            (varieties if is_variety else points).append(name)
            if name in codes:
                self.values.remove(name)
                codes = []
        for name in self._units:
            if self._changes_unit([*points, *varieties], name):
                if self.values[1:] or name not in full:
                    raise BadData(
                        f'{self._sample.file}: the unit in "{name}" changes within a series, so '
                        "its values cannot be compared. Save the rows of each unit by themselves."
                    )
                varieties.append(name)
        if self.values[1:]:
            # The columns are the varieties then. What never changes need not be part of a name.
            return points + [n for n in varieties if len(self._cells(n).unique()) > 1], []
        return points, varieties

    def _changes_unit(self, naming: Sequence[str], units: str) -> bool:
        """Whether any series has numbers in several units."""
        table = pa.table({name: self._sample.text(name) for name in (*naming, units)})
        if not (values := [name for name in self.values if self._units_of(name) == units]):
            return False
        has_number = np.any([self._is_number[name] for name in values], axis=0)
        rows = table.filter(has_number).group_by(table.column_names).aggregate([]).to_pylist()
        found = {
            (*map(row.get, naming), vocabulary.spelt_unit(row[units])) for row in rows if row[units]
        }
        return len(found) > len({key[:-1] for key in found})

    def _may_be_code(self, name: str) -> bool:
        """Whole numbers without a unit may number the meters, if they stand before the values."""
        if name != self.values[0] or vocabulary.unit_in(name) or vocabulary.SLOT.occur_in(name):
            return False
        return bool(matches(self._cells(name), r"^\d+$").true_count == self.rows.sum())

    def _next_name(self, chosen: Sequence[str], others: Sequence[str]) -> str | None:
        """The column that tells most further rows apart, if those are more than a repeated hour."""
        # A row's own number tells all rows apart, but names nothing.
        most = max(self.rows.sum() // 2, 2)
        names = (n for n in others if n not in chosen and len(self._cells(n).unique()) <= most)
        counts = {name: self._count_distinct([*chosen, name]) for name in names}
        before, best = self._count_distinct(chosen), max(counts, key=counts.__getitem__, default="")
        return best if best and counts[best] - before > min(before / 20, 50) else None

    def _refuse_crowded_times(self) -> None:
        naming = [*self.point_columns, *self.variety_columns]
        times = self._count_distinct(naming)
        if self._count_distinct([*naming, *self.values[:3]]) > 1.5 * times + 4:
            raise UsageError(
                f"{self._sample.file} has several values for most of its times, and no column "
                "names their series in every row. If the time of day has a column of its own, "
                "set `time_column` to both. If it holds several tables, save each by itself."
            )

    def _count_distinct(self, names: Iterable[str]) -> int:
        """How many rows differ in their time, or in any of these columns."""
        keys = self._timing.start.local[self.rows]
        for name in names:
            cells = self._cells(name).dictionary_encode(null_encoding="encode")
            ranks = np.unique(keys, return_inverse=True)[1]
            keys = ranks * len(cells.dictionary) + np.asarray(cells.indices)
        return len(np.unique(keys[self._is_of_usual_length()[self.rows]]))

    def _is_of_usual_length(self) -> Mask:
        if (lengths := self._timing.lengths) is None:
            return self.rows
        return is_about(lengths, int(np.median(lengths[self.rows])))

    def _flags_of(self, column: str) -> str | None:
        """The first column of flags to the right of a value's, or else the only one."""
        place = self._sample.names.index
        right = (name for name in self.flags if place(name) > place(column))
        return next(right, self.flags[0] if len(self.flags) == 1 else None)

    def _units_of(self, column: str) -> str | None:
        return unit_column_of(column, self.values, self._units, self._sample.names)

    def unit(self, column: str, rows: Mask) -> str | None:
        """From the header, a row of units below it, a column of units, or the titles above."""
        labels = self._sample.text(column)[: int(self.rows.argmax())].drop_null().to_pylist()
        above = unit_above(column, labels)
        if (units := self._units_of(column)) and not (above and self.values[1:]):
            found = self._sample.text(units).filter(rows).drop_null().unique().to_pylist()
            spelt = set(map(vocabulary.spelt_unit, found))
            return spelt.pop() if len(spelt) == 1 else above
        return above or unit_in_titles(self._sample)


def _parsed(text: pa.Array, mark: str) -> pa.Array:
    notation = Notation.model_validate({"decimal": mark})
    return ColumnParser(Column("value", "decimal"), notation).parse(text).values
