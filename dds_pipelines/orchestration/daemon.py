"""Dagster's daemon, quicker to notice requested work and quieter while nothing changes."""

import threading
from typing import Any

from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._daemon import controller, daemon
from dagster._daemon.cli import main

from dds_pipelines.config.home import Home
from dds_pipelines.orchestration.locations import fetch_jobs_on_demand, is_current
from dds_pipelines.orchestration.waking import SensorSleep

# Dagster looks for new backfills every 30 seconds, and has no setting for it.
BACKFILL_POLL_SECONDS = 2


class QuietWorkspace(WorkspaceProcessContext):
    def refresh_workspace(self) -> None:
        """The daemon calls this every minute, changed or not."""
        if not all(map(is_current, self.get_current_workspace().code_location_entries.values())):
            super().refresh_workspace()


class SensorDaemon(daemon.SensorDaemon):
    def core_loop(
        self, workspace_process_context: Any, shutdown_event: threading.Event
    ) -> daemon.DaemonIterator:
        sleep = SensorSleep(Home.find(), shutdown_event)
        return super().core_loop(workspace_process_context, sleep)


if __name__ == "__main__":
    controller.DEFAULT_DAEMON_INTERVAL_SECONDS = BACKFILL_POLL_SECONDS
    controller.WorkspaceProcessContext = QuietWorkspace  # type: ignore[attr-defined]
    controller.SensorDaemon = SensorDaemon  # type: ignore[attr-defined]
    fetch_jobs_on_demand()
    main()
