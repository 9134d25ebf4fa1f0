"""A SQL Server that someone else has started. Its login must be able to create databases."""

import os
import secrets
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy as sa

from dds_pipelines_tests.live import eventually

VARIABLE = "DDS_TEST_SQL_SERVER_URL"
needs_sql_server = pytest.mark.skipif(VARIABLE not in os.environ, reason=f"{VARIABLE} is not set")


@contextmanager
def sql_server_connection(url):
    """A connection that commits each statement."""
    url = sa.make_url(url).set(drivername="mssql+mssqlpython")
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        yield connection


@contextmanager
def sql_server_database():
    """The URL of a new, empty database."""
    server, name = sa.make_url(os.environ[VARIABLE]), f"dds_test_{secrets.token_hex(4)}"
    with sql_server_connection(server) as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        allowed = f"SELECT snapshot_isolation_state FROM sys.databases WHERE name = '{name}'"
        if not connection.exec_driver_sql(allowed).scalar():
            connection.exec_driver_sql(f"ALTER DATABASE {name} SET ALLOW_SNAPSHOT_ISOLATION ON")
        try:
            yield server.set(database=name).render_as_string(hide_password=False)
        finally:
            # The server takes a moment to notice that a session has ended.
            eventually(lambda: _drop(connection, name))


def _drop(connection, name):
    with suppress(sa.exc.DBAPIError):
        return connection.exec_driver_sql(f"DROP DATABASE {name}")
