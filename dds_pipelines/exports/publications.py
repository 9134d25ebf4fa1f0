"""The record of what was published: revisions, their files and how long those are kept."""

from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from psycopg.rows import class_row

from dds_pipelines.config.home import Home
from dds_pipelines.core.calendars import Window
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.connections import Connection, fetch_value, lock


class Overtaken(Exception):
    """Another run has published a part of the range since this one began to read it."""


@dataclass(frozen=True)
class Publication:
    id: int
    range_start: datetime
    range_end: datetime
    revision: int
    # Under the spool folder. None for a database target.
    path: str | None
    bytes: int | None
    # Hashes of what was asked for and of what was found, for the look-back.
    selection: str | None
    digest: str | None
    published_at: datetime | None
    removed_at: datetime | None

    def file(self, home: Home) -> Path:
        assert self.path
        return home.spool / self.path

    def draft(self, home: Home) -> Path:
        """Where the file is written, hidden and without the ending that collectors look for."""
        return self.file(home).with_name(f".{self.id}.part")


@dataclass(frozen=True)
class ExportedFile:
    path: Path
    expires_at: datetime
    # False once it has expired, or someone has taken it away.
    available: bool


_COLUMNS = ", ".join(field.name for field in fields(Publication))


def expiry(home: Home, published_at: datetime) -> datetime:
    return published_at.astimezone(UTC) + timedelta(days=home.settings.retention.export_days)


def exported_file(
    home: Home, connection: Connection, run: Run, now: datetime
) -> ExportedFile | None:
    """None unless the run has published a file."""
    for found in _select(connection, "run_id = %s AND path IS NOT NULL", [run.id]):
        if found.published_at:
            path, expires_at = (
                found.file(home),
                found.removed_at or expiry(home, found.published_at),
            )
            return ExportedFile(path, expires_at, now < expires_at and path.is_file())
    return None


def last_id(connection: Connection) -> int:
    return int(fetch_value(connection, "SELECT coalesce(max(id), 0) FROM dds.export_publications"))


def take_turn(connection: Connection, run: Run, last_known: int) -> None:
    """No other run of the job publishes until the transaction ends. Raises `Overtaken`."""
    lock(connection, "export", run.job)
    # OFFSET keeps the planner from walking the job's whole past.
    # A file only supersedes those of the very same range.
    query = """
        SELECT true FROM (SELECT * FROM dds.export_publications WHERE id > %(known)s OFFSET 0) later
        WHERE job = %(job)s AND run_id <> %(id)s AND CASE
            WHEN path IS NULL THEN range_start < %(range_end)s AND range_end > %(range_start)s
            ELSE (range_start, range_end) = (%(range_start)s, %(range_end)s) END LIMIT 1"""
    if fetch_value(connection, query, vars(run) | {"known": last_known}):
        raise Overtaken


def next_revision(connection: Connection, run: Run) -> int:
    query = """SELECT coalesce(max(revision), 0) + 1 FROM dds.export_publications
               WHERE job = %s AND range_start = %s AND range_end = %s"""
    return int(fetch_value(connection, query, [run.job, run.range_start, run.range_end]))


def reserve(connection: Connection, run: Run, revision: int, path: str | None) -> Publication:
    query = f"""INSERT INTO dds.export_publications
                    (job, range_start, range_end, revision, run_id, attempt, path)
                VALUES (%s, %s, %s, %s, %s, %s, %s) RETURNING {_COLUMNS}"""
    values = [run.job, run.range_start, run.range_end, revision, run.id, run.attempt, path]
    return _rows(connection, query, values)[0]


def confirm(
    connection: Connection,
    publication: Publication,
    now: datetime,
    fingerprint: tuple[str, str | None],
    size: int | None = None,
) -> None:
    query = """UPDATE dds.export_publications
               SET published_at = %s, selection = %s, digest = %s, bytes = %s WHERE id = %s"""
    connection.execute(query, [now, *fingerprint, size, publication.id])


def latest_revisions(connection: Connection, job: str, span: Window) -> dict[Window, Publication]:
    condition = """job = %s AND range_start >= %s AND range_start < %s
        AND published_at IS NOT NULL ORDER BY revision"""
    return {
        Window(found.range_start.astimezone(UTC), found.range_end.astimezone(UTC)): found
        for found in _select(connection, condition, [job, *span])
    }


def remove_unfinished(home: Home, connection: Connection, own: int | None = None) -> None:
    """Remove what attempts that are over, and the publication `own`, left unconfirmed.

    What cannot be removed waits for the next call: one job's folder must not fail the others.
    """
    condition = """published_at IS NULL AND (id = %s OR NOT EXISTS (
            SELECT FROM dds.runs r WHERE r.id = run_id
            AND r.attempt = export_publications.attempt AND r.state IN ('running', 'success')))
        ORDER BY id FOR UPDATE"""
    with connection.transaction():
        for found in _select(connection, condition, [own]):
            with suppress(OSError):
                if found.path:
                    found.draft(home).unlink(missing_ok=True)
                    found.file(home).unlink(missing_ok=True)
                connection.execute("DELETE FROM dds.export_publications WHERE id = %s", [found.id])


def remove_expired(home: Home, connection: Connection, now: datetime) -> None:
    """Raises the first OSError only after trying every file."""
    cutoff = now - timedelta(days=home.settings.retention.export_days)
    condition = "path IS NOT NULL AND removed_at IS NULL AND published_at <= %s"
    refusal: OSError | None = None
    for found in _select(connection, condition, [cutoff]):
        path = found.file(home)
        try:
            # A file of another size is not the one that we wrote.
            if path.is_file() and not path.is_symlink() and path.stat().st_size == found.bytes:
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
