"""The partitions that a user picked in one of Dagster's dialogs."""

import sys
from typing import Any

import dagster as dg
from dagster._core.definitions.partitions.context import partition_loading_context
from dagster._core.execution import job_backfill

from dds_pipelines.orchestration.patches import original, patch

_next_chunk = original(job_backfill, "_get_partitions_chunk")


def picked_keys(
    context: dg.AssetExecutionContext, definition: dg.PartitionsDefinition[Any]
) -> list[str]:
    """The keys that Dagster has planned for this run, and will report as done.

    `context.partition_keys` gives only the first of a range that a job's backfill launches over
    two dimensions, because that run carries the first key's tags too.
    """
    with partition_loading_context(dynamic_partitions_store=context.instance):
        subset = context.run.get_resolved_partitions_subset_for_events(definition)
        return [] if subset is None else list(subset.get_partition_keys())


def submit_all_ranges_at_once() -> None:
    """Keep a job's backfill from dropping partitions when the pick has over 25 ranges.

    Dagster submits 25, and resumes after the last one's position in the list of picked keys. That
    list is in another order than the ranges, so it skips keys and still ends as a success.
    """

    def next_chunk(instance: Any, logger: Any, backfill: Any, size: int, job: Any) -> Any:
        policy = job.backfill_policy
        is_single_run = policy and policy.max_partitions_per_run is None
        return _next_chunk(instance, logger, backfill, sys.maxsize if is_single_run else size, job)

    patch(job_backfill, "_get_partitions_chunk", next_chunk)
