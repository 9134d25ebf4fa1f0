"""Lets a request from a page or the API cut short the five seconds between sensor ticks."""

import threading
import time

import psycopg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError
from dds_pipelines.runs.launches import REQUESTS
from dds_pipelines.storage.connections import Connection

# Dagster passes over a sensor that has ticked within the last second.
_SHORTEST_PAUSE_SECONDS = 1.1
_SHUTDOWN_POLL_SECONDS = 0.5


class SensorSleep(threading.Event):
    """Stands in for the shutdown event on which the sensor loop sleeps."""

    def __init__(self, project_folder: ProjectFolder, shutdown: threading.Event) -> None:
        super().__init__()
        self._project_folder, self._shutdown = project_folder, shutdown
        self._connection: Connection | None = None

    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (timeout or 0)
        try:
            connection = self._listening()
            self._shutdown.wait(min(timeout or 0, _SHORTEST_PAUSE_SECONDS))
            while not self._shutdown.is_set() and (left := deadline - time.monotonic()) > 0:
                seconds = min(left, _SHUTDOWN_POLL_SECONDS)
                if list(connection.notifies(timeout=seconds, stop_after=1)):
                    break
        except (psycopg.Error, DdsError):
            self._shutdown.wait(max(deadline - time.monotonic(), 0))
        return self._shutdown.is_set()

    def _listening(self) -> Connection:
        if self._connection is None or self._connection.closed:
            self._connection = self._project_folder.connect()
            self._connection.execute(f"LISTEN {REQUESTS}")
        return self._connection
