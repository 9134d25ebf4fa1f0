"""Finds an exported file by its path, so that a template never gives a name twice."""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.execute("CREATE INDEX ON dds.export_publications (path)")
