"""Brings our own tables, in the schema `dds`, up to this release."""

from pathlib import Path

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.storage.connections import (
    Connection,
    connect,
    ensure_schema,
    fetch_value,
    lock,
)

_FOLDER = Path(__file__).parent


def revisions() -> list[str]:
    """Return the numbers of all migrations, in order."""
    # Read from the file names, because importing Alembic would slow down every command.
    return sorted(path.name.split("_")[0] for path in _FOLDER.glob("versions/[0-9]*.py"))


def migrate(connection: Connection, url: str) -> None:
    """Apply the missing migrations. A database of a newer release is refused."""
    known = revisions()
    if _stored_revision(connection) == known[-1]:
        return
    with connection.transaction():
        lock(connection, "migrations")
        stored = _stored_revision(connection)
        if stored is not None and stored not in known:
            raise PermanentError(
                f"The database was written by a newer release (format {stored}; this release "
                f"knows up to {known[-1]}). Upgrade dds-pipelines."
            )
        if stored != known[-1]:
            _upgrade(url)


def _stored_revision(connection: Connection) -> str | None:
    exists = "SELECT 1 FROM pg_tables WHERE schemaname = 'dds' AND tablename = 'alembic_version'"
    if not fetch_value(connection, exists):
        return None
    revision: str | None = fetch_value(connection, "SELECT version_num FROM dds.alembic_version")
    return revision


def _upgrade(url: str) -> None:
    from alembic import command
    from alembic.config import Config
    from sqlalchemy import NullPool, create_engine

    with connect(url) as connection:
        ensure_schema(connection, "dds")
        connection.autocommit = False
        engine = create_engine(
            "postgresql+psycopg://", creator=lambda: connection, poolclass=NullPool
        )
        with engine.begin() as transaction:
            config = Config(attributes={"connection": transaction})
            config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
            command.upgrade(config, "head")
