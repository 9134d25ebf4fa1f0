"""Names that Dagster accepts, and the tags by which runs are recognised."""

import hashlib
import keyword
import re

from dds_pipelines.runs.flow import Job

LOCATION = "dds_pipelines"
DISPATCH_SENSOR = "dds_dispatch"
# The other sensors without which the platform leaves work undone.
PLATFORM_SENSORS = {"dds_history", "dds_late_data", "dds_upkeep"}
# Runs that start from an asset's page all have this job, whatever they select.
ANY_ASSETS = "__ASSET_JOB"

LAUNCH_TAG = "dds/launch"
# The queue lets one run at a time hold each value of this tag (dagster.yaml).
SERIAL_TAG = "dds/serial"
# Who launched a run from Dagster's UI. The web server sets it.
USER_TAG = "dds/user"

# By the first part of the asset's key.
PARTITIONED_CHECKS = {"gateways": "matches_source", "exports": "complete"}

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


def dagster_name(flow: str, job: str, suffix: str = "") -> str:
    """The name of a job, op, schedule or sensor. No slug holds `__`, so suffixes cannot clash."""
    return f"{flow}_{slug(job)}" + (f"__{slug(suffix)}" if suffix else "")


def asset_prefix(job: Job) -> tuple[str, str]:
    """How the keys of the job's assets begin. A gateway's outlast a rename, like its partitions."""
    return f"{job.flow}s", slug(job.id if job.flow == "gateway" else job.name)


def stem(name: str) -> str:
    """A `dagster_name` without its suffix: the same for all that belongs to one job."""
    return name.partition("__")[0]
