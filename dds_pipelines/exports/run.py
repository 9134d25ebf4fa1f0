"""Carries out export runs."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Self

from dds_pipelines.config.folder import hash_files
from dds_pipelines.config.home import Home
from dds_pipelines.core.calendars import Window
from dds_pipelines.core.errors import Cancelled, DdsError, InvalidConfig, TransientError, describe
from dds_pipelines.exports import publications
from dds_pipelines.exports.claims import claim_for, is_still_latest, request_runs, window_of
from dds_pipelines.exports.extraction import Extract
from dds_pipelines.exports.file_target import publish_file
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.exports.library import Library
from dds_pipelines.exports.outcomes import fingerprint
from dds_pipelines.exports.reading_ahead import ReadAhead, author_clearance, read_as_author
from dds_pipelines.exports.target_spec import FileTarget
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.runs.worker import Worker

log = logging.getLogger(__name__)

_MOST_READS = 5


def export_in_foreground(
    job: ExportJob,
    windows: Sequence[Window],
    trigger: str,
    *,
    replace: bool = False,
    only_missing: bool = False,
    look_back: bool = False,
) -> list[Run]:
    """Take each range to its end, and then the revisions that the look-back finds."""
    with Worker(job.home) as worker:
        asked = request_runs(
            job,
            worker.ledger,
            windows,
            worker.clock(),
            trigger=trigger,
            replace=replace,
            only_missing=only_missing,
            worker=worker.id,
        )
        ended: dict[int, Run] = {}
        waiting = asked
        while waiting:
            own = worker.adopt(waiting)
            with Exporter(job, worker, own, look_back=look_back) as exporter:
                ended |= {run.id: run for run in worker.finish(own, exporter, job.config_hash)}
            asked, look_back = [*asked, *exporter.revisions], False
            ended |= _ended_elsewhere(worker, [run for run in waiting if run.id not in ended])
            waiting = [run for run in asked if run.id not in ended or not ended[run.id].finished_at]
            ended = {number: run for number, run in ended.items() if run.finished_at}
        try:
            job.tidy(worker.ledger, worker.clock())
        except (OSError, DdsError) as error:
            log.warning("Old files could not be removed: %s", describe(error))
        return [ended[run.id] for run in asked]


def _ended_elsewhere(worker: Worker, runs: Sequence[Run]) -> dict[int, Run]:
    """Wait a moment for runs that another process was already working on."""
    if not runs:
        return {}
    worker.ledger.recover(worker.clock())
    worker.ledger.await_end(runs[0], seconds=1)
    return {run.id: run for run in worker.ledger.select("id = ANY(%s)", [[r.id for r in runs]])}


class Exporter:
    """The work of some runs of one job, for `Worker.attempt` and `Worker.finish`."""

    def __init__(
        self, job: ExportJob, worker: Worker, runs: Sequence[Run], *, look_back: bool = False
    ) -> None:
        """Scheduled runs look back in any case."""
        self.job, self._worker, self._look_back = job, worker, look_back
        self.config_hash = job.config_hash
        # Runs that the look-back has claimed for this worker.
        self.revisions: list[Run] = []
        self._ahead = ReadAhead(runs)
        self._fresh: set[Window] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._ahead.discard()

    def __call__(self, attempt: Attempt) -> Outcome:
        if attempt.run.attempt > 1 or hash_files(*self.job.files) != self.config_hash:
            # A file that was saved half-edited must not fail the windows that are under way.
            with suppress(InvalidConfig):
                self._reload()
        # A failure may quote values. Who may read it must not depend on later edits.
        limit = self.job.target.max_confidentiality
        level = min(author_clearance(self.job, self._worker.ledger) or limit, limit)
        try:
            return self._export(attempt)
        except Exception as error:
            return Outcome(result={"confidentiality": str(level)}, failure=error)

    def _export(self, attempt: Attempt) -> Outcome:
        job, window, platform = self.job, window_of(attempt.run), self._worker.ledger.connection
        attempt.note_config(platform, job.config_hash)
        job.require_active()
        publications.remove_unfinished(job.home, platform)
        extract = self._ahead.extract(job, self._worker.ledger, attempt)
        self._fresh.add(window)
        if job.spec.look_back_windows and (self._look_back or attempt.run.trigger == "schedule"):
            extract.remarks += self._claim_revisions(window, attempt)
        reads, own_remarks = 1, extract.remarks[len(extract.selection.warnings) :]
        while (outcome := self._publish(extract, attempt)) is None:
            if (reads := reads + 1) > _MOST_READS:
                raise TransientError(
                    f"Other runs exported parts of this range during each of {_MOST_READS} reads. "
                    "Choose a shorter range, or one that ends before the scheduled windows."
                )
            log.info("Another run has exported a part of this range meanwhile. Reading it again.")
            self._ahead.keep_short()
            extract = self._ahead.extract(job, self._worker.ledger, attempt)
            extract.remarks += own_remarks
        for warning in outcome.warnings:
            log.warning("%s", warning)
        log.info(
            "Run %d exported %s values: %s", attempt.run.id, f"{extract.rows:,}", attempt.run.title
        )
        return outcome

    def _publish(self, extract: Extract, attempt: Attempt) -> Outcome | None:
        """None if the values may be older than those that another run has published."""
        target, worker, known = self.job.target, self._worker, self._ahead.last_publication
        platform = worker.ledger.connection
        try:
            if isinstance(target, FileTarget):
                return publish_file(extract, known, target, attempt, platform, worker.clock)
            from dds_pipelines.exports.database_target import publish_rows

            return publish_rows(extract, known, target, attempt, platform, worker.clock)
        except publications.Overtaken:
            return None

    def _reload(self) -> None:
        """The files may have been corrected, or the job deactivated, since the run was claimed."""
        job = Library(Home(self.job.home.root)).job(self.job.name)
        if job.config_hash != self.config_hash:
            self._ahead.discard()
        self.job, self.config_hash = job, job.config_hash

    def _claim_revisions(self, window: Window, attempt: Attempt) -> list[str]:
        """Claim the recent windows whose data has changed. Trouble with them is only a warning."""
        job, ledger, start = self.job, self._worker.ledger, window.start
        for _ in range(job.spec.look_back_windows if job.is_periodic else 0):
            start = job.calendar.last_full(start).start
        published = publications.latest_revisions(
            ledger.connection, job.id, Window(start, window.start)
        )
        windows = list(job.calendar.pieces(start, window.start)) if published else []
        self._fresh.update(map(window_of, ledger.unfinished(job.flow, job.id)))
        due = [
            w for w in windows if w not in self._fresh and w in published and published[w].digest
        ]
        if not due:
            return []
        self._fresh.update(due)
        windows = windows[windows.index(due[0]) : windows.index(due[-1]) + 1]
        try:
            with closing(read_as_author(job, ledger, windows, attempt)) as extraction:
                for earlier in due:
                    known = published[earlier]
                    extract = Extract(extraction, windows.index(earlier), attempt)
                    extract.inspect()
                    selection, digest = fingerprint(extract)
                    if selection == known.selection and digest != known.digest:
                        key = f"{earlier.start.isoformat()} after {known.id}: {digest}"
                        claim = claim_for(job, earlier, "revision", key=key)
                        with ledger.connection.transaction():
                            if is_still_latest(job, ledger, earlier, known):
                                self.revisions += self._worker.claim([claim])
        except Cancelled:
            raise
        except DdsError as error:
            return [f"Earlier windows could not be checked for late data: {describe(error)}"]
        return []
