"""Runs as one account may see and handle them. The pages and the API both go through here."""

from collections.abc import Callable
from functools import cached_property

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, Unreachable
from dds_pipelines.exports import (
    ConfigLoader,
    ExportedFile,
    ExportJob,
    RunClassifier,
    exported_file,
)
from dds_pipelines.runs.clearance import Disclosure
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.model import LogLine, Run
from dds_pipelines.web.toolkit.errors import Gone, NotFound
from dds_pipelines.web.toolkit.ownership import author_of
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.widgets.series import source_trouble

_CANCEL_WAIT_SECONDS = 1


def run_filters(context: RequestContext) -> dict[str, str]:
    """Return the filters for runs from the query string."""
    return {column: context.query.get(column, "") for column in ("flow", "job", "state")}


def find_runs(context: RequestContext, limit: int) -> list[Run]:
    """Return the runs that the query string asks for, newest first."""
    given, before = run_filters(context), context.number("before")
    return context.ledger.find(
        given["flow"], given["job"], state=given["state"], before=before, newest=limit
    )


def has_file(run: Run) -> bool:
    """Whether the run exported a file."""
    return run.flow == "export" and "file" in run.result


def download_check(context: RequestContext) -> Callable[[Run], bool]:
    """A test of whether a run's file would be sent to this account, for a list of runs."""
    account, project_folder = context.account, context.site.project_folder
    classifier = RunClassifier(ConfigLoader(project_folder), context.connection, None)

    def is_offered(run: Run) -> bool:
        if not (has_file(run) and account.rights.may_download):
            return False
        found = exported_file(project_folder, context.connection, run, context.now)
        is_there = found is not None and found.available
        return is_there and account.audience().may_read(lambda: classifier.of_results(run))

    return is_offered


class RunAccess:
    """One run, as far as the request's account may see and control it."""

    def __init__(self, context: RequestContext, number: int) -> None:
        self._context, self._account = context, context.account
        found = context.ledger.find(ids=[number]) if number < 2**63 else []
        if not found:
            raise NotFound(f"There is no run {number}.")
        self.run = found[0]

    @cached_property
    def job(self) -> Job | None:
        """The run's job, or None if it is deleted or its config is broken."""
        key = (self.run.flow, self.run.job)
        return next((job for job in self._context.project.jobs if (job.flow, job.id) == key), None)

    @property
    def subject(self) -> str:
        return f"{self.run.flow} {self.job.name if self.job else self.run.job}"

    @cached_property
    def _author(self) -> str | None:
        key = (self.run.flow, self.run.job)
        broken = (job.author for job in self._context.project.broken if (job.flow, job.id) == key)
        return author_of(self.job) if self.job else next(broken, None)

    @property
    def may_control(self) -> bool:
        return self._account.controls(self._author)

    def require_control(self) -> None:
        self._account.require_control(self._author)

    @cached_property
    def _classifier(self) -> RunClassifier:
        job = self.job if isinstance(self.job, ExportJob) else None
        return RunClassifier(
            ConfigLoader(self._context.site.project_folder), self._context.connection, job
        )

    @cached_property
    def shown(self) -> Disclosure:
        run = self.run
        audience = self._account.audience(self._author, *run.notify)
        # A run may be open because its source does not answer, and Cancel must not wait for that.
        has_answered = run.finished_at or (run.error and run.error_shows_data)
        return Disclosure(run, audience, self._classifier if has_answered else None)

    def file(self) -> ExportedFile:
        """Return the exported file, or raise if the account may not download it now."""
        context = self._context
        self._account.require_download_right()
        found = exported_file(
            context.site.project_folder, context.connection, self.run, context.now
        )
        if found is None:
            raise NotFound(f"Run {self.run.id} has no file.")
        if found.available:
            self._require_clearance()
            return found
        day = found.expires_at.astimezone(context.zone).date()
        fate = f"expired on {day}" if found.expires_at <= context.now else "has been taken away"
        raise Gone(f"The file of run {self.run.id} {fate}. Export its range again for a new one.")

    def _require_clearance(self) -> None:
        try:
            if self._account.is_cleared_for(max(Confidentiality)):
                return
            level = self._classifier.of_results(self.run)
        except DdsError as error:
            raise Unreachable(
                "The file's source cannot be read, so it is not known how confidential its series "
                f"are today. {source_trouble(self._context, error)}"
            ) from None
        self._account.require_clearance(level)

    @property
    def is_withheld(self) -> bool:
        """Whether it has warnings or errors that the account may not read."""
        run = self.run
        has_errors = bool(run.error or run.attempt > 1)
        hides_warnings = bool(run.warnings) and not self.shown.shows_results
        return hides_warnings or (has_errors and not self.shown.shows_errors)

    def log(self, after: int = 0) -> list[LogLine]:
        lines = self._context.ledger.log(self.run.id, after)
        return [line for line in lines if line.level == "info" or self.shown.shows_errors]

    def cancel(self) -> Run:
        self.require_control()
        ledger = self._context.ledger
        if self.run.finished_at is None:
            self._context.audit("cancel", self.subject, f"run {self.run.id}")
        asked = ledger.cancel(self.run.id, self._context.now)
        self.run = ledger.await_end(asked, _CANCEL_WAIT_SECONDS)
        return self.run
