from .changes import RunChanges, changes_of
from .config.selection import NONE, Names, Select, TenantYear, check_years, fiscal_year_of
from .copies.state import CopyStatus
from .copies.sync import update_copies
from .differences import shown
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
from .staging.inventory import GridRow, InventoryGrid, InventorySlice, grid_of, inventory_of
from .staging.names import staged_table_name
from .staging.removal import purge_tenant, refuse_foreign_rows, rows_by_source
from .staging.setup import script, set_up
from .verify.closing import close_years, describe_years, plan_closing, refuse_purge, reopen_years
from .verify.findings import Verification

__all__ = [
    "FLOW",
    "NONE",
    "CopyStatus",
    "Gateway",
    "GridRow",
    "InventoryGrid",
    "InventorySlice",
    "Names",
    "RefreshRequest",
    "Report",
    "RunChanges",
    "Runner",
    "Select",
    "SliceResult",
    "Table",
    "TenantYear",
    "Verification",
    "changes_of",
    "check_tenants",
    "check_years",
    "close_years",
    "describe_years",
    "dry_run",
    "find_gateway",
    "fiscal_year_of",
    "grid_of",
    "inventory_of",
    "only_failed",
    "plan_closing",
    "purge_tenant",
    "read_preset",
    "refuse_foreign_rows",
    "refuse_purge",
    "refuse_upgrade",
    "reopen_years",
    "request_for",
    "rows_by_source",
    "script",
    "set_up",
    "shown",
    "staged_table_name",
    "stored_events",
    "take_inventory",
    "update_copies",
    "write_draft",
]
