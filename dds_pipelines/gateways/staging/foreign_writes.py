"""Notices what others do to a staging table, without scanning it.

A statement trigger logs every write but ours. What fires no trigger, such as ALTER ... USING or a
disabled trigger, changes the table's catalogue entries, of which we keep a copy: its seal. Either
makes all the table's slices count as damaged, until one scan has located the damage.
"""

from collections.abc import Collection

from dds_pipelines.gateways.staging.names import FISCAL_YEAR, SOURCE_ID, TENANT, literal, quote
from dds_pipelines.storage.connections import Connection, fetch_value

# Within a transaction, it keeps the trigger from logging what follows.
OWN_WRITES = "SET LOCAL dds.loading = on"


def schema_statements(schema: str) -> list[str]:
    """The statements that create the tables, view and function that notice foreign writes."""
    s = quote(schema)
    return [
        f"""CREATE TABLE {s}._dds_writes (
    staged_name text NOT NULL,
    cause text NOT NULL,
    filenode oid
)""",
        f"CREATE INDEX _dds_writes_table ON {s}._dds_writes (staged_name)",
        f"""CREATE TABLE {s}._dds_damage (
    source_id integer NOT NULL,
    table_name text NOT NULL,
    tenant text,
    fiscal_year integer,
    cause text NOT NULL
)""",
        f"""CREATE TABLE {s}._dds_seals (
    staged_name text PRIMARY KEY,
    columns text[] NOT NULL,
    seal jsonb
)""",
        _seal_view(schema),
        *_function(schema),
    ]


def _seal_view(schema: str) -> str:
    """VACUUM FULL changes only the storage and GRANT only a column's version, so damage takes both.

    A restore gives everything a new identity, `_dds_writes` included. Only names are compared then.
    """
    s = quote(schema)
    return f"""CREATE VIEW {s}._dds_seal_checks AS
SELECT staged_name, columns, seal, actual, seal IS NULL OR (actual->>'trigger' IS NOT NULL AND
    CASE WHEN actual->'schema' <> seal->'schema' THEN actual->'numbers' ?& columns
         ELSE actual->'trigger' = seal->'trigger' AND actual->'numbers' = seal->'numbers'
             AND (actual->'storage' = seal->'storage' OR actual->'versions' = seal->'versions')
    END) IS TRUE AS is_intact
FROM {s}._dds_seals LEFT JOIN LATERAL (
    SELECT jsonb_build_object(
        'schema', (SELECT oid || '/' || xmin::text FROM pg_type WHERE oid = log.reltype),
        'storage', c.relfilenode,
        'trigger', (SELECT oid || '/' || xmin::text FROM pg_trigger
                    WHERE tgrelid = c.oid AND tgname = '_dds_log_write' AND tgenabled = 'A'),
        'numbers', a.numbers,
        'versions', a.versions) AS actual
    FROM pg_class log JOIN pg_class c USING (relnamespace), LATERAL (
        SELECT jsonb_object_agg(attname, attnum) AS numbers,
            jsonb_object_agg(attname, xmin::text) AS versions
        FROM pg_attribute WHERE attrelid = c.oid AND attname = ANY(columns)) a
    WHERE log.oid = {literal(f"{s}._dds_writes")}::regclass AND c.relname = staged_name::name
) catalogue ON true"""


def _function_body(schema: str) -> str:
    return f"""BEGIN
    INSERT INTO {quote(schema)}._dds_writes VALUES (
        TG_TABLE_NAME,
        format('%s by %s at %s UTC', TG_OP, session_user,
               to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI')),
        pg_relation_filenode(TG_RELID));
    RETURN NULL;
END"""


def _function(schema: str) -> list[str]:
    """It runs as its owner, so that a writer needs no right on our tables."""
    name = f"{quote(schema)}._dds_log_write()"
    return [
        f"CREATE OR REPLACE FUNCTION {name} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER\n"
        f"SET search_path = pg_catalog, pg_temp AS {literal(_function_body(schema))}",
        f"REVOKE ALL ON FUNCTION {name} FROM PUBLIC",
    ]


def sealed(
    target: Connection, schema: str, table: str, columns: Collection[str], changes: list[str]
) -> list[str]:
    """Our `changes` to a staging table, within the statements that check and renew its seal.

    Empty if there is nothing to do. The seal covers `columns`, and those that it covered before.
    """
    s, name, staged = quote(schema), literal(table), quote(schema, table)
    repairs = _trigger_repairs(target, schema, table)
    listed = f"ARRAY[{', '.join(map(literal, columns))}]::text[]"
    if not changes and not repairs and _is_sealed(target, schema, table, columns):
        return []
    return [
        logged_broken_seal(schema, table),
        *changes,
        *repairs,
        f"""INSERT INTO {s}._dds_seals SELECT {name}, array_agg(attname) FROM pg_attribute
WHERE attrelid = {literal(staged)}::regclass AND attname = ANY(
    {listed} || (SELECT columns FROM {s}._dds_seals WHERE staged_name = {name}))
ON CONFLICT (staged_name) DO UPDATE SET columns = excluded.columns""",
        renewed_seal(schema, table),
    ]


def logged_broken_seal(schema: str, table: str) -> str:
    """The statement that logs a foreign write if the table no longer matches its seal."""
    s = quote(schema)
    return f"""INSERT INTO {s}._dds_writes
SELECT staged_name, 'a change of the table, its columns or its trigger'
FROM {s}._dds_seal_checks WHERE staged_name = {literal(table)} AND NOT is_intact"""


def _is_sealed(target: Connection, schema: str, table: str, columns: Collection[str]) -> bool:
    view = quote(schema, "_dds_seal_checks").replace("%", "%%")
    query = f"SELECT seal = actual AND columns @> %s::text[] FROM {view} WHERE staged_name = %s"
    return bool(fetch_value(target, query, [list(columns), table]))


def renewed_seal(schema: str, table: str) -> str:
    """The statement that accepts the table's catalogue entries as they are now."""
    s = quote(schema)
    return f"""UPDATE {s}._dds_seals SET seal = actual FROM {s}._dds_seal_checks c
WHERE _dds_seals.staged_name = c.staged_name AND c.staged_name = {literal(table)}"""


def _trigger_repairs(target: Connection, schema: str, table: str) -> list[str]:
    staged = quote(schema, table)
    query = """
        SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = to_regclass(%s)
                       AND tgfoid = p.oid AND tgenabled = 'A' AND tgname = proname)
        FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        WHERE nspname = %s AND proname = '_dds_log_write' AND prosrc = %s"""
    is_in_place = fetch_value(target, query, [staged, schema, _function_body(schema)])
    if is_in_place:
        return []
    return [
        *(_function(schema) if is_in_place is None else ()),
        # Without a transition table, which would slow our own COPY and DELETE.
        f"""CREATE OR REPLACE TRIGGER _dds_log_write
AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {staged} FOR EACH STATEMENT
WHEN (current_setting('dds.loading', true) IS DISTINCT FROM 'on' OR pg_trigger_depth() > 0)
EXECUTE FUNCTION {quote(schema)}._dds_log_write()""",
        f"ALTER TABLE {staged} ENABLE ALWAYS TRIGGER _dds_log_write",
    ]


def written_tables(target: Connection, schema: str) -> set[str]:
    """The staging tables whose logged writes have not been located yet."""
    query = f"SELECT DISTINCT staged_name FROM {quote(schema)}._dds_writes"
    return {name for (name,) in target.execute(query)}


def locate_damage(target: Connection, schema: str, table: str, columns: Collection[str]) -> None:
    """Turn the table's logged writes into damage of the slices that they touched, whoever's.

    A log entry has the same xmin as the rows that its statement wrote, and deleted rows show in
    the count. Once the table has new storage, no slice can be told apart.
    """
    s, name, staged = quote(schema), literal(table), quote(schema, table)
    tenant, year = (f"r.{c}" if c in columns else "NULL" for c in (TENANT, FISCAL_YEAR))
    target.execute(f"""
        WITH writes AS (
            DELETE FROM {s}._dds_writes WHERE staged_name = {name} RETURNING xmin AS xid, *),
        counts AS (
            SELECT source_id, table_name, CASE WHEN by_tenant THEN {tenant}::text END AS tenant,
                CASE WHEN by_year THEN {year}::integer END AS fiscal_year, count(*) AS staged,
                0 AS loaded, bool_or(r.xmin IN (SELECT xid FROM writes)) AS is_touched
            FROM {staged} r JOIN {s}._dds_tables t
                ON t.staged_name = {name} AND t.source_id = r.{quote(SOURCE_ID)}
            GROUP BY 1, 2, 3, 4
            UNION ALL
            SELECT source_id, table_name, tenant, fiscal_year, 0, loaded_rows, false
            FROM {s}._dds_slices JOIN {s}._dds_tables USING (source_id, table_name)
            WHERE staged_name = {name} AND loaded_rows > 0),
        damaged AS (
            SELECT source_id, table_name, tenant, fiscal_year, sum(staged) AS staged
            FROM counts WHERE EXISTS (SELECT FROM writes) GROUP BY 1, 2, 3, 4
            HAVING sum(staged) <> sum(loaded) OR bool_or(is_touched) OR EXISTS (
                SELECT FROM writes
                WHERE filenode IS DISTINCT FROM pg_relation_filenode({literal(staged)}))),
        planted AS (
            INSERT INTO {s}._dds_slices (source_id, table_name, tenant, fiscal_year, staged_rows)
            SELECT * FROM damaged ORDER BY 1, 2, 3, 4 ON CONFLICT DO NOTHING)
        INSERT INTO {s}._dds_damage
        SELECT source_id, table_name, tenant, fiscal_year, (
            SELECT string_agg(cause, '; ') FROM (SELECT DISTINCT cause FROM writes LIMIT 3) causes)
        FROM damaged""")
