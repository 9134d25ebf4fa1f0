"""Keeps the demo's sources filled up to the present."""

from datetime import datetime
from importlib import import_module

from dds_pipelines.config.project_folder import Home
from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.storage.file_locks import exclusive

_GENERATORS = ("meters", "erp", "bookkeeping", "sor")


def top_up(home: Home, now: datetime) -> None:
    try:
        if not home.settings.demo:
            return
    except InvalidConfig:
        return
    with exclusive(home.private_folder("demo") / ".lock"):
        for name in _GENERATORS:
            import_module(f"{__package__}.{name}").top_up(home, now)
