"""The run ledger: the only truth about what ran."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from typing import Any

from psycopg.types.json import Jsonb

from dds_pipelines.core.errors import (
    Cancelled,
    PermanentError,
    TransientError,
    describe,
    may_show_data,
)
from dds_pipelines.core.secrets import redact
from dds_pipelines.runs.model import Claim, Outcome, Run, State
from dds_pipelines.runs.queries import RunQueries
from dds_pipelines.runs.run_table import (
    LIVE_WORKERS,
    RUN_COLUMNS,
    UNOWNED,
    UNSETTLED,
    WAITING,
    WORKER_LOCKS,
    fetch_runs,
    select_runs,
    update_runs,
)
from dds_pipelines.storage.connections import fetch_value

_STARTS_LOCK = 0x6464735F7374
_CLAIM_COLUMNS = ", ".join(field.name for field in fields(Claim))
MOST_WARNINGS_KEPT = 200


class Superseded(PermanentError):
    """The ledger has given this attempt up, so it may publish nothing."""


class WorkerDied(TransientError):
    """An attempt's worker is gone."""

    def __init__(self) -> None:
        super().__init__("The process was stopped, or lost its database connection.")


def storable(text: str) -> str:
    """Make text storable. Messages quote users' data, which may hold what PostgreSQL refuses."""
    return redact(text).replace("\0", "\\0").encode(errors="backslashreplace").decode()


class Ledger(RunQueries):
    """The record of all runs. Each change of a run's state is one of its methods."""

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
            ON CONFLICT (flow, job, key) DO NOTHING RETURNING {RUN_COLUMNS}"""
        values = {"now": now, "worker": worker, "rows": json.dumps(rows, default=str)}
        return sorted(fetch_runs(self.connection, query, values), key=lambda run: run.id)

    def adopt(self, runs: Sequence[Run], worker: int) -> list[Run]:
        """Take over those of the waiting runs that no other live worker owns."""
        condition = f"id = ANY(%(ids)s) AND {WAITING} AND (worker = %(worker)s OR {UNOWNED})"
        values = {"ids": [run.id for run in runs], "worker": worker}
        return self._update("worker = %(worker)s", condition, values)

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
            for started in self._update(changes, condition, values | {"dagster": dagster_run_id}):
                self.connection.execute(
                    "INSERT INTO dds.attempts (run_id, number, started_at, config_hash, "
                    "dagster_run_id) VALUES (%s, %s, %s, %s, %s)",
                    [run.id, started.attempt, now, config_hash, dagster_run_id],
                )
                return started
        # Our own earlier call may have committed, and only its answer been lost.
        mine = "id = %(id)s AND attempt = %(attempt)s + 1 AND worker = %(worker)s"
        return next(
            iter(select_runs(self.connection, f"{mine} AND state = 'running'", values)), None
        )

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
        self._update(changes, "id = ANY(%(ids)s) AND finished_at IS NULL", values)

    def give_up(self, run: Run, reason: str, now: datetime) -> Run:
        """Fail a waiting run that cannot be started."""
        changes = """state = 'failed', finished_at = %(now)s, error_type = NULL,
            error = concat_ws(' The last attempt ended with: ', %(reason)s::text, error)"""
        values = {"id": run.id, "attempt": run.attempt, "now": now, "reason": storable(reason)}
        self._update(changes, f"id = %(id)s AND attempt = %(attempt)s AND {WAITING}", values)
        return self.get(run.id)

    def recover(self, now: datetime) -> list[Run]:
        """End the attempts whose worker is gone, as failures that the retry policy covers."""
        orphans = select_runs(
            self.connection, f"finished_at IS NULL AND state = 'running' AND {UNOWNED}"
        )
        return [self.end(run, Outcome(failure=WorkerDied()), now) for run in orphans]

    def settle(self, run_ids: Sequence[int], now: datetime) -> None:
        """Stop showing these failures: they are made good, or a user has acknowledged them."""
        values = {"ids": list(run_ids), "now": now}
        self._update("settled_at = %(now)s", f"id = ANY(%(ids)s) AND {UNSETTLED}", values)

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

    def forget_quotes(self, flow: str, job: str) -> None:
        """Remove the texts of a job's past runs that may quote data."""
        query = """
            WITH past AS (
                UPDATE dds.runs
                SET warnings = CASE WHEN warnings = '{}' THEN warnings ELSE ARRAY[%(gone)s] END,
                    error = CASE WHEN error_shows_data AND error IS NOT NULL THEN %(gone)s
                            ELSE error END
                WHERE flow = %(flow)s AND job = %(job)s AND state <> 'running' RETURNING id),
            attempts AS (
                UPDATE dds.attempts SET error = %(gone)s
                WHERE run_id IN (TABLE past) AND error IS NOT NULL)
            DELETE FROM dds.run_log WHERE run_id IN (TABLE past) AND level <> 'info'"""
        gone = "This text was removed, since it may quote a column that has become private."
        self.connection.execute(query, {"flow": flow, "job": job, "gone": gone})

    def hasten(self, run_ids: Sequence[int], now: datetime) -> list[Run]:
        """Make the runs due now, because someone has asked for them again."""
        # A pending run's new due_at tells its worker that prefetched values are too old.
        due = "due_at = CASE state WHEN 'pending' THEN %(now)s ELSE least(due_at, %(now)s) END"
        return self._update(due, "id = ANY(%(ids)s)", {"now": now, "ids": list(run_ids)})

    def dismiss(self, run_ids: Sequence[int], now: datetime) -> None:
        """Like `settle`, for runs in any state."""
        self._update("settled_at = %s", "id = ANY(%s)", [now, list(run_ids)])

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
        return next(iter(select_runs(self.connection, condition, [run.id, run.attempt])), None)

    def _record(self, run: Run, outcome: Outcome, now: datetime) -> Run:
        state, due = _next_state(run, outcome.failure, now)
        failure = None if state is State.CANCELLED else outcome.failure
        changes = """
            state = %(state)s, due_at = coalesce(%(due)s, due_at), finished_at = %(finished)s,
            result = %(result)s, report = %(report)s, warnings = %(warnings)s, error = %(error)s,
            error_type = %(type)s, error_shows_data = %(shows_data)s, shown_in_dagster = false"""
        values = {
            "id": run.id,
            "state": state.value,
            "due": due,
            "finished": None if due else now,
            "result": Jsonb(outcome.result),
            "report": [storable(line) for line in outcome.report],
            "warnings": [storable(line) for line in _shortened(outcome.warnings)],
            "error": storable(describe(failure)) if failure else None,
            "type": type(failure).__name__ if failure else None,
            "shows_data": may_show_data(failure),
        }
        return self._update(changes, "id = %(id)s", values)[0]

    def _settle_covered(self, success: Run, now: datetime) -> None:
        condition = f"""flow = %(flow)s AND job = %(job)s AND scope = %(scope)s AND {UNSETTLED}
            AND (range_start IS NULL
                 OR range_start >= %(range_start)s AND range_end <= %(range_end)s)"""
        self._update("settled_at = %(now)s", condition, vars(success) | {"now": now})

    def _update(self, changes: str, condition: str, parameters: Any) -> list[Run]:
        return update_runs(self.connection, changes, condition, parameters)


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
