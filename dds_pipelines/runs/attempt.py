"""What a flow holds while it works on a run."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import Cancelled, PermanentError
from dds_pipelines.runs.ledger import Ledger, storable
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.storage.connections import Connection

MOST_LOG_LINES = 5000


class TimeLimitPassed(PermanentError):
    """The run has taken longer than its retry policy allows."""

    def __init__(self, seconds: int) -> None:
        super().__init__(
            f"The maximum duration of {seconds} s has passed. Run it again, or raise "
            "`retry.max_duration_seconds`."
        )


class Attempt:
    """One try at a run: its log, its right to publish, and the ways to stop it."""

    def __init__(self, run: Run, clock: Callable[[], datetime] = utc_now) -> None:
        self.run = run
        self.log = _LogBuffer(run.id)
        self._clock = clock
        self._cancelled = threading.Event()
        self._interrupters: list[Callable[[], object]] = []
        self._is_limited = False
        self._credit = timedelta()
        # While work for several runs is under way: when it began, and the others' share of it.
        self._shared: tuple[datetime, float] | None = None

    def enforce_max_duration(self) -> None:
        """Have the worker cut this attempt off once the run's maximum duration has passed."""
        self._is_limited = True

    @contextmanager
    def shared_by(self, runs: int) -> Iterator[None]:
        """Count only this run's share of the time in the block against its maximum duration."""
        self._shared = (self._clock(), 1 - 1 / runs)
        try:
            yield
        finally:
            self._credit, self._shared = self._time_for_others(), None

    @property
    def is_over_time(self) -> bool:
        if not (self._is_limited and self.run.started_at):
            return False
        return self.run.retry.is_over(self.run.started_at, self._clock() - self._time_for_others())

    def _time_for_others(self) -> timedelta:
        shared = self._shared
        return self._credit + ((self._clock() - shared[0]) * shared[1] if shared else timedelta())

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self) -> None:
        """Make `check_cancelled` raise. Only `interrupt` also wakes work that is waiting."""
        self._cancelled.set()

    def check_cancelled(self) -> None:
        """Raise if the attempt was stopped. Cheap enough for every batch, from any thread."""
        if self._cancelled.is_set():
            raise Cancelled("The run was cancelled.")

    @contextmanager
    def on_cancel(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Inside the block, a cancel calls `interrupt`, such as `connection.cancel_safe`.

        It is called from another thread, again and again until the block is left.
        """
        self._interrupters.append(interrupt)
        try:
            yield
        finally:
            self._interrupters.remove(interrupt)

    def note_config(self, platform: Connection, config_hash: str) -> None:
        """Record the config's hash, for work that has loaded it anew during the attempt."""
        platform.execute(
            """UPDATE dds.attempts SET config_hash = %(hash)s
               WHERE run_id = %(id)s AND number = %(attempt)s AND config_hash <> %(hash)s""",
            {"hash": config_hash, "id": self.run.id, "attempt": self.run.attempt},
        )

    def fence(self, platform: Connection) -> None:
        """Raise unless this attempt may publish. Call it last in the publishing transaction.

        For data elsewhere, publish inside a transaction on the platform's database, after this.
        """
        Ledger(platform).fence(self.run)

    def succeed(self, platform: Connection, outcome: Outcome) -> None:
        """Like `fence`, for the last part: the run is a success if the transaction commits."""
        ledger = Ledger(platform)
        ledger.fence(self.run, "NO KEY UPDATE")
        ledger.end(self.run, outcome, self._clock())

    def interrupt(self) -> None:
        self.cancel()
        for interrupt in list(self._interrupters):
            with suppress(Exception):
                interrupt()


class _LogBuffer(logging.Handler):
    """Collects the attempt's log, so that logging never waits for the database."""

    def __init__(self, run_id: int) -> None:
        super().__init__(logging.INFO)
        self._run_id = run_id
        self._lines: deque[tuple[int, datetime, str, str]] = deque()
        self._count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._count += 1
        if self._count <= MOST_LOG_LINES or record.levelno >= logging.ERROR:
            at = datetime.fromtimestamp(record.created, UTC)
            line = (self._run_id, at, record.levelname.lower(), storable(record.getMessage()))
            self._lines.append(line)

    def store(self, connection: Connection) -> None:
        with self.lock:  # type: ignore[union-attr]
            lines, self._lines = self._lines, deque()
        if lines:
            query = "INSERT INTO dds.run_log (run_id, at, level, message) VALUES (%s, %s, %s, %s)"
            connection.cursor().executemany(query, lines)
