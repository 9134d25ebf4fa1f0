"""Counts and sums the staged rows while the source is being surveyed."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.rows import FEW_GROUPS, own_columns
from dds_pipelines.storage.connections import Connection


@contextmanager
def counting(
    gateway: Gateway, check_cancelled: Callable[[], None], mirrors: Sequence[TableSync]
) -> Iterator[None]:
    """Once it is left, each mirror has the totals of its staged slices."""
    with gateway.connect() as target, ThreadPoolExecutor(1, "totals") as pool:
        counted = pool.submit(_count, target, gateway.schema, mirrors)
        try:
            yield
            while not wait([counted], 0.25).done:
                check_cancelled()
        except BaseException:
            while not wait([counted], 0.05).done:
                target.cancel_safe()
            raise
        counted.result()


def _count(target: Connection, schema: str, mirrors: Sequence[TableSync]) -> None:
    target.execute(FEW_GROUPS)
    for mirror in mirrors:
        columns = staged_columns(target, schema, mirror.table.name)
        if own_columns(mirror.table).keys() <= columns.keys():
            summed = mirror.summed_before(columns)
            mirror.staged = mirror.staging.chosen_totals(target, mirror.reach, summed)
