"""What a gateway file says of a table's tenants and columns, for sources that do not tell."""

from collections.abc import Mapping

from dds_pipelines.gateways.connector import IN_ROWS, GatewaySpec, Piece, Table
from dds_pipelines.tabular.columns import Column, ColumnType


def tenant_column(table: Table, gateway: GatewaySpec) -> str | None:
    """The column that holds the table's tenants, if there is one."""
    return table.spec.tenant_column or gateway.tenants.column


def has_declared_tenant(table: Table, gateway: GatewaySpec) -> bool:
    """Whether the gateway's file gives the table's rows a tenant."""
    return not table.spec.shared and bool(tenant_column(table, gateway) or gateway.tenants.single)


def whole_piece(table: Table, gateway: GatewaySpec) -> Piece:
    """For reading a table in one go, so that its rows tell their slices."""
    tenant = IN_ROWS if tenant_column(table, gateway) else gateway.tenants.single
    return Piece(tenant if table.by_tenant else None, IN_ROWS if table.by_year else None)


def declared_columns(
    table: Table, types: Mapping[str, ColumnType], gateway: GatewaySpec
) -> dict[str, Column]:
    """The columns that the file gives a type, and those whose role implies one."""
    spec = table.spec
    implied: dict[str | None, ColumnType] = {
        tenant_column(table, gateway) if table.by_tenant else None: "text",
        spec.date_column: "timestamp",  # unlike a date, it loses nothing
        spec.year_column or spec.period_column: "integer",
        **dict.fromkeys(sorted(spec.exact), "decimal"),
    }
    columns = {name: Column(name, kind) for name, kind in types.items()}
    return columns | {n: Column(n, kind) for n, kind in implied.items() if n and n not in columns}


def needed_columns(table: Table, piece: Piece, gateway: GatewaySpec) -> list[str]:
    """Without these, rows would land in the wrong slice or sums would prove nothing."""
    tenant = tenant_column(table, gateway) if piece.tenant is IN_ROWS else None
    return [name for name in (tenant, table.spec.year_source, *sorted(table.spec.exact)) if name]
