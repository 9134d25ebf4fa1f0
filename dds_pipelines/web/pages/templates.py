"""Templates: the blocks that a job exports together."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from dds_pipelines.config.folder import ConfigFolder
from dds_pipelines.core.errors import DdsError, InvalidConfig
from dds_pipelines.exports import ConfigLoader, TemplateSpec
from dds_pipelines.web.access.model import Role, spoken
from dds_pipelines.web.forms import fields
from dds_pipelines.web.forms.document import Document, Kind, users_of
from dds_pipelines.web.forms.editor import Editor
from dds_pipelines.web.toolkit.errors import page_text
from dds_pipelines.web.toolkit.paging import matches
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.series import highest_level, source_trouble

routes = Routes()

TEMPLATE = Kind(
    "template",
    lambda loader: loader.templates,
    {"description": fields.LINE, "author": fields.LINE, "blocks": fields.LIST},
)


@routes.add("GET", "/dds/templates", Role.USER)
def template_list(context: RequestContext) -> Response:
    """List the templates and blocks."""
    loader, search = ConfigLoader(context.site.project_folder), context.query.get("q", "")
    return context.page(
        "templates",
        templates=_specs(loader.templates, search),
        blocks=_specs(loader.blocks, search),
        search=search,
    )


@routes.add("GET POST", "/dds/new/template", Role.USER)
def new_template(context: RequestContext) -> Response:
    """Show or save the form for a new template."""
    return _EDITOR.create(context, {"blocks": fields.LIST.show(context.query.getlist("block"))})


@routes.add("GET", "/dds/templates/{name}", Role.USER)
def template_detail(context: RequestContext, name: str) -> Response:
    """Show a template and its blocks."""
    document, blocks, trouble = Document(context, TEMPLATE, name), [], ""
    try:
        blocks = document.loader.template(name)
    except InvalidConfig as error:
        trouble = page_text(error)
    return context.page(
        "template",
        document=document,
        blocks={block.name: block.spec for block in blocks},
        trouble=trouble,
        used_by=_jobs_with(document.loader, name),
    )


@routes.add("GET POST", "/dds/templates/{name}/edit", Role.USER)
def edit_template(context: RequestContext, name: str) -> Response:
    """Show or save the form for a template."""
    return _EDITOR.edit(context, name)


@routes.add("POST", "/dds/templates/{name}/delete", Role.USER)
def delete_template(context: RequestContext, name: str) -> Response:
    """Delete a template, unless a job uses it."""
    document = _EDITOR.controlled(context, name)
    users = _jobs_with(document.loader, name)
    return _EDITOR.delete_unused(context, document, users, "jobs")


def _check(context: RequestContext, document: Document, spec: TemplateSpec) -> None:
    blocks = document.loader.template(document.name, spec)
    try:
        level = highest_level(document.loader, blocks)
    except DdsError as error:
        document.refuse("blocks", f"A source cannot be read. {source_trouble(context, error)}")
    if not context.account.is_cleared_for(level):
        document.refuse("blocks", f"They hold {spoken(level)} data, above your clearance")


def _specs(folder: ConfigFolder[Any], search: str = "") -> dict[str, Any]:
    """Return the folder's specs that match the search, with None for a broken file."""
    specs: dict[str, Any] = dict.fromkeys(folder.names)
    for name in specs:
        with suppress(InvalidConfig):
            specs[name] = folder.get(name)
    return {
        name: spec
        for name, spec in specs.items()
        if matches(search, name, spec and spec.description, spec and spec.author)
    }


def _jobs_with(loader: ConfigLoader, template: str) -> list[str]:
    return users_of(loader.exports, template, lambda job: job.template == template)


def _choices(document: Document, values: Mapping[str, str]) -> dict[str, Any]:
    blocks, chosen = _specs(document.loader.blocks), fields.split_list(values["blocks"])
    # The chosen ones keep their order, which decides between labels.
    ordered = {name: blocks[name] for name in (*chosen, *blocks) if name in blocks}
    return {"chosen": chosen, "blocks": ordered}


def _submitted(context: RequestContext, document: Document) -> dict[str, str]:
    return document.submitted() | {"blocks": fields.LIST.show(context.fields("blocks"))}


_EDITOR = Editor(TEMPLATE, "template", _check, _choices, _submitted)
