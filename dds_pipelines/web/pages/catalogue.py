"""Searching the series of all sources."""

from collections.abc import Sequence

from starlette.responses import Response

from dds_pipelines.core.errors import DdsError, UsageError
from dds_pipelines.exports import ConfigLoader, Search, Series, Sources, search
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.forms import fields
from dds_pipelines.web.toolkit.paging import page_of
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.series import metadata_columns, source_trouble

routes = Routes()

# A field with more values than this is found by words instead.
_MOST_CHOICES = 60
_WHERE = "where."
_NOTHING_TO_SAVE = "This search matches nothing there, so there is nothing to save."


@routes.add("GET", "/dds/catalogue", Role.USER)
def catalogue(context: RequestContext) -> Response:
    """Show the series that match a search."""
    values = {name: value.strip() for name, value in context.query.items()}
    loader = ConfigLoader(context.site.project_folder)
    names = [name for name in loader.sources.names if values.get("source") in (None, "", name)]
    visible, trouble = _visible_series(context, loader, names)
    wanted = _search(values)
    found = search(visible, wanted)
    page = page_of(context, found)
    found_in, errors = list(dict.fromkeys(series.source for series in found)), {}
    # The button sends the search as it is typed, which need not be the one that was shown.
    if "save" in values:
        chosen = [name for name in found_in if values["save"] in ("", name)]
        if len(chosen) == 1:
            as_block = {name: values.get(name) for name in ("text", "points", "varieties")}
            as_block["where"] = fields.CONDITIONS.show(wanted.where)
            return context.redirect(link("new", "block", source=chosen[0], **as_block))
        errors[""] = "A block searches one source. Choose one." if chosen else _NOTHING_TO_SAVE
    return context.page(
        "catalogue",
        page=page,
        columns=metadata_columns(page.rows),
        sources={"": "All sources"} | {name: name for name in loader.sources.names},
        choices=_choices(visible),
        trouble=trouble,
        found_in=found_in,
        values=values,
        errors=errors,
    )


def _visible_series(
    context: RequestContext, loader: ConfigLoader, names: Sequence[str]
) -> tuple[list[Series], dict[str, str]]:
    visible: list[Series] = []
    trouble = {}
    for name in names:
        try:
            visible += Sources(loader).search(Search(), name, context.account.rights.clearance)
        except DdsError as error:
            trouble[name] = source_trouble(context, error)
    return visible, trouble


def _search(values: dict[str, str]) -> Search:
    try:
        lists = {name: fields.split_list(values.get(name, "")) for name in ("points", "varieties")}
    except ValueError as error:
        raise UsageError(str(error)) from None
    where = {
        name.removeprefix(_WHERE): value
        for name, value in values.items()
        if name.startswith(_WHERE) and name != _WHERE and value
    }
    return Search.model_validate({"text": values.get("text", ""), "where": where, **lists})


def _choices(series: Sequence[Series]) -> dict[str, dict[str, str]]:
    """The metadata fields that can be picked from a list, by their names in the form."""
    seen: dict[str, set[str]] = {}
    for one in series:
        for name, value in one.metadata.items():
            seen.setdefault(name, set()).add(value)
    return {
        _WHERE + name: {"": "Any"} | {value: value for value in sorted(values) if value}
        for name, values in seen.items()
        if 1 < len(values) <= _MOST_CHOICES
    }
