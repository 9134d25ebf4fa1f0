"""Digests of the config under which a slice was loaded."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.sources.sql.spec import SqlGateway, SqlTable
from dds_pipelines.gateways.staging.names import digest
from dds_pipelines.gateways.staging.state import StoredSlice

_LISTS_OF_TENANTS = {"names", "databases", "schemas"}
_YEAR_FIELDS = {"date_column", "year_column", "period_column", "year_from", "via"}
# After a stored slicing, it has the slice loaded again, whichever years a run chooses.
STALE = " stale"
_FILTER_OR_STALE = re.compile(rf"/\w+|{STALE}")


def signature_of(gateway: Gateway, table: Table) -> str:
    """A digest of the source's columns and the config that decides a slice's rows and checks."""
    spec = gateway.spec
    return digest(
        gateway.source_identity,
        spec.source.model_dump_json(),
        spec.tenants.model_dump_json(exclude=_LISTS_OF_TENANTS),
        spec.fiscal_year_start,
        gateway.timezone,
        table.spec.model_dump_json(exclude={"index", "join_keys", "may_be_emptied"}),
        [(column.name, column.sql_type) for column in table.columns],
        sorted(table.hash_rules.items()),
        _filters(gateway, table),
    )


@dataclass(frozen=True)
class Slicing:
    """The config that gives a table's rows their tenant and fiscal year."""

    tenant_rule: str
    year_rule: str
    # Of the `where` of the table and of its parents. Empty without any.
    filter_rule: str
    # A tenant's first day of the year, where that matters.
    year_start: Callable[[str | None], str]

    def of(self, key: TenantYear) -> str:
        tenants = f"{self.tenant_rule}/{self.filter_rule}".rstrip("/")
        return f"{tenants} {self.year_rule} {self.year_start(key.tenant)}"

    def has_changed(self, key: TenantYear, stored: StoredSlice) -> bool:
        """Whether the slice must be loaded again, whichever years a run chooses."""
        is_other = stored.slicing not in (None, self.of(key))
        return (bool(stored.loaded_rows) and is_other) or self.has_other_filter(stored)

    def has_moved(self, key: TenantYear, stored: StoredSlice) -> bool:
        """Whether the slice holds rows that were placed by other rules."""
        placed_by = _FILTER_OR_STALE.sub("", stored.slicing or "")
        is_other = placed_by not in ("", _FILTER_OR_STALE.sub("", self.of(key)))
        return bool(stored.loaded_rows) and is_other

    def has_other_filter(self, stored: StoredSlice) -> bool:
        """Whether the slice may hold rows that a new `where` keeps out."""
        loaded_by = (stored.slicing or "").partition(" ")[0].partition("/")[2]
        return bool(stored.loaded_rows and self.filter_rule) and loaded_by != self.filter_rule

    def has_other_tenants(self, stored: StoredSlice) -> bool:
        loaded_by = (stored.slicing or "").partition(" ")[0].partition("/")[0]
        return loaded_by not in ("", self.tenant_rule)


def slicing_of(gateway: Gateway, table: Table) -> Slicing:
    """The table's slicing. Defaults are left out, so that a new field reloads no table."""
    spec, is_dated = gateway.spec, bool(table.spec.date_column)
    left_out = {*_LISTS_OF_TENANTS, "fiscal_year_starts"}
    tenants = (
        spec.tenants.model_dump_json(exclude=left_out, exclude_defaults=True),
        table.spec.model_dump_json(include={"tenant_column", "via"}, exclude_defaults=True),
    )
    years = table.spec.model_dump_json(include=_YEAR_FIELDS, exclude_defaults=True)
    declared = [
        column.model_dump_json(exclude_defaults=True)
        for entry in _entries(gateway, table)
        if (column := entry.columns.get(table.spec.date_column or ""))
    ]
    starts = spec.tenants.fiscal_year_starts
    return Slicing(
        digest(table.by_tenant and tenants)[:12],
        digest(table.by_year and years, is_dated and gateway.timezone, *declared)[:12],
        digest(filters)[:12] if (filters := _filters(gateway, table)) else "",
        lambda tenant: starts.get(tenant or "", spec.fiscal_year_start) if is_dated else "",
    )


def _entries(gateway: Gateway, table: Table) -> list[SqlTable]:
    """Those of a SQL table and of its parents."""
    if not isinstance(gateway.spec, SqlGateway) or not isinstance(table.spec, SqlTable):
        return []
    return [table.spec, *(gateway.spec.entry_of(parent, True) for parent in table.parents)]


def _filters(gateway: Gateway, table: Table) -> list[str]:
    return [entry.where for entry in _entries(gateway, table) if entry.where]
