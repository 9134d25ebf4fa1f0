"""What every kind of target offers."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from dds_pipelines.exports.series.vetting import Candidate
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.model import Outcome
from dds_pipelines.storage.connections import Connection


@dataclass(frozen=True)
class PublishContext:
    """The attempt that publishes, and what it needs to record its result."""

    attempt: Attempt
    platform: Connection
    clock: Callable[[], datetime]
    # The id of the latest publication before the values were read.
    last_known: int


class Target(Protocol):
    """A place to which windows are published. `kinds.open_target` makes one from its config."""

    def probe(self) -> None:
        """Raise a DdsError if the target cannot be written. `dds check` calls it."""

    def publish(self, extract: Candidate, context: PublishContext) -> Outcome:
        """Publish one window whole or not at all, and record the revision and the success.

        It calls `publications.take_turn` before it writes, and `extract.vet` after its pass over
        the values and before anything becomes visible. Either may raise.
        """
