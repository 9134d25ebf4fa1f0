"""The state tables and the inventory view, which live beside the staging tables."""

import psycopg

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.gateways.staging import foreign_writes
from dds_pipelines.gateways.staging.names import quote
from dds_pipelines.storage.connections import Connection, ensure_schema, fetch_value, lock
from dds_pipelines.storage.table_locks import lock_tables

FORMAT = 2
SLICE_KEY = "source_id, table_name, coalesce(tenant, ''), coalesce(fiscal_year, -2147483648)"


def state_statements(schema: str, version: int) -> list[str]:
    """What brings a schema from that format to the current one. Format 0 has no tables."""
    if version == FORMAT:
        return []
    steps = [_format_1, _format_2][version:]
    return [
        *(statement for step in steps for statement in step(schema)),
        _inventory_view(quote(schema)),
        f"UPDATE {quote(schema)}._dds_format SET version = {FORMAT}",
    ]


def _format_1(schema: str) -> list[str]:
    s = quote(schema)
    return [
        f"""CREATE TABLE {s}._dds_tables (
    source_id integer,
    table_name text,
    staged_name text NOT NULL,
    gateway text NOT NULL,
    source text NOT NULL,
    dataset text NOT NULL,
    by_tenant boolean NOT NULL,
    by_year boolean NOT NULL,
    columns jsonb NOT NULL DEFAULT '{{}}',
    declared_columns jsonb NOT NULL DEFAULT '[]',
    vanished_columns jsonb NOT NULL DEFAULT '[]',
    memory jsonb NOT NULL DEFAULT '{{}}',
    error text,
    PRIMARY KEY (source_id, table_name)
)""",
        f"""CREATE TABLE {s}._dds_tenants (
    source_id integer,
    gateway text,
    tenant text,
    name text NOT NULL,
    aliases text[] NOT NULL,
    vanished_at timestamptz,
    PRIMARY KEY (source_id, gateway, tenant)
)""",
        f"""CREATE TABLE {s}._dds_slices (
    source_id integer NOT NULL,
    table_name text NOT NULL,
    tenant text,
    fiscal_year integer,
    source_rows bigint,
    staged_rows bigint NOT NULL DEFAULT 0,
    loaded_rows bigint,
    sums jsonb,
    fingerprint text,
    loaded_at timestamptz,
    refreshed_at timestamptz,
    error text
)""",
        f"CREATE UNIQUE INDEX _dds_slices_key ON {s}._dds_slices ({SLICE_KEY})",
        f"""CREATE TABLE {s}._dds_progress (
    pid integer PRIMARY KEY,
    gateway text NOT NULL,
    run_id bigint,
    step text NOT NULL,
    rows_done bigint NOT NULL,
    rows_total bigint,
    updated_at timestamptz NOT NULL
)""",
        f"CREATE TABLE {s}._dds_format AS SELECT 1 AS version",
    ]


def _format_2(schema: str) -> list[str]:
    s = quote(schema)
    return [
        f"""ALTER TABLE {s}._dds_tables
    ADD vanished_at timestamptz,
    ADD hash_rules jsonb NOT NULL DEFAULT '{{}}',
    ADD source_columns jsonb NOT NULL DEFAULT '[]',
    ADD hashed_at timestamptz""",
        f"""ALTER TABLE {s}._dds_slices
    ADD source_fingerprint text,
    ADD scanned_at timestamptz,
    ADD noted_at timestamptz,
    ADD committed_at timestamptz,
    ADD slicing text,
    ADD held_loss bigint,
    ADD ranges text""",
        f"""CREATE TABLE {s}._dds_changes (
    run_id bigint NOT NULL,
    changed_at timestamptz NOT NULL,
    gateway text NOT NULL,
    "DatenquellenID" integer NOT NULL,
    table_name text NOT NULL,
    tenant text,
    fiscal_year integer,
    change text NOT NULL,
    key jsonb,
    columns text[],
    rows bigint NOT NULL
)""",
        f"CREATE INDEX _dds_changes_time ON {s}._dds_changes (gateway, changed_at)",
        f"CREATE INDEX _dds_changes_run ON {s}._dds_changes (run_id)",
        f"""CREATE TABLE {s}._dds_copied_tables (
    source_id integer,
    gateway text NOT NULL,
    copy text,
    staged_name text,
    columns jsonb NOT NULL DEFAULT '{{}}',
    needs jsonb NOT NULL DEFAULT '{{}}',
    checked_at timestamptz,
    error text,
    PRIMARY KEY (source_id, copy, staged_name)
)""",
        f"""CREATE TABLE {s}._dds_copied_slices (
    source_id integer NOT NULL,
    copy text NOT NULL,
    table_name text NOT NULL,
    tenant text,
    fiscal_year integer,
    committed_at timestamptz,
    columns text,
    stamp text
)""",
        f"CREATE UNIQUE INDEX _dds_copied_slices_key ON {s}._dds_copied_slices (copy, {SLICE_KEY})",
        f"""CREATE TABLE {s}._dds_scans (
    source_id integer NOT NULL,
    read_at timestamptz NOT NULL,
    tables text[] NOT NULL,
    tenants text[],
    years int4range
)""",
        # Format 1 did not notice edits in staging, so its slices are outdated until reloaded.
        f"UPDATE {s}._dds_slices SET fingerprint = NULL",
        *foreign_writes.schema_statements(schema),
    ]


# Of a row `s` of _dds_slices: whether the source, as last seen, differs from what was loaded.
IS_OUTDATED = """(s.fingerprint IS NULL OR s.scanned_at > s.refreshed_at
                  AND s.source_fingerprint IS DISTINCT FROM s.fingerprint) IS TRUE"""


def _inventory_view(s: str) -> str:
    return f"""CREATE OR REPLACE VIEW {s}._dds_inventory AS
WITH written AS MATERIALIZED (
    SELECT staged_name FROM {s}._dds_writes
    UNION SELECT staged_name FROM {s}._dds_seal_checks WHERE NOT is_intact)
SELECT t.gateway, t.source_id AS "DatenquellenID", s.tenant, nullif(n.name, '') AS tenant_name,
    s.fiscal_year, t.dataset, t.table_name, t.staged_name, s.source_rows, s.staged_rows,
    s.refreshed_at, s.loaded_at,
    CASE WHEN n.vanished_at IS NOT NULL OR t.vanished_at IS NOT NULL THEN 'vanished'
         WHEN s.error IS NOT NULL THEN 'failed'
         WHEN d.source_id IS NOT NULL THEN 'damaged'
         WHEN s.loaded_rows IS NULL THEN 'not loaded'
         WHEN s.loaded_rows <> s.staged_rows OR written.staged_name IS NOT NULL THEN 'damaged'
         WHEN s.source_rows <> s.staged_rows OR {IS_OUTDATED} THEN 'outdated'
         ELSE 'passed' END AS check_result,
    s.error, t.by_tenant, t.by_year,
    CASE WHEN s.error IS NOT NULL THEN s.held_loss END AS held_loss
FROM {s}._dds_slices s
JOIN {s}._dds_tables t USING (source_id, table_name)
LEFT JOIN written USING (staged_name)
LEFT JOIN {s}._dds_tenants n
    ON (n.source_id, n.gateway, n.tenant) = (t.source_id, t.gateway, s.tenant)
LEFT JOIN (SELECT DISTINCT {SLICE_KEY} FROM {s}._dds_damage) d (source_id, table_name, tenant, year)
    ON (d.source_id, d.table_name, d.tenant, d.year)
     = (s.source_id, s.table_name, coalesce(s.tenant, ''), coalesce(s.fiscal_year, -2147483648))
WHERE s.source_rows IS DISTINCT FROM 0 OR s.staged_rows > 0 OR s.error IS NOT NULL
   OR d.source_id IS NOT NULL"""


def stored_format(target: Connection, schema: str) -> int:
    """The format of the schema's state tables, or 0 if it has none."""
    # Not to_regclass, which within a transaction may answer from a cache.
    query = "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = '_dds_format'"
    if not fetch_value(target, query, [schema]):
        return 0
    version: int = fetch_value(target, f"SELECT version FROM {quote(schema, '_dds_format')}")
    if version > FORMAT:
        raise PermanentError(
            f'The schema "{schema}" keeps its state in format {version}, and this release knows '
            f"format {FORMAT}. Upgrade dds-pipelines."
        )
    return version


def has_state(target: Connection, schema: str) -> bool:
    """Whether the schema is set up. One in an earlier format is upgraded first."""
    if 0 < (version := stored_format(target, schema)) < FORMAT:
        try:
            _upgrade(target, schema)
        except psycopg.errors.InsufficientPrivilege:
            raise PermanentError(
                f'The schema "{schema}" was set up by an earlier release, and this login may not '
                "upgrade it. Print a script with `dds gateway setup NAME --sql`, and have the "
                "owner run it and grant the login the new _dds_ tables and views."
            ) from None
    return version > 0


def ensure_state(target: Connection, schema: str) -> None:
    """Create or upgrade the schema's state tables."""
    if not has_state(target, schema):
        ensure_schema(target, schema)
        _upgrade(target, schema)


def _upgrade(target: Connection, schema: str) -> None:
    with target.transaction():
        lock(target, "gateway books", schema)
        if statements := state_statements(schema, stored_format(target, schema)):
            changed = ("_dds_inventory", "_dds_slices", "_dds_tables")
            lock_tables(target, [(schema, name) for name in changed])
            for statement in statements:
                target.execute(statement)
