"""Export jobs: the list, one job, and its buttons."""

from collections.abc import Mapping
from contextlib import suppress

from starlette.responses import Response

from dds_pipelines.core.calendars import Calendar, Window
from dds_pipelines.core.errors import InvalidConfig, UsageError
from dds_pipelines.exports import ExportJob, backfill_windows, set_active
from dds_pipelines.web.access.model import Role
from dds_pipelines.web.forms.document import Document
from dds_pipelines.web.pages.job_form import EDITOR, JOB
from dds_pipelines.web.toolkit.concerns import broken_page, health_of
from dds_pipelines.web.toolkit.errors import FormErrors
from dds_pipelines.web.toolkit.ownership import dagster_link, export_job
from dds_pipelines.web.toolkit.paging import matches, page_of
from dds_pipelines.web.toolkit.ranges import range_values, read_range
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.toolkit.run_access import download_check
from dds_pipelines.web.toolkit.starting import start_export, started_notice
from dds_pipelines.web.widgets.strips import strip_of

routes = Routes()

_RUNS_SHOWN = 20
_FIELDS = ("from", "to", "replace")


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
    except InvalidConfig:
        may_edit = context.account.controls(Document(context, JOB, name).author)
        return broken_page(context, "export", name, may_edit)


@routes.add("POST", "/dds/jobs/{name}/run", Role.USER)
def run_job(context: RequestContext, name: str) -> Response:
    """Request an export of the range in the form, as one run or as a backfill of its windows."""
    job = export_job(context, name)
    context.account.require_control(job.spec.author)
    values = {name: context.field(name) for name in _FIELDS}
    replace, mode = bool(values["replace"]), context.field("backfill")
    try:
        window = read_range(values, job.zone)
        if not mode:
            [run] = start_export(context, job, [window], replace=replace)
            return context.redirect(link("runs", run.id))
        windows = backfill_windows(job, window, context.now)
        runs = start_export(
            context, job, windows, "backfill", only_missing=mode == "missing", replace=replace
        )
    except FormErrors as error:
        return _detail(context, job, values, error.errors)
    except UsageError as error:
        return _detail(context, job, values, {"": str(error)})
    notice = started_notice(runs) if runs else "All windows of that range are exported already."
    return context.redirect(link("jobs", name), notice)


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
    # A link from a concern or an error fills the form in.
    linked = {name: context.query[name] for name in _FIELDS if name in context.query}
    return context.page(
        "job",
        400 if errors else 200,
        job=job,
        may_control=context.account.controls(job.spec.author),
        cells=strip_of(job, context.ledger, context.now),
        zone=job.zone,
        health=health_of(context, job.flow, job.name),
        is_offered=download_check(context),
        runs=context.ledger.history(job.flow, job.id, _RUNS_SHOWN),
        in_dagster=dagster_link(job),
        values=values or range_values(_usual_range(context, job), job.zone) | linked,
        errors=errors or {},
    )


def _usual_range(context: RequestContext, job: ExportJob) -> Window:
    return (job.calendar if job.is_periodic else Calendar("daily", job.zone)).last_full(context.now)
