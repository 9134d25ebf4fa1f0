"""The guards: signs that a readable delivery would damage the history.

Each alarm stops the delivery until an operator accepts it. Alarms quote counts, and no data.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psycopg import sql

from dds_pipelines.core.wording import counted
from dds_pipelines.importers.delivery.contents import Warn
from dds_pipelines.importers.delivery.inbox import Delivery
from dds_pipelines.importers.delivery.name_dates import has_date, is_older
from dds_pipelines.importers.history.changes import Counts, FileMerge
from dds_pipelines.importers.history.deliveries import CLOCK_TOLERANCE, Deliveries, TableLoad
from dds_pipelines.importers.history.table import stored_name
from dds_pipelines.importers.importer import Importer

# Below these sizes, ordinary changes make up a large share.
GUARDED_FROM_ROWS = 100
GUARDED_FROM_UNPARSEABLE = 10


class Alarm(NamedTuple):
    """One guard's reason to stop a delivery."""

    table: str
    # The Dagster check that it fails.
    check: str
    message: str


def alarms(
    importer: Importer, delivery: Delivery, plans: Sequence[FileMerge], warn: Warn
) -> list[Alarm]:
    """Run every guard on the planned changes of a delivery."""
    first = plans[0].splice
    found: list[Alarm] = []
    if delivery.valid_from is None:
        found += _older_delivery(delivery.name, plans, importer.layout.date_order, warn)
    elif first.start > first.loaded_at + CLOCK_TOLERANCE:
        message = "Its date lies in the future, so it would stay current until that day has passed."
        found.append(Alarm(first.history.name, "row_count", message))
    for plan in plans:
        spec = plan.reader.file.spec
        found += _closed_rows(plan.counts, bool(spec.key), spec.max_closed_percent)
        if importer.stops_on_unparseable:
            found += _unparseable_columns(plan)
    return found


def _older_delivery(
    name: str, plans: Sequence[FileMerge], date_order: str | None, warn: Warn
) -> Iterator[Alarm]:
    """For a delivery that gets the load time, and so would follow all others."""
    earlier = [
        [
            load
            for load in Deliveries(plan.history).standing()
            if load.valid_from < plan.splice.start
        ]
        for plan in plans
    ]
    names = (load.name for loads in earlier for load in loads[::-1] if not load.is_adoption)
    if last := has_date(name) and next(filter(has_date, names), None):
        older = is_older(name, last, date_order)
        if older:
            message = (
                f"By the date in its name, it is older than {last}, which came before it. To slot "
                "it in at its own date, use `--valid-from`, or set `delivery_date` in the layout."
            )
            yield Alarm(plans[0].history.name, "row_count", message)
            return
        if older is None:
            warn(
                f"{name} may be older than {last}, which came before it: their dates can be read "
                "in two ways. Set `date_order` in the layout."
            )
    for plan, loads in zip(plans, earlier, strict=True):
        now, before = plan.reader.file.member.modified_at, loads[-1].member_time if loads else None
        if now and before and now < before:
            warn(
                f"{name} may be older than the delivery before it: {plan.counts.file} is dated "
                f"{now}, and was dated {before} there. If so, take it back with `dds import undo`."
            )
            return


def _closed_rows(counts: Counts, has_key: bool, most_percent: float) -> Iterator[Alarm]:
    before = counts.open_before
    # Without a key, every changed row is a closed row and a new one.
    lost = counts.closed if has_key else before - counts.keys
    is_guarded = before >= GUARDED_FROM_ROWS or not counts.keys
    if is_guarded and lost * 100 > before * most_percent:
        cause = "its keys may have changed" if has_key and counts.new * 2 > lost else ""
        yield Alarm(
            counts.table,
            "row_count",
            f"{counts.file} has {counted(counts.keys, 'row')}, and would close {lost:,} of "
            f"{counted(before, 'open row')} in {counts.table} without a successor, so "
            f"{cause or 'it may be cut off'} (`max_closed_percent` is {most_percent:g}).",
        )


def warn_of_following(plan: FileMerge, following: TableLoad, warn: Warn) -> None:
    """For a delivery that has been slotted in. In date order, the next might have been stopped."""
    spec, rows = plan.reader.file.spec, plan.counts.keys
    added, removed = following.added or 0, following.removed or 0
    counts = Counts("", "", rows=rows + added - removed, closed=removed, open_before=rows)
    if any(_closed_rows(counts, bool(spec.key), spec.max_closed_percent)):
        warn(
            f"{following.name}, the next delivery by date, lacks {removed:,} of the "
            f"{counted(rows, 'row')} of {plan.counts.file}. If that one is cut off or wrong, "
            "import a sound delivery for its date."
        )


def _unparseable_columns(plan: FileMerge) -> Iterator[Alarm]:
    if not plan.counts.open_before:
        return
    for header, (failed, parsed) in plan.reader.parse_counts().items():
        if failed < GUARDED_FROM_UNPARSEABLE or failed <= parsed:
            continue
        parsed += plan.skipped_values(stored_name(header), most=failed)
        if failed > parsed and not _failed_before(plan, header):
            kind = plan.reader.file.spec.column(header).type
            yield Alarm(
                plan.counts.table,
                "fields",
                f'In {plan.counts.file}, {failed:,} of {failed + parsed:,} values of "{header}" '
                f"can no longer be read as {kind}, so their format may have changed.",
            )


def _failed_before(plan: FileMerge, header: str) -> bool:
    """Whether most of the column's values are unparseable in the open rows already."""
    # A mark also stands on an empty field that got its default.
    query = """
        SELECT count(*) FILTER (WHERE btrim(mark) <> ALL({empty}::text[]))
             > count(value) FILTER (WHERE mark IS NULL)
        FROM (SELECT {column}, "Unreliable" ->> {header} FROM {table} WHERE {held})
            AS stored (value, mark)"""
    empty = ["", *plan.reader.file.spec.missing]
    column = sql.Identifier(stored_name(header))
    return bool(
        plan.history.value(query, column=column, header=header, held=plan.held_before, empty=empty)
    )
