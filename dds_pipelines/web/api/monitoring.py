"""What monitoring systems ask, without a login: names and states, and nothing else."""

from starlette.responses import PlainTextResponse, Response

from dds_pipelines.core.errors import UsageError
from dds_pipelines.health.rules import assess
from dds_pipelines.importers import importer_status
from dds_pipelines.web.toolkit.rendering import HEADERS, json_response
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()


@routes.add("GET", "/system/health", None)
def system_health(context: RequestContext) -> Response:
    """Answer 200 if the platform and its flagged jobs are healthy, or else 503."""
    health = assess(context.project, context.now)
    code = 200 if health.is_healthy else 503
    parts = {"database": health.database_up, "daemon": health.daemon_up}
    jobs = [(job.flow, job.name, job.level.name.lower()) for job in health.jobs if job.flagged]
    asked = context.query.get("format") or context.request.headers.get("accept", "")
    if "json" in asked:
        listed = [{"flow": flow, "name": name, "state": state} for flow, name, state in jobs]
        return json_response({"healthy": health.is_healthy, **parts, "jobs": listed}, code)
    lines = ["OK" if health.is_healthy else "UNHEALTHY"]
    lines += [f"{part}: {'up' if is_up else 'down'}" for part, is_up in parts.items()]
    lines += [f"{flow} {name}: {state}" for flow, name, state in jobs]
    return PlainTextResponse("\n".join(lines) + "\n", code, HEADERS)


@routes.add("GET", "/{name}/status", None)
def plain_status(context: RequestContext, name: str) -> Response:
    """Answer with an importer's status as plain text."""
    try:
        found = importer_status(context.site.project_folder, name, context.now)
    except UsageError:
        # Not a redirect to the login, whose 200 a monitor would take for good news.
        return PlainTextResponse("There is no such importer.\n", 404, HEADERS)
    return PlainTextResponse(found.text + "\n", found.http_code, HEADERS)
