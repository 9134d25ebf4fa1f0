"""Digests of the config under which a slice was loaded."""

from collections.abc import Callable
from dataclasses import dataclass

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.staging.names import digest
from dds_pipelines.gateways.staging.state import StoredSlice

_LISTS_OF_TENANTS = {"names", "databases", "schemas"}
_YEAR_FIELDS = {"date_column", "year_column", "period_column", "year_from", "via"}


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
    )


@dataclass(frozen=True)
class Slicing:
    """The config that gives a table's rows their tenant and fiscal year."""

    tenant_rule: str
    year_rule: str
    # A tenant's first day of the year, where that matters.
    year_start: Callable[[str | None], str]

    def of(self, key: TenantYear) -> str:
        return f"{self.tenant_rule} {self.year_rule} {self.year_start(key.tenant)}"

    def has_changed(self, key: TenantYear, stored: StoredSlice) -> bool:
        """Whether the slice holds rows that were placed by other rules."""
        return bool(stored.loaded_rows) and stored.slicing not in (None, self.of(key))

    def has_other_tenants(self, stored: StoredSlice) -> bool:
        return stored.slicing is not None and stored.slicing.split()[0] != self.tenant_rule


def slicing_of(gateway: Gateway, table: Table) -> Slicing:
    """The table's slicing. Defaults are left out, so that a new field reloads no table."""
    spec, is_dated = gateway.spec, bool(table.spec.date_column)
    left_out = {*_LISTS_OF_TENANTS, "fiscal_year_starts"}
    tenants = (
        spec.tenants.model_dump_json(exclude=left_out, exclude_defaults=True),
        table.spec.model_dump_json(include={"tenant_column", "via"}, exclude_defaults=True),
    )
    years = table.spec.model_dump_json(include=_YEAR_FIELDS, exclude_defaults=True)
    starts = spec.tenants.fiscal_year_starts
    return Slicing(
        digest(table.by_tenant and tenants)[:12],
        digest(table.by_year and years, is_dated and gateway.timezone)[:12],
        lambda tenant: starts.get(tenant or "", spec.fiscal_year_start) if is_dated else "",
    )
