"""The demo's own code location: a step that follows staging, and the sensor that makes its data."""

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs import when_data_changed
from dds_pipelines.demo.upkeep import top_up

_TRIAL_BALANCE = """
    CREATE SCHEMA IF NOT EXISTS reports;
    CREATE TABLE IF NOT EXISTS reports.trial_balance (
        company text, fiscal_year integer, account text, name text,
        debit numeric, credit numeric, balance numeric);
    DELETE FROM reports.trial_balance;
    INSERT INTO reports.trial_balance
    SELECT _tenant, _fiscal_year, account, name, sum(debit), sum(credit), sum(debit - credit)
    FROM staging.journal LEFT JOIN staging.accounts USING (account)
    GROUP BY 1, 2, 3, 4"""


@dg.asset(
    key_prefix="reports",
    group_name="reports",
    kinds={"postgres"},
    deps=[["gateways", "erp", "journal"], ["gateways", "erp", "accounts"]],
    automation_condition=when_data_changed(),
)
def trial_balance(context: dg.AssetExecutionContext) -> None:
    """Debit, credit and balance of each account, by company and fiscal year."""
    with ProjectFolder.find().connect() as connection, connection.transaction():
        connection.execute(_TRIAL_BALANCE)
        [(rows,)] = connection.execute("SELECT count(*) FROM reports.trial_balance")
    context.add_output_metadata({"dagster/row_count": rows})


@dg.sensor(minimum_interval_seconds=30, default_status=dg.DefaultSensorStatus.RUNNING)
def demo_data() -> None:
    """Keeps the demo's sources filled up to the present."""
    top_up(ProjectFolder.find(), utc_now())


defs = dg.Definitions(
    assets=[trial_balance],
    sensors=[
        demo_data,
        dg.AutomationConditionSensorDefinition(
            "reports",
            target="*",
            minimum_interval_seconds=10,
            default_status=dg.DefaultSensorStatus.RUNNING,
        ),
    ],
    executor=dg.in_process_executor,
)
