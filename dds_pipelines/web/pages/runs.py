"""The list of runs, one run with its live log, and its file."""

from pathlib import Path

from starlette.responses import FileResponse, Response

from dds_pipelines.core.errors import DdsError, UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.exports import ExportJob
from dds_pipelines.gateways import Gateway, changes_of
from dds_pipelines.runs.model import Run, State
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.rendering import HEADERS, link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.run_access import (
    RunAccess,
    download_check,
    find_runs,
    has_file,
    run_filters,
)
from dds_pipelines.web.toolkit.starting import start_again, started_notice

routes = Routes()

_PAGE = 50
_MOST_LOG_LINES = 1000
_FIRST_CHANGES, _MOST_CHANGES = 100, 10_000


@routes.add("GET", "/dds/runs", Role.USER)
def run_list(context: RequestContext) -> Response:
    """List runs, newest first."""
    filters, runs = run_filters(context), find_runs(context, _PAGE + 1)
    older = link("runs", **filters, before=runs[_PAGE - 1].id) if len(runs) > _PAGE else None
    values = {"filters": filters, "states": list(State), "is_offered": download_check(context)}
    return context.page("runs", runs=runs[:_PAGE], older=older, **values)


@routes.add("GET", "/dds/runs/{number:int}", Role.USER)
def run_detail(context: RequestContext, number: int) -> Response:
    """Show one run with its attempts and its log."""
    access = RunAccess(context, number)
    download, obstacle = None, ""
    try:
        download = access.file() if has_file(access.run) else None
    except DdsError as error:
        obstacle = str(error)
    log = access.log()
    shown = log if "all" in context.query else log[-_MOST_LOG_LINES:]
    response = context.page(
        "run",
        run=access.run,
        access=access,
        attempts=context.ledger.attempts(number),
        zone=access.job.zone if isinstance(access.job, ExportJob) else context.zone,
        log=shown,
        left_out=len(log) - len(shown),
        download=download,
        obstacle=obstacle,
        has_report=context.account.is_admin and _report_of(access) is not None,
        **_changes(context, access),
    )
    if download and "download" in context.query:
        response.headers["Refresh"] = f"0; url={link('runs', number, 'download')}"
    return response


@routes.add("POST", "/dds/runs/{number:int}/cancel", Role.USER)
def cancel_run(context: RequestContext, number: int) -> Response:
    """Cancel a run."""
    run = RunAccess(context, number).cancel()
    too_late = run.state in (State.SUCCESS, State.FAILED)
    return context.back(link("runs", number), "The run had already ended." if too_late else "")


@routes.add("POST", "/dds/runs/{number:int}/again", Role.USER)
def run_again(context: RequestContext, number: int) -> Response:
    """Request a run's work again. With `earlier`, also that of the open failures before it."""
    access = RunAccess(context, number)
    access.require_control()
    runs = start_again(context, access.job, _with_earlier_failures(context, access.run))
    return context.back(link("runs", runs[0].id), started_notice(runs))


@routes.add("POST", "/dds/runs/{number:int}/acknowledge", Role.USER)
def acknowledge_run(context: RequestContext, number: int) -> Response:
    """Accept a failure, so that it no longer counts against its job's health."""
    access = RunAccess(context, number)
    access.require_control()
    run = access.run
    if run.state is not State.FAILED:
        raise UsageError(f"Run {run.id} has not failed; its state is {run.state}.")
    ids = [failed.id for failed in _with_earlier_failures(context, run)]
    context.ledger.settle(ids, context.now)
    context.audit("acknowledge", access.subject, f"runs {', '.join(map(str, ids))}")
    return context.back(link("runs", number), f"Acknowledged {counted(len(ids), 'failure')}.")


@routes.add("GET", "/dds/runs/{number:int}/download", Role.USER)
def download_file(context: RequestContext, number: int) -> Response:
    """Send the file that a run exported."""
    access = RunAccess(context, number)
    with context.auditing_refusal("download", f"{access.subject}, run {number}"):
        path = access.file().path
    if context.request.method == "GET":
        context.audit("download", access.subject, f"run {number}: {path.name}")
    return FileResponse(path, filename=path.name, headers=HEADERS)


@routes.add("GET", "/dds/runs/{number:int}/report", Role.ADMIN)
def download_report(context: RequestContext, number: int) -> Response:
    """Send a verification's report."""
    access = RunAccess(context, number)
    if access.job is None or (path := _report_of(access)) is None:
        raise NotFound(f"Run {number} has no report, or no longer.")
    name = f"verify-{access.job.name}-{number}.html"
    if context.request.method == "GET":
        context.audit("download", access.subject, f"run {number}: {name}")
    return FileResponse(path, filename=name, headers=HEADERS)


def _report_of(access: RunAccess) -> Path | None:
    if not (isinstance(access.job, Gateway) and access.run.parameters.get("verify")):
        return None
    path = access.job.report_file(access.run.id)
    return path if path.exists() else None


def _changes(context: RequestContext, access: RunAccess) -> dict[str, object]:
    """What a refresh has written. Every login may read the counts, and admins the keys."""
    run, gateway = access.run, access.job
    if not (isinstance(gateway, Gateway) and run.finished_at) or run.parameters.get("verify"):
        return {"changes": None}
    most = _MOST_CHANGES if "all" in context.query else _FIRST_CHANGES
    try:
        changes = changes_of(gateway, run.id)
        rows = list(changes.rows(most + 1)) if context.account.is_admin else []
    except DdsError:
        return {"changes": None, "is_target_silent": True}
    return {"changes": changes, "changed_rows": rows, "most_changes": most}


def _with_earlier_failures(context: RequestContext, run: Run) -> list[Run]:
    if not context.field("earlier"):
        return [run]
    return [run, *context.ledger.earlier_failures(run)]
