"""Finding a job, whose it is, and where Dagster shows it."""

from typing import Any

from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports import ExportJob
from dds_pipelines.runs.dagster_names import LOCATION, dagster_name, slug
from dds_pipelines.runs.flow import Job
from dds_pipelines.web.toolkit.errors import NotFound
from dds_pipelines.web.toolkit.request_context import RequestContext


def author_of(job: Job | None) -> str | None:
    """The job's author. Gateways and importers have none, which leaves them to the admins."""
    return job.spec.author if isinstance(job, ExportJob) else None


def find_job(context: RequestContext, flow: str, name: str) -> Any:
    """The job of that flow and name. Raises NotFound, or InvalidConfig if its files are broken."""
    try:
        return context.project.job(flow, name)
    except UsageError as error:
        raise NotFound(str(error)) from None


def export_job(context: RequestContext, name: str) -> ExportJob:
    """The export job of that name. Raises NotFound if there is none."""
    job: ExportJob = find_job(context, "export", name)
    return job


def dagster_link(job: Job) -> str:
    """The path of the job's page in Dagster's UI."""
    if job.flow == "export":
        return f"/assets/exports/{slug(job.name)}"
    return f"/locations/{LOCATION}/jobs/{dagster_name(job)}"
