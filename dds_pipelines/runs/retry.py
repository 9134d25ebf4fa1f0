"""When a failed run is tried again, and how a job is looked after."""

from datetime import datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator, Field

from dds_pipelines.config.model import MailAddress, Spec

_YEAR_SECONDS = 366 * 86400
MOST_ADDRESSES = 3


class RetryPolicy(Spec):
    """How often, and for how long, a failed run is tried again."""

    max_attempts: int = Field(
        3, ge=1, le=10_000, description="Attempts in all, the first included."
    )
    max_duration_seconds: int = Field(
        7200,
        ge=1,
        le=_YEAR_SECONDS,
        description="No attempt starts later than this after the first one started. "
        "An export that is still running then fails.",
    )
    interval_seconds: int = Field(
        300,
        ge=0,
        le=_YEAR_SECONDS,
        description="Attempt n + 1 starts n times this after the first one started, or later.",
    )

    def is_over(self, started: datetime, now: datetime) -> bool:
        return now - started > timedelta(seconds=self.max_duration_seconds)

    def next_attempt_at(self, started: datetime, attempts: int, now: datetime) -> datetime | None:
        # Counted from the first attempt, so a slow failure is retried at once.
        due = max(now, started + timedelta(seconds=attempts * self.interval_seconds))
        return None if attempts >= self.max_attempts or self.is_over(started, due) else due


NO_RETRY = RetryPolicy.model_construct(max_attempts=1)


def _few_and_distinct(addresses: tuple[str, ...]) -> tuple[str, ...]:
    distinct = tuple(dict.fromkeys(addresses))
    if len(distinct) > MOST_ADDRESSES:
        raise ValueError(f"These are over {MOST_ADDRESSES} addresses. Use a mailing list.")
    return distinct


Recipients = Annotated[tuple[MailAddress, ...], AfterValidator(_few_and_distinct)]


class Supervised(Spec):
    """The fields that export jobs and gateways share."""

    id: str | None = Field(
        None,
        min_length=1,
        description="Keeps the history across a rename: set it to the file's former name.",
    )
    notify: Recipients = Field((), description="Up to three addresses for status reports.")
    retry: RetryPolicy = Field(default_factory=RetryPolicy, description="What follows a failure.")
    health_check: bool = Field(False, description="Whether a failure turns /system/health to 503.")
