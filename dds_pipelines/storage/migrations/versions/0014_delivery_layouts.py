"""What an importer's layout meant for each delivery."""

from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE dds.deliveries
            -- The zone in which its date was read, if it needed one.
            ADD zone text,
            -- The columns that it renamed, as pairs of the old and the new name.
            ADD renamed text[][];
    """)
