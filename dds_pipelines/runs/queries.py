"""The questions that the ledger answers."""

import time
from collections.abc import Collection, Sequence
from dataclasses import fields
from datetime import datetime

from psycopg.rows import class_row

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.errors import UsageError
from dds_pipelines.runs.model import AttemptRecord, LogLine, Run
from dds_pipelines.runs.run_table import LIVE_WORKERS, UNOWNED, UNSETTLED, WAITING, select_runs
from dds_pipelines.storage.connections import Connection, fetch_value


class RunQueries:
    """The reading half of the ledger."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def find(
        self,
        flow: str | None = None,
        job: str | None = None,
        *,
        ids: Collection[int] | None = None,
        before: int | None = None,
        state: str | None = None,
        key_prefix: str | None = None,
        parameter: tuple[str, Collection[str]] | None = None,
        within: Window | None = None,
        overlapping: Window | None = None,
        started: bool = False,
        unfinished: bool = False,
        unsettled: bool = False,
        oldest: int | None = None,
        newest: int | None = None,
    ) -> list[Run]:
        """Return the runs that pass all given filters, oldest first, or else the `newest` first.

        `parameter` is a name and its allowed values. `unsettled` are failures that still show.
        """
        filters = {
            "flow = %s": flow and [flow],
            "job = %s": job and [job],
            "id = ANY(%s)": None if ids is None else [list(ids)],
            "id < %s": before and [before],
            "state = %s": state and [str(state)],
            "starts_with(key, %s)": key_prefix and [key_prefix],
            "parameters->>%s = ANY(%s)": parameter and [parameter[0], list(parameter[1])],
            "range_start >= %s AND range_start < %s AND range_end <= %s": within
            and [*within, within.end],
            "range_end > %s AND range_start < %s": overlapping,
        }
        flags = {
            "started_at IS NOT NULL": started,
            "finished_at IS NULL": unfinished,
            UNSETTLED: unsettled,
        }
        condition = " AND ".join(["true", *(sql for sql, on in (filters | flags).items() if on)])
        values = [value for given in filters.values() for value in given or ()]
        order = f"ORDER BY id {'DESC' if newest else 'ASC'} LIMIT %s"
        return select_runs(self.connection, f"{condition} {order}", [*values, newest or oldest])

    def history(self, flow: str, job: str, limit: int = 50) -> list[Run]:
        """Return a job's latest runs, newest first."""
        return self.find(flow, job, newest=limit)

    def unfinished(self, flow: str, job: str) -> list[Run]:
        return self.find(flow, job, unfinished=True)

    def earlier_failures(self, run: Run) -> list[Run]:
        """Return the failures of the run's job that came before it, and that still show."""
        return self.find(run.flow, run.job, before=run.id, unsettled=True)

    def worker_of(self, dagster_run_id: str) -> tuple[bool, datetime | None] | None:
        """Return whether that Dagster run's worker is alive, and when it closed, if it had one."""
        query = f"""SELECT id IN {LIVE_WORKERS}, closed_at FROM dds.workers
                    WHERE dagster_run_id = %s ORDER BY id DESC LIMIT 1"""
        found = self.connection.execute(query, [dagster_run_id]).fetchone()
        return (found[0], found[1]) if found else None

    def get(self, run_id: int) -> Run:
        if found := self.find(ids=[run_id]):
            return found[0]
        raise UsageError(f"There is no run {run_id}. `dds runs list` shows the latest ones.")

    def running(self) -> list[Run]:
        return select_runs(self.connection, "finished_at IS NULL AND state = 'running' ORDER BY id")

    def queued(self) -> list[Run]:
        """The waiting runs that no live worker has in hand, so that they need a free slot."""
        return select_runs(self.connection, f"{WAITING} AND {UNOWNED} ORDER BY due_at, id")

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
        return select_runs(
            self.connection, condition, [[flow for flow, _ in jobs], [job for _, job in jobs]]
        )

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
