"""The deliveries behind each history table, and what is needed to undo them."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE dds.deliveries (
            history_id integer REFERENCES dds.history_tables ON DELETE CASCADE,
            loaded_at timestamptz,
            valid_from timestamptz NOT NULL,
            name text NOT NULL,
            run_id bigint NOT NULL,
            -- A whole history that was taken over. valid_from is its latest change.
            is_adoption boolean NOT NULL DEFAULT false,
            headers text[] NOT NULL,
            -- The time that the ZIP gave for the table's file.
            member_time timestamp,
            -- Against the delivery before it by date. Null until it is written whole.
            added bigint,
            changed bigint,
            removed bigint,
            -- The loaded_at of the delivery that has replaced it.
            replaced_at timestamptz,
            -- False where an undo could not bring back what was replaced.
            can_return boolean NOT NULL DEFAULT true,
            undone_at timestamptz,
            undone_by text,
            PRIMARY KEY (history_id, loaded_at)
        );

        -- Versions as they were before a delivery changed them.
        CREATE TABLE dds.undo_log (
            history_id integer NOT NULL,
            loaded_at timestamptz NOT NULL,
            key text COLLATE "C" NOT NULL,
            valid_from timestamptz,
            valid_to timestamptz,
            modified timestamptz,
            -- The whole row, if it belonged to a delivery that was replaced.
            version jsonb
        );

        -- The rows that the delivery which a guard stopped last would have closed.
        CREATE TABLE dds.stopped_deliveries (
            history_id integer PRIMARY KEY REFERENCES dds.history_tables ON DELETE CASCADE,
            name text NOT NULL,
            valid_from timestamptz NOT NULL,
            closed bigint NOT NULL,
            keys text[] NOT NULL
        );

        -- A run names its tables without their schema, so a table's job is found by its last stamp.
        WITH imports AS (
            SELECT id, job, result, (result->>'valid_from')::timestamptz AS stamp
            FROM dds.runs WHERE flow = 'importer' AND state = 'success'
        ), filled AS (
            SELECT id, job, stamp, result->>'delivery' AS name, counts
            FROM imports run, jsonb_array_elements(result->'tables') counts
            WHERE NOT EXISTS (
                SELECT FROM imports later WHERE later.job = run.job AND later.id > run.id
                AND later.result->'deleted'->>(counts->>'table') IS NOT NULL)
        )
        INSERT INTO dds.deliveries
            (history_id, loaded_at, valid_from, name, run_id, headers, added, changed, removed)
        SELECT history.id, stamp, stamp, name, filled.id, headers, (counts->>'new')::bigint,
            (counts->>'changed')::bigint, (counts->>'closed')::bigint
        FROM dds.history_tables history JOIN filled ON counts->>'table' = table_name
        WHERE stamp <= latest_stamp AND job = (
            SELECT job FROM filled WHERE counts->>'table' = table_name AND stamp <= latest_stamp
            ORDER BY stamp DESC LIMIT 1)
        ON CONFLICT DO NOTHING;
    """)
