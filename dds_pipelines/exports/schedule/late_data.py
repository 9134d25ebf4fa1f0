"""Reads exported ranges again, and asks for a revision of those that have changed.

The look-back, the platform's check of incomplete windows and `--missing` differ only in the ranges
that they hand to a `Recheck`.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime
from itertools import pairwise
from typing import Any
from uuid import uuid4

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.errors import BadData, Cancelled, describe, describe_publicly
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.schedule import watchlist
from dds_pipelines.exports.schedule.claims import (
    claim_for,
    lock_claims,
    recent_windows,
    request_runs,
)
from dds_pipelines.exports.schedule.coverage import coverage, lacks_values, window_of
from dds_pipelines.exports.series.prefetch import MOST_WINDOWS_READ_AT_ONCE, read_as_author
from dds_pipelines.exports.series.vetting import Candidate
from dds_pipelines.exports.sources.request import Unwatched, Watch
from dds_pipelines.exports.targets import publications
from dds_pipelines.exports.targets.publications import Publication
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run

log = logging.getLogger(__name__)

# Bad data is narrowed down to its window by halving, but a bad timestamp fails every window.
_MOST_FAILED_READS = 40


class Recheck:
    """Compares ranges with their latest publication. `read` fills `changed` and `failed`."""

    def __init__(
        self,
        job: JobConfig,
        ledger: Ledger,
        *,
        lacking: Collection[Window] = (),
        look_back: Collection[Window] = (),
    ) -> None:
        """In `lacking`, only new values count as a change. In `look_back`, any edit does."""
        self._job, self._ledger = job, ledger
        ranges = {*lacking, *look_back} - _under_way(job, ledger)
        self._known = publications.latest(ledger.connection, job.id, ranges)
        self._lacking = ranges.intersection(lacking)
        self._look_back = {w for w in look_back if w in self._known and self._known[w].digest}
        self._failed_reads = 0
        # Each range with a mark of what was found there.
        self.changed: dict[Window, str] = {}
        self.failed: dict[Window, Exception] = {}

    def read(self, watch: Watch, now: datetime) -> None:
        for stretch in _stretches(self._lacking | self._look_back):
            self._read(stretch, watch)
        # What a held-back revision lacked is in the source again.
        restored = self._look_back - self.changed.keys() - self.failed.keys()
        held = watchlist.held_back(self._ledger, self._job.id)
        self._ledger.settle([run.id for run in held if window_of(run) in restored], now)

    def claim(
        self, now: datetime, worker: int | None, *, once: bool = True, **details: Any
    ) -> list[Run]:
        """Ask for the revisions. With `once`, one that has failed is not asked for again."""
        job, ledger = self._job, self._ledger
        if len(self.changed) > 1:
            details.setdefault("batch", uuid4())
        with ledger.connection.transaction():
            lock_claims(job, ledger)
            ranges = self.changed.keys() - _under_way(job, ledger)
            # Asked second, so that a run which succeeds meanwhile is in one of the answers.
            latest = publications.latest(ledger.connection, job.id, ranges)
            claims = [
                claim_for(job, w, "revision", key=self._key(w) if once else None, **details)
                for w in sorted(ranges)
                if _number(latest.get(w)) == _number(self._known.get(w))
            ]
            return ledger.claim(claims, now, worker)

    def _key(self, window: Window) -> str:
        known = _number(self._known.get(window))
        return f"{window.start.isoformat()} after {known}: {self.changed[window]}"

    def _read(self, ranges: Sequence[Window], watch: Watch) -> None:
        windows = [Window(*pair) for pair in pairwise(sorted({m for w in ranges for m in w}))]
        wanted = set(ranges)
        try:
            with closing(read_as_author(self._job, self._ledger, windows, watch)) as extraction:
                for index, window in enumerate(windows):
                    if window in wanted:
                        self._compare(Candidate(extraction, index, watch))
        except Cancelled:
            raise
        except Exception as error:
            self._failed_reads += 1
            may_split = len(ranges) > 1 and self._failed_reads < _MOST_FAILED_READS
            if isinstance(error, BadData) and may_split:
                self._read(ranges[: len(ranges) // 2], watch)
                self._read(ranges[len(ranges) // 2 :], watch)
            else:
                self.failed |= dict.fromkeys(ranges, error)

    def _compare(self, found: Candidate) -> None:
        found.inspect()
        window, contents, known = found.window, found.contents, self._known.get(found.window)
        is_same_search = known is None or known.selection == contents.selection
        gained = found.census.since((known and known.census) or [0]).gained
        if not found.is_complete_enough and not known:
            return
        if known and not is_same_search:
            # Editing a block causes no revision, so only values that fill gaps count.
            gained *= not any(known.census or ()) or found.counts["missing"] < (known.missing or 0)
        is_edited = known and is_same_search and known.digest != contents.digest
        if (window in self._lacking and gained) or (window in self._look_back and is_edited):
            self.changed[window] = contents.digest or str(sum(contents.census))


def look_back_ranges(job: JobConfig, ledger: Ledger, before: datetime) -> list[Window]:
    """What was exported of the `look_back_windows` that end at the moment."""
    windows = recent_windows(job, before, job.spec.look_back_windows, beyond_backfills=True)
    return [
        window_of(run)
        for covered in coverage(ledger, job.id, windows)
        for run in filter(covered.is_regular, covered.exports)
    ]


def revise(
    job: JobConfig,
    ledger: Ledger,
    watch: Watch,
    now: datetime,
    worker: int | None = None,
    *,
    lacking: Sequence[Window] = (),
    look_back: Sequence[Window] = (),
) -> tuple[list[Run], str | None]:
    """Claim revisions of changed ranges. Returns them, and a public reason if a read failed."""
    recheck = Recheck(job, ledger, lacking=lacking, look_back=look_back)
    recheck.read(watch, now)
    problem = None
    for error in list(recheck.failed.values())[:1]:
        log.warning("The check for late data failed: %s", describe(error))
        problem = describe_publicly(error)
    watchlist.note_problem(ledger.connection, job.id, lacking, None)
    watchlist.note_problem(ledger.connection, job.id, list(recheck.failed), problem)
    return recheck.claim(now, worker), problem


def recheck_incomplete(
    job: JobConfig, ledger: Ledger, windows: Sequence[Window], now: datetime
) -> Recheck:
    """Read again those exports within the windows that lack values, however old they are."""
    exports = (run for covered in coverage(ledger, job.id, windows) for run in covered.exports)
    lacking = {window_of(run) for run in exports if lacks_values(run.result)}
    recheck = Recheck(job, ledger, lacking=lacking)
    recheck.read(Unwatched(), now)
    # The run of a range that cannot be read shows the error, and retries.
    recheck.changed |= dict.fromkeys(recheck.failed, "")
    return recheck


def request_missing(
    job: JobConfig,
    ledger: Ledger,
    windows: Sequence[Window],
    now: datetime,
    *,
    requested_by: str | None = None,
    replace: bool = False,
    worker: int | None = None,
) -> list[Run]:
    """A backfill of the time that was never exported, and revisions where late data has arrived."""
    job.require_active()
    recheck = recheck_incomplete(job, ledger, windows, now)
    details: dict[str, Any] = {"requested_by": requested_by, "batch": uuid4(), "worker": worker}
    with ledger.connection.transaction():
        runs = request_runs(
            job,
            ledger,
            windows,
            now,
            trigger="backfill",
            replace=replace,
            only_missing=True,
            **details,
        )
        parameters = {"replace": True} if replace else {}
        runs += recheck.claim(now, once=False, parameters=parameters, **details)
    return sorted(runs, key=window_of)


def _under_way(job: JobConfig, ledger: Ledger) -> set[Window]:
    return set(map(window_of, ledger.unfinished(job.flow, job.id)))


def _number(publication: Publication | None) -> int:
    return publication.id if publication else 0


def _stretches(ranges: Iterable[Window]) -> Iterator[list[Window]]:
    """Groups of ranges to read in one go: they do not overlap, and lie close together."""
    stretch: list[Window] = []
    for window in sorted(ranges):
        if stretch and not (
            stretch[-1].end <= window.start <= stretch[-1].end + watchlist.WATCH_TIME
            and len(stretch) < MOST_WINDOWS_READ_AT_ONCE
        ):
            yield stretch
            stretch = []
        stretch.append(window)
    if stretch:
        yield stretch
