"""Reads windows that follow each other from the sources in one go, and serves them one by one."""

from collections.abc import Callable, Sequence
from datetime import datetime

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.schedule.claims import runs_within, window_of
from dds_pipelines.exports.series.extraction import Extraction, extract_all
from dds_pipelines.exports.series.vetting import Candidate
from dds_pipelines.exports.sources.request import Watch
from dds_pipelines.exports.targets import publications
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.clearance import clearance_of
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.connections import Connection, fetch_value

MOST_WINDOWS_READ_AT_ONCE = 3000


def author_clearance(job: JobConfig, ledger: Ledger) -> Confidentiality | None:
    """The clearance of the job's author, or None if no author has an account."""
    return clearance_of(ledger.connection, job.spec.author) if job.spec.author else None


def author_in_words(job: JobConfig, connection: Connection) -> str:
    """The author as the subject of a refusal."""
    query = "SELECT true FROM dds.accounts WHERE email = %s AND removed_at IS NOT NULL"
    if job.spec.author and fetch_value(connection, query, [job.spec.author]):
        removed = f"The job's author, {job.spec.author}, has been removed."
        return f"{removed} Until an admin names a new one, the job"
    return "The job's author"


def read_as_author(
    job: JobConfig, ledger: Ledger, windows: Sequence[Window], watch: Watch
) -> Extraction:
    """Read the windows, unless a series is above the clearance of the job's author."""
    clearance = author_clearance(job, ledger)
    return extract_all(
        job, windows, watch, clearance=clearance, who=author_in_words(job, ledger.connection)
    )


class Prefetcher:
    """Reads the windows of upcoming runs together with the one that is asked for."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._upcoming = {window.start: window for window in map(window_of, runs)}
        self._extraction: Extraction | None = None
        self._unused: dict[Window, int] = {}
        self._reach = MOST_WINDOWS_READ_AT_ONCE
        # How the ledger stood before the reading. Asking for a pending run again moves its due_at.
        self._due_at: dict[int, datetime] = {}
        self.last_publication = 0

    def extract(self, job: JobConfig, ledger: Ledger, attempt: Attempt) -> Candidate:
        """Each window is served once, so that a retry reads the sources again."""
        run, window = attempt.run, window_of(attempt.run)
        self._upcoming.pop(window.start, None)
        is_at_hand = window in self._unused and self._due_at.get(run.id) == run.due_at
        if self._extraction is None or not is_at_hand:
            self.discard()
            windows = self._stretch_from(window)
            runs = runs_within(job, ledger, Window(window.start, windows[-1].end))
            self._due_at = {run.id: run.due_at for run in runs}
            self.last_publication = publications.last_id(ledger.connection)
            with attempt.shared_by(len(windows)):
                self._extraction = self._read(
                    windows, lambda stretch: read_as_author(job, ledger, stretch, attempt)
                )
            self._unused = {w: index for index, w in enumerate(self._extraction.windows)}
        return Candidate(self._extraction, self._unused.pop(window), attempt)

    def keep_short(self) -> None:
        """Beside a run on the same windows, most of a long stretch would be read in vain."""
        self._reach = 1

    def discard(self) -> None:
        if self._extraction:
            self._extraction.close()
        self._extraction, self._unused = None, {}

    def _stretch_from(self, window: Window) -> list[Window]:
        windows = [window]
        while len(windows) < self._reach and (following := self._upcoming.get(windows[-1].end)):
            windows.append(following)
        return windows

    def _read(
        self, windows: list[Window], read: Callable[[list[Window]], Extraction]
    ) -> Extraction:
        """Bad data halves the stretch until it fails no other window than its own."""
        while True:
            try:
                extraction = read(windows)
            except BadData:
                self._reach = max(len(windows) // 2, 1)
                if len(windows) == 1:
                    raise
                windows = windows[: self._reach]
            else:
                self._reach = min(self._reach * 2, MOST_WINDOWS_READ_AT_ONCE)
                return extraction
