import dagster as dg
import pytest

from dds_pipelines.orchestration.instance import dagster_environment, write_instance_settings


def dagster_instance(project, monkeypatch):
    for name, value in dagster_environment(project.home).items():
        monkeypatch.setenv(name, value)
    write_instance_settings(project.home)
    return dg.DagsterInstance.get()


@pytest.fixture
def instance(project, monkeypatch):
    with dagster_instance(project, monkeypatch) as instance:
        yield instance
