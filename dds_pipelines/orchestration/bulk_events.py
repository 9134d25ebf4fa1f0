"""Stores many events at once, and events of work that no Dagster run did.

Dagster stores them one at a time, with a dozen statements each, and fails on the second runless
result of a check for a partition. So they go straight into its tables, as its own storage would
put them.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import dagster as dg
from dagster._core.events import AssetObservationData, StepMaterializationData
from dagster._core.instance.utils import RUNLESS_JOB_NAME, RUNLESS_RUN_ID
from dagster._core.storage.event_log.schema import (
    AssetCheckExecutionsTable,
    SqlEventLogStorageTable,
)
from dagster_postgres import PostgresEventLogStorage
from sqlalchemy import Connection, text

from dds_pipelines.orchestration.checks import EventLog, with_targets
from dds_pipelines.orchestration.patches import require

Event: TypeAlias = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation

EVENTS_AT_ONCE = 2000

require(PostgresEventLogStorage, "_event_to_row", "_store_asset_event", "_store_asset_event_tags")

# A run's planned results, or the earlier runless ones. Retention finds a runless result's event
# through its row, so the two go together.
_REPLACED_RESULTS = text("""
    WITH replaced AS (
        DELETE FROM asset_check_executions
        USING unnest(:assets, :checks, CAST(:partitions AS text[])) AS new (asset, name, part)
        WHERE (asset_key, check_name, run_id, partition) = (asset, name, :run, part)
        RETURNING evaluation_event_storage_id)
    DELETE FROM event_logs WHERE id IN (TABLE replaced) AND run_id = ''""")


class Origin(NamedTuple):
    """The step that events belong to. By default they belong to no run."""

    run_id: str = RUNLESS_RUN_ID
    job_name: str = RUNLESS_JOB_NAME
    step_key: str | None = None

    @classmethod
    def of(cls, context: dg.AssetExecutionContext | dg.OpExecutionContext) -> "Origin":
        """The step that is being executed."""
        step = context.get_step_execution_context().step
        return cls(context.run.run_id, context.run.job_name, step.key)


def stores_in_bulk(instance: dg.DagsterInstance) -> bool:
    """Whether the storage is ours, so that we may write to its tables."""
    return isinstance(instance.event_log_storage, EventLog)


def report_in_bulk(
    instance: dg.DagsterInstance, events: Sequence[Event], origin: Origin | None = None
) -> None:
    """Store the events, with the check results last so that they can name their targets.

    Any other storage gets them by Dagster's own means, without the check results of partitions.
    """
    origin = origin or Origin()
    if not stores_in_bulk(instance):
        for event in events:
            if not (isinstance(event, dg.AssetCheckEvaluation) and event.partition):
                instance.report_runless_asset_event(event)
        return
    for start in range(0, len(events), EVENTS_AT_ONCE):
        others, results = split_results(events[start : start + EVENTS_AT_ONCE])
        if others:
            _store(instance, others, origin)
        if results:
            _store(instance, list(with_targets(instance, results)), origin)


def split_results(events: Sequence[Event]) -> tuple[list[Event], list[dg.AssetCheckEvaluation]]:
    """The events that are not check results, and those that are."""
    results = [event for event in events if isinstance(event, dg.AssetCheckEvaluation)]
    return [event for event in events if not isinstance(event, dg.AssetCheckEvaluation)], results


def _store(instance: dg.DagsterInstance, events: Sequence[Event], origin: Origin) -> None:
    storage = instance.event_log_storage
    assert isinstance(storage, PostgresEventLogStorage)
    entries = [_entry(event, origin) for event in events]
    rows = [storage._event_to_row(entry) for entry in entries]
    insert = SqlEventLogStorageTable.insert().returning(
        SqlEventLogStorageTable.c.id, sort_by_parameter_order=True
    )
    with storage.index_transaction() as connection:
        ids = connection.execute(insert, rows).scalars().all()
        storage._store_asset_event_tags(connection, entries, ids)
        latest, results = {}, {}
        for event, entry, row, number in zip(events, entries, rows, ids, strict=True):
            if isinstance(event, dg.AssetCheckEvaluation):
                results[event.asset_check_key, event.partition] = _result(event, row, number)
            else:
                latest[event.asset_key, type(event)] = (number, entry)
        for number, entry in sorted(latest.values()):
            storage._store_asset_event(connection, entry, number)
        if results:
            _store_results(connection, list(results.values()), origin)


def _entry(event: Event, origin: Origin) -> dg.EventLogEntry:
    data: Any
    if isinstance(event, dg.AssetMaterialization):
        kind, data = dg.DagsterEventType.ASSET_MATERIALIZATION, StepMaterializationData(event)
    elif isinstance(event, dg.AssetObservation):
        kind, data = dg.DagsterEventType.ASSET_OBSERVATION, AssetObservationData(event)
    else:
        kind, data = dg.DagsterEventType.ASSET_CHECK_EVALUATION, event
    return dg.EventLogEntry(  # type: ignore[no-untyped-call]
        error_info=None,
        level=logging.INFO,
        user_message="",
        timestamp=time.time(),
        dagster_event=dg.DagsterEvent(
            kind.value, origin.job_name, event_specific_data=data, step_key=origin.step_key
        ),
        **origin._asdict(),
    )


def _result(check: dg.AssetCheckEvaluation, row: dict[str, Any], number: int) -> dict[str, Any]:
    target = check.target_materialization_data
    return {
        "asset_key": check.asset_key.to_string(),
        "check_name": check.check_name,
        "partition": check.partition and str(check.partition),
        "run_id": row["run_id"],
        "execution_status": "SUCCEEDED" if check.passed else "FAILED",
        "evaluation_event": row["event"],
        "evaluation_event_timestamp": row["timestamp"],
        "evaluation_event_storage_id": number,
        "materialization_event_storage_id": target and target.storage_id,
    }


def _store_results(connection: Connection, results: list[dict[str, Any]], origin: Origin) -> None:
    if partitioned := [result for result in results if result["partition"]]:
        columns = {"assets": "asset_key", "checks": "check_name", "partitions": "partition"}
        keys = {name: [result[c] for result in partitioned] for name, c in columns.items()}
        connection.execute(_REPLACED_RESULTS, keys | {"run": origin.run_id})
    results.sort(key=lambda result: result["evaluation_event_storage_id"])
    connection.execute(AssetCheckExecutionsTable.insert(), results)
