"""Tables of the exports."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.execute("""
        -- How far each job's schedule has got.
        CREATE TABLE dds.export_cursors (
            job text PRIMARY KEY,
            claimed_until timestamptz,
            -- Set from an activation until its first window is claimed.
            waiting_since timestamptz,
            active boolean NOT NULL
        );

        -- One row per revision of a range. It is written before its file, so that whatever a
        -- killed run leaves behind can be found.
        CREATE TABLE dds.export_publications (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            job text NOT NULL,
            range_start timestamptz NOT NULL,
            range_end timestamptz NOT NULL,
            revision integer NOT NULL,
            run_id bigint NOT NULL,
            attempt integer NOT NULL,
            path text,
            bytes bigint,
            selection text,
            digest text,
            published_at timestamptz,
            removed_at timestamptz,
            UNIQUE (job, range_start, range_end, revision)
        );
        CREATE INDEX ON dds.export_publications (run_id);
        CREATE INDEX ON dds.export_publications (id) WHERE published_at IS NULL;
        CREATE INDEX ON dds.export_publications (published_at)
            WHERE path IS NOT NULL AND removed_at IS NULL;
    """)
