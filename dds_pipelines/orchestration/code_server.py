"""Changes to Dagster's code server, and to the processes that it starts for runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import dagster as dg
from dagster._core.definitions.definitions_load_context import (
    DefinitionsLoadContext,
    DefinitionsLoadType,
)
from dagster._core.definitions.repository_definition import SINGLETON_REPOSITORY_NAME
from dagster._grpc.server import DagsterApiServer

from dds_pipelines.orchestration.patches import original, overrides, patch

# Builds what the Dagster job of that name needs, or everything if the name is empty.
Builder: TypeAlias = Callable[[str], dg.Definitions]

_reap = original(DagsterApiServer, "_check_for_orphaned_runs")


def keep_reaping() -> None:
    """Keep the thread that clears up after runs alive through a database error.

    Without that thread, each later run keeps its file handles, and the server outlives a reload.
    """

    def reap(server: DagsterApiServer) -> None:
        # It is called again within a second.
        with suppress(Exception):
            _reap(server)

    patch(DagsterApiServer, "_check_for_orphaned_runs", reap)


def definitions_for_this_process(build: Builder) -> dg.Definitions | dg.RepositoryDefinition:
    """All definitions for the code server. A run's process builds only those of its own job."""
    if DefinitionsLoadContext.get().load_type is DefinitionsLoadType.INITIALIZATION:
        return build("")
    return dg.RepositoryDefinition(SINGLETON_REPOSITORY_NAME, repository_data=_Jobs(build))


@overrides()
class _Jobs(dg.RepositoryData):
    def __init__(self, build: Builder) -> None:
        self._build = build

    def get_job(self, job_name: str) -> dg.JobDefinition:
        return self._build(job_name).resolve_job_def(job_name)

    def get_all_jobs(self) -> Sequence[dg.JobDefinition]:
        return self._build("").resolve_all_job_defs()

    def get_top_level_resources(self) -> Mapping[str, Any]:
        return {}

    def get_env_vars_by_top_level_resource(self) -> Mapping[str, Any]:
        return {}
