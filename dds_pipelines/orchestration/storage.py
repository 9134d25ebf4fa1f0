"""Dagster's storage, in the schema `dagster` of the project's database.

Finding the URL here, rather than in dagster.yaml, keeps it off command lines and lets plain
`dagster dev` start the private server.
"""

import getpass
from typing import Any

from dagster._serdes import ConfigurableClassData
from dagster_postgres import DagsterPostgresStorage
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL

from dds_pipelines.config.home import Home
from dds_pipelines.storage.connections import ensure_schema, fetch_value, lock, with_scheme


class ProjectStorage(DagsterPostgresStorage):
    @classmethod
    def config_type(cls) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config_value(
        cls, inst_data: ConfigurableClassData | None, config_value: Any
    ) -> "ProjectStorage":
        return cls.of(Home.find(), inst_data)

    @classmethod
    def of(cls, home: Home, inst_data: ConfigurableClassData | None = None) -> "ProjectStorage":
        url = _dagster_url(home.database_url)
        created = "SELECT 1 FROM dds.heartbeats WHERE name = 'dagster tables'"
        with home.connect() as connection:
            if fetch_value(connection, created):
                return cls(url, should_autocreate_tables=False, inst_data=inst_data)
            ensure_schema(connection, "dagster")
            with connection.transaction():
                lock(connection, "dagster tables")
                storage = cls(url, inst_data=inst_data)
                connection.execute(
                    "INSERT INTO dds.heartbeats VALUES ('dagster tables', now()) "
                    "ON CONFLICT DO NOTHING"
                )
                return storage


def _dagster_url(url: str) -> str:
    settings = {key: str(value) for key, value in conninfo_to_dict(with_scheme(url)).items()}
    settings["options"] = f"{settings.get('options', '')} -csearch_path=dagster".strip()
    # Dagster's storage needs psycopg2; a bare postgresql:// would pick psycopg 3.
    user, password = settings.pop("user", getpass.getuser()), settings.pop("password", None)
    dagster_url = URL.create("postgresql+psycopg2", user, password, query=settings)
    return dagster_url.render_as_string(hide_password=False)
