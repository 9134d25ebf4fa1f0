"""The health view: every export, gateway and importer, worst first."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from dds_pipelines.core.errors import DdsError
from dds_pipelines.exports import ExportJob
from dds_pipelines.gateways import Gateway
from dds_pipelines.health.rules import JobHealth, assess
from dds_pipelines.importers import inbox_state
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.pages.gateways import glances
from dds_pipelines.web.toolkit.ownership import author_of
from dds_pipelines.web.toolkit.paging import matches, page_of
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.strips import strip_of

routes = Routes()

_JOBS_PER_PAGE = 50


@routes.add("GET", "/dds/", Role.USER)
def health_view(context: RequestContext) -> Response:
    """Show the health of all jobs, worst first."""
    health = assess(context.project, context.now)
    filters = {name: context.query.get(name, "") for name in ("state", "q")}
    # Among equals the few gateways and importers come first, or hundreds of exports bury them.
    jobs = sorted(health.jobs, key=lambda job: (-job.level, job.flow == "export"))
    chosen = [
        job
        for job in jobs
        if filters["state"] in ("", job.level.name.lower())
        and matches(filters["q"], job.flow, job.name, author_of(job.job))
    ]
    page = page_of(context, chosen, _JOBS_PER_PAGE)
    gateways = [job.job for job in page.rows if isinstance(job.job, Gateway)]
    grids = glances(gateways if context.account.is_admin else [])
    return context.page(
        "health",
        health=health,
        counts=Counter(job.level.name.lower() for job in jobs),
        in_trouble=sum(job.level >= Level.OVERDUE for job in jobs),
        filters=filters,
        page=page,
        rows=[(job, _picture(context, job, grids)) for job in page.rows],
    )


def _picture(
    context: RequestContext, health: JobHealth, grids: Mapping[str, Any]
) -> dict[str, Any]:
    job, account = health.job, context.account
    picture: dict[str, Any] = {"may_control": account.controls(author_of(job))}
    picture["concerns"] = list(_worth_showing(health.concerns))
    # What cannot be read is among the job's concerns already.
    with suppress(DdsError, OSError):
        if isinstance(job, ExportJob):
            picture["cells"] = strip_of(job, context.ledger, context.now)
        elif isinstance(job, Gateway):
            picture |= grids.get(job.name, {})
        elif health.flow == "importer" and account.is_admin:
            picture["inbox"] = inbox_state(context.project.project_folder, health.name)
    return picture


def _worth_showing(concerns: Sequence[Concern]) -> Iterator[Concern]:
    """Leave out concerns that only repeat the badge or another concern."""
    told: set[int] = set()
    for concern in concerns:
        is_repeat = concern.run_ids and told.issuperset(concern.run_ids)
        if concern.level is not Level.INACTIVE and not is_repeat:
            yield concern
        told.update(concern.run_ids)
