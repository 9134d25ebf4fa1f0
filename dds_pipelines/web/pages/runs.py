"""The list of runs, one run with its live log, and its file."""

from starlette.responses import FileResponse, Response

from dds_pipelines.core.errors import DdsError, UsageError
from dds_pipelines.runs.model import Run, State
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.rendering import HEADERS, link
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.run_access import RunAccess, find_runs, has_file, run_filters
from dds_pipelines.web.toolkit.starting import start_again, started_notice

routes = Routes()

_PAGE = 50
_MOST_LOG_LINES = 1000


@routes.add("GET", "/dds/runs", Role.USER)
def run_list(visit: Visit) -> Response:
    filters, runs = run_filters(visit), find_runs(visit, _PAGE + 1)
    older = link("runs", **filters, before=runs[_PAGE - 1].id) if len(runs) > _PAGE else None
    return visit.page("runs", runs=runs[:_PAGE], filters=filters, states=list(State), older=older)


@routes.add("GET", "/dds/runs/{number:int}", Role.USER)
def run_detail(visit: Visit, number: int) -> Response:
    access = RunAccess(visit, number)
    download, obstacle = None, ""
    try:
        download = access.file() if has_file(access.run) else None
    except DdsError as error:
        obstacle = str(error)
    log = access.log()
    response = visit.page(
        "run",
        run=access.run,
        access=access,
        attempts=visit.ledger.attempts(number),
        log=log[-_MOST_LOG_LINES:],
        left_out=max(len(log) - _MOST_LOG_LINES, 0),
        download=download,
        obstacle=obstacle,
    )
    if download and "download" in visit.query:
        response.headers["Refresh"] = f"0; url={link('runs', number, 'download')}"
    return response


@routes.add("POST", "/dds/runs/{number:int}/cancel", Role.USER)
def cancel_run(visit: Visit, number: int) -> Response:
    run = RunAccess(visit, number).cancel()
    too_late = run.state in (State.SUCCESS, State.FAILED)
    return visit.back(link("runs", number), "The run had already ended." if too_late else "")


@routes.add("POST", "/dds/runs/{number:int}/again", Role.USER)
def run_again(visit: Visit, number: int) -> Response:
    """With `earlier`, also the job's open failures before it."""
    access = RunAccess(visit, number)
    access.require_control()
    runs = start_again(visit, access.job, _with_earlier_failures(visit, access.run))
    return visit.back(link("runs", runs[0].id), started_notice(runs))


@routes.add("POST", "/dds/runs/{number:int}/acknowledge", Role.USER)
def acknowledge_run(visit: Visit, number: int) -> Response:
    access = RunAccess(visit, number)
    access.require_control()
    run = access.run
    if run.state is not State.FAILED:
        raise UsageError(f"Run {run.id} has not failed; its state is {run.state}.")
    ids = [failed.id for failed in _with_earlier_failures(visit, run)]
    visit.ledger.settle(ids, visit.now)
    visit.audit("acknowledge", access.subject, f"runs {', '.join(map(str, ids))}")
    return visit.back(link("runs", number), f"Acknowledged {len(ids)} failure(s).")


@routes.add("GET", "/dds/runs/{number:int}/download", Role.USER)
def download_file(visit: Visit, number: int) -> Response:
    access = RunAccess(visit, number)
    path = access.file().path
    if visit.request.method == "GET":
        visit.audit("download", access.subject, f"run {number}: {path.name}")
    return FileResponse(path, filename=path.name, headers=HEADERS)


def _with_earlier_failures(visit: Visit, run: Run) -> list[Run]:
    if not visit.field("earlier"):
        return [run]
    return [run, *visit.ledger.earlier_failures(run)]
