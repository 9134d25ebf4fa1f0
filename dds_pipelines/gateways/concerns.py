"""What a gateway's inventory means for its health. It reads the state tables, and no rows."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import psycopg

from dds_pipelines.core.errors import DdsError
from dds_pipelines.core.waiting import in_background
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.sources.model import Tenant
from dds_pipelines.gateways.staging.names import quote
from dds_pipelines.gateways.staging.state import StagingState
from dds_pipelines.gateways.staging.state_schema import stored_format
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.runs.model import Run, State

if TYPE_CHECKING:
    from dds_pipelines.gateways.copies.state import CopyStatus

T = TypeVar("T")

_ANSWER_SECONDS, _LEFT_ALONE_SECONDS = 3, 30
# When each target last gave no answer. Its other gateways then need not wait for it as well.
_silent_since: dict[str, float] = {}


class Trouble(NamedTuple):
    """A slice that the inventory shows as damaged, failed or vanished."""

    check: str
    table: str
    dataset: str
    by_tenant: bool
    by_year: bool
    key: TenantYear
    # It may quote data.
    error: str | None
    # Whether the gateway's own selection or one of its schedules covers it.
    is_regular: bool = False
    is_closed: bool = False


def inventory_concerns(
    name: str, troubles: list[Trouble], unfinished: Sequence[Run]
) -> Iterator[Concern]:
    """The concerns of the gateway of that name."""
    look = f"See `dds gateway inventory {name} --cached --tables`."
    if damaged := [t for t in troubles if t.check == "damaged"]:
        step = f"Run `dds gateway run {name}` for them. {look}"
        yield Concern(Level.FAILED, f"Someone else changed staging: {_extent(damaged)}.", step)
    failed = [t for t in troubles if t.check == "failed"]
    # An error that open years have too, such as a source that is down, is not about the closing.
    general = {t.error for t in failed if not t.is_closed}
    if closed := [t for t in failed if t.error not in general]:
        years = ", ".join(sorted({str(t.key.year) for t in closed}))
        yield Concern(
            _failure_level(closed, unfinished),
            f"The last refresh failed for {_extent(closed)}, in closed year {years}.",
            f"If the source has changed there, undo that or reopen the year. {look}",
            detail=closed[0].error or "",
        )
    if failed := [t for t in failed if t.error in general]:
        yield Concern(
            _failure_level(failed, unfinished),
            f"The last refresh failed for {_extent(failed)}.",
            f"Run `dds gateway run {name} --failed`. {look}",
        )
    if vanished := [t for t in troubles if t.check == "vanished"]:
        yield Concern(Level.WARNING, f"The source no longer has {_extent(vanished)}.", look)


def copy_concerns(
    name: str, copies: Sequence["CopyStatus"], unfinished: Sequence[Run]
) -> Iterator[Concern]:
    """The concerns of the copies that have failed, or that no run is about to update."""
    step = f"Run `dds gateway copy {name}`."
    for copy in copies:
        behind = counted(copy.behind, "slice")
        if copy.error:
            level = Level.WARNING if _is_retried(unfinished) else Level.FAILED
            reason = f"The copy {copy.place} has failed, and lacks {behind}."
            yield Concern(level, reason, step, detail=copy.error)
        elif copy.behind and not unfinished:
            yield Concern(Level.WARNING, f"The copy {copy.place} is behind by {behind}.", step)


def _failure_level(failed: list[Trouble], unfinished: Sequence[Run]) -> Level:
    is_final = any(t.is_regular for t in failed) and not _is_retried(unfinished)
    return Level.FAILED if is_final else Level.WARNING


def _is_retried(unfinished: Sequence[Run]) -> bool:
    """A run that has failed before and is not over yet may still succeed."""
    return any(run.attempt > (run.state is State.RUNNING) for run in unfinished)


def _extent(troubles: list[Trouble]) -> str:
    tables = sorted({trouble.table for trouble in troubles})
    others = f" and {counted(len(tables) - 1, 'other table')}" if tables[1:] else ""
    return f"{counted(len(troubles), 'slice')} of {tables[0]}{others}"


def ask_target(place: str, ask: Callable[[], T]) -> T | None:
    """The answer of the target at `place`, or None if it does not come at once.

    The platform's own database has an empty `place`.
    """
    try:
        if not place:
            return ask()
        if place in _silent_since and time.monotonic() - _silent_since[place] < _LEFT_ALONE_SECONDS:
            return None
        answer = in_background(ask)
        if wait([answer], _ANSWER_SECONDS).done:
            return answer.result()
        _silent_since[place] = time.monotonic()
    except (DdsError, psycopg.Error):
        pass
    return None


def read_troubles(state: StagingState, schema: str) -> tuple[list[Trouble], list[Tenant]]:
    """The gateway's troubles and tenants. It does not upgrade the schema of an earlier release."""
    target, view = state.target, quote(schema, "_dds_inventory").replace("%", "%%")
    query = f"""
        SELECT check_result, table_name, dataset, by_tenant, by_year, tenant, fiscal_year, error
        FROM {view} WHERE "DatenquellenID" = %s AND gateway = %s
            AND check_result IN ('damaged', 'failed', 'vanished')"""
    with target.transaction(force_rollback=True):
        target.execute(f"SET LOCAL statement_timeout = '{_ANSWER_SECONDS}s'; SET LOCAL jit = off")
        if not stored_format(target, schema):
            return [], []
        rows = target.execute(query, [state.source_id, state.gateway]).fetchall()
        troubles = [Trouble._make([*r[:5], TenantYear(*r[5:7]), r[7], False, False]) for r in rows]
        return troubles, state.tenants() if troubles else []
