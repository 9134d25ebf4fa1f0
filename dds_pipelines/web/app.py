"""Puts our routes in front of Dagster's, and the login in front of all but a few."""

from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Router
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from dds_pipelines.web.access.gate import LoginGate, SameOrigin
from dds_pipelines.web.api import metrics, monitoring
from dds_pipelines.web.api import runs as api
from dds_pipelines.web.pages import (
    account,
    blocks,
    catalogue,
    gateways,
    health,
    importers,
    job_form,
    jobs,
    login,
    preview,
    runs,
    templates,
    users,
)
from dds_pipelines.web.toolkit.rendering import STATIC, error_response
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.site import Site

_ACCESS = (login, account, users)
_FLOWS = (health, runs, jobs, job_form, preview, catalogue, blocks, templates, gateways, importers)
ROUTES: Sequence[Routes] = [
    module.routes for module in (*_ACCESS, *_FLOWS, api, metrics, monitoring)
]


def create_app(site: Site, dagster: ASGIApp) -> Starlette:
    """Build the web application: our routes, Dagster's UI, and the login gate."""
    ours = Router([route for routes in ROUTES for route in routes.private])

    async def private(scope: Scope, receive: Receive, send: Send) -> None:
        # Dagster answers any path with its UI, so ours must not fall through to it.
        is_ours = f"{scope['path']}/".startswith("/dds/")
        await (ours if is_ours else dagster)(scope, receive, send)

    app = Starlette(
        routes=[
            Mount("/dds/static", StaticFiles(directory=STATIC)),
            *(route for routes in ROUTES for route in routes.public),
            Mount("", LoginGate(private, site)),
        ],
        middleware=[Middleware(SameOrigin, site=site)],
        exception_handlers={HTTPException: http_error, Exception: _fault},
    )
    app.state.site = site
    return app


def http_error(request: Request, error: Any) -> Response:
    """Answer an HTTP error, such as a 404, with our own page or JSON."""
    reason = "There is nothing at this address." if error.status_code == 404 else error.detail
    response = error_response(request, error.status_code, reason)
    response.headers.update(error.headers or {})
    return response


def _fault(request: Request, error: Exception) -> Response:
    reason = "This is a fault in the platform. The server's operator finds it in web.log."
    return error_response(request, 500, reason)
