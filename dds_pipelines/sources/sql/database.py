"""Any database that SQLAlchemy knows, opened for reading only."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError, SQLAlchemyError

from dds_pipelines.core.errors import BadData, DdsError, PermanentError, Unreachable
from dds_pipelines.core.secrets import redact, remember_passwords_in
from dds_pipelines.core.waiting import CANCEL_SECONDS, LOGIN_SECONDS, split_silence_timeout
from dds_pipelines.sources.sql.timeouts import ServerSilent, WatchedCalls, within
from dds_pipelines.sources.sql.values import exact_batch

_BATCH_BYTES = 2 * 2**20
_FIRST_BATCH_ROWS, _MOST_BATCH_ROWS = 64, 20_000
_DEFAULT_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "postgresql+psycopg2": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}
_SESSION_SETUP = {
    "postgresql": ["SET default_transaction_read_only = on", "SET extra_float_digits = 3"],
    # The server hangs up on a reader that pauses for longer than net_write_timeout.
    "mysql": ["SET SESSION TRANSACTION READ ONLY", "SET SESSION net_write_timeout = 3600"],
}


class QueryFailed(BadData):
    """The database refused a query, or could not finish it. Its message may quote data."""


class SqlDatabase:
    """One connection. It never commits, and where the database can, it refuses writes."""

    def __init__(self, url: str, root: Path) -> None:
        """A relative SQLite path starts at `root`."""
        remember_passwords_in(url)
        self.label = redact(url)
        url, silence_seconds = split_silence_timeout(url)
        self._engine = engine_of(url, root)
        # MariaDB answers as "mysql", whichever of the two its URL names.
        self.dialect = self._engine.dialect.name.replace("mariadb", "mysql")
        self._cursor: Any = None
        written = str(self._engine.url.query.get("connect_timeout", ""))
        login_seconds = int(written) if written.isdecimal() else LOGIN_SECONDS
        try:
            self.connection = within(login_seconds, self._log_in)
        except (SQLAlchemyError, sqlite3.Error, ServerSilent) as error:
            raise Unreachable(f"Cannot connect to {self.label}: {reason_of(error)}") from None
        self.driver: Any = self.connection.connection.driver_connection
        is_remote = self.dialect != "sqlite"
        self._calls = WatchedCalls(self.connection, silence_seconds) if is_remote else None
        sa.event.listen(self.connection, "before_cursor_execute", self._note_cursor)

    def _log_in(self) -> sa.Connection:
        connection = self._engine.connect()
        for statement in _SESSION_SETUP.get(self.dialect, ()):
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
    ) -> Iterator[pa.RecordBatch]:
        """The result in batches of a few megabytes, typed as `exact_batch` describes."""
        with self.stream(query, values) as result:
            names, size = list(result.keys()), _FIRST_BATCH_ROWS
            while rows := result.fetchmany(size):
                batch = exact_batch(names, rows)
                size = next_batch_rows(len(rows), batch.nbytes)
                yield batch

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
        except (SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error) as error:
            raise self._translated(error) from None

    def _translated(self, error: Exception) -> DdsError:
        cause: Any = error.orig if isinstance(error, DBAPIError) else error
        if self.connection.invalidated or self._engine.dialect.is_disconnect(cause, None, None):
            return Unreachable(f"The connection to {self.label} was lost: {reason_of(error)}")
        return QueryFailed(f"{self.label} answered: {reason_of(error)}")

    def _execute(
        self, query: str | sa.Executable, values: Mapping[str, Any] | None, *, stream: bool
    ) -> sa.CursorResult[Any]:
        options = {"stream_results": stream, "no_parameters": isinstance(query, str)}
        if isinstance(query, str):
            return self.connection.exec_driver_sql(query, execution_options=options)
        return self.connection.execute(query, values, execution_options=options)

    def _note_cursor(self, connection: object, cursor: Any, *_: object) -> None:
        self._cursor = cursor


def next_batch_rows(rows: int, size_bytes: int) -> int:
    """The number of rows to fetch next, judged by the size of the batch before."""
    return max(1, min(rows * _BATCH_BYTES // max(size_bytes, 1), rows * 8, _MOST_BATCH_ROWS))


def sqlite_file(url: str, root: Path) -> Path | None:
    """The file that a SQLite URL names, or None for another database."""
    parsed = _parsed(url)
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


def _parsed(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except (ArgumentError, ValueError):
        raise PermanentError(
            f"{redact(url)} is not a database URL. Write it like mysql://user:password@host/name."
        ) from None
    return parsed.set(drivername=_DEFAULT_DRIVERS.get(parsed.drivername, parsed.drivername))


def engine_of(url: str, root: Path) -> sa.Engine:
    """An engine without a pool, with our default driver. It opens SQLite for reading only."""
    if path := sqlite_file(url, root):
        return sa.create_engine(
            "sqlite://", creator=lambda: open_sqlite(path), poolclass=sa.NullPool
        )
    parsed = _parsed(url)
    if parsed.drivername.endswith(("+pymysql", "+mysqldb")):
        # The server sends "?" for each character that the connection's set lacks.
        parsed = parsed.update_query_dict({"charset": "utf8mb4"})
        if "connect_timeout" not in parsed.query:
            parsed = parsed.update_query_dict({"connect_timeout": str(LOGIN_SECONDS)})
    try:
        return sa.create_engine(parsed, poolclass=sa.NullPool, pool_reset_on_return=None)
    except NoSuchModuleError:
        raise PermanentError(
            f'SQLAlchemy knows no database "{parsed.drivername}". '
            "Correct the start of the URL, or install that dialect."
        ) from None
    except ImportError as error:
        package = error.name or parsed.get_driver_name()
        raise PermanentError(
            f"The driver for {parsed.drivername} cannot be loaded ({error}). "
            f"Install it with `pip install {package}`."
        ) from None


def reason_of(error: Exception) -> str:
    """The driver's own message, on one line and free of secrets."""
    cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
    parts: Sequence[object] = cause.args or (type(cause).__name__,)
    return redact(" ".join(" ".join(map(str, parts)).split()))
