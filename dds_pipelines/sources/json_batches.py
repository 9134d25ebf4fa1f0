"""Turns JSON rows into typed Arrow batches."""

import re
from collections.abc import Iterable, Iterator, Sequence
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
        arrays = [
            self._values(column, list(map(dict.get, rows, repeat(name))))
            if name in present
            else pa.nulls(len(rows), column.arrow_type)
            for name, column in self.columns.items()
        ]
        self._rows += len(rows)
        return pa.record_batch(arrays, list(self.columns))

    def _values(self, column: Column, values: list[Any]) -> pa.Array:
        if column.type == "json":
            values = [None if value is None else json_of(value) for value in values]
            column = Column(column.name)
        elif column.type == "boolean" and set(map(type, values)) <= {bool, type(None)}:
            return pa.array(values, pa.bool_())
        if column.name not in self._parsers:
            self._parsers[column.name] = ColumnParser(column, self._notation)
        parser, text = self._parsers[column.name], _as_text(values)
        try:
            parsed, invalid = parser.parse(text)
        except Ambiguous as error:
            raise BadData(f'{self._name}, field "{column.name}": {error}') from None
        if (row := first_row(invalid)) is not None:
            place = f'{self._name}, row {self._rows + row + 1}, field "{column.name}"'
            raise BadData(f"{place}: {parser.explain(text[row].as_py())}")
        return parsed


def _as_text(values: list[Any]) -> pa.Array:
    with suppress(pa.ArrowException, UnicodeError):
        return pa.array(values, pa.string())
    texts = map(text_of, values)
    return pa.array([text and _HALF_CHARACTER.sub("\0", text) for text in texts], pa.string())
