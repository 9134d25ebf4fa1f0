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
    """When the transaction commits. Without it, the runs start a few seconds later."""
    ledger.connection.execute(f"NOTIFY {REQUESTS}")


def launchable(ledger: Ledger, now: datetime) -> list[Run]:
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
    condition = f"id = ANY(%s) AND launch IS NULL AND {WAITING}"
    ids = [run.id for run in runs]
    return bool(
        update_runs(
            ledger.connection, "launch = %s, launched_at = %s", condition, [launch, now, ids]
        )
    )


def launched_but_waiting(ledger: Ledger) -> dict[UUID, list[Run]]:
    found: dict[UUID, list[Run]] = {}
    for run in select_runs(ledger.connection, f"{WAITING} AND launch IS NOT NULL AND {UNOWNED}"):
        if run.launch:
            found.setdefault(run.launch, []).append(run)
    return found


def release(ledger: Ledger, launch: UUID) -> None:
    update_runs(ledger.connection, "launch = NULL", f"launch = %s AND {WAITING}", [launch])


def unshown(ledger: Ledger, jobs: Collection[tuple[str, str]], limit: int) -> list[Run]:
    """Attempts that ended outside Dagster, or whose Dagster run did not get to report them."""
    condition = f"NOT shown_in_dagster AND state NOT IN ('pending', 'running') AND {UNOWNED}"
    names = [f"{flow}:{job}" for flow, job in jobs]
    return select_runs(
        ledger.connection,
        f"{condition} AND flow || ':' || job = ANY(%s) ORDER BY id LIMIT %s",
        [names, limit],
    )


def mark_shown(ledger: Ledger, runs: Sequence[Run]) -> None:
    ledger.connection.cursor().executemany(
        "UPDATE dds.runs SET shown_in_dagster = true WHERE id = %s AND attempt = %s",
        [(run.id, run.attempt) for run in runs],
    )


def pauses(ledger: Ledger) -> set[Pause]:
    return set(ledger.connection.execute("SELECT flow, job, schedule FROM dds.paused_schedules"))


def store_pauses(ledger: Ledger, current: Collection[Pause]) -> None:
    if set(current) == pauses(ledger):
        return
    with ledger.connection.transaction():
        ledger.connection.execute("DELETE FROM dds.paused_schedules")
        ledger.connection.cursor().executemany(
            "INSERT INTO dds.paused_schedules VALUES (%s, %s, %s) ON CONFLICT DO NOTHING", current
        )
