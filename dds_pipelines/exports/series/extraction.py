"""Reads a job's series from all its sources, for one window or several in a row."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import groupby
from typing import Any, TypeAlias, cast
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import Window, microseconds
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.progress import Progress
from dds_pipelines.exports.access.permission import require_clearance, require_exportable
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.series.clocks import Clock
from dds_pipelines.exports.series.completeness import Tally
from dds_pipelines.exports.series.duplicates import deduplicate
from dds_pipelines.exports.series.external_sort import ExternalSort
from dds_pipelines.exports.series.findings import Findings, Oddity
from dds_pipelines.exports.series.readings import Mask, Readings, intervals_of
from dds_pipelines.exports.sources.catalog import Selection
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
        self, job: JobConfig, selection: Selection, windows: Sequence[Window], zone: ZoneInfo
    ) -> None:
        """Each window starts where the one before it ends."""
        self.job, self.selection, self.windows, self.zone = job, selection, windows, zone
        self.span = Window(windows[0].start, windows[-1].end)
        edges = np.array([microseconds(m) for m in (self.span.start, *(w.end for w in windows))])
        self.findings = Findings(selection.series, edges, zone)
        self._file = tempfile.TemporaryFile(dir=job.project_folder.private_folder("tmp"))  # noqa: SIM115
        self.sort = ExternalSort(self._file, edges, len(selection.series), job.target.shape.is_wide)

    def read(self, sources: Sources, watch: Watch) -> None:
        progress, first = Progress("Reading", unit="values"), 0
        for name, group in groupby(self.selection.series, lambda series: series.source):
            request = Request(list(group), first, self.span, self.findings)
            with closing(cast(Any, sources.reader(name).read(request))) as batches:
                for readings in batches:
                    watch.check_cancelled()
                    self.sort.add(readings)
                    progress.advance(len(readings))
            first += len(request.series)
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
        # Closing writes what a full disk has refused before.
        with suppress(OSError):
            self._file.close()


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
    selection = sources.select(job.blocks)
    require_exportable(job, selection.series)
    require_clearance(selection.series, clearance, who)
    extraction = Extraction(job, selection, windows, zone or job.zone)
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
        self.window = extraction.windows[index]
        self.clock = Clock(self.zone, self.window)
        # Until a pass has ended, it includes the duplicates that will be left out.
        self.rows = extraction.sort.count(index)
        self.remarks = list(extraction.selection.warnings)
        self.tally: Tally

    def tiles(self) -> Iterator[Readings]:
        """The window's values in sorted batches. Every format, target and preview reads these."""
        self._extraction.findings.forget(self._index, Oddity.conflicts, Oddity.repeated_times)
        self.tally = Tally(self.series, self.clock, digest=self.job.spec.look_back_windows > 0)
        tiles = self._sorted_tiles()
        for step in self.steps():
            tiles = step(tiles)
        return tiles

    def steps(self) -> list[Step]:
        """What is done to the values, in order. A calculation on series belongs in this list."""
        return [partial(map, self._without_duplicates), self._tallied]

    def _sorted_tiles(self) -> Iterator[Readings]:
        progress = Progress("Writing", self.rows, "values")
        for tile in self._extraction.sort.tiles(self._index, self._extraction.tile_rows):
            self._watch.check_cancelled()
            yield tile
            progress.advance(len(tile))

    def _tallied(self, tiles: Iterator[Readings]) -> Iterator[Readings]:
        for tile in tiles:
            self.tally.add(tile)
            yield tile
        self.tally.finish()
        self.rows = int(self.tally.rows.sum())

    def _without_duplicates(self, tile: Readings) -> Readings:
        if not (repeats := tile.repeats()).any():
            return tile
        self.tally.add_duplicates(tile.series[repeats])
        findings, is_unique = self._extraction.findings, self._extraction.has_one_value_per_time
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
        found = self._extraction.findings.counts(self._index)
        return {"rows": self.rows, "series": len(self.series), **self.tally.totals(), **found}

    @property
    def warnings(self) -> list[str]:
        lines = [*self.remarks, *self._extraction.findings.warnings(self._index)]
        if self.rows == self.tally.empty.sum():
            lines.append(f"There are no values from {self.window.formatted(self.zone)}.")
        elif shortfall := self.tally.shortfall(self.zone):
            lines.append(shortfall)
        return lines
