"""Export runs in the ledger: asking for them, and finding them by window."""

import logging
from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from typing import Any
from uuid import UUID, uuid4

from dds_pipelines.core.calendars import Window, format_time
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.schedule.coverage import coverage
from dds_pipelines.exports.schedule.coverage import window_of as window_of
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Claim, Run
from dds_pipelines.storage.connections import lock

log = logging.getLogger(__name__)

MOST_BACKFILL_WINDOWS = 200_000


def claim_for(job: JobConfig, window: Window, trigger: str, **details: Any) -> Claim:
    """The ledger's claim for a run that exports the window."""
    return Claim(
        flow=job.flow,
        job=job.id,
        trigger=trigger,
        title=f"{job.name}, {window.formatted(job.zone)}",
        range_start=window.start,
        range_end=window.end,
        retry=job.spec.retry,
        notify=job.spec.notify,
        **details,
    )


def lock_claims(job: JobConfig, ledger: Ledger) -> None:
    """Keep others from claiming runs of the job until the transaction ends."""
    lock(ledger.connection, "export claims", job.id)


def request_runs(
    job: JobConfig,
    ledger: Ledger,
    windows: Sequence[Window],
    now: datetime,
    *,
    trigger: str = "adhoc",
    requested_by: str | None = None,
    replace: bool = False,
    only_missing: bool = False,
    batch: UUID | None = None,
    worker: int | None = None,
) -> list[Run]:
    """One run per range. Without a worker, the platform starts them within seconds.

    Where the same work is under way already, that run is returned and waits no longer.
    """
    job.require_active()
    parameters = {"replace": True} if replace else {}
    batch = batch or (uuid4() if trigger == "backfill" else None)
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
            windows = missing_ranges(job, ledger, windows)
        ids = [under_way[window] for window in windows if window in under_way]
        runs = ledger.hasten(ids, now)
        if ids:
            log.info("Ranges that are under way already are not started twice: %d.", len(ids))
        claims = [claim_for(job, w, trigger, **details) for w in windows if w not in under_way]
        runs += ledger.claim(claims, now, worker)
    return sorted(runs, key=window_of)


def backfill_windows(job: JobConfig, wanted: Window, now: datetime) -> list[Window]:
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
            f"{wanted.formatted(zone)} holds no whole {job.spec.period} window that has ended. "
            "`dds export run` takes any range."
        )
    if windows[0].start < job.earliest:
        raise UsageError(
            f'Backfills of "{job.name}" go back to {format_time(job.earliest, zone)}. '
            "Set its `backfill_from` to go further."
        )
    if (covered := Window(windows[0].start, windows[-1].end)) != wanted:
        log.warning("Only whole windows that have ended are exported: %s.", covered.formatted(zone))
    return windows


def runs_within(job: JobConfig, ledger: Ledger, span: Window) -> list[Run]:
    """The job's runs whose ranges lie within the span, oldest first."""
    return ledger.find(job.flow, job.id, within=span)


def missing_ranges(job: JobConfig, ledger: Ledger, windows: Sequence[Window]) -> list[Window]:
    """The time within the windows that has not been exported since it ended."""
    return [part for covered in coverage(ledger, job.id, windows) for part in covered.missing]


def recent_windows(
    job: JobConfig, now: datetime, count: int, *, beyond_backfills: bool = False
) -> list[Window]:
    """The last full windows, oldest first, as far back as backfills go. An ad hoc job has none."""
    windows: list[Window] = []
    while job.is_periodic and len(windows) < count:
        window = job.calendar.last_full(windows[-1].start if windows else now)
        if window.start < job.earliest and not beyond_backfills:
            break
        windows.append(window)
    return windows[::-1]
