"""Which windows are due.

A cursor per job marks the moment up to which its schedule has claimed. It knows nothing of
period, zone or start time, so editing those can neither repeat nor lose anything.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import NamedTuple

from dds_pipelines.core.calendars import Window, format_time, subtract
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.schedule import watchlist
from dds_pipelines.exports.schedule.claims import claim_for, lock_claims, runs_within, window_of
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State

# The rest follows at the next call.
_MOST_CLAIMED_AT_ONCE = 2000
_GRACE = timedelta(minutes=10)


class Cursor(NamedTuple):
    """How far a job's schedule has claimed, and whether the job was active when last seen."""

    claimed_until: datetime | None = None
    waiting_since: datetime | None = None
    active: bool = False
    # Set from a deactivation until what was due by then is claimed.
    inactive_since: datetime | None = None

    def switched(self, active: bool, now: datetime) -> "Cursor":
        if active == self.active:
            return self
        if active:
            return self._replace(waiting_since=now, active=True)
        return Cursor(self.claimed_until, None, False, self.inactive_since or now)


_COLUMNS = ", ".join(Cursor._fields)


def advance(job: JobConfig, cursor: Cursor, now: datetime) -> tuple[list[Window], Cursor]:
    """The ranges to export now, and the cursor after them.

    After a change of period or zone, the first range is what is left of its window. Only windows
    that fell due while the job was inactive are skipped, apart from the last of them.
    """
    cursor = cursor.switched(bool(job.schedules), now)
    if not cursor.active or now < job.starts_at:
        return [], cursor
    calendar, start, owed = job.calendar, cursor.claimed_until, []
    end = calendar.latest_due(now, job.start_on_the_clock).end
    if cursor.waiting_since or start is None:
        activated = cursor.waiting_since or now
        first = calendar.last_full(activated if start else max(job.starts_at, activated))
        if start and cursor.inactive_since:
            due_before = calendar.latest_due(cursor.inactive_since, job.start_on_the_clock).end
            owed = _pieces(job, start, min(due_before, first.start))
            if len(owed) == _MOST_CLAIMED_AT_ONCE:
                return owed, cursor._replace(claimed_until=owed[-1].end)
        start, end = max(start or first.start, first.start), max(end, first.end)
    windows = _pieces(job, start, end)
    return [*owed, *windows], Cursor(windows[-1].end if windows else start, None, True)


def _pieces(job: JobConfig, start: datetime, end: datetime) -> list[Window]:
    return list(islice(job.calendar.pieces(start, end), _MOST_CLAIMED_AT_ONCE))


def claim_due(job: JobConfig, ledger: Ledger, now: datetime) -> None:
    """Claim a run for each window that has fallen due, and move the cursor."""
    cursor = _cursor(job, ledger)
    if advance(job, cursor, now)[1] == cursor:
        return
    with ledger.connection.transaction():
        lock_claims(job, ledger)
        before = _cursor(job, ledger)
        windows, cursor = advance(job, before, now)
        if windows:
            passed = Window(before.claimed_until or windows[0].start, windows[-1].end)
            for skipped in subtract(passed, windows):
                watchlist.note_skipped(ledger.connection, job.id, skipped, now)
            earlier = runs_within(job, ledger, Window(windows[0].start, windows[-1].end))
            done = {window_of(run) for run in earlier if _stands_in(job, run, now)}
            claims = [
                claim_for(job, window, "schedule", key=window.start.isoformat())
                for window in windows
                if window not in done
            ]
            ledger.claim(claims, now)
        _store(job, ledger, cursor)


def note_activity(job: JobConfig, ledger: Ledger, now: datetime) -> None:
    """Record an activation or deactivation at once, since the platform may be down."""
    with ledger.connection.transaction():
        lock_claims(job, ledger)
        _store(job, ledger, _cursor(job, ledger).switched(bool(job.schedules), now))


def concerns(job: JobConfig, ledger: Ledger, now: datetime) -> Iterator[Concern]:
    """Tell health if the job is a draft, inactive or overdue."""
    if job.spec.draft:
        yield Concern(Level.INACTIVE, "It is a draft.", "Preview it, then turn `draft` off.")
    elif not job.spec.active:
        yield Concern(Level.INACTIVE, "It is inactive.", f"Run `dds export activate {job.name}`.")
    elif job.is_periodic and (cursor := _cursor(job, ledger)).active:
        then = now - _GRACE
        if (cursor.waiting_since or then) <= then and (late := advance(job, cursor, then)[0]):
            since = format_time(late[0].start, job.zone)
            reason = f"The exports from {since} on are due, but have not started."
            step = "See that the platform is running, and that the job's schedule is on."
            yield Concern(Level.OVERDUE, reason, step, page="/automation")


def _stands_in(job: JobConfig, run: Run, now: datetime) -> bool:
    """Whether a user has asked for this window already, and no sooner than the schedule would."""
    window = window_of(run)
    if run.state in (State.FAILED, State.CANCELLED):
        return False
    return run.created_at >= (job.due_at(window) if job.due_at(window) <= now else window.end)


def _cursor(job: JobConfig, ledger: Ledger) -> Cursor:
    query = f"SELECT {_COLUMNS} FROM dds.export_cursors WHERE job = %s"
    row = ledger.connection.execute(query, [job.id]).fetchone() or Cursor()
    return Cursor._make(v.astimezone(UTC) if isinstance(v, datetime) else v for v in row)


def _store(job: JobConfig, ledger: Ledger, cursor: Cursor) -> None:
    ledger.connection.execute(
        f"""INSERT INTO dds.export_cursors (job, {_COLUMNS}) VALUES (%s, %s, %s, %s, %s)
            ON CONFLICT (job) DO UPDATE SET ({_COLUMNS}) = (%s, %s, %s, %s)""",
        [job.id, *cursor, *cursor],
    )
