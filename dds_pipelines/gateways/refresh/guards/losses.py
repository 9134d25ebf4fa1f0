"""Keeps a tenant's rows in a table when the source has lost most of them."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.gateways.config.selection import ALL, Selection, TenantYear
from dds_pipelines.gateways.refresh.plan import RefreshPlan, TablePlan
from dds_pipelines.gateways.refresh.report import Report, SliceResult
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging.rows import NOTHING

FEWEST_ROWS = 100

# By table: the slices that keep their rows until a loss is accepted or a year is reopened.
HeldSlices: TypeAlias = Mapping[str, Mapping[TenantYear, SliceResult]]


def hold_back_losses(plan: RefreshPlan, report: Report, closed: HeldSlices) -> HeldSlices:
    """Add to `closed` the losses that nobody has accepted. Joined tables wait with them."""
    held = {table.name: dict(closed.get(table.name, {})) for table in plan.tables}
    if plan.request.truncate is not None:
        return held
    for table in plan.tables:
        sync, name = table.sync, table.name
        if sync.table.spec.may_be_emptied or {name, *ALL} & set(plan.request.accept_loss):
            continue
        for tenant, keys in _by_tenant(table).items():
            keys = [key for key in keys if key not in closed.get(name, ())]
            # A changed `where` may remove any share of the rows.
            if any(sync.slicing.has_other_filter(sync.stored[k]) for k in keys if k in sync.stored):
                continue
            if not (loss := _loss(table, keys, plan.selection)):
                continue
            place = f"{name}, tenant {tenant}" if tenant else name
            message = report.error(place, _not_accepted(name, *loss))
            for key in table.wanted.intersection(keys):
                lost = max(-sync.gain(key), 0)
                held[name][key] = replace(sync.failed(key, message), held_loss=lost)
            for other in (other for other in plan.tables if other.name in table.joined):
                reason = f"{other.name} waits for {name}, to which it is joined. {message}"
                for key in (key for key in other.wanted if tenant in (None, key.tenant)):
                    held[other.name].setdefault(key, other.sync.failed(key, reason))
    return held


def _by_tenant(table: TablePlan) -> dict[str | None, list[TenantYear]]:
    # Under a new rule for tenants, all of one tenant's rows may rightly become another's.
    as_one = any(map(table.sync.has_new_tenant_rule, table.wanted))
    by_tenant: defaultdict[str | None, list[TenantYear]] = defaultdict(list)
    for key in table.sync.known_keys():
        by_tenant[None if as_one else key.tenant].append(key)
    return by_tenant


def _loss(table: TablePlan, keys: list[TenantYear], selection: Selection) -> tuple[int, int] | None:
    """The rows that these slices would lose and those that they have, if that is too many."""
    sync = table.sync
    before = {key: _intact_rows(sync, key) for key in keys}
    now = {key: before[key] if (n := sync.source_rows(key)) is None else n for key in keys}
    lost = sum(before[key] - now[key] for key in keys if key in table.wanted)
    total, chosen = sum(before.values()), sum(before[key] for key in keys if key in sync.chosen)
    # Runs that take one year at a time must not empty the table either.
    is_part_of_more = 2 * lost > chosen and 2 * sum(now.values()) < total
    # A year that nobody chose is not emptied just because new rows reuse its keys.
    unchosen = (key for key in keys if key in table.wanted and not sync.is_chosen(key, selection))
    is_archive = any(FEWEST_ROWS <= before[key] < 2 * lost and not now[key] for key in unchosen)
    is_too_many = 2 * lost > total or is_part_of_more or is_archive
    return (lost, total) if total >= FEWEST_ROWS and is_too_many else None


def _intact_rows(sync: TableSync, key: TenantYear) -> int:
    loaded = sync.loaded_rows(key)
    return min(loaded, sync.staged.get(key, NOTHING).rows) if key in sync.chosen else loaded


def _not_accepted(name: str, lost: int, total: int) -> PermanentError:
    return PermanentError(
        f"The source no longer has {lost:,} of the {total:,} staged rows, so they are kept. If the "
        f"loss is right, repeat the run with `--accept-loss {shlex.quote(name)}`. If the table is "
        "routinely emptied, give it `may_be_emptied: true`."
    )
