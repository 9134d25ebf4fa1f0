"""Reloads the definitions whenever config/ changes, whoever changed it."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from dds_pipelines.config.folder import config_version
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import describe

log = logging.getLogger(__name__)

_POLL_SECONDS = 2


def reload_on_change(root: Path, reload: Callable[[], object]) -> None:
    """Start a thread that calls `reload` after each change in the project's config/."""

    def watch(loaded: int) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            if (version := config_version(ProjectFolder(root))) != loaded:
                try:
                    reload()
                    loaded = version
                except Exception as error:
                    log.warning("The definitions were not reloaded: %s", describe(error))

    threading.Thread(target=watch, args=[config_version(ProjectFolder(root))], daemon=True).start()
