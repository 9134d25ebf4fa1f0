"""Ways to ask for a refresh."""

from collections.abc import Iterable
from dataclasses import replace

from dds_pipelines.core.errors import UsageError, suggest
from dds_pipelines.gateways.config.selection import ALL
from dds_pipelines.gateways.config.tenants import with_keys
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.staging.state_schema import has_state


def request_for(
    gateway: Gateway,
    tenants: Iterable[str] = (),
    years: Iterable[int | str] = (),
    datasets: Iterable[str] = (),
    force: bool = False,
) -> RefreshRequest:
    """The request for these choices. The gateway's own `select` fills in the empty ones."""
    tenants, datasets = tuple(tenants), tuple(datasets)
    known = {table.dataset for table in gateway.known_tables()} | set(gateway.spec.datasets)
    for name in datasets:
        if known and name not in (*known, *ALL):
            raise UsageError(f'There is no dataset "{name}". {suggest(name, known)}')
    if "" in tenants:
        raise UsageError('A tenant cannot be empty. Rows without one are chosen by "(none)".')
    select = gateway.spec.select.overridden(
        tenants=tenants, fiscal_years=map(str, years), datasets=datasets
    )
    return RefreshRequest(select, force)


def only_failed(gateway: Gateway, request: RefreshRequest) -> RefreshRequest | None:
    """The part of the request whose last refresh failed, or None if there is none.

    Of a verification, it is the part that was found to differ and has not been loaded since.
    """
    with gateway.connect() as target:
        state = gateway.state(target)
        tables = state.own_tables() if has_state(target, gateway.schema) else []
        if not tables:
            return request
        selection = gateway.selection(with_keys(request.select, state.tenants()), request.only)
        current = set(request.tables) or {table.name for table in gateway.known_tables()}
        tables = [t for t in tables if selection.has_dataset(t.dataset) and t.table_name in current]
        # Such an error may hide slices that the state has never heard of.
        if any(table.error for table in tables):
            return request
        # Only its source knows when a preset's tenant starts its year, so the run has to decide.
        starts = ("01-01", "12-31") if gateway.spec.brings_tables else (selection.default_start,)
        readings = [replace(selection, default_start=start) for start in starts]
        keys = {
            key
            for table in tables
            for key, stored in state.slices(table.table_name).items()
            if (stored.error or (request.verify and stored.fingerprint is None))
            and gateway.spec.asks_for(table.table_name, key)
            and any(s.has(key, table.by_tenant, table.by_year) for s in readings)
        }
    return request.narrowed(keys) if keys else None
