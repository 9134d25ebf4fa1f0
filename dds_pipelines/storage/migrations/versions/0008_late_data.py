"""Late data of exports, and what a schedule owes when it is switched off."""

from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE dds.export_cursors ADD inactive_since timestamptz;

        ALTER TABLE dds.export_publications
            ADD census bigint[],
            ADD missing bigint,
            -- From just before a file appears until its run is recorded as a success.
            ADD outcome jsonb;
        -- Of earlier publications, only the number of values is known.
        UPDATE dds.export_publications p SET
            missing = (result ->> 'missing')::bigint,
            census = ARRAY[greatest(
                (result ->> 'delivered')::bigint,
                (result ->> 'rows')::bigint - (result ->> 'empty')::bigint
                    - (result ->> 'duplicates')::bigint)]
        FROM dds.runs r WHERE r.id = p.run_id AND r.state = 'success';

        CREATE TABLE dds.export_watchlist (
            job text,
            range_start timestamptz,
            range_end timestamptz,
            since timestamptz NOT NULL,
            -- Neither is set for time that the schedule has skipped.
            run_id bigint,
            check_at timestamptz,
            problem text,
            PRIMARY KEY (job, range_start, range_end)
        );

        CREATE INDEX ON dds.runs (job, range_end) WHERE flow = 'export';
    """)
