"""Brings a staging table in line with its source: first a plan, then a short transaction."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import psycopg

from dds_pipelines.config.drafts import as_yaml
from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.config.spec import StagingTarget
from dds_pipelines.gateways.sources.model import AnyColumn, SqlColumn, Table, TableUnfit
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
from dds_pipelines.gateways.staging.widening import fits_text, staged_type, type_for
from dds_pipelines.storage.connections import Connection, fetch_value, lock
from dds_pipelines.storage.names import LONGEST_NAME_BYTES
from dds_pipelines.storage.table_locks import TableInUse, lock_tables
from dds_pipelines.storage.views import views_on
from dds_pipelines.storage.widening import is_float

log = logging.getLogger(__name__)

MOST_COLUMNS = 1590
_OWN_TABLE = (
    "give this gateway a table of its own: rename the entry (a SQL source's name then goes under "
    "`table`), or choose another `target.schema`."
)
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


def plan_changes(target: Connection, place: StagingTarget, table: Table) -> ColumnPlan:
    """What `align` would do to the staging table."""
    return _Planner(target, place, table).plan()


def align(target: Connection, place: StagingTarget, table: Table) -> dict[str, StagedColumn]:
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


def _apply(target: Connection, place: StagingTarget, table: Table) -> ColumnPlan:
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
    def __init__(self, target: Connection, place: StagingTarget, table: Table) -> None:
        self.target, self.place, self.table = target, place, table
        self.name = quote(place.schema_name, staged_table_name(table.name))
        self.staged = staged_columns(target, place.schema_name, table.name)
        self.wanted = {staged_column_name(c.name): c.sql_type for c in table.columns}
        self.wanted |= {TENANT: "text"} if table.by_tenant else {}
        self.wanted |= {FISCAL_YEAR: "integer"} if table.by_year else {}
        self.result = ColumnPlan()
        # What creates the views again that a change had to drop.
        self._after: list[str] = []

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
        self.result.statements += self._after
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
        clauses, retyped = [], []
        sources = {staged_column_name(column.name): column for column in self.table.columns}
        for name, sql_type in self.wanted.items():
            column, source = quote(name), sources.get(name, SqlColumn(name, sql_type))
            if name not in self.staged:
                clauses.append(f"ADD COLUMN {column} {sql_type}")
                self.result.changes.append(f"added the column {column} {sql_type}")
            elif (wide := self._widened(name, source)) != (old := self.staged[name].sql_type):
                retyped.append(name)
                through = "::text" if is_float(old) and not is_float(wide) else ""
                clauses.append(f"ALTER COLUMN {column} TYPE {wide} USING {column}{through}::{wide}")
                self.result.changes.append(f"widened the column {column} from {old} to {wide}")
        if clauses:
            staged_name = staged_table_name(self.table.name)
            # Views and join keys would block the change of a column that they are made from.
            keys = set(self.table.spec.join_keys) & set(self.staged) - set(self.wanted)
            keys = keys if retyped else set()
            views = views_on(self.target, self.place.schema_name, staged_name, [*retyped, *keys])
            self.result.statements += views.drop
            self._after = views.create
            for key in keys:
                self._do(f"ALTER TABLE {self.name} DROP COLUMN {quote(key)}")
                del self.staged[key]
            self._do(f"ALTER TABLE {self.name} {', '.join(clauses)}")

    def _widened(self, name: str, source: AnyColumn) -> str:
        old, place = self.staged[name].sql_type, self.place
        if (wide := type_for(self.table, source, old)) is None:
            raise TableUnfit(
                f"The column {quote(name)} of {self.table.name} is {source.sql_type} in the source "
                f"but {old} in staging, which is no safe widening. {self._remedy(name, source)}"
                + self._others_that_disagree(name)
            )
        if wide == "text" and staged_type(old, wide) is None:
            refuse_text(self.target, place, self.table.name, name, old)
            self._do(_without_sum(place.schema_name, self.table.name, source.name))
        return wide

    def _others_that_disagree(self, first: str) -> str:
        others = [
            quote(name)
            for column in self.table.columns
            if (name := staged_column_name(column.name)) != first
            and name in self.staged
            and not type_for(self.table, column, self.staged[name].sql_type)
        ]
        return f" These columns disagree too: {', '.join(others)}." if others else ""

    def _remedy(self, name: str, source: AnyColumn) -> str:
        if not _is_shared(self.target, self.place, self.table.name):
            rename = f"ALTER TABLE {self.name} RENAME {quote(name)} TO {quote(old_name(name))}"
            return (
                f"To keep the old values beside the new ones, run in the target: {rename}; then "
                "run the gateway again."
            )
        fillers = gateways_filling(self.target, self.place, self.table.name, name)
        remedy = f"Other gateways share the table; it was filled by {', '.join(fillers.values())}. "
        if fits_text(self.staged[name].sql_type) and source.name not in self.table.summed:
            remedy += (
                f"Add `columns: {as_yaml({source.name: 'text'})}` to this one's entry: the column "
                "then becomes text, and the others go on as before. Or declare the staged type "
                "there if the values fit it, or "
            )
        else:
            remedy += "Declare the staged type under `columns` if the values fit it, or "
        return remedy + _OWN_TABLE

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
            for statement in _added_join_key(self.name, key, expression, comment):
                self._do(statement)
            self.result.changes.append(f"added the join key {quote(key)}")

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
    """The type that each of the source's columns has in staging once `align` has run."""
    types = {}
    for column in table.columns:
        old = staged.get(staged_column_name(column.name), column).sql_type
        types[column.name] = type_for(table, column, old) or old
    return types


def old_name(column: str) -> str:
    """The name under which users are told to keep a column whose type has changed."""
    return f"{column.encode()[: LONGEST_NAME_BYTES - 4].decode(errors='ignore')}_old"


def gateways_filling(
    target: Connection, place: StagingTarget, table: str, column: str
) -> dict[int, str]:
    """The gateways that have staged a column of this table, by DatenquellenID."""
    query = f"""SELECT source_id, gateway FROM {quote(place.schema_name)}._dds_tables
        WHERE table_name = {literal(table)}
          AND {literal(column)} IN (SELECT value FROM jsonb_each_text(columns)) ORDER BY 1"""
    return dict(target.execute(query).fetchall())


def _is_shared(target: Connection, place: StagingTarget, table: str) -> bool:
    query = f"""SELECT count(*) > 1 FROM {quote(place.schema_name)}._dds_tables
        WHERE table_name = {literal(table)}"""
    return bool(stored_format(target, place.schema_name) and fetch_value(target, query))


def refuse_text(
    target: Connection, place: StagingTarget, table: str, column: str, old: str
) -> None:
    """Raise if another gateway could not go on once the column is text."""
    summed = f"""SELECT EXISTS (SELECT FROM {quote(place.schema_name)}._dds_slices
        WHERE table_name = {literal(table)} AND sums ? {literal(column)})"""
    if _is_shared(target, place, table) and (not fits_text(old) or fetch_value(target, summed)):
        raise TableUnfit(
            f"The column {quote(column)} of {table} would have to become text, but other gateways "
            f"share the table and may need it as {old}. Exclude the column, or {_OWN_TABLE}"
        )


def _without_sum(schema: str, table: str, column: str) -> str:
    return f"""UPDATE {quote(schema)}._dds_slices SET sums = sums - {literal(column)}
WHERE table_name = {literal(table)}"""


def alter_column(
    target: Connection, place: StagingTarget, table: str, column: str, sql_type: str | None
) -> None:
    """Within a transaction: give a column another type, or drop it with its join keys."""
    schema, name = place.schema_name, staged_table_name(table)
    lock(target, "gateway table", schema, name)
    lock_tables(target, [(schema, name)], place.lock_timeout_seconds)
    query = """SELECT key.attname, pg_get_expr(adbin, adrelid), col_description(adrelid, adnum)
        FROM pg_attribute part
        JOIN pg_depend ON (refobjid, refobjsubid) = (part.attrelid, part.attnum)
        JOIN pg_attrdef ON (classid, objid) = ('pg_attrdef'::regclass, pg_attrdef.oid)
        JOIN pg_attribute key ON (key.attrelid, key.attnum) = (adrelid, adnum)
        WHERE part.attrelid = %s::regclass AND part.attname = %s AND key.attnum <> part.attnum"""
    staged = quote(schema, name)
    keys = target.execute(query, [staged, column]).fetchall()
    changes = [f"ALTER TABLE {staged} DROP {quote(key)}" for key, *_ in keys]
    if sql_type is None:
        changes.append(f"ALTER TABLE {staged} DROP {quote(column)}")
    else:
        views = views_on(target, schema, name, [column, *(key for key, *_ in keys)])
        retyped = f"ALTER TABLE {staged} ALTER {quote(column)} TYPE {sql_type}"
        changes = [*views.drop, *changes, retyped]
        for key, expression, comment in keys:
            changes += _added_join_key(staged, key, expression, comment or "")
        changes += views.create
    for statement in sealed(target, schema, name, [SOURCE_ID], changes):
        target.execute(statement)


def _added_join_key(table: str, key: str, expression: str, comment: str) -> list[str]:
    return [
        f"ALTER TABLE {table} ADD {quote(key)} text GENERATED ALWAYS AS ({expression}) STORED",
        f"COMMENT ON COLUMN {table}.{quote(key)} IS {literal(comment)}",
    ]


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
