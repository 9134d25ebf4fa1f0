"""Carries out attempts: the one path by which any flow's work starts and ends."""

import heapq
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Self, TypeAlias, TypeVar

import psycopg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import Cancelled, DdsError, Unreachable, describe
from dds_pipelines.core.waiting import in_background
from dds_pipelines.runs.attempt import Attempt, TimeLimitPassed
from dds_pipelines.runs.clearance import Classifier
from dds_pipelines.runs.ledger import Ledger, WorkerDied
from dds_pipelines.runs.mail import send_reports
from dds_pipelines.runs.model import Claim, Outcome, Run, State

log = logging.getLogger(__name__)
package_log = logging.getLogger("dds_pipelines")

Work: TypeAlias = Callable[[Attempt], Outcome]
T = TypeVar("T")

_WATCH_SECONDS = 0.25
_RECONNECT_SECONDS = 60
# How long work that was told to stop is waited for. After that it is abandoned.
STOP_SECONDS = 5
# The platform needs a moment to launch a retry that was due within the time limit.
_LAUNCH_GRACE_SECONDS = 60


class Worker:
    """Owns runs for as long as it is open, and sends their reports when it closes."""

    def __init__(
        self,
        project_folder: ProjectFolder,
        *,
        dagster_run_id: str | None = None,
        interrupt_means_cancel: Callable[[], bool] = lambda: True,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self.project_folder, self.clock = project_folder, clock
        self._dagster_run_id = dagster_run_id
        self._interrupt_means_cancel = interrupt_means_cancel
        # Set by work that can tell how much its status reports may quote.
        self.classifier: Classifier | None = None
        self._owned: set[int] = set()
        self._attempt: Attempt | None = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        package_log.setLevel(logging.INFO)
        self.ledger = Ledger(self.project_folder.connect())
        self.id = self.ledger.register_worker(self._dagster_run_id)
        self.ledger.recover(self.clock())
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        interrupted = error is not None and not isinstance(error, Exception)
        try:
            if interrupted and self._interrupt_means_cancel():
                self._persist(lambda: self.ledger.cancel_all(list(self._owned), self.clock()))
            with suppress(psycopg.OperationalError):
                closing = "UPDATE dds.workers SET closed_at = now() WHERE id = %s"
                self.ledger.connection.execute(closing, [self.id])
                send_reports(
                    self.project_folder, self.ledger, self.clock(), classifier=self.classifier
                )
        finally:
            self._closed.set()
            self._watcher.join()
            self.ledger.connection.close()

    def claim(self, claims: Iterable[Claim]) -> list[Run]:
        return self._own(self.ledger.claim(claims, self.clock(), self.id))

    def adopt(self, runs: Sequence[Run]) -> list[Run]:
        return self._own(self.ledger.adopt(runs, self.id))

    def attempt(self, run: Run, work: Work, config_hash: str = "") -> Run:
        """Make one attempt, and return the run as it stands then. Failures do not raise."""
        now = self.clock()
        if _is_too_late(run, now):
            reason = describe(TimeLimitPassed(run.retry.max_duration_seconds))
            return self._persist(lambda: self.ledger.give_up(run, reason, now))
        started = self._persist(
            lambda: self.ledger.start(run, now, self.id, config_hash, self._dagster_run_id)
        )
        if started is None:
            return self.ledger.get(run.id)
        attempt = self._attempt = Attempt(started, self.clock)
        package_log.addHandler(attempt.log)
        try:
            return self._carry_out(attempt, work)
        finally:
            self._attempt = None
            package_log.removeHandler(attempt.log)
            with suppress(psycopg.OperationalError):
                attempt.log.store(self.ledger.connection)

    def finish(self, runs: Sequence[Run], work: Work, config_hash: str = "") -> list[Run]:
        """Take the runs to their end in the foreground. While one waits, the others go on."""
        latest = {run.id: run for run in runs}
        queue = sorted((run.due_at, run.id) for run in runs)
        while queue:
            run = self._wait_for(latest[heapq.heappop(queue)[1]])
            before = run.attempt
            if run.is_waiting:
                run = self.attempt(run, work, config_hash)
            latest[run.id] = run
            if run.is_waiting and run.attempt > before:
                heapq.heappush(queue, (run.due_at, run.id))
        return list(latest.values())

    def _own(self, runs: list[Run]) -> list[Run]:
        self._owned.update(run.id for run in runs)
        return runs

    def _wait_for(self, run: Run) -> Run:
        while run.is_waiting and (left := (run.due_at - self.clock()).total_seconds()) > 0:
            time.sleep(min(left, _WATCH_SECONDS))
            run_id = run.id
            run = self._persist(lambda: self.ledger.get(run_id))  # noqa: B023
        return run

    def _carry_out(self, attempt: Attempt, work: Work) -> Run:
        """Run the work in a thread, so that no blocked call holds up a cancel or signal."""
        working = in_background(partial(_outcome_of, work, attempt))
        try:
            while not (attempt.is_cancelled or attempt.is_over_time):
                if wait([working], _WATCH_SECONDS).done:
                    return self._end(attempt.run, working.result())
            stop: DdsError = Cancelled("The run was cancelled.")
            if not attempt.is_cancelled:
                stop = TimeLimitPassed(attempt.run.retry.max_duration_seconds)
            return self._end(attempt.run, self._stop(attempt, working, stop))
        except Exception:
            raise
        except BaseException:
            # A platform that shuts down must not cancel the work: it is tried again.
            stop = Cancelled("Interrupted.") if self._interrupt_means_cancel() else WorkerDied()
            self._end(attempt.run, self._stop(attempt, working, stop))
            raise

    def _stop(self, attempt: Attempt, working: Future[Outcome], reason: DdsError) -> Outcome:
        """Interrupt the work, and abandon it if it does not end. It can then not publish."""

        def interrupt() -> None:
            while not working.done():
                attempt.interrupt()
                wait([working], _WATCH_SECONDS)

        in_background(interrupt)
        if not wait([working], STOP_SECONDS).done:
            log.warning("Run %d did not stop by itself, and is abandoned.", attempt.run.id)
            # The work may be in the midst of using the connection.
            self.ledger = self._persist(self._reconnect)
        elif working.exception() is None:
            outcome = working.result()
            return replace(outcome, failure=reason) if outcome.failure else outcome
        return Outcome(failure=reason)

    def _end(self, run: Run, outcome: Outcome) -> Run:
        ended = self._persist(lambda: self.ledger.end(run, outcome, self.clock()))
        failure = outcome.failure
        foreseen = failure is None or isinstance(failure, DdsError | OSError | psycopg.Error)
        trace = None if foreseen else failure
        if ended.state is State.RETRY:
            pause = max((ended.due_at - self.clock()).total_seconds(), 0)
            message = "Run %d, attempt %d of %d failed, next in %.0f s: %s"
            values = (run.id, run.attempt, run.retry.max_attempts, pause, ended.error)
            log.warning(message, *values, exc_info=trace)
        elif ended.state is State.FAILED:
            log.error("Run %d (%s) failed: %s", run.id, run.title, ended.error, exc_info=trace)
        elif ended.state is State.CANCELLED:
            log.warning("Run %d (%s) was cancelled.", run.id, run.title)
        return ended

    def _persist(self, change: Callable[[], T]) -> T:
        """Repeat a change to the ledger across a restart of the database, which is always safe."""
        deadline = time.monotonic() + _RECONNECT_SECONDS
        while True:
            try:
                if self.ledger.connection.closed:
                    self.ledger = self._reconnect()
                return change()
            except (psycopg.OperationalError, Unreachable):
                if time.monotonic() > deadline:
                    raise
                time.sleep(_WATCH_SECONDS)

    def _reconnect(self) -> Ledger:
        ledger = Ledger(self.project_folder.connect())
        ledger.hold_worker_lock(self.id)
        return ledger

    def _watch(self) -> None:
        """Stores the log as it grows, and stops an attempt that is cancelled or given up."""
        ledger = None
        while not self._closed.wait(_WATCH_SECONDS):
            if (attempt := self._attempt) is None:
                continue
            with suppress(psycopg.Error, Unreachable):
                if ledger is None or ledger.connection.closed:
                    ledger = self._reconnect()
                attempt.log.store(ledger.connection)
                run = ledger.get(attempt.run.id)
                current = run.attempt == attempt.run.attempt and run.state is State.RUNNING
                if run.state is not State.SUCCESS and (run.cancel_requested or not current):
                    attempt.cancel()
        if ledger is not None:
            ledger.connection.close()


def _outcome_of(work: Work, attempt: Attempt) -> Outcome:
    try:
        return work(attempt)
    except Exception as error:
        return Outcome(failure=error)


def _is_too_late(run: Run, now: datetime) -> bool:
    if run.started_at is None or (now - run.due_at).total_seconds() < _LAUNCH_GRACE_SECONDS:
        return False
    return run.retry.is_over(run.started_at, now)
