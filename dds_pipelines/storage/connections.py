"""Connections to PostgreSQL, set up alike for every use."""

import re
from contextlib import ExitStack, suppress
from typing import Any, TypeAlias

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.secrets import redact, remember_passwords_in
from dds_pipelines.core.waiting import LOGIN_SECONDS, split_silence_timeout
from dds_pipelines.storage.watched_connection import WatchedConnection

Connection: TypeAlias = WatchedConnection

# Our tables and Dagster's; no flow may write results there.
RESERVED_SCHEMAS = ("dds", "dagster")

_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?://")
_DEFAULTS = {"connect_timeout": LOGIN_SECONDS, "application_name": "dds", "keepalives_idle": "60"}


def is_postgres(url: str) -> bool:
    """Whether a URL names a PostgreSQL database."""
    return _SCHEME.match(url) is not None


def with_scheme(url: str, scheme: str = "postgresql") -> str:
    """The URL for a driver or program, which would refuse `silence_timeout`."""
    return _SCHEME.sub(f"{scheme}://", split_silence_timeout(url)[0])


def connect(url: str) -> Connection:
    """An autocommit connection: work that belongs together goes in `connection.transaction()`."""
    remember_passwords_in(url)
    try:
        settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(with_scheme(url))
        settings["client_encoding"] = "utf8"
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(WatchedConnection.open(settings))
            _set_up_session(connection)
            connection.watch(settings, split_silence_timeout(url)[1])
            on_failure.pop_all()
    except psycopg.Error as error:
        reason = " ".join(str(error).split())
        raise Unreachable(redact(f"Cannot connect to {url}: {reason}")) from None
    return connection


def _set_up_session(connection: Connection) -> None:
    connection.execute("SET DateStyle = ISO; SET extra_float_digits = 3")
    # Without these a client that is killed or cut off keeps its locks. Some systems lack them.
    with suppress(psycopg.errors.UndefinedObject, psycopg.errors.InvalidParameterValue):
        connection.execute("SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10")
        connection.execute("SET client_connection_check_interval = '1s'")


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
