"""Any database that SQLAlchemy knows, opened for reading only."""

import shlex
import sqlite3
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, NoSuchModuleError, SQLAlchemyError

from dds_pipelines.core.errors import BadData, DdsError, PermanentError, Unreachable
from dds_pipelines.core.gathering import gathered
from dds_pipelines.core.secrets import redact, remember_passwords_in
from dds_pipelines.core.waiting import CANCEL_SECONDS, split_silence_timeout
from dds_pipelines.sources.sql.t_sql import with_leading_ctes
from dds_pipelines.sources.sql.timeouts import ServerSilent, WatchedCalls, within
from dds_pipelines.sources.sql.urls import parse_url
from dds_pipelines.sources.sql.values import BATCH_BYTES, exact_batch, plain_batch, row_batches

_FIRST_BATCH_ROWS, _MOST_BATCH_ROWS = 64, 20_000
_EXTRAS = {"mssql_python": "dds-pipelines[mssql]", "pymysql": "dds-pipelines[mariadb]"}
# SQL Server's errors that are not about the query or its rows, with what to do.
_INTERRUPTIONS = {
    1205: "The query was chosen to end a deadlock.",
    1222: "Another session has held a lock for longer than the URL's `lock_timeout`.",
    3961: "A table was altered or its index rebuilt after the snapshot began. If that happens at "
    "every run, add `snapshot=off` to the URL.",
}
_CONNECTION_HINTS = {
    "Failed to load the driver": "On Debian, install libltdl7 and libgssapi-krb5-2.",
    "certificate verify failed": "Name the certificate's file in the variable SSL_CERT_FILE, or "
    "add `TrustServerCertificate=yes` to the URL to encrypt without checking who answers.",
}


class QueryFailed(BadData):
    """The database refused a query, or could not finish it. Its message may quote data."""


class SqlDatabase:
    """One connection. It never commits, and unless `writable` it refuses writes where it can."""

    def __init__(self, url: str, root: Path, *, writable: bool = False) -> None:
        """A relative SQLite path starts at `root`."""
        remember_passwords_in(url)
        self.label = redact(url)
        url, silence_seconds = split_silence_timeout(url)
        parsed, self.options = parse_url(url)
        self._engine, self._is_writable = _engine(parsed, root, writable), writable
        # MariaDB answers as "mysql", whichever of the two its URL names.
        self.dialect = self._engine.dialect.name.replace("mariadb", "mysql")
        self._cursor: Any = None
        try:
            self.connection = within(self.options.login_seconds, self._log_in)
        except (*self._errors, sqlite3.Error, ServerSilent) as error:
            reason = reason_of(error)
            hints = (hint for mark, hint in _CONNECTION_HINTS.items() if mark in reason)
            raise Unreachable(
                " ".join([f"Cannot connect to {self.label}: {reason}", *hints])
            ) from None
        self.driver: Any = self.connection.connection.driver_connection
        is_remote = self.dialect != "sqlite"
        self._calls = WatchedCalls(self.connection, silence_seconds) if is_remote else None
        sa.event.listen(self.connection, "before_cursor_execute", self._before, retval=True)

    @property
    def _errors(self) -> tuple[type[Exception], type[Exception], type[Exception]]:
        driver = self._engine.dialect.loaded_dbapi
        bad_url = getattr(driver, "ConnectionStringParseError", driver.Error)
        return SQLAlchemyError, driver.Error, bad_url

    def _log_in(self) -> sa.Connection:
        connection, statements = self._engine.connect(), []
        if self.dialect == "mssql":
            statements = [f"SET LOCK_TIMEOUT {self.options.lock_seconds * 1000}"]
        elif self.dialect == "mysql" and not self._is_writable:
            # The server hangs up on a reader that pauses for longer than net_write_timeout.
            statements = ["SET SESSION TRANSACTION READ ONLY", "SET net_write_timeout = 3600"]
        elif self.dialect == "postgresql" and not self._is_writable:
            sa.event.listen(connection, "begin", _begin_postgres)
        for statement in statements:
            connection.exec_driver_sql(statement)
        connection.commit()
        return connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(SQLAlchemyError, ServerSilent):
            self.connection.close()
        self._engine.dispose()

    def rows(self, query: str | sa.Executable, values: Mapping[str, Any] | None = None) -> Any:
        """All rows of a small result. Text is sent as it is; bind `values` with `sa.text`."""
        with self.explained():
            result = self._execute(query, values, stream=False)
            return result.fetchall() if result.returns_rows else []

    def batches(
        self, query: str | sa.Executable, values: Mapping[str, Any] | None = None
    ) -> Generator[pa.RecordBatch, None, None]:
        """The result in batches of a few megabytes, typed as `exact_batch` describes."""
        with self.stream(query, values) as result:
            names = list(result.keys())
            if self._engine.driver != "mssqlpython":
                for rows in row_batches(result, _MOST_BATCH_ROWS):
                    yield exact_batch(names, rows)
                return
            parts = self._arrow_batches(cast(Any, result.cursor))
            for batches in gathered(parts, _measure, _MOST_BATCH_ROWS, BATCH_BYTES // 2):
                yield plain_batch(pa.concat_batches(batches))

    def _arrow_batches(self, cursor: Any) -> Iterator[pa.RecordBatch]:
        # A MAX column has no size, and its next values may be far larger than the last.
        is_open = any(c[1] in (str, bytes) and not 0 < c[3] <= 8000 for c in cursor.description)
        size = _FIRST_BATCH_ROWS
        try:
            while batch := cursor.arrow_batch(size):
                size = size if is_open else next_batch_rows(len(batch), batch.nbytes)
                yield batch
        except RuntimeError as error:  # such as for a sql_variant
            raise self._translated(error) from None

    @contextmanager
    def stream(
        self, query: str | sa.Executable, values: Mapping[str, Any] | None = None
    ) -> Iterator[sa.CursorResult[Any]]:
        with self.explained():
            result = self._execute(query, values, stream=True)
            try:
                yield result
            except BaseException:
                # MySQL's drivers would read the rest of the result before they close it.
                if self.dialect == "mysql":
                    self.interrupt()
                raise
            finally:
                with suppress(Exception):
                    result.cursor.close()
                with suppress(ServerSilent):
                    result.close()

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Use the driver directly, under the same limit for silence as a statement."""
        if self._calls:
            self._calls.call(function, *args)
        else:
            function(*args)

    def interrupt(self) -> None:
        """Stop the running query. Call it from another thread, as `Attempt.on_cancel` does."""
        if self._calls:
            self._calls.note_cancel()
        with suppress(Exception):
            if self.dialect == "sqlite":
                self.driver.interrupt()
            elif self.dialect == "mysql":
                within(CANCEL_SECONDS, self._kill_query)
            elif hasattr(self.driver, "cancel"):
                within(CANCEL_SECONDS, self.driver.cancel)
            else:
                within(CANCEL_SECONDS, self._cursor.cancel)

    def _kill_query(self) -> None:
        with self._engine.connect() as other:
            other.exec_driver_sql(f"KILL QUERY {int(self.driver.thread_id())}")

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the errors of SQLAlchemy and of the driver into ours."""
        try:
            yield
        except ServerSilent as error:
            raise Unreachable(f"The connection to {self.label} was lost: {error}") from None
        except UnicodeError:
            # Its own message would quote the value.
            raise QueryFailed(f"{self.label} holds text that is not valid Unicode.") from None
        except self._errors as error:
            raise self._translated(error) from None

    def _translated(self, error: Exception) -> DdsError:
        cause: Any = error.orig if isinstance(error, DBAPIError) else error
        if self.connection.invalidated or self._engine.dialect.is_disconnect(cause, None, None):
            return Unreachable(f"The connection to {self.label} was lost: {reason_of(error)}")
        if remedy := _INTERRUPTIONS.get(getattr(cause, "native_error", 0)):
            return Unreachable(f"The read from {self.label} was cut short. {remedy}")
        return QueryFailed(f"{self.label} answered: {reason_of(error)}")

    def _execute(
        self, query: str | sa.Executable, values: Mapping[str, Any] | None, *, stream: bool
    ) -> sa.CursorResult[Any]:
        # mssql-python streams anyway, and its Arrow batches would lack the row that this buffers.
        stream &= self._engine.driver != "mssqlpython"
        options = {"stream_results": stream, "no_parameters": isinstance(query, str)}
        if isinstance(query, str):
            return self.connection.exec_driver_sql(query, execution_options=options)
        return self.connection.execute(query, values, execution_options=options)

    def _before(
        self, connection: object, cursor: Any, statement: str, values: object, *_: object
    ) -> tuple[str, object]:
        self._cursor = cursor
        return with_leading_ctes(statement) if self.dialect == "mssql" else statement, values


def _measure(batch: pa.RecordBatch) -> tuple[int, int]:
    return len(batch), batch.nbytes


def next_batch_rows(rows: int, size_bytes: int) -> int:
    """The number of rows to fetch next, judged by the size of the batch before."""
    return max(1, min(rows * BATCH_BYTES // max(size_bytes, 1), rows * 8, _MOST_BATCH_ROWS))


def _sqlite_file(parsed: sa.URL, root: Path) -> Path | None:
    return root / (parsed.database or "") if parsed.get_backend_name() == "sqlite" else None


def open_sqlite(path: Path) -> sqlite3.Connection:
    """Open an existing SQLite file for reading only."""
    if not path.is_file():
        raise Unreachable(
            f"There is no SQLite file {path}. Write sqlite:///data/file.db for a path within "
            "the project, or sqlite:////full/path.db."
        )
    connection = sqlite3.connect(
        f"{path.resolve().as_uri()}?mode=ro",
        uri=True,
        timeout=30,
        isolation_level=None,
        check_same_thread=False,
    )
    # Opening alone reads nothing, so it would accept any file.
    connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    return connection


def _begin_postgres(connection: sa.Connection) -> None:
    """For each transaction, since behind a pooler a session's settings would reach others."""
    cursor = connection.connection.cursor()
    cursor.execute("SET TRANSACTION READ ONLY; SET LOCAL extra_float_digits = 3")


def _engine(parsed: sa.URL, root: Path, writable: bool) -> sa.Engine:
    if path := _sqlite_file(parsed, root):
        create = partial(sqlite3.connect, path, 30, isolation_level=None, check_same_thread=False)
        creator = create if writable else partial(open_sqlite, path)
        return sa.create_engine("sqlite://", creator=creator, poolclass=sa.NullPool)
    settings = {"prepare_threshold": None} if parsed.drivername == "postgresql+psycopg" else {}
    try:
        return sa.create_engine(
            parsed, poolclass=sa.NullPool, pool_reset_on_return=None, connect_args=settings
        )
    except NoSuchModuleError:
        raise PermanentError(
            f'SQLAlchemy knows no database "{parsed.drivername}". '
            "Correct the start of the URL, or install that dialect."
        ) from None
    except ImportError as error:
        package = error.name or parsed.get_driver_name()
        raise PermanentError(
            f"The driver for {parsed.drivername} cannot be loaded ({error}). "
            f"Install it with `pip install {shlex.quote(_EXTRAS.get(package, package))}`."
        ) from None


def reason_of(error: Exception) -> str:
    """The driver's own message, on one line and free of secrets."""
    cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
    parts: Sequence[object] = cause.args or (type(cause).__name__,)
    text = getattr(cause, "ddbc_error", "") or " ".join(map(str, parts))
    return redact(" ".join(text.split()))
