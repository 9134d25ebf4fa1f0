"""The type of each run's error, so that nothing is decided by its text."""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE dds.runs ADD error_type text;
        UPDATE dds.runs SET error_type = 'WorkerDied'
        WHERE error = 'The process was stopped, or lost its database connection.';
    """)
