"""Waiting for another system with a limit: when silence means that it is gone."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from enum import Enum, auto
from time import monotonic
from typing import TypeAlias, TypeVar
from urllib.parse import unquote

from dds_pipelines.core.errors import PermanentError

T = TypeVar("T")

LOGIN_SECONDS = 30
SILENCE_SECONDS = 120
# How long a server gets to answer a cancel, or a question about another session.
CANCEL_SECONDS, PROBE_SECONDS = 3, 10
_PROBES_PER_LIMIT = 4
# A server that answers, but does not show what a session does, gets this many times the limit.
_UNKNOWN_FACTOR = 30
_TICK_SECONDS = 0.1
_PARAMETER = "silence_timeout"


class Activity(Enum):
    """What a second connection has learnt about a silent session."""

    WORKING = auto()
    UNKNOWN = auto()


# It returns a text if the session is not working, to finish the sentence "..., and ".
Probe: TypeAlias = Callable[[], Activity | str]
NO_ANSWER = "it does not answer on a new connection either"
NOT_WORKING = "it is not working on our query, so the network has stalled"


class Silence:
    """Times one wait for a server. A query that the server is working on may take any time."""

    def __init__(self, limit_seconds: float, probe: Probe | None = None) -> None:
        self._limit, self._probe = limit_seconds, probe
        self.reset()

    def reset(self) -> None:
        """Start anew, because the server has sent or taken something."""
        self._since = self._probed = monotonic()
        self._finding: Activity | str = Activity.WORKING
        self._cancelled: float | None = None

    def note_cancel(self) -> None:
        """Shorten the wait, because the query was cancelled. Any thread may call it."""
        self._cancelled = self._cancelled or monotonic()

    def complaint(self) -> str | None:
        """Why the wait should be given up, if it should. Ask several times a second."""
        now = monotonic()
        if cancelled := self._cancelled:
            return (
                "The server did not answer a cancel." if now - cancelled > CANCEL_SECONDS else None
            )
        silent = f"The server has sent nothing for {now - self._since:.0f} s"
        if self._probe is None:
            return f"{silent}." if now - self._since > self._limit else None
        if isinstance(self._finding, str) and now - self._since > self._limit:
            return f"{silent}, and {self._finding}."
        if self._finding is Activity.UNKNOWN and now - self._since > self._limit * _UNKNOWN_FACTOR:
            return f"{silent}. If its queries take that long, raise `{_PARAMETER}` in the URL."
        if now - self._probed > self._limit / _PROBES_PER_LIMIT:
            self._finding, self._probed = self._probe(), monotonic()
            if self._finding is Activity.WORKING:
                self._since = self._probed
        return None


def split_silence_timeout(url: str) -> tuple[str, float]:
    """The URL without our own parameter, which no driver knows, and that limit in seconds."""
    base, _, query = url.rpartition("?")
    pairs = [pair.partition("=") for pair in query.split("&")]
    written = [unquote(value) for name, _, value in pairs if name == _PARAMETER]
    if not (base and written):
        return url, SILENCE_SECONDS
    if not (written[-1].isdecimal() and int(written[-1])):
        raise PermanentError(f"`{_PARAMETER}` in a URL must be a whole number of seconds, above 0.")
    rest = "&".join("".join(pair) for pair in pairs if pair[0] != _PARAMETER)
    return f"{base}?{rest}" if rest else base, int(written[-1])


def in_background(call: Callable[[], T]) -> Future[T]:
    """Run the call in a thread that can be abandoned: it does not keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future


def await_or_complain(future: Future[T], complaint: Callable[[], str | None]) -> str | None:
    """Wait until the future is done and return None, or return the first complaint."""
    while not wait([future], _TICK_SECONDS).done:
        if reason := complaint():
            return reason
    return None
