"""The Dagster code location."""

from functools import partial

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.defs.build import own_definitions
from dds_pipelines.orchestration.code_server import definitions_for_this_process, keep_reaping

keep_reaping()
defs = definitions_for_this_process(partial(own_definitions, ProjectFolder.find()))
