"""Tables of the importers."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE dds.history_tables (
            id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            schema_name text NOT NULL,
            table_name text NOT NULL,
            -- Those that the latest delivery filled, and those that make up UniqueCurrentKey.
            headers text[] NOT NULL DEFAULT '{}',
            key text[] NOT NULL DEFAULT '{}',
            latest_stamp timestamptz,
            -- Names a transactional delivery from its first commit up to its last.
            unfinished text,
            -- The rules under which the table's fingerprints hold. Null if they do not.
            rules text,
            open_rows bigint,
            UNIQUE (schema_name, table_name)
        );

        -- Whoever changes a history table by hand need have no rights in this schema.
        CREATE FUNCTION dds.distrust_fingerprints() RETURNS trigger
        LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
        BEGIN
            UPDATE dds.history_tables SET rules = NULL
            WHERE schema_name = TG_TABLE_SCHEMA AND table_name = TG_TABLE_NAME
              AND rules IS NOT NULL;
            RETURN NULL;
        END $$;

        CREATE TABLE dds.accepted_shrinks (
            importer text,
            delivery_identity text,
            PRIMARY KEY (importer, delivery_identity)
        );
    """)
