"""Time limits for any SQLAlchemy driver: its calls run in threads that can be abandoned."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.waiting import (
    NO_ANSWER,
    NOT_WORKING,
    PROBE_SECONDS,
    Activity,
    Probe,
    Silence,
    await_or_complain,
    in_background,
)
from dds_pipelines.sources.sql.values import row_batches

T = TypeVar("T")

# Too many connections: in all, of this user, and by the user's own limit.
_MYSQL_REFUSALS = (1040, 1203, 1226)
_MYSQL_SESSION = sa.text("SELECT command, state FROM information_schema.processlist WHERE id = :id")
_MYSQL_SENDING = ("Writing to net", "Sending to client")
_ROUND_TRIP_ROWS = 200
_ITERATION_ROWS = 1000


class ServerSilent(Unreachable):
    """The wait for a server was given up, and its connection with it."""


def within(seconds: float, call: Callable[[], T]) -> T:
    """Make a call in a thread, and give it up if it takes too long."""
    return _result(call, Silence(seconds))


class WatchedCalls:
    """Puts each call of a connection and of its cursors under a limit for silence."""

    def __init__(self, connection: sa.Connection, limit_seconds: float) -> None:
        self._driver = cast(Any, connection.connection.driver_connection)
        is_mysql = connection.dialect.name in ("mysql", "mariadb")
        session = self._driver.thread_id() if is_mysql else None
        probe: Probe = partial(_activity, connection.engine, session, limit_seconds)
        self._new_silence = partial(Silence, limit_seconds, probe)
        self._silence = self._new_silence()
        self._loss: ServerSilent | None = None
        # SQLAlchemy's own reflection goes through these too.
        for name in ("execute", "exec_driver_sql", "scalar", "commit", "rollback", "close"):
            setattr(connection, name, partial(self.call, getattr(connection, name)))

    def note_cancel(self) -> None:
        self._silence.note_cancel()

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if self._loss:
            raise ServerSilent(str(self._loss))
        self._silence = self._new_silence()
        try:
            result = _result(partial(function, *args, **kwargs), self._silence)
        except ServerSilent as loss:
            self._loss = loss
            # For PyMySQL: free the abandoned thread, and keep the rest of the result unread.
            with suppress(AttributeError, OSError):
                self._driver._sock.shutdown(socket.SHUT_RDWR)
                self._driver._result.unbuffered_active = False
            raise
        if isinstance(result, sa.CursorResult) and result.returns_rows:
            result.cursor = _WatchedCursor(result.cursor, self)
            result.yield_per(_ITERATION_ROWS)
        return result


class _WatchedCursor:
    def __init__(self, cursor: Any, calls: WatchedCalls) -> None:
        self._cursor, self._calls = cursor, calls
        self._rows: Iterator[Any] = iter(cursor.fetchone, None)
        if hasattr(cursor, "itersize"):
            # With psycopg's cursor on the server, each fetch is a round trip.
            self._rows = chain.from_iterable(iter(partial(cursor.fetchmany, _ROUND_TRIP_ROWS), []))

    def fetchmany(self, size: int = _ITERATION_ROWS) -> list[Any]:
        """Fewer if they are large."""
        return self._calls.call(lambda: next(row_batches(self._rows, size), []))

    def fetchall(self) -> list[Any]:
        return self._calls.call(list, self._rows)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        return partial(self._calls.call, found) if callable(found) else found


def _result(call: Callable[[], T], silence: Silence) -> T:
    future = in_background(call)
    if complaint := await_or_complain(future, silence.complaint):
        raise ServerSilent(complaint)
    return future.result()


def _activity(engine: sa.Engine, mysql_session: int | None, limit_seconds: float) -> Activity | str:
    try:
        return within(min(PROBE_SECONDS, limit_seconds), partial(_ask, engine, mysql_session))
    except ServerSilent:
        return NO_ANSWER
    except DBAPIError as error:
        is_refusal = error.orig and error.orig.args and error.orig.args[0] in _MYSQL_REFUSALS
        return Activity.UNKNOWN if is_refusal or mysql_session is None else NO_ANSWER


def _ask(engine: sa.Engine, mysql_session: int | None) -> Activity | str:
    with engine.connect() as other:
        if mysql_session is None:
            return Activity.UNKNOWN
        found = other.execute(_MYSQL_SESSION, {"id": mysql_session}).first()
    # A proxy or a load balancer hides the session.
    if found is None:
        return Activity.UNKNOWN
    command, state = found[0], found[1] or ""
    if state.startswith("Waiting for") and state.endswith("lock"):
        return f'our query is in the state "{state}". End the transaction that holds the lock'
    return NOT_WORKING if command == "Sleep" or state in _MYSQL_SENDING else Activity.WORKING
