"""What a source is asked for, and how its reading is cancelled."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from dds_pipelines.core.calendars import Window
from dds_pipelines.exports.sources.catalog import Series

if TYPE_CHECKING:
    from dds_pipelines.exports.series.findings import Findings


class Watch(Protocol):
    """The part of an Attempt by which long work is stopped."""

    def check_cancelled(self) -> None:
        """Raise if the work is to stop."""

    def on_cancel(self, interrupt: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the block, a cancel calls `interrupt`."""


class Unwatched:
    """A `Watch` that never stops anything, for work outside a run."""

    def check_cancelled(self) -> None:
        pass

    def on_cancel(self, interrupt: Callable[[], object]) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class Request:
    """The series and the span to read. A source may answer in any order, and beyond the span."""

    series: Sequence[Series]
    # The place of the first of them in the export's list of series.
    first: int
    span: Window
    findings: "Findings"
