"""Publishes an export as a file under the spool folder: whole, or not at all."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path

import psycopg

from dds_pipelines.config.project_folder import ProjectFolder, make_folder
from dds_pipelines.core.calendars import Window, format_time
from dds_pipelines.core.errors import PermanentError, Unreachable
from dds_pipelines.exports.config.file_names import file_name
from dds_pipelines.exports.config.target_spec import FileTarget
from dds_pipelines.exports.formats.protocol import Format
from dds_pipelines.exports.schedule import watchlist
from dds_pipelines.exports.series.vetting import Candidate
from dds_pipelines.exports.targets import publications
from dds_pipelines.exports.targets.delivery import deliver, open_destination
from dds_pipelines.exports.targets.outcomes import success
from dds_pipelines.exports.targets.protocol import PublishContext
from dds_pipelines.exports.targets.publications import Publication
from dds_pipelines.runs.mail import run_url
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.storage.connections import lock
from dds_pipelines.storage.durable import sync


@dataclass(frozen=True)
class FolderTarget:
    """A folder that gets one file per revision of a window."""

    project_folder: ProjectFolder
    spec: FileTarget
    format: Format

    def probe(self) -> None:
        if not os.access(folder := self._folder(), os.W_OK | os.X_OK):
            raise Unreachable(f"Cannot write to {folder}.")
        if self.spec.send_to:
            open_destination(self.project_folder, self.spec.send_to).probe()

    def publish(self, extract: Candidate, context: PublishContext) -> Outcome:
        project_folder, platform = self.project_folder, context.platform
        attempt, run, clock = context.attempt, context.attempt.run, context.clock
        publication, name = self._reserve(extract, context)
        path, draft = publication.file(project_folder), publication.draft(project_folder)
        try:
            self._within_spool(path.parent)
            with draft.open("wb") as file:
                about = {"run": run.id, "revision": publication.revision}
                self.format.write(file, extract, clock(), about)
                size = file.tell()
                file.flush()
                os.fsync(file.fileno())
            extract.vet(run, platform, supersedes=True)
            now = clock()
            outcome = _outcome(extract, publication, name, run, now, size)
            publications.describe(platform, publication, extract.contents, size, outcome)
            with platform.transaction():
                if self.spec.send_to:
                    attempt.fence(platform)
                else:
                    watchlist.record_success(platform, extract.job, attempt, outcome, now)
                    publications.close(platform, run)
                publications.confirm(platform, publication, now)
                draft.rename(path)
                sync(path.parent)
        except BaseException as error:
            # Without the database, the commit may or may not have gone through: the next run looks.
            with suppress(psycopg.Error, OSError):
                publications.remove_unfinished(project_folder, platform, own=publication.id)
                # A successor may have removed the record before the draft existed.
                draft.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise Unreachable(
                    f"Cannot write {project_folder.label(path)}: {error.strerror}."
                ) from None
            raise
        return deliver(extract.job, outcome, context) if self.spec.send_to else outcome

    def _folder(self) -> Path:
        return self._within_spool(self.project_folder.spool / self.spec.directory)

    def _within_spool(self, folder: Path) -> Path:
        if not folder.resolve().is_relative_to(self.project_folder.spool.resolve()):
            label = self.project_folder.label(folder)
            raise PermanentError(f"{label} is a link that leaves the spool folder.")
        return make_folder(folder)

    def _reserve(self, extract: Candidate, context: PublishContext) -> tuple[Publication, str]:
        """The next revision whose name is free, and that name within the target's folder."""
        folder, platform, run = self._folder(), context.platform, context.attempt.run
        with platform.transaction():
            publications.take_turn(platform, run, context.last_known, overwrites_overlaps=False)
            if self.spec.send_to:
                publications.set_undelivered_aside(self.project_folder, platform, run)
            # Templates can give other ranges and other jobs the same name.
            lock(platform, "export file names")
            for revision in count(publications.next_revision(platform, run)):
                name = self._name(extract, revision)
                path = str((folder / name).relative_to(self.project_folder.spool))
                # A file of that name which we do not know of is someone else's, and stays.
                if not (os.path.lexists(folder / name) or publications.is_used(platform, path)):
                    break
            return publications.reserve(platform, run, revision, path), name

    def _name(self, extract: Candidate, revision: int) -> str:
        job, window = extract.job.name, extract.window
        if self.spec.file_name:
            return file_name(self.spec.file_name, job, window, extract.zone, revision)
        return _file_stem(job, window, revision) + self.format.extension


def _file_stem(job: str, window: Window, revision: int) -> str:
    """The times are in UTC, so that names sort by time across clock changes too."""
    start, end = (f"{m:%Y%m%dT%H%M%S}{f'.{m:%f}' if m.microsecond else ''}Z" for m in window)
    return f"{job}_{start}_{end}_r{revision:03}"


def _outcome(
    extract: Candidate, publication: Publication, name: str, run: Run, now: datetime, size: int
) -> Outcome:
    project_folder = extract.job.project_folder
    expires = publications.expiry(project_folder, now).replace(second=0, microsecond=0)
    report = [
        f"File: {publication.path} ({size:,} bytes)",
        f"Download: {run_url(project_folder, run.id)}/download",
        f"The link needs a login, and expires on {format_time(expires, extract.zone)}.",
    ]
    return success(
        extract, publication.revision, report, file=publication.path, name=name, bytes=size
    )
