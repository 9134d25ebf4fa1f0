"""The Dagster code location."""

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.orchestration.on_demand import definitions_for_this_process
from dds_pipelines.orchestration.reaping import keep_reaping

keep_reaping()
defs = definitions_for_this_process(ProjectFolder.find())
