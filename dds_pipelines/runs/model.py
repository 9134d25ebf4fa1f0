"""What the ledger records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any
from uuid import UUID

from dds_pipelines.runs.retry import NO_RETRY, RetryPolicy


class State(StrEnum):
    """Where a run stands. The first three states are those of a run that has not ended."""

    PENDING = "pending"
    RUNNING = "running"
    RETRY = "retry"
    SUCCESS = "success"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A piece of work that someone wants done."""

    flow: str
    job: str
    # `schedule`, `adhoc`, `backfill`, or a word of the flow's own.
    trigger: str
    # Names the work for people: in mail, lists and logs.
    title: str
    # The same key is granted once per job, for ever. None is always granted.
    key: str | None = None
    # A success settles earlier failures of the same scope whose range it covers.
    scope: str = ""
    range_start: datetime | None = None
    range_end: datetime | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # Runs of one batch get one report.
    batch: UUID | None = None
    retry: RetryPolicy = field(default_factory=lambda: NO_RETRY)
    notify: Sequence[str] = ()
    requested_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class Run(Claim):
    """One row of the ledger: a claim, and what has become of it."""

    id: int
    state: State
    attempt: int
    created_at: datetime
    due_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    cancel_requested: bool
    result: Mapping[str, Any]
    report: Sequence[str]
    warnings: Sequence[str]
    error: str | None
    # The name of the error's class.
    error_type: str | None
    error_shows_data: bool
    launch: UUID | None
    launched_at: datetime | None
    first_dagster_run_id: str | None
    dagster_run_id: str | None
    settled_at: datetime | None

    @property
    def is_waiting(self) -> bool:
        return self.state in (State.PENDING, State.RETRY)

    @property
    def public_error(self) -> str | None:
        """The error for readers who may not be allowed to see the data."""
        if self.error and self.error_shows_data:
            return (
                "The message may quote data. Those who are cleared for it can read it "
                f"with `dds runs show {self.id}`."
            )
        return self.error

    @property
    def advice(self) -> str:
        """What to do about an error whose message is a driver's or a reader's, and says nothing."""
        if self.error_type in ("Unreachable", "ServerSilent", "Refused"):
            return (
                "A source or target does not answer, or denies access. An admin can test "
                "the connections with `dds check`."
            )
        if self.error_type == "SlicesFailed":
            return "An admin can test the source and the target with `dds check`."
        if self.error_type in ("BadData", "QueryFailed", "Ambiguous"):
            return "The source's data, or the config that describes it, has to be corrected."
        return ""

    def summary(self) -> dict[str, Any]:
        """For scripts: the fields that mean the same in every flow."""
        what = ("id", "flow", "job", "title", "trigger", "requested_by")
        how = ("state", "attempt", "created_at", "started_at", "finished_at", "error", "warnings")
        return {name: getattr(self, name) for name in (*what, *how)}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an attempt achieved."""

    result: Mapping[str, Any] = field(default_factory=dict)
    # Lines for the status mail.
    report: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # For work that got part of the way. Work that achieved nothing simply raises.
    failure: BaseException | None = None


@dataclass(frozen=True)
class AttemptRecord:
    """The ledger's record of one attempt at a run."""

    number: int
    started_at: datetime
    ended_at: datetime | None
    error: str | None
    config_hash: str
    dagster_run_id: str | None


@dataclass(frozen=True)
class LogLine:
    """One line of a run's log."""

    id: int
    at: datetime
    level: str
    message: str
