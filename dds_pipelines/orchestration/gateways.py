"""A gateway in Dagster: a job for any selection, one for the partition picker, and an inventory."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import dagster as dg
from pydantic import Field

from dds_pipelines.config.home import Home
from dds_pipelines.core.errors import DdsError, describe
from dds_pipelines.gateways.events import stored_events
from dds_pipelines.gateways.gateway import Gateway, Wish
from dds_pipelines.gateways.inventory import stock_of
from dds_pipelines.gateways.model import Table
from dds_pipelines.gateways.requests import wish_for
from dds_pipelines.orchestration import gateway_assets as assets
from dds_pipelines.orchestration.execution import (
    Context,
    conclude,
    dagster_worker,
    launched_runs,
    requested_by,
)
from dds_pipelines.orchestration.names import dagster_name
from dds_pipelines.orchestration.previews import not_in_previews
from dds_pipelines.orchestration.wiring import Event, Launch, Wiring, one_at_a_time
from dds_pipelines.runs import launches
from dds_pipelines.runs.model import Run

# Each takes Dagster a tenth of a second. More are left to a sensor, which holds no run slot.
_MOST_SLICES_IN_STEP = 200


class Forced(dg.Config):
    force: bool = Field(False, description="Reload unchanged slices too.")


class Chosen(Forced):
    tenants: list[str] = Field([], description="Keys or names. Default: the gateway's own choice.")
    fiscal_years: list[str] = Field([], description='Such as "2024" or "current".')
    datasets: list[str] = Field([], description="Names of datasets.")


def wire(home: Home, gateway: Gateway) -> Wiring:
    name = dagster_name(gateway.flow, gateway.name)
    inventory = _inventory_job(gateway)
    definitions = dg.Definitions(
        jobs=[_selection_job(gateway), inventory], sensors=[_partition_sensor(gateway, inventory)]
    )
    return Wiring(
        job=gateway,
        definitions=dg.Definitions.merge(definitions, *_table_definitions(gateway)),
        main_job=name,
        launches=lambda runs, instance: [
            Launch([run], dg.RunRequest(job_name=name)) for run in runs
        ],
        events=lambda run, instance: assets.events(
            instance, gateway, run, stored_events(home, run)
        ),
    )


def _refresh(context: Context, gateway: Gateway, wish: Callable[[], Wish]) -> Iterator[Event]:
    from dds_pipelines.gateways.run import Runner

    home, ended = gateway.home, list[Run]()
    with dagster_worker(context, home) as worker:
        runs = launched_runs(context, worker, gateway)
        if runs is None:
            runs = worker.claim([gateway.claim_of(wish(), requested_by=requested_by(context))])
        for run in map(Runner(gateway, worker).attempt, runs):
            ended.append(run)
            if len(results := stored_events(home, run)) <= _MOST_SLICES_IN_STEP:
                yield from assets.events(context.instance, gateway, run, results)
                launches.mark_shown(worker.ledger, [run])
            else:
                context.log.info(f"The sensor dds_history will show these {len(results):,} slices.")
    conclude(context, home, ended)


def _selection_job(gateway: Gateway) -> dg.JobDefinition:
    @dg.op(name=dagster_name(gateway.flow, gateway.name, "refresh"), out={})
    def refresh(context: dg.OpExecutionContext, config: Chosen):  # type: ignore[no-untyped-def]
        chosen = config.tenants, config.fiscal_years, config.datasets, config.force
        yield from _refresh(context, gateway, lambda: wish_for(gateway, *chosen))

    @dg.job(
        name=dagster_name(gateway.flow, gateway.name),
        description="Refreshes the gateway's own selection, or the one given in the Launchpad.",
    )
    def job() -> None:
        refresh()

    return job


def _table_definitions(gateway: Gateway) -> Iterator[dg.Definitions]:
    known = gateway.known_tables()
    for shape in product((True, False), repeat=2):
        if tables := [table for table in known if (table.by_tenant, table.by_year) == shape]:
            partitions = assets.Partitions(gateway, *shape)
            definition = _tables(gateway, tables, partitions)
            job = dg.define_asset_job(
                dagster_name(gateway.flow, gateway.name, partitions.suffix),
                [definition],
                description="Refreshes these tables for the partitions that you pick.",
            )
            yield dg.Definitions(assets=[definition], jobs=[job])


def _tables(
    gateway: Gateway, tables: Sequence[Table], partitions: assets.Partitions
) -> dg.AssetsDefinition:
    specs = [assets.asset_spec(gateway, table, partitions) for table in tables]
    names = {spec.key: table.name for spec, table in zip(specs, tables, strict=True)}

    def wish(context: dg.AssetExecutionContext, force: bool) -> Wish:
        keys = {
            *context.selected_asset_keys,
            *(c.asset_key for c in context.selected_asset_check_keys),
        }
        select = gateway.spec.select.overridden(datasets=["all"])
        chosen = Wish(select, force, tables=sorted(names[key] for key in keys))
        if partitions.definition is None:
            return chosen
        return chosen.narrowed([partitions.place(key) for key in context.partition_keys])

    @dg.multi_asset(
        name=dagster_name(gateway.flow, gateway.name, f"{partitions.suffix}_tables"),
        specs=specs,
        check_specs=[assets.check_spec(spec) for spec in specs],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run() if partitions.definition else None,
    )
    def staged_tables(context: dg.AssetExecutionContext, config: Forced):  # type: ignore[no-untyped-def]
        yield from _refresh(context, gateway, lambda: wish(context, config.force))

    return staged_tables


def _inventory_job(gateway: Gateway) -> dg.JobDefinition:
    @dg.op(name=dagster_name(gateway.flow, gateway.name, "take_inventory"))
    def count(context: dg.OpExecutionContext) -> None:
        from dds_pipelines.gateways.run import take_inventory

        with dagster_worker(context, gateway.home):
            errors = take_inventory(gateway).errors
            _add_known_partitions(context.instance, gateway)
        if errors:
            remedy = f"Run `dds gateway inventory {gateway.name}` to read them."
            raise dg.Failure(f"There were {len(errors)} error(s). {remedy}", allow_retries=False)

    @dg.job(
        name=dagster_name(gateway.flow, gateway.name, "inventory"),
        description="Looks for new tenants, years and tables. It loads nothing.",
        tags=one_at_a_time(gateway),
    )
    def job() -> None:
        count()

    return job


def _partition_sensor(gateway: Gateway, inventory: dg.JobDefinition) -> dg.SensorDefinition:
    @dg.sensor(
        name=dagster_name(gateway.flow, gateway.name, "new_partitions"),
        description="Adds the tenants and years that runs and inventories have found.",
        job=inventory,
        minimum_interval_seconds=30,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    @not_in_previews
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        try:
            _add_known_partitions(context.instance, gateway)
        except DdsError as error:
            return dg.SkipReason(describe(error))
        now, config = time.time(), gateway.config_hash
        # A schedule's first run starts at once, and takes stock itself.
        first = (now, config) if gateway.schedules else (0.0, "")
        taken_at, taken_with = json.loads(context.cursor) if context.cursor else first
        is_due = taken_with != config or now - taken_at > gateway.spec.inventory_minutes * 60
        if not is_due or not gateway.spec.active:
            context.update_cursor(json.dumps([taken_at, taken_with]))
            return dg.SkipReason("No inventory is due.")
        context.update_cursor(json.dumps([now, config]))
        return dg.RunRequest()

    return sensor


def _add_known_partitions(instance: dg.DagsterInstance, gateway: Gateway) -> None:
    slices = [(stock.key, stock.by_tenant, stock.by_year) for stock in stock_of(gateway)]
    assets.add_partitions(instance, gateway, slices)
