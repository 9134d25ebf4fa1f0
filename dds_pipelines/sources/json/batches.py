"""Turns JSON rows into typed Arrow batches."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.json.records import Records
from dds_pipelines.sources.json.values import DECODER, Record, json_of
from dds_pipelines.tabular.arrays import first_row, slices
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser

_BATCH_BYTES = 2 * 2**20
_BATCH_CELLS = 1_000_000
_ESCAPES = re.compile(rb"(\\(?:u....(?:\\u....)*|.))")


class JsonBatches:
    """Makes typed batches with all declared columns. An undeclared field joins them as text.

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
        # The notation is that of strings, so a JSON number is reformatted, unless it is missing.
        missing = "|".join(map(re.escape, notation.missing))
        self._point_of_number = re.compile(rf"^(?!(?:{missing})$)(-?\d+)\.".encode(), re.M)

    @property
    def repaired_values(self) -> int:
        """How many lost a NUL or half a character, which PostgreSQL cannot store."""
        return sum(parser.nul_values for parser in self._parsers.values())

    def read(self, lists: Iterable[Iterable[Record]]) -> Iterator[pa.RecordBatch]:
        held: list[Records] = []
        size = count = 0
        for rows in filter(None, map(Records.of, lists)):
            held.append(rows)
            size, count = size + sum(map(len, rows.fields.values())), count + len(rows)
            if size >= _BATCH_BYTES or count * len(self.columns) >= _BATCH_CELLS:
                yield self._batch(held, count)
                held, size, count = [], 0, 0
        if held:
            yield self._batch(held, count)

    def _batch(self, lists: list[Records], count: int) -> pa.RecordBatch:
        present = dict.fromkeys(name for rows in lists for name in rows.names)
        for name in present:
            if name not in self.columns and not (self._ignored and re.search(self._ignored, name)):
                self.columns[name] = Column(name)
        arrays = [
            self._values(column, b"".join([rows.lines(name) for rows in lists]))
            if name in present
            else pa.nulls(count, column.arrow_type)
            for name, column in self.columns.items()
        ]
        self._rows += count
        return pa.record_batch(arrays, list(self.columns))

    def _values(self, column: Column, lines: bytes) -> pa.Array:
        if self._notation.decimal == "," and column.type in ("integer", "decimal", "float"):
            lines = self._point_of_number.sub(rb"\1,", lines)
        text = _cells(lines, as_json=column.type == "json")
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


def _cells(lines: bytes, *, as_json: bool) -> pa.Array:
    """A string as its text, unless `as_json`. Any other value as JSON."""
    if b"\\" in lines:
        parts = _ESCAPES.split(lines)
        parts[1::2] = map(_fewest_escapes, parts[1::2])
        lines = b"".join(parts)
    codes = np.frombuffer(lines, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    starts = np.concatenate(([0], ends[:-1] + 1))
    first = codes[starts]
    is_null = (first == ord("\n")) | (first == ord("n"))
    unquoted = (first == ord('"')) & (not as_json)
    text = slices(lines, starts + unquoted, ends - unquoted, is_null)
    if as_json or b"\\" not in lines:
        return text
    escaped = pc.and_(pc.match_substring(text, "\\"), pa.array(unquoted)).fill_null(False)
    strings = '","'.join(text.filter(escaped).to_pylist())
    plain = pa.array(DECODER.decode(f'["{strings}"]'), pa.string())
    return pc.replace_with_mask(text, escaped, plain) if escaped.true_count else text


@lru_cache(1024)
def _fewest_escapes(escapes: bytes) -> bytes:
    return json_of(DECODER.decode(f'"{escapes.decode()}"'))[1:-1].encode()
