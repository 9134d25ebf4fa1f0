"""Dagster's storage, in the schema `dagster` of the project's database.

Finding the URL here, rather than in dagster.yaml, keeps it off command lines and lets plain
`dagster dev` start the private server.
"""

from functools import cache
from typing import Any

from dagster import DagsterInstance
from dagster._serdes import ConfigurableClassData
from dagster_postgres import DagsterPostgresStorage
from dagster_postgres.utils import create_pg_engine, set_pg_statement_timeout
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, Engine, event
from sqlalchemy.dialects import plugins
from sqlalchemy.engine import CreateEnginePlugin

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.orchestration.checks import EventLog
from dds_pipelines.orchestration.patches import overrides, patch
from dds_pipelines.orchestration.picks import submit_all_ranges_at_once
from dds_pipelines.runs.heartbeats import beat
from dds_pipelines.storage.connections import ensure_schema, fetch_value, lock, with_scheme

_PLUGIN = "dds_session"
_ready: set[str] = set()


class SessionSettings(CreateEnginePlugin):
    """Sets up each session of Dagster's engines. PgBouncer would refuse `options` in the URL."""

    def update_url(self, url: URL) -> URL:
        return url

    def engine_created(self, engine: Engine) -> None:
        @event.listens_for(engine, "connect", insert=True)
        def set_up(connection: Any, _: object) -> None:
            # Dagster stores times without a zone, in that of the session, and reads them as UTC.
            connection.cursor().execute("SET search_path = dagster; SET timezone = 'UTC'")
            connection.commit()


plugins.register(_PLUGIN, __name__, SessionSettings.__name__)


@overrides()
class ProjectStorage(DagsterPostgresStorage):
    """The storage class that a project's dagster.yaml names."""

    @classmethod
    def config_type(cls) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config_value(
        cls, inst_data: ConfigurableClassData | None, config_value: Any
    ) -> "ProjectStorage":
        project_folder = ProjectFolder.find()
        url = _dagster_url(project_folder.database_url)
        _create_tables(project_folder, url)
        storage = cls(url, should_autocreate_tables=False, inst_data=inst_data)
        patch(storage, "_event_log_storage", EventLog(url, should_autocreate_tables=False))
        use_pool(storage)
        submit_all_ranges_at_once()
        return storage


def use_pool(storage: DagsterInstance | ProjectStorage, statement_timeout_ms: int = 0) -> None:
    """Give the storage pooled connections that survive a restart of the database.

    Dagster's own engines connect anew for every event, or else miss a restart.
    """
    parts: list[Any] = [storage.run_storage, storage.event_log_storage, storage.schedule_storage]
    for part in parts:
        patch(part, "_engine", _engine(part.postgres_url, statement_timeout_ms))


@cache
def _engine(url: str, statement_timeout: int) -> Engine:
    engine = create_pg_engine(
        url, isolation_level="AUTOCOMMIT", pool_size=3, max_overflow=30, pool_pre_ping=True
    )
    if statement_timeout:
        event.listen(engine, "connect", lambda c, _: set_pg_statement_timeout(c, statement_timeout))
    return engine


def _create_tables(project_folder: ProjectFolder, url: str) -> None:
    if url in _ready:
        return
    created = "SELECT 1 FROM dds.heartbeats WHERE name = 'dagster tables'"
    with project_folder.connect() as connection:
        if not fetch_value(connection, created):
            ensure_schema(connection, "dagster")
            with connection.transaction():
                lock(connection, "dagster tables")
                DagsterPostgresStorage(url)
                beat(connection, "dagster tables", utc_now())
    _ready.add(url)


def _dagster_url(url: str) -> str:
    settings = {key: str(value) for key, value in conninfo_to_dict(with_scheme(url)).items()}
    settings["plugin"] = _PLUGIN
    # Without a user, libpq finds one as it does for us. A URL then has no place for the password.
    user = settings.pop("user", None)
    password = settings.pop("password", None) if user else None
    # Dagster's storage needs psycopg2; a bare postgresql:// would pick psycopg 3.
    dagster_url = URL.create("postgresql+psycopg2", user, password, query=settings)
    return dagster_url.render_as_string(hide_password=False)
