"""Works through an inbox, or through given deliveries: one ledger run for each."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import psycopg

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import Cancelled, DdsError, Unreachable, describe
from dds_pipelines.importers.delivery.inbox import Delivery, Lock
from dds_pipelines.importers.engine import DryRunPublisher, Import
from dds_pipelines.importers.errors import HardError, InboxLocked, Stopped
from dds_pipelines.importers.history.diff import Diff
from dds_pipelines.importers.history.retyping import pending_retypings
from dds_pipelines.importers.importer import (
    FLOW_NAME,
    Importer,
    drop_claims,
    has_died,
    is_run_of,
    latest_started,
    unlock_advice,
)
from dds_pipelines.importers.logs import Logs, open_logs
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.ledger import Superseded
from dds_pipelines.runs.model import Outcome, Run, State
from dds_pipelines.runs.worker import Worker
from dds_pipelines.storage.connections import Connection, lock_for_session, try_lock

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ImportRequest:
    """Who asks for an import, and of which deliveries."""

    trigger: str
    requested_by: str | None = None
    # Without any, the inbox is worked through.
    deliveries: Sequence[Delivery] = ()
    # Whether to wait for a delivery that is still growing, or leave it to the sensor.
    wait: bool = False


def import_deliveries(importer: Importer, worker: Worker, request: ImportRequest) -> Iterator[Run]:
    """Import deliveries in order, yield each ended run, and stop at the first that fails."""
    with sole_writer(importer) as connection, open_logs(importer) as logs:
        session = _Session(importer, worker, request, connection, logs)
        try:
            for delivery in session.deliveries():
                run = session.import_one(delivery)
                yield run
                if run.state is not State.SUCCESS:
                    break
                session.archive(delivery)
        finally:
            session.drop_unused_claims()


class Trial(NamedTuple):
    """The dry run of one delivery."""

    delivery: Delivery
    outcome: Outcome
    # They can be read until the next trial is asked for.
    diffs: Sequence[Diff]


def dry_run(importer: Importer, deliveries: Sequence[Delivery]) -> Iterator[Trial]:
    """The real import, each delivery on top of the one before, in a transaction that is undone.

    Without any deliveries, those of the inbox are tried.
    """
    with sole_writer(importer) as connection, connection.transaction(force_rollback=True):
        chosen = deliveries or importer.sorted_inbox(connection).waiting
        if not chosen:
            for change in pending_retypings(connection, importer):
                log.warning("%s", change)
        for delivery in _still_there(importer, connection, chosen):
            work = Import(importer, delivery, connection, DryRunPublisher())
            try:
                trial = Trial(delivery, work.run(utc_now()), work.diffs())
            except DdsError as error:
                trial = Trial(delivery, Outcome(failure=error, warnings=work.warnings), ())
            yield trial
            if trial.outcome.failure:
                return


def _still_there(
    importer: Importer, connection: Connection, deliveries: Sequence[Delivery]
) -> Iterator[Delivery]:
    """While we waited, one may have been imported, and the next upload begun under its name."""
    for delivery in deliveries:
        if not delivery.in_inbox:
            yield importer.dated(delivery)
            continue
        waiting = {one.identity: one for one in importer.sorted_inbox(connection).waiting}
        if listed := waiting.get(delivery.identity):
            yield delivery if delivery.has_given_date else listed
        else:
            log.warning(
                "%s has changed or left the inbox meanwhile, and is left out.", delivery.name
            )


@contextmanager
def sole_writer(importer: Importer) -> Iterator[Connection]:
    """A connection with the writer lock, which lasts over all commits, and ends with it."""
    with importer.project_folder.connect() as connection:
        if not try_lock(connection, *importer.writer_lock):
            log.info("Waiting for another import into the schema %s to end.", importer.schema)
        lock_for_session(connection, *importer.writer_lock)
        yield connection


class _Session:
    def __init__(
        self,
        importer: Importer,
        worker: Worker,
        request: ImportRequest,
        connection: Connection,
        logs: Logs,
    ) -> None:
        self.importer, self.worker, self.request = importer, worker, request
        self.connection, self.logs, self.inbox = connection, logs, importer.inbox
        # What the sensor has claimed.
        self._claimed = worker.adopt(worker.ledger.unfinished(FLOW_NAME, importer.id))

    def deliveries(self) -> Iterator[Delivery]:
        self._require_unlocked()
        if self.request.deliveries:
            self._archive_leftovers()
            yield from _still_there(self.importer, self.connection, self.request.deliveries)
            return
        announced = None
        # Looked at anew each time: files come, grow and go while we work.
        while not self.inbox.current_lock() and (waiting := self._archive_leftovers()):
            first = waiting[0]
            if (seconds := (self.importer.ready_at(first) - utc_now()).total_seconds()) <= 0:
                yield first
                # A backlog goes by tenths, or listing it would take longer than importing it.
                yield from takewhile(self._is_ready, waiting[1 : len(waiting) // 10])
            elif not self.request.wait:
                return
            else:
                if first.name != announced:
                    log.info("Waiting until %s has stopped growing.", announced := first.name)
                time.sleep(min(seconds, 1))

    def _is_ready(self, delivery: Delivery) -> bool:
        is_stable = self.importer.ready_at(delivery) <= utc_now() and delivery.is_as_listed()
        return is_stable and not self.inbox.current_lock()

    def import_one(self, delivery: Delivery) -> Run:
        run = next((run for run in self._claimed if is_run_of(run, delivery)), None)
        if run is None:
            request = self.request
            claim = self.importer.claim_for(delivery, request.trigger, request.requested_by)
            (run,) = self.worker.claim([claim])
        config_hash = self.importer.config_hash
        if (before := latest_started(self.worker.ledger, self.importer.id)) and has_died(before):
            self.logs.sla(before, self.worker.clock())
        try:
            run = self.worker.attempt(run, partial(self._work, delivery), config_hash)
        except BaseException:
            with suppress(psycopg.Error):
                self._conclude(delivery, self.worker.ledger.get(run.id))
            raise
        self._conclude(delivery, run)
        return run

    def archive(self, delivery: Delivery) -> None:
        with self._traced():
            self.inbox.archive(delivery, self.worker.clock())

    def drop_unused_claims(self) -> None:
        """Their deliveries are gone, have grown again, or wait behind a lock."""
        with suppress(psycopg.OperationalError):
            drop_claims(self.worker.ledger, self.worker.adopt(self._claimed), self.worker.clock())

    def _conclude(self, delivery: Delivery, run: Run) -> None:
        # A run that died gets its line from the next one.
        if run.started_at and run.finished_at and not has_died(run):
            self.logs.sla(run, self.worker.clock())
        if run.state is State.CANCELLED and delivery.in_inbox:
            self.importer.give_up(self.worker.ledger, delivery, [run], self.worker.clock())

    def _require_unlocked(self) -> None:
        if lock := self.inbox.current_lock():
            advice = unlock_advice(self.importer.name, lock)
            why = f"{lock.delivery}: {lock.reason} " if lock.reason else ""
            raise InboxLocked(f"Inbox is locked: Inbox[{self.inbox.folder}]. {why}{advice}")

    def _archive_leftovers(self) -> list[Delivery]:
        with self._traced():
            return self.importer.archive_leftovers(self.connection, self.worker.clock())

    @contextmanager
    def _traced(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self.logs.trace(error)
            raise

    def _work(self, delivery: Delivery, attempt: Attempt) -> Outcome:
        log.info("Importing %s (%s bytes).", delivery.name, f"{delivery.size:,}")
        self.inbox.make_durable(delivery)
        work = Import(self.importer, delivery, self.connection, attempt, attempt.run.id)
        try:
            with attempt.on_cancel(self.connection.cancel_safe):
                outcome = work.run(self.worker.clock())
        except (Cancelled, Superseded):
            raise
        except Exception as error:
            self.logs.trace(error)
            # Whoever gives a file from elsewhere sees the error, and nothing waits behind it.
            if delivery.in_inbox:
                self.inbox.lock(_lock_for(delivery, attempt.run, error))
            result = {"delivery": delivery.name}
            if isinstance(error, HardError) and error.check and error.table:
                result |= {"failed_check": error.check, "failed_table": error.table}
            return Outcome(failure=error, warnings=work.warnings, result=result)
        log.info("Imported %s.\n%s", delivery.name, "\n".join(outcome.report))
        return outcome


def _lock_for(delivery: Delivery, run: Run, error: Exception) -> Lock:
    reason = describe(error)
    if not isinstance(error, DdsError) or error.shows_data:
        reason = f"Its import failed; `dds runs show {run.id}` says why."
    cause = "guard" if isinstance(error, Stopped) else "error"
    return Lock.at(delivery, str(run.id), cause, reason)
