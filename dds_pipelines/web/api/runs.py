"""The HTTP API: start, follow and cancel runs."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import Field
from starlette.responses import Response

from dds_pipelines.config.model import Spec
from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.exports import backfill_windows
from dds_pipelines.gateways import Names, request_for
from dds_pipelines.runs.model import Run
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.ownership import export_job, find_job
from dds_pipelines.web.toolkit.rendering import json_response, link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.run_access import RunAccess, find_runs, has_file
from dds_pipelines.web.toolkit.starting import start_export, start_refresh

routes = Routes()
T = TypeVar("T", bound=Spec)

_MOST_RUNS = 1000


class ExportRequest(Spec):
    """The body of a request for one export."""

    start: str | None = Field(None, alias="from")
    end: str | None = Field(None, alias="to")


class BackfillRequest(Spec):
    """The body of a request for the windows of a range."""

    start: str = Field(alias="from")
    end: str = Field(alias="to")
    missing: bool = False


class RefreshBody(Spec):
    """The body of a request for a gateway's refresh."""

    tenants: Names = ()
    years: Names = ()
    datasets: Names = ()
    force: bool = False


@routes.add("POST", "/dds/api/exports/{name}/runs", Role.USER)
def api_start_export(context: RequestContext, name: str) -> Response:
    """Request an export of a range, or of a periodic job's last full window."""
    job = export_job(context, name)
    context.account.require_control(job.spec.author)
    asked = _body(context, ExportRequest)
    if asked.start is not None and asked.end is not None:
        window = job.read_range(asked.start, asked.end)
    elif asked.start is None and asked.end is None and job.is_periodic:
        window = job.calendar.last_full(context.now)
    else:
        raise UsageError('Give both "from" and "to". Only a periodic job can do without.')
    return _accepted(start_export(context, job, [window]))


@routes.add("POST", "/dds/api/exports/{name}/backfills", Role.USER)
def api_start_backfill(context: RequestContext, name: str) -> Response:
    """Request an export of each window in a range."""
    job = export_job(context, name)
    context.account.require_control(job.spec.author)
    asked = _body(context, BackfillRequest)
    windows = backfill_windows(job, job.read_range(asked.start, asked.end), context.now)
    return _accepted(start_export(context, job, windows, "backfill", only_missing=asked.missing))


@routes.add("POST", "/dds/api/gateways/{name}/runs", Role.ADMIN)
def api_start_refresh(context: RequestContext, name: str) -> Response:
    """Request a refresh of a gateway."""
    gateway, asked = find_job(context, "gateway", name), _body(context, RefreshBody)
    request = request_for(gateway, asked.tenants, asked.years, asked.datasets, asked.force)
    return _accepted(start_refresh(context, gateway, [request]))


@routes.add("GET", "/dds/api/runs", Role.USER)
def api_list_runs(context: RequestContext) -> Response:
    """List runs, newest first."""
    runs = find_runs(context, min(context.number("limit", 50), _MOST_RUNS))
    return json_response({"runs": list(map(_summary, runs))})


@routes.add("GET", "/dds/api/runs/{number:int}", Role.USER)
def api_show_run(context: RequestContext, number: int) -> Response:
    """Return one run with its result and its log."""
    return json_response(_details(RunAccess(context, number), context.number("after")))


@routes.add("POST", "/dds/api/runs/{number:int}/cancel", Role.USER)
def api_cancel_run(context: RequestContext, number: int) -> Response:
    """Cancel a run, and return its state."""
    return json_response(_summary(RunAccess(context, number).cancel()))


def _body(context: RequestContext, model: type[T]) -> T:
    try:
        document = json.loads(context.body or "{}")
        text = json.dumps(document, ensure_ascii=False).encode()
        if b"\\u0000" in text:
            raise ValueError("it holds a NUL character")
        # Each variable stands for itself.
        asked: T = validate(model, document, "The request", lambda name: f"${{{name}}}")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body is not valid JSON: {error}.") from None
    except InvalidConfig as error:
        raise UsageError(str(error)) from None
    return asked


def _accepted(runs: Sequence[Run]) -> Response:
    return json_response({"runs": list(map(_summary, runs))}, 202)


def _summary(run: Run) -> dict[str, Any]:
    """Return the fields of a run that every login may read."""
    return run.summary() | {
        "error": run.public_error,
        "warnings": len(run.warnings),
        "from": run.range_start,
        "to": run.range_end,
        "finished": run.finished_at is not None,
        "incomplete": bool(run.result.get("incomplete")),
        "url": link("api", "runs", run.id),
        "download": link("runs", run.id, "download") if has_file(run) else None,
    }


def _details(access: RunAccess, after: int) -> dict[str, Any]:
    result = dict(access.run.result) if access.run.result and access.shown.shows_results else {}
    # A path on the server is of no use to a caller.
    result.pop("file", None)
    return _summary(access.run) | {
        "error": access.shown.error,
        "warning_texts": access.shown.warnings,
        "result": result,
        "log": [vars(line) for line in access.log(after)],
    }
