"""The gateway file of any HTTP API that answers in JSON."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.config.selection import Names, TenantYear
from dds_pipelines.gateways.config.spec import Tenants
from dds_pipelines.gateways.connector import GatewaySpec, Table, TableSpec
from dds_pipelines.gateways.sources.declared import has_declared_tenant
from dds_pipelines.sources.http.spec import Listing, Paging, Server
from dds_pipelines.tabular.columns import ColumnType

PLACEHOLDER = re.compile(r"\{(\w+(?:\.[^{}]+)?)\}")
YEAR_PLACEHOLDERS = ("year", "year_start", "year_end", "next_year_start")


def placeholders(listing: Listing) -> set[str]:
    """The names in braces that a request's path and query use."""
    return {
        n for text in (listing.path, *listing.query.values()) for n in PLACEHOLDER.findall(text)
    }


class HttpSource(Server):
    """An HTTP API that answers in JSON."""

    kind: Literal["http"] = Field(description="An HTTP API that answers in JSON.")
    rows: str | None = Field(None, description="The default of `rows` for all requests.")
    paging: Paging | None = Field(None, description="The default of `paging` for all requests.")


class TenantListing(Listing):
    """The request that lists the tenants."""

    key: Text = Field("id", description="The field that identifies a tenant.")
    name: str | None = Field(None, description="The field that holds its name.")


class YearListing(Listing):
    """The request that lists a tenant's fiscal years."""

    field: Text = Field(description="The field that holds the year, or a date that starts with it.")


class HttpTenants(Tenants):
    """How an API's tenants are found."""

    keys: Names = Field((), description="A fixed list of tenants, for {tenant}.")
    request: TenantListing | None = Field(None, description="Lists the tenants, for {tenant}.")


class HttpYears(Spec):
    """The fiscal years to ask an API for."""

    first: int | None = Field(
        None,
        ge=1900,
        le=2999,
        description="From this fiscal year up to the current one. Earlier years stay staged.",
    )
    request: YearListing | None = Field(None, description="Lists a tenant's fiscal years.")


class HttpTable(Listing, TableSpec):
    """One table, and the request that delivers its rows."""

    path: str = Field(
        description="Below the base address. It and `query` may hold {tenant}, {tenant.FIELD}, "
        "{year}, {year_start}, {year_end}, {next_year_start} and {parent.FIELD}."
    )
    key: Names | None = Field(
        None,
        description="The fields that tell the rows of a request apart. Where pages overlap, each "
        "row is then taken once, and a refresh writes only the rows that changed.",
    )
    parent: str | None = Field(
        None, description="A table: one request is made for each of its rows."
    )
    columns: dict[Text, ColumnType] = Field(
        default_factory=dict, description="Types by field. Others are added as text, and reported."
    )
    time_format: str | None = Field(None, description="Where dates are not in ISO 8601.")
    decimal: Literal[".", ","] = Field(".", description="The decimal mark of numbers in strings.")
    missing: tuple[str, ...] = Field(
        (), description='Texts that stand for no value, such as "n/a".'
    )


class HttpGateway(GatewaySpec):
    """A gateway that reads a JSON API."""

    source: HttpSource = Field(description="The API to read.")
    tenants: HttpTenants = Field(
        default_factory=HttpTenants,
        description="How tenants are told apart. Default: there is one.",
    )
    fiscal_years: HttpYears = Field(
        default_factory=HttpYears, description="The years to ask for, where requests name one."
    )
    datasets: dict[Text, dict[Text, HttpTable]] = Field(  # type: ignore[assignment]
        description="The tables, by dataset and name."
    )

    @property
    def has_tenants(self) -> bool:
        return super().has_tenants or bool(self.tenants.keys or self.tenants.request)

    @property
    def table_specs(self) -> dict[str, HttpTable]:
        return {name: spec for tables in self.datasets.values() for name, spec in tables.items()}

    def ancestry(self, name: str) -> list[HttpTable]:
        """The table, its parent, and so on."""
        specs, names = self.table_specs, [name]
        while (parent := specs[names[-1]].parent) in specs and parent not in names:
            names.append(parent)
        return [specs[name] for name in names]

    def asks_by(self, name: str) -> set[str]:
        """Whether the requests of a table or its parents name the `tenant`, the `year` or both."""
        used = {p.partition(".")[0] for spec in self.ancestry(name) for p in placeholders(spec)}
        return (used & {"tenant"}) | ({"year"} if used & set(YEAR_PLACEHOLDERS) else set())

    def asks_for(self, table: str, key: TenantYear) -> bool:
        first = self.fiscal_years.first
        if first is None or key.year is None or key.year >= first:
            return True
        return table not in self.table_specs or "year" not in self.asks_by(table)

    def declared_tables(self) -> list[Table]:
        tables = []
        for table in super().declared_tables():
            asks_by = self.asks_by(table.name)
            by_tenant = "tenant" in asks_by or has_declared_tenant(table, self)
            by_year = "year" in asks_by or table.by_year
            tables.append(replace(table, by_tenant=by_tenant, by_year=by_year))
        return tables

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
        for table in self.declared_tables():
            for message, remedy in self._faults_of(table.name):
                yield f"datasets.{table.dataset}.{table.name}", message, remedy

    def _faults_of(self, name: str) -> Iterator[tuple[str, str]]:
        spec, tenants = self.table_specs[name], self.tenants
        if spec.parent and spec.parent not in self.table_specs:
            yield f'There is no table "{spec.parent}"', suggest(spec.parent, self.table_specs)
        elif spec.parent and self.ancestry(name)[-1].parent == name:
            yield "The table is its own parent", "Remove `parent`."
        known = ["tenant", *YEAR_PLACEHOLDERS]
        with_fields = ["parent."] * bool(spec.parent) + ["tenant."] * bool(tenants.request)
        for used in sorted(placeholders(spec)):
            if used not in known and not used.startswith(tuple(with_fields)):
                yield f"{{{used}}} is unknown here", suggest(used, known + with_fields)
        if spec.parent and not any(used.startswith("parent.") for used in placeholders(spec)):
            yield "Each parent would give the same rows", "Use {parent.FIELD} in the request."
        if "tenant" in self.asks_by(name) and not (
            tenants.keys or tenants.request or tenants.single
        ):
            yield "Nothing lists the tenants", "Set `tenants.keys` or `tenants.request`."
        by_days = placeholders(spec) & set(YEAR_PLACEHOLDERS) - {"year"}
        for_all = self.asks_by(name) == {"year"} and (tenants.column or spec.tenant_column)
        if by_days and for_all and tenants.fiscal_year_starts and not spec.shared:
            message = "One request for all tenants cannot follow their `fiscal_year_starts`"
            yield message, "Ask by {tenant} too, or leave the year to a `date_column`."
        if "year" in self.asks_by(name) and self.fiscal_years == HttpYears():
            yield "Nothing lists the years", "Set `fiscal_years.first` or `fiscal_years.request`."
