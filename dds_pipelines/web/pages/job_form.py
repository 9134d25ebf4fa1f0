"""Creating and editing an export job."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, get_args

from starlette.responses import Response

from dds_pipelines.core.calendars import Period
from dds_pipelines.core.errors import DdsError, InvalidConfig
from dds_pipelines.exports import ConfigLoader, ExportSpec
from dds_pipelines.runs.clearance import clearance_of
from dds_pipelines.runs.retry import RetryPolicy
from dds_pipelines.web.access.model import Refused, Role, spoken
from dds_pipelines.web.forms import fields
from dds_pipelines.web.forms.document import Document, Kind, comparable
from dds_pipelines.web.forms.editor import Editor
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.series import highest_level, source_trouble

routes = Routes()

JOB = Kind(
    "export",
    lambda loader: loader.exports,
    {
        "description": fields.LINE,
        "notes": fields.PROSE,
        "author": fields.LINE,
        "template": fields.LINE,
        "target": fields.LINE,
        "period": fields.LINE,
        "timezone": fields.LINE,
        "day_start": fields.LINE,
        "start": fields.TIME,
        "backfill_from": fields.TIME,
        "look_back_windows": fields.NUMBER,
        "allow_empty": fields.FLAG,
        "min_completeness_percent": fields.NUMBER,
        "draft": fields.FLAG,
        "active": fields.FLAG,
        "health_check": fields.FLAG,
        "notify": fields.ADDRESSES,
        **{f"retry.{name}": fields.NUMBER for name in RetryPolicy.model_fields},
    },
)
_PERIODS = {period: period.replace("_", "-").capitalize() for period in get_args(Period)}
_PERIODS["adhoc"] = "Ad hoc: never by itself"


@routes.add("GET POST", "/dds/new/job", Role.USER)
def new_job(context: RequestContext) -> Response:
    """Show or save the form for a new export job."""
    tomorrow = context.now.astimezone(context.zone) + timedelta(days=1)
    values = {
        "period": "daily",
        "timezone": str(context.zone),
        "start": f"{tomorrow:%Y-%m-%d}T06:00",
    }
    return EDITOR.create(context, values | {"template": context.query.get("template", "")})


@routes.add("GET POST", "/dds/jobs/{name}/edit", Role.USER)
def edit_job(context: RequestContext, name: str) -> Response:
    """Show or save the form for an export job."""
    return EDITOR.edit(context, name)


def _submitted(context: RequestContext, document: Document) -> dict[str, str]:
    sent = document.submitted()
    if not context.account.is_system_admin:
        if sent["health_check"] and not document.values["health_check"]:
            raise Refused("Only system admins may set the health flag.")
        sent["health_check"] = document.values["health_check"]
    return sent


def _check(context: RequestContext, document: Document, spec: ExportSpec) -> None:
    if document.is_new:
        _require_unused_name(context, document)
    job = document.loader.job(document.name, spec)
    of_author = clearance_of(context.connection, spec.author) if spec.author else None
    try:
        level = highest_level(document.loader, job.blocks)
    except DdsError as error:
        # Its schedule or its retries may need a change just when a source is down.
        before = (document.values["template"], document.values["target"], document.author)
        if (spec.template, spec.target, spec.author) == before:
            return
        document.refuse("template", f"Its source cannot be read. {source_trouble(context, error)}")
    holds = f"This template holds {spoken(level)} data"
    if not context.account.is_cleared_for(level):
        document.refuse("template", f"{holds}, which is above your clearance")
    if of_author and level > of_author:
        document.refuse("template", f"{holds}, which is above the author's clearance")
    if level > job.target.max_confidentiality:
        document.refuse("target", f"The template holds {spoken(level)} data, which it refuses")


def _require_unused_name(context: RequestContext, document: Document) -> None:
    """Refuse a name that is in use, since it is the key to a history and to exported rows."""
    for job in context.project.jobs:
        if job.flow == "export" and comparable(job.id) == comparable(document.name):
            document.refuse("name", f'The job "{job.name}" has this as its id')
    if not context.account.is_admin and context.ledger.history("export", document.name, 1):
        document.refuse("name", "A deleted job had this name, and its runs are kept under it")


def _choices(document: Document, values: Mapping[str, str]) -> dict[str, Any]:
    loader = document.loader
    return {
        "templates": {name: name for name in loader.templates.names},
        "targets": {name: _describe_target(loader, name) for name in loader.targets.names},
        "periods": _PERIODS,
        "retry": RetryPolicy(),
    }


def _describe_target(loader: ConfigLoader, name: str) -> str:
    try:
        target = loader.targets.get(name)
    except InvalidConfig:
        return f"{name} (broken)"
    return f"{name} ({target.kind}, up to {spoken(target.max_confidentiality)})"


EDITOR = Editor(JOB, "job", _check, _choices, _submitted)
