"""The sensor and the job that read incomplete windows again.

A check publishes nothing, so it is no run in the ledger. The revisions that it claims are.
"""

from datetime import datetime

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.execution import dagster_worker
from dds_pipelines.exports import ExportJob, jobs_due, take_watched
from dds_pipelines.orchestration.internals import not_in_previews
from dds_pipelines.project import Project, current_project
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import prefixed
from dds_pipelines.runs.ledger import Ledger

LATE_DATA_JOB = "dds_late_data"
_ENDED = {dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED}


def late_data_definitions(project_folder: ProjectFolder) -> dg.Definitions:
    """The sensor `dds_late_data` and the job that it starts."""
    root, name = project_folder.root, prefixed(project_folder, LATE_DATA_JOB)

    @dg.op(name=f"{name}__check")
    def check(context: dg.OpExecutionContext) -> None:
        project = current_project(root)
        with dagster_worker(context, project.project_folder) as worker:
            claim_revisions(project, worker.ledger, worker.clock())

    @dg.job(name=name)
    def check_job() -> None:
        """Reads incomplete export windows again, and asks for revisions where values arrived."""
        check()

    @dg.sensor(
        name=name,
        job=check_job,
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    @not_in_previews
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Starts a check for late data when an incomplete export window is due for one."""
        project = current_project(root)
        with project.project_folder.connect() as connection:
            if not _jobs_due(project, Ledger(connection), utc_now()):
                return dg.SkipReason("Nothing is due.")
        # One check at a time, so that a dead source holds one slot at most.
        latest = context.instance.get_runs(dg.RunsFilter(job_name=name), limit=1)
        if latest and latest[0].status not in _ENDED:
            return dg.SkipReason("A check is under way.")
        return dg.RunRequest()

    return dg.Definitions(jobs=[check_job], sensors=[sensor])


def claim_revisions(project: Project, ledger: Ledger, now: datetime) -> None:
    """Read the due incomplete windows again, and claim a revision where values have arrived."""
    from dds_pipelines.exports import prepare_arrow

    prepare_arrow()
    from dds_pipelines.exports import Unwatched, revise

    for job in _jobs_due(project, ledger, now):
        lacking = take_watched(ledger.connection, job.id, now, only_due=True)
        if revise(job, ledger, Unwatched(), now, lacking=lacking)[0]:
            launches.wake_daemon(ledger)


def _jobs_due(project: Project, ledger: Ledger, now: datetime) -> list[ExportJob]:
    """Only jobs that run by themselves: active, periodic and not paused."""
    paused = {job for flow, job, _ in launches.pauses(ledger) if flow == "export"}
    due = jobs_due(ledger.connection, now) - paused
    exports = (job for job in project.jobs if isinstance(job, ExportJob))
    return [job for job in exports if job.id in due and job.schedules]
