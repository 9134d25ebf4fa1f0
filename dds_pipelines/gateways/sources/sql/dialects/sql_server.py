"""SQL Server, whose snapshots are off until an administrator allows them."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from sqlalchemy import types

from dds_pipelines.gateways.sources.sql.database import Field, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.dialects.generic import Alchemy
from dds_pipelines.sources.sql.database import SqlDatabase


class SqlServer(Alchemy):
    """A Microsoft SQL Server source."""

    count = "COUNT_BIG(*)"
    has_blank_dates = True
    compares_text_loosely = True

    def __init__(self, db: SqlDatabase, check_cancelled: Callable[[], None]) -> None:
        state = "SELECT snapshot_isolation_state FROM sys.databases WHERE database_id = DB_ID()"
        self._has_snapshots = bool(db.rows(state)[0][0] == 1)
        with db.explained():
            db.connection.rollback()
            # READ COMMITTED frees each lock as soon as its row is read.
            level = "SNAPSHOT" if self._has_snapshots else "READ COMMITTED"
            db.connection.execution_options(isolation_level=level)
        super().__init__(db, check_cancelled)

    def has_snapshot(self, schema: str | None, name: str) -> bool:
        return self._has_snapshots

    def has_row_security(self, relation: Relation) -> bool:
        if not self._knows_policies:
            return False
        query = f"""SELECT 1 FROM sys.security_predicates d
            JOIN sys.security_policies p ON p.object_id = d.object_id
            WHERE p.is_enabled = 1 AND d.predicate_type = 0
              AND d.target_object_id = OBJECT_ID({self.literal(self.name_of(relation))})"""
        return bool(self.rows(query))

    @cached_property
    def _knows_policies(self) -> bool:
        """They came with SQL Server 2016."""
        return self.rows("SELECT OBJECT_ID('sys.security_predicates')")[0][0] is not None

    def column(self, name: str, kind: types.TypeEngine[Any]) -> SourceColumn:
        column = super().column(name, kind)
        collation = getattr(kind, "collation", None) if column.kind == "text" else None
        return replace(column, collation=collation or "")

    def text(self, value: str) -> str:
        return f"CAST({value} AS NVARCHAR(255))"

    def tenant_text(self, field: Field) -> str:
        return f"({super().tenant_text(field)} COLLATE Latin1_General_BIN2)"

    def number(self, text: str, start: int, length: int) -> str:
        return f"TRY_CAST(SUBSTRING({text}, {start}, {length}) AS INTEGER)"

    def leading_year(self, field: Field) -> str:
        # The text of a datetime starts with its month.
        if field.column.kind == "timestamp":
            return self.date_parts(field)[0]
        return super().leading_year(field)

    def date_literal(self, day: date) -> str:
        # Plain text would take the column's type, and a smalldatetime has no day before 1900.
        return f"CAST({super().date_literal(day)} AS DATETIME2)"

    def may_narrow_by(self, column: SourceColumn) -> bool:
        return column.kind in ("date", "timestamp", "instant")

    def value(self, field: Field) -> str:
        if field.column.reading == "offset":
            return f"CONVERT(VARCHAR(40), {field.sql}, 121)"
        return (
            f"CAST({field.sql} AS NVARCHAR(MAX))" if field.column.reading == "text" else field.sql
        )
