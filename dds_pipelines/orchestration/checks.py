"""Partitioned check results: tying each to its materialization, and finding those that failed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as Target,
)
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecord
from dagster_postgres import PostgresEventLogStorage
from dagster_shared.record import replace
from sqlalchemy import text

from dds_pipelines.orchestration.patches import overrides
from dds_pipelines.runs.dagster_names import PARTITIONED_CHECKS

# The rows that no later result of the same partition has replaced, apart from passes.
_UNPASSED = """
    FROM asset_check_executions e LEFT JOIN runs r USING (run_id)
    WHERE (asset_key, check_name) IN (SELECT * FROM unnest(:assets, :checks))
      AND e.partition {kind} AND execution_status <> 'SUCCEEDED'
      AND NOT EXISTS (
          SELECT FROM asset_check_executions later
          WHERE (later.asset_key, later.check_name) = (e.asset_key, e.check_name)
            AND later.partition {same} AND later.id > e.id
            AND later.execution_status <> 'PLANNED')"""
# Two queries, because no index serves IS NOT DISTINCT FROM.
_OF_PARTITIONS = _UNPASSED.format(kind="IS NOT NULL", same="= e.partition")
_OF_WHOLE_ASSETS = _UNPASSED.format(kind="IS NULL", same="IS NULL")
_WORST = text(f"""
    SELECT DISTINCT ON (asset_key, check_name) asset_key, check_name, e.id
    {_OF_PARTITIONS} AND execution_status = 'FAILED'
    ORDER BY asset_key, check_name,
        evaluation_event::json #>> '{{dagster_event,event_specific_data,severity,__enum__}}'
            = 'AssetCheckSeverity.WARN',
        e.id DESC""")
_STATES = """
    SELECT asset_key, e.partition, CASE
        WHEN execution_status = 'FAILED' THEN 'failed'
        WHEN r.status IS NULL OR r.status IN ('SUCCESS', 'FAILURE', 'CANCELED') THEN 'unanswered'
        ELSE 'under way' END
    {rows} ORDER BY e.id"""


def with_targets(
    instance: dg.DagsterInstance, results: Sequence[dg.AssetCheckEvaluation]
) -> Iterator[dg.AssetCheckEvaluation]:
    """The results, each tied to the latest stored materialization of its partition.

    Without that tie, Dagster takes a result for outdated and shows its partition as missing.
    """
    partitions: defaultdict[dg.AssetKey, set[str]] = defaultdict(set)
    for result in results:
        if result.partition:
            partitions[result.asset_key].add(str(result.partition))
    targets = {key: _latest(instance, key, wanted) for key, wanted in partitions.items()}
    for result in results:
        target = targets.get(result.asset_key, {}).get(result.partition)
        yield replace(result, target_materialization_data=target)


def with_summary(results: Sequence[dg.AssetCheckEvaluation]) -> list[dg.AssetCheckEvaluation]:
    """One check's results, and one for all of them, which a run without partitions must give."""
    if not any(result.partition for result in results):
        return list(results)
    failed = [result for result in results if not result.passed]
    is_mild = all(result.severity is dg.AssetCheckSeverity.WARN for result in failed)
    summary = dg.AssetCheckEvaluation(
        results[0].asset_key,
        results[0].check_name,
        passed=not failed,
        severity=dg.AssetCheckSeverity.WARN if is_mild else dg.AssetCheckSeverity.ERROR,
        metadata={"partitions": len(results), "failed": len(failed)},
    )
    return [*results, summary]


def _latest(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: set[str]
) -> dict[str | None, Target]:
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION
    ids = list(instance.get_latest_storage_id_by_partition(key, kind, partitions).values())
    if not ids:
        return {}
    found = instance.fetch_materializations(dg.AssetRecordsFilter(key, storage_ids=ids), len(ids))
    return {
        r.partition_key: Target(storage_id=r.storage_id, run_id=r.run_id, timestamp=r.timestamp)
        for r in found.records
    }


@overrides(but=["unpassed", "_select"])
class EventLog(PostgresEventLogStorage):
    """Dagster's event storage, in which a failed partition of our checks speaks for its asset."""

    def get_latest_asset_check_execution_by_key(
        self, check_keys: Sequence[dg.AssetCheckKey], partition_filter: Any = None
    ) -> Mapping[dg.AssetCheckKey, AssetCheckExecutionRecord]:
        """Prefer a failed partition's result, which Dagster would hide behind a newer pass."""
        latest = dict(super().get_latest_asset_check_execution_by_key(check_keys, partition_filter))
        ours = [k for k in latest if PARTITIONED_CHECKS.get(k.asset_key.path[0]) == k.name]
        if ours and partition_filter is None:
            for asset, name, number in self._select(_WORST, ours):
                key = dg.AssetCheckKey(asset, name)
                for record in self.get_asset_check_execution_history(key, 1, cursor=number + 1):
                    latest[key] = record
        return latest

    def unpassed(
        self, partitioned: Collection[dg.AssetCheckKey], whole: Collection[dg.AssetCheckKey]
    ) -> dict[tuple[dg.AssetKey, str | None], str]:
        """The partitions whose check is `failed`, `under way`, or `unanswered` by its run.

        The checks in `whole` are of unpartitioned assets, which count as the one partition None.
        """
        return {
            (asset, key): state
            for rows, checks in ((_OF_PARTITIONS, partitioned), (_OF_WHOLE_ASSETS, whole))
            if checks
            for asset, key, state in self._select(text(_STATES.format(rows=rows)), checks)
        }

    def _select(self, query: Any, checks: Collection[dg.AssetCheckKey]) -> list[tuple[Any, ...]]:
        assets = [check.asset_key.to_string() for check in checks]
        values = {"assets": assets, "checks": [check.name for check in checks]}
        with self.index_connection() as connection:
            rows = connection.execute(query, values).all()
        return [(dg.AssetKey.from_db_string(asset), *rest) for asset, *rest in rows]
