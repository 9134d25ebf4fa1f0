"""Blocks: saved searches of a source's catalogue."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, InvalidConfig
from dds_pipelines.exports.config.loader import Library
from dds_pipelines.exports.config.spec import BlockSpec
from dds_pipelines.exports.sources.catalog import Series, search
from dds_pipelines.exports.sources.readers import Sources
from dds_pipelines.web.access.model import Refused, Role
from dds_pipelines.web.forms import fields
from dds_pipelines.web.forms.document import Document, Kind
from dds_pipelines.web.forms.editor import Editor
from dds_pipelines.web.toolkit.errors import FormErrors, page_text
from dds_pipelines.web.toolkit.paging import page_of
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.series import metadata_columns, source_trouble

routes = Routes()

BLOCK = Kind(
    "block",
    lambda library: library.blocks,
    {
        "description": fields.LINE,
        "author": fields.LINE,
        "source": fields.LINE,
        "text": fields.LINE,
        "points": fields.LIST,
        "varieties": fields.LIST,
        "where": fields.CONDITIONS,
        "labels": fields.LABELS,
    },
)


@routes.add("GET POST", "/dds/new/block", Role.USER)
def new_block(visit: Visit) -> Response:
    searched = ("source", "text", "points", "varieties", "where")
    return _EDITOR.create(visit, {name: visit.query.get(name, "") for name in searched})


@routes.add("GET", "/dds/blocks/{name}", Role.USER)
def block_detail(visit: Visit, name: str) -> Response:
    document = Document(visit, BLOCK, name)
    series: Sequence[Series] = ()
    trouble, shows_search = "", False
    try:
        spec = document.library.block(name).spec
        catalog = Sources(document.library).catalog(spec.source)
        series = search(catalog, spec)
        shows_search = not _names_hidden_series(visit, spec, catalog)
    except InvalidConfig as error:
        trouble = page_text(error)
    except DdsError as error:
        trouble = f"The source cannot be read. {source_trouble(visit, error)}"
    visible = [one for one in series if visit.account.is_cleared_for(one.confidentiality)]
    page = page_of(visit, visible)
    return visit.page(
        "block",
        document=document,
        page=page,
        columns=metadata_columns(page.rows),
        has_hidden=len(visible) < len(series),
        shows_search=shows_search and len(visible) == len(series),
        trouble=trouble,
        used_by=_templates_with(document.library, name),
    )


@routes.add("GET POST", "/dds/blocks/{name}/edit", Role.USER)
def edit_block(visit: Visit, name: str) -> Response:
    document = _EDITOR.controlled(visit, name)
    try:
        spec = document.library.block(name).spec
        is_hidden = _names_hidden_series(
            visit, spec, Sources(document.library).catalog(spec.source)
        )
    except DdsError:
        # It must be possible to mend a block that is broken, or to move it off a dead source.
        is_author = document.author == visit.account.email
        is_hidden = not (is_author or visit.account.is_cleared_for(Confidentiality.CONFIDENTIAL))
    if is_hidden:
        raise Refused(
            "This block may name series above your clearance. Ask an admin who is cleared for "
            "them to change it, or save a new block from the catalogue."
        )
    return _EDITOR.edit(visit, name)


@routes.add("POST", "/dds/blocks/{name}/delete", Role.USER)
def delete_block(visit: Visit, name: str) -> Response:
    document = _EDITOR.controlled(visit, name)
    users = _templates_with(document.library, name)
    return _EDITOR.delete_unused(visit, document, users, "templates")


def _check(visit: Visit, document: Document, spec: BlockSpec) -> None:
    document.library.block(document.name, spec)
    try:
        series = _matches(document.library, spec)
    except DdsError as error:
        document.refuse("source", f"It cannot be read. {source_trouble(visit, error)}")
    cleared = [visit.account.is_cleared_for(one.confidentiality) for one in series]
    if not any(cleared):
        raise FormErrors({"": "This search matches no series, so every export of it would fail."})
    if not all(cleared):
        reason = "This search also matches series above your clearance."
        raise FormErrors({"": f"{reason} Narrow it, or name the points."})


def _names_hidden_series(visit: Visit, spec: BlockSpec, catalog: Sequence[Series]) -> bool:
    """Whether the block spells out something that only series above the user's clearance have."""
    visible: set[str] = set()
    hidden: set[str] = set()
    for one in catalog:
        words = visible if visit.account.is_cleared_for(one.confidentiality) else hidden
        words.update((one.point, one.variety, one.name, *one.metadata.values()))
    written = {*spec.points, *spec.varieties, *spec.labels, *spec.text.split()}
    return not (hidden - visible).isdisjoint(written.union(*spec.where.values()))


def _matches(library: Library, spec: BlockSpec) -> Sequence[Series]:
    return Sources(library).search(spec, spec.source)


def _templates_with(library: Library, block: str) -> list[str]:
    users = []
    for name in library.templates.names:
        with suppress(InvalidConfig):
            if block in library.templates.get(name).blocks:
                users.append(name)
    return users


def _choices(document: Document, values: Mapping[str, str]) -> dict[str, Any]:
    return {"sources": {name: name for name in document.library.sources.names}}


_EDITOR = Editor(BLOCK, "block", _check, _choices)
