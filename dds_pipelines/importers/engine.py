"""Imports one delivery: check, plan every table, then write."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Protocol

import psycopg
from psycopg.types.json import Jsonb

from dds_pipelines import __version__
from dds_pipelines.core.progress import Progress
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.delivery import acceptances
from dds_pipelines.importers.delivery.contents import DeliveredFile, delivered_files
from dds_pipelines.importers.delivery.inbox import Delivery, Mode
from dds_pipelines.importers.delivery.name_dates import has_date
from dds_pipelines.importers.delivery.reading import FileReader
from dds_pipelines.importers.errors import HardError, SqlFailed, Stopped
from dds_pipelines.importers.history import fingerprints, guards
from dds_pipelines.importers.history.changes import STEP, Changes, Counts
from dds_pipelines.importers.history.conversion import adapt, column_types
from dds_pipelines.importers.history.table import History
from dds_pipelines.importers.importer import Importer
from dds_pipelines.runs.model import Outcome
from dds_pipelines.sources.archives.opening import open_archive
from dds_pipelines.storage.connections import Connection
from dds_pipelines.tabular.validation import total_failures

log = logging.getLogger(__name__)

# Work tables have no statistics, and a wrong guess must not make a join quadratic.
_SESSION = """SET enable_nestloop = off; SET jit = off; SET work_mem = '64MB';
              SET maintenance_work_mem = '256MB'; SET TimeZone = 'UTC'; DISCARD TEMP"""


class Publisher(Protocol):
    """An attempt in the ledger, or the stand-in of a dry run."""

    def check_cancelled(self) -> None:
        """Raise if the run has been cancelled."""

    def fence(self, platform: Connection) -> None:
        """Raise unless this attempt may still commit the open transaction."""

    def succeed(self, platform: Connection, outcome: Outcome) -> None:
        """Record the success in the transaction that holds the data."""


class DryRun:
    """The Publisher of an import that will be rolled back. It records nothing."""

    def check_cancelled(self) -> None: ...
    def fence(self, platform: Connection) -> None: ...
    def succeed(self, platform: Connection, outcome: Outcome) -> None: ...


class Import:
    """The import of one delivery. The caller holds the writer lock on `connection`."""

    def __init__(
        self, importer: Importer, delivery: Delivery, connection: Connection, publisher: Publisher
    ) -> None:
        self.importer, self.delivery = importer, delivery
        self.connection, self.publisher = connection, publisher
        self.warnings: list[str] = []

    def run(self, now: datetime) -> Outcome:
        with self._sql_errors_explained():
            self.connection.execute(_SESSION)
            if self.delivery.mode is Mode.CLEAN:
                return self._clean()
            with self.connection.transaction():
                stamp, plans = self._plan(now)
                if self.delivery.mode is Mode.WHOLE:
                    self._write(plans, STEP)
                    return self._finish(plans, stamp)
                self.publisher.fence(self.connection)
            self._write(plans, self.importer.properties.chunk_size)
            with self.connection.transaction():
                return self._finish(plans, stamp)

    def _warn(self, message: str) -> None:
        log.warning("%s", message)
        self.warnings.append(message)

    def _histories(self) -> list[History]:
        schema, is_dry_run = self.importer.schema, isinstance(self.publisher, DryRun)
        tables = [file.table for file in self.importer.files.values()]
        return [History.find(self.connection, schema, table, is_dry_run) for table in tables]

    def _plan(self, now: datetime) -> tuple[datetime, list[Changes]]:
        histories, delivery = self._histories(), self.delivery
        with open_archive(delivery.path, delivery.name, self.importer.layout.limits) as archive:
            fixed = {history.name: history.headers for history in histories}
            files = delivered_files(archive, self.importer.files, fixed, self._warn)
            log.info("%s has every file and header that is expected.", delivery.name)
            content = _digest([delivery.checksum(), *map(self._rules, files)])
            stamp = _stamp(histories, content, now)
            plans = [self._plan_table(*pair, stamp) for pair in zip(histories, files, strict=True)]
        self._stop_unless_accepted(guards.alarms(self.importer, delivery.name, plans, self._warn))
        for plan, file in zip(plans, files, strict=True):
            history = plan.history
            history.record(
                headers=list(file.headers),
                key=list(file.spec.key),
                latest_stamp=stamp,
                unfinished=content,
                rules=None,
                dated_delivery=delivery.name if has_date(delivery.name) else history.dated_delivery,
                member_time=file.member.modified_at,
                notations=Jsonb(plan.reader.notations()),
            )
        return stamp, plans

    def _plan_table(self, history: History, file: DeliveredFile, stamp: datetime) -> Changes:
        scratch = self.importer.project_folder.private_folder("imports")
        defaults = self.importer.defaults_of(file.spec)
        reader = FileReader(file, defaults, self.publisher.check_cancelled)
        changes, loaded = Changes(history, reader, stamp, self._warn), False
        if history.columns():
            adapt(history, file, scratch, self._warn)
        else:
            history.create(column_types(file))
            if self.delivery.mode is Mode.WHOLE:
                loaded = changes.load_new(scratch)
            else:
                history.create_index()
        if not loaded:
            rules = self._fingerprint_rules(history, file)
            changes.plan(trust_fingerprints=rules is not None and rules == history.rules)
        for warning in reader.warnings():
            self._warn(warning)
        return changes

    def _rules(self, file: DeliveredFile) -> str:
        """All that decides which values a raw record stands for."""
        csv, defaults = file.csv, self.importer.defaults_of(file.spec)
        layout = [sorted(file.headers), file.spec.model_dump(), defaults]
        return _digest([__version__, csv.names, csv.dialect, *layout])

    def _fingerprint_rules(self, history: History, file: DeliveredFile) -> str | None:
        identity = history.identity()
        return identity and _digest([identity, self._rules(file)])

    def _stop_unless_accepted(self, alarms: Sequence[guards.Alarm]) -> None:
        if not alarms:
            return
        name, delivery = self.importer.name, self.delivery
        facts = " ".join(alarm.message for alarm in alarms)
        if not acceptances.is_accepted(self.connection, name, delivery):
            raise Stopped(
                f"{delivery.name} was stopped, and nothing was changed. {facts} If it is right, "
                f"accept it with `dds import unlock {name} --accept FILE`.",
                alarms[0].table,
                alarms[0].check,
            )
        self._warn(f"An operator has accepted {delivery.name}. {facts}")

    def _write(self, plans: Sequence[Changes], chunk_size: int) -> None:
        """Outside a transaction, each chunk is a commit."""
        commits = self.delivery.mode is Mode.TRANSACTIONAL
        for plan in plans:
            chunks = plan.chunks(chunk_size)
            progress = Progress(f"{plan.counts.table} written", sum(map(len, chunks)))
            for chunk in chunks:
                self.publisher.check_cancelled()
                with self.connection.transaction():
                    plan.write(chunk)
                    if commits:
                        self.publisher.fence(self.connection)
                progress.advance(len(chunk))

    def _finish(self, plans: Sequence[Changes], stamp: datetime) -> Outcome:
        """Missing rows are closed only here, when every other change is in."""
        for plan in plans:
            plan.close_missing()
            rules = self._fingerprint_rules(plan.history, plan.reader.file)
            if plan.counts.keys > fingerprints.MOST_FINGERPRINTS:
                rules = None
            plan.history.record(unfinished=None, rules=rules, open_rows=plan.counts.open_now)
        tables = [plan.counts for plan in plans]
        _reconcile(tables)
        acceptances.withdraw_all(self.connection, self.importer.name)
        result = {"valid_from": stamp.isoformat(), "tables": list(map(asdict, tables))}
        return self._succeed(result, list(map(_report_line, tables)))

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
        outcome = Outcome(result=result, report=report, warnings=self.warnings)
        self.publisher.succeed(self.connection, outcome)
        return outcome

    @contextmanager
    def _sql_errors_explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            self.publisher.check_cancelled()
            raise SqlFailed(
                f"An SQL query for {self.delivery.name} could not be carried out: "
                f"{' '.join(str(error).split())[:1000].rstrip('.')}. Check that the database is "
                "reachable and working, then import again."
            ) from error


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _stamp(histories: Sequence[History], content: str, now: datetime) -> datetime:
    """Later than every stamp before it, even if the clock stands still or goes back."""
    latest = max(filter(None, (history.latest_stamp for history in histories)), default=None)
    if latest is None:
        return now
    # A transactional delivery that died half-way is completed under its own timestamp.
    if all(history.unfinished == content for history in histories):
        return latest
    return max(now, latest + timedelta(microseconds=1))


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
