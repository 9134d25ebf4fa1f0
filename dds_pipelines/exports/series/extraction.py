"""Reads a job's series from all its sources, for one window or several in a row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, TypeAlias, cast
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import MICROSECOND, Window, microseconds
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.progress import Progress
from dds_pipelines.exports.access.permission import require_clearance, require_exportable
from dds_pipelines.exports.calculation.calculator import Calculator
from dds_pipelines.exports.calculation.plan import Plan, plan_export
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.series.clocks import Clock
from dds_pipelines.exports.series.completeness import Tally
from dds_pipelines.exports.series.duplicates import deduplicate
from dds_pipelines.exports.series.external_sort import ExternalSort
from dds_pipelines.exports.series.findings import Findings, Oddity
from dds_pipelines.exports.series.grid import IntervalEnds
from dds_pipelines.exports.series.readings import Mask, Readings, intervals_of
from dds_pipelines.exports.sources.readers import Sources
from dds_pipelines.exports.sources.request import Request, Watch
from dds_pipelines.runs.attempt import Attempt

# One stage of a window's way from the external sort to its format or target.
Step: TypeAlias = Callable[[Iterator[Readings]], Iterator[Readings]]

TILE_ROWS = 100_000
_TILE_BYTES = 8 * 2**20


class Extraction:
    """The values read for some windows, in a nameless file that cannot outlast the process."""

    def __init__(
        self, job: JobConfig, plan: Plan, windows: Sequence[Window], zone: ZoneInfo
    ) -> None:
        """Each window starts where the one before it ends. `zone` only decides how times read."""
        self.job, self.plan, self.windows, self.zone = job, plan, windows, zone
        self.selection = selection = plan.selection
        self.span = Window(windows[0].start, windows[-1].end)
        edges = np.array([microseconds(m) for m in (self.span.start, *(w.end for w in windows))])
        # The inputs are numbered after the results, so that a finding can name either.
        numbered = (series for part in plan.parts for series in part.numbered)
        self.findings = Findings([*selection.series, *numbered], edges, job.zone)
        is_wide = job.target.shape.is_wide
        self.sort = ExternalSort(job.sort_file(), edges, len(selection.series), is_wide)

    def read(self, sources: Sources, watch: Watch) -> None:
        progress, first = Progress("Reading", unit="values"), len(self.selection.series)
        clock = Clock(self.job.zone, self.span)

        def watched(batch: Readings) -> Readings:
            watch.check_cancelled()
            progress.advance(len(batch))
            return batch

        for part, of_results in zip(self.plan.parts, self.plan.places, strict=True):
            calculator = Calculator(self.job, part, first, clock, self.findings, watch)
            request = Request(part.inputs, first, calculator.span, self.findings)
            first += len(part.numbered)
            places = np.pad(np.array(of_results, np.int32), (first - len(of_results), 0))
            reader = sources.reader(part.block.spec.source)
            with closing(cast(Any, reader.read(request))) as batches:
                for results in calculator.results(map(watched, batches)):
                    self.sort.add(replace(results, series=places.take(results.series)))
        self.sort.flush()

    @cached_property
    def tile_rows(self) -> int:
        longest = max(len(series.point) + len(series.variety) for series in self.selection.series)
        return min(TILE_ROWS, _TILE_BYTES // (longest + 40))

    @cached_property
    def has_one_value_per_time(self) -> Mask:
        """By series: true if it has an interval, or if the target's rows have a key."""
        return np.asarray(
            (intervals_of(self.selection.series) > 0) | self.job.target.shape.is_keyed
        )

    def close(self) -> None:
        self.sort.close()


def extract_all(
    job: JobConfig,
    windows: Sequence[Window],
    watch: Watch,
    *,
    clearance: Confidentiality | None,
    who: str,
    zone: ZoneInfo | None = None,
) -> Extraction:
    """Evaluate the blocks, refuse what may not be exported, and read the rest. Close the result."""
    sources = Sources(job.loader, watch, remember=isinstance(watch, Attempt))
    plan = plan_export(sources, job.blocks)
    require_exportable(job, plan.selection.series)
    require_clearance(plan.inputs, clearance, who)
    extraction = Extraction(job, plan, windows, zone or job.zone)
    try:
        extraction.read(sources, watch)
    except BaseException as error:
        extraction.close()
        if isinstance(error, OSError):
            raise Unreachable(f"The values cannot be read into var/tmp: {error}") from None
        raise
    return extraction


class Extract:
    """One window of an extraction. Its counts and warnings are known after a pass over `tiles`."""

    def __init__(self, extraction: Extraction, index: int, watch: Watch) -> None:
        self._extraction, self._index, self._watch = extraction, index, watch
        self.job, self.zone = extraction.job, extraction.zone
        self.selection, self.series = extraction.selection, extraction.selection.series
        self.plan = extraction.plan
        self.window = extraction.windows[index]
        self.clock = Clock(self.job.zone, self.window)
        # Until a pass has ended, it includes the duplicates that will be left out.
        self.rows = extraction.sort.count(index)
        self.remarks = list(extraction.selection.warnings)
        self.tally: Tally
        self._findings: Findings

    @cached_property
    def has_quality(self) -> bool:
        return any(series.has_quality for series in self.series)

    def tiles(self) -> Iterator[Readings]:
        """The window's values in sorted batches. Every format, target and preview reads these."""
        self._findings = self._extraction.findings.copy_of(self._index)
        self.tally = Tally(self.job, self.series, self.clock)
        tiles = self._sorted_tiles()
        for step in self.steps():
            tiles = step(tiles)
        if self.job.target.shape.marks_end:
            return map(IntervalEnds(self.job, self.series, self.clock), tiles)
        return tiles

    def steps(self) -> list[Step]:
        """What is done to the sorted values, in order."""
        return [partial(map, self._without_duplicates), self._tallied]

    @cached_property
    def clock_of_stamps(self) -> Clock:
        """It covers the times of `tiles`, which as ends of intervals may lie after the window."""
        if not self.job.target.shape.marks_end:
            return Clock(self.zone, self.window)
        longest = max(series.interval or timedelta() for series in self.series)
        return Clock(self.zone, Window(self.window.start, self.window.end + longest + MICROSECOND))

    def _sorted_tiles(self) -> Iterator[Readings]:
        progress = Progress("Writing", self.rows, "values")
        for tile in self._extraction.sort.tiles(self._index, self._extraction.tile_rows):
            self._watch.check_cancelled()
            yield tile
            progress.advance(len(tile))

    def _tallied(self, tiles: Iterator[Readings]) -> Iterator[Readings]:
        for tile in tiles:
            self.tally.add(tile, self._findings)
            yield tile
        self.tally.finish()
        self.rows = int(self.tally.rows.sum())

    def _without_duplicates(self, tile: Readings) -> Readings:
        if not (repeats := tile.repeats()).any():
            return tile
        self.tally.add_duplicates(tile.series[repeats])
        findings, is_unique = self._findings, self._extraction.has_one_value_per_time
        surplus = repeats & is_unique[tile.series]
        kept, conflicts = deduplicate(tile, surplus)
        findings.add(Oddity.conflicts, conflicts)
        findings.add(Oddity.repeated_times, tile.where(repeats & ~surplus))
        return kept

    def inspect(self) -> None:
        for _ in self.tiles():
            pass

    @property
    def counts(self) -> dict[str, int]:
        """The window's counts. They quote no value, so every login may see them."""
        found = self._findings.counts(self._index)
        return {"rows": self.rows, "series": len(self.series), **self.tally.totals(), **found}

    @property
    def qualities(self) -> dict[str, int]:
        """How many values have each quality flag."""
        return {flag: count for flag, count in self.tally.qualities.most_common() if flag}

    @property
    def warnings(self) -> list[str]:
        lines = [*self.remarks, *self._findings.warnings(self._index)]
        if self.rows == self.tally.empty.sum():
            lines.append(f"There are no values from {self.window.formatted(self.zone)}.")
        elif shortfall := self.tally.shortfall(self.zone):
            lines.append(shortfall)
        return lines
