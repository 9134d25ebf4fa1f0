"""Events of work that no Dagster run did."""

import dagster as dg
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable

from dds_pipelines.orchestration.wiring import Event


def report_runless(instance: dg.DagsterInstance, event: Event) -> None:
    """Dagster has room for one runless result per check and partition, and fails on a second."""
    if isinstance(event, dg.AssetCheckEvaluation) and event.partition is not None:
        columns = AssetCheckExecutionsTable.c
        earlier = AssetCheckExecutionsTable.delete().where(
            columns.asset_key == event.asset_key.to_string(),
            columns.check_name == event.check_name,
            columns.run_id == "",
            columns.partition == str(event.partition),
        )
        with instance.event_log_storage.index_connection() as connection:  # type: ignore[attr-defined]
            connection.execute(earlier)
    instance.report_runless_asset_event(event)
