"""SQLite, whose columns hold whatever was put into them."""

import sqlite3
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import types
from xxhash import xxh3_64_intdigest

from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.sql.database import Field, Query, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.dialects.packed import BLOCK_BYTES, NULL, SEPARATOR, Packed
from dds_pipelines.sources.sql.database import QueryFailed, SqlDatabase
from dds_pipelines.sources.sql.values import decoded, exact_array
from dds_pipelines.tabular.arrays import keep
from dds_pipelines.tabular.cells import as_text

EMPTY_RULE = "empty text where a number or date belongs became NULL"
_DAY = "[0-9]???-??-??"
_CLOCK = "[0-2][0-9]:[0-5][0-9]"
_TIME_TYPE = "time without time zone"
# What a column that is declared as a date or a time may hold.
_DAYS, _TIMES, _INSTANTS, _OTHER = 1, 2, 3, 4


class Sqlite(Packed):
    """A SQLite source."""

    # It has no hash of its own. Ours takes 3 µs a row, which a first load would pay on top.
    hashes_whole_rows = False

    def __init__(self, db: SqlDatabase, check_cancelled: Callable[[], None], folder: Path) -> None:
        # Without a write-ahead log, a reader would lock writers out for as long as it reads.
        if db.rows("PRAGMA journal_mode")[0][0] != "wal":
            db = _private_copy(db, folder)
        super().__init__(db, check_cancelled)
        # Counting by slice sorts every row, which a second thread shares.
        db.rows("PRAGMA threads = 1")
        db.driver.create_function("dds_hash", -1, _hash, deterministic=True)
        db.driver.text_factory = decoded
        db.rows("BEGIN")
        db.rows("SELECT count(*) FROM sqlite_master")

    def has_snapshot(self, schema: str | None, name: str) -> bool:
        return True

    def column(self, name: str, kind: types.TypeEngine[Any]) -> SourceColumn:
        """SQLite enforces no length, precision or scale, so staging must not either."""
        column = super().column(name, kind)
        if isinstance(kind, types.NullType):
            return replace(column, reading="untyped")
        loose = {"integer": "bigint", "decimal": "numeric", "text": "text"}
        # SQLAlchemy does not report a column's collation, so any text may have a loose one.
        collation = "unknown" if column.kind == "text" else ""
        sql_type = loose.get(column.kind, column.sql_type)
        return replace(column, sql_type=sql_type, collation=collation)

    def describe(self, schema: str | None, name: str) -> Relation | None:
        if (relation := super().describe(schema, name)) is None:
            return None
        dated = [c for c in relation.columns if c.sql_type.startswith(("date", "time"))]
        if not dated:
            return relation
        spellings = ", ".join(map(self._spelling, dated))
        found = self.rows(f"SELECT DISTINCT {spellings} FROM {self.name_of(relation)}")
        settled = {c.name: _dated(c, {row[n] for row in found}) for n, c in enumerate(dated)}
        return replace(relation, columns=[settled.get(c.name, c) for c in relation.columns])

    def _spelling(self, column: SourceColumn) -> str:
        """PostgreSQL would read a time with a zone's name too, but drop the zone."""
        value = self.quote(column.name)
        is_empty = f"{value} IS NULL OR {value} = ''"
        if column.sql_type == _TIME_TYPE:
            return f"""CASE WHEN {value} GLOB '{_CLOCK}*' AND {value} NOT GLOB '*[^0-9:.]*'
                THEN {_TIMES} WHEN {is_empty} THEN NULL ELSE {_OTHER} END"""
        zone = f"ltrim(substr({value}, 17), '0123456789:. ')"
        return f"""CASE WHEN {value} GLOB '{_DAY}' THEN {_DAYS}
            WHEN {value} GLOB '{_DAY}???:??:??' THEN {_TIMES}
            WHEN {is_empty} THEN NULL
            WHEN {value} NOT GLOB '{_DAY}???:??*' THEN {_OTHER}
            WHEN {zone} = '' THEN {_TIMES}
            WHEN rtrim({zone}, '0123456789:') IN ('+', '-', 'Z') THEN {_INSTANTS}
            ELSE {_OTHER} END"""

    def filtered(self, relation: Relation, condition: str) -> str:
        """SQLite looks for the names of an ON clause in the tables that follow it too."""
        rowid = "".join(f", {key} AS {key}" for key in self.key_of(relation))
        return f"(SELECT *{rowid} FROM {self.name_of(relation)} WHERE {condition}) t0"

    def substring(self, text: str, start: int, length: int) -> str:
        return f"substr({text}, {start}, {length})"

    def text(self, value: str) -> str:
        return f"CAST({value} AS TEXT)"

    def tenant_text(self, field: Field) -> str:
        return f"(NULLIF({self.text(field.sql)}, '') COLLATE BINARY)"

    def tenant_group(self, field: Field) -> str:
        """An integer column may hold unlike values that have the same text."""
        return self.tenant_text(field)

    def date_parts(self, field: Field) -> tuple[str, str, str]:
        """By the day as it is written, whatever its offset."""
        if field.column.kind not in ("date", "timestamp", "instant"):
            return super().date_parts(field)
        year, month, day = (self.number(field.sql, *place) for place in ((1, 4), (6, 2), (9, 2)))
        return f"NULLIF({year}, 0)", month, day

    def number(self, text: str, start: int, length: int) -> str:
        return f"CAST(substr({text}, {start}, {length}) AS INTEGER)"

    def exact_sum(self, field: Field) -> None:
        """It adds up in floats."""

    def checksum(self, fields: Sequence[Field]) -> str:
        return f"SUM(dds_hash({', '.join(field.sql for field in fields)}))"

    def storable(self, column: SourceColumn, values: pa.Array, spill: TableSpill) -> pa.Array:
        staged = spill.staged_types[column.name]
        if staged not in ("text", "bytea") and values.type == pa.string():
            is_empty = pc.equal(values, "")
            spill.amended[column.name, EMPTY_RULE] += is_empty.true_count
            values = keep(values, pc.invert(is_empty)) if is_empty.true_count else values
        return super().storable(column, values, spill)

    def value(self, field: Field) -> str:
        if field.column.sql_type == "bytea":
            return f"CAST({field.sql} AS BLOB)"
        return field.sql

    def key_of(self, relation: Relation) -> Sequence[str]:
        name = self.literal(relation.name)
        query = f"SELECT sql FROM sqlite_master WHERE type = 'table' AND name = {name}"
        definitions = [text.lower() for (text,) in self.rows(query)]
        return ["_rowid_"] if definitions and "rowid" not in definitions[0] else ()

    def joined(self, values: Sequence[str]) -> Sequence[str]:
        return [f"group_concat(ifnull({value}, '{NULL}'), '{SEPARATOR}')" for value in values]

    def packed(self, query: Query) -> tuple[int, Sequence[str]] | None:
        """Rows that are far larger than those before them must not all be joined in memory."""
        limit = self.db.driver.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 4 * BLOCK_BYTES)
        try:
            return super().packed(query)
        except QueryFailed:
            self.check_cancelled()
            return None
        finally:
            self.db.driver.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limit)

    def packable(self, field: Field) -> str:
        value = field.sql
        if field.column.sql_type == "bytea":
            return f"CASE WHEN {value} NOTNULL THEN '\\x' || hex({value}) END"
        if field.column.kind in ("decimal", "float"):
            # SQLite prints 15 digits of a float. Millionths travel instead if they give it back,
            # and otherwise the row's number, by which the value is fetched.
            millionths = f"CAST({value} * 1e6 + ({value} > 0) - 0.5 AS INTEGER)"
            return f"""CASE WHEN {millionths} / 1e6 = {value} THEN {millionths}
                WHEN {value} NOTNULL THEN '#' || t0._rowid_ END"""
        if field.column.kind in ("date", "timestamp", "instant"):
            return value
        if field.column.kind == "text":
            # Only a blob sorts after all text, and a comparison is cheaper than typeof.
            return f"CASE WHEN {value} >= x'' THEN '{SEPARATOR}' ELSE {value} END"
        return f"CASE WHEN typeof({value}) IN ('real', 'blob') THEN '{SEPARATOR}' ELSE {value} END"

    def is_complete(self, query: Query, texts: Sequence[str]) -> bool:
        pairs = zip(query.fields, texts[2:], strict=True)
        return not any(f.column.kind in ("decimal", "float") and "#" in text for f, text in pairs)

    def unpacked(self, query: Query, field: Field, values: pa.Array) -> pa.Array:
        if field.column.kind not in ("decimal", "float"):
            return values
        is_row = pc.starts_with(values, "#").fill_null(False)
        millionths = keep(values, pc.invert(is_row)).cast(pa.int64())
        numbers = as_text(pc.divide(millionths.cast(pa.float64(), safe=False), 1e6))
        if not is_row.true_count:
            return numbers
        rows = [int(mark[1:]) for mark in values.filter(is_row).to_pylist()]
        wanted = f"t0._rowid_ IN ({', '.join(map(str, rows))})"
        by_row = f"SELECT t0._rowid_, {field.sql} FROM {query.source} WHERE {wanted}"
        fetched = {row: value for row, value in self.rows(by_row)}  # noqa: C416
        exact = as_text(exact_array([fetched[row] for row in rows]))
        return pc.replace_with_mask(numbers, is_row, exact)


def _hash(*values: object) -> int:
    """Of 36 bits and signed, so that no sum overflows."""
    return (xxh3_64_intdigest(repr(values).encode()) >> 28) - 2**35


def _dated(column: SourceColumn, spellings: set[int | None]) -> SourceColumn:
    """The type that holds every value of the whole column as it is."""
    column = replace(column, is_inferred=True)
    if _OTHER in spellings or (_INSTANTS in spellings and spellings & {_DAYS, _TIMES}):
        return replace(column, sql_type="text", kind="other")
    if _INSTANTS in spellings:
        return replace(column, sql_type="timestamp with time zone", kind="instant")
    if _TIMES in spellings and column.sql_type != _TIME_TYPE:
        return replace(column, sql_type="timestamp without time zone", kind="timestamp")
    return column


def _private_copy(db: SqlDatabase, folder: Path) -> SqlDatabase:
    """Copying pages takes about a second for each gigabyte. The file is gone once it is open."""
    with db, db.explained(), tempfile.NamedTemporaryFile(dir=folder) as file:
        with closing(sqlite3.connect(file.name)) as copy:
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            db.driver.backup(copy)
        opened = SqlDatabase(f"sqlite:///{file.name}", folder)
    opened.label = db.label
    return opened
