"""An importer's inbox, its deliveries with their changes, and the history of a key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.responses import Response

from dds_pipelines.core.calendars import parse_time
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.importers import (
    Diff,
    Importer,
    Inbox,
    RowChange,
    importer_names,
    inbox_state,
    load_importer,
    read_history,
    undo_delivery,
    unlock,
    unlock_with_date,
)
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.concerns import health_of
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.ownership import dagster_link, find_job
from dds_pipelines.web.toolkit.paging import page_of
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_RUNS_SHOWN = _DELIVERIES_SHOWN = _KEYS_SHOWN = 20
_CHANGES_SHOWN, _CLOSED_SHOWN = 100, 5


class _Changes(NamedTuple):
    table: str
    rows: Sequence[RowChange]
    # The key after which the next page starts, if there is one.
    last: str | None


@routes.add("GET", "/dds/importers/{name}", Role.ADMIN)
def importer_detail(context: RequestContext, name: str) -> Response:
    """Show an importer's status, its inbox, its deliveries and its latest runs."""
    _require_importer(context, name)
    try:
        importer = find_job(context, "importer", name)
    except InvalidConfig:
        importer = None
    job_id = importer.id if importer else name
    history = {"deliveries": None, "stops": ()}
    return context.page(
        "importer",
        name=name,
        job_id=job_id,
        date_zone=importer and importer.zone,
        description=importer and importer.layout.description,
        health=health_of(context, "importer", name),
        inbox=inbox_state(context.site.project_folder, name),
        runs=context.ledger.history("importer", job_id, _RUNS_SHOWN),
        in_dagster=importer and dagster_link(importer),
        **(_overview(context, _importer(context, name)) if importer else history),
    )


def _overview(context: RequestContext, importer: Importer) -> dict[str, Any]:
    with read_history(context.connection, importer) as reader:
        by_date = sorted(reader.deliveries(), key=lambda one: one.load.valid_from)[::-1]
        return {
            "deliveries": page_of(context, by_date, _DELIVERIES_SHOWN),
            "last": reader.last_delivery(),
            "stops": [(stop, _changes(stop.rows, _CLOSED_SHOWN)) for stop in reader.stops()],
        }


@routes.add("GET", "/dds/importers/{name}/deliveries/{run}", Role.ADMIN)
def delivery_changes(context: RequestContext, name: str, run: str) -> Response:
    """Show what the delivery of one run has changed, against the one before it by date."""
    with read_history(context.connection, _importer(context, name)) as reader:
        delivery = next((one for one in reader.deliveries() if str(one.load.run_id) == run), None)
        if delivery is None:
            raise NotFound(f"{name} has no delivery from run {run}.")
        diffs = reader.diffs_at(delivery.load.valid_from) if delivery.stands else []
        changed = [
            t for t, one in delivery.loads.items() if one.added or one.changed or one.removed
        ]
        return context.page(
            "importer_delivery",
            name=name,
            delivery=delivery,
            is_last=delivery == reader.last_delivery(),
            changes=_chosen_changes(context, diffs, changed),
        )


@routes.add("GET", "/dds/importers/{name}/stopped", Role.ADMIN)
def stopped_delivery(context: RequestContext, name: str) -> Response:
    """Show the rows that the delivery which a guard has stopped would have closed."""
    with read_history(context.connection, _importer(context, name)) as reader:
        if not (stops := reader.stops()):
            raise NotFound(f"No stopped delivery of {name} would close rows.")
        changes = _chosen_changes(context, [stop.rows for stop in stops], ())
    return context.page("importer_stopped", name=name, stops=stops, changes=changes)


@routes.add("GET", "/dds/importers/{name}/history", Role.ADMIN)
def key_history(context: RequestContext, name: str) -> Response:
    """Show the versions of a key in each table, and the keys that start like it."""
    key, only = _text(context, "key").strip(), _text(context, "table")
    with read_history(context.connection, _importer(context, name)) as reader:
        tables = [table for table in reader.tables if key and only in ("", table)]
        versions = {table: reader.versions(table, key) for table in tables}
        similar = [
            (table, other)
            for table in tables
            for other in reader.keys_starting_with(table, key, _KEYS_SHOWN)
            if other != key
        ]
    found = {table: rows for table, rows in versions.items() if rows}
    return context.page("importer_history", name=name, key=key, found=found, similar=similar)


@routes.add("POST", "/dds/importers/{name}/undo", Role.ADMIN)
def undo_last_delivery(context: RequestContext, name: str) -> Response:
    """Take back the delivery that the form names, if it is still the last one."""
    importer = _importer(context, name)
    if not (run_id := context.field("run")).isdecimal():
        raise UsageError("The form names no delivery.")
    if context.ledger.unfinished("importer", importer.id):
        raise UsageError("An import is running. Wait for its end, or cancel it.")
    run = undo_delivery(importer, int(run_id), context.account.email)
    if run.error:
        raise UsageError(run.error)
    context.audit("undo", f"importer {name}", run.parameters["delivery"])
    return context.redirect(link("importers", name), " ".join(run.report))


@routes.add("POST", "/dds/importers/{name}/unlock", Role.ADMIN)
def unlock_inbox(context: RequestContext, name: str) -> Response:
    """Unlock the inbox, and reject, accept or date the delivery that the form names."""
    _require_importer(context, name)
    inbox = Inbox(context.site.project_folder, name)
    # Not trimmed: a file's name may end in a space.
    written = (str(context.form.get(key, "")) for key in ("reject", "accept_shrink", "dated"))
    reject, accept, dated = (inbox.named(delivery) if delivery else None for delivery in written)
    shown = str(context.form.get("checksum", ""))
    if dated:
        importer = _importer(context, name)
        date = parse_time(context.field("valid_from"), importer.zone)
        done = unlock_with_date(importer, dated, date, context.account.email, shown)
    else:
        done = unlock(inbox, reject=reject, accept=accept, shown_checksum=shown)
    context.audit("unlock", f"importer {name}", done)
    return context.back(link("importers", name), done)


def _chosen_changes(
    context: RequestContext, diffs: Sequence[Diff], preferred: Sequence[str]
) -> _Changes | None:
    """A page of the table that the query string names, or else of the first preferred one."""
    by_table = {diff.history.name: diff for diff in diffs}
    tables = [
        table for table in (_text(context, "table"), *preferred, *by_table) if table in by_table
    ]
    after = _text(context, "after") if "after" in context.query else None
    return _changes(by_table[tables[0]], _CHANGES_SHOWN, after) if tables else None


def _changes(diff: Diff, count: int, after: str | None = None) -> _Changes:
    rows = list(diff.changes(count + 1, after))
    last = rows[count - 1].unique_key if rows[count:] else None
    return _Changes(diff.history.name, rows[:count], last)


def _text(context: RequestContext, name: str) -> str:
    """PostgreSQL has no text with a NUL character."""
    return context.query.get(name, "").replace("\0", "")


def _importer(context: RequestContext, name: str) -> Importer:
    _require_importer(context, name)
    return load_importer(context.site.project_folder, name)


def _require_importer(context: RequestContext, name: str) -> None:
    if name not in importer_names(context.site.project_folder):
        raise NotFound(f'There is no importer "{name}".')
