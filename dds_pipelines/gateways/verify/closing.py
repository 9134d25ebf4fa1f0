"""Closes and reopens tenant-years in a gateway's file."""

from collections.abc import Collection, Iterator

from dds_pipelines.config.editing import edit_file
from dds_pipelines.config.variables import escape_variables
from dds_pipelines.core.errors import PermanentError, Problem, UsageError, suggest
from dds_pipelines.gateways.config.selection import ALL, NONE, Select, Selection, TenantYear
from dds_pipelines.gateways.config.tenants import with_keys
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.staging.inventory import inventory_of
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run

_RUNS_SEARCHED = 200


def plan_closing(gateway: Gateway, select: Select) -> tuple[set[TenantYear], RefreshRequest]:
    """The chosen tenant-years, and the verification that they must pass before they are closed."""
    selection, inventory = _selection(gateway, select), inventory_of(gateway, "table")
    dated = [s for s in inventory if s.fiscal_year is not None and s.staged_rows]
    # A tenant that has no rows in a year must not get any either.
    tenants = {s.tenant for s in dated} | {s.tenant for s in inventory if s.tenant}
    keys = {TenantYear(t, year) for t in tenants for year in {s.fiscal_year for s in dated}}
    keys = {key for key in keys if selection.has(key, by_tenant=True, by_year=True)}
    if not any(s.key in keys for s in dated):
        raise UsageError(
            f"Nothing is staged for {select}, so there is nothing to close. Load it first with "
            f"`dds gateway run {gateway.name}`."
        )
    has_shared, staged = any(key.tenant is None for key in keys), {s.table for s in dated}
    tables = sorted(
        table.name
        for table in gateway.known_tables()
        if table.by_year
        and (table.by_tenant or has_shared)
        and (table.name in staged or selection.has_dataset(table.dataset))
    )
    return keys, RefreshRequest(select.overridden(datasets=ALL), tables=tables, verify=True)


def close_years(gateway: Gateway, keys: Collection[TenantYear], verified: Run) -> None:
    """Record these tenant-years as closed, after that verification has passed."""
    _refuse_overlap(gateway, keys, verified)
    _note_empty_slices(gateway, keys, RefreshRequest.of(verified).tables)
    years = {year: list(tenants) for year, tenants in gateway.spec.closed_years.items()}
    for key in sorted(keys, key=lambda key: key.order):
        if key.year and key not in gateway.spec.closed:
            years.setdefault(key.year, []).append(key.tenant or NONE)
            if not (gateway.spec.has_tenants or any(other.tenant for other in keys)):
                years[key.year] = list(ALL)
    _record(gateway, years)


def _refuse_overlap(gateway: Gateway, keys: Collection[TenantYear], verified: Run) -> None:
    """A refresh that began before the file was saved does not know that the year is closed."""
    with gateway.project_folder.connect() as platform:
        runs = Ledger(platform).find(gateway.flow, gateway.id, newest=_RUNS_SEARCHED)
    for run in runs:
        request = RefreshRequest.of(run)
        has_ended = run.finished_at and run.finished_at < verified.created_at
        if run.started_at and not (has_ended or request.verify):
            selection = _selection(gateway, request.select)
            if any(selection.has(key, by_tenant=True, by_year=True) for key in keys):
                raise PermanentError(
                    f"Nothing was closed, since run {run.id} may have changed the year while it "
                    "was verified. Close it again when that run has ended."
                )


def _note_empty_slices(
    gateway: Gateway, keys: Collection[TenantYear], tables: Collection[str]
) -> None:
    """They count as loaded, or a run would take a late posting there for a first load."""
    empty = dict.fromkeys(("source_rows", "staged_rows", "loaded_rows"), 0)
    with gateway.connect() as target:
        state = gateway.state(target)
        state.write(
            (
                (table.table_name, key, {**empty, "fingerprint": "empty", "loaded_at": "now"})
                for table in state.own_tables()
                for key in keys
                if table.table_name in tables and (table.by_tenant or key.tenant is None)
            ),
            unless="s.loaded_at IS NOT NULL",
        )


def reopen_years(gateway: Gateway, select: Select) -> list[TenantYear]:
    """Take the chosen tenant-years out of the closed ones, and return them."""
    selection, years, reopened = _selection(gateway, select), {}, []
    for year, listed in gateway.spec.closed_years.items():
        tenants = listed
        if listed == ALL:
            known = {t.key for t in gateway.known_tenants()}
            tenants = (*sorted(known), NONE)
        keys = [TenantYear(None if tenant == NONE else tenant, year) for tenant in tenants]
        chosen = [key for key in keys if selection.has(key, by_tenant=True, by_year=True)]
        reopened += chosen
        years[year] = [k.tenant or NONE for k in keys if k not in chosen] if chosen else [*listed]
    if not reopened:
        raise UsageError(f"Nothing is closed for {select}.")
    _record(gateway, years)
    return reopened


def refuse_purge(gateway: Gateway, tenant: str) -> None:
    """Raise if the tenant has closed years, whose rows a purge would remove."""
    [key] = with_keys(Select(tenants=(tenant,)), gateway.known_tenants()).tenants
    closed = gateway.spec.closed
    owner = None if key == NONE else key
    if years := sorted(year for year in closed.tenants if TenantYear(owner, year) in closed):
        raise UsageError(
            f"The tenant {key} has closed years: {', '.join(map(str, years))}. Reopen them first "
            f"with `{gateway.reopen_command(TenantYear(owner, None))}`."
        )


def describe_years(keys: Collection[TenantYear]) -> str:
    """The tenant-years in words: "2023 of the tenants 1, 2; 2024 of the tenant 1"."""
    parts = []
    for year in sorted({key.year or 0 for key in keys}):
        ordered = sorted((key for key in keys if key.year == year), key=lambda key: key.order)
        tenants = [key.tenant for key in ordered if key.tenant]
        noun = "tenants" if tenants[1:] else "tenant"
        parts.append(f"{year} of the {noun} {', '.join(tenants)}" if tenants else str(year))
    return "; ".join(parts)


def closed_year_problems(gateway: Gateway) -> Iterator[Problem]:
    """A tenant's name or a misspelt key under `closed_years` would guard nothing."""
    known = gateway.known_tenants() if gateway.spec.closed_years else []
    for year, tenants in gateway.spec.closed_years.items() if known else ():
        for name in sorted(set(tenants) - {*ALL, NONE, *(tenant.key for tenant in known)}):
            meant = [tenant.key for tenant in known if tenant.is_meant_by(name)]
            remedy = f'Write "{meant[0]}".' if meant else suggest(name, [t.key for t in known])
            message = f'"{name}" is not the key of a tenant, so it closes nothing'
            yield Problem(gateway.file, f"closed_years.{year}", message, remedy, not meant)


def _selection(gateway: Gateway, select: Select) -> Selection:
    return gateway.selection(with_keys(select, gateway.known_tenants()))


def _record(gateway: Gateway, years: dict[int, list[str]]) -> None:
    written = {
        str(year): "all" if tuple(tenants) == ALL else [escape_variables(t) for t in tenants]
        for year, tenants in sorted(years.items())
        if tenants
    }
    changes = {"closed_years": written or None}
    edit_file(gateway.project_folder, gateway.path, changes, expected_hash=gateway.config_hash)
