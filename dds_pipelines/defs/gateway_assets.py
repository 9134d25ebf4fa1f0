"""A gateway's tables as assets, partitioned by tenant and fiscal year."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

import dagster as dg

from dds_pipelines.core.errors import UsageError
from dds_pipelines.gateways import NONE, Gateway, Table, TenantYear, staged_table_name
from dds_pipelines.runs.dagster_names import (
    PARTITIONED_CHECKS,
    asset_prefix,
    dagster_name,
    prefixed_key,
    slug,
)

CHECK = PARTITIONED_CHECKS["gateways"]
_CHECKED = (
    "Columns, row count and exact sums equal the source's, and the balance rules hold. "
    "Executed alone, it compares every value."
)
# What Dagster forbids in a partition key, or reads as a list or range.
_SPECIAL = re.compile(r"[%|,\[\]\x00-\x1f]|\.(?=\.)")


class Partitions:
    """The partitions of those tables that are split alike: by tenant, year, both or neither."""

    def __init__(self, gateway: Gateway, by_tenant: bool, by_year: bool) -> None:
        wanted = ["tenant"] * by_tenant + ["fiscal_year"] * by_year
        self.suffix = "_".join(wanted).replace("fiscal_", "") or "shared"
        self._dimensions = {name: _dimension(gateway, name) for name in wanted}

    @property
    def definition(self) -> dg.PartitionsDefinition[Any] | None:
        if len(self._dimensions) == 2:
            return dg.MultiPartitionsDefinition(self._dimensions)
        return next(iter(self._dimensions.values()), None)

    def key(self, place: TenantYear) -> str | None:
        parts = {name: _parts(place)[name] for name in self._dimensions}
        return dg.MultiPartitionKey(parts) if len(parts) == 2 else next(iter(parts.values()), None)

    def place(self, key: str) -> TenantYear:
        # Dagster joins dimensions in the order of their names.
        names = sorted(self._dimensions)
        try:
            parts = dict(zip(names, key.split("|"), strict=True))
            tenant, year = parts.get("tenant", NONE), parts.get("fiscal_year", NONE)
            return TenantYear(
                None if tenant == NONE else unquote(tenant), None if year == NONE else int(year)
            )
        except ValueError:
            raise UsageError(f'"{key}" is not a partition. Write {"|".join(names)}.') from None

    def places(self, pairs: Iterable[TenantYear]) -> list[TenantYear]:
        """The slices that hold these pairs of tenant and year. A shared table has one."""
        by_tenant, by_year = "tenant" in self._dimensions, "fiscal_year" in self._dimensions
        found = {
            TenantYear(tenant if by_tenant else None, year if by_year else None)
            for tenant, year in (pairs if self._dimensions else [(None, None)])
        }
        return sorted(found, key=lambda place: place.order)


def _dimension(gateway: Gateway, name: str) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=dagster_name(gateway, name, by_id=True))


def _parts(place: TenantYear) -> dict[str, str]:
    tenant = _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", place.tenant or NONE)
    return {"tenant": tenant, "fiscal_year": NONE if place.year is None else str(place.year)}


def add_partitions(
    instance: dg.DagsterInstance, gateway: Gateway, slices: Iterable[tuple[TenantYear, bool, bool]]
) -> None:
    """Add the tenants and years that Dagster lacks.

    Each slice comes with whether its table is split by tenant, and by year.
    """
    wanted: dict[str, dict[str, None]] = {"tenant": {}, "fiscal_year": {}}
    for place, *is_split in sorted(set(slices), key=lambda entry: entry[0].order):
        for (dimension, part), applies in zip(_parts(place).items(), is_split, strict=True):
            if applies:
                wanted[dimension][part] = None
    for dimension, parts in wanted.items():
        name = dagster_name(gateway, dimension, by_id=True)
        known = set(instance.get_dynamic_partitions(name))
        if not (new := [part for part in parts if part not in known]):
            continue
        if dimension == "fiscal_year":
            # Dagster lists partitions in the order of their adding. Their events stay.
            later = [year for year in known if year > min(new)]
            for year in later:
                instance.delete_dynamic_partition(name, year)
            new = sorted([*new, *later])
        instance.add_dynamic_partitions(name, new)


def tenants(instance: dg.DagsterInstance, gateway: Gateway) -> list[str | None]:
    """The tenants that are among Dagster's partitions."""
    keys = instance.get_dynamic_partitions(dagster_name(gateway, "tenant", by_id=True))
    return [Partitions(gateway, True, False).place(key).tenant for key in keys]


def asset_key(gateway: Gateway, table: str) -> dg.AssetKey:
    """The key of a staged table's asset."""
    # Letter case and hyphens alone may tell two tables apart, and a slug keeps only the first.
    return dg.AssetKey([*asset_prefix(gateway), slug(table.replace("-", "- "))])


def source_spec(gateway: Gateway, table: Table) -> dg.AssetSpec:
    """A table in the source system, which is upstream of its staged copy."""
    name = asset_key(gateway, table.name).path[-2:]
    return dg.AssetSpec(
        list(prefixed_key(gateway.project_folder, "sources", *name)),
        group_name=dagster_name(gateway),
        description=f"`{table.name}` in the source of the gateway {gateway.name}.",
        kinds={gateway.spec.source.kind},
        metadata={"source_table": table.name},
    )


def asset_spec(gateway: Gateway, table: Table, partitions: Partitions) -> dg.AssetSpec:
    """The asset of a staged table."""
    age = gateway.longest_age(table.dataset)
    return dg.AssetSpec(
        asset_key(gateway, table.name),
        group_name=dagster_name(gateway),
        description=f"The staged copy of `{table.name}`, in the dataset `{table.dataset}`.",
        kinds={"postgres"},
        deps=[source_spec(gateway, table)],
        partitions_def=partitions.definition,
        freshness_policy=dg.FreshnessPolicy.time_window(max(age, timedelta(minutes=5))),
        metadata={
            "dagster/table_name": f"{gateway.schema}.{staged_table_name(table.name)}",
            "source_table": table.name,
            "dataset": table.dataset,
            "DatenquellenID": gateway.spec.source_id,
        },
    )


def check_spec(asset: dg.AssetSpec) -> dg.AssetCheckSpec:
    """The check that compares a staged table with its source."""
    return dg.AssetCheckSpec(
        CHECK, asset=asset.key, description=_CHECKED, partitions_def=asset.partitions_def
    )
