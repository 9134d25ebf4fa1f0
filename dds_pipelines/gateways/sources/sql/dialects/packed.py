"""Fetches thousands of rows as a few long texts, which Arrow then takes apart.

A Python driver needs up to a microsecond for each value: more than all the rest of a load.
Fetched row by row, 500,000 rows take 2.2 times as long to load from MariaDB, and 1.4 times as long
from SQLite (the whole command, medians of three runs).
"""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.gateways.sources.sql.database import Field, Query, Relation
from dds_pipelines.gateways.sources.sql.dialects.generic import Alchemy, Batches
from dds_pipelines.tabular.arrays import keep

SEPARATOR = "\x1f"
NULL = f"~{secrets.token_urlsafe(9)}"
BLOCK_BYTES = 2 * 2**20
_FIRST_ROWS, _MOST_ROWS = 256, 20_000
# So few rows may have an index that finds them, and walking the whole key would be slower.
_FEW_ROWS = 2000


class Packed(Alchemy):
    """A table is walked by its key. Rows that cannot be packed are fetched one by one."""

    @abstractmethod
    def key_of(self, relation: Relation) -> Sequence[str]:
        """Quoted columns that are unique, never NULL and in an index; none if it has no such."""

    @abstractmethod
    def joined(self, values: Sequence[str]) -> Sequence[str]:
        """An aggregate for each value, or one for all, with SEPARATOR between and NULL for none."""

    def packable(self, field: Field) -> str:
        """A value that has no exact text gives SEPARATOR, which spoils the count."""
        return self.value(field)

    def unpacked(self, query: Query, field: Field, values: pa.Array) -> pa.Array:
        return values

    def is_complete(self, query: Query, texts: Sequence[str]) -> bool:
        """Whether `unpacked` has nothing more to ask the database."""
        return True

    def fits(self, text: str) -> bool:
        """Whether the database has surely not cut this aggregate short."""
        return True

    def read(self, query: Query, rows: int | None) -> Batches:
        is_few = query.is_sparse or (rows is not None and rows <= _FEW_ROWS)
        if is_few or not (key := self.key_of(query.relation)):
            yield from super().read(query, rows)
            return
        size, start, misses = _FIRST_ROWS, None, 0
        while True:
            end = self._row_after(query.relation, key, start, size)
            bounds = [_after(key, start, "t0.")] if start else []
            bounds += [_up_to(key, end, "t0.")] if end else []
            part = replace(query, condition=" AND ".join([*bounds, query.condition]))
            if (block := self.packed(part) if misses < 3 else None) is None:
                misses += 1
                yield from super().read(part, rows)
            elif count := block[0]:
                texts = block[1]
                # Arrow adds four bytes to each value.
                misses, row_bytes = 0, sum(map(len, texts)) / count + 4 * len(query.fields)
                size = max(1, min(int(BLOCK_BYTES / row_bytes), size * 8, _MOST_ROWS))
                # The thread that spools takes them apart, unless that needs the connection.
                columns = self._columns(part, count, texts)
                yield columns if self.is_complete(part, texts) else list(columns)
            else:
                size = min(size * 2, max(size, _FEW_ROWS * 4))
            if (start := end) is None:
                return
            # Once packing has failed again and again, it is given up for this table.
            size = _MOST_ROWS if misses >= 3 else size

    def _row_after(
        self, relation: Relation, key: Sequence[str], start: Sequence[str] | None, rows: int
    ) -> list[str] | None:
        """The key of the row that lies so many rows on, as literals."""
        names, where = ", ".join(key), f"WHERE {_after(key, start)}" if start else ""
        query = f"SELECT {names} FROM {self.name_of(relation)} {where} ORDER BY {names}"
        for found in self.rows(f"{query} LIMIT 1 OFFSET {rows - 1}"):
            return [str(v) if isinstance(v, int) else self.literal(str(v)) for v in found]
        return None

    def packed(self, query: Query) -> tuple[int, Sequence[str]] | None:
        """The number of rows and their texts, unless a value has spoilt them."""
        values = [query.tenant or "NULL", query.year or "NULL", *map(self.packable, query.fields)]
        listed = ", ".join(self.joined(values))
        [(count, *texts)] = self.rows(
            f"SELECT COUNT(*), {listed} FROM {query.source} WHERE {query.condition}"
        )
        separators = count * len(values) // len(texts) - 1
        is_sound = not count or all(
            isinstance(text, str) and self.fits(text) and text.count(SEPARATOR) == separators
            for text in texts
        )
        return (count, texts) if is_sound else None

    def _columns(self, query: Query, count: int, texts: Sequence[str]) -> Iterator[pa.Array]:
        columns = [_split(text) for text in texts]
        if (width := len(columns[0]) // count) > 1:
            columns = [columns[0].take(np.arange(n, count * width, width)) for n in range(width)]
        columns = [keep(column, pc.not_equal(column, NULL)) for column in columns]
        yield from columns[:2]
        yield from map(partial(self.unpacked, query), query.fields, columns[2:])


def _split(text: str) -> pa.Array:
    return pc.split_pattern(pa.array([text], pa.string()), SEPARATOR).values


def _after(key: Sequence[str], values: Sequence[str], alias: str = "") -> str:
    """Written out, since MariaDB uses no index to compare whole rows."""
    first = f"{alias}{key[0]} > {values[0]}"
    if len(key) == 1:
        return first
    return f"({first} OR {alias}{key[0]} = {values[0]} AND {_after(key[1:], values[1:], alias)})"


def _up_to(key: Sequence[str], values: Sequence[str], alias: str) -> str:
    name, value = f"{alias}{key[0]}", values[0]
    if len(key) == 1:
        return f"{name} <= {value}"
    return f"({name} < {value} OR {name} = {value} AND {_up_to(key[1:], values[1:], alias)})"
