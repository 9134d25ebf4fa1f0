"""What one export job, gateway or importer adds to Dagster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import dagster as dg

from dds_pipelines.orchestration.bulk_events import Event
from dds_pipelines.runs.dagster_names import SERIAL_TAG, dagster_name
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.model import Run


@dataclass(frozen=True)
class Launch:
    """A request for one Dagster run, and the ledger runs that it will carry out."""

    runs: Sequence[Run]
    # It names its Dagster job. Run key and ledger tags are added later.
    request: dg.RunRequest


@dataclass(frozen=True)
class Wiring:
    """One job's Dagster definitions, with the functions that launch and show its runs."""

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
    # The source tables, files and inboxes that its assets read. Jobs may share them.
    upstream: Sequence[dg.AssetSpec] = ()

    @property
    def asset_keys(self) -> Iterator[dg.AssetKey | dg.AssetCheckKey]:
        """The keys of its assets and their checks."""
        for asset in self.definitions.assets or ():
            if isinstance(asset, dg.AssetsDefinition):
                yield from asset.asset_and_check_keys
            elif isinstance(asset, dg.AssetSpec):
                yield asset.key


def one_at_a_time(job: Job) -> dict[str, str]:
    """The tags of a Dagster job whose runs must not overlap."""
    return {SERIAL_TAG: dagster_name(job)}
