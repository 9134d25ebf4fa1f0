"""Lets a later scan overrule an earlier one that was slower to store what it found.

A scan stores only what is news to the state. So it says nothing about a row that came and went
before it, while a slower run may yet load that row. Each scan therefore logs its reach.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from dds_pipelines.gateways.config.selection import Selection, shared_key
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging.names import quote
from dds_pipelines.gateways.staging.state import StagingState

# Tenants and a range of years. None stands for all.
_Bounds = tuple[frozenset[str] | None, str | None]


def log_scan(
    state: StagingState, schema: str, syncs: Iterable[TableSync], read_at: datetime
) -> None:
    """Log a scan's reach after its findings, so that of two scans one sees the other."""
    s, tables = quote(schema).replace("%", "%%"), defaultdict(list)
    for sync in syncs:
        if sync.has_answered:
            tables[_bounds(sync.reach)].append(sync.table.name)
    for (tenants, years), names in tables.items():
        state.target.execute(
            f"""WITH old AS (DELETE FROM {s}._dds_scans WHERE ctid IN (
                    SELECT ctid FROM {s}._dds_scans WHERE read_at < now() - interval '7 days'
                    FOR UPDATE SKIP LOCKED))
                INSERT INTO {s}._dds_scans VALUES (%s, %s, %s, %s, %s)""",
            [state.source_id, read_at, names, None if tenants is None else list(tenants), years],
        )
    overruled = state.target.execute(
        f"""SELECT table_name, tenant, fiscal_year, max(v.read_at)
            FROM {s}._dds_scans v JOIN {s}._dds_slices s USING (source_id)
            JOIN {s}._dds_tables t USING (source_id, table_name)
            WHERE source_id = %s AND v.read_at >= %s AND table_name = ANY(v.tables)
              AND s.noted_at > v.read_at AND v.read_at > greatest(s.scanned_at, s.refreshed_at)
              AND (NOT by_tenant OR v.tenants IS NULL OR coalesce(tenant, '') = ANY(v.tenants))
              AND (NOT by_year OR v.years IS NULL OR v.years @> fiscal_year)
            GROUP BY 1, 2, 3""",
        [state.source_id, read_at],
    ).fetchall()
    state.doubt((table, shared_key(tenant, year), at) for table, tenant, year, at in overruled)


def _bounds(reach: Selection) -> _Bounds:
    tenants, years = reach.tenants, reach.year_bounds
    if reach.only:
        tenants = {key.tenant for key in reach.only}
        picked = [key.year for key in reach.only if key.year is not None]
        years = (min(picked), max(picked)) if picked else years
    return (
        None if tenants is None else frozenset(tenant or "" for tenant in tenants),
        None if years is None else f"[{years[0]},{max(years)}]",
    )
