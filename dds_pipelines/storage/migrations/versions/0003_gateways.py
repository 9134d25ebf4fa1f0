"""What each gateway run did to its slices, until Dagster has shown it.

The books that must commit with the staged rows are in each gateway's target.
"""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE dds.gateway_events (
            run_id bigint PRIMARY KEY REFERENCES dds.runs ON DELETE CASCADE,
            slices jsonb NOT NULL
        )
    """)
