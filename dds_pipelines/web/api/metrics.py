"""/system/metrics, for Prometheus. Without a token it says no more than /system/health."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from dds_pipelines.health.rules import Health, JobHealth, assess
from dds_pipelines.runs.flow import Level
from dds_pipelines.runs.model import State
from dds_pipelines.web.access.gate import has_token, identify
from dds_pipelines.web.toolkit.rendering import HEADERS
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes

routes = Routes()

_OF_JOBS = {
    "unfinished_runs": "The job's runs that are waiting or running.",
    "latest_run_success": "Whether the job's latest finished run succeeded.",
    "latest_run_end_timestamp_seconds": "When that run ended.",
    "latest_run_duration_seconds": "How long it took, from its first attempt on.",
}


@routes.add("GET", "/system/metrics", None)
def system_metrics(context: RequestContext) -> Response:
    """Answer with the states of the platform and its flagged jobs, or with a token of all jobs."""
    health = assess(context.project, context.now)
    # While the database is down no token can be checked, and that is when metrics matter most.
    is_detailed = has_token(context.request) and health.database_up
    if is_detailed and not identify(context.site, context.request):
        return PlainTextResponse("This token is not valid.\n", 401, HEADERS)
    text = generate_latest(_Metrics(health, is_detailed))
    return Response(text, headers=HEADERS, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class _Metrics(Collector):
    health: Health
    is_detailed: bool

    def collect(self) -> Iterator[Metric]:
        health = self.health
        yield Gauge("dds_healthy", "Whether /system/health answers 200.", health.is_healthy)
        yield Gauge("dds_database_up", "Whether the database answers.", health.database_up)
        yield Gauge("dds_daemon_up", "Whether due work is being started.", health.daemon_up)
        labels = ["flow", "name"]
        states = Gauge("dds_job_state", "1 for the job's state.", labels=[*labels, "state"])
        gauges = {n: Gauge(f"dds_job_{n}", text, labels=labels) for n, text in _OF_JOBS.items()}
        for job in (job for job in health.jobs if job.flagged or self.is_detailed):
            for level in Level:
                states.add_metric([job.flow, job.name, level.name.lower()], job.level is level)
            for name, value in _figures(job):
                gauges[name].add_metric([job.flow, job.name], value)
        yield states
        yield from gauges.values() if self.is_detailed else ()


def _figures(job: JobHealth) -> Iterator[tuple[str, float]]:
    yield "unfinished_runs", len(job.unfinished)
    if (run := job.latest) and (end := run.finished_at):
        yield "latest_run_success", run.state is State.SUCCESS
        yield "latest_run_end_timestamp_seconds", end.timestamp()
        yield "latest_run_duration_seconds", (end - (run.started_at or end)).total_seconds()
