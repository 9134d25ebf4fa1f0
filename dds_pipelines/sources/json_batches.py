"""Turns JSON rows into typed Arrow batches."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.json_stream import Record, json_of, text_of
from dds_pipelines.tabular.arrays import first_row
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser

_BATCH_ROWS = 5000
_BATCH_LISTS = 32  # each is a megabyte at most, so this bounds a batch of very long rows
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class JsonBatches:
    """Every batch has all declared columns. An undeclared field joins them as text.

    Text holds any value exactly, whereas a type guessed from the first rows may not.
    """

    def __init__(
        self, name: str, columns: Sequence[Column], notation: Notation, ignored: str | None = None
    ) -> None:
        """`ignored` is a pattern for the names of fields that are no data."""
        self.columns = {column.name: column for column in columns}
        self._name, self._ignored, self._rows = name, ignored, 0
        self._notation = notation
        self._parsers: dict[str, ColumnParser] = {}
        self._irregular: set[str] = set()

    @property
    def repaired_values(self) -> int:
        """How many lost a NUL or half a character, which PostgreSQL cannot store."""
        return sum(parser.nul_values for parser in self._parsers.values())

    def read(self, lists: Iterable[list[Record]]) -> Iterator[pa.RecordBatch]:
        held: list[Record] = []
        for number, rows in enumerate(lists, 1):
            held += rows
            if len(held) >= _BATCH_ROWS or (held and number % _BATCH_LISTS == 0):
                yield self._batch(held)
                held = []
        if held:
            yield self._batch(held)

    def _batch(self, rows: list[Record]) -> pa.RecordBatch:
        present = set().union(*rows)
        unknown = present - self.columns.keys()
        if new := {n for n in unknown if not (self._ignored and re.search(self._ignored, n))}:
            in_order = dict.fromkeys(chain.from_iterable(rows))
            self.columns |= {name: Column(name) for name in in_order if name in new}
        cells = self._cells(rows, [name for name in self.columns if name in present])
        arrays = [
            self._values(column, cells[name])
            if name in cells
            else pa.nulls(len(rows), column.arrow_type)
            for name, column in self.columns.items()
        ]
        self._rows += len(rows)
        return pa.record_batch(arrays, list(self.columns))

    def _cells(self, rows: list[Record], names: list[str]) -> dict[str, pa.Array]:
        """Arrow takes flat fields from all rows in one call. The others go through Python."""
        flat = {
            name: pa.bool_() if kind == "boolean" else pa.string()
            for name in names
            if (kind := self.columns[name].type) != "json" and name not in self._irregular
        }
        cells = {}
        with suppress(pa.ArrowException, UnicodeError):
            cells = dict(zip(flat, pa.array(rows, pa.struct(flat)).flatten(), strict=True))
        for name in names - cells.keys():
            values = list(map(dict.get, rows, repeat(name)))
            try:
                cells[name] = pa.array(values, flat[name])
            except (KeyError, pa.ArrowException, UnicodeError):
                self._irregular.add(name)
                cells[name] = _spelt(
                    values, json_of if self.columns[name].type == "json" else text_of
                )
        return cells

    def _values(self, column: Column, text: pa.Array) -> pa.Array:
        if column.type == "json":
            column = Column(column.name)  # it is JSON already
        if column.name not in self._parsers:
            self._parsers[column.name] = ColumnParser(column, self._notation)
        parser = self._parsers[column.name]
        try:
            parsed, invalid = parser.parse(text)
        except Ambiguous as error:
            raise BadData(f'{self._name}, field "{column.name}": {error}') from None
        if (row := first_row(invalid)) is not None:
            place = f'{self._name}, row {self._rows + row + 1}, field "{column.name}"'
            raise BadData(f"{place}: {parser.explain(text[row].as_py())}")
        return parsed


def _spelt(values: list[Any], spell: Callable[[Any], str | None]) -> pa.Array:
    texts = (None if value is None else spell(value) for value in values)
    return pa.array([text and _HALF_CHARACTER.sub("\0", text) for text in texts], pa.string())
