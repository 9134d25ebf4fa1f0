"""Which time has been exported, judged by the ranges of the runs whatever the period was then."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dds_pipelines.core.calendars import Window, subtract
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Claim, Run, State


@dataclass(frozen=True)
class Coverage:
    """One window, and the runs whose ranges overlap it."""

    window: Window
    # Oldest first.
    runs: Sequence[Run]

    @property
    def exports(self) -> list[Run]:
        """The window's own latest export or, failing that, the latest of each other range.

        An export that was asked for before its range had ended does not count.
        """
        latest = _latest_by_range(
            run
            for run in self.runs
            if run.state is State.SUCCESS and run.created_at >= window_of(run).end
        )
        return [latest[self.window]] if self.window in latest else list(latest.values())

    @property
    def missing(self) -> list[Window]:
        """The ranges that are still to be exported."""
        exports = self.exports
        if not subtract(self.window, map(window_of, exports)):
            return []
        # Someone's look at a few hours must not cut the day's file in two.
        return subtract(self.window, map(window_of, filter(self.is_regular, exports)))

    @property
    def outstanding(self) -> Run | None:
        """The latest run that is under way or has failed, and that no later one has replaced."""
        runs = (r for r in self.runs if r.state is not State.CANCELLED and self.is_regular(r))
        found = [run for run in _latest_by_range(runs).values() if run.state is not State.SUCCESS]
        return max(found, key=lambda run: (run.settled_at is None, run.id), default=None)

    def is_regular(self, run: Run) -> bool:
        """Whether the run is for this window or one of an earlier period, not for any range."""
        return run.trigger != "adhoc" or window_of(run) == self.window


def window_of(run: Claim) -> Window:
    """The range that an export run is for."""
    assert run.range_start and run.range_end
    return Window(run.range_start, run.range_end)


def coverage(ledger: Ledger, job: str, windows: Sequence[Window]) -> list[Coverage]:
    """The runs that overlap each window. The windows must be in order, and not overlap."""
    if not windows:
        return []
    starts, ends = zip(*windows, strict=True)
    found: list[list[Run]] = [[] for _ in windows]
    for run in ledger.find("export", job, overlapping=Window(starts[0], ends[-1])):
        start, end = window_of(run)
        for runs in found[bisect_right(ends, start) : bisect_left(starts, end)]:
            runs.append(run)
    return list(map(Coverage, windows, found))


def lacks_values(result: Mapping[str, Any]) -> bool:
    """Whether late data is to be expected after an export: it has gaps, or no value at all."""
    return bool(result["missing"] or result["rows"] == result["empty"])


def _latest_by_range(runs: Iterable[Run]) -> dict[Window, Run]:
    return {window_of(run): run for run in runs}
