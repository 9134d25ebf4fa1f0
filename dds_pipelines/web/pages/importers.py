"""An importer's inbox, and the buttons that let it go on."""

from starlette.responses import Response

from dds_pipelines.core.errors import InvalidConfig
from dds_pipelines.importers.config.loader import importer_names
from dds_pipelines.importers.delivery.inbox import Inbox
from dds_pipelines.importers.status import importer_status, inbox_state, unlock
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.ownership import dagster_link, find_job
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import Visit
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_RUNS_SHOWN = 20


@routes.add("GET", "/dds/importers/{name}", Role.ADMIN)
def importer_detail(visit: Visit, name: str) -> Response:
    _require_importer(visit, name)
    try:
        importer, problems = find_job(visit, "importer", name), []
    except InvalidConfig as error:
        importer, problems = None, list(map(str, error.problems))
    job_id = importer.id if importer else name
    imported = visit.ledger.find("importer", job_id, state="success", newest=1)
    return visit.page(
        "importer",
        name=name,
        job_id=job_id,
        description=importer and importer.layout.description,
        problems=problems,
        status=importer_status(visit.site.home, name, visit.now),
        inbox=inbox_state(visit.site.home, name),
        latest=next(iter(imported), None),
        runs=visit.ledger.history("importer", job_id, _RUNS_SHOWN),
        in_dagster=importer and dagster_link(importer),
    )


@routes.add("POST", "/dds/importers/{name}/unlock", Role.ADMIN)
def unlock_inbox(visit: Visit, name: str) -> Response:
    _require_importer(visit, name)
    inbox = Inbox(visit.site.home, name)
    # Not trimmed: a file's name may end in a space.
    written = (str(visit.form.get(key, "")) for key in ("reject", "accept_shrink"))
    reject, accept = (inbox.named(delivery) if delivery else None for delivery in written)
    shown = str(visit.form.get("checksum", ""))
    done = unlock(inbox, reject=reject, accept=accept, shown_checksum=shown)
    visit.audit("unlock", f"importer {name}", done)
    return visit.back(link("importers", name), done)


def _require_importer(visit: Visit, name: str) -> None:
    if name not in importer_names(visit.site.home):
        raise NotFound(f'There is no importer "{name}".')
