"""Decides whether a window's values may be published."""

from collections.abc import Iterator
from fractions import Fraction

from dds_pipelines.core.calendars import format_time
from dds_pipelines.core.errors import DdsError, PermanentError, TransientError
from dds_pipelines.exports.series.census import Census
from dds_pipelines.exports.series.extraction import Extract, Step
from dds_pipelines.exports.series.findings import Oddity
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.exports.targets.outcomes import fingerprint
from dds_pipelines.exports.targets.publications import Contents, latest
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.connections import Connection

_MOST_LOST_PERCENT = 10
# They make gaps although the values have arrived, so waiting does not help.
_LASTING_CAUSES = (
    Oddity.other_intervals,
    Oddity.crowded_buckets,
    Oddity.straddled_buckets,
    Oddity.backward_readings,
)


class EmptyWindow(DdsError):
    """Values are expected, and there are none or too few."""


class NoValuesYet(EmptyWindow, TransientError):
    """A scheduled window is empty. It is retried, since its data may only be late."""


class NoValues(EmptyWindow, PermanentError):
    """A requested window is empty. It is not retried, so that the user is told at once."""


class TooIncomplete(EmptyWindow, TransientError):
    """Fewer values have arrived than `min_completeness_percent` asks for."""


class HeldBack(PermanentError):
    """The export would replace an earlier one that has many more values."""


class Candidate(Extract):
    """A window that may be published. Its methods need a pass over `tiles` first."""

    census: Census

    def steps(self) -> list[Step]:
        return [*super().steps(), self._counted]

    def _counted(self, tiles: Iterator[Readings]) -> Iterator[Readings]:
        self.census = Census(self.series, self.window)
        for tile in tiles:
            self.census.add(tile)
            yield tile

    @property
    def contents(self) -> Contents:
        return Contents(*fingerprint(self), self.census.cells.tolist(), self.counts["missing"])

    def vet(self, run: Run, platform: Connection, *, supersedes: bool) -> None:
        """Raise unless it may be published. `supersedes`: it takes an earlier export's place."""
        previous = latest(platform, run.job, [self.window]).get(self.window)
        # A user who has edited the blocks, and then asks for the range, expects other values.
        if previous and run.trigger != "revision" and previous.selection != self.contents.selection:
            previous = None
        if previous and previous.census and not run.parameters.get("replace"):
            lost = self.census.since(previous.census).lost
            if supersedes:
                self.require_small_loss(lost, sum(previous.census))
            if lost:
                sequel = "" if supersedes else " The table keeps them; `--replace` deletes them."
                self.remarks.append(
                    f"The sources no longer have {lost:,} of the values that were exported "
                    f"before.{sequel}"
                )
        causes = "".join(f" {one.value}" for one in _LASTING_CAUSES if self.counts[one.name])
        if not self.is_complete_enough:
            raise TooIncomplete(
                f"Only {self.counts['delivered']:,} of {self.counts['expected']:,} expected values "
                f"from {self.window.formatted(self.zone)} have arrived. The window is held back "
                f"until {self.job.spec.min_completeness_percent:g}% have "
                f"(`min_completeness_percent`).{causes}"
            )
        if self._is_wrongly_empty:
            what = "no values"
            if any(block.spec.resample or block.spec.sum_as for block in self.job.blocks):
                what = "no values that have all inputs of their calculation"
            kind = NoValuesYet if run.trigger == "schedule" else NoValues
            remedy = causes or " Check the source, or give the job `allow_empty: true`."
            raise kind(
                f"There are {what} from {self.window.formatted(self.zone)}, so nothing is "
                f"published.{remedy}"
            )

    @property
    def is_complete_enough(self) -> bool:
        least = Fraction(str(self.job.spec.min_completeness_percent)) / 100
        return self.counts["delivered"] >= least * self.counts["expected"]

    def require_small_loss(self, lost: int, held: int) -> None:
        if 100 * lost > _MOST_LOST_PERCENT * held:
            start, end = (format_time(moment, self.zone) for moment in self.window)
            setting = "`allow_empty: true` and " if self._is_wrongly_empty else ""
            raise HeldBack(
                f"This revision is held back, because it has lost {lost:,} of the {held:,} values "
                "that were exported before. Put them back into the source, or accept the loss with "
                f"{setting}`dds export run {self.job.name} --from {start} --to {end} --replace`."
            )

    @property
    def _is_wrongly_empty(self) -> bool:
        is_empty = self.counts["expected"] > 0 and not self.census.cells.any()
        return is_empty and not self.job.spec.allow_empty
