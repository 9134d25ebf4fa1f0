"""Blocks: saved searches of a source's catalogue."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, InvalidConfig
from dds_pipelines.exports import BlockSpec, ConfigLoader, Series, Sources, plan_export, search
from dds_pipelines.web.access.model import Refused, Role
from dds_pipelines.web.forms import fields
from dds_pipelines.web.forms.document import Document, Kind
from dds_pipelines.web.forms.editor import Editor
from dds_pipelines.web.toolkit.errors import FormErrors, page_text
from dds_pipelines.web.toolkit.paging import page_of
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.series import metadata_columns, source_trouble

routes = Routes()

BLOCK = Kind(
    "block",
    lambda loader: loader.blocks,
    {
        "description": fields.LINE,
        "author": fields.LINE,
        "source": fields.LINE,
        "text": fields.LINE,
        "points": fields.LIST,
        "varieties": fields.LIST,
        "where": fields.CONDITIONS,
        "exclude": fields.LIST,
        "labels": fields.LABELS,
        "resample.interval": fields.LINE,
        "resample.function": fields.LINE,
        **dict.fromkeys(("factor", "unit", "sum_as", "variety_suffix"), fields.LINE),
    },
)
_FUNCTIONS = {
    "": "None: keep the interval",
    "sum": "Sum",
    "mean": "Mean",
    "min": "Minimum",
    "max": "Maximum",
    "last": "Last value",
    "difference": "Difference of meter readings",
}


@routes.add("GET POST", "/dds/new/block", Role.USER)
def new_block(context: RequestContext) -> Response:
    """Show or save the form for a new block, starting from a catalogue search."""
    searched = ("source", "text", "points", "varieties", "where")
    return _EDITOR.create(context, {name: context.query.get(name, "") for name in searched})


@routes.add("GET", "/dds/blocks/{name}", Role.USER)
def block_detail(context: RequestContext, name: str) -> Response:
    """Show a block and the series that it finds."""
    document = Document(context, BLOCK, name)
    series: Sequence[Series] = ()
    trouble, shows_search = "", False
    try:
        spec = document.loader.block(name).spec
        catalog = Sources(document.loader).catalog(spec.source)
        series = search(catalog, spec)
        shows_search = not _names_hidden_series(context, spec, catalog)
    except InvalidConfig as error:
        trouble = page_text(error)
    except DdsError as error:
        trouble = f"The source cannot be read. {source_trouble(context, error)}"
    visible = [one for one in series if context.account.is_cleared_for(one.confidentiality)]
    page = page_of(context, visible)
    return context.page(
        "block",
        document=document,
        page=page,
        columns=metadata_columns(page.rows),
        has_hidden=len(visible) < len(series),
        shows_search=shows_search and len(visible) == len(series),
        trouble=trouble,
        used_by=_templates_with(document.loader, name),
    )


@routes.add("GET POST", "/dds/blocks/{name}/edit", Role.USER)
def edit_block(context: RequestContext, name: str) -> Response:
    """Show or save the form for a block."""
    document = _EDITOR.controlled(context, name)
    try:
        spec = document.loader.block(name).spec
        is_hidden = _names_hidden_series(
            context, spec, Sources(document.loader).catalog(spec.source)
        )
    except DdsError:
        # It must be possible to mend a block that is broken, or to move it off a dead source.
        is_author = document.author == context.account.email
        is_hidden = not (is_author or context.account.is_cleared_for(Confidentiality.CONFIDENTIAL))
    if is_hidden:
        raise Refused(
            "This block may name series above your clearance. Ask an admin who is cleared for "
            "them to change it, or save a new block from the catalogue."
        )
    return _EDITOR.edit(context, name)


@routes.add("POST", "/dds/blocks/{name}/delete", Role.USER)
def delete_block(context: RequestContext, name: str) -> Response:
    """Delete a block, unless a template uses it."""
    document = _EDITOR.controlled(context, name)
    users = _templates_with(document.loader, name)
    return _EDITOR.delete_unused(context, document, users, "templates")


def _check(context: RequestContext, document: Document, spec: BlockSpec) -> None:
    block = document.loader.block(document.name, spec)
    try:
        series = _matches(document.loader, spec)
    except DdsError as error:
        document.refuse("source", f"It cannot be read. {source_trouble(context, error)}")
    cleared = [context.account.is_cleared_for(one.confidentiality) for one in series]
    if not any(cleared):
        raise FormErrors({"": "This search matches no series, so every export of it would fail."})
    if not all(cleared):
        reason = "This search also matches series above your clearance."
        raise FormErrors({"": f"{reason} Narrow it, or name the points."})
    plan_export(Sources(document.loader), [block])


def _names_hidden_series(
    context: RequestContext, spec: BlockSpec, catalog: Sequence[Series]
) -> bool:
    """Whether the block names something that only series above the user's clearance have."""
    visible: set[str] = set()
    hidden: set[str] = set()
    for one in catalog:
        words = visible if context.account.is_cleared_for(one.confidentiality) else hidden
        words.update((one.point, one.variety, one.name, *one.metadata.values()))
    written = {*spec.points, *spec.varieties, *spec.exclude, *spec.labels, *spec.text.split()}
    return not (hidden - visible).isdisjoint(written.union(*spec.where.values()))


def _matches(loader: ConfigLoader, spec: BlockSpec) -> Sequence[Series]:
    return Sources(loader).search(spec, spec.source)


def _templates_with(loader: ConfigLoader, block: str) -> list[str]:
    users = []
    for name in loader.templates.names:
        with suppress(InvalidConfig):
            if block in loader.templates.get(name).blocks:
                users.append(name)
    return users


def _choices(document: Document, values: Mapping[str, str]) -> dict[str, Any]:
    sources = {name: name for name in document.loader.sources.names}
    return {"sources": sources, "functions": _FUNCTIONS}


_EDITOR = Editor(BLOCK, "block", _check, _choices)
