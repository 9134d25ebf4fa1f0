"""What a gateway's inventory means for its health. It reads the state tables, and no rows."""

import time
from collections.abc import Iterator
from concurrent.futures import wait
from typing import TYPE_CHECKING, NamedTuple

import psycopg

from dds_pipelines.core.errors import DdsError
from dds_pipelines.core.waiting import in_background
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.config.tenants import with_keys
from dds_pipelines.gateways.staging.names import quote
from dds_pipelines.gateways.staging.state_schema import stored_format
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import State
from dds_pipelines.storage.connections import Connection

if TYPE_CHECKING:
    from dds_pipelines.gateways.gateway import Gateway

_ANSWER_SECONDS, _LEFT_ALONE_SECONDS = 3, 30
# When each target last gave no answer. Its other gateways then need not wait for it as well.
_silent_since: dict[str, float] = {}


class _Trouble(NamedTuple):
    check: str
    table: str
    key: TenantYear
    # Whether the gateway's own selection or one of its schedules covers it.
    is_regular: bool


def inventory_concerns(gateway: "Gateway", ledger: Ledger) -> Iterator[Concern]:
    look = f"See its page, or `dds gateway inventory {gateway.name} --cached --tables`."
    if (troubles := _ask(gateway, ledger.connection)) is None:
        reason = "Its inventory cannot be read, so nothing is known about its staged rows."
        yield Concern(Level.WARNING, reason, "Check the target with `dds check`.")
        return
    if damaged := [t for t in troubles if t.check == "damaged"]:
        step = f"Run `dds gateway run {gateway.name}` for them. {look}"
        yield Concern(Level.FAILED, f"Someone else changed staging: {_extent(damaged)}.", step)
    if failed := [t for t in troubles if t.check == "failed"]:
        unfinished = ledger.unfinished(gateway.flow, gateway.id)
        # A run that has failed before and is not over yet may still succeed.
        is_retried = any(run.attempt > (run.state is State.RUNNING) for run in unfinished)
        is_final = any(t.is_regular for t in failed) and not is_retried
        yield Concern(
            Level.FAILED if is_final else Level.WARNING,
            f"The last refresh failed for {_extent(failed)}.",
            f"Run `dds gateway run {gateway.name} --failed`. {look}",
        )
    if vanished := [t for t in troubles if t.check == "vanished"]:
        yield Concern(Level.WARNING, f"The source no longer has {_extent(vanished)}.", look)


def _extent(troubles: list[_Trouble]) -> str:
    tables = sorted({trouble.table for trouble in troubles})
    others = f" and {counted(len(tables) - 1, 'other table')}" if tables[1:] else ""
    return f"{counted(len(troubles), 'slice')} of {tables[0]}{others}"


def _ask(gateway: "Gateway", platform: Connection) -> list[_Trouble] | None:
    """None if the target does not answer at once."""

    def ask_target() -> list[_Trouble]:
        with gateway.connect() as target:
            return _troubles(gateway, target)

    try:
        if not (place := gateway.target_identity[0]):
            return _troubles(gateway, platform)
        if place in _silent_since and time.monotonic() - _silent_since[place] < _LEFT_ALONE_SECONDS:
            return None
        answer = in_background(ask_target)
        if wait([answer], _ANSWER_SECONDS).done:
            return answer.result()
        _silent_since[place] = time.monotonic()
    except (DdsError, psycopg.Error):
        pass
    return None


def _troubles(gateway: "Gateway", target: Connection) -> list[_Trouble]:
    """The view has these columns in every format, so the schema is not upgraded here."""
    view = quote(gateway.schema, "_dds_inventory").replace("%", "%%")
    query = f"""
        SELECT check_result, table_name, dataset, by_tenant, by_year, tenant, fiscal_year
        FROM {view} WHERE "DatenquellenID" = %s AND gateway = %s
            AND check_result IN ('damaged', 'failed', 'vanished')"""
    with target.transaction(force_rollback=True):
        target.execute(f"SET LOCAL statement_timeout = '{_ANSWER_SECONDS}s'; SET LOCAL jit = off")
        if not stored_format(target, gateway.schema):
            return []
        if not (rows := target.execute(query, [gateway.spec.source_id, gateway.id]).fetchall()):
            return []
        tenants = gateway.state(target).tenants()
    spec, known = gateway.spec, {table.name for table in gateway.known_tables()}
    selects = [spec.select, *map(spec.select_of, spec.schedules)]
    regular = [gateway.selection(with_keys(select, tenants)) for select in selects]
    return [
        _Trouble(
            check,
            table,
            key := TenantYear(tenant, year),
            any(s.has_dataset(dataset) and s.has(key, by_tenant, by_year) for s in regular),
        )
        for check, table, dataset, by_tenant, by_year, tenant, year in rows
        if table in known or spec.would_take(table)
    ]
