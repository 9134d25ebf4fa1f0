"""A database's URL: the driver that it names, and the settings in it that are ours."""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.core.secrets import redact
from dds_pipelines.core.waiting import LOGIN_SECONDS

_DEFAULT_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "postgresql+psycopg2": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
    "mssql": "mssql+mssqlpython",
    "sqlserver": "mssql+mssqlpython",
}
_LOCK_SECONDS = 60


@dataclass(frozen=True)
class UrlOptions:
    """The settings in a URL that we carry out ourselves."""

    login_seconds: int
    # For SQL Server.
    lock_seconds: int
    snapshot: bool


def parse_url(url: str) -> tuple[sa.URL, UrlOptions]:
    """The URL as its driver takes it, and our own settings."""
    try:
        parsed = sa.make_url(url)
    except (ArgumentError, ValueError):
        raise PermanentError(
            f"{redact(url)} is not a database URL. Write it like mysql://user:password@host/name."
        ) from None
    # A URL that names an ODBC driver is meant for pyodbc, which is SQLAlchemy's default.
    if not {"driver", "odbc_connect"} & set(map(str.lower, parsed.query)):
        parsed = parsed.set(drivername=_DEFAULT_DRIVERS.get(parsed.drivername, parsed.drivername))
    if (snapshot := parsed.query.get("snapshot", "on")) not in ("on", "off"):
        raise PermanentError(f"In {redact(url)}, `snapshot` must be on or off.")
    options = UrlOptions(
        _seconds(parsed, "connect_timeout", LOGIN_SECONDS),
        _seconds(parsed, "lock_timeout", _LOCK_SECONDS),
        snapshot == "on",
    )
    if parsed.get_backend_name() == "mssql":
        parsed = parsed.difference_update_query(["connect_timeout", "lock_timeout", "snapshot"])
    if parsed.drivername.endswith(("+pymysql", "+mysqldb")):
        # The server sends "?" for each character that the connection's set lacks.
        parsed = parsed.update_query_dict(
            {"charset": "utf8mb4", "connect_timeout": str(options.login_seconds)}
        )
    return parsed, options


def _seconds(url: sa.URL, name: str, default: int) -> int:
    written = str(url.query.get(name, default))
    if not (written.isdecimal() and len(written) < 7):
        raise PermanentError(f"In the database's URL, `{name}` must be whole seconds.")
    return int(written)
