"""Judges every job from the ledger. `dds status`, the health view and /system/health show this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice
from pathlib import PurePosixPath
from typing import TypeAlias
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

import psycopg
from cronsim import CronSim

from dds_pipelines.config.documents import read_document
from dds_pipelines.core.errors import DdsError, InvalidConfig, Problem, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.exports import ExportJob
from dds_pipelines.project import BrokenJob, Project
from dds_pipelines.runs.dagster_names import DISPATCH_SENSOR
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
# After a job's heartbeat, it names the one that holds the whole text of its trouble.
DETAIL = ":detail"
_MOST_LISTED = 4
# The files that have a form, by their folder.
_EDITABLE = {"config/exports": "jobs", "config/templates": "templates", "config/blocks": "blocks"}
_LOOK = "Look for the cause with `dds check`."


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
    author: str | None = None
    zone: tzinfo | None = None
    # None if it has no schedule, or one that is stopped.
    next_due: datetime | None = None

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
        step = "Whoever operates the server has to check the database and DDS_DATABASE_URL."
        down = Concern(Level.FAILED, describe(error), step)
        broken = [_broken_health(project, job, job.health_check) for job in project.broken]
        return Health(False, False, [down, *_file_concerns(project)], broken)


def assess_job(project: Project, ledger: Ledger, now: datetime, flow: str, name: str) -> Health:
    """Judge the platform and one job, without asking any other job's target."""
    return _Assessment(project, ledger, now).health(only=(flow, name))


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
        keys = [(j.flow, j.id) for j in project.jobs] + [(j.flow, j.id) for j in project.broken]
        self.latest = _by_job(ledger.latest_finished(keys))
        removed = "SELECT email FROM dds.accounts WHERE removed_at IS NOT NULL"
        self.removed = {email for (email,) in ledger.connection.execute(removed)}

    def health(self, only: JobKey | None = None) -> Health:
        daemon = self.beats.get(DAEMON)
        daemon_up = daemon is not None and self.now - daemon.at < DAEMON_SILENCE
        concerns = [*([] if only else _file_concerns(self.project)), *self._platform(daemon_up)]
        flagged = self._flagged_names()
        jobs = [self._broken(j, flagged) for j in self.project.broken if _is_among(j, only)]
        jobs += [self._job(job) for job in self.project.jobs if _is_among(job, only)]
        jobs.sort(key=lambda job: (-job.level, job.flow, job.name))
        return Health(True, daemon_up, concerns, jobs)

    def _platform(self, daemon_up: bool) -> Iterator[Concern]:
        stopped = sorted(name for flow, _, name in self.pauses if not flow)
        # The heartbeat is that sensor's, so without it nothing is known about the daemon.
        if not daemon_up and DISPATCH_SENSOR not in stopped:
            reason = "The daemon is not running, so nothing starts by itself."
            step = "Whoever operates the server has to start the platform again."
            yield Concern(Level.WARNING, reason, step)
        if stopped:
            effect = " Requested runs and retries do not start." * (DISPATCH_SENSOR in stopped)
            yield _paused(f"The sensor{'s' * bool(stopped[1:])}", stopped, effect)
        for name, beat in self.beats.items():
            if beat.problem and ":" not in name:
                yield Concern(Level.WARNING, beat.problem, _LOOK)

    def _flagged_names(self) -> set[JobKey]:
        """Return the jobs with `health_check`. A broken file keeps its last valid flag."""
        connection = self.ledger.connection
        stored = set(connection.execute("SELECT flow, name FROM dds.flagged_jobs"))
        broken = {(job.flow, job.name) for job in self.project.broken}
        flagged = {(job.flow, job.name) for job in self.project.jobs if job.health_check}
        flagged |= {(job.flow, job.name) for job in self.project.broken if job.health_check}
        flagged |= stored & broken
        if flagged != stored:
            with connection.transaction():
                connection.execute("DELETE FROM dds.flagged_jobs")
                insert = "INSERT INTO dds.flagged_jobs VALUES (%s, %s) ON CONFLICT DO NOTHING"
                connection.cursor().executemany(insert, flagged)
        return flagged

    def _broken(self, job: BrokenJob, flagged: set[JobKey]) -> JobHealth:
        key = (job.flow, job.id)
        health = _broken_health(self.project, job, (job.flow, job.name) in flagged)
        latest = next(iter(self.latest[key]), None)
        return replace(health, latest=latest, unfinished=self.unfinished[key])

    def _job(self, job: Job) -> JobHealth:
        key, zone = (job.flow, job.id), _zone(job)
        author = job.spec.author if isinstance(job, ExportJob) else None
        latest = next(iter(self.latest[key]), None)
        own = self._own_concerns(job)
        explained = {run_id for concern in own for run_id in concern.run_ids}
        failed = [run for run in self.failed[key] if run.id not in explained]
        # An incomplete export has a concern of its own, for as long as that matters.
        is_explained = latest and (latest.id in explained or latest.result.get("incomplete"))
        stopped = sorted(name for flow, job_id, name in self.pauses if (flow, job_id) == key)
        concerns = [*self._obstacles(key, author, stopped), *own]
        concerns += self._run_concerns(key, failed, None if is_explained else latest, zone)
        concerns.sort(key=lambda concern: -concern.level)
        is_paused = any(schedule.name in stopped for schedule in job.schedules)
        return JobHealth(
            *(job.flow, job.name, job, job.health_check, concerns, latest, self.unfinished[key]),
            author=author,
            zone=zone,
            next_due=None if is_paused else _next_due(job, self.now),
        )

    def _obstacles(
        self, key: JobKey, author: str | None, stopped: Sequence[str]
    ) -> Iterator[Concern]:
        """Report what will keep the job's next run from starting or succeeding."""
        if author in self.removed:
            yield Concern(
                Level.WARNING,
                f"Its author, {author}, has been removed, so it may export only public data.",
                "An admin can give it a new author, or none.",
                page=f"/dds/user?{urlencode({'email': author})}",
            )
        if stopped:
            yield _paused("Paused:", [f'"{name}"' for name in stopped])
        if (beat := self.beats.get(job_heartbeat(*key))) and beat.problem:
            whole = self.beats.get(job_heartbeat(*key) + DETAIL, beat).problem or ""
            step = "Whoever operates the server has to remove the cause. `dds check` may show it."
            if whole == beat.problem:
                yield Concern(Level.FAILED, f"It cannot be started: {whole}", step)
            else:
                reason = "It cannot be started. The error may quote data, so only admins see it."
                yield Concern(Level.FAILED, reason, step, detail=whole)

    def _own_concerns(self, job: Job) -> list[Concern]:
        try:
            return list(job.concerns(self.ledger, self.now))
        except (DdsError, OSError) as error:
            return [Concern(Level.FAILED, describe(error), _LOOK)]

    def _run_concerns(
        self, key: JobKey, failed: Sequence[Run], latest: Run | None, zone: tzinfo
    ) -> Iterator[Concern]:
        if failed:
            last = failed[-1]
            others = f" {len(failed) - 1} more failed before it." if len(failed) > 1 else ""
            # An importer has no way to run again: it takes what lies in its inbox.
            again = "Wait for the next import" if last.flow == "importer" else "Run it again"
            yield Concern(
                Level.FAILED,
                f"{last.title} failed: {last.public_error}{others}",
                f"{last.advice} {again}, or accept the failure with "
                f"`dds runs acknowledge {last.id}`.".lstrip(),
                [run.id for run in failed],
            )
        waiting = [run for run in self.unfinished[key] if run.is_waiting]
        yield from self._late(key)
        yield from self._hung(self.unfinished[key])
        retries = [run for run in waiting if run.state is State.RETRY]
        if retrying := [run for run in retries if not self._is_made_good(run, self.latest[key])]:
            run = retrying[-1]
            reason = f"{run.title}, attempt {run.attempt} failed: {run.public_error}"
            due = f"{run.due_at.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"
            step = f"{run.advice} The next attempt is due at {due}.".lstrip()
            yield Concern(Level.WARNING, reason, step, [run.id for run in retrying])
        if latest and latest.state is State.SUCCESS and latest.warnings:
            reason = f"{latest.title} succeeded with {counted(len(latest.warnings), 'warning')}."
            pronoun = "them" if latest.warnings[1:] else "it"
            step = f"Read {pronoun} with `dds runs show {latest.id}`."
            yield Concern(Level.WARNING, reason, step, [latest.id])

    def _is_made_good(self, retry: Run, latest: Iterable[Run]) -> bool:
        """Whether the same work has succeeded since the retry's last attempt."""
        work = (retry.scope, retry.range_start, retry.range_end)
        return any(
            run.state is State.SUCCESS
            and (run.scope, run.range_start, run.range_end) == work
            and run.created_at > self.ledger.attempts(retry.id)[-1].started_at
            for run in latest
        )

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
            step = f"It waits behind {listed}. Cancel what hangs, or have the "
            step += "server's operator raise max_concurrent_runs."
        if (waited := self.now - since) > limit:
            reason = f"{title} has waited {waited // timedelta(minutes=1)} minutes for its start."
            yield Concern(Level.OVERDUE, reason, step, run_ids, page="/runs")

    def _hung(self, unfinished: Sequence[Run]) -> Iterator[Concern]:
        for run in (run for run in unfinished if run.state is State.RUNNING):
            took = self.now - self.ledger.attempts(run.id)[-1].started_at
            if took > max(LONGEST_ATTEMPT, timedelta(seconds=run.retry.max_duration_seconds)):
                reason = f"{run.title} has been running for {took // timedelta(hours=1)} hours."
                step = f"Read its log with `dds runs show {run.id}`. If it hangs, cancel it."
                yield Concern(Level.OVERDUE, reason, step, [run.id])


def _paused(opening: str, names: Sequence[str], effect: str = "") -> Concern:
    verb, pronoun = ("are", "them") if names[1:] else ("is", "it")
    reason = f"{opening} {', '.join(names)} {verb} stopped in Dagster.{effect}"
    return Concern(Level.WARNING, reason, f"Start {pronoun} there.", page="/automation")


def _is_among(job: Job | BrokenJob, only: JobKey | None) -> bool:
    return only in (None, (job.flow, job.name))


def _by_job(runs: Iterable[Run]) -> defaultdict[JobKey, list[Run]]:
    grouped: defaultdict[JobKey, list[Run]] = defaultdict(list)
    for run in runs:
        grouped[run.flow, run.job].append(run)
    return grouped


def _broken_health(project: Project, job: BrokenJob, is_flagged: bool) -> JobHealth:
    concerns = [_of_problem(project, problem) for problem in job.problems]
    return JobHealth(job.flow, job.name, None, is_flagged, concerns, author=job.author)


def _zone(job: Job) -> tzinfo:
    """The zone in which a job's times are shown."""
    with suppress(InvalidConfig):
        return job.zone if isinstance(job, ExportJob) else job.project_folder.zone
    return UTC


def _next_due(job: Job, now: datetime) -> datetime | None:
    """When the schedules start the job next."""
    if isinstance(job, ExportJob) and job.schedules:
        # Its cron expression may tick too often, and knows nothing of the first run.
        first = job.calendar.last_full(job.starts_at)
        windows = (first, job.calendar.last_full(now), job.calendar.containing(now))
        dues = (due for due in map(job.due_at, windows) if due > now and due >= job.starts_at)
        return min(dues, default=None)
    times = (CronSim(one.cron, now.astimezone(ZoneInfo(one.timezone))) for one in job.schedules)
    return min((due for ticks in times for due in islice(ticks, 1)), default=None)


def _file_concerns(project: Project) -> list[Concern]:
    """Report broken files that no job depends on."""
    shown = {problem for job in project.broken for problem in job.problems}
    return [_of_problem(project, one) for one in project.problems if one not in shown]


def _of_problem(project: Project, problem: Problem) -> Concern:
    """A file's problem. A job, template or block that still parses can be corrected in its form."""
    path, reason = PurePosixPath(problem.file), str(problem.public)
    with suppress(InvalidConfig):
        section = _EDITABLE.get(str(path.parent))
        if section and isinstance(read_document(project.project_folder.root / path, ""), dict):
            page = f"/dds/{section}/{quote(path.stem)}"
            return Concern(Level.FAILED, reason, "Edit it to correct this.", page=page)
    step = "Whoever operates the server has to correct the file. `dds check` lists every problem."
    return Concern(Level.FAILED, reason, step)
