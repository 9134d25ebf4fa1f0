"""Hands waiting runs to Dagster. Launching twice is harmless: only one attempt can start."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import TypeAlias
from uuid import UUID

from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run
from dds_pipelines.runs.run_table import UNOWNED, WAITING, select_runs, update_runs

# Flow, job id and schedule.
Pause: TypeAlias = tuple[str, str, str]
# The channel on which the daemon hears of requested work.
REQUESTS = "dds_requests"


def wake_daemon(ledger: Ledger) -> None:
    """Notify the daemon when the transaction commits, so that it need not wait for its tick."""
    ledger.connection.execute(f"NOTIFY {REQUESTS}")


def launchable(ledger: Ledger, now: datetime) -> list[Run]:
    """Return the due runs that are neither launched nor owned by a live worker."""
    condition = f"{WAITING} AND due_at <= %s AND launch IS NULL AND {UNOWNED} ORDER BY id"
    return select_runs(ledger.connection, condition, [now])


def belong_together(runs: Sequence[Run]) -> list[list[Run]]:
    """Splits one job's runs into those that may share a Dagster run."""
    groups: dict[object, list[Run]] = {}
    for run in runs:
        origin = run.batch or ("schedule" if run.trigger == "schedule" else run.id)
        groups.setdefault((origin, run.attempt, run.first_dagster_run_id), []).append(run)
    return list(groups.values())


def mark_launched(ledger: Ledger, runs: Sequence[Run], launch: UUID, now: datetime) -> bool:
    """Record the launch on those runs that still wait for one, and return whether any did."""
    condition = f"id = ANY(%s) AND launch IS NULL AND {WAITING}"
    ids = [run.id for run in runs]
    return bool(
        update_runs(
            ledger.connection, "launch = %s, launched_at = %s", condition, [launch, now, ids]
        )
    )


def launched_but_waiting(ledger: Ledger) -> dict[UUID, list[Run]]:
    """Return the runs that were launched but that no worker has taken, by launch."""
    found: dict[UUID, list[Run]] = {}
    for run in select_runs(ledger.connection, f"{WAITING} AND launch IS NOT NULL AND {UNOWNED}"):
        if run.launch:
            found.setdefault(run.launch, []).append(run)
    return found


def release(ledger: Ledger, launch: UUID) -> None:
    """Make a launch's waiting runs launchable again."""
    update_runs(ledger.connection, "launch = NULL", f"launch = %s AND {WAITING}", [launch])


def unshown(ledger: Ledger, jobs: Collection[tuple[str, str]], limit: int) -> list[Run]:
    """Return the runs whose ended attempt Dagster does not show yet, such as a command's."""
    condition = f"NOT shown_in_dagster AND state NOT IN ('pending', 'running') AND {UNOWNED}"
    names = [f"{flow}:{job}" for flow, job in jobs]
    return select_runs(
        ledger.connection,
        f"{condition} AND flow || ':' || job = ANY(%s) ORDER BY id LIMIT %s",
        [names, limit],
    )


def mark_shown(ledger: Ledger, runs: Sequence[Run]) -> None:
    """Record that Dagster shows these attempts."""
    ledger.connection.cursor().executemany(
        "UPDATE dds.runs SET shown_in_dagster = true WHERE id = %s AND attempt = %s",
        [(run.id, run.attempt) for run in runs],
    )


def pauses(ledger: Ledger) -> set[Pause]:
    """Return the schedules that are stopped in Dagster."""
    return set(ledger.connection.execute("SELECT flow, job, schedule FROM dds.paused_schedules"))


def store_pauses(ledger: Ledger, current: Collection[Pause]) -> None:
    """Replace the stored set of stopped schedules."""
    if set(current) == pauses(ledger):
        return
    with ledger.connection.transaction():
        ledger.connection.execute("DELETE FROM dds.paused_schedules")
        ledger.connection.cursor().executemany(
            "INSERT INTO dds.paused_schedules VALUES (%s, %s, %s) ON CONFLICT DO NOTHING", current
        )
