"""`dds import`"""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dds_pipelines.cli.common import command_group, invocation, printable, table
from dds_pipelines.cli.import_changes import ChangeOutput, Limit, Name, diff, history, undo
from dds_pipelines.cli.import_setup import adopt, layout
from dds_pipelines.core.errors import UsageError, describe
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.importers import Delivery, Importer
    from dds_pipelines.runs.model import Run

log = logging.getLogger(__name__)

app = command_group("Import snapshots into SCD2 history tables.")
for command in (diff, history, undo, adopt, layout):
    app.command()(command)

_PERIOD = ("valid_from", "valid_to", "replaces")
_COUNTS = ("rows", "new", "changed", "closed", "unchanged", "unreliable")


@app.command()
def run(
    context: typer.Context,
    name: Name,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Default: the inbox.")
    ] = None,
    valid_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="The date of the one delivery.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes, and keep none.")
    ] = False,
    limit: Limit = None,
) -> None:
    """Import the given deliveries in that order, or else the inbox by date or by name."""
    from dds_pipelines.core.calendars import parse_time
    from dds_pipelines.importers import load_importer, unlock_advice

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    given = [importer.inbox.given(file) for file in files or ()]
    if valid_from is not None:
        if len(given := given or importer.deliveries()) != 1:
            raise UsageError(
                "--valid-from dates one delivery, so name exactly one FILE. For several, set "
                "`delivery_date` in the layout."
            )
        given = [given[0].with_date(parse_time(valid_from, importer.zone))]
    empty = f"{importer.inbox.folder} holds no delivery."
    if dry_run:
        with ChangeOutput(call, limit) as output:
            results = _try_out(importer, given, output)
            output.say("This was a dry run: nothing was changed." if results else empty)
            output.answer({"dry_run": True, "deliveries": results})
    else:
        results = _import(importer, given)
        text = "\n\n".join(map(_result_text, results)) or empty
        if lock := importer.inbox.current_lock():
            text += f"\n\nThe inbox is locked. {unlock_advice(name, lock)}"
        call.answer({"dry_run": False, "deliveries": results}, printable(text))
    if any(result["state"] != "success" for result in results):
        if untried := given[len(results) :]:
            log.warning("These were not tried: %s.", ", ".join(one.name for one in untried))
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
    """The latest runs, each with the time as of which its delivery can be read back."""
    from dds_pipelines.importers import load_importer, read_history
    from dds_pipelines.runs.ledger import Ledger

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    with call.project_folder.connect() as connection, read_history(connection, importer) as reader:
        results = list(map(_of_run, Ledger(connection).history(importer.flow, importer.id, limit)))
        imported = {one.load.run_id: one for one in reader.deliveries()}
    for result in results:
        one = imported.get(result["run"])
        result["since"] = one.state if one and not one.stands else None
        result["undone_by"] = one and one.load.undone_by
    rows = [
        [r["run"], r["state"], r["delivery"], r["valid_from"]]
        + [sum(counts[count] for counts in r["tables"]) for count in _COUNTS]
        + [_remark(r)]
        for r in results
    ]
    headers = ["RUN", "STATE", "DELIVERY", "VALID FROM", *map(str.upper, _COUNTS), "REMARK"]
    call.answer({"deliveries": results}, table(headers, rows))


def _remark(result: Mapping[str, Any]) -> str:
    if result["mode"] in ("undo", "adopt"):
        return f"{result['mode']} by {result['requested_by']}"
    return f"undone by {result['undone_by']}" if result["undone_by"] else result["since"] or ""


def _import(importer: "Importer", given: Sequence["Delivery"]) -> list[dict[str, Any]]:
    from dds_pipelines.importers import ImportRequest, import_deliveries
    from dds_pipelines.runs.worker import Worker
    from dds_pipelines.tabular.validation import warm_up

    warm_up()
    request = ImportRequest(trigger="adhoc", deliveries=given, wait=True)
    with Worker(importer.project_folder) as worker:
        return list(map(_of_run, import_deliveries(importer, worker, request)))


def _try_out(
    importer: "Importer", given: Sequence["Delivery"], output: ChangeOutput
) -> list[dict[str, Any]]:
    from dds_pipelines.importers import dry_run

    results = []
    for delivery, outcome, diffs in dry_run(importer, given):
        result = {
            "run": None,
            "state": "failed" if outcome.failure else "success",
            "delivery": delivery.name,
            **{name: outcome.result.get(name) for name in _PERIOD},
            "valid_from": delivery.valid_from and delivery.valid_from.isoformat(),
            "tables": outcome.result.get("tables", []),
            "report": outcome.report,
            "warnings": outcome.warnings,
            "error": outcome.failure and describe(outcome.failure),
        }
        results.append(result)
        output.say(_result_text(result))
        output.add(diffs, delivery=delivery.name)
    return results


def _of_run(run: "Run") -> dict[str, Any]:
    return {
        "run": run.id,
        "state": run.state,
        "delivery": run.parameters["delivery"],
        "mode": run.parameters.get("mode"),
        "requested_by": run.requested_by,
        **{name: run.result.get(name) for name in _PERIOD},
        "tables": run.result.get("tables", []),
        "report": run.report,
        "warnings": run.warnings,
        "error": run.error,
    }


def _result_text(result: Mapping[str, Any]) -> str:
    facts = [result["state"]]
    facts += [f"valid from {result['valid_from']}"] if result["valid_from"] else []
    facts += [f"slotted in up to {result['valid_to']}"] if result["valid_to"] else []
    facts += [f"in place of {result['replaces']}"] if result["replaces"] else []
    facts += [counted(len(result["warnings"]), "warning")] if result["warnings"] else []
    rows = [[counts["table"], *(counts[name] for name in _COUNTS)] for counts in result["tables"]]
    details = [table(["TABLE", *map(str.upper, _COUNTS)], rows)] if rows else result["report"]
    # The log has told of a real run's error already.
    error = [result["error"]] if result["error"] and result["run"] is None else []
    return "\n".join([f"{result['delivery']}: {', '.join(facts)}", *details, *error])
