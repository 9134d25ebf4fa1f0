"""Chooses the reader for a URL."""

from collections.abc import Callable

import pyarrow as pa

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.gateways.sources.sql.dialects.generic import Alchemy
from dds_pipelines.gateways.sources.sql.dialects.mariadb import MariaDb
from dds_pipelines.gateways.sources.sql.dialects.sql_server import SqlServer
from dds_pipelines.gateways.sources.sql.dialects.sqlite import Sqlite
from dds_pipelines.sources.sql.database import SqlDatabase

_READERS: dict[str, type[Alchemy]] = {"mysql": MariaDb, "mssql": SqlServer}


def open_dialect(
    url: str, project_folder: ProjectFolder, check_cancelled: Callable[[], None]
) -> Alchemy:
    """Connect to a database other than PostgreSQL, with the dialect that its URL names."""
    # Arrow's own allocator would hold on to some 50 MB more for the two threads that read.
    pa.set_memory_pool(pa.system_memory_pool())
    db = SqlDatabase(url, project_folder.root)
    try:
        if db.dialect == "sqlite":
            return Sqlite(db, check_cancelled, project_folder.private_folder("tmp"))
        return _READERS.get(db.dialect, Alchemy)(db, check_cancelled)
    except BaseException:
        db.close()
        raise
