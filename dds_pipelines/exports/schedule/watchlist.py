"""The ranges that lacked values in the last seven days.

The platform reads them again to find late data, and health warns of them. Time that a schedule
has skipped is listed too, for the warning alone.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from dds_pipelines.core.calendars import EPOCH, MICROSECOND, Window, format_time
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.schedule.coverage import lacks_values, window_of
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.storage.connections import Connection, fetch_value

WATCH_TIME = timedelta(days=7)
_MINUTE = timedelta(minutes=1)
_LONGEST_PAUSE = 64 * _MINUTE
_RANGE = "(job, range_start, range_end)"
_WATCHED = """dds.export_watchlist w JOIN dds.runs r ON r.id = w.run_id
    WHERE w.since > %(oldest)s AND r.state IN ('success', 'failed')"""


def next_check(since: datetime, now: datetime) -> datetime:
    """Every minute at first, and about hourly after two hours.

    Pauses are powers of two and count from the epoch, so that windows fall due together.
    """
    pause = _MINUTE
    while pause < _LONGEST_PAUSE and 4 * pause <= now - since:
        pause *= 2
    return now + pause - (now - EPOCH) % pause


def watch(connection: Connection, job: JobConfig, run: Run, now: datetime) -> None:
    """List the run's range, if it is a window that had ended."""
    if _is_ended_window(job, run):
        connection.execute(
            f"""INSERT INTO dds.export_watchlist VALUES (%s, %s, %s, %s, %s, %s)
                ON CONFLICT {_RANGE} DO UPDATE SET
                since = excluded.since, run_id = excluded.run_id, check_at = excluded.check_at""",
            [job.id, *window_of(run), now, run.id, next_check(now, now)],
        )


def record_success(
    connection: Connection, job: JobConfig, attempt: Attempt, outcome: Outcome, now: datetime
) -> None:
    """End the attempt as a success, and list or unlist its range. Call it in a transaction."""
    attempt.succeed(connection, outcome)
    is_lacking = lacks_values(outcome.result)
    if not is_lacking or _is_ended_window(job, attempt.run):
        query = """DELETE FROM dds.export_watchlist WHERE job = %(job)s
            AND range_start >= %(range_start)s AND range_start < %(range_end)s
            AND range_end <= %(range_end)s"""
        connection.execute(query, vars(attempt.run))
    if is_lacking:
        watch(connection, job, attempt.run, now)


def note_skipped(connection: Connection, job: str, skipped: Window, now: datetime) -> None:
    """List time that passed while the job was inactive, so that health warns of it."""
    connection.execute(
        f"""INSERT INTO dds.export_watchlist (job, range_start, range_end, since)
            VALUES (%s, %s, %s, %s) ON CONFLICT {_RANGE} DO NOTHING""",
        [job, *skipped, now],
    )


def jobs_due(connection: Connection, now: datetime) -> set[str]:
    """The ids of the jobs that have a range to read again now."""
    query = f"SELECT DISTINCT w.job FROM {_WATCHED} AND check_at <= %(now)s"
    return {job for (job,) in connection.execute(query, {"now": now, "oldest": now - WATCH_TIME})}


def take_watched(
    connection: Connection, job: str, now: datetime, *, only_due: bool = False
) -> list[Window]:
    """The job's ranges, to read them again. Their next check is set."""
    query = f"""SELECT w.range_start, w.range_end, since FROM {_WATCHED}
                AND w.job = %(job)s AND (%(all)s OR check_at <= %(now)s) ORDER BY 1"""
    values = {"job": job, "now": now, "oldest": now - WATCH_TIME, "all": not only_due}
    rows = connection.execute(query, values).fetchall()
    connection.cursor().executemany(
        f"UPDATE dds.export_watchlist SET check_at = %s WHERE {_RANGE} = (%s, %s, %s)",
        [(next_check(since, now), job, start, end) for start, end, since in rows],
    )
    return [Window(start.astimezone(UTC), end.astimezone(UTC)) for start, end, _ in rows]


def note_problem(
    connection: Connection, job: str, ranges: Sequence[Window], problem: str | None
) -> None:
    """Record why the ranges could not be read again, or None. Every login may read it."""
    connection.cursor().executemany(
        f"UPDATE dds.export_watchlist SET problem = %s WHERE {_RANGE} = (%s, %s, %s)",
        [(problem, job, *window) for window in ranges],
    )


def remove_expired(connection: Connection, now: datetime) -> None:
    """Unlist the ranges that have been watched for seven days."""
    connection.execute("DELETE FROM dds.export_watchlist WHERE since <= %s", [now - WATCH_TIME])


def concerns(job: JobConfig, ledger: Ledger, now: datetime) -> Iterator[Concern]:
    """Warn health of incomplete, skipped and held-back exports. None of these causes an alert."""
    query = """
        SELECT w.range_start, w.range_end, run_id, problem,
            r.state = 'success' AND r.result ? 'incomplete'
        FROM dds.export_watchlist w LEFT JOIN dds.runs r ON r.id = w.run_id
        WHERE w.job = %s AND since > %s ORDER BY 1"""
    rows = ledger.connection.execute(query, [job.id, now - WATCH_TIME]).fetchall()
    if incomplete := [row for row in rows if row[4]]:
        yield _incomplete(job, [Window(*row[:2]) for row in incomplete], [r[2] for r in incomplete])
    for problem in sorted({row[3] for row in rows if row[3]})[:1]:
        yield Concern(
            Level.WARNING, f"The check for late data failed: {problem}", "Run `dds check`."
        )
    for skipped in (Window(*row[:2]) for row in rows if row[2] is None):
        yield from _not_exported(job, ledger.connection, skipped)
    if held := held_back(ledger, job.id):
        step = f"To keep the earlier export, run `dds runs acknowledge {held[-1].id}`."
        reason = f"{held[-1].title}: {held[-1].public_error}"
        yield Concern(Level.WARNING, reason, step, [run.id for run in held])


def held_back(ledger: Ledger, job: str) -> list[Run]:
    """Revisions that were held back, and that nobody has dealt with."""
    return [run for run in ledger.find("export", job, unsettled=True) if "held_back" in run.result]


def _incomplete(job: JobConfig, windows: Sequence[Window], run_ids: Sequence[int]) -> Concern:
    span = Window(windows[0].start, windows[-1].end).formatted(job.zone)
    reason = f"The export from {span} is incomplete."
    if len(windows) > 1:
        reason = f"{len(windows):,} exports from {span} are incomplete."
    step = (
        f"`dds runs show {run_ids[-1]}` names the gaps. "
        f"Values that arrive within {WATCH_TIME.days} days are sent as a revision."
    )
    return Concern(Level.WARNING, reason, step, run_ids)


def _not_exported(job: JobConfig, connection: Connection, skipped: Window) -> Iterator[Concern]:
    query = """
        SELECT tstzmultirange(tstzrange(%(start)s, %(end)s))
            - coalesce(range_agg(tstzrange(range_start, range_end)), '{}')
        FROM dds.runs WHERE flow = 'export' AND job = %(job)s AND range_end > %(start)s
            AND range_start < %(end)s AND state <> 'cancelled' AND created_at >= range_end"""
    if left := fetch_value(connection, query, skipped._asdict() | {"job": job.id}):
        span = Window(left[0].lower, left[-1].upper)
        start, end = span
        if job.is_periodic:
            start, end = (
                job.calendar.containing(start).start,
                job.calendar.containing(end - MICROSECOND).end,
            )
        yield Concern(
            Level.WARNING,
            f"Time from {span.formatted(job.zone)} passed while the job was inactive, "
            "and is not exported.",
            f"Run `dds export backfill {job.name} --from {format_time(start, job.zone)} "
            f"--to {format_time(end, job.zone)} --missing`.",
        )


def _is_ended_window(job: JobConfig, run: Run) -> bool:
    window = window_of(run)
    if not job.is_periodic or run.created_at < window.end:
        return False
    return run.trigger != "adhoc" or job.calendar.is_window(window)
