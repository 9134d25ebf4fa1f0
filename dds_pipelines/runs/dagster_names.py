"""Names that Dagster accepts, and the tags by which runs are recognised."""

import hashlib
import keyword
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import UsageError
from dds_pipelines.runs.flow import Job

LOCATION = "dds_pipelines"
DISPATCH_SENSOR = "dds_dispatch"
# The sensors without which the platform leaves work undone.
PLATFORM_SENSORS = {DISPATCH_SENSOR, "dds_history", "dds_late_data", "dds_upkeep"}
# Runs that start from an asset's page all have this job, whatever they select.
ANY_ASSETS = "__ASSET_JOB"

LAUNCH_TAG = "dds/launch"
# The queue lets one run at a time hold each value of this tag (dagster.yaml).
SERIAL_TAG = "dds/serial"
# Who launched a run from Dagster's UI. The web server sets it.
USER_TAG = "dds/user"

# By the first part of the asset's key.
PARTITIONED_CHECKS = {"gateways": "matches_source", "exports": "complete"}

# The key prefix of each project that `build_definitions` has loaded, by its folder.
_guests: dict[Path, tuple[str, ...]] = {}
_PLAIN = re.compile(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*")


def slug(name: str) -> str:
    """A Dagster name. It depends on `name` alone, so it is the same in every load.

    Hyphens become underscores. Any other change adds a hash, so that `Betrag €` and `Betrag $`
    stay apart.
    """
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    if _PLAIN.fullmatch(name) and not keyword.iskeyword(plain):
        return plain
    return f"{plain}_{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("_")


def register_guest(project_folder: ProjectFolder, key_prefix: Sequence[str]) -> None:
    """Note that this process shows a project in a deployment that is not ours, under a prefix."""
    prefix = tuple(map(slug, key_prefix))
    if "DDS_DATABASE_URL" in os.environ and _guests.keys() - {project_folder.root}:
        raise UsageError(
            "Two projects would share one database, since DDS_DATABASE_URL is set for the process. "
            "Set it in each project's .env instead."
        )
    if _guests.setdefault(project_folder.root, prefix) != prefix:
        raise UsageError(f"{project_folder.root} is loaded twice, with different key prefixes.")


def is_guest(project_folder: ProjectFolder) -> bool:
    """Whether the project's runs are in a deployment that is not ours."""
    return project_folder.root in _guests


def prefixed_key(project_folder: ProjectFolder, *path: str) -> tuple[str, ...]:
    """The key of one of the project's assets."""
    return *_guests.get(project_folder.root, ()), *path


def prefixed(project_folder: ProjectFolder, name: str) -> str:
    """The name of one of the project's jobs, ops, sensors or groups."""
    return "_".join(prefixed_key(project_folder, name))


def dagster_name(job: Job, suffix: str = "", *, by_id: bool = False) -> str:
    """The name of a job, op, schedule or sensor. No slug holds `__`, so suffixes cannot clash."""
    name = prefixed(job.project_folder, f"{job.flow}_{slug(job.id if by_id else job.name)}")
    return name + (f"__{slug(suffix)}" if suffix else "")


def asset_prefix(job: Job) -> tuple[str, ...]:
    """How the keys of the job's assets begin. A gateway's outlast a rename, like its partitions."""
    name = slug(job.id if job.flow == "gateway" else job.name)
    return prefixed_key(job.project_folder, f"{job.flow}s", name)


def stem(name: str) -> str:
    """A `dagster_name` without its suffix: the same for all that belongs to one job."""
    return name.partition("__")[0]
