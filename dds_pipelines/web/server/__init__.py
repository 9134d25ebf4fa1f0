"""Serves Dagster's UI behind our login. Only this package leans on its web server's private API."""

import dagster as dg
import uvicorn
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from starlette.applications import Starlette
from starlette.exceptions import HTTPException

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.orchestration.locations import fetch_jobs_on_demand
from dds_pipelines.orchestration.names import LOCATION
from dds_pipelines.orchestration.reloading import reload_on_change
from dds_pipelines.orchestration.storage import use_pool
from dds_pipelines.web.app import create_app, http_error
from dds_pipelines.web.server.webserver import GuardedWebserver
from dds_pipelines.web.toolkit.site import Site


def guarded_app(site: Site, workspace: WorkspaceProcessContext) -> Starlette:
    handlers = {HTTPException: http_error}
    dagster = GuardedWebserver(workspace, site).create_asgi_app(exception_handlers=handlers)
    return create_app(site, dagster)


def serve(project_folder: ProjectFolder, host: str, port: int, workspace: str) -> None:
    fetch_jobs_on_demand()
    with dg.DagsterInstance.get() as instance:
        use_pool(instance, statement_timeout_ms=15_000)
        target = WorkspaceFileTarget(paths=[workspace])
        with WorkspaceProcessContext(instance, target, version=dg.__version__) as context:
            reload_on_change(project_folder.root, lambda: context.reload_code_location(LOCATION))
            app = guarded_app(Site(project_folder.root), context)
            uvicorn.run(app, host=host, port=port, log_level="warning", timeout_graceful_shutdown=2)
