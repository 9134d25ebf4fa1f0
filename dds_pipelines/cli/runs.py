"""Commands on the ledger, for runs of any flow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dds_pipelines.cli.common import command_group, invocation, printable, table
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import UsageError
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.runs.ledger import Ledger
    from dds_pipelines.runs.model import Run

app = command_group("Follow the runs of all flows.")

RunId = Annotated[int, typer.Argument(metavar="RUN", min=1, max=2**62, help="The run's number.")]


@app.command("list")
def list_runs(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 30,
) -> None:
    """The latest runs, newest first."""
    with _ledger(context) as ledger:
        runs = ledger.find(newest=limit)
    invocation(context).answer({"runs": [run.summary() for run in runs]}, runs_table(runs))


@app.command()
def show(context: typer.Context, run_id: RunId) -> None:
    """One run with its attempts, warnings and log."""
    with _ledger(context) as ledger:
        run, attempts, log = ledger.get(run_id), ledger.attempts(run_id), ledger.log(run_id)
    lines = [f"Run {run.id}: {run.title}", f"State: {run.state}", *run.report]
    lines += [f"Error: {run.error}"] if run.error else []
    lines += [f"Warning: {warning}" for warning in run.warnings]
    rows = [(a.number, f"{a.started_at:%Y-%m-%d %H:%M:%S%z}", a.error) for a in attempts]
    lines += ["", table(("ATTEMPT", "STARTED", "ERROR"), rows), ""]
    lines += [f"{line.at:%H:%M:%S} {line.level.upper():<7} {line.message}" for line in log]
    details = {"attempts": list(map(asdict, attempts)), "log": list(map(asdict, log))}
    data = run.summary() | {"result": run.result} | details
    invocation(context).answer(data, printable("\n".join(lines)))


@app.command()
def cancel(context: typer.Context, run_id: RunId) -> None:
    """Cancel a run that is pending, running or waiting for a retry."""
    from dds_pipelines.runs.mail import send_reports

    call = invocation(context)
    with _ledger(context) as ledger:
        run = ledger.await_end(ledger.cancel(run_id, utc_now()), seconds=15)
        send_reports(call.project_folder, ledger, utc_now())
    text = {"cancelled": "is cancelled", "running": "is being cancelled"}.get(
        run.state, f"had already ended: {run.state}"
    )
    call.answer(run.summary(), f"Run {run.id} {text}.")


@app.command()
def acknowledge(
    context: typer.Context,
    run_id: RunId,
    earlier: Annotated[
        bool, typer.Option("--and-earlier", help="Also the job's earlier failures.")
    ] = False,
) -> None:
    """Accept a failure, so that it no longer counts against its job's health."""

    with _ledger(context) as ledger:
        run = ledger.get(run_id)
        if run.state != "failed":
            raise UsageError(f"Run {run.id} has not failed; its state is {run.state}.")
        others = ledger.earlier_failures(run) if earlier else []
        ids = [run.id, *(other.id for other in others)]
        ledger.settle(ids, utc_now())
    invocation(context).answer(
        {"acknowledged": ids}, f"Acknowledged {counted(len(ids), 'failure')}."
    )


def runs_table(runs: Sequence["Run"]) -> str:
    """Format runs as a table for the terminal."""
    rows = [
        (r.id, r.state, r.attempt, r.trigger, f"{r.created_at:%Y-%m-%d %H:%M:%S}", r.flow, r.title)
        for r in runs
    ]
    return table(("RUN", "STATE", "ATTEMPTS", "TRIGGER", "CREATED (UTC)", "FLOW", "WORK"), rows)


@contextmanager
def _ledger(context: typer.Context) -> Iterator["Ledger"]:
    from dds_pipelines.runs.ledger import Ledger

    with invocation(context).project_folder.connect() as connection:
        ledger = Ledger(connection)
        ledger.recover(utc_now())
        yield ledger
