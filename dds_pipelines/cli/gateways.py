"""dds gateway ..."""

import sys
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from dds_pipelines.cli import gateway_verify
from dds_pipelines.cli.common import command_group, invocation, printable, table
from dds_pipelines.cli.gateway_common import Datasets, Name, Tenants, Years, gateway_of
from dds_pipelines.core.errors import UsageError
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.gateways import CopyStatus, Gateway, InventorySlice, RefreshRequest

app = command_group("Copy ERP systems into staging tables, by tenant and fiscal year.")
app.add_typer(gateway_verify.app)

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for a confirmation.")]


@app.command()
def run(
    context: typer.Context,
    name: Name,
    tenant: Tenants = None,
    year: Years = None,
    dataset: Datasets = None,
    force: Annotated[bool, typer.Option("--force", help="Reload unchanged slices too.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only what failed last time.")] = False,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Empty the chosen tables of all their rows first.")
    ] = False,
    also_source_id: Annotated[
        list[int] | None,
        typer.Option(help="Another DatenquellenID whose rows --truncate may take."),
    ] = None,
    yes: Yes = False,
    accept_loss: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE",
            help="Let this table, or `all`, lose most of its rows. A table that is named may "
            "also stage a new column that looks like a private one.",
        ),
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Wait for further attempts, as the retry policy says.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, and change nothing.")
    ] = False,
) -> None:
    """Refresh the staging tables. Unchanged slices are skipped."""
    from dds_pipelines.gateways import (
        Report,
        Runner,
        check_tenants,
        only_failed,
        refuse_upgrade,
        request_for,
    )
    from dds_pipelines.runs.worker import Worker

    call, gateway = invocation(context), gateway_of(context, name)
    request = request_for(gateway, tenant or (), year or (), dataset or (), force)
    request = replace(request, accept_loss=accept_loss or ())
    if dry_run:
        refuse_upgrade(gateway)
    check_tenants(gateway, tenant or ())
    if truncate and failed:
        raise UsageError("--truncate would lose what --failed does not load again. Choose one.")
    if truncate:
        request = replace(request, truncate=also_source_id or [])
        _confirm_truncate(gateway, request, yes or dry_run)
    if (chosen := only_failed(gateway, request) if failed else request) is None:
        call.answer(Report().summary(), "Nothing has failed.")
        return
    if dry_run:
        _print_plan(context, gateway, chosen)
        return
    with Worker(call.project_folder) as worker:
        runner = Runner(gateway, worker)
        [claimed] = worker.claim([gateway.claim_of(chosen, retried=retry and not truncate)])
        ended = runner.finish(claimed)
    data = runner.report.summary(with_slices=call.as_json) | {"run": ended.id, "state": ended.state}
    data["errors"] = data["errors"] or int(ended.state != "success")
    # A crash or a cancellation ends a run without an error in its report.
    is_cut_short = ended.state != "success" and not runner.report.errors
    text = ended.error or "It did not finish." if is_cut_short else runner.report.sentence()
    call.answer(data, printable(f"Run {ended.id}, {ended.state}: {text}"))
    if ended.state != "success":
        raise typer.Exit(runner.report.exit_code)


@app.command()
def inventory(
    context: typer.Context,
    name: Name,
    tables: Annotated[bool, typer.Option("--tables", help="A line for each table.")] = False,
    cached: Annotated[bool, typer.Option("--cached", help="Do not ask the source.")] = False,
) -> None:
    """Tenants, fiscal years and datasets, with their rows in source and staging."""
    from dds_pipelines.gateways import inventory_of, take_inventory

    gateway = gateway_of(context, name)
    errors = [] if cached else take_inventory(gateway).errors
    stock = inventory_of(gateway, "table" if tables else "dataset")
    headers = ["TENANT", "NAME", "YEAR", "DATASET", "TABLE" if tables else "TABLES"]
    headers += ["IN SOURCE", "STAGED", "REFRESHED (UTC)", "CHECK"]
    rows = [_inventory_line(s, s.key in gateway.spec.closed) for s in stock]
    text = table(headers, rows) if stock else "Nothing has been found yet."
    copies = gateway.copies()
    lines = [asdict(s) | {"closed": s.key in gateway.spec.closed} for s in stock]
    data = {"errors": len(errors), "inventory": lines, "copies": _copy_entries(copies)}
    invocation(context).answer(data, f"{text}\n\n{_copy_table(copies)}" if copies else text)
    if errors:
        raise typer.Exit(1)


@app.command()
def setup(
    context: typer.Context,
    name: Name,
    no_tables: Annotated[
        bool, typer.Option("--no-tables", help="Only the schema, its state and the inventory view.")
    ] = False,
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the script, and change nothing.")
    ] = False,
) -> None:
    """Prepare the target. A run does this too; loaded rows always stay."""
    from dds_pipelines.gateways import script, set_up

    call, gateway = invocation(context), gateway_of(context, name)
    if sql:
        text = script(gateway, with_tables=not no_tables)
        call.answer({"sql": text}, text)
    else:
        tables = set_up(gateway, with_tables=not no_tables)
        count = counted(len(tables), "staging table")
        text = f'The schema "{gateway.schema}" is set up, with {count}.'
        call.answer({"schema": gateway.schema, "tables": tables}, text)


@app.command()
def purge(
    context: typer.Context,
    name: Name,
    tenant: Annotated[str, typer.Option(help="The tenant's key or name.")],
    yes: Yes = False,
) -> None:
    """Remove one tenant's rows from all the gateway's tables."""
    from dds_pipelines.gateways import Report, purge_tenant, refuse_purge, update_copies

    gateway = gateway_of(context, name)
    refuse_purge(gateway, tenant)
    if not yes:
        rows = purge_tenant(gateway, tenant, dry_run=True)
        _confirm(f"This removes {sum(rows.values()):,} staged rows of the tenant {tenant}.")
    rows = purge_tenant(gateway, tenant, dry_run=False)
    removed = counted(sum(rows.values()), "row")
    text = f"Removed {removed} of the tenant {tenant} from {counted(len(rows), 'table')}."
    update_copies(gateway, report := Report())
    invocation(context).answer({"tenant": tenant, "rows": rows}, printable(text))
    if report.errors:
        raise typer.Exit(1)


@app.command()
def copy(context: typer.Context, name: Name) -> None:
    """Bring the copies in line with staging. A run does this too; the source is not asked."""
    from dds_pipelines.gateways import Report, update_copies

    gateway = gateway_of(context, name)
    if not gateway.spec.copies:
        raise UsageError(f"{gateway.file} lists no `copies`.")
    update_copies(gateway, report := Report())
    copies = gateway.copies()
    counts = {"errors": len(report.errors), "warnings": len(report.warnings)}
    invocation(context).answer(counts | {"copies": _copy_entries(copies)}, _copy_table(copies))
    if report.errors:
        raise typer.Exit(1)


@app.command()
def draft(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The new gateway's name.")],
    url: Annotated[str, typer.Option(help="The source, best as a variable: '${ERP_URL}'.")],
    schema: Annotated[str | None, typer.Option(help="The tables' schema.")] = None,
    tables: Annotated[
        list[str] | None, typer.Option("--table", help="A name or pattern; repeatable.")
    ] = None,
    tenant_column: Annotated[str | None, typer.Option(help="Default: a guess.")] = None,
) -> None:
    """Read a SQL source's tables, and write config/gateways/NAME.yaml for you to review."""
    from dds_pipelines.gateways import write_draft

    call = invocation(context)
    path = write_draft(call.project_folder, name, url, schema, tables or ["*"], tenant_column)
    label = call.project_folder.label(path)
    text = f"Wrote {label}. Review it, then run `dds gateway inventory {name}`."
    call.answer({"file": str(path)}, text)


def _print_plan(context: typer.Context, gateway: "Gateway", request: "RefreshRequest") -> None:
    from dds_pipelines.gateways import dry_run

    plan = dry_run(gateway, request)
    rows = [
        [
            s["table"],
            s["tenant"],
            str(s["fiscal_year"] or "-"),
            s["action"],
            s["source_rows"],
            s["staged_rows"],
            s["rows_to_read"],
        ]
        for s in plan.slices
        if s["action"] != "skip"
    ]
    lines = [
        printable(f"Planned for {name}: {'; '.join(c)}.") for name, c in plan.column_changes.items()
    ]
    if request.truncate is not None:
        lines.append("The chosen tables would be emptied first.")
    if rows:
        headers = ["TABLE", "TENANT", "YEAR", "ACTION", "IN SOURCE", "STAGED", "TO READ"]
        lines.append(table(headers, rows))
    invocation(context).answer(plan.summary(), "\n".join([*lines, plan.sentence()]))
    if plan.report.errors:
        raise typer.Exit(plan.report.exit_code)


def _confirm_truncate(gateway: "Gateway", request: "RefreshRequest", yes: bool) -> None:
    from dds_pipelines.gateways import refuse_foreign_rows, rows_by_source

    selection = gateway.selection(request.select)
    names = [t.name for t in gateway.known_tables() if selection.has_dataset(t.dataset)]
    with gateway.connect() as target:
        rows = rows_by_source(target, gateway, names)
    refuse_foreign_rows(gateway, rows, request.truncate or ())
    if not yes:
        _confirm(
            f"TRUNCATE removes all {rows.total():,} rows of {counted(len(names), 'table')}, also "
            "those of tenants and years that this run does not load, and blocks readers while it "
            "loads."
        )


def _confirm(consequence: str) -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"{consequence} Add --yes to confirm.")
    if not typer.confirm(f"{printable(consequence)} Go on?", err=True):
        raise UsageError("Nothing was changed.")


def _inventory_line(stock: "InventorySlice", is_closed: bool) -> list[object]:
    tenant = stock.tenant or "(none)" if stock.by_tenant else "-"
    year = str(stock.fiscal_year or "(none)") if stock.by_year else "-"
    year += " closed" * is_closed
    place = [tenant, stock.tenant_name, year, stock.dataset, stock.table or stock.tables]
    return [*place, stock.source_rows, stock.staged_rows, _in_utc(stock.refreshed_at), stock.check]


def _copy_entries(copies: list["CopyStatus"]) -> list[dict[str, object]]:
    return [asdict(status) | {"check": status.check} for status in copies]


def _copy_table(copies: list["CopyStatus"]) -> str:
    rows = [[c.place, c.slices, c.behind, _in_utc(c.checked_at), c.check] for c in copies]
    return table(["COPY", "SLICES", "BEHIND", "CHECKED (UTC)", "CHECK"], rows)


def _in_utc(moment: datetime | None) -> str | None:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}" if moment else None
