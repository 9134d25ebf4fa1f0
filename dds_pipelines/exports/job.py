"""An export job as the platform sees it: it claims windows, reports concerns and tidies up."""

from collections.abc import Collection, Iterable
from datetime import datetime

from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.schedule import due_windows, watchlist
from dds_pipelines.exports.targets.publications import remove_expired, remove_unfinished
from dds_pipelines.exports.targets.row_security import reclassify_for_readers
from dds_pipelines.runs.flow import Concern
from dds_pipelines.runs.ledger import Ledger


class ExportJob(JobConfig):
    """A job's config, with the methods of the protocol `runs.flow.Job`."""

    def claim_due(self, ledger: Ledger, now: datetime, paused: Collection[str]) -> None:
        if not paused:
            due_windows.claim_due(self, ledger, now)

    def concerns(self, ledger: Ledger, now: datetime) -> Iterable[Concern]:
        return [*due_windows.concerns(self, ledger, now), *watchlist.concerns(self, ledger, now)]

    def tidy(self, ledger: Ledger, now: datetime) -> None:
        reclassify_for_readers(self.project_folder, ledger.connection, now)
        watchlist.remove_expired(ledger.connection, now)
        # For all jobs, since the files of a removed job expire too.
        remove_unfinished(self.project_folder, ledger.connection)
        remove_expired(self.project_folder, ledger.connection, now)
