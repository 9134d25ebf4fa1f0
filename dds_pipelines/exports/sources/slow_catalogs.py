"""Lets the pages give up on a source that is slow or locked."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.waiting import in_background
from dds_pipelines.exports.config.source_spec import Source
from dds_pipelines.exports.sources.catalog import Series

# How long to wait for a catalogue. Unset, as in runs and commands, there is no limit.
catalog_wait_seconds: ContextVar[float | None] = ContextVar("catalog_wait_seconds", default=None)

_KEPT_SECONDS = 120
_LEAST_WAIT_SECONDS = 0.5


class _Reading(NamedTuple):
    spec: Source
    since: float
    future: Future[list[Series]]


# Readings that someone has given up on. Later callers join them, so a lock costs one thread.
_abandoned: dict[Hashable, _Reading] = {}
# A source's latest reading and when it ended, if it took longer than anyone waits.
_slow: dict[Hashable, tuple[_Reading, float]] = {}


def catalog_in_time(
    project: Hashable, name: str, spec: Source, read: Callable[[], list[Series]]
) -> list[Series]:
    """The result of `read`, or Unreachable once `catalog_wait_seconds` have passed.

    A source that has just been slow is not waited for: its last result serves meanwhile.
    """
    if (limit := catalog_wait_seconds.get()) is None:
        return read()
    key = (project, name)
    reading = _abandoned.get(key)
    if reading is None or reading.spec != spec or reading.future.done():
        reading = _start(key, spec, read, limit)
    earlier = _recent(key, spec)
    seconds_left = 0 if earlier else reading.since + limit - monotonic()
    if wait([reading.future], max(seconds_left, _LEAST_WAIT_SECONDS)).done:
        _abandoned.pop(key, None)
        return reading.future.result()
    _abandoned[key] = reading
    if earlier:
        return earlier.future.result()
    raise Unreachable(
        f'The source "{name}" has not answered for {monotonic() - reading.since:.0f} s. '
        "It is slow, or a table is locked. Try again shortly."
    )


def _start(key: Hashable, spec: Source, read: Callable[[], list[Series]], limit: float) -> _Reading:
    def keep_if_slow(_: object) -> None:
        if monotonic() - reading.since > limit:
            _slow[key] = (reading, monotonic())
        else:
            _slow.pop(key, None)

    reading = _Reading(spec, monotonic(), in_background(read))
    reading.future.add_done_callback(keep_if_slow)
    return reading


def _recent(key: Hashable, spec: Source) -> _Reading | None:
    reading, ended = _slow.get(key, (None, 0))
    is_usable = reading and reading.spec == spec and monotonic() - ended < _KEPT_SECONDS
    return reading if is_usable else None
