"""Any database that SQLAlchemy knows, streamed in batches."""

import re
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial, reduce
from operator import add, attrgetter
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from sqlalchemy.exc import NoSuchTableError, SAWarning

from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.gateways.refresh.spill_file import LARGE_BYTES, TableSpill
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
        # Such a database folds names to upper case, and SQLAlchemy reflects those in lower case.
        self.ignores_case = self._folds_names = self._dialect.requires_name_normalize
        self.one_row = f"({self._compiled(sa.select(sa.literal_column('1').label('dds_one')))})"

    def close(self) -> None:
        self.db.close()

    def interrupt(self) -> None:
        self.db.interrupt()

    def rows(self, query: str) -> Sequence[Sequence[Any]]:
        rows: Sequence[Sequence[Any]] = self.db.rows(query)
        return rows

    # The catalogue

    def _real(self, reflected: str) -> str:
        """The name as the database has it."""
        return str(self._dialect.denormalize_name(reflected)) if self._folds_names else reflected

    def _reflected(self, name: str | None) -> Any:
        return self._dialect.normalize_name(name) if self._folds_names and name else name

    def schemas(self) -> Sequence[str]:
        with self.db.explained():
            return list(map(self._real, self._inspector.get_schema_names()))

    def table_names(self, schema: str | None) -> Sequence[str]:
        inspector, place = self._inspector, self._reflected(self._schema(schema))
        with self.db.explained():
            names = [*inspector.get_table_names(place), *inspector.get_view_names(place)]
        return list(map(self._real, names))

    def _schema(self, written: str | None) -> str | None:
        is_exact = not (self._folds_names and written) or written in self.schemas()
        return written if is_exact else written and written.upper()

    def describe(self, schema: str | None, name: str) -> Relation | None:
        if name not in self.table_names(schema):
            return None
        schema = self._schema(schema)
        place = self._reflected(name), self._reflected(schema)
        with self.db.explained(), warnings.catch_warnings(action="ignore", category=SAWarning):
            try:
                columns = self._inspector.get_columns(*place)
                key = self._inspector.get_pk_constraint(*place)["constrained_columns"]
            except NoSuchTableError:
                return None
        described = [self.column(self._real(c["name"]), c["type"]) for c in columns]
        key = list(map(self._real, key))
        return Relation(schema, name, described, key, self.has_snapshot(schema, name))

    def column(self, name: str, kind: sa.types.TypeEngine[Any]) -> SourceColumn:
        return source_column(name, kind, self.db.dialect)

    def has_snapshot(self, schema: str | None, name: str) -> bool:
        return False

    def foreign_keys(self, relation: Relation) -> list[tuple[str, dict[str, str]]]:
        with self.db.explained():
            place = self._reflected(relation.name), self._reflected(relation.schema)
            keys = self._inspector.get_foreign_keys(*place)
        return [
            (
                self._real(key["referred_table"]),
                {
                    self._real(own): self._real(other)
                    for own, other in zip(
                        key["constrained_columns"], key["referred_columns"], strict=False
                    )
                },
            )
            for key in keys
            if key["referred_schema"] in (None, place[1])
        ]

    # Expressions. SQLAlchemy writes those in which databases differ.

    def quote(self, name: str) -> str:
        return self._undoubled(self._dialect.identifier_preparer.quote_identifier(name), name)

    def literal(self, text: str) -> str:
        return self._undoubled(self._compiled(sa.literal(text, sa.Unicode())), text)

    def _undoubled(self, formatted: str, text: str) -> str:
        # Our queries have no parameters, so a driver would not undo SQLAlchemy's doubling.
        return formatted.replace("%%", "%") if formatted.count("%") > text.count("%") else formatted

    def _compiled(self, expression: sa.ClauseElement) -> str:
        return str(
            expression.compile(dialect=self._dialect, compile_kwargs={"literal_binds": True})
        )

    def _written(self, build: Callable[..., sa.ClauseElement], *values: str) -> str:
        """The SQL that SQLAlchemy writes around these pieces of SQL, which it does not escape."""
        marks = [sa.literal_column(f"\0{n}\0", sa.Unicode()) for n in range(len(values))]
        return re.sub(r"\0(\d+)\0", lambda n: values[int(n[1])], self._compiled(build(*marks)))

    def text(self, value: str) -> str:
        return self._written(lambda value: sa.cast(value, sa.Unicode(255)), value)

    def concat(self, texts: Sequence[str]) -> str:
        return f"({self._written(lambda *parts: reduce(add, parts), *texts)})"

    def substring(self, text: str, start: int, length: int) -> str:
        # SQLAlchemy leaves this one function as it is for Oracle.
        function = sa.func.substr if self.db.dialect == "oracle" else sa.func.substring
        return self._written(function, text, str(start), str(length))

    def is_before(self, field: Field, time: datetime) -> str:
        return f"{field.sql} < {self._compiled(sa.literal(time.replace(tzinfo=None)))}"

    def tenant_text(self, field: Field) -> str:
        return f"NULLIF({self.trimmed(self.text(field.sql))}, '')"

    def trimmed(self, text: str) -> str:
        return f"TRIM(TRAILING ' ' FROM {text})"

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
                self._written(partial(sa.extract, part), field.sql)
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
        digits = f"NULLIF({self.trimmed(self.substring(text, start, length))}, '')"
        return self._written(lambda digits: sa.cast(digits, sa.Integer()), digits)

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
        with closing(reading), closing(prefetch(reading, self.interrupt, 3, _is_large)) as batches:
            # No variable may hold a large row while the next one is fetched.
            deque(map(partial(self._spill_batch, query, spill), batches), maxlen=0)

    def _spill_batch(self, query: Query, spill: TableSpill, batch: Iterable[pa.Array]) -> None:
        tenants, years, *values = batch
        pairs = zip(query.fields, values, strict=True)
        arrays = [self.storable(field.column, array, spill) for field, array in pairs]
        spill_fields(self, query, spill, [tenants, years, *arrays])

    def read(self, query: Query, rows: int | None) -> Batches:
        """Tenant, year and the fields, in batches."""
        values = [query.tenant or "NULL", query.year or "NULL", *map(self.value, query.fields)]
        listed = ", ".join(f"{value} AS c{number}" for number, value in enumerate(values))
        select = f"SELECT {listed} FROM {query.source} WHERE {query.condition}"
        with closing(self.db.batches(select)) as batches:
            yield from map(attrgetter("columns"), batches)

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


def _is_large(batch: Iterable[pa.Array]) -> bool:
    return isinstance(batch, list) and sum(array.nbytes for array in batch) > LARGE_BYTES


def _to_microseconds(times: pa.Array, has_date: bool) -> pa.Array:
    """PostgreSQL would round 23:59:59.9999999 into the next day, and out of its fiscal year."""
    seventh = len("2024-12-31 " * has_date + "23:59:59.999999")
    marks = pc.binary_slice(times.view(pa.binary()), seventh, seventh + 1)
    if not re.search(rb"\d", bytes_of(marks).to_pybytes()):
        return times
    return pc.replace_substring_regex(times, r"(\.\d{6})\d+", r"\1")
