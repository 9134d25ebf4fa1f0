"""PostgreSQL as a source: one snapshot, read by binary COPY."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import psycopg
from psycopg import pq

from dds_pipelines.core.errors import BadData, DdsError, TransientError, Unreachable
from dds_pipelines.core.secrets import redact
from dds_pipelines.gateways.differences import row_hash
from dds_pipelines.gateways.refresh.spill_file import SpilledFields, TableSpill
from dds_pipelines.gateways.sources.sql.database import Database, Field, Query, Relation
from dds_pipelines.gateways.sources.sql.dialects import postgres_catalog as catalog
from dds_pipelines.gateways.sources.sql.dialects.postgres_copy import binary_rows
from dds_pipelines.gateways.staging.names import literal, quote
from dds_pipelines.gateways.staging.rows import FEW_GROUPS
from dds_pipelines.storage.connections import RESERVED_SCHEMAS, open_snapshot
from dds_pipelines.storage.errors import reason_of

# Rows are copied in the same order each time, and nothing is cut short by the login's settings.
_SETTINGS = f"""{FEW_GROUPS}; SET synchronize_seqscans = off; SET statement_timeout = 0;
    SET idle_in_transaction_session_timeout = 0; SET IntervalStyle = postgres;
    SET standard_conforming_strings = on; SET work_mem = '32MB'"""


class Postgres(Database):
    """A PostgreSQL source, read by COPY."""

    compares_text_loosely = forgets_offsets = True

    def __init__(self, url: str, check_cancelled: Callable[[], None]) -> None:
        self._label, self.check_cancelled = redact(url), check_cancelled
        self._connection = open_snapshot(url)
        self._connection.execute(f"{_SETTINGS.replace('SET ', 'SET LOCAL ')}; SAVEPOINT start")
        # In the platform's database, a login named dds would come upon our own tables first.
        path = self.rows("SELECT current_schemas(false)::text[]")[0][0]
        self.default_schema = next((name for name in path if name not in RESERVED_SCHEMAS), None)

    def close(self) -> None:
        self._connection.close()

    def interrupt(self) -> None:
        self._connection.cancel_safe(timeout=2)

    def rows(self, query: str) -> Sequence[Sequence[Any]]:
        with self._statement():
            return self._connection.execute(query).fetchall()

    @contextmanager
    def _statement(self) -> Iterator[None]:
        """Going back to the savepoint keeps the snapshot, clears an error and frees the locks."""
        try:
            yield
        except psycopg.Error as error:
            self.check_cancelled()
            raise self._explained(error) from None
        finally:
            if self._connection.pgconn.transaction_status != pq.TransactionStatus.ACTIVE:
                with suppress(psycopg.Error):
                    self._connection.execute("ROLLBACK TO start")

    def _explained(self, error: psycopg.Error) -> DdsError:
        reason = reason_of(error)
        if self._connection.closed or error.sqlstate in (None, "57P01", "57P02"):
            return Unreachable(f"The connection to {self._label} was lost: {reason}")
        return BadData(f"The source answered: {reason}")

    # The catalogue

    def schemas(self) -> Sequence[str]:
        return [name for (name,) in self.rows(catalog.SCHEMAS)]

    def table_names(self, schema: str | None) -> Sequence[str]:
        return [name for (name,) in self.rows(catalog.table_names(schema or ""))]

    def describe(self, schema: str | None, name: str) -> Relation | None:
        relation = catalog.describe(self.rows, schema or "", name)
        if relation and relation.has_row_versions and relation.has_heirs:
            try:
                self.rows(f"EXPLAIN SELECT xmin, ctid FROM {self.name_of(relation)}")
            except BadData:  # TimescaleDB's compressed chunks have neither
                return replace(relation, has_row_versions=False)
        return relation

    def foreign_keys(self, relation: Relation) -> list[tuple[str, dict[str, str]]]:
        return [(parent, key) for parent, key in self.rows(catalog.foreign_keys(relation))]

    def has_row_security(self, relation: Relation) -> bool:
        """With `row_security` off, a query fails if a policy would apply, also under a view."""
        probe = f"SELECT FROM {self.name_of(relation)} LIMIT 0"
        with self._statement():
            self._connection.execute("SET LOCAL row_security = off")
            with suppress(psycopg.errors.InsufficientPrivilege):
                self._connection.execute(probe)
                return False
        # A missing grant gives the same error code, but fails again here.
        self.rows(probe)
        return True

    def identity(self, relations: Sequence[Relation]) -> object:
        found = self.rows(catalog.identity(relations))
        # A table that got new storage after a snapshot began looks empty to it.
        if not all(is_current for is_current, *_ in found):
            raise TransientError(
                "The table was truncated, rewritten or replaced while it was being read."
            )
        return self._server_identity, found

    @cached_property
    def _server_identity(self) -> object:
        return self.rows(catalog.SHARED_DEFINITIONS)

    # Expressions

    def quote(self, name: str) -> str:
        return quote(name)

    def literal(self, text: str) -> str:
        return literal(text)

    def tenant_text(self, field: Field) -> str:
        text = f"{field.sql}::text"
        return text if field.column.kind == "integer" else f"(NULLIF({text}, '') COLLATE \"C\")"

    def fiscal_year(self, field: Field, start: str, zone: str | None) -> str:
        month, day = map(int, start.split("-"))
        value = field.sql
        if field.column.kind not in ("date", "timestamp", "instant"):
            text = f"{value}::text"
            german = rf"regexp_replace({text}, '^(\d\d)\.(\d\d)\.(\d{{4}})', '\3\2\1')"
            pattern = r"'^\d{4}(?:0[1-9]|1[0-2])[0-3]\d'"
            number = f"substring(replace({german}, '-', '') FROM {pattern})::integer"
            return f"(({number} - {month * 100 + day}) / 10000)"
        if field.column.kind == "instant" and zone:
            value = f"({value} AT TIME ZONE {literal(zone)})"
        # Days first: a month's length must not decide on which side of the start a date lies.
        value += f" - interval '{day - 1} days'" if day > 1 else ""
        value += f" - interval '{month - 1} months'" if month > 1 else ""
        cases = f"WHEN isfinite({field.sql}) THEN date_part('year', {value})::integer"
        if field.column.sql_type == "date":
            # In these years each fourth has a leap day, and counting days is quicker.
            first = 1900 + (month < 3)
            year = f"{first} + (4 * ({field.sql} - date '{first}-{start}') + 3) / 1461"
            cases = f"WHEN {field.sql} BETWEEN '1902-01-01' AND '2098-12-31' THEN {year} {cases}"
        return f"(CASE {cases} END)"

    def leading_year(self, field: Field) -> str:
        if field.column.kind == "integer":
            return f"(CASE WHEN {field.sql} >= 1000 THEN left({field.sql}::text, 4)::integer END)"
        return rf"substring({field.sql}::text FROM '^\s*([1-9]\d{{3}})')::integer"

    def exact_sum(self, field: Field) -> str:
        return f"sum({staged_value(field, 'numeric' if field.column.kind == 'float' else None)})"

    def row_version(self, alias: str) -> str:
        # Hashing an array is the quickest way to turn a transaction's id into a number.
        version = f"hash_array_extended(ARRAY[{alias}.xmin], {alias}.tableoid::bigint)"
        return f"sum(hashtidextended({alias}.ctid, {version}))"

    def checksum(self, fields: Sequence[Field]) -> str | None:
        if self._connection.info.server_version < 110000:
            return None
        return f"sum({row_hash([staged_value(field, None) for field in fields])})"

    def staged_values(self, fields: Sequence[Field], types: Mapping[str, str]) -> list[str]:
        if any(field.convert for field in fields) or not self.checksum(fields):
            return []
        return [staged_value(field, types[field.column.name]) for field in fields]

    # Rows

    def spill(self, query: Query, spill: TableSpill) -> None:
        if any(field.convert for field in query.fields):
            self._spill_converted(query, spill)
            return
        from dds_pipelines.gateways.refresh.routing import spill_binary

        own = [f"({query.year})::integer"] if query.year else []
        own += [f"({query.tenant})::text"] if query.tenant else []
        names = tuple(field.column.name for field in query.fields)
        types = tuple(spill.staged_types[name] for name in names)
        values = [*own, f"{spill.source_id}::integer", *map(staged_value, query.fields, types)]
        with self._copying(query, values) as blocks:
            for data, lengths in blocks:
                self.check_cancelled()
                spill_binary(spill, SpilledFields(names, types), data, lengths)

    def _spill_converted(self, query: Query, spill: TableSpill) -> None:
        from dds_pipelines.gateways.sources.sql.conversion import spill_fields, text_columns

        values = [query.tenant, query.year, *(staged_value(f, None) for f in query.fields)]
        with self._copying(query, [f"({value or 'NULL'})::text" for value in values]) as blocks:
            for data, lengths in blocks:
                self.check_cancelled()
                spill_fields(self, query, spill, text_columns(data, lengths))

    @contextmanager
    def _copying(
        self, query: Query, values: Sequence[str]
    ) -> Iterator[Iterator[tuple[bytearray, list[int]]]]:
        with self._statement():
            if not query.in_any_order:
                self._connection.execute("SET LOCAL max_parallel_workers_per_gather = 0")
            select = f"SELECT {', '.join(values)} FROM {query.source} WHERE {query.condition}"
            # An error that is kept would keep the COPY open, and with it the connection's lock.
            with closing(binary_rows(self._connection, select)) as blocks:
                yield blocks


def staged_value(field: Field, staged_type: str | None) -> str:
    """Binary COPY converts nothing, so each value is sent in its staging column's very type."""
    column = field.column
    if column.reading == "json":
        return f"to_json({field.sql})::text"
    if column.kind == "float" and staged_type and staged_type.startswith("numeric"):
        # The shortest text that gives the float back. A plain cast would keep 15 digits.
        return f"{field.sql}::text::numeric"
    if column.reading == "cast" or staged_type not in (None, column.sql_type):
        return f"{field.sql}::{staged_type or column.sql_type}"
    return field.sql
