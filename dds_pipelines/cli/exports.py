"""`dds export`"""

import logging
import sys
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from zoneinfo import ZoneInfo

import typer

from dds_pipelines.cli.common import Invocation, command_group, invocation, table
from dds_pipelines.cli.export_draft import draft
from dds_pipelines.cli.runs import cancel
from dds_pipelines.core.calendars import Window, format_time
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import UsageError

if TYPE_CHECKING:
    from dds_pipelines.exports import ExportJob
    from dds_pipelines.runs.model import Run

log = logging.getLogger(__name__)

app = command_group("Export time series to files or a staging database.")

JobName = Annotated[str, typer.Argument(metavar="JOB", help="A file in config/exports/.")]
_FROM = typer.Option("--from", metavar="TIME", help="ISO 8601; without offset, in the job's zone.")
_TO = typer.Option("--to", metavar="TIME", help="The end of the range, exclusive.")
Replace = Annotated[
    bool,
    typer.Option(
        "--replace",
        help="Publish even if values have been lost. "
        "In a database target, first delete the job's rows in the range.",
    ),
]


@app.command()
def run(
    context: typer.Context,
    name: JobName,
    start: Annotated[str | None, _FROM] = None,
    end: Annotated[str | None, _TO] = None,
    replace: Replace = False,
) -> None:
    """Export any range, by default the last full period. Retries happen in the foreground."""
    call = invocation(context)
    job = _job(call, name)
    job.require_active()
    _export(call, job, [_range(job, start, end)], "adhoc", replace, look_back=start is None)


@app.command()
def backfill(
    context: typer.Context,
    name: JobName,
    start: Annotated[str, _FROM],
    end: Annotated[str, _TO],
    missing: Annotated[
        bool,
        typer.Option(
            "--missing",
            help="Only time never exported, and incomplete exports that have gained values.",
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the windows.")] = False,
    replace: Replace = False,
) -> None:
    """Export the whole windows within a range, with one result each."""
    from dds_pipelines.exports import backfill_windows

    call = invocation(context)
    job = _job(call, name)
    job.require_active()
    windows = backfill_windows(job, job.read_range(start, end), utc_now())
    if not dry_run:
        _export(call, job, windows, "backfill", replace, only_missing=missing)
        return
    if missing:
        windows = _missing(job, windows)
    planned = [
        {"state": "pending", **_bounds(job.zone, w), "rows": None, "file": None} for w in windows
    ]
    lines = [window.formatted(job.zone) for window in windows]
    text = "\n".join([*lines, f"Windows that would be exported: {len(windows):,}"])
    call.answer({"runs": planned}, text)


@app.command()
def preview(
    context: typer.Context,
    name: JobName,
    start: Annotated[str | None, _FROM] = None,
    end: Annotated[str | None, _TO] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Another zone than the job's.")
    ] = None,
) -> None:
    """Print the values that a run would write, as CSV. Nothing is stored or recorded."""
    from dds_pipelines.exports import prepare_arrow

    prepare_arrow()
    from dds_pipelines.exports import preview_export

    call = invocation(context)
    job, zone = _job(call, name), _zone(timezone)
    window = _range(job, start, end, zone)
    with preview_export(job, window, zone) as found:
        if call.as_json:
            found.write_csv(text := BytesIO())
            data = {"warnings": found.warnings, "csv": text.getvalue().decode(found.csv.codec)}
            call.answer(_bounds(job.zone, window) | found.counts | data)
        else:
            found.write_csv(sys.stdout.buffer)
            sys.stdout.buffer.flush()
        for warning in found.warnings:
            log.warning("%s", warning)


@app.command()
def runs(
    context: typer.Context,
    name: JobName,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 50,
) -> None:
    """A job's latest runs, newest first."""
    from dds_pipelines.exports import ConfigLoader
    from dds_pipelines.runs.ledger import Ledger

    call = invocation(context)
    # Its own file is enough, so that the history can be read while a source is broken.
    spec = ConfigLoader(call.project_folder).exports.get(name)
    with call.project_folder.connect() as connection:
        ledger = Ledger(connection)
        ledger.recover(utc_now())
        history = ledger.history("export", spec.id or name, limit)
    _answer(call, ZoneInfo(spec.timezone), history, "It has not run yet.")


app.command()(cancel)
app.command()(draft)


@app.command()
def activate(context: typer.Context, name: JobName) -> None:
    """Let a job run. Its schedule goes on from the last full period."""
    _set_active(invocation(context), name, True)


@app.command()
def deactivate(context: typer.Context, name: JobName) -> None:
    """Stop a job from running, on schedule and ad hoc."""
    _set_active(invocation(context), name, False)


@app.command()
def catalog(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORD]...", help="Must all occur in the names or the metadata."),
    ] = None,
    source: Annotated[str | None, typer.Option(help="Only this source.")] = None,
    point: Annotated[list[str] | None, typer.Option(help="Only these; * is any text.")] = None,
    variety: Annotated[list[str] | None, typer.Option(help="Only these; * is any text.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=VALUE", help="A condition on the metadata.")
    ] = None,
    block: Annotated[str | None, typer.Option(help="Only what this block matches now.")] = None,
) -> None:
    """Search the catalogue of points and varieties."""
    from dds_pipelines.exports import ConfigLoader, Search, Sources, search

    call = invocation(context)
    loader = ConfigLoader(call.project_folder)
    wanted = Search.model_construct(
        points=tuple(point or ()),
        varieties=tuple(variety or ()),
        where=_conditions(where or ()),
        text=" ".join(words or ()),
    )
    sources = Sources(loader)
    if block:
        found = search(sources.select([loader.block(block)]).series, wanted)
    else:
        found = sources.search(wanted, source)
        for problem in () if source else loader.sources.problems():
            log.warning("This source was left out: %s", problem)
    fields = ("source", "point", "variety", "label", "confidentiality", "interval", "metadata")
    entries = [{field: getattr(series, field) for field in fields} for series in found]
    rows = [
        (*(entry[f] for f in fields[:-1]), ", ".join(map("=".join, entry["metadata"].items())))
        for entry in entries
    ]
    text = table([field.upper() for field in fields], rows) if rows else "No series matches."
    call.answer({"series": entries}, text)


def _missing(job: "ExportJob", windows: Sequence[Window]) -> list[Window]:
    from dds_pipelines.exports import missing_ranges, recheck_incomplete
    from dds_pipelines.runs.ledger import Ledger

    with job.project_folder.connect() as connection:
        ledger = Ledger(connection)
        revisions = recheck_incomplete(job, ledger, windows, utc_now()).changed
        return sorted([*missing_ranges(job, ledger, windows), *revisions])


def _conditions(written: Sequence[str]) -> dict[str, tuple[str, ...]]:
    conditions: dict[str, tuple[str, ...]] = {}
    for condition in written:
        field, equals, value = condition.partition("=")
        if not equals:
            raise UsageError(f'--where "{condition}" is not FIELD=VALUE.')
        conditions[field] = (*conditions.get(field, ()), value)
    return conditions


def _export(
    call: Invocation,
    job: "ExportJob",
    windows: Sequence[Window],
    trigger: str,
    replace: bool,
    *,
    only_missing: bool = False,
    look_back: bool = False,
) -> None:
    from dds_pipelines.exports import prepare_arrow

    prepare_arrow()
    from dds_pipelines.exports import export_in_foreground

    ended = export_in_foreground(
        job, windows, trigger, replace=replace, only_missing=only_missing, look_back=look_back
    )
    _answer(call, job.zone, ended, "No window is missing.")
    if any(run.state != "success" for run in ended):
        raise typer.Exit(1)


def _job(call: Invocation, name: str) -> "ExportJob":
    from dds_pipelines.exports import ConfigLoader

    return ConfigLoader(call.project_folder).job(name)


def _zone(name: str | None) -> ZoneInfo | None:
    from pydantic import ValidationError

    from dds_pipelines.config.model import ZoneName
    from dds_pipelines.config.validation import adapter

    try:
        return None if name is None else ZoneInfo(adapter(ZoneName).validate_python(name))
    except ValidationError as failure:
        raise UsageError(str(failure.errors()[0]["ctx"]["error"])) from None


def _range(
    job: "ExportJob", start: str | None, end: str | None, zone: ZoneInfo | None = None
) -> Window:
    if start is None and end is None:
        return job.calendar.last_full(utc_now())
    if start is None or end is None:
        raise UsageError("Give both --from and --to, or neither for the last full period.")
    return job.read_range(start, end, zone)


def _set_active(call: Invocation, name: str, active: bool) -> None:
    from dds_pipelines.exports import set_active

    set_active(call.project_folder, name, active, utc_now())
    call.answer({"job": name, "active": active}, f"{name} is {'active' if active else 'inactive'}.")


def _bounds(zone: ZoneInfo, window: Window) -> dict[str, Any]:
    return {"from": window.start.astimezone(zone), "to": window.end.astimezone(zone)}


def _answer(call: Invocation, zone: ZoneInfo, runs: Sequence["Run"], if_none: str) -> None:
    from dds_pipelines.exports import window_of

    entries, rows = [], []
    for run in runs:
        window, count = window_of(run), run.result.get("rows")
        file: Path | None = (
            call.project_folder.spool / run.result["file"] if "file" in run.result else None
        )
        entries.append(
            {**run.summary(), **run.result, **_bounds(zone, window), "rows": count, "file": file}
        )
        start, end = (format_time(moment, zone) for moment in window)
        result = run.error or (
            call.project_folder.label(file) if file else next(iter(run.report[-1:]), None)
        )
        if sent := run.result.get("sent_to"):
            result = f"{result}, sent to {sent}"
        rows.append((run.id, run.state, run.attempt, run.trigger, start, end, count, result))
    headers = ("RUN", "STATE", "ATTEMPTS", "TRIGGER", "FROM", "TO", "VALUES", "RESULT")
    call.answer({"runs": entries}, table(headers, rows) if rows else if_none)
