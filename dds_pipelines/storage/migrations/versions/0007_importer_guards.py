"""What the importers' guards compare a delivery with, and acceptances by checksum."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE dds.history_tables
            -- The name of the latest delivery that had a date in it.
            ADD dated_delivery text,
            -- The time that the ZIP gave for the table's file.
            ADD member_time timestamp,
            -- How values with two readings, such as 1.234, were read, by header.
            ADD notations jsonb NOT NULL DEFAULT '{}';

        -- The notations behind the stored fingerprints are unknown, so those are made anew.
        UPDATE dds.history_tables SET rules = NULL;
        UPDATE dds.history_tables SET dated_delivery = run.parameters->>'delivery'
        FROM dds.runs run WHERE run.flow = 'importer' AND run.state = 'success'
            AND (run.result->>'valid_from')::timestamptz = latest_stamp;

        DROP TABLE dds.accepted_shrinks;
        CREATE TABLE dds.accepted_deliveries (
            importer text,
            checksum text,
            PRIMARY KEY (importer, checksum)
        );
    """)
