"""One importer whose config is valid: what it expects, and when it has work."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import in_utc
from dds_pipelines.importers.config.properties import DEFAULT_PREFIX, Properties
from dds_pipelines.importers.config.spec import FileSpec, Layout
from dds_pipelines.importers.delivery.inbox import Delivery, Inbox, Lock, Mode
from dds_pipelines.importers.delivery.name_format import date_in
from dds_pipelines.importers.errors import BadDelivery
from dds_pipelines.runs.flow import LONGEST_WAIT, Concern, Level, Schedule
from dds_pipelines.runs.ledger import Ledger, WorkerDied
from dds_pipelines.runs.model import Claim, Run, State
from dds_pipelines.storage.connections import Connection, fetch_value, try_lock

log = logging.getLogger(__name__)

FLOW_NAME = "importer"
SENSOR = "inbox"
# A delivery that kills its process, say by the memory it needs, must not do so for ever.
MOST_DEATHS = 3
# The SOR2 specification makes an unparseable optional field a soft error, however many there are.
SOR2_IMPORTER = "sor2importer"
_NEVER = datetime.max.replace(tzinfo=UTC)


class SortedInbox(NamedTuple):
    """The inbox's deliveries, split into those already imported and those that wait."""

    # Their process died between its last commit and archiving them.
    leftovers: list[Delivery]
    waiting: list[Delivery]


@dataclass(frozen=True)
class Importer:
    """One importer with valid config, as a job that the platform schedules and monitors."""

    project_folder: ProjectFolder
    name: str
    layout_path: Path
    properties_path: Path
    layout: Layout
    properties: Properties
    defaults: Mapping[str, str]
    # The layout's files, each with the options that it inherits.
    files: Mapping[str, FileSpec]

    @property
    def flow(self) -> str:
        return FLOW_NAME

    @property
    def id(self) -> str:
        return self.layout.id or self.name

    @property
    def config_hash(self) -> str:
        return self.project_folder.loaded_hash(self.layout_path, self.properties_path)

    @property
    def health_check(self) -> bool:
        return self.layout.health_check

    @property
    def schedules(self) -> Sequence[Schedule]:
        return ()

    @property
    def schema(self) -> str:
        return self.layout.schema_name or self.name

    @property
    def stops_on_unparseable(self) -> bool:
        chosen = self.layout.stop_on_unparseable
        return SOR2_IMPORTER not in (self.name, self.id) if chosen is None else chosen

    @property
    def inbox(self) -> Inbox:
        return Inbox(self.project_folder, self.name)

    @property
    def writer_lock(self) -> tuple[str, str]:
        """By schema, which unlike the importer's name cannot change under a running import."""
        return FLOW_NAME, self.schema

    @property
    def scratch_folder(self) -> Path:
        return self.project_folder.private_folder("imports")

    @property
    def zone(self) -> ZoneInfo:
        """The zone of dates that carry no offset."""
        return ZoneInfo(self.layout.timezone) if self.layout.timezone else self.project_folder.zone

    def deliveries(self) -> list[Delivery]:
        """Those in the inbox, in the order of their import."""
        found = self.inbox.deliveries()
        if not self.layout.delivery_date:
            return found
        # Of two for one date, the later to arrive wins. A name that does not fit locks the inbox.
        return sorted(
            map(self.dated, found),
            key=lambda d: (d.mode is not Mode.CLEAN, d.valid_from or _NEVER, d.changed_at),
        )

    def dated(self, delivery: Delivery) -> Delivery:
        """The delivery with the date in its name, if the layout asks for that."""
        if delivery.valid_from or not (rule := self.layout.delivery_date):
            return delivery
        name = delivery.name if delivery.in_inbox else delivery.path.as_posix()
        date = date_in(name, rule.name_format)
        return replace(delivery, valid_from=date and in_utc(date, self.zone))

    def require_date(self, delivery: Delivery) -> None:
        """Refuse a delivery without a date where the layout expects one."""
        if (rule := self.layout.delivery_date) and not delivery.valid_from:
            example = datetime(2024, 5, 31, 8, tzinfo=UTC).strftime(rule.name_format)
            raise BadDelivery(
                f'{delivery.name} has no date in the format "{rule.name_format}", as in '
                f'"{example}". Rename it, give its date with `--valid-from`, or change '
                "`delivery_date` in the layout."
            )

    def defaults_of(self, file: FileSpec) -> dict[str, str]:
        keys = {name: default_key(file, name) for name in file.columns}
        return {name: self.defaults[key] for name, key in keys.items() if key in self.defaults}

    def ready_at(self, delivery: Delivery) -> datetime:
        return delivery.changed_at + timedelta(seconds=self.properties.stabilization_seconds)

    def claim_for(self, delivery: Delivery, trigger: str, requested_by: str | None = None) -> Claim:
        return Claim(
            flow=FLOW_NAME,
            job=self.id,
            trigger=trigger,
            title=f"{self.name} {delivery.name}",
            parameters={
                "delivery": delivery.name,
                "identity": delivery.identity,
                "mode": delivery.mode.value,
                "given_date": delivery.valid_from.isoformat()
                if delivery.valid_from and delivery.has_given_date
                else None,
            },
            notify=self.layout.notify,
            requested_by=requested_by,
        )

    def sorted_inbox(self, connection: Connection) -> SortedInbox:
        found = self.deliveries()
        identities = ("identity", [delivery.identity for delivery in found])
        runs = Ledger(connection).find(FLOW_NAME, self.id, parameter=identities)
        imported = {run.parameters["identity"] for run in runs if run.state is State.SUCCESS}
        # A delivery keeps the date that it was given, when it is taken up again after a stop.
        dates = {run.parameters["identity"]: run.parameters.get("given_date") for run in runs}
        found = [
            d.with_date(datetime.fromisoformat(date)) if (date := dates.get(d.identity)) else d
            for d in found
        ]
        return SortedInbox(
            [delivery for delivery in found if delivery.identity in imported],
            [delivery for delivery in found if delivery.identity not in imported],
        )

    def archive_leftovers(self, connection: Connection, now: datetime) -> list[Delivery]:
        """For the holder of the writer lock. Returns the deliveries that remain."""
        leftovers, waiting = self.sorted_inbox(connection)
        for delivery in leftovers:
            log.info("%s is imported already, and only archived now.", delivery.name)
            self.inbox.archive(delivery, now)
        return waiting

    def claim_due(self, ledger: Ledger, now: datetime, paused: Collection[str]) -> None:
        if SENSOR in paused:
            return
        if not self.inbox.deliveries() and not ledger.unfinished(FLOW_NAME, self.id):
            return
        with ledger.connection.transaction():
            # Whoever holds the lock is importing, and goes on to the inbox's end.
            if not try_lock(ledger.connection, *self.writer_lock) or self.inbox.current_lock():
                return
            waiting = self.archive_leftovers(ledger.connection, now)
            gone = [
                run
                for run in ledger.unfinished(FLOW_NAME, self.id)
                if run.state is not State.RUNNING and not any(is_run_of(run, d) for d in waiting)
            ]
            drop_claims(ledger, gone, now)
            if not waiting or ledger.unfinished(FLOW_NAME, self.id):
                return
            first = waiting[0]
            if self.ready_at(first) <= now and not self._is_given_up(ledger, first, now):
                ledger.claim([self.claim_for(first, SENSOR)], now)

    def _is_given_up(self, ledger: Ledger, delivery: Delivery, now: datetime) -> bool:
        """Locks the inbox if taking the delivery up again would undo a cancel, or never end."""
        latest = ledger.history(FLOW_NAME, self.id, MOST_DEATHS)
        tries = [run for run in latest if is_run_of(run, delivery) and not run.settled_at]
        cancelled = tries and tries[0].state is State.CANCELLED
        if not cancelled and sum(map(has_died, tries)) < MOST_DEATHS:
            return False
        self.give_up(ledger, delivery, tries, now)
        return True

    def give_up(
        self, ledger: Ledger, delivery: Delivery, tries: Sequence[Run], now: datetime
    ) -> None:
        """Lock the inbox at a delivery whose runs, newest first, were cancelled or died."""
        reason = f"The process died {len(tries)} times during its import."
        if tries[0].state is State.CANCELLED:
            reason = "Its import was cancelled."
        self.inbox.lock(Lock.at(delivery, str(tries[0].id), "stopped", reason))
        mark_handled(ledger, tries, now)

    def concerns(self, ledger: Ledger, now: datetime) -> Iterator[Concern]:
        if lock := self.inbox.current_lock():
            yield Concern(
                Level.FAILED,
                f"The inbox is locked{' at ' * bool(lock.delivery)}{lock.delivery}. {lock.reason}",
                unlock_advice(self.name, lock),
                [int(lock.run)] if lock.run.isdecimal() else [],
            )
        elif self._is_half_written(ledger):
            yield Concern(
                Level.FAILED,
                "A transactional delivery was broken off, so the tables hold only a part of it.",
                f"Import it again, or take it back with `dds import undo {self.name} --yes`.",
            )
        elif (late := self._first_delivery_left(now)) and not ledger.unfinished(FLOW_NAME, self.id):
            reason = f"{late.name} has waited in the inbox for over an hour."
            step = "See that the platform is running, and that the importer's sensor is on."
            yield Concern(Level.OVERDUE, reason, step, page="/automation")
        if not lock and self.is_overdue(ledger, now):
            days = self.properties.most_days_between_runs
            reason = f"No delivery has been imported for over {days:g} days."
            yield Concern(Level.OVERDUE, reason, "Ask the sender why none has reached the inbox.")

    def _is_half_written(self, ledger: Ledger) -> bool:
        query = """SELECT count(unfinished) FROM dds.history_tables
                   WHERE schema_name = %s AND table_name = ANY(%s)"""
        tables = [file.table for file in self.files.values()]
        is_unfinished = fetch_value(ledger.connection, query, [self.schema, tables])
        return bool(is_unfinished) and not ledger.unfinished(FLOW_NAME, self.id)

    def _first_delivery_left(self, now: datetime) -> Delivery | None:
        first = next(iter(self.deliveries()), None)
        return first if first and now - self.ready_at(first) > LONGEST_WAIT else None

    def is_overdue(self, ledger: Ledger, now: datetime) -> bool:
        """Counted from the last import, or else from the first try. Never before that."""
        if (days := self.properties.most_days_between_runs) is None:
            return False
        modes = ("mode", [mode.value for mode in Mode if mode is not Mode.CLEAN])
        imports = ledger.find(FLOW_NAME, self.id, state="success", parameter=modes, newest=1)
        times = [run.finished_at for run in imports if run.finished_at]
        times = times or [run.created_at for run in ledger.find(FLOW_NAME, self.id, oldest=1)]
        return any(now - since > timedelta(days=days) for since in times)

    def tidy(self, ledger: Ledger, now: datetime) -> None:
        self.inbox.trim_archive(
            now - timedelta(days=self.project_folder.settings.retention.delivery_days)
        )


def default_key(file: FileSpec, column: str) -> str:
    """The key in config.properties that holds a column's default value."""
    return f"{DEFAULT_PREFIX}{file.table}.{column}"


def is_run_of(run: Run, delivery: Delivery) -> bool:
    """Whether the run was claimed for this very delivery."""
    return run.parameters.get("identity") == delivery.identity


def latest_started(ledger: Ledger, job_id: str) -> Run | None:
    """The importer's latest run of a delivery that has started."""
    modes = ("mode", [mode.value for mode in Mode])
    return next(iter(ledger.find(FLOW_NAME, job_id, parameter=modes, started=True, newest=1)), None)


def has_died(run: Run) -> bool:
    """Whether the run failed because its process died."""
    return run.error_type == WorkerDied.__name__


def mark_handled(ledger: Ledger, runs: Sequence[Run], now: datetime) -> None:
    """Dismiss these runs, so that they no longer count against their delivery."""
    ledger.dismiss([run.id for run in runs], now)


def drop_claims(ledger: Ledger, runs: Sequence[Run], now: datetime) -> None:
    """End waiting runs in such a way that it does not count as a user's cancel."""
    if runs:
        mark_handled(ledger, runs, now)
        ledger.cancel_all([run.id for run in runs], now)


def settle_failures(ledger: Ledger, job_id: str, delivery: Delivery, now: datetime) -> None:
    """Dismiss the failed runs of deliveries with this name."""
    failures = ledger.find(
        FLOW_NAME, job_id, parameter=("delivery", [delivery.name]), unsettled=True
    )
    mark_handled(ledger, failures, now)


def unlock_advice(name: str, lock: Lock) -> str:
    """The sentence that tells an operator how to lift this lock."""
    command = f"dds import unlock {name}"
    if lock.cause == "guard":
        return (
            f"If the delivery is right, run `{command} --accept FILE`; "
            f"if not, `{command} --reject FILE`."
        )
    return f"Remove the cause and run `{command}`, or use `{command} --reject FILE`."
