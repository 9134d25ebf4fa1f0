"""What is staged and how fresh it is, from the target's state alone. It asks no source."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Literal, TypeAlias

import psycopg
from psycopg.rows import class_row

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.staging.drift import locate_writes
from dds_pipelines.gateways.staging.names import quote
from dds_pipelines.gateways.staging.state_schema import has_state

Check: TypeAlias = Literal["passed", "not loaded", "outdated", "vanished", "damaged", "failed"]
# From good to bad.
CHECKS: Sequence[Check] = ("passed", "not loaded", "outdated", "vanished", "damaged", "failed")


@dataclass(frozen=True)
class InventorySlice:
    """The slices of one tenant and year, added up."""

    tenant: str | None
    tenant_name: str | None
    fiscal_year: int | None
    # Whether the tables are split that way. If so, None above stands for rows without the value.
    by_tenant: bool
    by_year: bool
    # Empty unless asked for.
    dataset: str
    table: str
    tables: int
    source_rows: int | None
    staged_rows: int
    # The oldest among its loaded tables.
    refreshed_at: datetime | None
    # The worst among its tables.
    check: Check
    # It may quote data.
    error: str | None
    # The rows that are kept until someone accepts their loss.
    held_loss: int

    @property
    def key(self) -> TenantYear:
        return TenantYear(self.tenant, self.fiscal_year)


def inventory_of(
    gateway: Gateway, detail: Literal["", "dataset", "table"] = ""
) -> list[InventorySlice]:
    """In the order of tenants and years. Raises Unreachable if the target is."""
    dataset = "dataset" if detail else "''::text"
    table = "table_name" if detail == "table" else "''::text"
    view = quote(gateway.schema, "_dds_inventory").replace("%", "%%")
    query = f"""
        SELECT tenant, tenant_name, fiscal_year, by_tenant, by_year, {dataset} AS dataset,
            {table} AS table, count(*) AS tables,
            CASE WHEN count(source_rows) = count(*) THEN sum(source_rows)::bigint END
                AS source_rows,
            sum(staged_rows)::bigint AS staged_rows, min(refreshed_at) AS refreshed_at,
            (%(checks)s::text[])[max(array_position(%(checks)s::text[], check_result))] AS check,
            min(error) AS error, coalesce(sum(held_loss), 0)::bigint AS held_loss
        FROM {view}
        WHERE "DatenquellenID" = %(source)s AND gateway = %(id)s AND table_name = ANY(%(tables)s)
        GROUP BY 1, 2, 3, 4, 5, 6, 7"""
    values = {
        "checks": list(CHECKS),
        "source": gateway.spec.source_id,
        "id": gateway.id,
    }
    with gateway.connect() as target:
        if not has_state(target, gateway.schema):
            return []
        names = {table.name for table in gateway.known_tables()}
        own = [table.table_name for table in gateway.state(target).own_tables()]
        values["tables"] = tables = [n for n in own if n in names or gateway.spec.would_take(n)]
        # Until writes by others are located, all slices of their table count as damaged.
        with suppress(psycopg.Error), target.transaction():
            target.execute("SET LOCAL lock_timeout = '100ms'")
            locate_writes(target, gateway.schema, tables)
        rows = (
            target.cursor(row_factory=class_row(InventorySlice)).execute(query, values).fetchall()
        )
    return sorted(rows, key=lambda s: (s.by_tenant, s.key.order, s.by_year, s.dataset, s.table))


@dataclass(frozen=True)
class GridRow:
    """One tenant's row in the inventory grid."""

    # None: the tables that all tenants share (also those of a single tenant), or rows without one.
    tenant: str | None
    label: str
    # The tables that have no fiscal year.
    yearless: InventorySlice | None
    # By fiscal year. None stands for rows without a date.
    years: dict[int | None, InventorySlice]


@dataclass(frozen=True)
class InventoryGrid:
    """The inventory as tenants by fiscal years."""

    years: Sequence[int | None]
    rows: Sequence[GridRow]


def grid_of(gateway: Gateway) -> InventoryGrid:
    """The gateway's stored inventory, arranged for its page."""
    stock = inventory_of(gateway)
    groups = groupby(stock, lambda cell: (cell.by_tenant, cell.tenant))
    years = {cell.fiscal_year for cell in stock if cell.by_year}
    return InventoryGrid(
        sorted(years, key=lambda year: (year is None, year)),
        [_row(gateway, cells) for _, cells in groups],
    )


def _row(gateway: Gateway, cells: Iterable[InventorySlice]) -> GridRow:
    cells = list(cells)
    first = cells[0]
    label = " ".join(filter(None, [first.tenant, first.tenant_name])) or "No tenant"
    if not first.by_tenant:
        label = "Shared" if gateway.spec.has_tenants else "All"
    yearless = next((cell for cell in cells if not cell.by_year), None)
    return GridRow(first.tenant, label, yearless, {c.fiscal_year: c for c in cells if c.by_year})
