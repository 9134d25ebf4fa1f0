"""Keeps the demo's sources filled up to the present."""

from datetime import datetime
from importlib import import_module

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.storage.file_locks import exclusive

_GENERATORS = ("meters", "erp", "bookkeeping", "sor")


def top_up(project_folder: ProjectFolder, now: datetime) -> None:
    """Generate the data that is due in a demo project. Any other project is left alone."""
    try:
        if not project_folder.settings.demo:
            return
    except InvalidConfig:
        return
    with exclusive(project_folder.private_folder("demo") / ".lock"):
        for name in _GENERATORS:
            import_module(f"{__package__}.{name}").top_up(project_folder, now)
