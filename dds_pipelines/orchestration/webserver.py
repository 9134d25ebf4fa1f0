"""Dagster's web server, told who is asking."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import dagster as dg
from dagster._core.workspace.context import WorkspaceProcessContext, WorkspaceRequestContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster._core.workspace.permissions import PermissionResult, Permissions
from dagster_webserver.webserver import DagsterWebserver
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route

from dds_pipelines.orchestration.code_server import fetch_jobs_on_demand
from dds_pipelines.orchestration.gate import guard_schema
from dds_pipelines.orchestration.gate_caller import Caller
from dds_pipelines.orchestration.patches import overrides, require_among
from dds_pipelines.orchestration.storage import use_pool
from dds_pipelines.web.app import create_app, http_error
from dds_pipelines.web.toolkit.rendering import error_response
from dds_pipelines.web.toolkit.site import Site

_AUTHORS_MAY = (
    Permissions.LAUNCH_PIPELINE_EXECUTION,
    Permissions.LAUNCH_PIPELINE_REEXECUTION,
    Permissions.TERMINATE_PIPELINE_EXECUTION,
    Permissions.LAUNCH_PARTITION_BACKFILL,
    Permissions.CANCEL_PARTITION_BACKFILL,
    Permissions.START_SCHEDULE,
    Permissions.STOP_RUNNING_SCHEDULE,
)
# They read files on the server, and nothing of ours has notebooks or captured logs.
_DROPPED = ("/notebook", "/dagit/notebook", "/logs/{path:path}")
# In the free part of Dagster's side bar, and narrow enough for when that is collapsed.
_WAY_BACK = """<a href="/dds/" title="Health, jobs and logout of {email}" style="position: fixed;
left: 8px; bottom: 196px; z-index: 10; padding: 6px 8px; border-radius: 8px; color: #fff;
background: #1f5f8b; font: 600 13px Arial, sans-serif; text-decoration: none">← dds</a>
<script src="/dds/static/session.js" nonce="{nonce}"></script></body>"""


@contextmanager
def open_workspace(workspace_file: str) -> Iterator[WorkspaceProcessContext]:
    """Open Dagster's instance and the code locations that the file names."""
    fetch_jobs_on_demand()
    with dg.DagsterInstance.get() as instance:
        use_pool(instance, statement_timeout_ms=15_000)
        target = WorkspaceFileTarget(paths=[workspace_file])
        with WorkspaceProcessContext(instance, target, version=dg.__version__) as workspace:
            yield workspace


def guarded_app(site: Site, workspace: WorkspaceProcessContext) -> Starlette:
    """The ASGI app that serves our pages and Dagster's UI, both behind the login."""
    handlers = {HTTPException: http_error}
    dagster = GuardedWebserver(workspace, site).create_asgi_app(exception_handlers=handlers)
    return create_app(site, dagster)


@overrides()
class CallerContext(WorkspaceRequestContext):
    """A request context that makes Dagster's own checks and buttons follow our rights."""

    def __init__(self, process: WorkspaceProcessContext, site: Site, request: HTTPConnection):
        super().__init__(
            process.instance,
            process.get_current_workspace(),
            process,
            process.version,
            request,
            read_only=not request.user.is_admin,
        )
        self.caller = Caller(site, request, self)

    @property
    def show_instance_config(self) -> bool:
        return self.caller.account.is_admin

    def viewer_has_any_owner_definition_permissions(self) -> bool:
        return True

    def get_owners_for_selector(self, selector: Any) -> Sequence[str]:
        # From config/ and not from the definitions, which lag behind a change of author.
        author = self.caller.author_of(self.caller.name_of(selector))
        return [author] if author else []

    def permissions_for_owner(self, *, owner: str) -> Mapping[str, PermissionResult]:
        granted = _AUTHORS_MAY if owner == self.caller.account.email else ()
        return dict.fromkeys(granted, PermissionResult(True, None))


@overrides(but=["_for_admins"])
class GuardedWebserver(DagsterWebserver[WorkspaceProcessContext, CallerContext]):
    """Dagster's web server with our rights. It needs `request.user`, which the login sets."""

    def __init__(self, process: WorkspaceProcessContext, site: Site) -> None:
        self._site = site
        super().__init__(process)

    def _make_request_context(self, conn: HTTPConnection) -> CallerContext:
        return CallerContext(self._process_context, self._site, conn)

    def build_graphql_schema(self) -> Any:
        schema = super().build_graphql_schema()
        guard_schema(schema.graphql_schema)
        return schema

    def build_routes(self) -> list[BaseRoute]:
        routes, dagsters = [], super().build_routes()  # type: ignore[no-untyped-call]
        # Under another path, a dropped route would be open to every login.
        require_among([route.path for route in dagsters], _DROPPED, "its web server's routes")
        for route in dagsters:
            if route.path in _DROPPED:
                continue
            changes = "POST" in (getattr(route, "methods", None) or ())
            routes.append(
                self._for_admins(route) if changes and route.path != "/graphql" else route
            )
        return routes

    async def graphql_http_endpoint(self, request: Request) -> Response:
        # Dagster would carry out a mutation by GET, which any link can send.
        if request.method != "POST":
            raise HTTPException(405, "Send GraphQL by POST.", {"Allow": "POST"})
        if (await request.body()).lstrip().startswith(b"["):
            raise HTTPException(400, "Send one GraphQL request at a time, not a list.")
        answer: Response = await super().graphql_http_endpoint(request)
        return answer

    def index_html_endpoint(self, request: Request) -> Response:
        page = super().index_html_endpoint(request)
        nonce = page.headers["content-security-policy"].partition("'nonce-")[2].partition("'")[0]
        link = _WAY_BACK.format(email=escape(request.user.email), nonce=nonce)
        headers = {key: value for key, value in page.headers.items() if key != "content-length"}
        headers["X-Frame-Options"] = "DENY"
        return HTMLResponse(page.body.replace(b"</body>", link.encode()), headers=headers)

    def _for_admins(self, route: Route) -> Route:
        async def endpoint(request: Request) -> Response:
            if not request.user.is_admin:
                return error_response(request, 403, "This is for admins.")
            caller = self._make_request_context(request).caller
            await run_in_threadpool(caller.audit, "report", request.scope["path"])
            answer: Response = await route.endpoint(request)
            return answer

        return Route(route.path, endpoint, methods=["POST"])
