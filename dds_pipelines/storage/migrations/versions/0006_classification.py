"""What each export has read, and the row-level security that limits reader logins."""

from alembic import op

revision = "0006"
down_revision = "0005"

_TABLES = """
    CREATE TYPE dds.confidentiality
        AS ENUM ('public', 'internal', 'confidential', 'strictly_confidential');

    -- Lists of [source, point, variety]. Most runs of a job share one.
    CREATE TABLE dds.series_sets (digest bytea PRIMARY KEY, series jsonb NOT NULL);

    CREATE TABLE dds.export_reads (
        run_id bigint PRIMARY KEY,
        sources text[] NOT NULL,
        -- The highest level that their config stated at the time.
        source_level dds.confidentiality NOT NULL,
        series_set bytea REFERENCES dds.series_sets
    );

    -- The series in database targets.
    CREATE TABLE dds.series_levels (
        source text, point text, variety text, level dds.confidentiality NOT NULL,
        PRIMARY KEY (source, point, variety)
    );

    CREATE TABLE dds.readers (name text PRIMARY KEY, clearance dds.confidentiality NOT NULL);
"""
# The policies name no role, so that a backup can be restored on a server without them.
# A reader cannot call the functions itself, since the schema is closed to it.
_ROW_SECURITY = """
    -- NULL for a login that is no reader, and no member of one.
    CREATE FUNCTION dds.reader_clearance(login name) RETURNS dds.confidentiality
    LANGUAGE sql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = pg_catalog AS $$
        SELECT max(clearance) FROM dds.readers JOIN pg_roles ON rolname = name
        WHERE pg_has_role(login, oid, 'USAGE') $$;

    CREATE FUNCTION dds.cleared_series(login name) RETURNS SETOF dds.series_levels
    LANGUAGE sql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = pg_catalog AS $$
        SELECT * FROM dds.series_levels WHERE level <= (SELECT dds.reader_clearance(login)) $$;

    -- Export tables and their partitions that readers can read whole, with their least clearance.
    CREATE VIEW dds.unsecured_tables AS
        WITH named AS (
            SELECT oid FROM pg_class WHERE relkind IN ('r', 'p')
                AND relname IN ('export_values', 'export_points', 'export_varieties'))
        SELECT nspname::text AS schema, relname::text AS name,
            pg_has_role(relowner, 'USAGE') AS is_ours, min(clearance) AS clearance
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        JOIN pg_roles r ON has_table_privilege(r.oid, c.oid, 'SELECT')
        JOIN dds.readers ON readers.name = rolname
        WHERE c.oid IN (TABLE named UNION SELECT relid::oid FROM named, pg_partition_tree(oid))
            AND (SELECT count(*) FROM pg_attribute
                 WHERE attrelid = c.oid AND attname IN ('job', 'source', 'point')) = 3
            AND NOT (relrowsecurity AND EXISTS (
                SELECT FROM pg_policy WHERE polrelid = c.oid AND polname = 'dds_clearance'))
        GROUP BY nspname, relname, relowner;

    CREATE FUNCTION dds.secure_table(target regclass) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        series text = 'source, point' || coalesce(
            (SELECT ', variety' FROM pg_attribute WHERE attrelid = target AND attname = 'variety'),
            '');
    BEGIN
        -- A restrictive policy only narrows what a permissive one allows.
        IF NOT (SELECT relrowsecurity FROM pg_class WHERE oid = target) THEN
            EXECUTE 'DROP POLICY IF EXISTS dds_all ON ' || target;
            EXECUTE 'CREATE POLICY dds_all ON ' || target || ' USING (true)';
            EXECUTE 'ALTER TABLE ' || target || ' ENABLE ROW LEVEL SECURITY';
        END IF;
        EXECUTE 'DROP POLICY IF EXISTS dds_clearance ON ' || target;
        EXECUTE 'CREATE POLICY dds_clearance ON ' || target || ' AS RESTRICTIVE FOR SELECT USING (
            (SELECT dds.reader_clearance(current_user)) IS NULL OR (' || series || ') IN (
                SELECT ' || series || ' FROM dds.cleared_series(current_user)))';
    END $$;
"""
# Until its source is asked, a series has the highest level that its job's runs have exported.
_EXISTING_DATA = """
    INSERT INTO dds.readers SELECT rolname, 'internal' FROM pg_roles
    WHERE shobj_description(oid, 'pg_authid') = 'dds reader of ' || current_database();

    DO $$
    DECLARE
        varieties regclass;
    BEGIN
        FOR varieties IN
            SELECT c.oid FROM pg_class c WHERE relname = 'export_varieties'
                AND has_table_privilege(oid, 'SELECT')
                AND has_schema_privilege(relnamespace, 'USAGE')
                AND (SELECT count(*) FROM pg_attribute WHERE attrelid = c.oid
                     AND attname IN ('job', 'source', 'point', 'variety')) = 4
        LOOP
            EXECUTE $insert$
                INSERT INTO dds.series_levels AS old
                SELECT source, point, variety, max(coalesce(level, 'confidential'))
                FROM $insert$ || varieties || $insert$ LEFT JOIN (
                    SELECT job, max((result ->> 'confidentiality')::dds.confidentiality) AS level
                    FROM dds.runs WHERE flow = 'export' AND state = 'success' GROUP BY job
                ) exported USING (job) GROUP BY source, point, variety
                ON CONFLICT (source, point, variety)
                DO UPDATE SET level = greatest(old.level, excluded.level) $insert$;
        END LOOP;
    END $$;

    SET LOCAL lock_timeout = '30s';
    SELECT dds.secure_table((quote_ident(schema) || '.' || quote_ident(name))::regclass)
    FROM dds.unsecured_tables WHERE is_ours;
"""


def upgrade() -> None:
    for statements in (_TABLES, _ROW_SECURITY, _EXISTING_DATA):
        op.execute(statements)
