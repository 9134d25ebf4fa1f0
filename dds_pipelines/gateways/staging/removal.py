"""The two ways to remove more than one slice: TRUNCATE, and the purge of a tenant."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from dds_pipelines.core.errors import UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import NONE
from dds_pipelines.gateways.config.tenants import tenant_keys, unknown_tenant
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.table_sync import Unit, group_of
from dds_pipelines.gateways.sources.model import Table, Tenant
from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES, renewed_seal
from dds_pipelines.gateways.staging.names import (
    SOURCE_ID,
    TENANT,
    literal,
    one_of,
    quote,
    staged_table_name,
)
from dds_pipelines.gateways.staging.state_schema import has_state
from dds_pipelines.gateways.staging.transaction import lock_units
from dds_pipelines.storage.connections import Connection, fetch_value
from dds_pipelines.storage.table_locks import lock_tables

log = logging.getLogger(__name__)


def rows_by_source(target: Connection, gateway: Gateway, tables: Iterable[str]) -> Counter[int]:
    """The number of rows in these staging tables, by DatenquellenID."""
    rows: Counter[int] = Counter()
    for name in _existing(target, gateway, tables).values():
        query = f"SELECT {quote(SOURCE_ID)}, count(*) FROM {name} GROUP BY 1"
        rows.update(dict(target.execute(query).fetchall()))
    return rows


def refuse_foreign_rows(gateway: Gateway, rows: Counter[int], allowed: Collection[int]) -> None:
    """Raise if a truncate would remove the rows of a DatenquellenID that is not allowed."""
    if foreign := sorted(set(rows) - {gateway.spec.source_id, *allowed}):
        listed = ", ".join(f"{rows[other]:,} rows of DatenquellenID {other}" for other in foreign)
        options = " ".join(f"--also-source-id {other}" for other in foreign)
        raise UsageError(
            f"TRUNCATE would also take {listed}. To keep them, reload with `--force` instead; "
            f"to lose them, repeat it with `{options}`."
        )


def truncate(
    target: Connection, gateway: Gateway, tables: Sequence[Table], allowed: Collection[int]
) -> None:
    """Within the transaction that loads the tables again."""
    names = ", ".join(_existing(target, gateway, (table.name for table in tables)).values())
    if not names:
        return
    staged = [(gateway.schema, staged_table_name(table.name)) for table in tables]
    lock_tables(target, staged, gateway.spec.target.lock_timeout_seconds)
    rows = rows_by_source(target, gateway, (table.name for table in tables))
    refuse_foreign_rows(gateway, rows, allowed)
    target.execute(f"TRUNCATE {names}")
    state = gateway.state(target)
    for table in tables:
        state.forget_slices(table.name)
        state.reshape(table)
        target.execute(renewed_seal(gateway.schema, staged_table_name(table.name)))
    listed = ", ".join(f"{count:,} rows of DatenquellenID {n}" for n, count in sorted(rows.items()))
    log.info("Truncated %s with %s.", counted(len(tables), "table"), listed or "no rows")


def purge_tenant(gateway: Gateway, name: str, *, dry_run: bool) -> dict[str, int]:
    """Remove one tenant from all the gateway's tables at once. Returns the rows by table."""
    with gateway.connect() as target, target.transaction():
        state = gateway.state(target)
        tables = state.own_tables() if has_state(target, gateway.schema) else []
        units = {
            Unit(group_of(table.table_name, True, table.by_year), key)
            for table in tables
            if table.by_tenant
            for key in state.slices(table.table_name)
        }
        known = [Tenant(unit.key.tenant or NONE) for unit in units]
        known += state.tenants() if tables else []
        [key] = tenant_keys([name], known)
        if key not in {tenant.key for tenant in known}:
            raise UsageError(unknown_tenant(name, known))
        tenant = None if key == NONE else key
        lock_units(target, gateway, [unit for unit in units if unit.key.tenant == tenant])
        where = (
            f"{quote(SOURCE_ID)} = {gateway.spec.source_id} AND {one_of(TENANT, [tenant], literal)}"
        )
        target.execute(OWN_WRITES)
        rows = {}
        split = (table.table_name for table in tables if table.by_tenant)
        for table, staged in _existing(target, gateway, split).items():
            if dry_run:
                rows[table] = fetch_value(target, f"SELECT count(*) FROM {staged} WHERE {where}")
            else:
                rows[table] = target.execute(f"DELETE FROM {staged} WHERE {where}").rowcount
        if not dry_run:
            state.forget_tenant(tenant)
            state.changes.forget_tenant(tenant, list(rows))
        return rows


def _existing(target: Connection, gateway: Gateway, tables: Iterable[str]) -> dict[str, str]:
    names = {table: quote(gateway.schema, staged_table_name(table)) for table in sorted(tables)}
    return {t: n for t, n in names.items() if fetch_value(target, "SELECT to_regclass(%s)", [n])}
