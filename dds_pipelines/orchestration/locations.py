"""How the web server and the daemon read the definitions from the code server."""

from typing import Any

from dagster._api import snapshot_repository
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
from dagster._serdes import deserialize_value
from dagster_shared.error import SerializableErrorInfo

from dds_pipelines.orchestration.patches import patch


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
