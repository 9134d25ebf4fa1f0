"""The web process: our pages, and Dagster's UI behind our login."""

import sys

import uvicorn

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.orchestration.webserver import guarded_app, open_workspace
from dds_pipelines.runs.dagster_names import LOCATION
from dds_pipelines.server.reloading import reload_on_change
from dds_pipelines.web.toolkit.site import Site


def serve(project_folder: ProjectFolder, host: str, port: int, workspace_file: str) -> None:
    """Answer requests until the process is interrupted."""
    with open_workspace(workspace_file) as workspace:
        reload_on_change(project_folder.root, lambda: workspace.reload_code_location(LOCATION))
        app = guarded_app(Site(project_folder.root), workspace)
        uvicorn.run(app, host=host, port=port, log_level="warning", timeout_graceful_shutdown=2)


if __name__ == "__main__":
    serve(ProjectFolder.find(), sys.argv[1], int(sys.argv[2]), sys.argv[3])
