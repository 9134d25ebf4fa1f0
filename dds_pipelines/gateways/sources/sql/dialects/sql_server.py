"""SQL Server, whose snapshots are off until an administrator allows them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.sql.database import Field, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.dialects.generic import Alchemy
from dds_pipelines.gateways.sources.sql.dialects.generic_types import named_column
from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines.tabular.arrays import bytes_of

BROKEN_RULE = "half a character, such as a cut emoji, is staged as U+FFFD"
# CONCAT takes 254 arguments, and cuts its result at 8,000 bytes.
_TEXTS_AT_ONCE = 100


class SqlServer(Alchemy):
    """A Microsoft SQL Server source."""

    count = "COUNT_BIG(*)"
    has_blank_dates = True
    compares_text_loosely = True

    def __init__(self, db: SqlDatabase, check_cancelled: Callable[[], None]) -> None:
        super().__init__(db, check_cancelled)
        # By name, since on Azure DB_ID() need not be the number that sys.databases shows.
        [(allows_snapshots, self.default_schema, ignores_case)] = self.rows("""
            SELECT (SELECT snapshot_isolation_state FROM sys.databases WHERE name = DB_NAME()),
                SCHEMA_NAME(), CASE WHEN 'a' = 'A' THEN 1 ELSE 0 END""")
        self.ignores_case = bool(ignores_case)
        self._has_snapshots = allows_snapshots == 1 and db.options.snapshot
        with db.explained():
            db.connection.rollback()
            # READ COMMITTED frees each lock as soon as its row is read.
            level = "SNAPSHOT" if self._has_snapshots else "READ COMMITTED"
            db.connection.execution_options(isolation_level=level)
        self._types: dict[str | None, dict[str, str]] = {}

    def rows(self, query: str) -> Sequence[Sequence[Any]]:
        """By batches, since the driver's own rows turn text with a lone surrogate into ''."""
        batches = ([column.to_pylist() for column in batch] for batch in self.db.batches(query))
        return [row for columns in batches for row in zip(*columns, strict=True)]

    # The catalogue. SQLAlchemy's reflection would need several queries more for each table.

    def schemas(self) -> Sequence[str]:
        return [name for (name,) in self.rows("SELECT name FROM sys.schemas ORDER BY name")]

    def table_names(self, schema: str | None) -> Sequence[str]:
        return list(self._table_types(schema))

    def _table_types(self, schema: str | None) -> dict[str, str]:
        if schema not in self._types:
            found = self.rows(f"""SELECT TABLE_NAME, TABLE_TYPE FROM INFORMATION_SCHEMA.TABLES
                WHERE TABLE_SCHEMA = {self.literal(schema or "")}""")
            self._types[schema] = {name: kind for name, kind in sorted(found, key=tuple)}  # noqa: C416
        return self._types[schema]

    def describe(self, schema: str | None, name: str) -> Relation | None:
        if (table_type := self._table_types(schema).get(name)) is None:
            return None
        relation = Relation(schema, name, (), has_snapshot=self._has_snapshots)
        found = self.rows(f"""
            SELECT COLUMN_NAME, DATA_TYPE, COALESCE(CHARACTER_MAXIMUM_LENGTH, NUMERIC_PRECISION),
                NUMERIC_SCALE, c.collation_name, c.is_computed, k.key_ordinal
            FROM INFORMATION_SCHEMA.COLUMNS
            JOIN sys.columns c ON c.object_id = {self._number(relation)} AND c.name = COLUMN_NAME
            LEFT JOIN sys.indexes i ON i.object_id = c.object_id AND i.is_primary_key = 1
            LEFT JOIN sys.index_columns k ON k.object_id = c.object_id AND k.index_id = i.index_id
                AND k.column_id = c.column_id
            WHERE TABLE_SCHEMA = {self.literal(schema or "")} AND TABLE_NAME = {self.literal(name)}
            ORDER BY ORDINAL_POSITION""")
        columns = [named_column("mssql", *row[:5]) for row in found]
        key = [column for _, column in sorted((row[6], row[0]) for row in found if row[6])]
        # A view's or a computed column's values may change while the rowversion stays.
        is_plain = table_type == "BASE TABLE" and not any(row[5] for row in found)
        versions = (c.name for c in columns if c.reading == "rowversion" and is_plain)
        return replace(
            relation, columns=columns, primary_key=key, version_column=next(versions, None)
        )

    def _number(self, relation: Relation) -> str:
        return f"OBJECT_ID({self.literal(self.name_of(relation))})"

    def foreign_keys(self, relation: Relation) -> list[tuple[str, dict[str, str]]]:
        keys: dict[tuple[int, str], dict[str, str]] = {}
        for number, parent, own, other in self.rows(f"""
            SELECT constraint_object_id, t.TABLE_NAME,
                COL_NAME(k.parent_object_id, parent_column_id),
                COL_NAME(referenced_object_id, referenced_column_id)
            FROM sys.foreign_key_columns k JOIN sys.objects o ON o.object_id = referenced_object_id
            JOIN INFORMATION_SCHEMA.TABLES t
                ON t.TABLE_NAME = o.name AND t.TABLE_SCHEMA = SCHEMA_NAME(o.schema_id)
            WHERE k.parent_object_id = {self._number(relation)}
              AND t.TABLE_SCHEMA = {self.literal(relation.schema or "")}
            ORDER BY constraint_object_id, constraint_column_id"""):
            keys.setdefault((number, parent), {})[own] = other
        return [(parent, key) for (_, parent), key in keys.items()]

    def has_row_security(self, relation: Relation) -> bool:
        query = f"""SELECT 1 FROM sys.security_predicates d
            JOIN sys.security_policies p ON p.object_id = d.object_id
            WHERE p.is_enabled = 1 AND d.predicate_type = 0
              AND d.target_object_id = {self._number(relation)}"""
        return self._has_policies and bool(self.rows(query))

    @cached_property
    def _has_policies(self) -> bool:
        """They came with SQL Server 2016."""
        return self._has_view("sys.security_predicates")

    def _has_view(self, name: str) -> bool:
        return self.rows(f"SELECT OBJECT_ID('{name}')")[0][0] is not None

    # Evidence

    def identity(self, relations: Sequence[Relation]) -> object:
        """A restore hands out rowversions again, and a column that is added anew changes none."""
        numbers = ", ".join(map(self._number, relations))
        return self._history, self.rows(f"""
            SELECT object_id, column_id, system_type_id, max_length, precision, scale
            FROM sys.columns WHERE object_id IN ({numbers}) ORDER BY object_id, column_id""")

    @cached_property
    def _history(self) -> object:
        """Azure SQL Database has no recovery forks, but restores into a new database."""
        created = self.rows("SELECT create_date FROM sys.databases WHERE name = DB_NAME()")
        if not self._has_view(view := "sys.database_recovery_status"):
            return created
        fork = "CAST(recovery_fork_guid AS VARCHAR(40))"
        return created, self.rows(f"SELECT {fork} FROM {view} WHERE database_id = DB_ID()")

    def checksum(self, fields: Sequence[Field]) -> str:
        return f"SUM(CAST({_hash_of(list(map(self._hashable, fields)))} AS DECIMAL(38, 0)))"

    def _hashable(self, field: Field) -> str:
        """What CONCAT writes exactly, briefly, without a comma, and empty only for NULL."""
        column, value = field.column, field.sql
        if column.kind == "float":
            return f"CAST(CAST(CAST({value} AS FLOAT) AS BINARY(8)) AS BIGINT)"
        if column.sql_type.startswith(("date", "time")):
            return f"CONVERT(VARCHAR(40), {value}, 121)"
        match column.reading:
            case "rowversion":
                return f"CAST({value} AS BIGINT)"
            case "money":
                return f"CAST({value} AS DECIMAL(19, 4))"
        if column.sql_type == "bytea":
            return _md5(f"CAST({value} AS VARBINARY(MAX))")
        is_text = column.kind == "text" or column.reading == "text"
        return _md5(self.value(field)) if is_text else value

    # Expressions

    def text(self, value: str) -> str:
        return f"CAST({value} AS NVARCHAR(255))"

    def trimmed(self, text: str) -> str:
        return f"RTRIM({text})"

    def tenant_text(self, field: Field) -> str:
        return f"({super().tenant_text(field)} COLLATE Latin1_General_BIN2)"

    def number(self, text: str, start: int, length: int) -> str:
        return f"TRY_CAST({self.substring(text, start, length)} AS INTEGER)"

    def leading_year(self, field: Field) -> str:
        # The text of a datetime starts with its month.
        if field.column.kind == "timestamp":
            return self.date_parts(field)[0]
        return super().leading_year(field)

    def date_literal(self, day: date) -> str:
        # Plain text would take the column's type, and a smalldatetime has no day before 1900.
        return f"CAST({super().date_literal(day)} AS DATETIME2)"

    def is_before(self, field: Field, time: datetime) -> str:
        return f"{field.sql} < CAST('{time:%Y-%m-%dT%H:%M:%S}' AS DATETIME2)"

    def may_narrow_by(self, column: SourceColumn) -> bool:
        return column.kind in ("date", "timestamp", "instant")

    # Rows

    def value(self, field: Field) -> str:
        if field.column.reading == "offset":
            return f"CONVERT(VARCHAR(40), {field.sql}, 121)"
        return (
            f"CAST({field.sql} AS NVARCHAR(MAX))" if field.column.reading == "text" else field.sql
        )

    def storable(self, column: SourceColumn, values: pa.Array, spill: TableSpill) -> pa.Array:
        if values.type == pa.string() and "\ufffd".encode() in bytes_of(values).to_pybytes():
            is_broken = pc.match_substring(values, "\ufffd")
            spill.amended[column.name, BROKEN_RULE] += is_broken.true_count
        return super().storable(column, values, spill)


def _md5(value: str) -> str:
    return f"CAST(CAST(HASHBYTES('MD5', {value}) AS BINARY(8)) AS BIGINT)"


def _hash_of(values: Sequence[str]) -> str:
    if len(values) > _TEXTS_AT_ONCE:
        starts = range(0, len(values), _TEXTS_AT_ONCE)
        return _hash_of([_hash_of(values[start : start + _TEXTS_AT_ONCE]) for start in starts])
    return _md5("CONCAT(" + ", ".join(f"{value}, ','" for value in values) + ")")
