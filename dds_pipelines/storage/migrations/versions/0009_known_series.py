"""The series that exports have found in files."""

from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.execute("""
        -- `columns` are the source's point and variety columns, and `names` a row's cells in them.
        CREATE TABLE dds.export_known_series (
            source text,
            columns text[],
            names text[],
            PRIMARY KEY (source, columns, names)
        )
    """)
