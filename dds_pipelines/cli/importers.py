"""`dds import`"""

import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dds_pipelines.cli.common import command_group, invocation, printable, table
from dds_pipelines.core.errors import BadData, UsageError, describe
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.importers import Delivery, Importer
    from dds_pipelines.runs.model import Run

log = logging.getLogger(__name__)

app = command_group("Import snapshots into SCD2 history tables.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The folder under config/importers/.")]
_COUNTS = ("rows", "new", "changed", "closed", "unchanged", "unreliable")


@app.command()
def run(
    context: typer.Context,
    name: Name,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Default: the inbox.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Report the changes, and keep none.")
    ] = False,
) -> None:
    """Import the given deliveries in that order, or else the inbox in name order."""
    from dds_pipelines.importers import load_importer

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    given = [importer.inbox.given(file) for file in files or ()]
    results = _try_out(importer, given) if dry_run else _import(importer, given)
    text = "\n\n".join(map(_result_text, results)) or f"{importer.inbox.folder} holds no delivery."
    if dry_run:
        text += "\n\nThis was a dry run: nothing was changed."
    elif lock := importer.inbox.current_lock():
        from dds_pipelines.importers import unlock_advice

        text += f"\n\nThe inbox is locked. {unlock_advice(name, lock)}"
    call.answer({"dry_run": dry_run, "deliveries": results}, printable(text))
    if any(result["state"] != "success" for result in results):
        raise typer.Exit(1)


@app.command()
def status(context: typer.Context, name: Name) -> None:
    """The two lines of /NAME/status. Exits with 1 where that page answers 500."""
    from dds_pipelines.importers import importer_status, unlock_advice

    call = invocation(context)
    found = importer_status(call.project_folder, name)
    data = {"ok": found.ok, "http_code": found.http_code, "lines": found.text.splitlines()}
    call.answer(data, found.text)
    if found.lock:
        advice = f"{found.lock.reason} {unlock_advice(name, found.lock)}"
        print(printable(advice.strip()), file=sys.stderr)
    if not found.ok:
        raise typer.Exit(1)


@app.command()
def unlock(
    context: typer.Context,
    name: Name,
    reject: Annotated[
        str | None, typer.Option(metavar="FILE", help="Move this delivery to var/rejected/.")
    ] = None,
    accept: Annotated[
        str | None,
        typer.Option(
            "--accept",
            "--accept-shrink",
            metavar="FILE",
            help="Import this delivery although a guard has stopped it.",
        ),
    ] = None,
) -> None:
    """Let the importer go on after a hard error."""
    from dds_pipelines.importers import Inbox, require_importer
    from dds_pipelines.importers import unlock as unlock_inbox

    call = invocation(context)
    require_importer(call.project_folder, name)
    inbox = Inbox(call.project_folder, name)
    done = unlock_inbox(
        inbox,
        reject=None if reject is None else inbox.given(reject),
        accept=None if accept is None else inbox.given(accept),
    )
    call.answer({"message": done}, printable(done))


@app.command()
def runs(
    context: typer.Context,
    name: Name,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 30,
) -> None:
    """The latest deliveries, each with the time as of which it can be read back."""
    from dds_pipelines.importers import load_importer
    from dds_pipelines.runs.ledger import Ledger

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    with call.project_folder.connect() as connection:
        results = list(map(_of_run, Ledger(connection).history(importer.flow, importer.id, limit)))
    rows = [
        [r["run"], r["state"], r["delivery"], r["valid_from"]]
        + [sum(counts[count] for counts in r["tables"]) for count in _COUNTS]
        for r in results
    ]
    headers = ["RUN", "STATE", "DELIVERY", "VALID FROM", *map(str.upper, _COUNTS)]
    call.answer({"deliveries": results}, table(headers, rows))


@app.command()
def layout(
    context: typer.Context,
    delivery: Annotated[Path, typer.Argument(metavar="ZIP", help="A delivery.")],
    encoding: Annotated[str | None, typer.Option(help="The files' encoding, if not UTF-8.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="The mark between fields.")] = None,
    quoting: Annotated[
        bool | None, typer.Option(help="Whether quotes enclose fields, or are plain text.")
    ] = None,
    header_line: Annotated[int | None, typer.Option(help="The line of the column names.")] = None,
    names: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The columns of a file without a header.")
    ] = None,
    footer_rows: Annotated[int | None, typer.Option(help="Rows to leave out at the end.")] = None,
) -> None:
    """Draft a complete layout.yaml, with types and keys, from a delivery."""
    from dds_pipelines.importers import draft_layout, load_importers

    call = invocation(context)
    try:
        importers, broken = load_importers(call.project_folder)
    except UsageError:
        importers, broken = {}, {}
    for name in broken:
        # As after `dds import layout ZIP > layout.yaml`, which empties the file first.
        log.warning(
            "The config of %s is empty or broken, so the draft cannot keep its table names. "
            "If it has a history, compare them before you import.",
            name,
        )
    options = {
        "encoding": encoding,
        "delimiter": delimiter,
        "quoting": quoting,
        "header_line": header_line,
        "names": names and [name.strip() for name in names.split(",")],
        "footer_rows": footer_rows,
    }
    given = {name: value for name, value in options.items() if value is not None}
    try:
        text = draft_layout(delivery, list(importers.values()), given)
    except BadData as error:
        raise BadData(
            f"{error} This command takes such settings as options: see `dds import layout --help`."
        ) from error
    call.answer({"layout": text}, text)


def _import(importer: "Importer", given: Sequence["Delivery"]) -> list[dict[str, Any]]:
    from dds_pipelines.importers import Request, import_deliveries
    from dds_pipelines.runs.worker import Worker
    from dds_pipelines.tabular.validation import warm_up

    warm_up()
    request = Request(trigger="adhoc", deliveries=given, wait=True)
    with Worker(importer.project_folder) as worker:
        return list(map(_of_run, import_deliveries(importer, worker, request)))


def _try_out(importer: "Importer", given: Sequence["Delivery"]) -> list[dict[str, Any]]:
    from dds_pipelines.importers import dry_run

    return [
        {
            "run": None,
            "state": "failed" if outcome.failure else "success",
            "delivery": delivery.name,
            "valid_from": None,
            "tables": outcome.result.get("tables", []),
            "report": outcome.report,
            "warnings": outcome.warnings,
            "error": outcome.failure and describe(outcome.failure),
        }
        for delivery, outcome in dry_run(importer, given)
    ]


def _of_run(run: "Run") -> dict[str, Any]:
    return {
        "run": run.id,
        "state": run.state,
        "delivery": run.parameters["delivery"],
        "valid_from": run.result.get("valid_from"),
        "tables": run.result.get("tables", []),
        "report": run.report,
        "warnings": run.warnings,
        "error": run.error,
    }


def _result_text(result: Mapping[str, Any]) -> str:
    facts = [result["state"]]
    facts += [f"valid from {result['valid_from']}"] if result["valid_from"] else []
    facts += [counted(len(result["warnings"]), "warning")] if result["warnings"] else []
    rows = [[counts["table"], *(counts[name] for name in _COUNTS)] for counts in result["tables"]]
    details = [table(["TABLE", *map(str.upper, _COUNTS)], rows)] if rows else result["report"]
    # The log has told of a real run's error already.
    error = [result["error"]] if result["error"] and result["run"] is None else []
    return "\n".join([f"{result['delivery']}: {', '.join(facts)}", *details, *error])
