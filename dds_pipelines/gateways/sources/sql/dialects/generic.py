"""Any database that SQLAlchemy knows, streamed in batches."""

import re
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from sqlalchemy.exc import NoSuchTableError, SAWarning

from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.sql.conversion import spill_fields
from dds_pipelines.gateways.sources.sql.database import (
    Database,
    Field,
    Query,
    Relation,
    SourceColumn,
)
from dds_pipelines.gateways.sources.sql.dialects.generic_types import source_column
from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.cells import as_text

# A batch is fetched by one thread, and iterated by another.
Batches: TypeAlias = Generator[Iterable[pa.Array], None, None]


class Alchemy(Database):
    """Standard SQL, and no trust in snapshots. The dialects that we know refine it."""

    def __init__(self, db: SqlDatabase, check_cancelled: Callable[[], None]) -> None:
        self.db, self.check_cancelled = db, check_cancelled
        self._dialect = db.connection.dialect
        with db.explained():
            self._inspector = sa.inspect(db.connection)

    def close(self) -> None:
        self.db.close()

    def interrupt(self) -> None:
        self.db.interrupt()

    def rows(self, query: str) -> Sequence[Sequence[Any]]:
        rows: Sequence[Sequence[Any]] = self.db.rows(query)
        return rows

    # The catalogue

    def schemas(self) -> Sequence[str]:
        with self.db.explained():
            return self._inspector.get_schema_names()

    def table_names(self, schema: str | None) -> Sequence[str]:
        with self.db.explained():
            return [
                *self._inspector.get_table_names(schema),
                *self._inspector.get_view_names(schema),
            ]

    def describe(self, schema: str | None, name: str) -> Relation | None:
        if name not in self.table_names(schema):
            return None
        with self.db.explained(), warnings.catch_warnings(action="ignore", category=SAWarning):
            try:
                columns = self._inspector.get_columns(name, schema)
                key = self._inspector.get_pk_constraint(name, schema)["constrained_columns"]
            except NoSuchTableError:
                return None
        described = [self.column(column["name"], column["type"]) for column in columns]
        return Relation(schema, name, described, key, self.has_snapshot(schema, name))

    def column(self, name: str, kind: sa.types.TypeEngine[Any]) -> SourceColumn:
        return source_column(name, kind, self.db.dialect)

    def has_snapshot(self, schema: str | None, name: str) -> bool:
        return False

    def foreign_keys(self, relation: Relation) -> list[tuple[str, dict[str, str]]]:
        with self.db.explained():
            keys = self._inspector.get_foreign_keys(relation.name, relation.schema)
        return [
            (
                key["referred_table"],
                dict(zip(key["constrained_columns"], key["referred_columns"], strict=False)),
            )
            for key in keys
            if key["referred_schema"] in (None, relation.schema)
        ]

    # Expressions

    def quote(self, name: str) -> str:
        return self._undoubled(self._dialect.identifier_preparer.quote_identifier(name), name)

    def literal(self, text: str) -> str:
        return self._undoubled(self._compiled(sa.literal(text, sa.Unicode())), text)

    def _undoubled(self, formatted: str, text: str) -> str:
        # Our queries have no parameters, so a driver would not undo SQLAlchemy's doubling.
        return formatted.replace("%%", "%") if formatted.count("%") > text.count("%") else formatted

    def _compiled(self, expression: sa.ColumnElement[Any]) -> str:
        return str(
            expression.compile(dialect=self._dialect, compile_kwargs={"literal_binds": True})
        )

    def text(self, value: str) -> str:
        return f"CAST({value} AS VARCHAR(255))"

    def tenant_text(self, field: Field) -> str:
        return f"NULLIF(RTRIM({self.text(field.sql)}), '')"

    def fiscal_year(self, field: Field, start: str, zone: str | None) -> str:
        year, month, day = self.date_parts(field)
        is_early = f"{month} * 100 + {day} < {int(start.replace('-', ''))}"
        if start == "01-01":
            return year
        return f"({year} - CASE WHEN {is_early} THEN 1 ELSE 0 END)"

    def date_parts(self, field: Field) -> tuple[str, str, str]:
        """Year, month and day as numbers. The year is NULL where the value is no date."""
        if field.column.kind in ("date", "timestamp", "instant"):
            year, month, day = (
                self._compiled(sa.extract(part, sa.literal_column("?"))).replace("?", field.sql)
                for part in ("year", "month", "day")
            )
            return year, month, day
        text = self.text(field.sql)
        digits = f"REPLACE({text}, '-', '')"
        is_german = f"{text} LIKE '__.__.____%'"
        year, month, day = (
            f"(CASE WHEN {is_german} THEN {self.number(text, *german)} "
            f"ELSE {self.number(digits, *iso)} END)"
            for german, iso in (((7, 4), (1, 4)), ((4, 2), (5, 2)), ((1, 2), (7, 2)))
        )
        is_date = f"{year} > 0 AND {month} BETWEEN 1 AND 12 AND {day} BETWEEN 1 AND 31"
        return f"(CASE WHEN {is_date} THEN {year} END)", month, day

    def number(self, text: str, start: int, length: int) -> str:
        """The digits at that place, or NULL."""
        return f"CAST(SUBSTRING({text}, {start}, {length}) AS INTEGER)"

    def leading_year(self, field: Field) -> str:
        year = self.number(self.text(field.sql), 1, 4)
        return f"(CASE WHEN {year} >= 1000 THEN {year} END)"

    def exact_sum(self, field: Field) -> str | None:
        return f"SUM({field.sql})" if field.column.kind == "decimal" else None

    def may_narrow_by(self, column: SourceColumn) -> bool:
        return False

    # Rows

    def spill(self, query: Query, spill: TableSpill) -> None:
        reading = self.read(query, spill.progress.total)
        with closing(reading), closing(prefetch(reading, self.interrupt, ahead=3)) as batches:
            for tenants, years, *values in batches:
                pairs = zip(query.fields, values, strict=True)
                arrays = [self.storable(field.column, array, spill) for field, array in pairs]
                spill_fields(self, query, spill, [tenants, years, *arrays])

    def read(self, query: Query, rows: int | None) -> Batches:
        """Tenant, year and the fields, in batches."""
        values = [query.tenant or "NULL", query.year or "NULL", *map(self.value, query.fields)]
        listed = ", ".join(f"{value} AS c{number}" for number, value in enumerate(values))
        for batch in self.db.batches(
            f"SELECT {listed} FROM {query.source} WHERE {query.condition}"
        ):
            yield batch.columns

    def value(self, field: Field) -> str:
        return field.sql

    def storable(self, column: SourceColumn, values: pa.Array, spill: TableSpill) -> pa.Array:
        """The values as PostgreSQL accepts them for the staging column."""
        staged = spill.staged_types[column.name]
        if column.sql_type == "real" and staged.startswith("numeric"):
            # The shortest text that gives the narrow float back.
            return as_text(values.cast(pa.float64()).cast(pa.float32(), safe=False))
        if staged.startswith("time") and values.type == pa.string():
            return _to_microseconds(values, has_date=staged.startswith("timestamp"))
        return values


def _to_microseconds(times: pa.Array, has_date: bool) -> pa.Array:
    """PostgreSQL would round 23:59:59.9999999 into the next day, and out of its fiscal year."""
    seventh = len("2024-12-31 " * has_date + "23:59:59.999999")
    marks = pc.binary_slice(times.view(pa.binary()), seventh, seventh + 1)
    if not re.search(rb"\d", bytes_of(marks).to_pybytes()):
        return times
    return pc.replace_substring_regex(times, r"(\.\d{6})\d+", r"\1")
