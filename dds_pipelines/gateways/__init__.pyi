from .config.selection import NONE, Names, Select, TenantYear, check_years, fiscal_year_of
from .events import stored_events
from .flow import FLOW, find_gateway
from .gateway import Gateway, RefreshRequest
from .refresh.dry_run import dry_run, refuse_upgrade
from .refresh.report import Report, SliceResult
from .requests import only_failed, request_for
from .run import Runner, check_tenants, take_inventory
from .sources.model import Table
from .sources.presets import read_preset
from .sources.sql.draft import write_draft
from .staging.inventory import Grid, GridRow, InventorySlice, grid_of, inventory_of
from .staging.names import staged_table_name
from .staging.removal import purge_tenant, refuse_foreign_rows, rows_by_source
from .staging.setup import script, set_up

__all__ = [
    "FLOW",
    "NONE",
    "Gateway",
    "Grid",
    "GridRow",
    "InventorySlice",
    "Names",
    "RefreshRequest",
    "Report",
    "Runner",
    "Select",
    "SliceResult",
    "Table",
    "TenantYear",
    "check_tenants",
    "check_years",
    "dry_run",
    "find_gateway",
    "fiscal_year_of",
    "grid_of",
    "inventory_of",
    "only_failed",
    "purge_tenant",
    "read_preset",
    "refuse_foreign_rows",
    "refuse_upgrade",
    "request_for",
    "rows_by_source",
    "script",
    "set_up",
    "staged_table_name",
    "stored_events",
    "take_inventory",
    "write_draft",
]
