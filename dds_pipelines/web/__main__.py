import sys

from dds_pipelines.config.project_folder import Home
from dds_pipelines.web.server import serve

host, port, workspace = sys.argv[1:]
serve(Home.find(), host, int(port), workspace)
