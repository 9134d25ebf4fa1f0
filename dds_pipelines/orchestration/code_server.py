"""Changes to Dagster's code server, to its clients, and to the processes of its runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import dagster as dg
from dagster._api import snapshot_repository
from dagster._core.definitions.definitions_load_context import (
    DefinitionsLoadContext,
    DefinitionsLoadType,
)
from dagster._core.definitions.repository_definition import SINGLETON_REPOSITORY_NAME
from dagster._core.errors import DagsterUserCodeProcessError
from dagster._core.remote_origin import RemoteRepositoryOrigin
from dagster._core.remote_representation.code_location import GrpcServerCodeLocation
from dagster._core.remote_representation.external_data import (
    JobDataSnap,
    JobRefSnap,
    RepositoryErrorSnap,
    RepositorySnap,
)
from dagster._grpc.client import DagsterGrpcClient
from dagster._grpc.server import DagsterApiServer
from dagster._serdes import deserialize_value
from dagster_shared.error import SerializableErrorInfo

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


def fetch_jobs_on_demand() -> None:
    """Fetch a job's snapshot when it is needed. Dagster fetches all at once.

    With 500 exports, that makes `dds up` take 29 s instead of 9 to 14 s.
    """
    patch(snapshot_repository, "sync_get_external_repositories_data_grpc", _repositories)
    patch(GrpcServerCodeLocation, "_job_ref_to_snap", _job)


def _repositories(
    client: DagsterGrpcClient, location: GrpcServerCodeLocation, defer_snapshots: bool
) -> dict[str, tuple[RepositorySnap, dict[str, Any]]]:
    found: dict[str, tuple[RepositorySnap, dict[str, Any]]] = {}
    for name in location.repository_names:
        origin = RemoteRepositoryOrigin(location.origin, name)
        answer = client.external_repository(origin, defer_snapshots=defer_snapshots)
        snapshot = deserialize_value(answer, (RepositorySnap, RepositoryErrorSnap))
        if isinstance(snapshot, RepositoryErrorSnap):
            raise DagsterUserCodeProcessError.from_error_info(snapshot.error)  # type: ignore[no-untyped-call]
        found[name] = snapshot, {}
    return found


def _job(location: GrpcServerCodeLocation, repository: str, job: JobRefSnap) -> JobDataSnap:
    origin = RemoteRepositoryOrigin(location.origin, repository)
    answer = location.client.external_job(origin, job.name)
    if answer.serialized_error:
        error = deserialize_value(answer.serialized_error, SerializableErrorInfo)
        raise DagsterUserCodeProcessError.from_error_info(error)  # type: ignore[no-untyped-call]
    return deserialize_value(answer.serialized_job_data, JobDataSnap)
