"""A gateway's run config. It holds the whole request, so a re-execution repeats it."""

from dataclasses import replace
from typing import Any

import dagster as dg
from pydantic import Field, field_validator

from dds_pipelines.core.errors import UsageError, suggest
from dds_pipelines.defs.gateway_assets import Partitions
from dds_pipelines.gateways import Gateway, RefreshRequest, Select, check_years, request_for


class RefreshOptions(dg.Config):
    """The options of a refresh of picked partitions."""

    force: bool = Field(False, description="Reload unchanged slices too.")
    accept_loss: list[str] = Field(
        [], description="Tables that may lose most of their rows in this run, or `all`."
    )


class RefreshConfig(RefreshOptions):
    """The selection and the options of any refresh."""

    tenants: list[Any] = Field([], description="Keys or names. Default: the gateway's own choice.")
    fiscal_years: list[Any] = Field([], description="Such as 2024 or current.")
    datasets: list[str] = Field([], description="Names of datasets.")
    exclude_tenants: list[Any] = Field([], description="Tenants to leave out.")
    exclude_fiscal_years: list[Any] = Field([], description="Fiscal years to leave out.")
    exclude_datasets: list[str] = Field([], description="Datasets to leave out.")
    partitions: list[str] = Field([], description='Only these pairs, such as "2024|100".')
    tables: list[str] = Field([], description="Only these tables.")
    verify: bool = Field(False, description="Compare every value instead of loading.")
    parallel: int | None = Field(None, description="Tenant-years that are loaded at once.")

    @field_validator("tenants", "fiscal_years", "exclude_tenants", "exclude_fiscal_years")
    @classmethod
    def _as_text(cls, values: list[Any]) -> list[str]:
        """The Launchpad reads 2025 as a number."""
        return list(map(str, values))


def config_of(gateway: Gateway, request: RefreshRequest) -> dict[str, Any]:
    """The run config that repeats a request, apart from truncating and accepting a loss."""
    pairs = Partitions(gateway, by_tenant=True, by_year=True)
    config = {name: list(values) for name, values in request.select} | {
        "partitions": sorted(str(pairs.key(place)) for place in request.only or ()),
        "tables": list(request.tables),
        "force": request.force,
        "verify": request.verify,
        "parallel": request.parallel,
    }
    return {name: value for name, value in config.items() if value}


def request_of(gateway: Gateway, config: RefreshConfig) -> RefreshRequest:
    """The request in a run config. The gateway's own `select` fills what that leaves empty."""
    request = request_for(
        gateway, config.tenants, config.fiscal_years, config.datasets, config.force
    )
    known = [table.name for table in gateway.known_tables()]
    for name in set(config.tables) - set(known):
        raise UsageError(f'There is no table "{name}". {suggest(name, known)}')
    if config.parallel is not None and config.parallel < 1:
        raise UsageError("`parallel` must be 1 or more.")
    pairs = Partitions(gateway, by_tenant=True, by_year=True)
    return replace(
        request,
        select=_without(request.select, config),
        only=frozenset(map(pairs.place, config.partitions)) or None,
        tables=config.tables,
        parallel=config.parallel,
        verify=config.verify,
    )


def _without(select: Select, config: RefreshConfig) -> Select:
    try:
        years = tuple(map(check_years, config.exclude_fiscal_years))
    except ValueError as error:
        raise UsageError(str(error)) from None
    excluded = {
        "exclude_tenants": (*select.exclude_tenants, *config.exclude_tenants),
        "exclude_fiscal_years": (*select.exclude_fiscal_years, *years),
        "exclude_datasets": (*select.exclude_datasets, *config.exclude_datasets),
    }
    return select.model_copy(update=excluded)
