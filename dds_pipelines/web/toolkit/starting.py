"""Starting runs, from the pages and from the API."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.exports.schedule.claims import request_runs
from dds_pipelines.exports.schedule.coverage import window_of
from dds_pipelines.exports.schedule.late_data import request_missing
from dds_pipelines.gateways.gateway import Gateway, Wish
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.launches import wake_daemon
from dds_pipelines.runs.model import Run
from dds_pipelines.web.toolkit.request_context import Visit


def start_export(
    visit: Visit,
    job: ExportJob,
    windows: Sequence[Window],
    trigger: str = "adhoc",
    *,
    only_missing: bool = False,
) -> list[Run]:
    visit.account.require_control(job.spec.author)
    with visit.connection.transaction():
        ledger, by = visit.ledger, visit.account.email
        if only_missing:
            runs = request_missing(job, ledger, windows, visit.now, requested_by=by)
        else:
            runs = request_runs(job, ledger, windows, visit.now, trigger=trigger, requested_by=by)
        if runs:
            span = Window(window_of(runs[0]).start, window_of(runs[-1]).end).spelt(job.zone)
            visit.audit("start", f"export {job.name}", f"{_numbers(runs)}: {span}")
            wake_daemon(visit.ledger)
    return runs


def start_refresh(visit: Visit, gateway: Gateway, wishes: Iterable[Wish]) -> list[Run]:
    visit.account.require_control(None)
    claims = [gateway.claim_of(wish, requested_by=visit.account.email) for wish in wishes]
    with visit.connection.transaction():
        runs = visit.ledger.claim(claims, visit.now)
        titles = "; ".join(run.title for run in runs)
        visit.audit("start", f"gateway {gateway.name}", f"{_numbers(runs)}: {titles}")
        wake_daemon(visit.ledger)
    return runs


def start_again(visit: Visit, job: Job | None, runs: Sequence[Run]) -> list[Run]:
    """The same work as that of the runs, so that its success settles their failures."""
    if isinstance(job, ExportJob):
        windows = sorted(set(map(window_of, runs)))
        return start_export(visit, job, windows, "backfill" if windows[1:] else "adhoc")
    if isinstance(job, Gateway):
        # A TRUNCATE or a loss was confirmed for one run only.
        wishes = {run.scope: replace(Wish.of(run), truncate=None, accept_loss=()) for run in runs}
        return start_refresh(visit, job, wishes.values())
    raise UsageError("Only runs of existing export jobs and gateways can be started again.")


def started_notice(runs: Sequence[Run]) -> str:
    return f"Requested {_numbers(runs)}."


def _numbers(runs: Sequence[Run]) -> str:
    return f"run {runs[0].id}" if len(runs) == 1 else f"{len(runs):,} runs"
