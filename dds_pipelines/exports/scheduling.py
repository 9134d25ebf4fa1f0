"""Which windows are due.

A cursor per job marks the moment up to which its schedule has claimed. It knows nothing of
period, zone or start time, so editing those can neither repeat nor lose anything.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from dds_pipelines.core.calendars import Window, spell
from dds_pipelines.exports.claims import claim_for, lock_claims, runs_within, window_of
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State

if TYPE_CHECKING:
    from dds_pipelines.exports.job import ExportJob

# The rest follows at the next call.
_MOST_CLAIMED_AT_ONCE = 2000
_GRACE = timedelta(minutes=10)


class Cursor(NamedTuple):
    claimed_until: datetime | None = None
    waiting_since: datetime | None = None
    active: bool = False


def advance(job: "ExportJob", cursor: Cursor, now: datetime) -> tuple[list[Window], Cursor]:
    """The ranges to export now, and the cursor after them.

    After a change of period or zone, the first range is what is left of its window.
    """
    if not job.schedules:
        return [], Cursor(cursor.claimed_until)
    if not cursor.active:
        cursor = Cursor(cursor.claimed_until, now, True)
    if now < job.starts_at:
        return [], cursor
    calendar, start = job.calendar, cursor.claimed_until
    end = calendar.latest_due(now, job.start_on_the_clock).end
    if cursor.waiting_since or start is None:
        first = calendar.last_full(max(job.starts_at, cursor.waiting_since or now))
        start, end = max(start or first.start, first.start), max(end, first.end)
    windows = list(islice(calendar.pieces(start, end), _MOST_CLAIMED_AT_ONCE))
    return windows, Cursor(windows[-1].end if windows else start, None, True)


def claim_due(job: "ExportJob", ledger: Ledger, now: datetime) -> None:
    cursor = _cursor(job, ledger)
    if advance(job, cursor, now)[1] == cursor:
        return
    with ledger.connection.transaction():
        lock_claims(job, ledger)
        windows, cursor = advance(job, _cursor(job, ledger), now)
        if windows:
            earlier = runs_within(job, ledger, Window(windows[0].start, windows[-1].end))
            done = {window_of(run) for run in earlier if _stands_in(job, run, now)}
            claims = [
                claim_for(job, window, "schedule", key=window.start.isoformat())
                for window in windows
                if window not in done
            ]
            ledger.claim(claims, now)
        _store(job, ledger, cursor)


def note_activity(job: "ExportJob", ledger: Ledger, now: datetime) -> None:
    """Record an activation or deactivation at once, since the platform may be down."""
    with ledger.connection.transaction():
        lock_claims(job, ledger)
        cursor, active = _cursor(job, ledger), bool(job.schedules)
        if cursor.active != active:
            _store(job, ledger, Cursor(cursor.claimed_until, now if active else None, active))


def concerns(job: "ExportJob", ledger: Ledger, now: datetime) -> Iterator[Concern]:
    if job.spec.draft:
        yield Concern(Level.INACTIVE, "It is a draft.", "Preview it, then set `draft: false`.")
    elif not job.spec.active:
        yield Concern(Level.INACTIVE, "It is inactive.", f"Run `dds export activate {job.name}`.")
    elif job.is_periodic and (cursor := _cursor(job, ledger)).active:
        then = now - _GRACE
        if (cursor.waiting_since or then) <= then and (late := advance(job, cursor, then)[0]):
            since = spell(late[0].start, job.zone)
            reason = f"{len(late)} window(s) from {since} on are due, but have not started."
            yield Concern(Level.OVERDUE, reason, "Run `dds up`, with the job's schedule on.")


def _stands_in(job: "ExportJob", run: Run, now: datetime) -> bool:
    """Whether a user has asked for this window already, and no sooner than the schedule would."""
    window = window_of(run)
    if run.state in (State.FAILED, State.CANCELLED):
        return False
    return run.created_at >= (job.due_at(window) if job.due_at(window) <= now else window.end)


def _cursor(job: "ExportJob", ledger: Ledger) -> Cursor:
    query = "SELECT claimed_until, waiting_since, active FROM dds.export_cursors WHERE job = %s"
    if (row := ledger.connection.execute(query, [job.id]).fetchone()) is None:
        return Cursor()
    return Cursor(row[0] and row[0].astimezone(UTC), row[1] and row[1].astimezone(UTC), row[2])


def _store(job: "ExportJob", ledger: Ledger, cursor: Cursor) -> None:
    ledger.connection.execute(
        """INSERT INTO dds.export_cursors (job, claimed_until, waiting_since, active)
           VALUES (%s, %s, %s, %s) ON CONFLICT (job) DO UPDATE
           SET (claimed_until, waiting_since, active)
             = (excluded.claimed_until, excluded.waiting_since, excluded.active)""",
        [job.id, *cursor],
    )
