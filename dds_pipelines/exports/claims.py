"""Export runs in the ledger: asking for them, and finding them by window."""

import logging
from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from dds_pipelines.core.calendars import Window, spell
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.publications import Publication, latest_revisions
from dds_pipelines.exports.target_spec import DatabaseTarget
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Claim, Run, State
from dds_pipelines.storage.connections import lock

if TYPE_CHECKING:
    from dds_pipelines.exports.job import ExportJob

log = logging.getLogger(__name__)

MOST_BACKFILL_WINDOWS = 200_000


def claim_for(job: "ExportJob", window: Window, trigger: str, **details: Any) -> Claim:
    return Claim(
        flow=job.flow,
        job=job.id,
        trigger=trigger,
        title=f"{job.name}, {window.spelt(job.zone)}",
        range_start=window.start,
        range_end=window.end,
        retry=job.spec.retry,
        notify=job.spec.notify,
        **details,
    )


def window_of(run: Claim) -> Window:
    assert run.range_start and run.range_end
    return Window(run.range_start, run.range_end)


def lock_claims(job: "ExportJob", ledger: Ledger) -> None:
    lock(ledger.connection, "export claims", job.id)


def request_runs(
    job: "ExportJob",
    ledger: Ledger,
    windows: Sequence[Window],
    now: datetime,
    *,
    trigger: str = "adhoc",
    requested_by: str | None = None,
    replace: bool = False,
    only_missing: bool = False,
    worker: int | None = None,
) -> list[Run]:
    """One run per range. Without a worker, the platform starts them within seconds.

    Where the same work is under way already, that run is returned and waits no longer.
    """
    job.require_active()
    if replace and not isinstance(job.target, DatabaseTarget):
        raise UsageError("--replace is for database targets. A file gets a new revision anyway.")
    parameters = {"replace": True} if replace else {}
    batch = uuid4() if trigger == "backfill" else None
    details = {"parameters": parameters, "batch": batch, "requested_by": requested_by}
    with ledger.connection.transaction():
        lock_claims(job, ledger)
        under_way = {
            window_of(run): run.id
            for run in ledger.unfinished(job.flow, job.id)
            if run.parameters == parameters and not run.cancel_requested
        }
        # Asked second, so that a run which succeeds meanwhile is in at least one of the answers.
        if only_missing:
            windows = missing_windows(job, ledger, windows)
        ids = [under_way[window] for window in windows if window in under_way]
        # A pending run's new due_at tells its worker that values read ahead are too old.
        due = "due_at = CASE state WHEN 'pending' THEN %(now)s ELSE least(due_at, %(now)s) END"
        runs = ledger.update(due, "id = ANY(%(ids)s)", {"now": now, "ids": ids})
        if ids:
            log.info("%d range(s) are under way already, and are not started twice.", len(ids))
        claims = [claim_for(job, w, trigger, **details) for w in windows if w not in under_way]
        runs += ledger.claim(claims, now, worker)
    return sorted(runs, key=window_of)


def is_still_latest(job: "ExportJob", ledger: Ledger, window: Window, known: Publication) -> bool:
    """Whether no newer export of the window exists or is under way. Holds until the commit."""
    lock_claims(job, ledger)
    if window in map(window_of, ledger.unfinished(job.flow, job.id)):
        return False
    return latest_revisions(ledger.connection, job.id, window)[window].id == known.id


def backfill_windows(job: "ExportJob", wanted: Window, now: datetime) -> list[Window]:
    """The whole windows within the range that have ended."""
    calendar, zone = job.calendar, job.zone
    pieces = calendar.pieces(wanted.start, min(wanted.end, calendar.last_full(now).end))
    windows = list(islice(pieces, MOST_BACKFILL_WINDOWS + 1))
    if len(windows) > MOST_BACKFILL_WINDOWS:
        raise UsageError(f"The range holds over {MOST_BACKFILL_WINDOWS:,} windows. Split it.")
    for side in (0, -1):
        if windows and not calendar.is_window(windows[side]):
            del windows[side]
    if not windows:
        raise UsageError(
            f"{wanted.spelt(zone)} holds no whole {job.spec.period} window that has ended. "
            "`dds export run` takes any range."
        )
    if windows[0].start < job.earliest:
        raise UsageError(
            f'Backfills of "{job.name}" go back to {spell(job.earliest, zone)}. '
            "Set `backfill_from` in its file to go further."
        )
    if (covered := Window(windows[0].start, windows[-1].end)) != wanted:
        log.warning("Only whole windows that have ended are exported: %s.", covered.spelt(zone))
    return windows


def runs_within(job: "ExportJob", ledger: Ledger, span: Window) -> list[Run]:
    """Oldest first."""
    condition = """flow = %s AND job = %s AND range_start >= %s AND range_start < %s
        AND range_end <= %s ORDER BY id"""
    return ledger.select(condition, [job.flow, job.id, span.start, span.end, span.end])


def window_runs(
    job: "ExportJob", ledger: Ledger, windows: Sequence[Window]
) -> dict[Window, Run | None]:
    """The run that speaks for each window: the latest, unless a cancel left an earlier success."""
    found: dict[Window, Run | None] = dict.fromkeys(windows)
    for run in runs_within(job, ledger, Window(windows[0].start, windows[-1].end)):
        window = window_of(run)
        if window in found and (run.state is not State.CANCELLED or found[window] is None):
            found[window] = run
    return found


def missing_windows(job: "ExportJob", ledger: Ledger, windows: Sequence[Window]) -> list[Window]:
    """Those that have not been exported since they ended."""
    runs = runs_within(job, ledger, Window(windows[0].start, windows[-1].end))
    exported = {
        window_of(run)
        for run in runs
        if run.state is State.SUCCESS and run.created_at >= window_of(run).end
    }
    return [window for window in windows if window not in exported]


def recent_windows(job: "ExportJob", now: datetime, count: int) -> list[Window]:
    """The last full windows, oldest first. An ad hoc job has none."""
    windows: list[Window] = []
    if job.is_periodic:
        earliest = job.earliest
        while len(windows) < count and (window := job.calendar.last_full(now)).start >= earliest:
            windows.append(window)
            now = window.start
    return windows[::-1]
