"""A gateway's tables as assets, partitioned by tenant and fiscal year, and their events."""

import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

import dagster as dg

from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.model import Table
from dds_pipelines.gateways.names import staged_table_name
from dds_pipelines.gateways.report import SliceResult
from dds_pipelines.gateways.selection import NONE, TenantYear
from dds_pipelines.orchestration.names import dagster_name, slug
from dds_pipelines.orchestration.wiring import Event
from dds_pipelines.runs.model import Run

CHECK = "matches_source"
_CHECKED = "Columns, row count and exact sums equal the source's, and the balance rules hold."
# What Dagster forbids in a partition key, or reads as a list or range.
_SPECIAL = re.compile(r"[%|,\[\]\x00-\x1f]|\.(?=\.)")


class Partitions:
    """Of the tables that are split in one way."""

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
        parts = dict(zip(sorted(self._dimensions), key.split("|"), strict=True))
        tenant, year = parts.get("tenant", NONE), parts.get("fiscal_year", NONE)
        return TenantYear(
            None if tenant == NONE else unquote(tenant), None if year == NONE else int(year)
        )


def _dimension(gateway: Gateway, name: str) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=dagster_name(gateway.flow, gateway.id, name))


def _parts(place: TenantYear) -> dict[str, str]:
    tenant = _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", place.tenant or NONE)
    return {"tenant": tenant, "fiscal_year": NONE if place.year is None else str(place.year)}


def add_partitions(
    instance: dg.DagsterInstance, gateway: Gateway, slices: Iterable[tuple[TenantYear, bool, bool]]
) -> None:
    """Each slice comes with whether its table is split by tenant, and by year."""
    wanted: dict[str, dict[str, None]] = {"tenant": {}, "fiscal_year": {}}
    for place, *is_split in sorted(set(slices), key=lambda entry: entry[0].order):
        for (dimension, part), applies in zip(_parts(place).items(), is_split, strict=True):
            if applies:
                wanted[dimension][part] = None
    for dimension, parts in wanted.items():
        name = dagster_name(gateway.flow, gateway.id, dimension)
        known = set(instance.get_dynamic_partitions(name))
        if new := [part for part in parts if part not in known]:
            instance.add_dynamic_partitions(name, new if dimension == "tenant" else sorted(new))


def asset_key(gateway: Gateway, table: str) -> dg.AssetKey:
    # Letter case and hyphens alone may tell two tables apart, and a slug keeps only the first.
    return dg.AssetKey(["gateways", slug(gateway.id), slug(table.replace("-", "- "))])


def asset_spec(gateway: Gateway, table: Table, partitions: Partitions) -> dg.AssetSpec:
    age = gateway.longest_age(table.dataset)
    return dg.AssetSpec(
        asset_key(gateway, table.name),
        group_name=dagster_name(gateway.flow, gateway.name),
        description=f"The mirror of `{table.name}`, in the dataset `{table.dataset}`.",
        kinds={"postgres"},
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
    return dg.AssetCheckSpec(
        CHECK, asset=asset.key, description=_CHECKED, partitions_def=asset.partitions_def
    )


def events(
    instance: dg.DagsterInstance, gateway: Gateway, run: Run, results: Iterable[SliceResult]
) -> Iterator[Event]:
    """Counts and states only: every login can read them."""
    tables = {table.name: table for table in gateway.known_tables()}
    shown = [(result, tables[result.table]) for result in results if result.table in tables]
    add_partitions(instance, gateway, ((r.key, t.by_tenant, t.by_year) for r, t in shown))
    places = {
        name: (asset_key(gateway, name), Partitions(gateway, table.by_tenant, table.by_year))
        for name, table in tables.items()
    }
    for result, _ in shown:
        key, partitions = places[result.table]
        partition = partitions.key(result.key)
        details: dict[str, Any] = {"outcome": result.outcome, "run": run.id}
        has_failed = result.outcome == "failed"
        if not has_failed:
            count = "dagster/partition_row_count" if partition else "dagster/row_count"
            yield dg.AssetMaterialization(
                key, metadata=details | {count: result.rows}, partition=partition
            )
        reason = f"It was not refreshed and keeps its old rows. See `dds runs show {run.id}`."
        yield dg.AssetCheckEvaluation(
            asset_key=key,
            check_name=CHECK,
            passed=not has_failed,
            description=reason if has_failed else None,
            metadata=details | {"rows": result.rows},
            partition=partition,
        )
