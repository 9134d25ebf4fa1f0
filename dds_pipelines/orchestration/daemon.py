"""Dagster's daemon, quicker to notice a backfill."""

from dagster._daemon import controller
from dagster._daemon.cli import main

# Dagster looks for new backfills every 30 seconds, and has no setting for it.
BACKFILL_POLL_SECONDS = 2

if __name__ == "__main__":
    controller.DEFAULT_DAEMON_INTERVAL_SECONDS = BACKFILL_POLL_SECONDS
    main()
