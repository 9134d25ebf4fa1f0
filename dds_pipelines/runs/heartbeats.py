"""Signs of life, and the latest trouble, of things that are not runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from dds_pipelines.runs.ledger import storable
from dds_pipelines.storage.connections import Connection

DAEMON = "daemon"
MAIL = "mail"


@dataclass(frozen=True)
class Heartbeat:
    """When something last reported, and the trouble that it had then."""

    at: datetime
    problem: str | None


def job_heartbeat(flow: str, job: str) -> str:
    """Return the name of the heartbeat that tells whether a job can be started."""
    return f"{flow}:{job}"


def queue_heartbeat(flow: str, job: str) -> str:
    """Return the name of the heartbeat that tells since when a job waits in Dagster's queue."""
    return f"queued:{flow}:{job}"


def store_queued(connection: Connection, since: Mapping[tuple[str, str], datetime]) -> None:
    """Replace all queue heartbeats by these, which are by flow and job."""
    names = [queue_heartbeat(*job) for job in since]
    others = "DELETE FROM dds.heartbeats WHERE starts_with(name, 'queued:') AND name <> ALL(%s)"
    connection.execute(others, [names])
    for name, at in zip(names, since.values(), strict=True):
        beat(connection, name, at)


def beat(connection: Connection, name: str, now: datetime, problem: str | None = None) -> None:
    """Store a heartbeat, in place of the last one of that name."""
    connection.execute(
        """INSERT INTO dds.heartbeats VALUES (%s, %s, %s)
           ON CONFLICT (name) DO UPDATE SET at = excluded.at, problem = excluded.problem""",
        [name, now, problem and storable(problem)],
    )


def forget(connection: Connection, names: Iterable[str]) -> None:
    """Remove these heartbeats."""
    connection.execute("DELETE FROM dds.heartbeats WHERE name = ANY(%s)", [list(names)])


def heartbeats(connection: Connection) -> dict[str, Heartbeat]:
    """Return all heartbeats by name."""
    rows = connection.execute("SELECT name, at, problem FROM dds.heartbeats")
    return {name: Heartbeat(at, problem) for name, at, problem in rows}
