"""Export jobs: the list, one job, and its buttons."""

from collections.abc import Mapping
from contextlib import suppress

from starlette.responses import Response

from dds_pipelines.core.calendars import Calendar, Window
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.exports import ExportJob, set_active
from dds_pipelines.runs.flow import Level
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.forms.document import Document
from dds_pipelines.web.pages.job_form import EDITOR, JOB
from dds_pipelines.web.toolkit.errors import FormErrors
from dds_pipelines.web.toolkit.ownership import dagster_link, export_job
from dds_pipelines.web.toolkit.paging import matches, page_of
from dds_pipelines.web.toolkit.ranges import range_values, read_range
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.starting import start_export
from dds_pipelines.web.widgets.strips import strip_of

routes = Routes()

_RUNS_SHOWN = 20


@routes.add("GET", "/dds/jobs", Role.USER)
def job_list(context: RequestContext) -> Response:
    """List the export jobs."""
    search, only_mine = context.query.get("q", ""), bool(context.query.get("mine"))
    jobs = [
        job
        for job in context.project.jobs
        if isinstance(job, ExportJob)
        and (job.spec.author == context.account.email or not only_mine)
        and matches(search, job.name, job.spec.description, job.spec.author, job.spec.template)
    ]
    broken = [
        job for job in context.project.broken if job.flow == "export" and matches(search, job.name)
    ]
    page = page_of(context, jobs)
    latest = context.ledger.latest_finished([(job.flow, job.id) for job in page.rows])
    return context.page(
        "jobs",
        page=page,
        broken=broken if page.number == 1 else [],
        latest={run.job: run for run in latest},
        search=search,
        only_mine=only_mine,
    )


@routes.add("GET", "/dds/jobs/{name}", Role.USER)
def job_detail(context: RequestContext, name: str) -> Response:
    """Show an export job, or the problems of its config."""
    try:
        return _detail(context, export_job(context, name))
    except InvalidConfig as error:
        may_edit = context.account.controls(Document(context, JOB, name).author)
        values = {"name": name, "flow": "export", "may_edit": may_edit}
        return context.page("broken_job", problems=error.problems, **values)


@routes.add("POST", "/dds/jobs/{name}/run", Role.USER)
def run_job(context: RequestContext, name: str) -> Response:
    """Request an export of the range in the form."""
    job = export_job(context, name)
    context.account.require_control(job.spec.author)
    values = {side: context.field(side) for side in ("from", "to")}
    try:
        window = read_range(values, job.zone)
    except FormErrors as error:
        return _detail(context, job, values, error.errors)
    return context.redirect(link("runs", start_export(context, job, [window])[0].id))


@routes.add("POST", "/dds/jobs/{name}/activate", Role.USER)
def activate_job(context: RequestContext, name: str) -> Response:
    """Switch an export job on."""
    return _switch(context, name, active=True)


@routes.add("POST", "/dds/jobs/{name}/deactivate", Role.USER)
def deactivate_job(context: RequestContext, name: str) -> Response:
    """Switch an export job off."""
    return _switch(context, name, active=False)


@routes.add("POST", "/dds/jobs/{name}/delete", Role.USER)
def delete_job(context: RequestContext, name: str) -> Response:
    """Delete an export job's file."""
    document = EDITOR.controlled(context, name)
    job_id = name
    with suppress(InvalidConfig):
        # Otherwise a later job of this name would catch up on all the windows in between.
        set_active(document.project_folder, name, False, context.now)
        job_id = document.folder.get(name).id or name
    document.delete()
    unfinished = context.ledger.unfinished("export", job_id)
    context.ledger.cancel_all([run.id for run in unfinished], context.now)
    return context.redirect(link("jobs"), f"{name} is deleted. Its runs and files are kept.")


def _switch(context: RequestContext, name: str, active: bool) -> Response:
    job = export_job(context, name)
    context.account.require_control(job.spec.author)
    if active and job.spec.draft:
        raise UsageError(f"{name} is a draft. Edit it, and untick Draft first.")
    set_active(context.site.project_folder, name, active, context.now)
    context.audit("activate" if active else "deactivate", f"export {name}")
    return context.back(link("jobs", name), f"{name} is {'active' if active else 'inactive'}.")


def _detail(
    context: RequestContext,
    job: ExportJob,
    values: Mapping[str, str] | None = None,
    errors: Mapping[str, str] | None = None,
) -> Response:
    return context.page(
        "job",
        400 if errors else 200,
        job=job,
        may_control=context.account.controls(job.spec.author),
        cells=strip_of(job, context.ledger, context.now),
        concerns=[c for c in job.concerns(context.ledger, context.now) if c.level >= Level.WARNING],
        runs=context.ledger.history(job.flow, job.id, _RUNS_SHOWN),
        in_dagster=dagster_link(job),
        values=values or range_values(_usual_range(context, job), job.zone),
        errors=errors or {},
    )


def _usual_range(context: RequestContext, job: ExportJob) -> Window:
    return (job.calendar if job.is_periodic else Calendar("daily", job.zone)).last_full(context.now)
