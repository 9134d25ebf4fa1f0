"""Starting runs, from the pages and from the API. The platform picks them up within seconds."""

from collections.abc import Sequence

from dds_pipelines.core.calendars import Window
from dds_pipelines.exports.claims import request_runs
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.runs.model import Run
from dds_pipelines.web.routing import Visit


def start_export(
    visit: Visit, job: ExportJob, windows: Sequence[Window], trigger: str = "adhoc"
) -> list[Run]:
    visit.account.require_control(job.spec.author)
    with visit.connection.transaction():
        runs = request_runs(
            job, visit.ledger, windows, visit.now, trigger=trigger, requested_by=visit.account.email
        )
        span = Window(windows[0].start, windows[-1].end).spelt(job.zone)
        visit.audit("start", f"export {job.name}", f"{_numbers(runs)}: {span}")
    return runs


def started_notice(runs: Sequence[Run]) -> str:
    return f"Requested {_numbers(runs)}." if runs else "There is nothing to start."


def _numbers(runs: Sequence[Run]) -> str:
    return f"run {runs[0].id}" if len(runs) == 1 else f"{len(runs):,} runs"
