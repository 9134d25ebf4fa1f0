"""SQL on the table dds.runs. Only this package may use it; others call the ledger's methods."""

from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from psycopg.rows import dict_row

from dds_pipelines.runs.model import Run, State
from dds_pipelines.runs.retry import RetryPolicy
from dds_pipelines.storage.connections import Connection

# A worker lives for as long as it holds the advisory lock (WORKER_LOCKS, its id).
WORKER_LOCKS = 0x646473
LIVE_WORKERS = f"""(
    SELECT objid::integer FROM pg_locks
    WHERE locktype = 'advisory' AND classid = {WORKER_LOCKS} AND objsubid = 2 AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))"""
UNOWNED = f"(worker IS NULL OR worker NOT IN {LIVE_WORKERS})"
WAITING = "finished_at IS NULL AND state <> 'running'"
UNSETTLED = "state = 'failed' AND settled_at IS NULL"

RUN_COLUMNS = ", ".join(field.name for field in fields(Run))


def select_runs(connection: Connection, condition: str, parameters: Any = None) -> list[Run]:
    """Return the runs that meet an SQL condition, which may end in ORDER BY or LIMIT."""
    return fetch_runs(
        connection, f"SELECT {RUN_COLUMNS} FROM dds.runs WHERE {condition}", parameters
    )


def update_runs(connection: Connection, changes: str, condition: str, parameters: Any) -> list[Run]:
    """Change the runs that meet the condition, and return them oldest first."""
    query = f"UPDATE dds.runs SET {changes} WHERE {condition} RETURNING {RUN_COLUMNS}"
    return sorted(fetch_runs(connection, query, parameters), key=lambda run: run.id)


def fetch_runs(connection: Connection, query: str, parameters: Any) -> list[Run]:
    """Run a query that returns RUN_COLUMNS."""
    return list(map(_run, connection.cursor(row_factory=dict_row).execute(query, parameters)))


def _run(row: dict[str, Any]) -> Run:
    # In UTC, because Python does arithmetic within any other zone by the wall clock.
    row |= {k: value.astimezone(UTC) for k, value in row.items() if isinstance(value, datetime)}
    row["state"], row["retry"] = State(row["state"]), RetryPolicy.model_construct(**row["retry"])
    return Run(**row)
