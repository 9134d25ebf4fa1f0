"""The run ledger."""

from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.execute("""
        CREATE TABLE dds.workers (
            id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            dagster_run_id text,
            started_at timestamptz NOT NULL DEFAULT now(),
            closed_at timestamptz
        );
        CREATE INDEX ON dds.workers (dagster_run_id);

        CREATE TABLE dds.runs (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            flow text NOT NULL,
            job text NOT NULL,
            key text,
            trigger text NOT NULL,
            title text NOT NULL,
            scope text NOT NULL,
            range_start timestamptz,
            range_end timestamptz,
            parameters jsonb NOT NULL,
            batch uuid,
            retry jsonb NOT NULL,
            notify text[] NOT NULL,
            requested_by text,
            state text NOT NULL DEFAULT 'pending' CHECK (
                state IN ('pending', 'running', 'retry', 'success', 'failed', 'cancelled')),
            attempt integer NOT NULL DEFAULT 0,
            created_at timestamptz NOT NULL,
            due_at timestamptz NOT NULL,
            started_at timestamptz,
            finished_at timestamptz,
            worker integer,
            cancel_requested boolean NOT NULL DEFAULT false,
            result jsonb NOT NULL DEFAULT '{}',
            report text[] NOT NULL DEFAULT '{}',
            warnings text[] NOT NULL DEFAULT '{}',
            error text,
            error_shows_data boolean NOT NULL DEFAULT false,
            launch uuid,
            launched_at timestamptz,
            first_dagster_run_id text,
            dagster_run_id text,
            shown_in_dagster boolean NOT NULL DEFAULT false,
            reported_at timestamptz,
            settled_at timestamptz,
            UNIQUE (flow, job, key)
        );
        CREATE INDEX ON dds.runs (flow, job, id);
        CREATE INDEX ON dds.runs (flow, job, range_start);
        CREATE INDEX ON dds.runs (batch) WHERE batch IS NOT NULL;
        -- What the sensor and the health rules ask for stays small as history grows.
        CREATE INDEX runs_open ON dds.runs (flow, job) WHERE finished_at IS NULL;
        CREATE INDEX runs_unsettled ON dds.runs (flow, job)
            WHERE state = 'failed' AND settled_at IS NULL;
        CREATE INDEX runs_unreported ON dds.runs (id) WHERE reported_at IS NULL AND notify <> '{}';
        CREATE INDEX runs_unshown ON dds.runs (id) WHERE NOT shown_in_dagster;

        CREATE TABLE dds.attempts (
            run_id bigint REFERENCES dds.runs ON DELETE CASCADE,
            number integer,
            started_at timestamptz NOT NULL,
            ended_at timestamptz,
            error text,
            config_hash text NOT NULL,
            dagster_run_id text,
            PRIMARY KEY (run_id, number)
        );

        -- No foreign key: writing a line must never wait for a run that is publishing.
        CREATE TABLE dds.run_log (
            id bigint GENERATED ALWAYS AS IDENTITY,
            run_id bigint,
            at timestamptz NOT NULL,
            level text NOT NULL,
            message text NOT NULL,
            PRIMARY KEY (run_id, id)
        );
        CREATE INDEX ON dds.run_log (at);

        CREATE TABLE dds.paused_schedules (
            flow text,
            job text,
            schedule text,
            PRIMARY KEY (flow, job, schedule)
        );

        CREATE TABLE dds.flagged_jobs (flow text, name text, PRIMARY KEY (flow, name));

        CREATE TABLE dds.heartbeats (name text PRIMARY KEY, at timestamptz NOT NULL, problem text);
    """)
