"""A run's process builds the definitions of its own job, however many the project has."""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg
from dagster._core.definitions.definitions_load_context import (
    DefinitionsLoadContext,
    DefinitionsLoadType,
)
from dagster._core.definitions.repository_definition import SINGLETON_REPOSITORY_NAME

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.orchestration.build import build_definitions


def definitions_for_this_process(
    project_folder: ProjectFolder,
) -> dg.Definitions | dg.RepositoryDefinition:
    if DefinitionsLoadContext.get().load_type is DefinitionsLoadType.INITIALIZATION:
        return build_definitions(project_folder)
    return dg.RepositoryDefinition(SINGLETON_REPOSITORY_NAME, repository_data=_Jobs(project_folder))


class _Jobs(dg.RepositoryData):
    def __init__(self, project_folder: ProjectFolder) -> None:
        self._project_folder = project_folder

    def get_job(self, job_name: str) -> dg.JobDefinition:
        return build_definitions(self._project_folder, for_job=job_name).resolve_job_def(job_name)

    def get_all_jobs(self) -> Sequence[dg.JobDefinition]:
        return build_definitions(self._project_folder).resolve_all_job_defs()

    def get_top_level_resources(self) -> Mapping[str, Any]:
        return {}

    def get_env_vars_by_top_level_resource(self) -> Mapping[str, Any]:
        return {}
