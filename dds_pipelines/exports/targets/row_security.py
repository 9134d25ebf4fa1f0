"""Keeps reader logins from exported series above their clearance, by row-level security.

The policies let a reader see a row only if `dds.series_levels` clears its series. They leave
every other login alone.
"""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime

from psycopg import sql

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, PermanentError, describe
from dds_pipelines.exports.access.classification import Catalogs, SeriesName
from dds_pipelines.exports.config.files import ConfigFiles
from dds_pipelines.exports.sources.catalog import Series
from dds_pipelines.runs.heartbeats import beat, heartbeats
from dds_pipelines.storage.connections import Connection, fetch_value, lock
from dds_pipelines.storage.table_locks import lock_tables

log = logging.getLogger(__name__)

_HEARTBEAT = "series levels"


def secure_export(platform: Connection, schema: str, series: Sequence[Series]) -> None:
    """Record the series' levels and secure the tables. Call it before their rows are committed."""
    levels = {(one.source, one.point, one.variety): one.confidentiality for one in series}
    with platform.transaction():
        _store(platform, levels)
        secure_tables(platform, schema, max(set(levels.values())))


def secure_tables(connection: Connection, schema: str, level: Confidentiality) -> None:
    """Put the policies on the schema's export tables that a reader below `level` can read.

    Tables that only readers with enough clearance can read get them too, where we own them.
    """
    query = "SELECT name, is_ours, clearance < %s FROM dds.unsecured_tables WHERE schema = %s"
    for name, is_ours, is_exposed in connection.execute(query, [str(level), schema]).fetchall():
        table = sql.Identifier(schema, name).as_string(connection)
        if is_ours:
            lock_tables(connection, [(schema, name)])
            connection.execute("SELECT dds.secure_table(%s::regclass)", [table])
        elif is_exposed:
            raise PermanentError(
                f"A reader login would see {level} data in {table}, which only its owner can "
                f"restrict. Have the database's administrator run `ALTER TABLE {table} OWNER TO "
                f"{sql.Identifier(connection.info.user).as_string(connection)}`, or allow it with "
                f"`dds db reader NAME --clearance {level}`."
            )


def reclassify(project_folder: ProjectFolder, connection: Connection, now: datetime) -> str | None:
    """Bring the exported series to their present levels. Returns the problem, if there is one."""
    catalogs, problem = Catalogs(ConfigFiles(ProjectFolder(project_folder.root))), None
    query = "SELECT source, array_agg(ARRAY[point, variety]) FROM dds.series_levels GROUP BY 1"
    for source, names in connection.execute(query).fetchall():
        try:
            levels = catalogs.of_series([(source, point, variety) for point, variety in names])
        except DdsError as error:
            log.warning("%s", describe(error))
            problem = f'Reader logins go by older levels: the source "{source}" cannot be read.'
        else:
            with connection.transaction():
                _store(connection, levels)
    beat(connection, _HEARTBEAT, now, problem)
    return problem


def reclassify_for_readers(
    project_folder: ProjectFolder, connection: Connection, now: datetime
) -> None:
    """Reclassify if there are reader logins, once for all calls with the same `now`."""
    last = heartbeats(connection).get(_HEARTBEAT)
    if not fetch_value(connection, "SELECT true FROM dds.readers LIMIT 1"):
        connection.execute("DELETE FROM dds.heartbeats WHERE name = %s", [_HEARTBEAT])
    elif last is None or last.at != now:
        reclassify(project_folder, connection, now)


def _store(connection: Connection, levels: Mapping[SeriesName, Confidentiality]) -> None:
    lock(connection, "series levels")
    query = """
        INSERT INTO dds.series_levels
        SELECT * FROM unnest(%s::text[], %s::text[], %s::text[], %s::dds.confidentiality[])
        EXCEPT TABLE dds.series_levels
        ON CONFLICT (source, point, variety) DO UPDATE SET level = excluded.level"""
    names = [[name[part] for name in levels] for part in range(3)]
    connection.execute(query, [*names, list(map(str, levels.values()))])
