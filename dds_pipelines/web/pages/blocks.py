"""Blocks: saved searches of a source's catalogue."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, InvalidConfig, closest
from dds_pipelines.exports import BlockSpec, ConfigLoader, Series, Sources, plan_export, search
from dds_pipelines.runs.clearance import clearance_of
from dds_pipelines.web.access.model import Refused, Role, spoken
from dds_pipelines.web.forms import fields
from dds_pipelines.web.forms.document import Document, Kind, users_of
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
        "max_confidentiality": fields.LINE,
        "labels": fields.LABELS,
        "resample.interval": fields.LINE,
        "resample.function": fields.LINE,
        **dict.fromkeys(("factor", "unit", "sum_as", "variety_suffix"), fields.LINE),
    },
)
_NAMING = ("text", "points", "varieties", "where", "exclude", "labels")
_LIMITS = {level.value: spoken(level).capitalize() for level in Confidentiality} | {"": "No limit"}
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
    values = {name: context.query.get(name, "") for name in searched}
    return _EDITOR.create(context, values | {"max_confidentiality": _usual_limit(context)})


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
        shows_search = not _names_above(context.account.rights.clearance, spec, catalog)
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
        is_hidden = _names_above(
            context.account.rights.clearance, spec, Sources(document.loader).catalog(spec.source)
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
    block, sources = document.loader.block(document.name, spec), Sources(document.loader)
    try:
        catalog = sources.catalog(spec.source)
    except DdsError as error:
        document.refuse("source", f"It cannot be read. {source_trouble(context, error)}")
    clearance = context.account.rights.clearance
    visible = [one for one in catalog if one.confidentiality <= clearance]
    found = search(visible, spec)
    if not found:
        raise FormErrors({"": "This search matches no series, so every export of it would fail."})
    level = max(one.confidentiality for one in search(catalog, spec))
    if level > clearance:
        reason = "Without a lower limit, this search also matches series above your clearance"
        document.refuse("max_confidentiality", reason)
    if spec.author and level > (clearance_of(context.connection, spec.author) or level):
        reason = f"The search matches {spoken(level)} series, above the author's clearance"
        document.refuse("max_confidentiality", reason)
    if errors := _mistakes(document, spec, found, visible):
        raise FormErrors(errors)
    try:
        plan_export(sources, [block])
    except InvalidConfig:
        raise
    except DdsError as error:
        raise FormErrors({"": str(error)}) from None
    if _may_name_secrets(document, spec, catalog):
        document.confidential = _NAMING


def _mistakes(
    document: Document, spec: BlockSpec, found: Sequence[Series], visible: Sequence[Series]
) -> dict[str, str]:
    """Names that select nothing, and labels that clash. Only what was just typed is refused."""
    errors, before = {}, _saved(document)
    for field, present in {
        "points": {one.point for one in found},
        "varieties": {one.variety for one in found},
        "labels": {one.name for one in found},
        "exclude": {name for one in visible for name in (one.point, one.name)},
    }.items():
        known = {*present, *map(str.rstrip, present), *getattr(before, field, ())}
        if idle := [name for name in getattr(spec, field) if name not in known and "*" not in name]:
            whose = "that you may see" if field == "exclude" else "of this search"
            guess = closest(idle[0], present)
            hint = f' Did you mean "{guess}"?' if guess else ""
            errors[field] = f'No series {whose} goes by "{idle[0]}".{hint}'
    repeated = [label for label, count in Counter(spec.labels.values()).items() if count > 1]
    if repeated and spec.labels != getattr(before, "labels", None):
        errors["labels"] = f'Several series have the label "{repeated[0]}". Give each its own.'
    return errors


def _saved(document: Document) -> BlockSpec | None:
    with suppress(InvalidConfig):
        return None if document.is_new else document.folder.get(document.name)
    return None


def _may_name_secrets(document: Document, spec: BlockSpec, catalog: Sequence[Series]) -> bool:
    """Whether the block names a series above internal, or may have done so before this edit."""
    before = spec if document.is_new else _saved(document)
    if before is None or before.source != spec.source:
        return True
    return any(_names_above(Confidentiality.INTERNAL, one, catalog) for one in (before, spec))


def _names_above(level: Confidentiality, spec: BlockSpec, catalog: Sequence[Series]) -> bool:
    """Whether the block names something that only series above that level have."""
    visible: set[str] = set()
    hidden: set[str] = set()
    for one in catalog:
        words = visible if one.confidentiality <= level else hidden
        words.update((one.point, one.variety, one.name, *one.metadata.values()))
    written = {*spec.points, *spec.varieties, *spec.exclude, *spec.labels, *spec.text.split()}
    return not (hidden - visible).isdisjoint(written.union(*spec.where.values()))


def _templates_with(loader: ConfigLoader, block: str) -> list[str]:
    return users_of(loader.templates, block, lambda template: block in template.blocks)


def _usual_limit(context: RequestContext) -> str:
    """What the user may see. Strictly confidential series would only make every export fail."""
    return str(min(context.account.rights.clearance, Confidentiality.CONFIDENTIAL).value)


def _submitted(context: RequestContext, document: Document) -> dict[str, str]:
    usual = {"max_confidentiality": _usual_limit(context)} if document.is_new else {}
    return usual | document.submitted()


def _choices(document: Document, values: Mapping[str, str]) -> dict[str, Any]:
    sources = {name: name for name in document.loader.sources.names}
    return {"sources": sources, "functions": _FUNCTIONS, "limits": _LIMITS}


_EDITOR = Editor(BLOCK, "block", _check, _choices, _submitted)
