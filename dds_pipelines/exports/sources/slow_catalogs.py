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

_STALE_SECONDS = 120


class _Reading(NamedTuple):
    spec: Source
    since: float
    future: Future[list[Series]]


# Readings that someone has given up on. Later callers join them, so a lock costs one thread.
_abandoned: dict[Hashable, _Reading] = {}


def catalog_in_time(
    project: Hashable, name: str, spec: Source, read: Callable[[], list[Series]]
) -> list[Series]:
    """The result of `read`, or Unreachable once `catalog_wait_seconds` have passed."""
    if (limit := catalog_wait_seconds.get()) is None:
        return read()
    reading = _abandoned.get((project, name))
    is_stale = reading and reading.future.done() and monotonic() - reading.since > _STALE_SECONDS
    if reading is None or reading.spec != spec or is_stale:
        reading = _Reading(spec, monotonic(), in_background(read))
    if not wait([reading.future], max(reading.since + limit - monotonic(), 0.2)).done:
        _abandoned[project, name] = reading
        raise Unreachable(
            f'The source "{name}" has not answered for {monotonic() - reading.since:.0f} s. '
            "It is slow, or a table is locked. Try again shortly."
        )
    _abandoned.pop((project, name), None)
    return reading.future.result()
