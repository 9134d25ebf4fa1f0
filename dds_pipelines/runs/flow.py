"""What a flow offers to the project, the health rules and the orchestration."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum
from typing import Any, Protocol

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import Problem
from dds_pipelines.runs.ledger import Ledger

# How long due work may wait for its start, behind others, before that counts against its job.
LONGEST_WAIT = timedelta(hours=1)


class Level(IntEnum):
    """How bad a concern is. Higher is worse."""

    INACTIVE = 0
    OK = 1
    WARNING = 2
    OVERDUE = 3
    FAILED = 4


@dataclass(frozen=True)
class Concern:
    """A finding about a job's health, and what to do about it."""

    level: Level
    # The reason and the next step are shown to every login, so they quote no data.
    reason: str
    next_step: str = ""
    run_ids: Sequence[int] = ()
    # What only admins and the command line may read, since it may quote data.
    detail: str = ""
    # The path of the page on which the next step is taken, unless that is the job's own.
    page: str = ""


@dataclass(frozen=True)
class Schedule:
    """A cron schedule on which a job's due work is claimed."""

    name: str
    # When to call `claim_due`. It may tick too often or miss a tick: the sensor asks as well.
    cron: str
    timezone: str


class Job(Protocol):
    """One export job, gateway or importer whose config is valid."""

    @property
    def project_folder(self) -> ProjectFolder:
        """The project that it belongs to."""

    @property
    def flow(self) -> str:
        """The name of its flow, such as "export"."""

    @property
    def name(self) -> str:
        """Its name in the config."""

    @property
    def id(self) -> str:
        """Its name in the ledger, which can outlast a change of `name`."""

    @property
    def health_check(self) -> bool:
        """Whether its failure makes /system/health answer 503."""

    @property
    def schedules(self) -> Sequence[Schedule]:
        """The schedules that Dagster shows for it."""

    def claim_due(self, ledger: Ledger, now: datetime, paused: Collection[str]) -> None:
        """Claim whatever should have started by now, apart from the paused schedules.

        Called often and from several processes, with `now` up to a minute behind an earlier call.
        """

    def concerns(self, ledger: Ledger, now: datetime) -> Iterable[Concern]:
        """Return what only the flow knows, such as inactive or locked, without asking a source.

        Failed and retrying runs, warnings and paused schedules are judged by the health rules.
        """

    def tidy(self, ledger: Ledger, now: datetime) -> None:
        """Apply retention, and remove what killed runs left behind. Called about hourly."""


@dataclass(frozen=True)
class Loaded:
    """What a flow found in the config: its valid jobs, its broken jobs and other problems."""

    jobs: Sequence[Job] = ()
    # Jobs that cannot run, by name, with the problems of all the files that they depend on.
    broken: Mapping[str, Sequence[Problem]] = field(default_factory=dict)
    # Problems of other files, such as a source that no job uses.
    problems: Sequence[Problem] = ()


@dataclass(frozen=True)
class Flow:
    """The entry points by which the project loads and checks exports, gateways or importers."""

    name: str
    # Reads files only, and raises for no fault in them.
    load: Callable[[ProjectFolder], Loaded]
    # For `dds check`: tries each connection and folder of the files that are valid.
    probe: Callable[[ProjectFolder], Iterable[Problem]]
    # The model of each kind of file, by its pattern under config/, without the ending: `exports/*`.
    models: Mapping[str, Any]
    # The schemas of the platform's database that hold its results, for `dds db reader`.
    result_schemas: Callable[[ProjectFolder], Iterable[str]] = lambda project_folder: ()
