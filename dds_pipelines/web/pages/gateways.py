"""A gateway's inventory as a grid of tenants and fiscal years, and the buttons that refresh it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import psycopg
from starlette.responses import Response

from dds_pipelines.core.errors import DdsError, InvalidConfig, UsageError, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways import (
    NONE,
    Gateway,
    GridRow,
    InventoryGrid,
    InventorySlice,
    Select,
    describe_years,
    grid_of,
    inventory_of,
    purge_tenant,
    refuse_purge,
    reopen_years,
    request_for,
)
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.concerns import broken_page, health_of
from dds_pipelines.web.toolkit.ownership import dagster_link, find_job
from dds_pipelines.web.toolkit.paging import matches, page_of
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.starting import start_refresh, started_notice

routes = Routes()

_RUNS_SHOWN = 10
_TENANTS_PER_PAGE = 50
_GLANCE_TENANTS, _GLANCE_YEARS = 6, 3
_GLANCE_SECONDS = 2


@routes.add("GET", "/dds/gateways/{name}", Role.ADMIN)
def gateway_detail(context: RequestContext, name: str) -> Response:
    """A gateway's page, with its inventory and runs."""
    try:
        gateway: Gateway = find_job(context, "gateway", name)
    except InvalidConfig:
        return broken_page(context, "gateway", name)
    found, search = _read(gateway), context.query.get("q", "")
    grid = InventoryGrid([], []) if isinstance(found, str) else found
    rows = [row for row in sorted(grid.rows, key=_is_fine) if matches(search, row.label)]
    page = page_of(context, rows, _TENANTS_PER_PAGE)
    return context.page(
        "gateway",
        gateway=gateway,
        health=health_of(context, "gateway", name),
        trouble=found if isinstance(found, str) else "",
        grid=replace(grid, rows=page.rows),
        page=page,
        search=search,
        places_of=_places_by_error(page.rows),
        vanished=[
            r for r in page.rows if r.tenant and {c.check for c in _cells(r)} == {"vanished"}
        ],
        losses=_losses(gateway) if any(c.held_loss for r in grid.rows for c in _cells(r)) else [],
        runs=context.ledger.history(gateway.flow, gateway.id, _RUNS_SHOWN),
        copies=[] if isinstance(found, str) else gateway.copies(),
        in_dagster=dagster_link(gateway),
    )


@routes.add("POST", "/dds/gateways/{name}/refresh", Role.ADMIN)
def refresh_gateway(context: RequestContext, name: str) -> Response:
    """Start the refresh that the page's form asks for."""
    gateway: Gateway = find_job(context, "gateway", name)
    force = bool(context.field("force"))
    request = request_for(gateway, context.fields("tenant"), context.fields("year"), force=force)
    tables, once = tuple(context.fields("table")), context.field("once")
    if once == "truncate" and not tables:
        raise UsageError("Choose the table to empty.")
    request = replace(
        request,
        tables=tables,
        truncate=() if once == "truncate" else None,
        accept_loss=tables if once == "accept" else tuple(context.fields("accept_loss")),
    )
    runs = start_refresh(context, gateway, [request])
    return context.back(link("runs", runs[0].id), started_notice(runs))


@routes.add("POST", "/dds/gateways/{name}/verify", Role.ADMIN)
def verify_gateway(context: RequestContext, name: str) -> Response:
    """Start a verification of the gateway's selection, or of one of its years."""
    gateway: Gateway = find_job(context, "gateway", name)
    request = request_for(gateway, years=filter(None, context.fields("year")))
    runs = start_refresh(context, gateway, [replace(request, verify=True)])
    return context.back(link("runs", runs[0].id), started_notice(runs))


@routes.add("GET POST", "/dds/gateways/{name}/reopen", Role.ADMIN)
def reopen_year(context: RequestContext, name: str) -> Response:
    """Ask whether to reopen a closed year or all of a tenant's, or reopen them."""
    gateway: Gateway = find_job(context, "gateway", name)
    given = context.form if context.is_post else context.query
    tenant, year = (str(given.get(field, "")).strip() for field in ("tenant", "year"))
    if not year:
        raise UsageError("Name the year to reopen.")
    select = Select().overridden(tenants=[tenant or "all"], fiscal_years=[year])
    if not context.is_post:
        return context.page("reopen", gateway=gateway, tenant=tenant, year=year)
    years = describe_years(reopen_years(gateway, select))
    context.audit("reopen year", f"gateway {gateway.name}", years)
    return context.back(link("gateways", gateway.name), f"Reopened {years}. Refresh to load it.")


@routes.add("GET POST", "/dds/gateways/{name}/purge", Role.ADMIN)
def purge_rows(context: RequestContext, name: str) -> Response:
    """Show how many staged rows a tenant has, or remove them."""
    gateway: Gateway = find_job(context, "gateway", name)
    if not (tenant := context.query.get("tenant", "")).strip():
        raise UsageError("Name the tenant to purge.")
    refuse_purge(gateway, tenant)
    rows = purge_tenant(gateway, tenant, dry_run=not context.is_post)
    if not context.is_post:
        return context.page("purge", gateway=gateway, tenant=tenant, rows=rows)
    done = f"{counted(sum(rows.values()), 'row')} of the tenant {tenant}"
    context.audit("purge", f"gateway {gateway.name}", done)
    sequel = " Refresh to update the copies." if gateway.spec.copies else ""
    return context.redirect(link("gateways", gateway.name), f"Removed {done}.{sequel}")


def _places_by_error(rows: Sequence[GridRow]) -> dict[str, list[str]]:
    """Each error once, since a source that is down fails every cell alike."""
    places = defaultdict(list)
    for row in rows:
        for cell in _cells(row):
            if cell.error:
                places[cell.error].append(f"{row.label} {cell.fiscal_year or ''}".strip())
    return places


def _losses(gateway: Gateway) -> list[dict[str, object]]:
    """Each table and tenant whose loss waits to be accepted, with the years that wait for it."""
    failed = [cell for cell in inventory_of(gateway, "table") if cell.check == "failed"]
    rows: Counter[tuple[str, str | None]] = Counter()
    years: defaultdict[str | None, set[str]] = defaultdict(set)
    for cell in failed:
        tenant = (cell.tenant or NONE) if cell.by_tenant else None
        rows[cell.table, tenant] += cell.held_loss
        if cell.by_year:
            years[tenant].add(NONE if cell.fiscal_year is None else str(cell.fiscal_year))
    return [
        {"table": table, "tenant": tenant, "rows": lost, "years": sorted(years[tenant])}
        for (table, tenant), lost in (+rows).items()
    ]


def glances(gateways: Sequence[Gateway]) -> dict[str, dict[str, object]]:
    """A corner of each one's grid, for the health view, which a silent target must not hold up."""
    pool = ThreadPoolExecutor(8)
    readings = {gateway.name: pool.submit(_read, gateway) for gateway in gateways}
    done = wait(readings.values(), _GLANCE_SECONDS).done
    pool.shutdown(wait=False, cancel_futures=True)
    return {
        name: _glance(reading.result() if reading in done else "Its target is slow to answer.")
        for name, reading in readings.items()
    }


def _glance(grid: InventoryGrid | str) -> dict[str, object]:
    if isinstance(grid, str):
        return {"trouble": grid}
    rows = sorted(grid.rows, key=_is_fine)[:_GLANCE_TENANTS]
    bad = {year for row in rows for year, cell in row.years.items() if cell.check != "passed"}
    kept = sorted(grid.years, key=lambda year: (year in bad, year or 0))[-_GLANCE_YEARS:]
    is_part = len(rows) < len(grid.rows) or len(kept) < len(grid.years)
    corner = replace(grid, years=[year for year in grid.years if year in kept], rows=rows)
    return {"grid": corner, "whole": grid if is_part else None}


def _read(gateway: Gateway) -> InventoryGrid | str:
    try:
        return grid_of(gateway)
    except (DdsError, psycopg.Error) as error:
        return describe(error)


def _cells(row: GridRow) -> list[InventorySlice]:
    return [*filter(None, [row.yearless]), *row.years.values()]


def _is_fine(row: GridRow) -> bool:
    return all(cell.check == "passed" for cell in _cells(row))
