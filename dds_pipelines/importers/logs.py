"""The application log and the SLA log. Only the holder of the writer lock opens them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, tzinfo
from logging.handlers import RotatingFileHandler
from pathlib import Path

from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.secrets import redact
from dds_pipelines.importers.importer import Importer
from dds_pipelines.runs.model import Run, State

ROTATE_AT_BYTES = 10 * 2**20
FILES_KEPT = 10
_UNUSED_FIELDS = (
    "ClientIP",
    "SOAPOperation",
    "SOAPEndpoint",
    "SOAPAction",
    "TargetSOAPOperation",
    "TargetSOAPEndpoint",
)


class Logs:
    """An importer's two open log files."""

    def __init__(self, importer: Importer, application: logging.Handler, sla: logging.Handler):
        self._importer, self._application, self._sla = importer, application, sla

    def trace(self, error: BaseException) -> None:
        """For the file alone: the terminal and the ledger get the message."""
        details = (type(error), error, error.__traceback__)
        record = logging.LogRecord("", logging.ERROR, "", 0, "Hard error:", None, details)
        self._application.handle(record)

    def sla(self, run: Run, now: datetime) -> None:
        line = sla_line(self._importer.name, run, now, self._importer.project_folder.zone)
        self._sla.handle(logging.makeLogRecord({"msg": line}))


@contextmanager
def open_logs(importer: Importer) -> Iterator[Logs]:
    """Open both logs, and copy the package's log records into the application log meanwhile."""
    folder, package_log = importer.project_folder.logs, logging.getLogger("dds_pipelines")
    with (
        closing(_rotating(folder / f"{importer.name}.log")) as application,
        closing(_rotating(folder / f"{importer.name}-sla.log")) as sla,
    ):
        application.setFormatter(_Formatter(importer.project_folder.zone))
        package_log.addHandler(application)
        try:
            yield Logs(importer, application, sla)
        finally:
            package_log.removeHandler(application)


def sla_line(name: str, run: Run, now: datetime, zone: tzinfo) -> str:
    """Format a run as a line of the SLA log, as nsp-util does."""
    started, ended = run.started_at or now, run.finished_at or now
    succeeded = run.state is State.SUCCESS
    delivery = str(run.parameters["delivery"]).replace("\\", "\\\\").replace('"', '\\"')
    records = sum(table["rows"] for table in run.result.get("tables", ()))
    fields = [
        f"{now.astimezone(zone):%d-%m-%Y %H:%M:%S,%f}"[:-3],
        f"[{threading.current_thread().name}]",
        "INFO " if succeeded else "ERROR",
        "dk.sdsd.nsp.slalogdata -",
        f'LogPoint="{name}.process" LogPointUniqId="SDM4.{name}.process"',
        f'StartTime="{_formatted(started, zone)}" EndTime="{_formatted(ended, zone)}"',
        f'Duration="{(ended - started) // timedelta(microseconds=1)} microseconds"',
        f'MessageId="{name}-{int(started.timestamp() * 1000)}"',
        f"RequestSize=0 ReplySize=0 Result={'OK' if succeeded else 'ERROR'}",
        *(f'{field}="<empty>"' for field in _UNUSED_FIELDS),
        f'GenericCallParms(2)= {{ ("input","{delivery}") , ("processed_records","{records}") }}',
    ]
    return " ".join(fields)


def _formatted(time: datetime, zone: tzinfo) -> str:
    return f"{time.astimezone(zone):%Y-%m-%d %H:%M:%S.%f}"[:-3]


def _rotating(path: Path) -> RotatingFileHandler:
    try:
        return RotatingFileHandler(
            path, "a", ROTATE_AT_BYTES, FILES_KEPT, "utf-8", errors="backslashreplace"
        )
    except OSError as error:
        raise Unreachable(f"Cannot write the log {path}: {error.strerror}.") from None


class _Formatter(logging.Formatter):
    def __init__(self, zone: tzinfo) -> None:
        super().__init__()
        self._zone = zone

    def format(self, record: logging.LogRecord) -> str:
        time = _formatted(datetime.fromtimestamp(record.created, self._zone), self._zone)
        # Indented, so that no delivered text can pass for an entry of its own.
        text = "\n    ".join(redact(super().format(record)).splitlines())
        return f"{time} {record.levelname:<7} {text}"
