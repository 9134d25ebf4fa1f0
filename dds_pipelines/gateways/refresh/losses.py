"""Keeps a tenant's rows in a table when the source has lost most of them."""

import shlex
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.gateways.config.selection import ALL, Selection, TenantYear
from dds_pipelines.gateways.refresh.plan import Survey
from dds_pipelines.gateways.refresh.table_sync import NOTHING, TableSync

FEWEST_ROWS = 100


def hold_back_losses(stock: Survey, accepted: Collection[str]) -> None:
    """The tables that are joined to such a table wait with it, for that tenant."""
    for mirror in stock.mirrors:
        if mirror.table.spec.may_be_emptied or {mirror.table.name, *ALL} & set(accepted):
            continue
        # Under a new rule for tenants, all of one tenant's rows may rightly become another's.
        as_one = any(map(mirror.has_new_tenant_rule, mirror.wanted))
        by_tenant: defaultdict[str | None, list[TenantYear]] = defaultdict(list)
        for key in mirror.known_keys():
            by_tenant[None if as_one else key.tenant].append(key)
        for tenant, keys in by_tenant.items():
            if loss := _loss(mirror, keys, stock.selection):
                _hold(stock, mirror, tenant, keys, *loss)


def _loss(
    mirror: TableSync, keys: list[TenantYear], selection: Selection
) -> tuple[int, int] | None:
    """The rows that these slices would lose and those that they have, if that is too many."""
    before = {key: _intact_rows(mirror, key) for key in keys}
    now = {key: before[key] if (n := mirror.source_rows(key)) is None else n for key in keys}
    lost = sum(before[key] - now[key] for key in keys if key in mirror.wanted)
    total, chosen = sum(before.values()), sum(before[key] for key in keys if key in mirror.chosen)
    # Runs that take one year at a time must not empty the table either.
    is_part_of_more = 2 * lost > chosen and 2 * sum(now.values()) < total
    # A year that nobody chose is not emptied just because new rows reuse its keys.
    unchosen = (
        key for key in keys if key in mirror.wanted and not mirror.is_chosen(key, selection)
    )
    is_archive = any(FEWEST_ROWS <= before[key] < 2 * lost and not now[key] for key in unchosen)
    is_too_many = 2 * lost > total or is_part_of_more or is_archive
    return (lost, total) if total >= FEWEST_ROWS and is_too_many else None


def _intact_rows(mirror: TableSync, key: TenantYear) -> int:
    loaded = mirror.loaded_rows(key)
    return min(loaded, mirror.staged.get(key, NOTHING).rows) if key in mirror.chosen else loaded


def _hold(
    stock: Survey,
    mirror: TableSync,
    tenant: str | None,
    keys: list[TenantYear],
    lost: int,
    total: int,
) -> None:
    name = mirror.table.name
    error = PermanentError(
        f"The source no longer has {lost:,} of the {total:,} staged rows, so they are kept. If the "
        "loss is right, repeat the run with "
        f"`--accept-loss {shlex.quote(name)}`, or accept it on the gateway's page. If the table is "
        "routinely emptied, give it `may_be_emptied: true`."
    )
    message = stock.report.error(f"{name}, tenant {tenant}" if tenant else name, error)
    for key in mirror.wanted.intersection(keys):
        loss = max(-mirror.gain(key), 0)
        mirror.held[key] = replace(mirror.failed(key, message), held_loss=loss)
    for other in stock.joined_to(name):
        for key in other.wanted:
            if tenant in (None, key.tenant):
                reason = f"{other.table.name} waits for {name}, to which it is joined. {message}"
                other.held.setdefault(key, other.failed(key, reason))
