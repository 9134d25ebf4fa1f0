"""Judges every job from the ledger. `dds status`, the health view and /system/health show this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeAlias

import psycopg

from dds_pipelines.config.documents import read_document
from dds_pipelines.config.folder import ENDINGS
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import DdsError, InvalidConfig, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.project import BrokenJob, Project, config_models
from dds_pipelines.runs.flow import LONGEST_WAIT, Concern, Job, Level
from dds_pipelines.runs.heartbeats import DAEMON, heartbeats, job_heartbeat, queue_heartbeat
from dds_pipelines.runs.launches import pauses
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State

JobKey: TypeAlias = tuple[str, str]

DAEMON_SILENCE = timedelta(seconds=90)
# How long an attempt may run before it counts as hung, unless its retry policy allows more.
LONGEST_ATTEMPT = timedelta(hours=6)
# How long due work may wait behind other jobs' runs while none of those ends or begins.
LONGEST_STANDSTILL = timedelta(minutes=15)
_MOST_LISTED = 4
_CHECK = "Correct the file; `dds check` lists every problem."


@dataclass(frozen=True)
class JobHealth:
    """The concerns and the recent runs of one job."""

    flow: str
    name: str
    # None if its config is broken.
    job: Job | None
    flagged: bool
    # Worst first.
    concerns: Sequence[Concern]
    latest: Run | None = None
    unfinished: Sequence[Run] = ()

    @property
    def level(self) -> Level:
        return self.concerns[0].level if self.concerns else Level.OK


@dataclass(frozen=True)
class Health:
    """The health of the platform and of all its jobs."""

    database_up: bool
    daemon_up: bool
    # About the platform as a whole, worst first.
    concerns: Sequence[Concern]
    # Worst first.
    jobs: Sequence[JobHealth]

    @property
    def is_healthy(self) -> bool:
        """Whether database and daemon are up, and no flagged job has failed or is overdue."""
        alarming = any(job.flagged and job.level >= Level.OVERDUE for job in self.jobs)
        return self.database_up and self.daemon_up and not alarming


def assess(project: Project, now: datetime) -> Health:
    """Judge the platform and every job. A database that is down is a finding, not an error."""
    try:
        with project.project_folder.connect() as connection:
            ledger = Ledger(connection)
            ledger.recover(now)
            return _Assessment(project, ledger, now).health()
    except (DdsError, psycopg.OperationalError) as error:
        down = Concern(Level.FAILED, describe(error), "Check the database and DDS_DATABASE_URL.")
        broken = _broken_jobs(project, set())
        return Health(False, False, [down, *_file_concerns(project)], broken)


class _Assessment:
    """One judgement of all jobs, which queries the ledger once for all of them."""

    def __init__(self, project: Project, ledger: Ledger, now: datetime) -> None:
        self.project, self.ledger, self.now = project, ledger, now
        self.beats = heartbeats(ledger.connection)
        self.pauses = pauses(ledger)
        self.failed = _by_job(ledger.find(unsettled=True))
        self.unfinished = _by_job(ledger.find(unfinished=True))
        self.queued, self.running = _by_job(ledger.queued()), ledger.running()
        self.is_queue_still = now - (ledger.latest_start() or now) > LONGEST_STANDSTILL
        self.latest = _by_job(ledger.latest_finished([(j.flow, j.id) for j in project.jobs]))

    def health(self) -> Health:
        daemon = self.beats.get(DAEMON)
        daemon_up = daemon is not None and self.now - daemon.at < DAEMON_SILENCE
        concerns = _file_concerns(self.project)
        if not daemon_up:
            reason = "The daemon is not running, so nothing starts by itself."
            step = "Run `dds up`, and leave the sensor dds_dispatch switched on."
            concerns.append(Concern(Level.WARNING, reason, step))
        concerns += [
            Concern(Level.WARNING, beat.problem, "Run `dds check`.")
            for name, beat in self.beats.items()
            if beat.problem and ":" not in name
        ]
        concerns += [
            Concern(Level.WARNING, f"The sensor {name} is stopped in Dagster.", "Start it there.")
            for flow, _, name in sorted(self.pauses)
            if not flow
        ]
        jobs = _broken_jobs(self.project, self._flagged_names())
        jobs += map(self._job, self.project.jobs)
        jobs.sort(key=lambda job: (-job.level, job.flow, job.name))
        return Health(True, daemon_up, concerns, jobs)

    def _flagged_names(self) -> set[JobKey]:
        """Return the jobs with `health_check`. A broken file keeps its last valid flag."""
        connection = self.ledger.connection
        stored = set(connection.execute("SELECT flow, name FROM dds.flagged_jobs"))
        broken = {(job.flow, job.name) for job in self.project.broken}
        flagged = {(job.flow, job.name) for job in self.project.jobs if job.health_check}
        flagged |= stored & broken
        if flagged != stored:
            with connection.transaction():
                connection.execute("DELETE FROM dds.flagged_jobs")
                insert = "INSERT INTO dds.flagged_jobs VALUES (%s, %s) ON CONFLICT DO NOTHING"
                connection.cursor().executemany(insert, flagged)
        return flagged

    def _job(self, job: Job) -> JobHealth:
        key = (job.flow, job.id)
        latest = next(iter(self.latest[key]), None)
        own = self._own_concerns(job)
        explained = {run_id for concern in own for run_id in concern.run_ids}
        failed = [run for run in self.failed[key] if run.id not in explained]
        # An incomplete export has a concern of its own, for as long as that matters.
        is_explained = latest and (latest.id in explained or latest.result.get("incomplete"))
        concerns = [*own, *self._run_concerns(key, failed, None if is_explained else latest)]
        concerns += [
            Concern(Level.WARNING, f"Paused: {name} is stopped in Dagster.", "Start it there.")
            for flow, job_id, name in sorted(self.pauses)
            if (flow, job_id) == key
        ]
        if (beat := self.beats.get(job_heartbeat(*key))) and beat.problem:
            reason = f"It cannot be started: {beat.problem}"
            concerns.append(Concern(Level.FAILED, reason, "Run `dds check`."))
        concerns.sort(key=lambda concern: -concern.level)
        return JobHealth(
            job.flow, job.name, job, job.health_check, concerns, latest, self.unfinished[key]
        )

    def _own_concerns(self, job: Job) -> list[Concern]:
        try:
            return list(job.concerns(self.ledger, self.now))
        except (DdsError, OSError) as error:
            return [Concern(Level.FAILED, describe(error), "Run `dds check`.")]

    def _run_concerns(
        self, key: JobKey, failed: Sequence[Run], latest: Run | None
    ) -> Iterator[Concern]:
        if failed:
            last = failed[-1]
            others = f" {len(failed) - 1} more failed before it." if len(failed) > 1 else ""
            yield Concern(
                Level.FAILED,
                f"{last.title} failed: {last.public_error}{others}",
                f"Run it again, or accept the failure with `dds runs acknowledge {last.id}`.",
                [run.id for run in failed],
            )
        waiting = [run for run in self.unfinished[key] if run.is_waiting]
        yield from self._late(key)
        yield from self._hung(self.unfinished[key])
        if retrying := [run for run in waiting if run.state is State.RETRY]:
            run = retrying[-1]
            reason = f"{run.title}, attempt {run.attempt} failed: {run.public_error}"
            step = f"The next attempt is due at {run.due_at:%Y-%m-%d %H:%M:%S} UTC."
            yield Concern(Level.WARNING, reason, step, [run.id for run in retrying])
        if latest and latest.state is State.SUCCESS and latest.warnings:
            reason = f"{latest.title} succeeded with {counted(len(latest.warnings), 'warning')}."
            step = f"Read them with `dds runs show {latest.id}`."
            yield Concern(Level.WARNING, reason, step, [latest.id])

    def _late(self, key: JobKey) -> Iterator[Concern]:
        """Report due work that has waited too long for its start.

        Work may wait for an hour in a queue that moves, or behind its own job's work.
        """
        waits = [(run.due_at, run.title, [run.id]) for run in self.queued[key][:1]]
        if beat := self.beats.get(queue_heartbeat(*key)):
            waits.append((beat.at, "A run that was started in Dagster", []))
        if not waits:
            return
        since, title, run_ids = min(waits)
        limit, step, others = LONGEST_WAIT, "Look at Dagster's run queue.", self.running
        if self.is_queue_still and all((run.flow, run.job) != key for run in others):
            listed = ", ".join(f"{run.title} (run {run.id})" for run in others[:_MOST_LISTED])
            limit = LONGEST_STANDSTILL
            step = f"It waits behind {listed}. Cancel what hangs, or raise max_concurrent_runs."
        if (waited := self.now - since) > limit:
            reason = f"{title} has waited {waited // timedelta(minutes=1)} minutes for its start."
            yield Concern(Level.OVERDUE, reason, step, run_ids)

    def _hung(self, unfinished: Sequence[Run]) -> Iterator[Concern]:
        for run in (run for run in unfinished if run.state is State.RUNNING):
            took = self.now - self.ledger.attempts(run.id)[-1].started_at
            if took > max(LONGEST_ATTEMPT, timedelta(seconds=run.retry.max_duration_seconds)):
                reason = f"{run.title} has been running for {took // timedelta(hours=1)} hours."
                step = f"Read `dds runs show {run.id}`. If it hangs, cancel it and run it again."
                yield Concern(Level.OVERDUE, reason, step, [run.id])


def _by_job(runs: Iterable[Run]) -> defaultdict[JobKey, list[Run]]:
    grouped: defaultdict[JobKey, list[Run]] = defaultdict(list)
    for run in runs:
        grouped[run.flow, run.job].append(run)
    return grouped


def _broken_jobs(project: Project, flagged: set[JobKey]) -> list[JobHealth]:
    return [
        JobHealth(
            broken.flow,
            broken.name,
            None,
            (broken.flow, broken.name) in flagged or _has_flag(project.project_folder, broken),
            [Concern(Level.FAILED, str(problem.public), _CHECK) for problem in broken.problems],
        )
        for broken in project.broken
    ]


def _has_flag(project_folder: ProjectFolder, job: BrokenJob) -> bool:
    """Whether a broken job's file can still be read, and sets `health_check`."""
    [pattern] = (p for p in config_models() if p.startswith(f"{job.flow}s/*"))
    for ending in ENDINGS:
        with suppress(InvalidConfig):
            document = read_document(
                project_folder.config / (pattern.replace("*", job.name) + ending), ""
            )
            written = document.get("health_check") if isinstance(document, dict) else None
            return bool(validate(bool, written, "", project_folder.variable))
    return False


def _file_concerns(project: Project) -> list[Concern]:
    """Report broken files that no job depends on."""
    shown = {problem for job in project.broken for problem in job.problems}
    return [
        Concern(Level.FAILED, str(p.public), _CHECK) for p in project.problems if p not in shown
    ]
