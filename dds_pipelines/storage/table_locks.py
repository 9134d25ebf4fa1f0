"""Exclusive table locks that neither wait for ever nor keep new readers waiting."""

import time
from collections.abc import Iterable

import psycopg
from psycopg import sql

from dds_pipelines.core.errors import TransientError
from dds_pipelines.storage.connections import Connection, fetch_value
from dds_pipelines.storage.watched_connection import SESSION_IN_WORDS

LOCK_WAIT_SECONDS = 30
# New readers queue behind a waiting lock, so it waits in short turns and lets them pass between.
_TURN_SECONDS, _PAUSE_SECONDS = 1.0, 0.5
_LOCKS = f"""
    SELECT string_agg(DISTINCT {SESSION_IN_WORDS}, ' and ')
    FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'relation' AND pid IS DISTINCT FROM pg_backend_pid()
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_HOLDERS = f"{_LOCKS} AND granted AND relation = to_regclass(%s)"


class TableInUse(TransientError):
    """Another session has held on to a table for longer than we wait."""


def lock_tables(
    connection: Connection,
    tables: Iterable[tuple[str, str]],
    seconds: float = LOCK_WAIT_SECONDS,
) -> None:
    """Lock the tables or views, each a schema and a name, until the current transaction ends.

    Call it before TRUNCATE, ALTER and DROP. Those that do not exist are passed over.
    """
    names = [sql.Identifier(*table).as_string(connection) for table in sorted(set(tables))]
    existing = "SELECT name FROM unnest(%s::text[]) name WHERE to_regclass(name) IS NOT NULL"
    names = [name for (name,) in connection.execute(existing, [names])]
    deadline = time.monotonic() + seconds
    while busy := _first_busy(connection, names):
        if time.monotonic() >= deadline:
            holders = fetch_value(connection, _HOLDERS, [busy]) or "other sessions"
            raise TableInUse(
                f"The table {busy} must be changed, but has been in use for {seconds:g} s by "
                f"{holders}. End that transaction, and run again."
            )
        time.sleep(_PAUSE_SECONDS)


def exclusive_holders(connection: Connection) -> str | None:
    """The sessions that keep readers from any table, in words."""
    holders: str | None = fetch_value(connection, f"{_LOCKS} AND mode = 'AccessExclusiveLock'")
    return holders


def _first_busy(connection: Connection, names: list[str]) -> str | None:
    """Take all the locks and return None, or take none and return the table that was in use."""
    usual, name = fetch_value(connection, "SHOW lock_timeout"), None
    set_timeout = "SELECT set_config('lock_timeout', %s, true)"
    try:
        with connection.transaction():
            connection.execute(set_timeout, [f"{_TURN_SECONDS}s"])
            for name in names:
                connection.execute(f"LOCK TABLE {name} IN ACCESS EXCLUSIVE MODE")
            connection.execute(set_timeout, [usual])
    except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
        return name
    return None
