"""Dagster's home folder under var/, as the platform and its workers use it."""

import os
from importlib.util import find_spec

import yaml

from dds_pipelines.config.documents import read_document, read_text
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import UsageError
from dds_pipelines.core.secrets import remember_passwords_in
from dds_pipelines.operations.scaffold import STARTER

_CELERY_LAUNCHER = {"module": "dds_pipelines.orchestration.celery", "class": "WorkerLauncher"}


def dagster_environment(project_folder: ProjectFolder) -> dict[str, str]:
    """The environment variables for the project's Dagster processes."""
    return os.environ | {
        "DDS_PROJECT": str(project_folder.root),
        "DAGSTER_HOME": str(project_folder.private_folder("dagster")),
        "PYTHONUNBUFFERED": "1",
    }


def broker_url(project_folder: ProjectFolder) -> str | None:
    """The checked value of DDS_BROKER_URL, or None if runs stay on this machine."""
    if not (url := project_folder.variable("DDS_BROKER_URL")):
        return None
    remember_passwords_in(url)
    if not url.startswith(("redis://", "rediss://")):
        raise UsageError("DDS_BROKER_URL must start with redis:// or rediss://, or be unset.")
    if not find_spec("dagster_celery"):
        raise UsageError("DDS_BROKER_URL needs the install extra `celery`.")
    if project_folder.cluster:
        raise UsageError("Workers share one database server. Name it in DDS_DATABASE_URL.")
    return url


def write_instance_settings(project_folder: ProjectFolder) -> None:
    """Copy dagster.yaml into Dagster's home, adding the workers' launcher if there is a broker."""
    path = project_folder.root / "dagster.yaml"
    if not path.exists():
        path = STARTER / "dagster.yaml"
    # For its messages: it names the line of a fault.
    read_document(path, "dagster.yaml")
    settings = yaml.safe_load(read_text(path, "dagster.yaml")) or {}
    if broker_url(project_folder):
        settings["run_launcher"] = _CELERY_LAUNCHER
    draft = project_folder.private_folder("dagster") / f".dagster.{os.getpid()}.yaml"
    draft.write_text(yaml.safe_dump(settings))
    draft.replace(draft.with_name("dagster.yaml"))


def prepare_worker(project_folder: ProjectFolder) -> None:
    """Set this process up as a worker. It needs DDS_BROKER_URL."""
    if not broker_url(project_folder):
        raise UsageError("Set DDS_BROKER_URL=redis://HOST:6379/0, for `dds up` and each worker.")
    write_instance_settings(project_folder)
    os.environ.update(dagster_environment(project_folder))
