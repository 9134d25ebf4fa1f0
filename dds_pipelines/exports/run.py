"""Carries out export runs."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from dds_pipelines.config.folder import hash_files
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import Window
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, InvalidConfig, TransientError, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.exports.access.classification import RunClassifier, record_read
from dds_pipelines.exports.access.permission import ExportRefused
from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.exports.config.target_spec import FileTarget
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.exports.schedule import late_data, watchlist
from dds_pipelines.exports.schedule.claims import request_runs, window_of
from dds_pipelines.exports.series.prefetch import Prefetcher, author_clearance
from dds_pipelines.exports.series.vetting import Candidate, EmptyWindow, HeldBack
from dds_pipelines.exports.targets import publications
from dds_pipelines.exports.targets.delivery import deliver
from dds_pipelines.exports.targets.kinds import open_target
from dds_pipelines.exports.targets.protocol import PublishContext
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
    """Export the ranges in this process, and then the revisions that the look-back finds."""
    with Worker(job.project_folder) as worker:
        ledger, now = worker.ledger, worker.clock()
        if only_missing:
            asked = late_data.request_missing(
                job, ledger, windows, now, replace=replace, worker=worker.id
            )
        else:
            asked = request_runs(
                job, ledger, windows, now, trigger=trigger, replace=replace, worker=worker.id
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
    return {run.id: run for run in worker.ledger.find(ids=[run.id for run in runs])}


class Exporter:
    """Carries out attempts of one job's runs, for `Worker.attempt` and `Worker.finish`."""

    def __init__(
        self, job: ExportJob, worker: Worker, runs: Sequence[Run], *, look_back: bool = False
    ) -> None:
        """`look_back` checks the whole watchlist too. Scheduled runs look back in any case."""
        self.job, self._worker, self._look_back = job, worker, look_back
        self.config_hash = job.config_hash
        # Runs that the look-back has claimed for this worker.
        self.revisions: list[Run] = []
        self._prefetcher = Prefetcher(runs)
        self._fresh: set[Window] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._prefetcher.discard()
        # For the mail that the worker sends next, by the config as it is then.
        loader, platform = (
            ConfigLoader(ProjectFolder(self.job.project_folder.root)),
            self._worker.ledger.connection,
        )
        self._worker.classifier = RunClassifier(loader, platform, self.job)

    def __call__(self, attempt: Attempt) -> Outcome:
        attempt.enforce_max_duration()
        if attempt.run.attempt > 1 or hash_files(*self.job.files) != self.config_hash:
            # A file that was saved half-edited must not fail the windows that are under way.
            with suppress(InvalidConfig):
                self._reload()
        # A failure may quote values. Who may read it must not depend on later edits.
        limit = self.job.target.max_confidentiality
        level = min(author_clearance(self.job, self._worker.ledger) or limit, limit)
        result: dict[str, Any] = {"confidentiality": str(level)}
        try:
            return self._export(attempt)
        except HeldBack as error:
            return Outcome(result=result | {"held_back": True}, failure=error)
        except Exception as error:
            return Outcome(result=result, failure=error)

    def _export(self, attempt: Attempt) -> Outcome:
        job, run, platform = self.job, attempt.run, self._worker.ledger.connection
        attempt.note_config(platform, job.config_hash)
        publications.remove_unfinished(job.project_folder, platform)
        if outcome := publications.open_outcome(job.project_folder, platform, run):
            if isinstance(job.target, FileTarget) and job.target.send_to:
                self._require_sendable(run, outcome)
            return deliver(job, outcome, PublishContext(attempt, platform, self._worker.clock, 0))
        record_read(platform, run, job)
        job.require_active()
        try:
            return self._read_and_publish(attempt)
        except EmptyWindow:
            if not publications.latest(platform, job.id, [window_of(run)]):
                watchlist.watch(platform, job, run, self._worker.clock())
            raise

    def _require_sendable(self, run: Run, outcome: Outcome) -> None:
        """The job, its target or its series' levels may have changed since the file was written."""
        job, level = self.job, Confidentiality(outcome.result["confidentiality"])
        job.require_active()
        # The file does not need its source any more, so one that is down does not hold it up.
        with suppress(TransientError):
            classifier = RunClassifier(job.loader, self._worker.ledger.connection, job)
            level = max(level, classifier.of_results(run))
        limit = job.target.max_confidentiality
        if level > min(author_clearance(job, self._worker.ledger) or limit, limit):
            raise ExportRefused(
                f"The file holds {level} data, which is now above what the target "
                f'"{job.spec.target}" or the author may take. It is not sent.'
            )

    def _read_and_publish(self, attempt: Attempt) -> Outcome:
        job = self.job
        extract = self._prefetcher.extract(job, self._worker.ledger, attempt)
        self._fresh.add(extract.window)
        if self._look_back or attempt.run.trigger == "schedule":
            extract.remarks += self._claim_revisions(extract.window, attempt)
        reads, own_remarks = 1, extract.remarks[len(extract.selection.warnings) :]
        while (outcome := self._publish(extract, attempt)) is None:
            if (reads := reads + 1) > _MOST_READS:
                raise TransientError(
                    f"Other runs exported parts of this range during each of {_MOST_READS} reads. "
                    "Choose a shorter range, or one that ends before the scheduled windows."
                )
            log.info("Another run has exported a part of this range meanwhile. Reading it again.")
            self._prefetcher.keep_short()
            extract = self._prefetcher.extract(job, self._worker.ledger, attempt)
            extract.remarks += own_remarks
        for warning in outcome.warnings:
            log.warning("%s", warning)
        log.info(
            "Run %d exported %s: %s",
            attempt.run.id,
            counted(extract.rows, "value"),
            attempt.run.title,
        )
        return outcome

    def _publish(self, extract: Candidate, attempt: Attempt) -> Outcome | None:
        """Publish the window. Returns None if another run may have published newer values."""
        job, platform = self.job, self._worker.ledger.connection
        record_read(platform, attempt.run, job, extract.plan.inputs)
        context = PublishContext(
            attempt, platform, self._worker.clock, self._prefetcher.last_publication
        )
        try:
            return open_target(job.project_folder, job.target).publish(extract, context)
        except publications.Overtaken:
            return None

    def _reload(self) -> None:
        """The files may have been corrected, or the job deactivated, since the run was claimed."""
        job = ConfigLoader(ProjectFolder(self.job.project_folder.root)).job(self.job.name)
        if job.config_hash != self.config_hash:
            self._prefetcher.discard()
        self.job, self.config_hash = job, job.config_hash

    def _claim_revisions(self, window: Window, attempt: Attempt) -> list[str]:
        """Claim the recent windows whose data has changed. Trouble with them is only a warning."""
        job, worker, now = self.job, self._worker, self._worker.clock()
        recent = late_data.look_back_ranges(job, worker.ledger, window.start)
        look_back = [earlier for earlier in recent if earlier not in self._fresh]
        lacking = (
            watchlist.take_watched(worker.ledger.connection, job.id, now) if self._look_back else []
        )
        if not (look_back or lacking):
            return []
        self._fresh.update(look_back)
        with attempt.shared_by(len({*lacking, *look_back}) + 1):
            runs, problem = late_data.revise(
                job, worker.ledger, attempt, now, worker.id, lacking=lacking, look_back=look_back
            )
        self.revisions += worker.adopt(runs)
        return [f"Earlier windows could not be checked for late data: {problem}"] if problem else []
