"""Brings a staging table in line with its source: first a plan, then a short transaction."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import psycopg

from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.config.spec import Target
from dds_pipelines.gateways.sources.model import SqlColumn, Table, TableUnfit
from dds_pipelines.gateways.staging.foreign_writes import (
    locate_damage,
    logged_broken_seal,
    sealed,
    written_tables,
)
from dds_pipelines.gateways.staging.names import (
    FISCAL_YEAR,
    ROW_KEY,
    SOURCE_ID,
    TENANT,
    digest,
    literal,
    quote,
    staged_column_name,
    staged_table_name,
)
from dds_pipelines.gateways.staging.state_schema import stored_format
from dds_pipelines.gateways.staging.widening import is_float, staged_type
from dds_pipelines.storage.connections import Connection, fetch_value, lock
from dds_pipelines.storage.table_locks import TableInUse, lock_tables

log = logging.getLogger(__name__)

MOST_COLUMNS = 1590
_KEY_TYPES = re.compile(
    r"(smallint|integer|bigint|numeric|text|character( varying)?|uuid)(\(.*\))?"
)


@dataclass(frozen=True)
class StagedColumn:
    """A column as the staging table has it now."""

    sql_type: str
    number: int
    # Of a join key: what it is made from.
    comment: str | None


@dataclass
class ColumnPlan:
    """The statements that bring a staging table in line with its source."""

    statements: list[str] = field(default_factory=list)
    # What the statements do, for the log.
    changes: list[str] = field(default_factory=list)
    blocks_readers: bool = False


def staged_columns(target: Connection, schema: str, table: str) -> dict[str, StagedColumn]:
    """The columns of a staging table by name. It is empty if the table does not exist."""
    query = """
        SELECT attname, format_type(atttypid, atttypmod), attnum, col_description(attrelid, attnum)
        FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped
        ORDER BY attnum"""
    rows = target.execute(query, [quote(schema, staged_table_name(table))])
    return {name: StagedColumn(*details) for name, *details in rows}


def plan_changes(target: Connection, place: Target, table: Table) -> ColumnPlan:
    """What `align` would do to the staging table."""
    return _Planner(target, place, table).plan()


def align(target: Connection, place: Target, table: Table) -> dict[str, StagedColumn]:
    """Create or change the staging table, and return its columns.

    For a table whose columns are not known yet, it only seals the staging table.
    """
    if plan_changes(target, place, table).statements:
        try:
            with target.transaction():
                plan = _apply(target, place, table)
        except psycopg.errors.LockNotAvailable:
            raise TableInUse(
                f"{table.name} must be set up in the target, but another writer has kept it in use "
                f"for {place.lock_timeout_seconds} s. Run again."
            ) from None
        except (
            psycopg.ProgrammingError,
            psycopg.NotSupportedError,
            psycopg.InternalError,
        ) as error:
            reason = " ".join(filter(None, [error.diag.message_primary, error.diag.message_detail]))
            raise TableUnfit(f"{table.name} cannot be set up in the target: {reason}.") from None
        for change in plan.changes:
            log.info("%s: %s.", table.name, change)
    return staged_columns(target, place.schema_name, table.name)


def _apply(target: Connection, place: Target, table: Table) -> ColumnPlan:
    name = place.schema_name, staged_table_name(table.name)
    lock(target, "gateway table", *name)
    target.execute(f"SET LOCAL lock_timeout = '{place.lock_timeout_seconds}s'")
    # A date that becomes text must not be formatted by the login's settings.
    target.execute("SET LOCAL DateStyle = ISO")
    plan = plan_changes(target, place, table)
    if plan.blocks_readers:
        lock_tables(target, [name], place.lock_timeout_seconds)
    for statement in plan.statements:
        target.execute(statement)
    return plan


class _Planner:
    def __init__(self, target: Connection, place: Target, table: Table) -> None:
        self.target, self.place, self.table = target, place, table
        self.name = quote(place.schema_name, staged_table_name(table.name))
        self.staged = staged_columns(target, place.schema_name, table.name)
        self.wanted = {staged_column_name(c.name): c.sql_type for c in table.columns}
        self.wanted |= {TENANT: "text"} if table.by_tenant else {}
        self.wanted |= {FISCAL_YEAR: "integer"} if table.by_year else {}
        self.inferred = {
            staged_column_name(column.name)
            for column in table.columns
            if isinstance(column, SqlColumn) and column.is_inferred
        }
        self.result = ColumnPlan()

    def plan(self) -> ColumnPlan:
        if len(self.wanted) > MOST_COLUMNS:
            raise TableUnfit(
                f"{self.table.name} has over {MOST_COLUMNS} columns. Load a view instead."
            )
        if not self.staged:
            self._create()
        elif next(iter(self.staged)) != SOURCE_ID:
            raise TableUnfit(
                f"{self.name} exists, but does not start with {SOURCE_ID}, so it is no staging "
                "table. Choose another target.schema."
            )
        elif self.table.columns:
            self._change()
        if self.table.columns:
            self._join_keys()
            self._index()
        name = staged_table_name(self.table.name)
        columns = [SOURCE_ID, *(self.wanted if self.table.columns else ())]
        self.result.statements = sealed(
            self.target, self.place.schema_name, name, columns, self.result.statements
        )
        return self.result

    def _do(self, statement: str, change: str = "") -> None:
        self.result.statements.append(statement)
        self.result.blocks_readers |= statement.startswith("ALTER")
        self.result.changes += [change] if change else []

    def _create(self) -> None:
        columns = [f"{quote(SOURCE_ID)} integer NOT NULL"]
        columns += [f"{quote(name)} {sql_type}" for name, sql_type in self.wanted.items()]
        body = ",\n    ".join(columns)
        self._do(f"CREATE TABLE {self.name} (\n    {body}\n)", f"created as {self.name}")

    def _change(self) -> None:
        clauses = []
        for name, sql_type in self.wanted.items():
            column = quote(name)
            if name not in self.staged:
                clauses.append(f"ADD COLUMN {column} {sql_type}")
                self.result.changes.append(f"added the column {column} {sql_type}")
            elif (wide := self._widened(name, sql_type)) != (old := self.staged[name].sql_type):
                self._refuse_blocking_views(name, wide)
                through = "::text" if is_float(old) and not is_float(wide) else ""
                clauses.append(f"ALTER COLUMN {column} TYPE {wide} USING {column}{through}::{wide}")
                self.result.changes.append(f"widened the column {column} from {old} to {wide}")
        if clauses:
            # A join key would block the change of a column that it is made from.
            if any(clause.startswith("ALTER") for clause in clauses):
                for key in set(self.table.spec.join_keys) & set(self.staged) - set(self.wanted):
                    self._do(f"ALTER TABLE {self.name} DROP COLUMN {quote(key)}")
                    del self.staged[key]
            self._do(f"ALTER TABLE {self.name} {', '.join(clauses)}")

    def _widened(self, name: str, sql_type: str) -> str:
        old = self.staged[name].sql_type
        if (wide := staged_type(old, sql_type, name in self.inferred)) is None:
            rename = f"ALTER TABLE {self.name} RENAME {quote(name)} TO {quote(name[:59] + '_old')}"
            raise TableUnfit(
                f"The column {quote(name)} of {self.table.name} is {sql_type} in the source but "
                f"{old} in staging, which is no safe widening. To keep the old values beside the "
                f"new ones, run in the target: {rename}; then run the gateway again."
            )
        return wide

    def _refuse_blocking_views(self, name: str, wide: str) -> None:
        query = """
            SELECT string_agg(DISTINCT ev_class::regclass::text, ', ')
            FROM pg_depend JOIN pg_rewrite ON pg_rewrite.oid = objid
            WHERE classid = 'pg_rewrite'::regclass AND refobjid = %s::regclass
              AND refobjsubid = %s"""
        if views := fetch_value(self.target, query, [self.name, self.staged[name].number]):
            raise TableUnfit(
                f"The column {quote(name)} of {self.table.name} must become {wide}, but is used "
                f"by the view {views}. Drop that, run the gateway, and create it again."
            )

    def _join_keys(self) -> None:
        for key, parts in self.table.spec.join_keys.items():
            if key in self.wanted or key != staged_column_name(key):
                raise TableUnfit(f'The join key "{key}" of {self.table.name} needs another name.')
            expression = " || '|' || ".join(map(self._key_part, [SOURCE_ID, *parts]))
            comment = f"Join key: {', '.join([SOURCE_ID, *parts])}"
            if key in self.staged:
                if self.staged[key].comment == comment:
                    continue
                self._do(f"ALTER TABLE {self.name} DROP COLUMN {quote(key)}")
            column = f"{quote(key)} text GENERATED ALWAYS AS ({expression}) STORED"
            self._do(f"ALTER TABLE {self.name} ADD {column}", f"added the join key {quote(key)}")
            self._do(f"COMMENT ON COLUMN {self.name}.{quote(key)} IS {literal(comment)}")

    def _key_part(self, name: str) -> str:
        staged = name if name in (SOURCE_ID, TENANT, FISCAL_YEAR) else staged_column_name(name)
        if staged != SOURCE_ID and staged not in self.wanted:
            remedy = suggest(name, self.wanted)
            raise TableUnfit(f'{self.table.name} has no column "{name}" for a join key. {remedy}')
        if not _KEY_TYPES.fullmatch(kind := self.wanted.get(staged, "integer")):
            raise TableUnfit(
                f'The column "{name}" of {self.table.name} is {kind}, whose text depends on '
                "settings. Make join keys of numbers, text and UUIDs."
            )
        # Escaped, so that ("a|b", "c") and ("a", "b|c") stay two keys.
        return rf"replace(replace({quote(staged)}::text, E'\\', E'\\\\'), '|', E'\\|')"

    def _index(self) -> None:
        """Indexes are only ever added: another gateway on this table may want them."""
        index = self.table.spec.index or self.place.index
        if index == "rowkey":
            if ROW_KEY in self.wanted:
                raise TableUnfit(
                    f"{self.table.name} has a {ROW_KEY} already. Choose another index."
                )
            if ROW_KEY not in self.staged:
                column = f"{quote(ROW_KEY)} bigint GENERATED ALWAYS AS IDENTITY (CACHE 1000)"
                self._do(f"ALTER TABLE {self.name} ADD {column} PRIMARY KEY", f"added {ROW_KEY}")
        name = f"_dds_slice_{digest(self.table.name)}"
        place = quote(self.place.schema_name, name)
        if index == "slice" and not fetch_value(self.target, "SELECT to_regclass(%s)", [place]):
            key = [quote(SOURCE_ID), *(c for c in (TENANT, FISCAL_YEAR) if c in self.wanted)]
            self._do(f"CREATE INDEX {name} ON {self.name} ({', '.join(key)})", "indexed its slices")


def source_types(table: Table, staged: Mapping[str, StagedColumn]) -> dict[str, str]:
    """The staged type of each of the source's columns, or the type that it would be added with."""
    return {c.name: staged.get(staged_column_name(c.name), c).sql_type for c in table.columns}


@contextmanager
def located_writes(
    target: Connection, schema: str, tables: Sequence[str], *, undo: bool
) -> Iterator[None]:
    """Call `locate_writes` before the block. With `undo`, only the block sees what that stores."""
    with ExitStack() as stack:
        if undo:
            stack.enter_context(target.transaction(force_rollback=True))
            target.execute("SET TRANSACTION READ WRITE")
        if not undo or stored_format(target, schema):
            # `align` has not run, which would have logged these.
            for table in tables if undo else ():
                target.execute(logged_broken_seal(schema, staged_table_name(table)))
            locate_writes(target, schema, tables)
        yield


def locate_writes(target: Connection, schema: str, tables: Iterable[str]) -> None:
    """Find the slices that others have written to. It scans only the tables where they have."""
    written = written_tables(target, schema)
    for table in tables:
        if (name := staged_table_name(table)) in written:
            columns = staged_columns(target, schema, table)
            if SOURCE_ID in columns:
                locate_damage(target, schema, name, columns)
