"""What monitoring and operators see of an importer, and what they can do about it.

Everything here goes by the importer's name, and works while its config is broken.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from pathlib import Path

import psycopg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import format_time
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import DdsError, InvalidConfig, UsageError
from dds_pipelines.importers.config.loader import load_importers, require_importer
from dds_pipelines.importers.delivery import acceptances
from dds_pipelines.importers.delivery.inbox import Delivery, Inbox, Lock
from dds_pipelines.importers.history.stops import forget_stop
from dds_pipelines.importers.importer import Importer, latest_started, settle_failures
from dds_pipelines.importers.queries import histories
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State
from dds_pipelines.storage.connections import try_lock

_BUSY = "An import is running. Wait for its end, or cancel it."


@dataclass(frozen=True)
class Status:
    """The answer of an importer's status page."""

    ok: bool
    state: str
    last_import: str
    lock: Lock | None = None

    @property
    def http_code(self) -> int:
        return 200 if self.ok else 500

    @property
    def text(self) -> str:
        return f"{self.state}\n{self.last_import}"


@dataclass(frozen=True)
class InboxState:
    """An inbox's lock and waiting deliveries, for the importer's page."""

    folder: Path
    lock: Lock | None
    # In the order of their import.
    waiting: Sequence[Delivery]

    @property
    def locked_delivery(self) -> Delivery | None:
        """The waiting delivery that has the name of the one at which the inbox was locked."""
        return next((d for d in self.waiting if self.lock and d.name == self.lock.delivery), None)


def importer_status(
    project_folder: ProjectFolder, name: str, now: datetime | None = None
) -> Status:
    """Work out an importer's status. Only an unknown name raises, with UsageError."""
    require_importer(project_folder, name)
    now, importer = now or utc_now(), _if_valid(project_folder, name)
    fault, latest = None, None
    try:
        with project_folder.connect() as connection:
            ledger = Ledger(connection)
            ledger.recover(now)
            latest = latest_started(ledger, importer.id if importer else name)
            if importer and importer.is_overdue(ledger, now):
                fault = "Is overdue"
        last_import = _last_import_line(latest, _zone(project_folder))
    except (DdsError, psycopg.Error, OSError):
        fault, last_import = "Database is _NOT_ running correctly", "Last import: Unknown"
    if importer is None:
        fault = fault or "Configuration is _NOT_ valid"
    inbox_fault, lock = _inbox_fault(Inbox(project_folder, name))
    fault = inbox_fault or fault
    running = latest is not None and latest.state is State.RUNNING
    state = fault or ("OK, import is running" if running else "OK")
    return Status(not fault, state, last_import, lock)


def inbox_state(project_folder: ProjectFolder, name: str) -> InboxState:
    """Look at an importer's inbox, even if its config is broken."""
    require_importer(project_folder, name)
    inbox = Inbox(project_folder, name)
    waiting = (_if_valid(project_folder, name) or inbox).deliveries()
    return InboxState(inbox.folder, inbox.current_lock(), waiting)


def unlock(
    inbox: Inbox,
    *,
    reject: Delivery | None = None,
    accept: Delivery | None = None,
    shown_checksum: str = "",
) -> str:
    """Let the importer go on, and say what was done.

    `shown_checksum` names the bytes that a page described to the operator.
    """
    if reject and accept:
        raise UsageError("Either set a delivery aside or accept it, not both.")
    done = ""
    if reject:
        _described_checksum(inbox, reject, shown_checksum)
        done = _set_aside(inbox, reject)
    if accept:
        checksum = _described_checksum(inbox, accept, shown_checksum)
        with inbox.project_folder.connect() as connection:
            acceptances.accept(connection, inbox.importer, checksum)
        done = f"{accept.name} is accepted for the next import. "
    was_locked = inbox.current_lock() is not None
    inbox.unlock()
    return done + ("The inbox is unlocked." if was_locked else "The inbox was not locked.")


def unlock_with_date(
    importer: Importer, delivery: Delivery, valid_from: datetime, user: str, shown_checksum: str
) -> str:
    """Let the importer go on with this date for the delivery, and say what was done."""
    _described_checksum(importer.inbox, delivery, shown_checksum)
    with importer.project_folder.connect() as connection:
        ledger = Ledger(connection)
        with connection.transaction():
            # The lock keeps the sensor from claiming the delivery without its date.
            is_idle = try_lock(connection, *importer.writer_lock)
            if not is_idle or ledger.unfinished(importer.flow, importer.id):
                raise UsageError(_BUSY)
            claim = importer.claim_for(delivery.with_date(valid_from), "adhoc", user)
            ledger.claim([claim], utc_now())
            importer.inbox.unlock()
    date = format_time(valid_from, importer.zone)
    return f"{delivery.name} will be imported as valid from {date}. The inbox is unlocked."


def _described_checksum(inbox: Inbox, delivery: Delivery, shown: str) -> str:
    """The delivery's checksum, unless the lock or the page speaks of other bytes."""
    checksum, lock = delivery.checksum(), inbox.current_lock()
    is_described = shown in ("", checksum)
    if lock and lock.delivery == delivery.name and lock.checksum != checksum:
        is_described = is_described and delivery.identity == _locked_identity(
            inbox.project_folder, lock
        )
    if not is_described:
        raise UsageError(
            f"{delivery.name} has been replaced since it was stopped, so nothing was done. "
            f"Run `dds import unlock {inbox.importer}` to have the new file checked."
        )
    return checksum


def _locked_identity(project_folder: ProjectFolder, lock: Lock) -> str:
    """A LOCKED file from an earlier release names only the run."""
    if lock.identity or not lock.run.isdecimal():
        return lock.identity
    with project_folder.connect() as connection:
        return str(Ledger(connection).get(int(lock.run)).parameters.get("identity"))


def _set_aside(inbox: Inbox, delivery: Delivery) -> str:
    importer, now = _if_valid(inbox.project_folder, inbox.importer), utc_now()
    with inbox.project_folder.connect() as connection, connection.transaction():
        if (
            importer
            and not inbox.current_lock()
            and not try_lock(connection, *importer.writer_lock)
        ):
            raise UsageError(_BUSY)
        job_id = importer.id if importer else inbox.importer
        settle_failures(Ledger(connection), job_id, delivery, now)
        acceptances.withdraw_all(connection, inbox.importer)
        for history in histories(connection, importer) if importer else ():
            forget_stop(history)
        if not delivery.in_inbox:
            return f"{delivery.name} is not in the inbox, and stays where it is. "
        return f"{delivery.name} is set aside as {inbox.set_aside(delivery, now)}. "


def _if_valid(project_folder: ProjectFolder, name: str) -> Importer | None:
    return load_importers(project_folder)[0].get(name)


def _inbox_fault(inbox: Inbox) -> tuple[str | None, Lock | None]:
    try:
        if lock := inbox.current_lock():
            return f"Inbox is locked: Inbox[{inbox.folder}]", lock
        inbox.deliveries()
    except InvalidConfig:
        return "Configuration is _NOT_ valid", None
    except (DdsError, OSError):
        return "Inbox is _NOT_ accessible", None
    return None, None


def _zone(project_folder: ProjectFolder) -> tzinfo:
    with suppress(InvalidConfig):
        return project_folder.zone
    return UTC


def _last_import_line(run: Run | None, zone: tzinfo) -> str:
    def formatted(time: datetime) -> str:
        return time.astimezone(zone).isoformat(timespec="milliseconds")

    if run is None or run.started_at is None:
        return "Last import: Never run"
    started = f"Last import started at: {formatted(run.started_at)}"
    if run.finished_at is None:
        return f"{started} and is still running"
    seconds = int((run.finished_at - run.started_at).total_seconds())
    outcome = "SUCCESS" if run.state is State.SUCCESS else "FAILURE"
    return (
        f"{started} and ended at: {formatted(run.finished_at)}. "
        f"Processing took {seconds} seconds. Outcome was {outcome}"
    )
