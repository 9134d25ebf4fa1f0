"""Events of work that no Dagster run did.

Dagster stores them one at a time, with a dozen statements each, and fails on the second result of
a check for a partition. So they go straight into its tables, as its own storage would put them.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any

import dagster as dg
from dagster._core.events import AssetObservationData, StepMaterializationData
from dagster._core.instance.utils import RUNLESS_JOB_NAME, RUNLESS_RUN_ID
from dagster._core.storage.event_log.schema import (
    AssetCheckExecutionsTable,
    SqlEventLogStorageTable,
)
from dagster_postgres import PostgresEventLogStorage
from sqlalchemy import Connection, text

from dds_pipelines.orchestration.wiring import Event

_EARLIER_RESULTS = text("""
    DELETE FROM asset_check_executions
    USING unnest(:assets, :checks, :partitions) AS new (asset, name, part)
    WHERE (asset_key, check_name, run_id, partition) = (asset, name, '', part)""")


def report_runless(instance: dg.DagsterInstance, events: Sequence[Event]) -> None:
    """All of them, or none."""
    storage = instance.event_log_storage
    assert isinstance(storage, PostgresEventLogStorage)
    entries = [_entry(event) for event in events]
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
            _store_results(connection, list(results.values()))


def _entry(event: Event) -> dg.EventLogEntry:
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
        run_id=RUNLESS_RUN_ID,
        timestamp=time.time(),
        job_name=RUNLESS_JOB_NAME,
        dagster_event=dg.DagsterEvent(kind.value, RUNLESS_JOB_NAME, event_specific_data=data),
    )


def _result(check: dg.AssetCheckEvaluation, row: dict[str, Any], number: int) -> dict[str, Any]:
    return {
        "asset_key": check.asset_key.to_string(),
        "check_name": check.check_name,
        "partition": check.partition and str(check.partition),
        "run_id": RUNLESS_RUN_ID,
        "execution_status": "SUCCEEDED" if check.passed else "FAILED",
        "evaluation_event": row["event"],
        "evaluation_event_timestamp": row["timestamp"],
        "evaluation_event_storage_id": number,
    }


def _store_results(connection: Connection, results: list[dict[str, Any]]) -> None:
    if partitioned := [result for result in results if result["partition"]]:
        columns = {"assets": "asset_key", "checks": "check_name", "partitions": "partition"}
        keys = {name: [result[c] for result in partitioned] for name, c in columns.items()}
        connection.execute(_EARLIER_RESULTS, keys)
    results.sort(key=lambda result: result["evaluation_event_storage_id"])
    connection.execute(AssetCheckExecutionsTable.insert(), results)
