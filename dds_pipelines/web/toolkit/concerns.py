"""A job's concerns as one account sees them, on the health view and on the job's own page."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from dds_pipelines.health.rules import JobHealth, assess_job
from dds_pipelines.runs.clearance import Disclosure
from dds_pipelines.runs.flow import Concern, Level
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.run_access import download_check

_MOST_SHOWN, _RUNS_SHOWN = 5, 20


def health_of(context: RequestContext, flow: str, name: str) -> dict[str, Any]:
    """What `concerns.html` needs on the page of one job."""
    health = assess_job(context.project, context.ledger, context.now, flow, name)
    job = next(iter(health.jobs), None) or JobHealth(flow, name, None, False, ())
    return {"platform": health.concerns, "job": job, "concerns": concerns_of(context, job)}


def broken_page(context: RequestContext, flow: str, name: str, may_edit: bool = False) -> Response:
    """The page of a job whose config is broken: its problems, and the runs that it has had."""
    job = next(job for job in context.project.broken if (job.flow, job.name) == (flow, name))
    runs = context.ledger.history(flow, job.id, _RUNS_SHOWN)
    values = {"job": job, "may_edit": may_edit, "is_offered": download_check(context)}
    return context.page("broken_job", runs=runs, **values)


def concerns_of(context: RequestContext, job: JobHealth) -> list[Concern]:
    """The concerns that are worth showing. Each says what this account may read, and once."""
    shown = list(_without_repeats(job))[:_MOST_SHOWN]
    disclosed = [_disclosed(context, job, concern) for concern in shown]
    reasons = "\n".join(concern.reason for concern in disclosed)
    return [replace(one, detail="") if one.detail in reasons else one for one in disclosed]


def _without_repeats(job: JobHealth) -> Iterator[Concern]:
    """Leave out concerns that only repeat the badge or another concern."""
    told: set[int] = set()
    for concern in job.concerns:
        is_repeat = concern.run_ids and told.issuperset(concern.run_ids)
        if concern.level is not Level.INACTIVE and not is_repeat:
            yield concern
        told.update(concern.run_ids)


def _disclosed(context: RequestContext, job: JobHealth, concern: Concern) -> Concern:
    """With the error that the reason withholds, as far as that can be granted without a source."""
    if concern.detail or not concern.run_ids:
        return concern if context.account.is_admin else replace(concern, detail="")
    for run in context.ledger.find(ids=concern.run_ids[-1:]):
        shown = Disclosure(run, context.account.audience(job.author, *run.notify), None).error
        if shown and run.public_error and shown != run.public_error:
            reason = concern.reason.replace(run.public_error, shown)
            return replace(concern, reason=reason, detail=shown)
    return concern
