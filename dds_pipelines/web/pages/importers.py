"""An importer's inbox, and the buttons that let it go on."""

from starlette.responses import Response

from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.importers import Inbox, importer_names, importer_status, inbox_state, unlock
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.ownership import dagster_link, find_job
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_RUNS_SHOWN = 20


@routes.add("GET", "/dds/importers/{name}", Role.ADMIN)
def importer_detail(context: RequestContext, name: str) -> Response:
    """Show an importer's status, its inbox and its latest runs."""
    _require_importer(context, name)
    try:
        importer, problems = find_job(context, "importer", name), []
    except InvalidConfig as error:
        importer, problems = None, list(map(str, error.problems))
    job_id = importer.id if importer else name
    imported = context.ledger.find("importer", job_id, state="success", newest=1)
    return context.page(
        "importer",
        name=name,
        job_id=job_id,
        description=importer and importer.layout.description,
        problems=problems,
        status=importer_status(context.site.project_folder, name, context.now),
        inbox=inbox_state(context.site.project_folder, name),
        latest=next(iter(imported), None),
        runs=context.ledger.history("importer", job_id, _RUNS_SHOWN),
        in_dagster=importer and dagster_link(importer),
    )


@routes.add("POST", "/dds/importers/{name}/unlock", Role.ADMIN)
def unlock_inbox(context: RequestContext, name: str) -> Response:
    """Unlock the inbox, and reject or accept the delivery that the form names."""
    _require_importer(context, name)
    inbox = Inbox(context.site.project_folder, name)
    # Not trimmed: a file's name may end in a space.
    written = (str(context.form.get(key, "")) for key in ("reject", "accept_shrink"))
    reject, accept = (inbox.named(delivery) if delivery else None for delivery in written)
    shown = str(context.form.get("checksum", ""))
    done = unlock(inbox, reject=reject, accept=accept, shown_checksum=shown)
    context.audit("unlock", f"importer {name}", done)
    return context.back(link("importers", name), done)


def _require_importer(context: RequestContext, name: str) -> None:
    if name not in importer_names(context.site.project_folder):
        raise NotFound(f'There is no importer "{name}".')
