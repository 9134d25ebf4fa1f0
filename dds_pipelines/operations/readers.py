"""Logins for BI tools: they read the results, and nothing else."""

import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

import psycopg
from psycopg import sql

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import PermanentError, UsageError, suggest
from dds_pipelines.exports import reclassify, secure_tables
from dds_pipelines.project import FLOWS, load_project
from dds_pipelines.storage.cluster import Cluster
from dds_pipelines.storage.connections import Connection, ensure_schema, fetch_value
from dds_pipelines.storage.names import fitted_name
from dds_pipelines.storage.ports import why_not_listen

log = logging.getLogger(__name__)

# Roles belong to the whole server, so each says which database it was made for.
_MARK = "dds reader of {}"
_USUAL_PORTS = range(5433, 5533)
# Each right, and the query that tells whether a role has it.
_CONNECT = (
    "CONNECT ON DATABASE {}",
    "SELECT has_database_privilege(%(role)s, %(name)s, 'CONNECT')",
)
_IN_SCHEMA = (
    ("USAGE ON SCHEMA {}", "SELECT has_schema_privilege(%(role)s, %(name)s, 'USAGE')"),
    (
        "SELECT ON ALL TABLES IN SCHEMA {}",
        """SELECT NOT EXISTS (
            SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = %(name)s AND relkind IN ('r', 'p', 'v', 'm', 'f')
                AND NOT has_table_privilege(%(role)s, c.oid, 'SELECT'))""",
    ),
)
_LATER_TABLES = "ALTER DEFAULT PRIVILEGES IN SCHEMA {} GRANT SELECT ON TABLES TO {}"


@dataclass(frozen=True)
class ReaderLogin:
    """A database login for a BI tool, and what it may read."""

    url: str
    schemas: Sequence[str]
    # It sees no exported series above this level.
    clearance: str


def create_reader(
    project_folder: ProjectFolder,
    name: str,
    only: Sequence[str] = (),
    clearance: Confidentiality = Confidentiality.INTERNAL,
) -> ReaderLogin:
    """Create a reader's login anew, with a new password and the current result schemas."""
    if fitted_name(name) != name or name.startswith("pg_") or name in ("public", "none"):
        raise UsageError(f'"{name}" cannot name a login. Choose one like `powerbi`.')
    if not only and (broken := {problem.file for problem in load_project(project_folder).problems}):
        files = ", ".join(sorted(broken))
        log.warning("Schemas of broken config are left out. Correct %s, and run this again.", files)
    results = sorted({schema for flow in FLOWS for schema in flow.result_schemas(project_folder)})
    for schema in only:
        if schema not in results:
            raise UsageError(f'No job writes to the schema "{schema}". {suggest(schema, results)}')
    schemas, password = list(only or results), secrets.token_urlsafe(24)
    with project_folder.connect() as connection:
        try:
            with connection.transaction():
                _drop(connection, name)
                _create(connection, name, password)
                _grant(connection, name, schemas)
                _limit(connection, name, schemas, clearance)
                if project_folder.cluster:
                    _revoke_from_public(connection)
        except psycopg.errors.InsufficientPrivilege as error:
            raise PermanentError(f"The database login may not manage logins: {error}") from None
        reclassify(project_folder, connection, utc_now())
        host, port, database = connection.info.host, connection.info.port, connection.info.dbname
    if cluster := project_folder.cluster:
        if not cluster.address[0]:
            free = (n for n in _USUAL_PORTS if not why_not_listen("127.0.0.1", n))
            open_to_network(cluster, "127.0.0.1", next(free, _USUAL_PORTS[0]))
        host, port = cluster.address
    place = f"[{host}]" if ":" in host else quote(host, safe="")
    login = f"{quote(name, safe='')}:{password}"
    url = f"postgresql://{login}@{place}:{port}/{quote(database, safe='')}"
    return ReaderLogin(url, schemas, str(clearance))


def remove_reader(project_folder: ProjectFolder, name: str) -> None:
    """Drop a reader's login."""
    with project_folder.connect() as connection, connection.transaction():
        if not _drop(connection, name):
            raise UsageError(f'There is no reader "{name}".')


def open_to_network(cluster: Cluster, host: str, port: int) -> None:
    """Make the private server listen on an address, if its port is free."""
    is_ours = bool(cluster.address[0]) and port == cluster.address[1]
    if reason := why_not_listen(host, 0 if is_ours else port):
        raise UsageError(f"{reason} Choose another with `dds db listen`.")
    cluster.listen(host, port)


def _drop(connection: Connection, name: str) -> bool:
    connection.execute("DELETE FROM dds.readers WHERE name = %s", [name])
    query = "SELECT shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = %s"
    found = connection.execute(query, [name]).fetchone()
    if found is None:
        return False
    if found[0] != _MARK.format(connection.info.dbname):
        raise UsageError(f'The login "{name}" exists and is not a reader of this database.')
    # DROP OWNED takes back its grants, and only a member may ask for that.
    statements = "GRANT {0} TO CURRENT_USER; DROP OWNED BY {0}; DROP ROLE {0}"
    connection.execute(sql.SQL(statements).format(sql.Identifier(name)))
    return True


def _create(connection: Connection, name: str, password: str) -> None:
    # Hashed here, so that the server's log can never hold the password.
    hashed = connection.pgconn.encrypt_password(password.encode(), name.encode(), b"scram-sha-256")
    role, database = sql.Identifier(name), connection.info.dbname
    statements = """
        CREATE ROLE {role} LOGIN PASSWORD {password} CONNECTION LIMIT 30;
        COMMENT ON ROLE {role} IS {mark};
        ALTER ROLE {role} SET default_transaction_read_only = on"""
    mark = _MARK.format(database)
    connection.execute(sql.SQL(statements).format(role=role, password=hashed.decode(), mark=mark))


def _grant(connection: Connection, reader: str, schemas: Sequence[str]) -> None:
    role, login = sql.Identifier(reader), sql.Identifier(fetch_value(connection, "SELECT user"))
    rights = [(connection.info.dbname, *_CONNECT)]
    for schema in schemas:
        ensure_schema(connection, schema)
        connection.execute(sql.SQL(_LATER_TABLES).format(sql.Identifier(schema), role))
        rights += [(schema, *right) for right in _IN_SCHEMA]
    needed = []
    for name, template, is_held in rights:
        right = sql.SQL(template).format(sql.Identifier(name))
        with suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
            connection.execute(sql.SQL("GRANT {} TO {}").format(right, role))
        # GRANT only warns of a right that we hold but may not pass on.
        if not fetch_value(connection, is_held, {"role": reader, "name": name}):
            needed.append(sql.SQL("GRANT {} TO {} WITH GRANT OPTION;").format(right, login))
    if needed:
        statements = sql.SQL(" ").join(needed).as_string(connection)
        raise PermanentError(
            "The database login may not pass on all that a reader needs. Have the database's "
            f"administrator run this, and try again: {statements}"
        )


def _limit(
    connection: Connection, reader: str, schemas: Sequence[str], clearance: Confidentiality
) -> None:
    connection.execute("INSERT INTO dds.readers VALUES (%s, %s)", [reader, str(clearance)])
    query = "SELECT coalesce(max(level), 'public')::text FROM dds.series_levels"
    for schema in schemas:
        secure_tables(connection, schema, Confidentiality(fetch_value(connection, query)))


def _revoke_from_public(connection: Connection) -> None:
    """Revoke PUBLIC's default rights, since they cannot be taken from one role alone."""
    for (database,) in connection.execute("SELECT datname FROM pg_database").fetchall():
        rights = sql.SQL("TEMPORARY" if database == connection.info.dbname else "ALL")
        revoke = sql.SQL("REVOKE {} ON DATABASE {} FROM PUBLIC")
        connection.execute(revoke.format(rights, sql.Identifier(database)))
    if fetch_value(connection, "SELECT to_regnamespace('public')"):
        connection.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
