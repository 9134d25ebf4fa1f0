"""Keeps an export from reading a file that is still being written."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dds_pipelines.core.errors import TransientError, Unreachable
from dds_pipelines.exports.sources.request import Watch

log = logging.getLogger(__name__)

# Beyond `still_seconds`. After that the retry policy does the waiting, which holds no run slot.
PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.2
_REMEDY = "If a program keeps adding whole lines to it, set `still_seconds: 0` in the source."


class FileState(NamedTuple):
    """The times and size by which a change of a file shows."""

    modified_ns: int
    changed_ns: int
    size: int

    @property
    def age_seconds(self) -> float:
        # A copy may bring along a modification time that lies in the future.
        return (time.time_ns() - min(self.modified_ns, self.changed_ns)) / 1e9


def state_of(path: Path) -> FileState:
    """The file's present state."""
    try:
        status = path.stat()
    except OSError as error:
        raise Unreachable(f"Cannot read {path}: {error.strerror}.") from None
    return FileState(status.st_mtime_ns, status.st_ctime_ns, status.st_size)


@contextmanager
def while_still(path: Path, name: str, seconds: int, watch: Watch) -> Iterator[None]:
    """Wait until the file has not changed for `seconds`, and fail if it changes in the block."""
    state = _await_stillness(path, name, seconds, watch) if seconds else None
    yield
    if state and state_of(path) != state:
        raise TransientError(f"{name} changed while it was being read. {_REMEDY}")


def _await_stillness(path: Path, name: str, seconds: int, watch: Watch) -> FileState:
    state = state_of(path)
    if state.age_seconds >= seconds:
        return state
    log.info("Waiting until %s has not changed for %d s.", name, seconds)
    started = seen_at = time.monotonic()
    # Our own count helps where a file server's clock runs ahead of ours.
    while max(state.age_seconds, time.monotonic() - seen_at) < seconds:
        if time.monotonic() - started > seconds + PATIENCE_SECONDS:
            raise TransientError(f"{name} is still being written. {_REMEDY}")
        time.sleep(_POLL_SECONDS)
        watch.check_cancelled()
        if (latest := state_of(path)) != state:
            state, seen_at = latest, time.monotonic()
    return state
