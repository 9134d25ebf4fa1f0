"""Switches a job on or off, in its file."""

from contextlib import suppress
from datetime import datetime

from dds_pipelines.config.documents import read_document
from dds_pipelines.config.editing import edit_file
from dds_pipelines.config.project_folder import Home
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.exports.config.loader import Library
from dds_pipelines.exports.schedule.due_windows import note_activity
from dds_pipelines.runs.ledger import Ledger


def set_active(home: Home, name: str, active: bool, now: datetime) -> None:
    """A job whose config is broken can be switched off, but not on."""
    library = Library(home)
    if active and library.job(name).spec.draft:
        raise UsageError(
            f'The job "{name}" is a draft, and a draft cannot be activated. '
            f"Set `draft: false` in {library.exports.label(name)} first."
        )
    with suppress(InvalidConfig):
        if library.exports.get(name).active == active:
            return
    # An edit would fail less clearly on a file that is not YAML at all.
    read_document(library.exports.path(name), library.exports.label(name))
    edit_file(home, library.exports.path(name), {"active": active})
    with suppress(InvalidConfig), home.connect() as connection:
        note_activity(Library(home).job(name), Ledger(connection), now)
