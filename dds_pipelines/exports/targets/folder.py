"""Publishes an export as a ZIP under the spool folder: whole, or not at all."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

import psycopg

from dds_pipelines.config.project_folder import ProjectFolder, make_folder
from dds_pipelines.core.calendars import Window, spell
from dds_pipelines.core.errors import PermanentError, Unreachable
from dds_pipelines.exports.config.target_spec import FileTarget
from dds_pipelines.exports.formats.zip import write_zip
from dds_pipelines.exports.schedule import watchlist
from dds_pipelines.exports.series.vetting import Candidate
from dds_pipelines.exports.targets import publications
from dds_pipelines.exports.targets.outcomes import success
from dds_pipelines.exports.targets.publications import Publication
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.mail import run_url
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.storage.connections import Connection
from dds_pipelines.storage.durable import sync


def target_folder(project_folder: ProjectFolder, target: FileTarget) -> Path:
    folder = project_folder.spool / target.directory
    if not folder.resolve().is_relative_to(project_folder.spool.resolve()):
        raise PermanentError(
            f"{project_folder.label(folder)} is a link that leaves the spool folder."
        )
    return make_folder(folder)


def file_name(job: str, window: Window, revision: int) -> str:
    """In UTC, so that names sort by time across clock changes too."""
    start, end = (f"{m:%Y%m%dT%H%M%S}{f'.{m:%f}' if m.microsecond else ''}Z" for m in window)
    return f"{job}_{start}_{end}_r{revision:03}.zip"


def publish_file(
    extract: Candidate,
    last_known: int,
    target: FileTarget,
    attempt: Attempt,
    platform: Connection,
    clock: Callable[[], datetime],
) -> Outcome:
    project_folder, run = extract.job.project_folder, attempt.run
    publication = _reserve(
        extract, last_known, target_folder(project_folder, target), run, platform
    )
    path, draft = publication.file(project_folder), publication.draft(project_folder)
    try:
        with draft.open("wb") as file:
            write_zip(file, extract, clock(), {"run": run.id, "revision": publication.revision})
            size = file.tell()
            file.flush()
            os.fsync(file.fileno())
        extract.vet(run, platform, supersedes=True)
        now = clock()
        outcome = _outcome(extract, publication, run, now, size)
        publications.describe(platform, publication, extract.contents, size, outcome)
        with platform.transaction():
            watchlist.record_success(platform, extract.job, attempt, outcome, now)
            publications.confirm(platform, publication, now)
            draft.rename(path)
            sync(path.parent)
    except BaseException as error:
        # Without the database, nobody knows whether the commit went through: the next run looks.
        with suppress(psycopg.Error, OSError):
            publications.remove_unfinished(project_folder, platform, own=publication.id)
            # A successor may have removed the record before the draft existed.
            draft.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise Unreachable(
                f"Cannot write {project_folder.label(path)}: {error.strerror}."
            ) from None
        raise
    return outcome


def _reserve(
    extract: Candidate, last_known: int, folder: Path, run: Run, platform: Connection
) -> Publication:
    job = extract.job
    with platform.transaction():
        publications.take_turn(platform, run, last_known)
        for revision in count(publications.next_revision(platform, run)):
            # A file of that name which we do not know of is someone else's, and stays.
            if not os.path.lexists(path := folder / file_name(job.name, extract.window, revision)):
                break
        return publications.reserve(
            platform, run, revision, str(path.relative_to(job.project_folder.spool))
        )


def _outcome(
    extract: Candidate, publication: Publication, run: Run, now: datetime, size: int
) -> Outcome:
    project_folder = extract.job.project_folder
    expires = publications.expiry(project_folder, now).replace(second=0, microsecond=0)
    report = [
        f"File: {publication.path} ({size:,} bytes)",
        f"Download: {run_url(project_folder, run.id)}/download",
        f"The link needs a login, and expires on {spell(expires, extract.zone)}.",
    ]
    return success(extract, publication.revision, report, file=publication.path, bytes=size)
