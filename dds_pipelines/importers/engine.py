"""Imports one delivery: check, plan every table, then write."""

import hashlib
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Protocol

import psycopg
from psycopg.types.json import Jsonb

from dds_pipelines import __version__
from dds_pipelines.core.progress import Progress
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.delivery import acceptances
from dds_pipelines.importers.delivery.contents import DeliveredFile, delivered_files
from dds_pipelines.importers.delivery.inbox import Delivery, Mode
from dds_pipelines.importers.delivery.reading import DeliveryReader
from dds_pipelines.importers.errors import HardError, SqlFailed, Stopped
from dds_pipelines.importers.history import fingerprints, guards, stops
from dds_pipelines.importers.history.changes import Counts, FileMerge
from dds_pipelines.importers.history.conversion import fit_table
from dds_pipelines.importers.history.deliveries import Deliveries, TableLoad
from dds_pipelines.importers.history.diff import TICK, Diff
from dds_pipelines.importers.history.splice import STEP, Splice
from dds_pipelines.importers.history.table import History
from dds_pipelines.importers.history.undo import against_replaced, undo
from dds_pipelines.importers.importer import Importer
from dds_pipelines.runs.model import Outcome
from dds_pipelines.sources.archives.opening import open_archive
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.storage.connections import Connection
from dds_pipelines.storage.errors import reason_of
from dds_pipelines.tabular.validation import total_failures

log = logging.getLogger(__name__)

# Work tables have no statistics, and a wrong guess must not make a join quadratic.
_SESSION = """SET enable_nestloop = off; SET jit = off; SET work_mem = '64MB';
              SET maintenance_work_mem = '256MB'; SET temp_buffers = '48MB';
              SET TimeZone = 'UTC'; DISCARD TEMP"""


class Publisher(Protocol):
    """An attempt in the ledger, or the stand-in of a dry run."""

    def check_cancelled(self) -> None:
        """Raise if the run has been cancelled."""

    def fence(self, platform: Connection) -> None:
        """Raise unless this attempt may still commit the open transaction."""

    def succeed(self, platform: Connection, outcome: Outcome) -> None:
        """Record the success in the transaction that holds the data."""


class DryRunPublisher:
    """The Publisher of an import that will be rolled back. It records nothing."""

    def check_cancelled(self) -> None: ...
    def fence(self, platform: Connection) -> None: ...
    def succeed(self, platform: Connection, outcome: Outcome) -> None: ...


class Import:
    """The import of one delivery. The caller holds the writer lock on `connection`."""

    def __init__(
        self,
        importer: Importer,
        delivery: Delivery,
        connection: Connection,
        publisher: Publisher,
        run_id: int = 0,
    ) -> None:
        self.importer, self.delivery, self.run_id = importer, delivery, run_id
        self.connection, self.publisher = connection, publisher
        self.is_dry_run = isinstance(publisher, DryRunPublisher)
        self.warnings: list[str] = []
        self._plans: list[FileMerge] = []
        self._stop: Stopped | None = None
        self._missing_keys: list[list[str]] = []

    def run(self, now: datetime) -> Outcome:
        with sql_errors_explained(self.delivery.name, self.publisher):
            set_up_session(self.connection)
            try:
                return self._clean() if self.delivery.mode is Mode.CLEAN else self._import(now)
            except Stopped:
                self._record_stop()
                raise

    def diffs(self) -> list[Diff]:
        """What the delivery has changed at its date. Ask before anything else is written."""
        return [
            against_replaced(s.history, s.start, s.loaded_at)
            if s.replaces
            else Diff.at(s.history, s.start)
            for s in (plan.splice for plan in self._plans)
        ]

    def _import(self, now: datetime) -> Outcome:
        with self.connection.transaction():
            self._plan(now)
            if self.delivery.mode is Mode.WHOLE:
                self._write(STEP)
                return self._finish()
            self.publisher.fence(self.connection)
        self._write(self.importer.properties.chunk_size)
        with self.connection.transaction():
            return self._finish()

    def _warn(self, message: str) -> None:
        log.warning("%s", message)
        self.warnings.append(message)

    def _histories(self) -> list[History]:
        schema, tables = self.importer.schema, [file.table for file in self.importer.files.values()]
        return [History.find(self.connection, schema, table, self.is_dry_run) for table in tables]

    def _plan(self, now: datetime) -> None:
        histories, delivery, layout = self._histories(), self.delivery, self.importer.layout
        self.importer.require_date(delivery)
        options = next(iter(self.importer.files.values()))
        with open_archive(delivery.path, delivery.name, layout.limits, options) as archive:
            fixed = {history.name: history.headers for history in histories}
            scratch = self.importer.scratch_folder
            files = delivered_files(archive, self.importer.files, fixed, scratch, self._warn)
            log.info("%s has every file and header that is expected.", delivery.name)
            content = None
            if delivery.mode is Mode.TRANSACTIONAL or histories[0].unfinished:
                date = delivery.valid_from and delivery.valid_from.timestamp()
                content = _digest([delivery.checksum(), date, *map(self._rules, files)])
            loaded_at = load_time(histories, now, content)
            if histories[0].unfinished and loaded_at != histories[0].latest_stamp:
                histories = self._undo_unfinished(histories, loaded_at)
            for history, file in zip(histories, files, strict=True):
                self._plans.append(self._plan_table(history, file, loaded_at))
        self._stop_unless_accepted(guards.alarms(self.importer, delivery, self._plans, self._warn))
        for plan, file in zip(self._plans, files, strict=True):
            state = {"headers": file.headers, "key": list(file.spec.key), "rules": None}
            plan.history.record(latest_stamp=loaded_at, unfinished=content, **state)

    def _undo_unfinished(self, histories: list[History], now: datetime) -> list[History]:
        """Half a delivery must not stay in the history when another one follows it."""
        halves = [(h, load) for h in histories if (load := Deliveries(h).unfinished())]
        for history, load in halves:
            undo(history, load, now, self.delivery.name, self.importer.scratch_folder)
        if halves:
            self._warn(f"{halves[0][1].name} was only partly written, and has been taken back.")
        set_up_session(self.connection)
        return self._histories()

    def _plan_table(self, history: History, file: DeliveredFile, loaded_at: datetime) -> FileMerge:
        delivery, scratch = self.delivery, self.importer.scratch_folder
        start, deliveries = delivery.valid_from or loaded_at, Deliveries(history)
        zone, rule = None, self.importer.layout.delivery_date
        if delivery.valid_from and not (rule and "%z" in rule.name_format):
            start, zone = deliveries.placed(start, self.importer.zone.key)
        adopt = f"dds import adopt {self.importer.name} {shlex.quote(history.name)}"
        if history.columns() and not history.is_ours:
            raise HardError(f"No import has created {history.name}. Take it over with `{adopt}`.")
        is_new = fit_table(history, file.spec, file.headers, scratch, self._warn)
        deliveries.refuse_misfits(start, loaded_at, adopt)
        time = file.member.modified_at
        load = TableLoad(loaded_at, start, delivery.name, self.run_id, time, zone=zone)
        deliveries.add(replace(load, renamed=history.renamed), file.headers)
        replaces = deliveries.replaced_by(loaded_at) is not None
        splice = Splice(history, start, deliveries.end_of(start), loaded_at, replaces)
        defaults = self.importer.defaults_of(file.spec)
        reader = DeliveryReader(file, defaults, self.publisher.check_cancelled)
        changes, is_whole = FileMerge(splice, reader, self._warn), delivery.mode is Mode.WHOLE
        if is_new and not is_whole:
            history.create_indexes()
        if not (is_new and is_whole and changes.load_new(scratch)):
            rules = self._fingerprint_rules(history, file)
            is_trusted = rules is not None and rules == history.rules
            changes.plan(trust_fingerprints=is_trusted, may_write=is_whole)
        for warning in reader.warnings():
            self._warn(warning)
        return changes

    def _rules(self, file: DeliveredFile) -> str:
        """All that decides which values a raw record stands for."""
        table, defaults = file.table, self.importer.defaults_of(file.spec)
        layout = [sorted(file.headers), file.spec.model_dump(), defaults]
        form = (
            table.dialect if isinstance(table, CsvTable) else [*map(table.arrow_type, file.names)]
        )
        return _digest([__version__, table.names, form, *layout])

    def _fingerprint_rules(self, history: History, file: DeliveredFile) -> str | None:
        identity = history.identity()
        return identity and _digest([identity, self._rules(file)])

    def _stop_unless_accepted(self, alarms: Sequence[guards.Alarm]) -> None:
        if not alarms:
            return
        name, delivery = self.importer.name, self.delivery
        facts = " ".join(alarm.message for alarm in alarms)
        if acceptances.is_accepted(self.connection, name, delivery):
            self._warn(f"An operator has accepted {delivery.name}. {facts}")
            return
        self._stop = Stopped(
            f"{delivery.name} was stopped, and nothing was changed. {facts} If it is right, "
            f"accept it with `dds import unlock {name} --accept FILE`.",
            alarms[0].table,
            alarms[0].check,
        )
        # A dry run goes on, to show what the delivery would change.
        if not self.is_dry_run:
            self._missing_keys = [plan.missing_keys(stops.MOST_KEYS) for plan in self._plans]
            raise self._stop

    def _record_stop(self) -> None:
        with self.connection.transaction():
            for plan, keys in zip(self._plans, self._missing_keys, strict=True):
                stops.forget_stop(plan.history)
                if keys:
                    date, closed = plan.splice.start, plan.counts.closed
                    stops.record_stop(plan.history, self.delivery.name, date, closed, keys)

    def _write(self, chunk_size: int) -> None:
        """Outside a transaction, each chunk is a commit."""
        commits = self.delivery.mode is Mode.TRANSACTIONAL
        for plan in self._plans:
            chunks = plan.chunks(chunk_size)
            progress = Progress(f"{plan.counts.table} written", sum(map(len, chunks)))
            for chunk in chunks:
                self.publisher.check_cancelled()
                with self.connection.transaction():
                    plan.write(chunk)
                    if commits:
                        self.publisher.fence(self.connection)
                progress.advance(len(chunk))

    def _finish(self) -> Outcome:
        """Missing rows are closed only here, when every other change is in."""
        for plan in self._plans:
            plan.close_missing()
            self._record_state(plan)
        tables = [plan.counts for plan in self._plans]
        _reconcile(tables)
        acceptances.withdraw_all(self.connection, self.importer.name)
        splice = self._plans[0].splice
        replaced = Deliveries(splice.history).replaced_by(splice.loaded_at)
        ends = [plan.splice.end for plan in self._plans if not plan.splice.is_latest]
        result = {
            "valid_from": splice.start.isoformat(),
            "valid_to": min(ends).astimezone(UTC).isoformat() if ends else None,
            "replaces": replaced and replaced.name,
            "tables": list(map(asdict, tables)),
        }
        return self._succeed(result, list(map(_report_line, tables)))

    def _record_state(self, plan: FileMerge) -> None:
        history, splice, counts = plan.history, plan.splice, plan.counts
        stops.forget_stop(history)
        if splice.appends:
            Deliveries(history).set_counts(splice.start, counts.new, counts.changed, counts.closed)
        else:
            Deliveries(history).recount(splice.start, splice.end)
        if splice.is_latest:
            rules = self._fingerprint_rules(history, plan.reader.file)
            history.record(
                unfinished=None,
                rules=rules if counts.keys <= fingerprints.MOST_FINGERPRINTS else None,
                open_rows=counts.open_now,
                notations=Jsonb(plan.reader.notations()),
            )
            return
        # The open rows have kept their values, so their fingerprints still hold.
        history.record(unfinished=None, rules=history.rules)
        by_date = {load.valid_from: load for load in Deliveries(history).standing()}
        if following := by_date.get(splice.end):
            guards.warn_of_following(plan, following, self._warn)
        else:
            self._warn(
                f"{history.name} has a change at {splice.end.isoformat()} that no delivery made, "
                f"so {self.delivery.name} holds only until then."
            )

    def _clean(self) -> Outcome:
        with self.connection.transaction():
            if not self.importer.properties.clean_enabled:
                self._warn(
                    f"{self.delivery.name} asks to empty the tables, which is not allowed, so "
                    "nothing was deleted. To allow it, set clean.db.enabled=true in "
                    "config.properties."
                )
                return self._succeed({}, ["Nothing was deleted."])
            deleted = {history.name: history.clean() for history in self._histories()}
            report = [f"{table}: {counted(n, 'row')} deleted." for table, n in deleted.items()]
            return self._succeed({"deleted": deleted}, report)

    def _succeed(self, result: Mapping[str, object], report: list[str]) -> Outcome:
        result = {"delivery": self.delivery.name, "valid_from": None, "tables": [], **result}
        outcome = Outcome(result=result, report=report, warnings=self.warnings, failure=self._stop)
        self.publisher.succeed(self.connection, outcome)
        return outcome


def set_up_session(connection: Connection) -> None:
    """Prepare a connection for writing history tables, and drop its work tables."""
    connection.execute(_SESSION)


@contextmanager
def sql_errors_explained(subject: str, publisher: Publisher) -> Iterator[None]:
    """Raise a hard error in place of psycopg's, unless the run was cancelled."""
    try:
        yield
    except psycopg.Error as error:
        publisher.check_cancelled()
        remedy = "Check that the database is reachable and working, then import again."
        if isinstance(error, psycopg.errors.ProgramLimitExceeded):
            remedy = "The file's rows are too wide for PostgreSQL. Leave columns out of the layout."
        elif isinstance(error, psycopg.DataError):
            remedy = "Have that value corrected, or declare its column as text."
        raise SqlFailed(
            f"An SQL query for {subject} could not be carried out: {reason_of(error)}. {remedy}"
        ) from error


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def load_time(histories: Sequence[History], now: datetime, content: str | None = None) -> datetime:
    """Later than every load time before it, even if the clock stands still or goes back."""
    latest = max(filter(None, (history.latest_stamp for history in histories)), default=None)
    if latest is None:
        return now
    # A transactional delivery that died half-way is completed under its own timestamp.
    if content and all(history.unfinished == content for history in histories):
        return latest.astimezone(UTC)
    return max(now, latest + TICK).astimezone(UTC)


def _reconcile(tables: Sequence[Counts]) -> None:
    found, expected = {c.table: c.open_now for c in tables}, {c.table: c.keys for c in tables}
    for failure in total_failures(found, expected):
        raise HardError(
            f"{failure.column} would have {failure.value:,} open rows, but its file has "
            f"{expected[failure.column]:,}. Look for triggers or other writers on the table."
        )


def _report_line(counts: Counts) -> str:
    return (
        f"{counts.table}: {counted(counts.rows, 'row')}; {counts.new:,} new, "
        f"{counts.changed:,} changed, {counts.closed:,} closed, {counts.unchanged:,} unchanged; "
        f"{counts.unreliable:,} unreliable."
    )
