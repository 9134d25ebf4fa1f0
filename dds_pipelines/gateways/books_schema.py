"""The bookkeeping tables and the inventory view, which live beside the staging tables."""

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.gateways.names import quote
from dds_pipelines.storage.connections import Connection, ensure_schema, fetch_value, lock

FORMAT = 1
SLICE_KEY = "source_id, table_name, coalesce(tenant, ''), coalesce(fiscal_year, -2147483648)"


def bookkeeping_statements(schema: str) -> list[str]:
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
        _inventory_view(s),
        f"CREATE TABLE {s}._dds_format AS SELECT {FORMAT} AS version",
    ]


def _inventory_view(s: str) -> str:
    return f"""CREATE VIEW {s}._dds_inventory AS
SELECT t.gateway, t.source_id AS "DatenquellenID", s.tenant, nullif(n.name, '') AS tenant_name,
    s.fiscal_year, t.dataset, t.table_name, t.staged_name, s.source_rows, s.staged_rows,
    s.refreshed_at, s.loaded_at,
    CASE WHEN n.vanished_at IS NOT NULL THEN 'vanished'
         WHEN s.error IS NOT NULL THEN 'failed'
         WHEN s.loaded_rows IS NULL THEN 'not loaded'
         WHEN s.loaded_rows <> s.staged_rows THEN 'damaged'
         WHEN s.source_rows <> s.staged_rows THEN 'outdated'
         ELSE 'passed' END AS check_result,
    s.error, t.by_tenant, t.by_year
FROM {s}._dds_slices s
JOIN {s}._dds_tables t USING (source_id, table_name)
LEFT JOIN {s}._dds_tenants n
    ON (n.source_id, n.gateway, n.tenant) = (t.source_id, t.gateway, s.tenant)
WHERE s.source_rows IS DISTINCT FROM 0 OR s.staged_rows > 0 OR s.error IS NOT NULL"""


def has_books(target: Connection, schema: str) -> bool:
    # Not to_regclass, which within a transaction may answer from a cache.
    query = "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = '_dds_format'"
    if not fetch_value(target, query, [schema]):
        return False
    version = fetch_value(target, f"SELECT version FROM {quote(schema, '_dds_format')}")
    if version != FORMAT:
        raise PermanentError(
            f'The schema "{schema}" keeps its books in format {version}, and this release knows '
            f"format {FORMAT}. Upgrade dds-pipelines."
        )
    return True


def ensure_books(target: Connection, schema: str) -> None:
    if has_books(target, schema):
        return
    ensure_schema(target, schema)
    with target.transaction():
        lock(target, "gateway books", schema)
        if not has_books(target, schema):
            for statement in bookkeeping_statements(schema):
                target.execute(statement)
