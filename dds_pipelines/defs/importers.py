"""An importer in Dagster: one asset per history table, filled by a sensor on the inbox."""

from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.defs.data_versions import data_version
from dds_pipelines.defs.execution import (
    conclude,
    dagster_worker,
    launched_runs,
    requested_by,
    show,
)
from dds_pipelines.defs.wiring import Launch, Wiring, one_at_a_time
from dds_pipelines.importers import SENSOR, FileSpec, Importer
from dds_pipelines.orchestration.bulk_events import Event
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import asset_prefix, dagster_name, prefixed_key, slug
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run

_CHECKS = {
    "headers": "The file has every expected header, and no other.",
    "fields": "Every value is of its column's type, and no key comes twice.",
    "row_count": "The table has one open row for each key in the file, which is not cut off.",
}
_SHOWN_COUNTS = ("rows", "new", "changed", "closed", "unchanged", "unreliable")


def wire(project_folder: ProjectFolder, importer: Importer) -> Wiring:
    """Build the Dagster definitions of an importer."""
    name = dagster_name(importer)
    tables = _tables(project_folder, importer)
    job = dg.define_asset_job(
        name,
        [tables],
        description="Imports the deliveries that wait in the inbox.",
        tags=one_at_a_time(importer),
    )
    return Wiring(
        job=importer,
        definitions=dg.Definitions(assets=[tables], jobs=[job]),
        main_job=name,
        launches=lambda runs, instance: [Launch(runs, dg.RunRequest(job_name=name))],
        events=lambda run, instance: _events(importer, run),
        sensor=SENSOR,
        upstream=[_inbox(importer)],
    )


def _tables(project_folder: ProjectFolder, importer: Importer) -> dg.AssetsDefinition:
    specs = [_asset(importer, name, file) for name, file in importer.files.items()]

    @dg.multi_asset(
        name=dagster_name(importer, "deliveries"),
        specs=specs,
        check_specs=[
            dg.AssetCheckSpec(check, asset=spec.key, description=description)
            for spec in specs
            for check, description in _CHECKS.items()
        ],
        # An empty inbox yields nothing, and a delivery fills all tables whichever are selected.
        can_subset=True,
    )
    def history_tables(context: dg.AssetExecutionContext):  # type: ignore[no-untyped-def]
        from dds_pipelines.importers import ImportRequest, import_deliveries
        from dds_pipelines.tabular.validation import warm_up

        ended = []
        with dagster_worker(context, project_folder) as worker:
            warm_up()
            launched = launched_runs(context, worker, importer)
            trigger = "adhoc" if launched is None else SENSOR
            request = ImportRequest(trigger=trigger, requested_by=requested_by(context))
            # An empty list: the run was cancelled, or the command line has taken it over.
            # No asset: only checks were asked for.
            has_work = launched != [] and context.selected_asset_keys
            for run in import_deliveries(importer, worker, request) if has_work else ():
                ended.append(run)
                yield from show(context, _events(importer, run))
                launches.mark_shown(worker.ledger, [run])
            if not ended:
                context.log.info("Nothing was imported. The checks keep their latest results.")
                results = _latest_results(importer, worker.ledger)
                yield from (
                    results[key] for key in results.keys() & context.selected_asset_check_keys
                )
        conclude(context, project_folder, ended)

    return history_tables


def _latest_results(importer: Importer, ledger: Ledger) -> dict[dg.AssetCheckKey, Event]:
    """Dagster would show a check as skipped if its run gave no result."""
    runs = reversed(ledger.history(importer.flow, importer.id))
    events = (event for run in runs for event in _events(importer, run))
    return {e.asset_check_key: e for e in events if isinstance(e, dg.AssetCheckEvaluation)}


def _key(importer: Importer, table: str) -> dg.AssetKey:
    return dg.AssetKey([*asset_prefix(importer), slug(table)])


def _inbox(importer: Importer) -> dg.AssetSpec:
    return dg.AssetSpec(
        list(prefixed_key(importer.project_folder, "inboxes", slug(importer.name))),
        group_name=dagster_name(importer),
        description=f"The folder in which the deliveries of {importer.name} arrive.",
        kinds={"file"},
    )


def _asset(importer: Importer, name: str, file: FileSpec) -> dg.AssetSpec:
    columns = [dg.TableColumn(header, file.column(header).type) for header in file.listed]
    return dg.AssetSpec(
        _key(importer, file.table),
        group_name=dagster_name(importer),
        description=f"The history of {name}. {importer.layout.description}".strip(),
        deps=[_inbox(importer)],
        kinds={"postgres"},
        metadata={
            "dagster/table_name": f"{importer.schema}.{file.table}",
            "dagster/column_schema": dg.TableSchema(columns),
            "key": ", ".join(file.key) or "the whole row",
            "layout": "incomplete" if file.incomplete else "complete",
        },
    )


def _events(importer: Importer, run: Run) -> Iterator[Event]:
    result = run.result
    origin = {"delivery": run.parameters["delivery"], "run": run.id}
    for counts in result.get("tables", ()):
        key = _key(importer, counts["table"])
        metadata = {name: counts[name] for name in _SHOWN_COUNTS} | origin
        metadata["valid_from"] = result["valid_from"]
        # An older delivery leaves the open rows as they are.
        if not result.get("valid_to"):
            metadata["dagster/row_count"] = counts["open_now"]
        tags = data_version(any(counts[name] for name in ("new", "changed", "closed")))
        yield dg.AssetMaterialization(key, metadata=metadata, tags=tags)
        yield from _checks(key, counts)
    for table, count in result.get("deleted", {}).items():
        metadata = origin | {"dagster/row_count": 0, "deleted": count}
        yield dg.AssetMaterialization(
            _key(importer, table), metadata=metadata, tags=data_version(True)
        )
    for table in result.get("rewritten", ()):
        metadata = origin | {"action": run.parameters["mode"]}
        yield dg.AssetMaterialization(
            _key(importer, table), metadata=metadata, tags=data_version(True)
        )
    if "failed_check" in result:
        yield dg.AssetCheckEvaluation(
            asset_key=_key(importer, result["failed_table"]),
            check_name=result["failed_check"],
            passed=False,
            description=run.public_error,
            metadata=origin,
        )


def _checks(key: dg.AssetKey, counts: Mapping[str, Any]) -> Iterator[Event]:
    """Soft errors show as warnings. A hard error has no counts, since nothing was written."""
    faults = {
        "headers": {"unexpected_headers": counts["unexpected_headers"]},
        "fields": {"unreliable_rows": counts["unreliable"], "duplicates": counts["duplicates"]},
        "row_count": {"difference": counts["open_now"] - counts["rows"] + counts["duplicates"]},
    }
    for check, found in faults.items():
        yield dg.AssetCheckEvaluation(
            asset_key=key,
            check_name=check,
            passed=not any(found.values()),
            severity=dg.AssetCheckSeverity.WARN,
            metadata=found,
        )
