"""The health view, with every job, worst first, and the check of config and connections."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.responses import Response

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, Problem, describe
from dds_pipelines.core.waiting import in_background
from dds_pipelines.exports import Catalogs, ConfigLoader, ExportJob
from dds_pipelines.gateways import Gateway
from dds_pipelines.health.rules import JobHealth, assess
from dds_pipelines.importers import inbox_state
from dds_pipelines.operations.check import check_project
from dds_pipelines.runs.flow import Level
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.pages.gateways import glances
from dds_pipelines.web.toolkit.concerns import concerns_of
from dds_pipelines.web.toolkit.paging import matches, page_of
from dds_pipelines.web.toolkit.recent import Recent
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.strips import strip_of

routes = Routes()

_JOBS_PER_PAGE = 50
_CHECK_WAIT_SECONDS = 3
# The check that is under way, which all who ask meanwhile share.
_checks: Recent[Future[list[Problem]]] = Recent(seconds=300)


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
        and matches(filters["q"], job.flow, job.name, job.author)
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
    picture: dict[str, Any] = {"concerns": concerns_of(context, health)}
    # What cannot be read is among the job's concerns already.
    with suppress(DdsError, OSError):
        if isinstance(job, ExportJob):
            picture["cells"] = strip_of(job, context.ledger, context.now)
        elif isinstance(job, Gateway):
            picture |= grids.get(job.name, {})
        elif health.flow == "importer" and account.is_admin:
            picture["inbox"] = inbox_state(context.project.project_folder, health.name)
    return picture


@routes.add("GET", "/dds/check", Role.ADMIN)
def check_view(context: RequestContext) -> Response:
    """Show what `dds check` finds. The page asks again until a slow check has ended."""
    site = context.site
    check = _checks.get_or_add(
        site.root, lambda: in_background(lambda: check_project(site.project_folder))
    )
    if not wait([check], _CHECK_WAIT_SECONDS).done:
        return context.page("check", problems=None)
    _checks.forget(site.root)
    catalogs = Catalogs(ConfigLoader(site.project_folder))
    return context.page("check", problems=[_readable(context, catalogs, p) for p in check.result()])


def _readable(context: RequestContext, catalogs: Catalogs, problem: Problem) -> Problem:
    """What a source or its series give rise to may quote anything in that source."""
    file = Path(problem.file)
    may_quote = file.parent.name in ("sources", "blocks", "exports")
    is_public = problem in context.project.problems and problem.public == problem
    if not may_quote or is_public or context.account.is_cleared_for(max(Confidentiality)):
        return problem
    is_source = file.parent.name == "sources"
    names = [file.stem] if is_source else ConfigLoader(context.site.project_folder).sources.names
    try:
        if context.account.is_cleared_for(catalogs.of_sources(names)):
            return problem
    except DdsError as error:
        if is_source and not error.shows_data:
            return Problem(problem.file, "", describe(error))
    remedy = "An admin who is cleared for everything can read it here."
    return replace(problem.public, message="It has a problem that may quote data", remedy=remedy)
