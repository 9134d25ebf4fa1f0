"""A PostgreSQL connection that gives up on a server which has gone silent."""

import os
import socket
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Self, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo
from psycopg.waiting import Wait

from dds_pipelines.core.waiting import (
    CANCEL_SECONDS,
    NO_ANSWER,
    NOT_WORKING,
    PROBE_SECONDS,
    Activity,
    Silence,
)

T = TypeVar("T")

_ACTIVE = pq.TransactionStatus.ACTIVE
# One row of pg_stat_activity, in words.
SESSION_IN_WORDS = """
    CASE WHEN coalesce(pid, 0) = 0 THEN 'a prepared transaction'
    ELSE 'session ' || pid || ' (' || concat_ws(', ',
        'login ' || usename, 'program ' || nullif(application_name, ''),
        state || coalesce(to_char(xact_start, '" since "YYYY-MM-DD HH24:MI:SS TZ'), '')) || ')'
    END"""
_SERVER = "extract(epoch FROM pg_postmaster_start_time())::text"
# As a number, since the server's DateStyle is not yet set.
_IDENTITY = f"SELECT {_SERVER}, pg_backend_pid(), extract(epoch FROM now())"
_TERMINATE = f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                 WHERE {_SERVER} = %s AND pid = %s AND extract(epoch FROM backend_start) <= %s"""
# Our own sessions wait for each other for as long as their work takes, and time out themselves.
_ACTIVITY = f"""
    SELECT {_SERVER}, own.state, own.wait_event_type,
        (SELECT string_agg({SESSION_IN_WORDS}, ' and ')
         FROM unnest(pg_blocking_pids(own.pid)) pid LEFT JOIN pg_stat_activity USING (pid)
         WHERE own.wait_event <> 'advisory'
           AND application_name IS DISTINCT FROM own.application_name)
    FROM (SELECT) once LEFT JOIN pg_stat_activity own ON own.pid = %s"""


class WatchedConnection(psycopg.Connection[tuple[Any, ...]]):
    """Each wait for the server ends with an OperationalError once `Silence` complains."""

    _limit_seconds: float
    _session: "_Session | None" = None
    _silence: Silence | None = None
    _complaint: str | None = None

    @classmethod
    def open(cls, settings: dict[str, Any]) -> Self:
        """An autocommit connection. Until `watch` is called, `connect_timeout` limits each wait."""
        connection = cls.connect(autocommit=True, **settings)
        connection._limit_seconds = int(settings["connect_timeout"]) or float("inf")
        return connection

    def watch(self, settings: dict[str, Any], limit_seconds: float) -> None:
        """From now on, ask on a second connection whether a silent query is being worked on."""
        server, pid, now = self.execute(_IDENTITY).fetchall()[0]
        quick = settings | {"connect_timeout": max(2, min(PROBE_SECONDS, int(limit_seconds)))}
        # Behind a connection pool, the session that serves us can change.
        self._session = _Session(quick, server, pid if pid == self.info.backend_pid else None, now)
        self._limit_seconds = limit_seconds

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._timed(gen), *args, **kwargs)
        except psycopg.OperationalError:
            if not self._complaint:
                raise
            # Only by reading does libpq learn that the connection is lost.
            with suppress(psycopg.OperationalError):
                while not self.closed:
                    self.pgconn.consume_input()
            if session := self._session:
                self._session = None
                session.terminate()
            raise psycopg.OperationalError(self._complaint) from None
        except BaseException as error:
            # A signal that strikes inside the generator ends it, so nobody will read the answer.
            if not isinstance(error, Exception) and self.pgconn.transaction_status == _ACTIVE:
                self.pgconn.finish()
            raise

    def await_socket(self, wanted: Wait = Wait.R) -> None:
        """Wait until the socket is ready, for code that drives libpq itself."""
        self.wait(self._until_ready(wanted))

    def cancel_safe(self, *, timeout: float = CANCEL_SECONDS) -> None:
        if self._silence:
            self._silence.note_cancel()
        super().cancel_safe(timeout=timeout)

    def _until_ready(self, wanted: Wait) -> PQGen[None]:
        while not (ready := (yield wanted)):
            pass
        if ready & Wait.R:
            self.pgconn.consume_input()

    def _timed(self, gen: PQGen[T]) -> Generator[Any, Any, T]:
        """Pass the generator's steps through. psycopg resumes it ten times a second in any case."""
        try:
            wanted = next(gen)
            probe = self._session.activity if self._session else None
            silence = self._silence = Silence(self._limit_seconds, probe)
            while True:
                if ready := (yield wanted):
                    silence.reset()
                elif self.pgconn.transaction_status == _ACTIVE:
                    self._cut_if(silence.complaint())
                wanted = gen.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result

    def _cut_if(self, complaint: str | None) -> None:
        """Shut the socket down, so that libpq fails as it does for any lost connection."""
        if complaint:
            self._complaint = complaint
            with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as own:
                own.shutdown(socket.SHUT_RDWR)


@dataclass(frozen=True)
class _Session:
    """Our session as the server knows it, to be reached through a second connection."""

    settings: dict[str, Any] = field(repr=False)
    server: str
    pid: int | None
    started_before: Decimal

    def activity(self) -> Activity | str:
        try:
            [(server, state, waits_for, blockers)] = self._ask(_ACTIVITY, self.pid)
        except psycopg.errors.ConnectionTimeout:
            return NO_ANSWER
        except psycopg.Error:
            # It may only refuse a second session.
            ping = pq.PGconn.ping(make_conninfo(**self.settings).encode())
            return NO_ANSWER if ping == pq.Ping.NO_RESPONSE else Activity.UNKNOWN
        if self.pid is None or server != self.server or state == "disabled":
            return Activity.UNKNOWN
        if blockers:
            return f"our query waits for a lock of {blockers}. End that transaction"
        return Activity.WORKING if state == "active" and waits_for != "Client" else NOT_WORKING

    def terminate(self) -> None:
        """The server may not learn that we have hung up, and would keep the session's locks."""
        with suppress(psycopg.Error):
            hurried = replace(self, settings=self.settings | {"connect_timeout": 2})
            hurried._ask(_TERMINATE, self.server, self.pid, self.started_before)

    def _ask(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with WatchedConnection.open(self.settings) as other:
            return other.execute(query, values).fetchall()
