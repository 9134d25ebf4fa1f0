"""The columns that a gateway file declares or implies, for sources without types of their own."""

from collections.abc import Mapping

from dds_pipelines.gateways.connector import IN_ROWS, GatewaySpec, Piece, Table
from dds_pipelines.tabular.columns import Column, ColumnType


def declared_columns(
    table: Table, types: Mapping[str, ColumnType], gateway: GatewaySpec
) -> dict[str, Column]:
    spec = table.spec
    implied: dict[str | None, ColumnType] = {
        (spec.tenant_column or gateway.tenants.column) if table.by_tenant else None: "text",
        spec.date_column: "timestamp",  # unlike a date, it loses nothing
        spec.year_column or spec.period_column: "integer",
        **dict.fromkeys(sorted(spec.exact), "decimal"),
    }
    columns = {name: Column(name, kind) for name, kind in types.items()}
    return columns | {n: Column(n, kind) for n, kind in implied.items() if n and n not in columns}


def needed_columns(table: Table, piece: Piece, gateway: GatewaySpec) -> list[str]:
    """Without these, rows would land in the wrong slice or sums would prove nothing."""
    tenant = (
        (table.spec.tenant_column or gateway.tenants.column) if piece.tenant is IN_ROWS else None
    )
    return [name for name in (tenant, table.spec.year_source, *sorted(table.spec.exact)) if name]
