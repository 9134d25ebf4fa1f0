import dagster as dg
import pytest
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteJobOrigin,
    RemoteRepositoryOrigin,
)

from dds_pipelines.defs.build import own_definitions
from dds_pipelines.operations.dagster_home import dagster_environment, write_instance_settings
from dds_pipelines.runs.dagster_names import LOCATION


def dagster_instance(project, monkeypatch):
    for name, value in dagster_environment(project.project_folder).items():
        monkeypatch.setenv(name, value)
    write_instance_settings(project.project_folder)
    return dg.DagsterInstance.get()


@pytest.fixture
def instance(project, monkeypatch):
    with dagster_instance(project, monkeypatch) as instance:
        yield instance


def repository_at(location=LOCATION):
    return RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(location), "__repository__")


def run_of(job="gateway_erp", location=LOCATION, **details):
    """A Dagster run as the UI or the daemon would create it."""
    origin = RemoteJobOrigin(repository_at(location), job)
    return dg.DagsterRun(job, remote_job_origin=origin, **details)


def evaluate(project, instance, sensor):
    """One tick of the sensor. Returns its run requests."""
    repository = own_definitions(project.project_folder).get_repository_def()
    context = dg.build_sensor_context(instance=instance, repository_def=repository)
    return repository.get_sensor_def(sensor).evaluate_tick(context).run_requests
