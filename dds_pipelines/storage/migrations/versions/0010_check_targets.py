"""Ties our stored check results to their materializations, so that Dagster shows them."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    # Dagster's tables exist only once the platform has run.
    op.execute("""
        DO $$ BEGIN IF to_regclass('dagster.asset_check_executions') IS NOT NULL THEN
            UPDATE dagster.asset_check_executions c SET materialization_event_storage_id = (
                SELECT max(id) FROM dagster.event_logs e
                WHERE (e.asset_key, e.partition) = (c.asset_key, c.partition)
                  AND dagster_event_type = 'ASSET_MATERIALIZATION'
                  AND e.id < c.evaluation_event_storage_id)
            WHERE materialization_event_storage_id IS NULL AND execution_status <> 'PLANNED'
              AND (asset_key::json ->> 0, check_name)
                  IN (('gateways', 'matches_source'), ('exports', 'complete'));
        END IF; END $$
    """)
