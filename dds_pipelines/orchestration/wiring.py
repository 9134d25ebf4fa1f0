"""What one export job, gateway or importer adds to Dagster."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import dagster as dg

from dds_pipelines.orchestration.names import FLOW_TAG, JOB_TAG, SERIAL_TAG, slug
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.model import Run

Event: TypeAlias = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


@dataclass(frozen=True)
class Launch:
    runs: Sequence[Run]
    # It names its Dagster job. Run key and ledger tags are added later.
    request: dg.RunRequest


@dataclass(frozen=True)
class Wiring:
    job: Job
    # Assets, checks, jobs and any further sensors. Schedules are made from `job.schedules`.
    definitions: dg.Definitions
    # The Dagster job that scheduled or sensed work runs in; one of `definitions.jobs`.
    main_job: str
    # How to start waiting ledger runs that belong together.
    launches: Callable[[Sequence[Run], dg.DagsterInstance], Iterable[Launch]]
    # What Dagster shows of a run whose attempt has ended, always in the same order.
    events: Callable[[Run, dg.DagsterInstance], Iterable[Event]]
    # If set, a sensor with this suffix calls `claim_due` every few seconds.
    sensor: str | None = None


def job_tags(job: Job, *, serial: bool) -> dict[str, str]:
    """For every Dagster job of ours."""
    tags = {FLOW_TAG: job.flow, JOB_TAG: slug(job.name)}
    return tags | {SERIAL_TAG: f"{job.flow}_{slug(job.name)}"} if serial else tags
