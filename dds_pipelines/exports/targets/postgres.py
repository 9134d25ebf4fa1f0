"""Publishes an export into staging tables, in one transaction."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from psycopg import Cursor, sql

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import TransientError, Unreachable
from dds_pipelines.exports.config.target_spec import DatabaseTarget
from dds_pipelines.exports.formats.manifest import describe_series
from dds_pipelines.exports.formats.timestamps import Stamps
from dds_pipelines.exports.schedule import watchlist
from dds_pipelines.exports.series.vetting import Candidate
from dds_pipelines.exports.targets import publications
from dds_pipelines.exports.targets.outcomes import success
from dds_pipelines.exports.targets.protocol import PublishContext
from dds_pipelines.exports.targets.row_security import secure_export
from dds_pipelines.runs.model import Outcome
from dds_pipelines.storage.connections import (
    Connection,
    column_types,
    connect,
    ensure_schema,
    fetch_value,
    lock,
)
from dds_pipelines.storage.copy import copy_batches
from dds_pipelines.storage.errors import translated
from dds_pipelines.storage.table_locks import lock_tables
from dds_pipelines.tabular.arrays import keep

# With room on its page, a changed value needs no new index entry, which takes five times as long.
_TABLES = {
    "export_values": """(job text, source text, point text, variety text, "timestamp" timestamptz,
        value numeric, PRIMARY KEY (job, source, point, variety, "timestamp"))
        WITH (fillfactor = 48)""",
    "export_points": """(job text, source text, point text, metadata jsonb NOT NULL,
        PRIMARY KEY (job, source, point))""",
    "export_varieties": """(job text, source text, point text, variety text, label text,
        metadata jsonb NOT NULL, PRIMARY KEY (job, source, point, variety))""",
}
_KEY = ("job", "source", "point", "variety", "timestamp")
_COPY_ROWS = 40_000
_SERIES = """unnest(%(source)b::text[], %(point)b::text[], %(variety)b::text[])
    WITH ORDINALITY AS s (source, point, variety, number)"""
_HELD = """SELECT "timestamp", {held}, {place} AS place FROM {table} v
    WHERE job = %(job)s AND (v.source, v.point, v.variety) = (s.source, s.point, s.variety)
      AND "timestamp" >= %(start)s AND "timestamp" < %(end)s ORDER BY "timestamp" """
# Both sides come sorted, and ON CONFLICT would look up and lock every row, changed or not.
# Values are compared as text, because 9.1 and 9.10 are equal numbers. NULL and NaN replace none.
_FIND_DIFFERING = f"""
    WITH held AS (SELECT number, v.* FROM {_SERIES}, LATERAL ({_HELD}) v)
    INSERT INTO pg_temp.differing
    SELECT number, "timestamp", {{arrived}}, place FROM pg_temp.arriving a
    LEFT JOIN held USING (number, "timestamp")
    WHERE place IS NULL OR ({{differs}}) AND a.value::text <> 'NaN'"""
_INSERT = f"""
    INSERT INTO {{table}} ({{columns}})
    SELECT %(job)s, source, point, variety, "timestamp", {{held}}
    FROM pg_temp.differing JOIN {_SERIES} USING (number)"""
_ADD = f"{_INSERT} WHERE place IS NULL"
_CHANGE_BY_KEY = f"""{_INSERT} WHERE place IS NOT NULL
    ON CONFLICT (job, source, point, variety, "timestamp")
    DO UPDATE SET ({{held}}) = ROW({{excluded}})"""
_CHANGE_BY_PLACE = """
    UPDATE {table} v SET ({held}) = ROW({arrived}) FROM pg_temp.differing a WHERE v.ctid = place"""
# Unlike a partitioned table or a hypertable, it has one row for each ctid.
_IS_PLAIN = "SELECT relkind = 'r' AND NOT relhassubclass FROM pg_class WHERE oid = %s::regclass"
# The job's rows in the window that a revision lacks, or has empty. It goes by export_varieties,
# because a series may have left the catalogue, and the key of the values starts with the series.
_FIND_WITHDRAWN = f"""
    WITH held AS (
        SELECT source, point, variety, "timestamp", value FROM {{varieties}} s, LATERAL ({_HELD}) v
        WHERE s.job = %(job)s),
    arrived AS (SELECT * FROM pg_temp.arriving JOIN {_SERIES} USING (number)),
    noted AS (
        INSERT INTO pg_temp.withdrawn SELECT held.* FROM held
        LEFT JOIN arrived a USING (source, point, variety, "timestamp")
        WHERE a.number IS NULL OR held.value::text IS DISTINCT FROM a.value::text
            AND coalesce(a.value::text, 'NaN') = 'NaN' RETURNING value)
    SELECT (SELECT count(*) FROM noted WHERE value::text <> 'NaN'),
           (SELECT count(*) FROM held WHERE value::text <> 'NaN')"""
_DELETE_WITHDRAWN = """
    DELETE FROM {table} v USING pg_temp.withdrawn w WHERE job = %(job)s
    AND (v.source, v.point, v.variety, v."timestamp")
      = (w.source, w.point, w.variety, w."timestamp")"""
_MAY_WRITE = """
    SELECT coalesce(
        (SELECT has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE nspname = %(schema)s AND relname = 'export_values'),
        (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = %(schema)s),
        has_database_privilege(current_database(), 'CREATE'))"""


@dataclass(frozen=True)
class PostgresTarget:
    """A schema whose three export tables hold the rows of all jobs that write to it."""

    project_folder: ProjectFolder
    spec: DatabaseTarget

    def probe(self) -> None:
        schema = self.spec.schema_name
        with closing(self._connect()) as connection:
            if not fetch_value(connection, _MAY_WRITE, {"schema": schema}):
                raise Unreachable(f'The login may not write to the schema "{schema}".')

    def publish(self, extract: Candidate, context: PublishContext) -> Outcome:
        failure = f'The target "{extract.job.spec.target}" cannot be written'
        try:
            connection = self._connect()
        except Unreachable as error:
            raise Unreachable(f"{failure}: {error}") from None
        with closing(connection), translated(failure, context.attempt.check_cancelled):
            return self._publish(connection, extract, context)

    def _connect(self) -> Connection:
        url = self.spec.url
        return connect(url.get_secret_value() if url else self.project_folder.database_url)

    def _publish(
        self, connection: Connection, extract: Candidate, context: PublishContext
    ) -> Outcome:
        schema, platform, run = self.spec.schema_name, context.platform, context.attempt.run
        with ExitStack() as writing:
            writing.enter_context(context.attempt.on_cancel(connection.cancel_safe))
            tables = _Tables(connection, schema, extract)
            tables.create()
            secure_export(platform, schema, extract.series)
            writing.enter_context(connection.transaction())
            lock(connection, "export values", schema, extract.job.id)
            with platform.transaction():
                publications.take_turn(platform, run, context.last_known, overwrites_overlaps=True)
            is_revision = run.trigger == "revision"
            changes = tables.write(replace=bool(run.parameters.get("replace")), revise=is_revision)
            extract.vet(run, platform, supersedes=is_revision)
            ledger = connection if self.spec.platform_schema(self.project_folder) else platform
            with ledger.transaction():
                outcome = self._record(ledger, extract, context, changes)
                if ledger is not connection:
                    # The data first: after a crash in between, the retry writes the same rows.
                    writing.close()
        return outcome

    def _record(
        self,
        ledger: Connection,
        extract: Candidate,
        context: PublishContext,
        changes: dict[str, int],
    ) -> Outcome:
        job, attempt = extract.job, context.attempt
        lock(ledger, "export", job.id)
        revision = publications.next_revision(ledger, attempt.run)
        publication = publications.reserve(ledger, attempt.run, revision)
        publications.describe(ledger, publication, extract.contents)
        publications.confirm(ledger, publication, context.clock())
        done = ", ".join(f"{count:,} {what}" for what, count in changes.items())
        report = [f"Table: {self.spec.schema_name}.export_values ({done})"]
        outcome = success(extract, revision, report, **changes)
        watchlist.record_success(ledger, job, attempt, outcome, context.clock())
        return outcome


class _Tables:
    def __init__(self, connection: Connection, schema: str, extract: Candidate) -> None:
        self._connection, self._schema, self._extract = connection, schema, extract
        self._values = sql.Identifier(schema, "export_values")
        self._names = {
            field: [getattr(series, field) for series in extract.series]
            for field in ("source", "point", "variety")
        }

    def create(self) -> None:
        """Create the missing tables. Others stay as they are, such as a hypertable."""
        connection = self._connection
        query = "SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = %s"
        present = fetch_value(connection, query, [self._schema]) or ()
        for name in _TABLES.keys() - set(present):
            ensure_schema(connection, self._schema)
            with connection.transaction():
                lock(connection, "export tables", self._schema)
                create = sql.SQL("CREATE TABLE IF NOT EXISTS {} {}")
                table = sql.Identifier(self._schema, name)
                connection.execute(create.format(table, sql.SQL(_TABLES[name])))
        if self._extract.has_quality and "quality" not in self._held_columns():
            with connection.transaction():
                lock_tables(connection, [(self._schema, "export_values")])
                add = sql.SQL("ALTER TABLE {} ADD IF NOT EXISTS quality text")
                connection.execute(add.format(self._values))
        self._held = self._held_columns()
        self._is_plain = fetch_value(connection, _IS_PLAIN, [self._values.as_string(connection)])

    def _held_columns(self) -> list[str]:
        """What a row holds beside its key. The first job with flags adds `quality`."""
        present = column_types(self._connection, self._schema, "export_values")
        return ["value", *["quality"] * ("quality" in present)]

    def write(self, *, replace: bool, revise: bool) -> dict[str, int]:
        """How many rows were deleted, and how many inserted or changed."""
        changes = {"deleted": self._delete()} if replace else {}
        if not replace and (revise or self._holds_any()):
            self._receive()
            if revise:
                changes["deleted"] = self._withdraw()
            changes["written"] = self._merge()
        else:
            changes["written"] = self._copy(self._schema, "export_values", _KEY)
        self._describe()
        return changes

    def _delete(self) -> int:
        query = sql.SQL('DELETE FROM {} WHERE job = %s AND "timestamp" >= %s AND "timestamp" < %s')
        values = [self._extract.job.id, *self._extract.window]
        return self._connection.execute(query.format(self._values), values).rowcount

    def _merge(self) -> int:
        self._join_only_by("mergejoin")
        differing = self._execute(_FIND_DIFFERING).rowcount
        written = self._execute(_ADD).rowcount
        if self._is_plain:
            self._join_only_by("nestloop")
        written += self._execute(_CHANGE_BY_PLACE if self._is_plain else _CHANGE_BY_KEY).rowcount
        if written < differing:
            raise TransientError(
                f"{differing - written:,} rows of {self._schema}.export_values did not take their "
                "values. Another session has changed them meanwhile, or a trigger drops them."
            )
        return differing

    def _execute(self, query: str) -> Cursor[Any]:
        """Run a statement for this job's series in this window."""
        job, (start, end) = self._extract.job.id, self._extract.window
        varieties = sql.Identifier(self._schema, "export_varieties")
        composed = sql.SQL(query).format(
            table=self._values,
            varieties=varieties,
            columns=_listed([*_KEY, *self._held]),
            held=_listed(self._held),
            place=sql.SQL("ctid" if self._is_plain else "'(0,0)'::tid"),
            arrived=_listed(self._held, "a"),
            excluded=_listed(self._held, "excluded"),
            differs=sql.SQL(" OR ").join(
                sql.SQL("held.{0} <> a.{0} OR held.{0}::text IS DISTINCT FROM a.{0}::text").format(
                    sql.Identifier(name)
                )
                for name in self._held
            ),
        )
        values = {**self._names, "job": job, "start": start, "end": end}
        return self._connection.execute(composed, values)

    def _holds_any(self) -> bool:
        query = f"SELECT FROM {_SERIES}, LATERAL ({_HELD} LIMIT 1) v LIMIT 1"
        return self._execute(query).rowcount > 0

    def _receive(self) -> None:
        prepare = """
            CREATE TEMPORARY TABLE arriving ON COMMIT DROP AS
                SELECT 0::bigint AS number, "timestamp", {} FROM {} LIMIT 0;
            CREATE TEMPORARY TABLE differing (LIKE pg_temp.arriving, place tid) ON COMMIT DROP;
            SET LOCAL jit = off"""
        self._connection.execute(sql.SQL(prepare).format(_listed(self._held), self._values))
        self._copy("pg_temp", "arriving", ("number", "timestamp"))

    def _withdraw(self) -> int:
        """Delete what the revision lacks, unless that is too much. Returns the number of rows."""
        prepare = """CREATE TEMPORARY TABLE withdrawn ON COMMIT DROP AS
            SELECT source, point, variety, "timestamp", value FROM {} LIMIT 0"""
        self._connection.execute(sql.SQL(prepare).format(self._values))
        self._join_only_by("hashjoin")
        # Other runs may have written to the window, so the last census does not tell all.
        self._extract.require_small_loss(*self._execute(_FIND_WITHDRAWN).fetchall()[0])
        self._join_only_by("nestloop")
        return self._execute(_DELETE_WITHDRAWN).rowcount

    def _join_only_by(self, method: str) -> None:
        """The planner has no statistics of the temporary tables."""
        for other in ("nestloop", "hashjoin", "mergejoin"):
            setting = [f"enable_{other}", str(other == method)]
            self._connection.execute("SELECT set_config(%s, %s, true)", setting)

    def _copy(self, schema: str, table: str, key: Sequence[str]) -> int:
        found, columns = column_types(self._connection, schema, table), [*key, *self._held]
        types = [found.get(name, "") for name in columns]
        name, batches = sql.Identifier(schema, table), self._batches(key)
        return copy_batches(self._connection, name, batches, sql_types=types)

    def _batches(self, key: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """The key's last column is the timestamp. Those before tell the series."""
        extract, stamps = self._extract, Stamps(None, self._extract.clock)
        count = len(extract.series)
        by_series = {**self._names, "job": [extract.job.id] * count, "number": range(1, count + 1)}
        names = [pa.array(by_series[name]) for name in key[:-1]]
        for tile in extract.tiles():
            arrays = [
                *(column.take(tile.series) for column in names),
                stamps.format(tile.times),
                keep(tile.values, pa.array(~tile.is_missing())),
            ]
            if "quality" in self._held:
                arrays.append(tile.flags_or_null())
            yield from pa.table(arrays, [*key, *self._held]).to_batches(_COPY_ROWS)

    def _describe(self) -> None:
        for name, described in describe_series(self._extract).items():
            table = sql.Identifier(self._schema, f"export_{name}")
            keys = ["job", *(field for field in described.names if field != "label")]
            others = ["metadata", *(field for field in described.names if field == "label")]
            rows = [
                {field: text or None for field, text in zip(described.names, key, strict=True)}
                | {"job": self._extract.job.id, "metadata": metadata}
                for key, metadata in described.entries.items()
            ]
            query = sql.SQL("""
                INSERT INTO {table} AS t ({columns})
                SELECT {columns} FROM json_populate_recordset(NULL::{table}, %s::json)
                ON CONFLICT ({keys}) DO UPDATE SET ({others}) = ROW({new})
                WHERE ROW({old}) IS DISTINCT FROM ROW({new})""").format(
                table=table,
                columns=_listed([*keys, *others]),
                keys=_listed(keys),
                others=_listed(others),
                old=_listed(others, "t"),
                new=_listed(others, "excluded"),
            )
            self._connection.execute(query, [json.dumps(rows)])


def _listed(columns: Sequence[str], *table: str) -> sql.Composed:
    return sql.SQL(", ").join(sql.Identifier(*table, column) for column in columns)
