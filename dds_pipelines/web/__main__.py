import sys

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.web.server import serve

host, port, workspace = sys.argv[1:]
serve(ProjectFolder.find(), host, int(port), workspace)
