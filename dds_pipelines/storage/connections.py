"""Connections to PostgreSQL, set up alike for every use."""

import re
from contextlib import suppress
from typing import Any, TypeAlias

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.secrets import redact, remember_passwords_in

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

# Our tables and Dagster's; no flow may write results there.
RESERVED_SCHEMAS = ("dds", "dagster")

_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?://")
_DEFAULTS = {"connect_timeout": "10", "application_name": "dds", "keepalives_idle": "60"}


def is_postgres(url: str) -> bool:
    return _SCHEME.match(url) is not None


def with_scheme(url: str, scheme: str = "postgresql") -> str:
    return _SCHEME.sub(f"{scheme}://", url)


def connect(url: str) -> Connection:
    """An autocommit connection: work that belongs together goes in `connection.transaction()`."""
    remember_passwords_in(url)
    try:
        settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(with_scheme(url))
        settings["client_encoding"] = "utf8"
        connection = psycopg.connect(autocommit=True, **settings)
    except psycopg.Error as error:
        reason = " ".join(str(error).split())
        raise Unreachable(redact(f"Cannot connect to {url}: {reason}")) from None
    connection.execute("SET DateStyle = ISO; SET extra_float_digits = 3")
    # Without it a killed client keeps its locks until its query ends. Some systems lack it.
    with suppress(psycopg.errors.UndefinedObject, psycopg.errors.InvalidParameterValue):
        connection.execute("SET client_connection_check_interval = '1s'")
    return connection


def fetch_value(connection: Connection, query: Any, parameters: Any = None) -> Any:
    """The first value of the first row, or None."""
    row = connection.execute(query, parameters).fetchone()
    return row[0] if row else None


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
    # IF NOT EXISTS alone races with itself, and needs a right that the schema's user may lack.
    if fetch_value(connection, "SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]):
        return
    with connection.transaction():
        lock(connection, "schema", schema)
        connection.execute(sql.SQL("CREATE SCHEMA IF NOT EXISTS {}").format(sql.Identifier(schema)))
