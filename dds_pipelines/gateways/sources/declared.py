"""What a gateway file says of a table's tenants and columns, for sources that do not tell."""

from collections.abc import Mapping

from dds_pipelines.gateways.config.privacy import tenant_columns
from dds_pipelines.gateways.connector import IN_ROWS, GatewaySpec, Piece, Table
from dds_pipelines.tabular.columns import Column, ColumnType


def has_declared_tenant(table: Table, gateway: GatewaySpec) -> bool:
    """Whether the gateway's file gives the table's rows a tenant."""
    tenants = gateway.tenants
    return not table.spec.shared and bool(
        table.spec.tenant_column or tenants.column or tenants.single
    )


def whole_piece(table: Table, gateway: GatewaySpec) -> Piece:
    """For reading a table in one go, so that its rows tell their slices."""
    single = None if tenant_columns(gateway, table) else gateway.tenants.single
    return Piece(single or IN_ROWS if table.by_tenant else None, IN_ROWS if table.by_year else None)


def declared_columns(
    table: Table, types: Mapping[str, ColumnType], gateway: GatewaySpec
) -> dict[str, Column]:
    """The columns that the file gives a type, and those whose role implies one."""
    spec = table.spec
    implied: dict[str | None, ColumnType] = {
        # A table with a parent may lack the gateway's tenant column.
        **dict.fromkeys(() if _may_inherit(table) else tenant_columns(gateway, table), "text"),
        spec.date_column: "timestamp",  # unlike a date, it loses nothing
        spec.year_column or spec.period_column: "integer",
        **dict.fromkeys(sorted(spec.exact), "decimal"),
    }
    columns = {name: Column(name, kind) for name, kind in types.items()}
    return columns | {n: Column(n, kind) for n, kind in implied.items() if n and n not in columns}


def needed_columns(table: Table, piece: Piece, gateway: GatewaySpec) -> list[str]:
    """Without these, rows would land in the wrong slice or sums would prove nothing."""
    tenant = tenant_columns(gateway, table) if piece.tenant is IN_ROWS else ()
    if _may_inherit(table) and not {c.name for c in table.columns}.issuperset(tenant):
        tenant = ()
    return [name for name in (*tenant, table.spec.year_source, *sorted(table.spec.exact)) if name]


def _may_inherit(table: Table) -> bool:
    return bool(table.parents) and not table.spec.tenant_column
