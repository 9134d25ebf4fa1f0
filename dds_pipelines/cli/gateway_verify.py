"""dds gateway verify, close, reopen and changes."""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dds_pipelines.cli.common import (
    command_group,
    invocation,
    printable,
    record_audit,
    table,
    user_name,
)
from dds_pipelines.cli.gateway_common import Datasets, Name, Tenants, Years, gateway_of
from dds_pipelines.core.errors import PermanentError, UsageError
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.gateways import Gateway, RefreshRequest, TenantYear, Verification
    from dds_pipelines.runs.model import Run

app = command_group("")

ReportFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write an HTML report for an auditor.")
]
ChosenYears = Annotated[
    list[str], typer.Option("--year", help="2024, previous or 2020..2023; repeatable.")
]

_MOST_PRINTED = 1000


@app.command()
def verify(
    context: typer.Context,
    name: Name,
    tenant: Tenants = None,
    year: Years = None,
    dataset: Datasets = None,
    report: ReportFile = None,
) -> None:
    """Compare every value of source and staging, and name the rows that differ."""
    from dds_pipelines.gateways import check_tenants, request_for

    gateway = gateway_of(context, name)
    request = request_for(gateway, tenant or (), year or (), dataset or ())
    check_tenants(gateway, tenant or ())
    _answer(context, *_verified(gateway, replace(request, verify=True), report))


@app.command()
def close(
    context: typer.Context,
    name: Name,
    year: ChosenYears,
    tenant: Tenants = None,
    report: ReportFile = None,
) -> None:
    """Verify a fiscal year, and record it as closed. No run changes it from then on."""
    from dds_pipelines.gateways import (
        check_tenants,
        close_years,
        describe_years,
        plan_closing,
        request_for,
    )

    gateway = gateway_of(context, name)
    check_tenants(gateway, tenant or ())
    keys, request = plan_closing(gateway, request_for(gateway, tenant or (), year).select)
    run, findings = _verified(gateway, request, report)
    text = (
        f"Nothing was closed. Load the year with `dds gateway run {gateway.name}`, and close it "
        "when both sides are equal."
    )
    if is_closed := run.state == "success":
        close_years(gateway, keys, run)
        _audit(gateway, "close year", f"{describe_years(keys)}; verified by run {run.id}")
        text = f"Closed in {gateway.file}: {describe_years(keys)}."
    _answer(context, run, findings, {"closed": _places(keys if is_closed else ())}, text)


@app.command()
def reopen(context: typer.Context, name: Name, year: ChosenYears, tenant: Tenants = None) -> None:
    """Take a fiscal year out of the closed ones, so that the next run loads its changes."""
    from dds_pipelines.gateways import Select, describe_years, reopen_years

    gateway = gateway_of(context, name)
    select = Select().overridden(tenants=tenant or (), fiscal_years=year)
    keys = reopen_years(gateway, select)
    _audit(gateway, "reopen year", describe_years(keys))
    text = (
        f"Reopened in {gateway.file}: {describe_years(keys)}. The next run loads what has changed."
    )
    invocation(context).answer({"reopened": _places(keys)}, printable(text))


@app.command()
def changes(
    context: typer.Context,
    name: Name,
    run: Annotated[
        int | None,
        typer.Option(min=1, max=2**63 - 1, help="Default: the last run that changed anything."),
    ] = None,
) -> None:
    """The rows that a run has added, changed and removed."""
    from dds_pipelines.gateways import changes_of
    from dds_pipelines.runs.ledger import Ledger

    call, gateway = invocation(context), gateway_of(context, name)
    found = changes_of(gateway, run)
    if run and not found.slices:
        with call.project_folder.connect() as platform:
            if not Ledger(platform).find(gateway.flow, gateway.id, ids=[run]):
                raise UsageError(f"The gateway {gateway.name} has no run {run}.")
    if call.as_json:
        _print_json(context, {"run": found.run_id, "slices": found.slices}, "changes", found.rows())
        return
    if not found.slices:
        days = counted(gateway.spec.changes_retention_days, "day")
        subject = f"Run {run} has changed no row" if run else "No run has changed a row"
        call.answer({}, f"{subject}, as far as the last {days} are recorded.")
        return
    counts = [[*_place(s), s["added"], s["changed"], s["removed"]] for s in found.slices]
    place = ["TABLE", "TENANT", "YEAR"]
    parts = [f"Run {found.run_id}", table([*place, "ADDED", "CHANGED", "REMOVED"], counts)]
    rows = [
        [*_place(row), row["change"], _key(row["key"]), ", ".join(row["columns"])]
        for row in found.rows(_MOST_PRINTED + 1)
    ]
    parts += [table([*place, "CHANGE", "KEY", "COLUMNS"], rows[:_MOST_PRINTED])] if rows else []
    parts += ["There are more. --json lists them all."] if rows[_MOST_PRINTED:] else []
    call.answer({}, "\n\n".join(parts))


def _verified(
    gateway: "Gateway", request: "RefreshRequest", report: Path | None
) -> tuple["Run", "Verification"]:
    from dds_pipelines.gateways import Runner
    from dds_pipelines.runs.worker import Worker

    if report and (report.is_dir() or not report.absolute().parent.is_dir()):
        raise UsageError(
            f"The report cannot be written to {report}. Name a file in a folder that exists."
        )
    with Worker(gateway.project_folder) as worker:
        runner = Runner(gateway, worker)
        [claimed] = worker.claim(
            [gateway.claim_of(request, requested_by=user_name(), retried=False)]
        )
        run = runner.finish(claimed)
    if runner.findings is None or not run.result:
        raise PermanentError(f"Run {run.id}, {run.state}: {run.error or 'It did not finish.'}")
    try:
        if report:
            shutil.copyfile(gateway.report_file(run.id), report)
    except OSError as error:
        raise PermanentError(
            f"The report cannot be written to {report}: {error.strerror}. It is in "
            f"{gateway.report_file(run.id)}. {runner.findings.sentence()}"
        ) from None
    return run, runner.findings


def _answer(
    context: typer.Context,
    run: "Run",
    findings: "Verification",
    more: Mapping[str, Any] | None = None,
    last_line: str = "",
) -> None:
    call, report = invocation(context), findings.report
    if call.as_json:
        data = {"equal": findings.is_equal, "run": run.id, "rows": run.result["rows"]}
        data |= {"errors": len(report.errors), "warnings": len(report.warnings), **(more or {})}
        _print_json(context, data, "differences", (d.summary() for d in findings.differences()))
    else:
        lines = [findings.line(difference) for difference in findings.differences(_MOST_PRINTED)]
        if left := findings.counts.total() - len(lines):
            lines.append(f"... and {left:,} more. --json lists them all.")
        lines += [f"Run {run.id}: {findings.sentence()}", last_line]
        call.answer({}, printable("\n".join(lines).rstrip()))
    if run.state != "success":
        raise typer.Exit(report.exit_code)


def _print_json(
    context: typer.Context, data: Mapping[str, Any], name: str, items: Iterable[object]
) -> None:
    """Print one object whose last member is a list that need not fit in memory."""
    invocation(context).answered = True
    sys.stdout.write(f'{json.dumps(data)[:-1]}, "{name}": [')
    sys.stdout.writelines(", " * (n > 0) + json.dumps(item) for n, item in enumerate(items))
    print("]}", flush=True)


def _audit(gateway: "Gateway", action: str, detail: str) -> None:
    with gateway.project_folder.connect() as platform:
        record_audit(platform, action, f"gateway {gateway.name}", detail)


def _places(keys: Iterable["TenantYear"]) -> list[dict[str, Any]]:
    ordered = sorted(keys, key=lambda key: key.order)
    return [{"tenant": key.tenant, "fiscal_year": key.year} for key in ordered]


def _place(entry: Mapping[str, Any]) -> list[object]:
    return [entry["table"], entry["tenant"] or "-", str(entry["fiscal_year"] or "-")]


def _key(key: Mapping[str, Any]) -> str:
    from dds_pipelines.gateways import shown

    return ", ".join(f"{name} {shown(str(value))}" for name, value in key.items())
