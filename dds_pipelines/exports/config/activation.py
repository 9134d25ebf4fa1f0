"""Switches a job on or off, in its file."""

from contextlib import suppress
from datetime import datetime

from dds_pipelines.config.documents import read_document
from dds_pipelines.config.editing import edit_file
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.exports.schedule.due_windows import note_activity
from dds_pipelines.runs.ledger import Ledger


def set_active(project_folder: ProjectFolder, name: str, active: bool, now: datetime) -> None:
    """Set `active` in the job's file. A job with broken config can only be switched off."""
    loader = ConfigLoader(project_folder)
    if active and loader.job(name).spec.draft:
        raise UsageError(
            f'The job "{name}" is a draft, and a draft cannot be activated. '
            f"Set `draft: false` in {loader.exports.label(name)} first."
        )
    with suppress(InvalidConfig):
        if loader.exports.get(name).active == active:
            return
    # An edit would fail less clearly on a file that is not YAML at all.
    read_document(loader.exports.path(name), loader.exports.label(name))
    edit_file(project_folder, loader.exports.path(name), {"active": active})
    with suppress(InvalidConfig), project_folder.connect() as connection:
        note_activity(ConfigLoader(project_folder).job(name), Ledger(connection), now)
