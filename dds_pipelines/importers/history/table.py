"""An SCD2 history table in PostgreSQL: its columns, its view and function, and its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from psycopg import Cursor, sql

from dds_pipelines.importers.errors import HardError
from dds_pipelines.storage.connections import Connection, column_types, ensure_schema, fetch_value
from dds_pipelines.storage.names import SYSTEM_COLUMNS, fitted_name
from dds_pipelines.storage.table_locks import lock_tables

KEY, UNRELIABLE = "UniqueCurrentKey", "Unreliable"
OWN_COLUMNS = (KEY, "ValidFrom", "ValidTo", "ModifiedDate", UNRELIABLE)
OPEN, OPEN_TIME = "2999-12-31 00:00:00+00", datetime(2999, 12, 31, tzinfo=UTC)
# Columns of our work tables. No header starts with a space.
HASH, LINE = " hash", " line"

_SPARE = " spare"
_TAKEN = (*OWN_COLUMNS, *SYSTEM_COLUMNS)
_STATE = "id, headers, key, latest_stamp, unfinished, rules, open_rows, notations"


def stored_name(header: str) -> str:
    """The column name for a header: the header itself, unless that is taken or too long."""
    if header in _TAKEN:
        return f"{header} (file)"
    return fitted_name(header)


def text_column(column: str) -> str:
    """The name of the column that keeps the text of a converted one."""
    return stored_name(f"{column} (as text)")


def stored_columns(connection: Connection, schema: str, table: str) -> dict[str, str]:
    """A history table's columns with their SQL types, apart from ours. Empty if there is none."""
    found = column_types(connection, schema, table)
    if found and not found.keys() >= set(OWN_COLUMNS):
        raise HardError(
            f"{schema}.{table} exists and is no history table. "
            "Choose another `table` or `schema` in the layout, or rename it and take it over with "
            "`dds import adopt`."
        )
    return {name: kind for name, kind in found.items() if name not in OWN_COLUMNS}


def names(columns: Sequence[str], alias: str | None = None) -> sql.Composed:
    """Compose a list of column identifiers, each behind `alias` if one is given."""
    prefix = [alias] if alias else []
    return sql.SQL(", ").join(sql.Identifier(*prefix, column) for column in columns)


@dataclass
class History:
    """One SCD2 table, with the state that the last import left for it."""

    connection: Connection
    schema: str
    name: str
    is_dry_run: bool
    # The rest is its row of dds.history_tables, as this import found it.
    id: int
    headers: Sequence[str]
    key: Sequence[str]
    # The latest load time.
    latest_stamp: datetime | None
    unfinished: str | None
    rules: str | None
    open_rows: int | None
    notations: Mapping[str, str]
    # Whether a dry run works on a copy of the table.
    is_copied: bool = False
    # The old and the new name of each column that this import has renamed.
    renamed: list[list[str]] = field(default_factory=list)

    @classmethod
    def find(cls, connection: Connection, schema: str, name: str, is_dry_run: bool) -> "History":
        """Read and lock the table's state, so that a change by hand waits for the import."""
        query = f"""
            INSERT INTO dds.history_tables AS known (schema_name, table_name) VALUES (%s, %s)
            ON CONFLICT (schema_name, table_name) DO UPDATE SET rules = known.rules
            RETURNING {_STATE}"""
        (row,) = connection.execute(query, [schema, name])
        history = cls(connection, schema, name, is_dry_run, *row)
        # An earlier delivery of the same dry run may have made the copy.
        history.is_copied = is_dry_run and bool(stored_columns(connection, *history._copy))
        if not history.columns():
            history.forget_deliveries()
        return history

    @classmethod
    def read(cls, connection: Connection, schema: str, name: str) -> "History | None":
        """The table for reading, if an import has created it."""
        query = f"""SELECT {_STATE} FROM dds.history_tables
                    WHERE schema_name = %s AND table_name = %s"""
        row = connection.execute(query, [schema, name]).fetchone()
        exists = row and stored_columns(connection, schema, name)
        return cls(connection, schema, name, False, *row) if row and exists else None

    @property
    def _copy(self) -> tuple[str, str]:
        return "dds", f"dry_run_{self.id}"

    def place(self, suffix: str = "") -> tuple[str, str]:
        schema, name = self._copy if self.is_copied else (self.schema, self.name)
        return schema, name + suffix

    @property
    def table(self) -> sql.Identifier:
        return sql.Identifier(*self.place())

    @property
    def fingerprints(self) -> sql.Identifier:
        """The key of each open row, with the hash of the record that last delivered it."""
        return sql.Identifier("dds", f"fingerprints_{self.id}")

    def work_table(self, purpose: str) -> sql.Identifier:
        return sql.Identifier("pg_temp", f"{purpose}_{self.id}")

    def compose(self, statement: str, **parts: Any) -> sql.Composed:
        """Values go in as literals: a bound statement could not name a column such as `Tax %`."""
        own = {
            "table": self.table,
            "fingerprints": self.fingerprints,
            "current": sql.Identifier(*self.place("_current")),
            "as_of": sql.Identifier(*self.place("_as_of")),
            "changes_function": sql.Identifier(*self.place("_changes")),
            "id": self.id,
            "is_closed": sql.SQL('"ValidTo" <> {}').format(OPEN),
            "key": sql.Identifier(KEY),
            "hash": sql.Identifier(HASH),
            "line": sql.Identifier(LINE),
            "open": OPEN,
        }
        return sql.SQL(statement).format(**own, **parts)

    def run(self, statement: str, **parts: Any) -> Cursor[tuple[Any, ...]]:
        return self.connection.execute(self.compose(statement, **parts), prepare=False)

    def value(self, statement: str, **parts: Any) -> Any:
        return next(self.run(statement, **parts))[0]

    def record(self, **changes: Any) -> None:
        settings = sql.SQL(", ").join(sql.SQL("{} = %s").format(sql.Identifier(n)) for n in changes)
        query = sql.SQL("UPDATE dds.history_tables SET {} WHERE id = %s").format(settings)
        self.connection.execute(query, [*changes.values(), self.id])

    def columns(self) -> dict[str, str]:
        return stored_columns(self.connection, *self.place())

    def text_columns(self) -> list[str]:
        """The columns that keep the text of converted ones. No delivery fills them."""
        columns = self.columns()
        return [name for name in map(text_column, columns) if name in columns]

    def fields(self) -> list[str]:
        """The columns in which two versions can differ."""
        columns = self.columns()
        hidden = set(map(text_column, columns))
        return [*(name for name in columns if name not in hidden), UNRELIABLE]

    def lock(self) -> None:
        """Take the table for DDL, or give up and name the reader who holds on to it.

        A dry run must not keep readers waiting, so it goes on with a copy that only it can see.
        """
        if not self.is_dry_run:
            lock_tables(self.connection, [self.place(), self.place("_current")])
        elif not self.is_copied:
            original, self.is_copied = self.table, True
            statements = """CREATE TABLE {table} (LIKE {original} INCLUDING ALL);
                            INSERT INTO {table} SELECT * FROM {original}"""
            self.run(statements, original=original)

    def identity(self) -> str | None:
        """Changes with all that could alter rows unnoticed by the trigger. None without that."""
        query = """
            SELECT concat_ws(' ', t.oid, t.xmin, pg_relation_filenode(tgrelid), (
                SELECT string_agg(concat_ws(':', attnum, attname, atttypid), ' ' ORDER BY attnum)
                FROM pg_attribute WHERE attrelid = tgrelid AND attnum > 0))
            FROM pg_trigger t
            WHERE tgrelid = to_regclass(%s) AND tgname = 'dds_changed' AND tgenabled <> 'D'"""
        found: str | None = fetch_value(self.connection, query, [self.table.as_string()])
        return found

    def create(self, columns: Mapping[str, str]) -> None:
        """Without its indexes, which are quicker to build once the first rows are in."""
        ensure_schema(self.connection, self.schema)
        statements = """
            CREATE TABLE {table} ({columns},
                {key} text COLLATE "C" NOT NULL,
                "ValidFrom" timestamptz NOT NULL,
                "ValidTo" timestamptz NOT NULL DEFAULT {open},
                "ModifiedDate" timestamptz NOT NULL,
                "Unreliable" jsonb);
            CREATE TRIGGER dds_changed AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table}
                FOR EACH STATEMENT EXECUTE FUNCTION dds.distrust_fingerprints();
            DROP TABLE IF EXISTS {fingerprints};
            CREATE TABLE {fingerprints} ({key} text COLLATE "C" NOT NULL, {hash} uuid NOT NULL)"""
        self.run(statements, columns=definitions(columns))
        self.create_views()

    def create_indexes(self) -> None:
        """Create those that are missing, as in a table from an earlier release."""
        query = """SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                   WHERE indrelid = to_regclass(%s) AND attnum = indkey[0]"""
        led = {name for (name,) in self.connection.execute(query, [self.table.as_string()])}
        indexes = {
            # Open rows share their ValidTo, so the database itself refuses a second one for a key.
            # No entry repeats, so trying to compact a full page would only cost time.
            KEY: """CREATE UNIQUE INDEX ON {table} ({key}, "ValidTo")
                    WITH (deduplicate_items = off, fillfactor = 70)""",
            # These two find what a delivery has changed. Without its second column, the first
            # would take each closed row for a repeat, and search the table for dead rows to drop.
            "ValidFrom": 'CREATE INDEX ON {table} ("ValidFrom", "ValidTo")',
            "ValidTo": 'CREATE INDEX ON {table} ("ValidTo") WHERE {is_closed}',
        }
        for column, statement in indexes.items():
            if column not in led:
                self.run(statement)

    @property
    def is_ours(self) -> bool:
        """Whether an import has created the table, and not someone who copied its columns."""
        query = "SELECT to_regclass(%s)"
        return bool(fetch_value(self.connection, query, [self.fingerprints.as_string()]))

    def create_views(self) -> None:
        body = sql.SQL('SELECT * FROM {} WHERE "ValidFrom" <= $1 AND $1 < "ValidTo"')
        statements = """
            CREATE OR REPLACE VIEW {current} AS
                SELECT {shown} FROM {table} WHERE "ValidTo" = {open};
            CREATE OR REPLACE FUNCTION {as_of}(timestamptz) RETURNS SETOF {table}
                LANGUAGE sql STABLE AS {body}"""
        hidden = self.text_columns()
        described = self.run("SELECT * FROM {table} LIMIT 0").description or ()
        shown = names([column.name for column in described if column.name not in hidden])
        self.run(statements, shown=shown, body=body.format(self.table).as_string(self.connection))

    def add_columns(self, columns: Mapping[str, str]) -> None:
        self.lock()
        self.run("ALTER TABLE {table} {added}", added=definitions(columns, "ADD COLUMN "))
        self.create_views()

    def rename_column(self, old: str, new: str) -> None:
        """If an undone delivery has left an empty column under the new name, they trade names."""
        self.lock()
        trade = [(new, _SPARE), (old, new), (_SPARE, old)]
        for pair in trade if new in self.columns() else [(old, new)]:
            self._rename(*pair)
        self.renamed.append([old, new])
        self.key = [new if stored_name(name) == old else name for name in self.key]

    def _rename(self, old: str, new: str) -> None:
        """Also in the marks, and in the rows that are kept of replaced deliveries."""

        def renamed(json: str) -> str:
            return f"{json} - {{old}} || jsonb_build_object({{new}}, {json} -> {{old}})"

        kept, marks = "UPDATE dds.undo_log SET version =", "(version -> 'Unreliable')"
        columns = [(text_column(old), text_column(new))] * (text_column(old) in self.columns())
        for one, other in [*columns, (old, new)]:
            statements = f"""ALTER TABLE {{table}} RENAME COLUMN {{a}} TO {{b}};
                {kept} {renamed("version")} WHERE history_id = {{id}} AND version ? {{old}}"""
            self.run(statements, a=names([one]), b=names([other]), old=one, new=other)
        statements = f"""ALTER VIEW IF EXISTS {{current}} RENAME COLUMN {{a}} TO {{b}};
            UPDATE {{table}} SET "Unreliable" = {renamed('"Unreliable"')}
            WHERE "Unreliable" ? {{old}};
            {kept} version || jsonb_build_object('Unreliable', {renamed(marks)})
            WHERE history_id = {{id}} AND {marks} ? {{old}}"""
        self.run(statements, a=names([old]), b=names([new]), old=old, new=new)

    def forget_replaced_rows(self) -> None:
        """Drop the rows that were kept of replaced deliveries, which no longer fit the table."""
        self.run("""
            UPDATE dds.deliveries SET can_return = false
            WHERE history_id = {id} AND replaced_at IS NOT NULL;
            UPDATE dds.undo_log SET version = NULL WHERE history_id = {id} AND version IS NOT NULL
            """)

    def forget_deliveries(self) -> None:
        self.headers = ()
        self.record(headers=[], unfinished=None, rules=None)
        for table in ("deliveries", "undo_log", "stopped_deliveries"):
            self.run(f"DELETE FROM dds.{table} WHERE history_id = {{id}}")

    def clean(self) -> int:
        """Remove every row, and forget the deliveries. Returns how many rows there were."""
        self.forget_deliveries()
        if not self.columns():
            return 0
        self.lock()
        count: int = self.value("SELECT count(*) FROM {table}")
        self.run("TRUNCATE {table}, {fingerprints}")
        return count


def definitions(columns: Mapping[str, str], prefix: str = "") -> sql.Composed:
    """Compose column definitions. The types must be our own words."""
    return sql.SQL(", ").join(
        sql.SQL(prefix) + sql.Identifier(name) + sql.SQL(f" {kind}")
        for name, kind in columns.items()
    )
