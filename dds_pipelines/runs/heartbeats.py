"""Signs of life, and the latest trouble, of things that are not runs."""

from dataclasses import dataclass
from datetime import datetime

from dds_pipelines.runs.ledger import storable
from dds_pipelines.storage.connections import Connection

DAEMON = "daemon"
MAIL = "mail"


@dataclass(frozen=True)
class Heartbeat:
    at: datetime
    problem: str | None


def job_heartbeat(flow: str, job: str) -> str:
    return f"{flow}:{job}"


def beat(connection: Connection, name: str, now: datetime, problem: str | None = None) -> None:
    connection.execute(
        """INSERT INTO dds.heartbeats VALUES (%s, %s, %s)
           ON CONFLICT (name) DO UPDATE SET at = excluded.at, problem = excluded.problem""",
        [name, now, problem and storable(problem)],
    )


def heartbeats(connection: Connection) -> dict[str, Heartbeat]:
    rows = connection.execute("SELECT name, at, problem FROM dds.heartbeats")
    return {name: Heartbeat(at, problem) for name, at, problem in rows}
