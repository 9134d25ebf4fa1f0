"""Dagster's daemon: quicker to notice work, and fairer with slots.

Left alone, it would see a page's request up to 5 seconds late, and a backfill up to 30.
"""

import threading
import time
from typing import Any

import psycopg
from dagster._daemon import controller, daemon
from dagster._daemon.cli import main
from dagster._daemon.run_coordinator import queued_run_coordinator_daemon as queue

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError
from dds_pipelines.orchestration.code_server import fetch_jobs_on_demand
from dds_pipelines.orchestration.patches import overrides, patch, require
from dds_pipelines.orchestration.slots import SourceLimits
from dds_pipelines.project import current_project
from dds_pipelines.runs.launches import REQUESTS
from dds_pipelines.storage.connections import Connection

# Dagster looks for new backfills every 30 seconds, and has no setting for it.
BACKFILL_POLL_SECONDS = 2
# Dagster passes over a sensor that has ticked within the last second.
_SHORTEST_PAUSE_SECONDS = 1.1
# A sensor that waits for a thread, or is still at work, misses a round. So a request gets several.
_ROUNDS_FOR_A_REQUEST = 3
_SHUTDOWN_POLL_SECONDS = 0.5


class SensorSleep(threading.Event):
    """Stands in for the shutdown event on which the sensor loop sleeps. A request ends it."""

    def __init__(self, project_folder: ProjectFolder, shutdown: threading.Event) -> None:
        super().__init__()
        self._project_folder, self._shutdown = project_folder, shutdown
        self._connection: Connection | None = None
        self._rounds_owed = 0

    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (timeout or 0)
        try:
            connection = self._listening()
            self._shutdown.wait(min(timeout or 0, _SHORTEST_PAUSE_SECONDS))
            while not self._shutdown.is_set() and (left := deadline - time.monotonic()) > 0:
                seconds = 0 if self._rounds_owed else min(left, _SHUTDOWN_POLL_SECONDS)
                if list(connection.notifies(timeout=seconds, stop_after=1)):
                    self._rounds_owed = _ROUNDS_FOR_A_REQUEST
                if self._rounds_owed:
                    self._rounds_owed -= 1
                    break
        except (psycopg.Error, DdsError):
            self._shutdown.wait(max(deadline - time.monotonic(), 0))
        return self._shutdown.is_set()

    def _listening(self) -> Connection:
        if self._connection is None or self._connection.closed:
            self._connection = self._project_folder.connect()
            self._connection.execute(f"LISTEN {REQUESTS}")
        return self._connection


@overrides()
class SensorDaemon(daemon.SensorDaemon):
    """A sensor loop that wakes up as soon as a page or the API requests a run."""

    def core_loop(
        self, workspace_process_context: Any, shutdown_event: threading.Event
    ) -> daemon.DaemonIterator:
        sleep = SensorSleep(ProjectFolder.find(), shutdown_event)
        return super().core_loop(workspace_process_context, sleep)


@overrides()
class RunQueueDaemon(queue.QueuedRunCoordinatorDaemon):
    """A run queue that also limits the runs of each source."""

    def _get_runs_to_dequeue(
        self, instance: Any, concurrency_config: Any, *args: Any, **options: Any
    ) -> Any:
        def limits(*given: Any) -> SourceLimits:
            slots = concurrency_config.run_queue_config.max_concurrent_runs
            return SourceLimits(
                *given, jobs=current_project(ProjectFolder.find().root).jobs, slots=slots
            )

        patch(queue, "TagConcurrencyLimitsCounter", limits)
        return super()._get_runs_to_dequeue(instance, concurrency_config, *args, **options)


def patch_daemon() -> None:
    """Make Dagster's daemon use the classes above."""
    patch(controller, "DEFAULT_DAEMON_INTERVAL_SECONDS", BACKFILL_POLL_SECONDS)
    patch(controller, "SensorDaemon", SensorDaemon)
    patch(controller, "QueuedRunCoordinatorDaemon", RunQueueDaemon)
    # RunQueueDaemon replaces it on each pass, where Dagster would only log an error.
    require(queue, "TagConcurrencyLimitsCounter")
    fetch_jobs_on_demand()


if __name__ == "__main__":
    patch_daemon()
    main()
