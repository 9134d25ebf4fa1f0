"""The record of what was published: revisions, their files and how long those are kept."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from psycopg.rows import class_row
from psycopg.types.json import Jsonb

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import Window
from dds_pipelines.runs.ledger import storable
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.storage.connections import Connection, fetch_value, lock


class Overtaken(Exception):
    """Another run has published a part of the range since this one began to read it."""


class Contents(NamedTuple):
    """What a later read of the same range is compared with."""

    # Hashes of what was asked for and, with a look-back, of what was found.
    selection: str
    digest: str | None
    census: list[int]
    missing: int


@dataclass(frozen=True)
class Publication:
    """One revision of a range, as a row of dds.export_publications."""

    id: int
    range_start: datetime
    range_end: datetime
    # Negative for a file that was set aside, undelivered.
    revision: int
    # Its file under the spool folder, if the target leaves one there.
    path: str | None
    bytes: int | None
    # See `Contents`.
    selection: str | None
    digest: str | None
    census: list[int] | None
    missing: int | None
    published_at: datetime | None
    removed_at: datetime | None

    def file(self, project_folder: ProjectFolder) -> Path:
        assert self.path
        return project_folder.spool / self.path

    def draft(self, project_folder: ProjectFolder) -> Path:
        """Where the file is written, hidden and without the ending that collectors look for."""
        return self.file(project_folder).with_name(f".{self.id}.part")


@dataclass(frozen=True)
class ExportedFile:
    """A run's file, for its download link."""

    path: Path
    expires_at: datetime
    # False once it has expired, or someone has taken it away.
    available: bool


_COLUMNS = ", ".join(field.name for field in fields(Publication))


def expiry(project_folder: ProjectFolder, published_at: datetime) -> datetime:
    """When a file that was published at that time is removed."""
    return published_at.astimezone(UTC) + timedelta(
        days=project_folder.settings.retention.export_days
    )


def exported_file(
    project_folder: ProjectFolder, connection: Connection, run: Run, now: datetime
) -> ExportedFile | None:
    """The file that the run has published, if any."""
    for found in _select(connection, "run_id = %s AND path IS NOT NULL ORDER BY id DESC", [run.id]):
        if found.published_at:
            path, expires_at = (
                found.file(project_folder),
                found.removed_at or expiry(project_folder, found.published_at),
            )
            return ExportedFile(path, expires_at, now < expires_at and path.is_file())
    return None


def last_id(connection: Connection) -> int:
    """The id of the latest publication of any job, or 0."""
    return int(fetch_value(connection, "SELECT coalesce(max(id), 0) FROM dds.export_publications"))


def take_turn(
    connection: Connection, run: Run, last_known: int, *, overwrites_overlaps: bool
) -> None:
    """Keep other runs of the job from publishing until the transaction ends.

    Raises `Overtaken` if one has published the same range after the publication `last_known`,
    or with `overwrites_overlaps` any part of it.
    """
    lock(connection, "export", run.job)
    # OFFSET keeps the planner from walking the job's whole past.
    query = """
        SELECT true FROM (SELECT * FROM dds.export_publications WHERE id > %(known)s OFFSET 0) later
        WHERE job = %(job)s AND run_id <> %(id)s AND CASE
            WHEN %(overlaps)s THEN range_start < %(range_end)s AND range_end > %(range_start)s
            ELSE (range_start, range_end) = (%(range_start)s, %(range_end)s) END LIMIT 1"""
    values = vars(run) | {"known": last_known, "overlaps": overwrites_overlaps}
    if fetch_value(connection, query, values):
        raise Overtaken


def next_revision(connection: Connection, run: Run) -> int:
    """The number of the next revision of the run's range."""
    query = """SELECT greatest(max(revision), 0) + 1 FROM dds.export_publications
               WHERE job = %s AND range_start = %s AND range_end = %s"""
    return int(fetch_value(connection, query, [run.job, run.range_start, run.range_end]))


def reserve(
    connection: Connection, run: Run, revision: int, path: str | None = None
) -> Publication:
    """Record a revision as unconfirmed, with the path of its file if it will have one."""
    query = f"""INSERT INTO dds.export_publications
                    (job, range_start, range_end, revision, run_id, attempt, path)
                VALUES (%s, %s, %s, %s, %s, %s, %s) RETURNING {_COLUMNS}"""
    values = [run.job, run.range_start, run.range_end, revision, run.id, run.attempt, path]
    return _rows(connection, query, values)[0]


def describe(
    connection: Connection,
    publication: Publication,
    contents: Contents,
    size: int | None = None,
    outcome: Outcome | None = None,
) -> None:
    """Record what it holds. Commit this before a file appears, for `open_outcome`."""
    stored = outcome and Jsonb(
        {"result": outcome.result}
        | {name: list(map(storable, getattr(outcome, name))) for name in ("report", "warnings")}
    )
    query = """UPDATE dds.export_publications
        SET (selection, digest, census, missing, bytes, outcome) = (%s, %s, %s, %s, %s, %s)
        WHERE id = %s"""
    connection.execute(query, [*contents, size, stored, publication.id])


def confirm(connection: Connection, publication: Publication, now: datetime) -> None:
    """Mark the revision as published."""
    query = "UPDATE dds.export_publications SET published_at = %s WHERE id = %s"
    connection.execute(query, [now, publication.id])


def close(connection: Connection, run: Run) -> None:
    """Record that the run has nothing more to do with its files."""
    query = "UPDATE dds.export_publications SET outcome = NULL WHERE run_id = %s"
    connection.execute(query, [run.id])


def open_outcome(project_folder: ProjectFolder, connection: Connection, run: Run) -> Outcome | None:
    """What an earlier attempt achieved, if it crashed or failed after its file had appeared."""
    query = """SELECT path, bytes, outcome FROM dds.export_publications
        WHERE run_id = %s AND published_at IS NOT NULL AND outcome IS NOT NULL ORDER BY id DESC"""
    row = connection.execute(query, [run.id]).fetchone()
    return Outcome(**row[2]) if row and _is_ours(project_folder.spool / row[0], row[1]) else None


def is_used(connection: Connection, path: str) -> bool:
    """Whether a file has had this path, even if it is gone."""
    query = "SELECT true FROM dds.export_publications WHERE path = %s LIMIT 1"
    return bool(fetch_value(connection, query, [path]))


def set_undelivered_aside(project_folder: ProjectFolder, connection: Connection, run: Run) -> None:
    """Free the names and revisions of the range's files whose runs ended before they were sent.

    The receiver then gets the name that it expects. Such a file keeps its download link.
    """
    condition = """(job, range_start, range_end) = (%s, %s, %s) AND revision > 0
        AND published_at IS NOT NULL AND outcome IS NOT NULL AND EXISTS (
            SELECT FROM dds.runs r WHERE r.id = run_id AND r.state IN ('failed', 'cancelled'))"""
    for found in _select(connection, condition, [run.job, run.range_start, run.range_end]):
        file = found.file(project_folder)
        aside = file.with_stem(f"{file.stem}.undelivered-{found.id}")
        if _is_ours(file, found.bytes):
            file.rename(aside)
        query = "UPDATE dds.export_publications SET revision = -id, path = %s WHERE id = %s"
        connection.execute(query, [str(aside.relative_to(project_folder.spool)), found.id])


def _is_ours(path: Path, size: int | None) -> bool:
    """A file of another size is not the one that we wrote."""
    return path.is_file() and not path.is_symlink() and path.stat().st_size == size


def latest(
    connection: Connection, job: str, ranges: Collection[Window]
) -> dict[Window, Publication]:
    """The latest revision of each range that has one, leaving out those not yet delivered."""
    condition = """job = %s AND published_at IS NOT NULL AND outcome IS NULL
        AND (range_start, range_end) IN (
        SELECT * FROM unnest(%s::timestamptz[], %s::timestamptz[])) ORDER BY revision"""
    bounds = [[window[side] for window in ranges] for side in (0, 1)]
    return {
        Window(found.range_start.astimezone(UTC), found.range_end.astimezone(UTC)): found
        for found in _select(connection, condition, [job, *bounds])
    }


def remove_unfinished(
    project_folder: ProjectFolder, connection: Connection, own: int | None = None
) -> None:
    """Remove what attempts that are over, and the publication `own`, left unconfirmed.

    A file that may have appeared counts as published, so that its name is never used again.
    What cannot be removed waits for the next call: one job's folder must not fail the others.
    """
    condition = """published_at IS NULL AND (id = %s OR NOT EXISTS (
            SELECT FROM dds.runs r WHERE r.id = run_id
            AND r.attempt = export_publications.attempt AND r.state IN ('running', 'success')))
        ORDER BY id FOR UPDATE"""
    with connection.transaction():
        for found in _select(connection, condition, [own]):
            with suppress(OSError):
                change = "DELETE FROM dds.export_publications"
                if not _remove_draft(project_folder, found):
                    change = "UPDATE dds.export_publications SET published_at = now()"
                connection.execute(f"{change} WHERE id = %s", [found.id])


def _remove_draft(project_folder: ProjectFolder, publication: Publication) -> bool:
    """False if the draft has become the file."""
    try:
        publication.draft(project_folder).unlink()
    except FileNotFoundError:
        return publication.bytes is None and not publication.file(project_folder).exists()
    return True


def remove_expired(project_folder: ProjectFolder, connection: Connection, now: datetime) -> None:
    """Delete the files whose time is up. It tries all before it raises the first OSError."""
    cutoff = now - timedelta(days=project_folder.settings.retention.export_days)
    condition = "path IS NOT NULL AND removed_at IS NULL AND published_at <= %s"
    refusal: OSError | None = None
    for found in _select(connection, condition, [cutoff]):
        path = found.file(project_folder)
        try:
            if _is_ours(path, found.bytes):
                path.unlink(missing_ok=True)
        except OSError as error:
            refusal = refusal or error
        else:
            query = "UPDATE dds.export_publications SET removed_at = %s WHERE id = %s"
            connection.execute(query, [now, found.id])
    if refusal:
        raise refusal


def _select(connection: Connection, condition: str, values: Any) -> list[Publication]:
    query = f"SELECT {_COLUMNS} FROM dds.export_publications WHERE {condition}"
    return _rows(connection, query, values)


def _rows(connection: Connection, query: str, values: Any) -> list[Publication]:
    return connection.cursor(row_factory=class_row(Publication)).execute(query, values).fetchall()
