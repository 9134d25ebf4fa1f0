"""Dagster's web server. The one module that leans on its private API."""

import dagster as dg
import uvicorn
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster_webserver.app import create_app_from_workspace_process_context

from dds_pipelines.config.home import Home
from dds_pipelines.orchestration.names import LOCATION
from dds_pipelines.orchestration.reloading import reload_on_change


def serve(home: Home, host: str, port: int, workspace: str) -> None:
    with dg.DagsterInstance.get() as instance:
        instance.optimize_for_webserver(
            statement_timeout=15_000, pool_recycle=3600, max_overflow=20
        )
        target = WorkspaceFileTarget(paths=[workspace])
        with WorkspaceProcessContext(instance, target, version=dg.__version__) as context:
            reload_on_change(home.root, lambda: context.reload_code_location(LOCATION))
            app = create_app_from_workspace_process_context(context)
            uvicorn.run(app, host=host, port=port, log_level="warning", timeout_graceful_shutdown=2)
