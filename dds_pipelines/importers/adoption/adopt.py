"""Adopts a table: reads it whole, checks its periods, and only then fills our table."""

import logging
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

from psycopg import sql

from dds_pipelines.config.validation import validate
from dds_pipelines.core.calendars import format_time
from dds_pipelines.core.errors import BadData, UsageError
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.core.progress import Progress
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.adoption.mapping import map_columns
from dds_pipelines.importers.adoption.periods import Periods
from dds_pipelines.importers.adoption.request import Adoption
from dds_pipelines.importers.adoption.rows import PERIOD_COLUMNS, SourceRows
from dds_pipelines.importers.adoption.source import open_source
from dds_pipelines.importers.config.spec import FileSpec
from dds_pipelines.importers.corrections import run_correction
from dds_pipelines.importers.engine import load_time
from dds_pipelines.importers.history.conversion import column_types, fit_table
from dds_pipelines.importers.history.deliveries import CLOCK_TOLERANCE, Deliveries, TableLoad
from dds_pipelines.importers.history.table import KEY, LINE, UNRELIABLE, History, definitions
from dds_pipelines.importers.importer import Importer
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.model import Outcome, Run
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.storage.connections import Connection
from dds_pipelines.storage.copy import copy_batches

log = logging.getLogger(__name__)

_OWN = {UNRELIABLE: "jsonb", " marks": "jsonb", KEY: 'text COLLATE "C"', LINE: "bigint"}


def adopt_table(importer: Importer, adoption: Adoption, user: str) -> Run:
    """Make another SCD2 table's rows the history of one of the importer's tables."""
    spec = next(file for file in importer.files.values() if file.table == adoption.table)
    # The table was not saved by the sender, so only the meaning of its texts is inherited.
    options = spec.model_dump(include={"timezone", "date_order", "time_format", "exact_text"})
    options |= {"footer_rows": 0, **adoption.options}
    options["missing"] = (*spec.missing, r"\N", *options.get("missing", ()))
    checked = validate(FileOptions, options, "", lambda name: None)
    work = partial(_adopt, importer, adoption, spec, checked)
    return run_correction(importer, "adopt", adoption.name, user, work)


def _adopt(
    importer: Importer,
    adoption: Adoption,
    spec: FileSpec,
    options: FileOptions,
    connection: Connection,
    attempt: Attempt,
) -> Outcome:
    tables = [file.table for file in importer.files.values()]
    histories = {name: History.find(connection, importer.schema, name, False) for name in tables}
    history, warnings = histories[spec.table], list[str]()
    _require_room(history, adoption)
    loaded_at = load_time(
        list(histories.values()), attempt.run.started_at or attempt.run.created_at
    )
    with open_source(importer, adoption, options) as table:
        columns = map_columns(spec, adoption, table.names)
        rows = SourceRows(table, columns, spec, importer.defaults_of(spec), adoption.open_ends)
        types = column_types(spec, list(columns.values))
        read = _stage(history, types, rows, attempt)
    periods = Periods(history, ZoneInfo(options.timezone or "UTC"))
    open_ends = periods.read(loaded_at + CLOCK_TOLERANCE, adoption.inclusive_end)
    report = _make_room(history, attempt.run.id) if adoption.is_in_place else []
    headers = list(columns.values)
    fit_table(history, spec, headers, importer.scratch_folder, warnings.append)
    versions, empty = periods.write(list(types), loaded_at), periods.count_empty()
    if not versions:
        raise BadData(f"{adoption.name} holds no version, so nothing was adopted.")
    history.create_indexes()
    open_rows, latest = _record(history, adoption, headers, loaded_at, attempt.run.id)
    warnings += rows.maker.warnings(table.file)
    if columns.left_out:
        warnings.append(f"Left out, since the layout lacks them: {', '.join(columns.left_out)}.")
    for warning in warnings:
        log.warning("%s", warning)
    others = {
        "Joined with an equal version before them": read - empty - versions,
        "Left out, since they end as they begin": empty,
        f"Left out, since {columns.deleted} marks them as deleted": rows.deleted,
    }
    report += [
        f"{spec.table}: {counted(versions, 'version')} adopted, {open_rows:,} of them open. The "
        f"latest change is at {format_time(latest, periods.zone)}.",
        f"Times without an offset were read in {periods.zone.key}.",
        f"Read as open in {columns.valid_to}: {', '.join(open_ends) or 'nothing'}.",
        *(f"{what}: {counted(count, 'row')}." for what, count in others.items() if count),
    ]
    result = {"rewritten": [spec.table], "versions": versions, "open_rows": open_rows}
    return Outcome(result=result, report=report, warnings=warnings)


def _require_room(history: History, adoption: Adoption) -> None:
    if adoption.is_in_place:
        if not history.columns():
            raise UsageError(f"There is no table {history.name} yet. Name a FILE, or --from-table.")
        history.run("LOCK TABLE {table} IN SHARE MODE")
    elif history.columns() and (
        not history.is_ours or history.value("SELECT EXISTS (SELECT FROM {table})")
    ):
        raise UsageError(
            f"{history.name} has a history already, so nothing was adopted. Take its deliveries "
            "back with `dds import undo`, or choose another `table` in the layout."
        )


def _stage(history: History, types: dict[str, str], rows: SourceRows, attempt: Attempt) -> int:
    adopted, progress = history.work_table("adopted"), Progress(history.name)
    columns = definitions(_OWN | PERIOD_COLUMNS | types)
    history.run("CREATE TABLE {adopted} ({columns})", adopted=adopted, columns=columns)
    with closing(prefetch(rows.batches())) as batches:
        for batch in batches:
            attempt.check_cancelled()
            progress.advance(copy_batches(history.connection, adopted, [batch]))
    return progress.done


def _make_room(history: History, run_id: int) -> list[str]:
    """Keep the table as it was under another name. Views on one of ours stay with ours."""
    start = history.name.encode()[:40].decode(errors="ignore")
    name = f"{start}_before_run_{run_id}"
    history.lock()
    if history.is_ours:
        copy = sql.Identifier(history.schema, name)
        history.run("CREATE TABLE {copy} AS TABLE {table}; TRUNCATE {table}", copy=copy)
    else:
        history.run("ALTER TABLE {table} RENAME TO {name}", name=sql.Identifier(name))
    return [f"The table as it was is kept as {history.schema}.{name}. Drop it when you are done."]


def _record(
    history: History, adoption: Adoption, headers: list[str], loaded_at: datetime, run_id: int
) -> tuple[int, datetime]:
    """Returns the number of open rows, and the time of the latest change."""
    query = """SELECT count(*) FILTER (WHERE "ValidTo" = {open}),
                   greatest(max("ValidFrom"), max("ValidTo") FILTER (WHERE {is_closed}))
               FROM {table}"""
    open_rows, latest = next(history.run(query))
    if adoption.is_in_place:
        history.forget_deliveries()
    deliveries = Deliveries(history)
    load = TableLoad(loaded_at, latest, adoption.name, run_id, is_adoption=True)
    deliveries.add(replace(load, can_return=not adoption.is_in_place), headers)
    deliveries.recount(latest)
    history.record(headers=headers, key=list(history.key), latest_stamp=loaded_at, rules=None)
    return open_rows, latest
