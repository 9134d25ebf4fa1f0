"""The project as the web server sees it, for as long as the server runs."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, Full, LifoQueue

import psycopg
from psycopg.pq import TransactionStatus
from starlette.responses import Response

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.project import Project, current_project
from dds_pipelines.storage.connections import Connection
from dds_pipelines.web.toolkit.recent import Recent

_IDLE_CONNECTIONS = 4
_ANSWER_SECONDS, _SECRET_SECONDS = 60, 120


class Site:
    """The web server's access to the project, with a pool of database connections."""

    def __init__(self, root: Path) -> None:
        self._database = ProjectFolder(root)
        self.root = self._database.root
        self._idle: LifoQueue[Connection] = LifoQueue(_IDLE_CONNECTIONS)
        self._loading = threading.Lock()
        self.answers: Recent[Future[Response]] = Recent(_ANSWER_SECONDS)
        self.secrets: Recent[str] = Recent(_SECRET_SECONDS)

    @property
    def project_folder(self) -> ProjectFolder:
        """The files as they are now."""
        return ProjectFolder(self.root)

    @property
    def project(self) -> Project:
        # After a change, the requests that arrive together wait for one reading.
        with self._loading:
            return current_project(self.root)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Lend a pooled connection, since Dagster's UI sends dozens of requests for one page."""
        connection = self._reusable() or self._database.connect()
        try:
            yield connection
        finally:
            self._release(connection)

    def close(self) -> None:
        while connection := self._reusable():
            connection.close()

    def _reusable(self) -> Connection | None:
        with suppress(Empty):
            while connection := self._idle.get_nowait():
                try:
                    connection.execute("SELECT")
                    return connection
                except psycopg.OperationalError:
                    connection.close()
        return None

    def _release(self, connection: Connection) -> None:
        if connection.info.transaction_status == TransactionStatus.IDLE:
            with suppress(Full):
                return self._idle.put_nowait(connection)
        return connection.close()
