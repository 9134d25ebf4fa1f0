"""Connections to PostgreSQL, set up alike for every use."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeAlias

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from dds_pipelines.core.errors import Unreachable, UsageError
from dds_pipelines.core.secrets import redact, remember_passwords_in
from dds_pipelines.core.waiting import LOGIN_SECONDS, split_silence_timeout
from dds_pipelines.storage.watched_connection import WatchedConnection

Connection: TypeAlias = WatchedConnection

# Our tables and Dagster's; no flow may write results there.
RESERVED_SCHEMAS = ("dds", "dagster")
# Once it has freed 16 MB in one piece, glibc keeps the memory of one large query for the next.
KEEP_FREED_MEMORY = "SELECT length(repeat(repeat('x', 4096), 4096))"

_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?://")
_DEFAULTS = {"connect_timeout": LOGIN_SECONDS, "application_name": "dds", "keepalives_idle": "60"}
_EXACT_TEXT = "SET {0} DateStyle = ISO; SET {0} extra_float_digits = 3"
# Without these a client that is killed or cut off keeps its locks. Some systems lack them.
_KEEPALIVES = "SET {0} tcp_keepalives_idle = 60; SET {0} tcp_keepalives_interval = 10"
_CLIENT_CHECK = "SET {0} client_connection_check_interval = '1s'"
_UNSUPPORTED = (psycopg.errors.UndefinedObject, psycopg.errors.InvalidParameterValue)


def is_postgres(url: str) -> bool:
    """Whether a URL names a PostgreSQL database."""
    return _SCHEME.match(url) is not None


def with_scheme(url: str, scheme: str = "postgresql") -> str:
    """The URL for a driver or program, which would refuse `silence_timeout`."""
    return _SCHEME.sub(f"{scheme}://", split_silence_timeout(url)[0])


def connect(url: str) -> Connection:
    """An autocommit connection: work that belongs together goes in `connection.transaction()`."""
    with _opening(url) as connection:
        connection.execute(_EXACT_TEXT.format(""))
        with suppress(*_UNSUPPORTED):
            connection.execute(_KEEPALIVES.format(""))
            connection.execute(_CLIENT_CHECK.format(""))
    return connection


def open_snapshot(url: str, exported: str | None = None) -> Connection:
    """A connection to a source, inside a read-only transaction that sees one snapshot.

    It sets nothing beyond that transaction: behind a pooler, other clients get the session next.
    """
    with _opening(url) as connection:
        connection.prepare_threshold = None
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if exported:
            connection.execute(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(exported))
        connection.execute(_EXACT_TEXT.format("LOCAL"))
        for optional in (_KEEPALIVES, _CLIENT_CHECK):
            with suppress(*_UNSUPPORTED), connection.transaction():
                connection.execute(optional.format("LOCAL"))
    return connection


def require_own_session(connection: Connection, url: str) -> None:
    """Refuse a pooler in transaction mode, which would hand our session's locks to others."""
    session = "SELECT pg_backend_pid()"
    if (first := fetch_value(connection, session)) == connection.info.backend_pid:
        return
    # While this transaction is open, such a pooler has given our session away or must change it.
    with closing(open_snapshot(url)) as other:
        if fetch_value(other, session) == first or fetch_value(connection, session) != first:
            raise UsageError(
                "DDS_DATABASE_URL leads to a pooler in transaction mode, where the platform's "
                "locks would not hold. Set `pool_mode = session` for it, or connect directly."
            )


@contextmanager
def _opening(url: str) -> Iterator[Connection]:
    """A new connection, which is closed again if setting it up fails."""
    remember_passwords_in(url)
    try:
        settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(with_scheme(url))
        settings["client_encoding"] = "utf8"
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(WatchedConnection.open(settings))
            connection.watch(settings, split_silence_timeout(url)[1])
            yield connection
            on_failure.pop_all()
    except psycopg.Error as error:
        reason = " ".join(str(error).split())
        raise Unreachable(redact(f"Cannot connect to {url}: {reason}")) from None


def fetch_value(connection: Connection, query: Any, parameters: Any = None) -> Any:
    """The first value of the first row, or None."""
    row = connection.execute(query, parameters).fetchone()
    return row[0] if row else None


def column_types(connection: Connection, schema: str, table: str) -> dict[str, str]:
    """A table's columns in their order, each with its type. A missing table has none."""
    query = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
               WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped
               ORDER BY attnum"""
    return dict(connection.execute(query, [sql.Identifier(schema, table).as_string()]).fetchall())


def lock(connection: Connection, *name: object) -> None:
    """Wait for the named lock, and hold it until the current transaction ends."""
    connection.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [repr(name)])


def lock_for_session(connection: Connection, *name: object) -> None:
    """Like `lock`, but held until the connection closes."""
    connection.execute("SELECT pg_advisory_lock(hashtextextended(%s, 0))", [repr(name)])


def try_lock(connection: Connection, *name: object) -> bool:
    """Like `lock`, but answers False instead of waiting."""
    query = "SELECT pg_try_advisory_xact_lock(hashtextextended(%s, 0))"
    return bool(fetch_value(connection, query, [repr(name)]))


def ensure_schema(connection: Connection, schema: str) -> None:
    """Create a schema unless it exists."""
    # IF NOT EXISTS alone races with itself, and needs a right that the schema's user may lack.
    if fetch_value(connection, "SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]):
        return
    with connection.transaction():
        lock(connection, "schema", schema)
        connection.execute(sql.SQL("CREATE SCHEMA IF NOT EXISTS {}").format(sql.Identifier(schema)))
