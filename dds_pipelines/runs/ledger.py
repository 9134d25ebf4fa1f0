"""The only truth about what ran. Every change of a run's state is one of these methods."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from psycopg.rows import class_row, dict_row
from psycopg.types.json import Jsonb

from dds_pipelines.core.errors import (
    Cancelled,
    PermanentError,
    TransientError,
    UsageError,
    describe,
    may_show_data,
)
from dds_pipelines.core.secrets import redact
from dds_pipelines.runs.model import AttemptRecord, Claim, LogLine, Outcome, Run, State
from dds_pipelines.runs.retry import RetryPolicy
from dds_pipelines.storage.connections import Connection, fetch_value

# A worker lives for as long as it holds the advisory lock (WORKER_LOCKS, its id).
WORKER_LOCKS = 0x646473
_STARTS_LOCK = 0x6464735F7374
LIVE_WORKERS = f"""(
    SELECT objid::integer FROM pg_locks
    WHERE locktype = 'advisory' AND classid = {WORKER_LOCKS} AND objsubid = 2 AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))"""
UNOWNED = f"(worker IS NULL OR worker NOT IN {LIVE_WORKERS})"
WAITING = "finished_at IS NULL AND state <> 'running'"
UNSETTLED = "state = 'failed' AND settled_at IS NULL"

_RUN_COLUMNS = ", ".join(field.name for field in fields(Run))
_CLAIM_COLUMNS = ", ".join(field.name for field in fields(Claim))
MOST_WARNINGS_KEPT = 200


class Superseded(PermanentError):
    """The ledger has given this attempt up, so it may publish nothing."""


class WorkerDied(TransientError):
    def __init__(self) -> None:
        super().__init__("The process was stopped, or lost its database connection.")


def storable(text: str) -> str:
    """Messages quote users' data, which may hold what PostgreSQL's text cannot."""
    return redact(text).replace("\0", "\\0").encode(errors="backslashreplace").decode()


class Ledger:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    # Reading

    def select(self, condition: str, parameters: Any = None) -> list[Run]:
        """Runs that meet an SQL condition, which may end in ORDER BY or LIMIT."""
        return self._runs(f"SELECT {_RUN_COLUMNS} FROM dds.runs WHERE {condition}", parameters)

    def get(self, run_id: int) -> Run:
        if found := self.select("id = %s", [run_id]):
            return found[0]
        raise UsageError(f"There is no run {run_id}. `dds runs list` shows the latest ones.")

    def history(self, flow: str, job: str, limit: int = 50) -> list[Run]:
        """Newest first."""
        return self.select("flow = %s AND job = %s ORDER BY id DESC LIMIT %s", [flow, job, limit])

    def unfinished(self, flow: str, job: str) -> list[Run]:
        return self.select(
            "flow = %s AND job = %s AND finished_at IS NULL ORDER BY id", [flow, job]
        )

    def running(self) -> list[Run]:
        return self.select("finished_at IS NULL AND state = 'running' ORDER BY id")

    def queued(self) -> list[Run]:
        """The waiting runs that no live worker has in hand, so that they need a free slot."""
        return self.select(f"{WAITING} AND {UNOWNED} ORDER BY due_at, id")

    def latest_start(self) -> datetime | None:
        """When the newest of the attempts that are under way began."""
        query = """SELECT max(a.started_at) FROM dds.runs r
                   JOIN dds.attempts a ON (a.run_id, a.number) = (r.id, r.attempt)
                   WHERE r.finished_at IS NULL AND r.state = 'running'"""
        latest: datetime | None = fetch_value(self.connection, query)
        return latest

    def latest_finished(self, jobs: Sequence[tuple[str, str]]) -> list[Run]:
        """At most one run for each flow and job."""
        # As a range, or else the planner walks all runs by id for each job that has few.
        condition = """id = ANY(ARRAY(
            SELECT (SELECT id FROM dds.runs
                    WHERE flow = f AND job BETWEEN j AND j AND finished_at IS NOT NULL
                    ORDER BY job DESC, id DESC LIMIT 1)
            FROM unnest(%s::text[], %s::text[]) AS wanted (f, j)))"""
        return self.select(condition, [[flow for flow, _ in jobs], [job for _, job in jobs]])

    def await_end(self, run: Run, seconds: float) -> Run:
        deadline = time.monotonic() + seconds
        while run.finished_at is None and time.monotonic() < deadline:
            time.sleep(0.05)
            run = self.get(run.id)
        return run

    def attempts(self, run_id: int) -> list[AttemptRecord]:
        columns = ", ".join(field.name for field in fields(AttemptRecord))
        query = f"SELECT {columns} FROM dds.attempts WHERE run_id = %s ORDER BY number"
        cursor = self.connection.cursor(row_factory=class_row(AttemptRecord))
        return cursor.execute(query, [run_id]).fetchall()

    def log(self, run_id: int, after: int = 0) -> list[LogLine]:
        query = "SELECT id, at, level, message FROM dds.run_log WHERE run_id = %s AND id > %s"
        cursor = self.connection.cursor(row_factory=class_row(LogLine))
        return cursor.execute(f"{query} ORDER BY id", [run_id, after]).fetchall()

    # Changing

    def claim(self, claims: Iterable[Claim], now: datetime, worker: int | None = None) -> list[Run]:
        """Record the work as pending, apart from keys that were granted before.

        The platform starts pending runs that no live worker owns.
        """
        rows = [vars(claim) | {"retry": claim.retry.model_dump()} for claim in claims]
        if not rows:
            return []
        query = f"""
            INSERT INTO dds.runs ({_CLAIM_COLUMNS}, created_at, due_at, worker)
            SELECT {_CLAIM_COLUMNS}, %(now)s, %(now)s, %(worker)s
            FROM jsonb_populate_recordset(NULL::dds.runs, %(rows)s::jsonb)
            ON CONFLICT (flow, job, key) DO NOTHING RETURNING {_RUN_COLUMNS}"""
        values = {"now": now, "worker": worker, "rows": json.dumps(rows, default=str)}
        return sorted(self._runs(query, values), key=lambda run: run.id)

    def adopt(self, runs: Sequence[Run], worker: int) -> list[Run]:
        """Take over those of the waiting runs that no other live worker owns."""
        condition = f"id = ANY(%(ids)s) AND {WAITING} AND (worker = %(worker)s OR {UNOWNED})"
        values = {"ids": [run.id for run in runs], "worker": worker}
        return self.update("worker = %(worker)s", condition, values)

    def start(
        self, run: Run, now: datetime, worker: int, config_hash: str, dagster_run_id: str | None
    ) -> Run | None:
        """Begin the run's next attempt, unless it was cancelled or someone else was quicker."""
        changes = """
            state = 'running', attempt = attempt + 1, worker = %(worker)s, launch = NULL,
            started_at = coalesce(started_at, %(now)s), dagster_run_id = %(dagster)s,
            first_dagster_run_id = coalesce(first_dagster_run_id, %(dagster)s)"""
        condition = f"""id = %(id)s AND attempt = %(attempt)s AND {WAITING}
            AND (worker = %(worker)s OR {UNOWNED})"""
        values = {"id": run.id, "attempt": run.attempt, "now": now, "worker": worker}
        with self.connection.transaction():
            self.connection.execute("SELECT pg_advisory_xact_lock_shared(%s)", [_STARTS_LOCK])
            for started in self.update(changes, condition, values | {"dagster": dagster_run_id}):
                self.connection.execute(
                    "INSERT INTO dds.attempts (run_id, number, started_at, config_hash, "
                    "dagster_run_id) VALUES (%s, %s, %s, %s, %s)",
                    [run.id, started.attempt, now, config_hash, dagster_run_id],
                )
                return started
        # Our own earlier call may have committed, and only its answer been lost.
        mine = "id = %(id)s AND attempt = %(attempt)s + 1 AND worker = %(worker)s"
        return next(iter(self.select(f"{mine} AND state = 'running'", values)), None)

    def fence(self, run: Run, lock: str = "SHARE") -> None:
        """Raise unless this attempt may publish; until the transaction ends, it stays so."""
        current = self._current(run, lock)
        if current is None:
            raise Superseded(f"Attempt {run.attempt} of run {run.id} is no longer the current one.")
        if current.cancel_requested:
            raise Cancelled("The run was cancelled.")

    def end(self, run: Run, outcome: Outcome, now: datetime) -> Run:
        """Close the attempt, and decide what follows. A closed attempt stays as it is."""
        with self.connection.transaction():
            current = self._current(run, "NO KEY UPDATE")
            if current is None:
                return self.get(run.id)
            ended = self._record(current, outcome, now)
            self.connection.execute(
                "UPDATE dds.attempts SET ended_at = %s, error = %s "
                "WHERE run_id = %s AND number = %s",
                [now, ended.error, run.id, run.attempt],
            )
            if ended.state is State.SUCCESS:
                self._settle_covered(ended, now)
            return ended

    def cancel(self, run_id: int, now: datetime) -> Run:
        """Cancel a waiting run, or ask its worker to. A finished run stays as it is."""
        self.cancel_all([run_id], now)
        self.recover(now)
        return self.get(run_id)

    def cancel_all(self, run_ids: Sequence[int], now: datetime) -> None:
        changes = """
            cancel_requested = true,
            state = CASE state WHEN 'running' THEN state ELSE 'cancelled' END,
            finished_at = CASE state WHEN 'running' THEN NULL ELSE %(now)s END"""
        values = {"ids": list(run_ids), "now": now}
        self.update(changes, "id = ANY(%(ids)s) AND finished_at IS NULL", values)

    def give_up(self, run: Run, reason: str, now: datetime) -> Run:
        """Fail a waiting run that cannot be started."""
        changes = """state = 'failed', finished_at = %(now)s,
            error = concat_ws(' The last attempt ended with: ', %(reason)s::text, error)"""
        values = {"id": run.id, "attempt": run.attempt, "now": now, "reason": storable(reason)}
        self.update(changes, f"id = %(id)s AND attempt = %(attempt)s AND {WAITING}", values)
        return self.get(run.id)

    def recover(self, now: datetime) -> list[Run]:
        """End the attempts whose worker is gone, as failures that the retry policy covers."""
        orphans = self.select(f"finished_at IS NULL AND state = 'running' AND {UNOWNED}")
        return [self.end(run, Outcome(failure=WorkerDied()), now) for run in orphans]

    def settle(self, run_ids: Sequence[int], now: datetime) -> None:
        """Stop showing these failures: they are made good, or a user has acknowledged them."""
        values = {"ids": list(run_ids), "now": now}
        self.update("settled_at = %(now)s", f"id = ANY(%(ids)s) AND {UNSETTLED}", values)

    @contextmanager
    def starts_held_back(self) -> Iterator[None]:
        """No attempt starts inside the block. Those under way go on."""
        self.connection.execute("SELECT pg_advisory_lock(%s)", [_STARTS_LOCK])
        try:
            yield
        finally:
            self.connection.execute("SELECT pg_advisory_unlock(%s)", [_STARTS_LOCK])

    def trim_logs(self, before: datetime) -> None:
        self.connection.execute("DELETE FROM dds.run_log WHERE at < %s", [before])
        dead = f"DELETE FROM dds.workers WHERE started_at < %s AND id NOT IN {LIVE_WORKERS}"
        self.connection.execute(dead, [before])

    def update(self, changes: str, condition: str, parameters: Any) -> list[Run]:
        query = f"UPDATE dds.runs SET {changes} WHERE {condition} RETURNING {_RUN_COLUMNS}"
        return sorted(self._runs(query, parameters), key=lambda run: run.id)

    def register_worker(self, dagster_run_id: str | None) -> int:
        query = "INSERT INTO dds.workers (dagster_run_id) VALUES (%s) RETURNING id"
        with self.connection.transaction():
            worker: int = fetch_value(self.connection, query, [dagster_run_id])
            self.hold_worker_lock(worker)
        return worker

    def hold_worker_lock(self, worker: int) -> None:
        self.connection.execute("SELECT pg_advisory_lock_shared(%s, %s)", [WORKER_LOCKS, worker])

    def _current(self, run: Run, lock: str) -> Run | None:
        condition = f"id = %s AND attempt = %s AND state = 'running' FOR {lock}"
        return next(iter(self.select(condition, [run.id, run.attempt])), None)

    def _record(self, run: Run, outcome: Outcome, now: datetime) -> Run:
        state, due = _next_state(run, outcome.failure, now)
        failure = None if state is State.CANCELLED else outcome.failure
        changes = """
            state = %(state)s, due_at = coalesce(%(due)s, due_at), finished_at = %(finished)s,
            result = %(result)s, report = %(report)s, warnings = %(warnings)s, error = %(error)s,
            error_shows_data = %(shows_data)s, shown_in_dagster = false"""
        values = {
            "id": run.id,
            "state": state.value,
            "due": due,
            "finished": None if due else now,
            "result": Jsonb(outcome.result),
            "report": [storable(line) for line in outcome.report],
            "warnings": [storable(line) for line in _shortened(outcome.warnings)],
            "error": storable(describe(failure)) if failure else None,
            "shows_data": may_show_data(failure),
        }
        return self.update(changes, "id = %(id)s", values)[0]

    def _settle_covered(self, success: Run, now: datetime) -> None:
        condition = f"""flow = %(flow)s AND job = %(job)s AND scope = %(scope)s AND {UNSETTLED}
            AND (range_start IS NULL
                 OR range_start >= %(range_start)s AND range_end <= %(range_end)s)"""
        self.update("settled_at = %(now)s", condition, vars(success) | {"now": now})

    def _runs(self, query: str, parameters: Any) -> list[Run]:
        rows = self.connection.cursor(row_factory=dict_row).execute(query, parameters)
        return [_run(row) for row in rows]


def _run(row: dict[str, Any]) -> Run:
    # In UTC, because Python does arithmetic within any other zone by the wall clock.
    row |= {k: value.astimezone(UTC) for k, value in row.items() if isinstance(value, datetime)}
    row["state"], row["retry"] = State(row["state"]), RetryPolicy.model_construct(**row["retry"])
    return Run(**row)


def _next_state(
    run: Run, failure: BaseException | None, now: datetime
) -> tuple[State, datetime | None]:
    if failure is None:
        return State.SUCCESS, None
    if run.cancel_requested or isinstance(failure, Cancelled):
        return State.CANCELLED, None
    if isinstance(failure, PermanentError):
        return State.FAILED, None
    due = run.retry.next_attempt_at(run.started_at or now, run.attempt, now)
    return (State.RETRY, due) if due else (State.FAILED, None)


def _shortened(warnings: Sequence[str]) -> Sequence[str]:
    if len(warnings) <= MOST_WARNINGS_KEPT:
        return warnings
    return [*warnings[:MOST_WARNINGS_KEPT], f"... and {len(warnings) - MOST_WARNINGS_KEPT} more."]
