"""Counts and sums the staged rows while the source is being scanned."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeAlias

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.rows import FEW_GROUPS, Totals, own_columns
from dds_pipelines.storage.connections import Connection

_Counts: TypeAlias = dict[str, dict[TenantYear, Totals]]


@contextmanager
def counting(
    gateway: Gateway, check_cancelled: Callable[[], None], syncs: Sequence[TableSync]
) -> Iterator[_Counts]:
    """Count in the background. The totals by table and slice are complete after the block."""
    counts: _Counts = {}
    if not syncs:
        yield counts
        return
    with gateway.connect() as target, ThreadPoolExecutor(1, "totals") as pool:
        counted = pool.submit(_count, target, gateway.schema, syncs)
        try:
            yield counts
            while not wait([counted], 0.25).done:
                check_cancelled()
        except BaseException:
            while not wait([counted], 0.05).done:
                target.cancel_safe()
            raise
        counts |= counted.result()


def _count(target: Connection, schema: str, syncs: Sequence[TableSync]) -> _Counts:
    counts = {}
    target.execute(FEW_GROUPS)
    for sync in syncs:
        columns = staged_columns(target, schema, sync.table.name)
        if own_columns(sync.table).keys() <= columns.keys():
            summed = sync.summed_before(columns)
            counts[sync.table.name] = sync.staging.chosen_totals(target, sync.reach, summed)
    return counts
