"""Templates: the blocks that a job exports together."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from dds_pipelines.config.folder import ConfigFolder
from dds_pipelines.core.errors import DdsError, InvalidConfig, UsageError
from dds_pipelines.exports.config.loader import Library
from dds_pipelines.exports.config.spec import TemplateSpec
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.web.access.model import Role, spoken
from dds_pipelines.web.forms import fields
from dds_pipelines.web.forms.document import Document, Kind
from dds_pipelines.web.forms.editor import Editor
from dds_pipelines.web.toolkit.errors import page_text
from dds_pipelines.web.toolkit.paging import matches
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.series import highest_level, source_trouble

routes = Routes()

TEMPLATE = Kind(
    "template",
    lambda library: library.templates,
    {"description": fields.LINE, "author": fields.LINE, "blocks": fields.LIST},
)


@routes.add("GET", "/dds/templates", Role.USER)
def template_list(visit: Visit) -> Response:
    library, search = Library(visit.site.home), visit.query.get("q", "")
    return visit.page(
        "templates",
        templates=_specs(library.templates, search),
        blocks=_specs(library.blocks, search),
        search=search,
    )


@routes.add("GET POST", "/dds/new/template", Role.USER)
def new_template(visit: Visit) -> Response:
    return _EDITOR.create(visit, {"blocks": fields.LIST.show(visit.query.getlist("block"))})


@routes.add("GET", "/dds/templates/{name}", Role.USER)
def template_detail(visit: Visit, name: str) -> Response:
    document, blocks, trouble = Document(visit, TEMPLATE, name), [], ""
    try:
        blocks = document.library.template(name)
    except InvalidConfig as error:
        trouble = page_text(error)
    return visit.page(
        "template",
        document=document,
        blocks={block.name: block.spec for block in blocks},
        trouble=trouble,
        used_by=_jobs_with(visit, document.library, name),
    )


@routes.add("GET POST", "/dds/templates/{name}/edit", Role.USER)
def edit_template(visit: Visit, name: str) -> Response:
    return _EDITOR.edit(visit, name)


@routes.add("POST", "/dds/templates/{name}/delete", Role.USER)
def delete_template(visit: Visit, name: str) -> Response:
    document = _EDITOR.controlled(visit, name)
    users = _jobs_with(visit, document.library, name)
    return _EDITOR.delete_unused(visit, document, users, "jobs")


def _check(visit: Visit, document: Document, spec: TemplateSpec) -> None:
    blocks = document.library.template(document.name, spec)
    try:
        level = highest_level(document.library, blocks)
    except DdsError as error:
        document.refuse("blocks", f"A source cannot be read. {source_trouble(visit, error)}")
    if not visit.account.is_cleared_for(level):
        document.refuse("blocks", f"They hold {spoken(level)} data, above your clearance")


def _specs(folder: ConfigFolder[Any], search: str = "") -> dict[str, Any]:
    """None for a broken file."""
    specs: dict[str, Any] = dict.fromkeys(folder.names)
    for name in specs:
        with suppress(InvalidConfig):
            specs[name] = folder.get(name)
    return {
        name: spec
        for name, spec in specs.items()
        if matches(search, name, spec and spec.description, spec and spec.author)
    }


def _jobs_with(visit: Visit, library: Library, template: str) -> list[str]:
    specs = {job.name: job.spec for job in visit.project.jobs if isinstance(job, ExportJob)}
    for job in visit.project.broken:
        # Its own file may be whole, and a block or a source at fault.
        with suppress(InvalidConfig, UsageError):
            if job.flow == "export":
                specs[job.name] = library.exports.get(job.name)
    return sorted(name for name, spec in specs.items() if spec.template == template)


def _choices(document: Document, values: Mapping[str, str]) -> dict[str, Any]:
    blocks, chosen = _specs(document.library.blocks), fields.split_list(values["blocks"])
    # The chosen ones keep their order, which decides between labels.
    ordered = {name: blocks[name] for name in (*chosen, *blocks) if name in blocks}
    return {"chosen": chosen, "blocks": ordered}


def _submitted(visit: Visit, document: Document) -> dict[str, str]:
    return document.submitted() | {"blocks": fields.LIST.show(visit.fields("blocks"))}


_EDITOR = Editor(TEMPLATE, "template", _check, _choices, _submitted)
