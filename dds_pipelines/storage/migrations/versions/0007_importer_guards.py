"""The notations that an importer has read, and acceptances by checksum."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE dds.history_tables
            -- How values with two readings, such as 1.234, were read, by header.
            ADD notations jsonb NOT NULL DEFAULT '{}';

        -- The notations behind the stored fingerprints are unknown, so those are made anew.
        UPDATE dds.history_tables SET rules = NULL;

        DROP TABLE dds.accepted_shrinks;
        CREATE TABLE dds.accepted_deliveries (
            importer text,
            checksum text,
            PRIMARY KEY (importer, checksum)
        );
    """)
