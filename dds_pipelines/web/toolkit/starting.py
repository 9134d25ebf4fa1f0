"""Starting runs, from the pages and from the API."""

import dataclasses
from collections.abc import Iterable, Sequence

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports import ExportJob, request_missing, request_runs, window_of
from dds_pipelines.gateways import Gateway, RefreshRequest
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.launches import wake_daemon
from dds_pipelines.runs.model import Run
from dds_pipelines.web.toolkit.request_context import RequestContext


def start_export(
    context: RequestContext,
    job: ExportJob,
    windows: Sequence[Window],
    trigger: str = "adhoc",
    *,
    only_missing: bool = False,
    replace: bool = False,
) -> list[Run]:
    """Claim export runs for the windows in the user's name, and wake the daemon."""
    context.account.require_control(job.spec.author)
    with context.connection.transaction():
        ledger, by = context.ledger, context.account.email
        if only_missing:
            runs = request_missing(
                job, ledger, windows, context.now, requested_by=by, replace=replace
            )
        else:
            runs = request_runs(
                job, ledger, windows, context.now, trigger=trigger, requested_by=by, replace=replace
            )
        if runs:
            span = Window(window_of(runs[0]).start, window_of(runs[-1]).end).formatted(job.zone)
            context.audit(
                "start", f"export {job.name}", f"{_numbers(runs)}: {span}{', replacing' * replace}"
            )
            wake_daemon(context.ledger)
    return runs


def start_refresh(
    context: RequestContext, gateway: Gateway, requests: Iterable[RefreshRequest]
) -> list[Run]:
    """Claim a gateway run for each request in the user's name, and wake the daemon."""
    context.account.require_control(None)
    by = context.account.email
    # A retry would empty the tables at a time that nobody has confirmed.
    claims = [gateway.claim_of(r, requested_by=by, retried=r.truncate is None) for r in requests]
    with context.connection.transaction():
        runs = context.ledger.claim(claims, context.now)
        titles = "; ".join(run.title for run in runs)
        context.audit("start", f"gateway {gateway.name}", f"{_numbers(runs)}: {titles}")
        wake_daemon(context.ledger)
    return runs


def start_again(context: RequestContext, job: Job | None, runs: Sequence[Run]) -> list[Run]:
    """Request the work of these runs again, so that its success settles their failures."""
    if isinstance(job, ExportJob):
        windows = sorted(set(map(window_of, runs)))
        return start_export(context, job, windows, "backfill" if windows[1:] else "adhoc")
    if isinstance(job, Gateway):
        # A TRUNCATE or a loss was confirmed for one run only.
        requests = {
            run.scope: dataclasses.replace(RefreshRequest.of(run), truncate=None, accept_loss=())
            for run in runs
        }
        return start_refresh(context, job, requests.values())
    raise UsageError("Only runs of existing export jobs and gateways can be started again.")


def started_notice(runs: Sequence[Run]) -> str:
    """Return the notice that tells a user which runs were requested."""
    return f"Requested {_numbers(runs)}."


def _numbers(runs: Sequence[Run]) -> str:
    return f"run {runs[0].id}" if len(runs) == 1 else f"{len(runs):,} runs"
