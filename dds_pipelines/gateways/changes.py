"""The rows that a run has added, changed and removed, as commands and pages show them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.staging.state_schema import has_state
from dds_pipelines.storage.errors import translated

_KINDS = ("added", "changed", "removed")


@dataclass(frozen=True)
class RunChanges:
    """One run's entries in `_dds_changes`."""

    gateway: Gateway
    run_id: int | None
    # For each table and slice: how many rows were added, changed and removed.
    slices: list[dict[str, Any]]

    def rows(self, most: int | None = None) -> Iterator[dict[str, Any]]:
        """Those that were recorded by key. Keys are data, so only admins may see them."""
        if self.run_id is None or not self.slices:
            return
        with translated("The target failed"), self.gateway.connect() as target:
            for row in self.gateway.state(target).changes.keys(self.run_id, most):
                place = _place(row.table, *row.slice)
                yield place | {"key": row.key, "change": row.change, "columns": row.columns or []}


def changes_of(gateway: Gateway, run_id: int | None = None) -> RunChanges:
    """The changes of that run, or else of the last run that changed anything."""
    with translated("The target failed"), gateway.connect() as target:
        if not has_state(target, gateway.schema):
            return RunChanges(gateway, run_id, [])
        log = gateway.state(target).changes
        run_id = run_id or log.latest_run()
        counts = sorted(
            log.counts(run_id) if run_id else [], key=lambda c: (c.table, c.slice.order)
        )
    slices = [
        _place(table, *key) | dict.fromkeys(_KINDS, 0) | {c.change: c.rows for c in group}
        for (table, key), group in groupby(counts, lambda change: (change.table, change.slice))
    ]
    return RunChanges(gateway, run_id, slices)


def _place(table: str, tenant: str | None, year: int | None) -> dict[str, Any]:
    return {"table": table, "tenant": tenant, "fiscal_year": year}
