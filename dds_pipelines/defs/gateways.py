"""A gateway in Dagster: a job for any selection, one for the partition picker, and an inventory."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError, PermanentError, UsageError, describe
from dds_pipelines.core.waiting import in_background
from dds_pipelines.defs import gateway_assets as assets
from dds_pipelines.defs.execution import (
    Context,
    conclude,
    dagster_worker,
    launched_runs,
    requested_by,
    show,
)
from dds_pipelines.defs.gateway_config import (
    RefreshConfig,
    RefreshOptions,
    config_of,
    request_of,
)
from dds_pipelines.defs.gateway_events import Slices, is_error
from dds_pipelines.defs.wiring import Launch, Wiring, one_at_a_time
from dds_pipelines.gateways import (
    Gateway,
    InventorySlice,
    RefreshRequest,
    Select,
    Table,
    inventory_of,
    stored_events,
)
from dds_pipelines.orchestration.bulk_events import Event, report_in_bulk
from dds_pipelines.orchestration.checks import EventLog
from dds_pipelines.orchestration.internals import not_in_previews
from dds_pipelines.orchestration.picks import picked_keys
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import dagster_name
from dds_pipelines.runs.model import Run

_MOST_LISTED, _MOST_SLICES_SHOWN = 10, 200


def wire(project_folder: ProjectFolder, gateway: Gateway) -> Wiring:
    """Build the Dagster definitions of a gateway."""
    selection, inventory = _selection_job(gateway), _inventory_job(gateway)
    definitions = dg.Definitions(
        jobs=[selection, inventory], sensors=[_partition_sensor(gateway, inventory)]
    )

    def launch(run: Run) -> Launch:
        config = {
            "ops": {_refresh_op(gateway): {"config": config_of(gateway, RefreshRequest.of(run))}}
        }
        return Launch([run], dg.RunRequest(job_name=selection.name, run_config=config))

    return Wiring(
        job=gateway,
        definitions=dg.Definitions.merge(definitions, *_table_definitions(gateway)),
        main_job=selection.name,
        launches=lambda runs, instance: map(launch, runs),
        events=lambda run, instance: Slices(gateway).of_run(
            instance, run, stored_events(project_folder, run)
        ),
        upstream=[assets.source_spec(gateway, table) for table in gateway.known_tables()],
    )


def _refresh_op(gateway: Gateway) -> str:
    return dagster_name(gateway, "refresh")


def _refresh(
    context: Context,
    gateway: Gateway,
    options: RefreshOptions,
    request: Callable[[], RefreshRequest],
) -> Iterator[Event]:
    from dds_pipelines.gateways import Runner

    project_folder, ended, vanished = gateway.project_folder, list[Run](), list[InventorySlice]()
    with dagster_worker(context, project_folder) as worker:
        runs = launched_runs(context, worker, gateway)
        if runs is None:
            # A loss is accepted for one run. A re-execution might meet another.
            accepted = () if context.run.parent_run_id else tuple(options.accept_loss)
            chosen = replace(request(), accept_loss=accepted)
            runs = worker.claim([gateway.claim_of(chosen, requested_by=requested_by(context))])
        for run in map(Runner(gateway, worker).attempt, runs):
            ended.append(run)
            results = stored_events(project_folder, run)
            if context.has_assets_def:
                vanished += Slices(gateway).vanished(run, results)
            # A backfill counts only its own runs' events. Others can wait, and hold no slot.
            if context.has_assets_def or len(results) <= _MOST_SLICES_SHOWN:
                yield from show(context, Slices(gateway).of_run(context.instance, run, results))
                launches.mark_shown(worker.ledger, [run])
            else:
                context.log.info(f"The sensor dds_history will show these {len(results):,} slices.")
    conclude(context, project_folder, ended)
    if vanished:
        # After a success, Dagster would count these partitions as refreshed.
        raise dg.Failure(_why_not_refreshed(gateway, vanished), allow_retries=False)


def _why_not_refreshed(gateway: Gateway, vanished: Sequence[InventorySlice]) -> str:
    names = sorted({f"{s.table} of tenant {s.tenant}" if s.tenant else s.table for s in vanished})
    listed = ", ".join(names[:_MOST_LISTED]) + (" and others" if names[_MOST_LISTED:] else "")
    return (
        f"The source no longer has {listed}. Those slices keep their rows, and were not refreshed. "
        "Leave them out of the pick, or remove a vanished tenant with "
        f"`dds gateway purge {gateway.name} --tenant KEY`."
    )


def _take_inventory(context: Context, gateway: Gateway) -> None:
    from dds_pipelines.gateways import Report, take_inventory, update_copies

    # In threads of their own, so that Terminate gets through while a server is silent. A copy that
    # has failed catches up here, and says itself in health if it cannot.
    in_background(lambda: update_copies(gateway, Report())).result()
    report = in_background(lambda: take_inventory(gateway, reads=False)).result()
    _add_partitions(context.instance, gateway, inventory_of(gateway))
    if report.errors:
        raise PermanentError(
            "Not every table could be compared with the source. "
            f"`dds gateway inventory {gateway.name}` shows why."
        )


def _selection_job(gateway: Gateway) -> dg.JobDefinition:
    @dg.op(name=_refresh_op(gateway), out={})
    def refresh(context: dg.OpExecutionContext, config: RefreshConfig):  # type: ignore[no-untyped-def]
        yield from _refresh(context, gateway, config, lambda: request_of(gateway, config))

    @dg.job(
        name=dagster_name(gateway),
        description="Refreshes or verifies the gateway's selection, or the one in the Launchpad.",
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
                dagster_name(gateway, partitions.suffix),
                [definition],
                description="Refreshes these tables for the partitions that you pick.",
            )
            yield dg.Definitions(assets=[definition], jobs=[job])


def _tables(
    gateway: Gateway, tables: Sequence[Table], partitions: assets.Partitions
) -> dg.AssetsDefinition:
    specs = [assets.asset_spec(gateway, table, partitions) for table in tables]
    names = {spec.key: table.name for spec, table in zip(specs, tables, strict=True)}

    def request(context: dg.AssetExecutionContext, force: bool = False) -> RefreshRequest:
        checked = (check.asset_key for check in context.selected_asset_check_keys)
        chosen = sorted(names[key] for key in {*context.selected_asset_keys, *checked})
        whole = RefreshRequest(
            gateway.spec.select.overridden(datasets=["all"]), force, tables=chosen
        )
        if partitions.definition is None:
            return whole
        if keys := picked_keys(context, partitions.definition):
            return whole.narrowed([partitions.place(key) for key in keys])
        if context.selected_asset_keys:
            raise UsageError("Choose a partition, or use the gateway's job for any selection.")
        return replace(whole, select=Select())

    @dg.multi_asset(
        name=dagster_name(gateway, f"{partitions.suffix}_tables"),
        specs=specs,
        check_specs=[assets.check_spec(spec) for spec in specs],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run() if partitions.definition else None,
    )
    def staged_tables(context: dg.AssetExecutionContext, config: RefreshOptions):  # type: ignore[no-untyped-def]
        if context.selected_asset_keys:
            yield from _refresh(context, gateway, config, lambda: request(context, config.force))
        else:
            yield from _check_alone(context, gateway, lambda: request(context))

    return staged_tables


def _check_alone(
    context: Context, gateway: Gateway, request: Callable[[], RefreshRequest]
) -> Iterator[Event]:
    """Verify those of the picked slices that have been loaded. A difference fails its check."""
    from dds_pipelines.gateways import Runner

    unfinished = []
    with dagster_worker(context, gateway.project_folder) as worker:
        chosen = request()
        loaded = [
            entry
            for entry in inventory_of(gateway, "table")
            if entry.table in chosen.tables
            and entry.check != "not loaded"
            and (chosen.only is None or entry.key in chosen.only)
        ]
        if not loaded:
            return
        verification = replace(chosen.narrowed({entry.key for entry in loaded}), verify=True)
        claim = gateway.claim_of(verification, requested_by=requested_by(context), retried=False)
        runner = Runner(gateway, worker)
        run = runner.attempt(worker.claim([claim])[0])
        launches.mark_shown(worker.ledger, [run])
        if runner.findings and runner.findings.is_complete:
            results = Slices(gateway).of_verification(
                run, loaded, runner.findings.counts, with_summaries=chosen.only is None
            )
            yield from show(context, results)
        else:
            unfinished.append(run)
    conclude(context, gateway.project_folder, unfinished)


def _inventory_job(gateway: Gateway) -> dg.JobDefinition:
    @dg.op(name=dagster_name(gateway, "take_inventory"))
    def count(context: dg.OpExecutionContext) -> None:
        with dagster_worker(context, gateway.project_folder):
            _take_inventory(context, gateway)

    @dg.job(
        name=dagster_name(gateway, "inventory"),
        description="Looks for new tenants, years and tables. It loads nothing.",
        tags=one_at_a_time(gateway),
    )
    def job() -> None:
        count()

    return job


def _partition_sensor(gateway: Gateway, inventory: dg.JobDefinition) -> dg.SensorDefinition:
    @dg.sensor(
        name=dagster_name(gateway, "new_partitions"),
        description="Shows the tenants, years and faults that runs and inventories have found.",
        job=inventory,
        minimum_interval_seconds=30,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    @not_in_previews
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        now, config = time.time(), gateway.config_hash
        # A schedule's first run starts at once, and updates the inventory itself.
        first = (now, config) if gateway.spec.refresh_schedules else (0.0, "")
        taken_at, taken_with, *absent = json.loads(context.cursor) if context.cursor else first
        try:
            absent = _follow_inventory(context.instance, gateway, absent)
        except DdsError as error:
            return dg.SkipReason(describe(error))
        is_due = taken_with != config or now - taken_at > gateway.spec.inventory_minutes * 60
        if not is_due or not gateway.spec.active:
            context.update_cursor(json.dumps([taken_at, taken_with, *absent]))
            return dg.SkipReason("No inventory is due.")
        context.update_cursor(json.dumps([now, config, *absent]))
        return dg.RunRequest()

    return sensor


def _follow_inventory(
    instance: dg.DagsterInstance, gateway: Gateway, absent_before: Collection[str | None]
) -> list[str | None]:
    """Bring Dagster in step with staging. Returns Dagster's tenants that staging lacks."""
    inventory = inventory_of(gateway)
    _add_partitions(instance, gateway, inventory)
    staged = {s.tenant for s in inventory if s.by_tenant and s.check != "not loaded"}
    absent = [tenant for tenant in assets.tenants(instance, gateway) if tenant not in staged]
    if gone := set(absent).difference(absent_before):
        report_in_bulk(instance, list(Slices(gateway).purged(instance, gone)))
    if isinstance(log := instance.event_log_storage, EventLog):
        has_errors = any(map(is_error, inventory))
        report_in_bulk(instance, list(Slices(gateway).corrections(log, has_errors)))
    return absent


def _add_partitions(
    instance: dg.DagsterInstance, gateway: Gateway, inventory: Sequence[InventorySlice]
) -> None:
    assets.add_partitions(instance, gateway, ((s.key, s.by_tenant, s.by_year) for s in inventory))
