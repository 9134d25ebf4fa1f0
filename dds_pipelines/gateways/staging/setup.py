"""Prepares a target before the first load, and tries a gateway without loading."""

import logging
from collections.abc import Iterator

import psycopg

from dds_pipelines.core.errors import DdsError, Problem
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.sources.opening import open_source
from dds_pipelines.gateways.staging import drift
from dds_pipelines.gateways.staging.names import quote
from dds_pipelines.gateways.staging.state_schema import (
    ensure_state,
    state_statements,
    stored_format,
)
from dds_pipelines.storage.connections import fetch_value

log = logging.getLogger(__name__)


def set_up(gateway: Gateway, with_tables: bool) -> list[str]:
    """Create or update the schema and its tables, and return their names. Loaded rows stay."""
    tables = _tables(gateway) if with_tables else []
    with gateway.connect() as target:
        ensure_state(target, gateway.schema)
        for table in tables:
            gateway.state(target).claim_table(table, gateway.source_identity)
            drift.align(target, gateway.spec.target, table)
    return [table.name for table in tables]


def script(gateway: Gateway, with_tables: bool) -> str:
    """The SQL script of what `set_up` would do to the target as it is now."""
    tables = _tables(gateway) if with_tables else []
    statements = [f"CREATE SCHEMA IF NOT EXISTS {quote(gateway.schema)}"]
    with gateway.connect() as target:
        statements += state_statements(gateway.schema, stored_format(target, gateway.schema))
        for table in tables:
            statements += drift.plan_changes(target, gateway.spec.target, table).statements
    # Each new table asks for the trigger's function.
    return "\n\n".join(
        f"{statement};" for statement in ["BEGIN", *dict.fromkeys(statements), "COMMIT"]
    )


def problems_of(gateway: Gateway) -> Iterator[Problem]:
    """What would keep the gateway from loading, found without changing the target."""
    with open_source(gateway, log.warning, lambda: None) as source:
        tables = source.tables()
        source.named_tenants()
    for table in tables:
        if table.error:
            yield Problem(gateway.file, _field(table), str(table.error))
    try:
        target = gateway.connect()
    except DdsError as error:
        yield Problem(gateway.file, "target.url", str(error), "Check the target and its login.")
        return
    with target:
        may_write = """SELECT coalesce(
            (SELECT has_schema_privilege(oid, 'USAGE') FROM pg_namespace WHERE nspname = %s),
            has_database_privilege(current_database(), 'CREATE'))"""
        if not fetch_value(target, may_write, [gateway.schema]):
            message = "The login can neither use nor create this schema"
            yield Problem(gateway.file, "target.schema", message, "Grant it the right.")
            return
        for table in (table for table in tables if table.columns and not table.error):
            try:
                drift.plan_changes(target, gateway.spec.target, table)
            except (DdsError, psycopg.Error) as error:
                yield Problem(gateway.file, _field(table), str(error))


def _field(table: Table) -> str:
    return f"datasets.{table.dataset}.{table.name}"


def _tables(gateway: Gateway) -> list[Table]:
    selection = gateway.selection(gateway.spec.select)
    with open_source(gateway, log.warning, lambda: None) as source:
        tables = source.tables()
    gateway.remember_tables(tables)
    chosen = [table for table in tables if selection.has_dataset(table.dataset)]
    for error in (table.error for table in chosen if table.error):
        raise error
    return [table for table in chosen if table.columns]
