"""Keeps the code server clearing up after its runs."""

from contextlib import suppress

from dagster._grpc.server import DagsterApiServer

_reap = DagsterApiServer._check_for_orphaned_runs


def keep_reaping() -> None:
    """One database error would end that thread for good.

    Each later run would then keep its file handles, and the server would outlive a reload.
    """

    def reap(server: DagsterApiServer) -> None:
        # It is called again within a second.
        with suppress(Exception):
            _reap(server)

    DagsterApiServer._check_for_orphaned_runs = reap  # type: ignore[method-assign,assignment]
