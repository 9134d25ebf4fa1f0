"""Schedules and sensors: they claim due work in the ledger, and launch what waits there."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias
from uuid import uuid4

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import describe, describe_publicly
from dds_pipelines.defs.recovery import recover
from dds_pipelines.defs.wiring import Launch, Wiring
from dds_pipelines.health.rules import DETAIL
from dds_pipelines.orchestration.internals import not_in_previews
from dds_pipelines.orchestration.own_runs import note_pauses
from dds_pipelines.project import Project, current_project
from dds_pipelines.runs import launches
from dds_pipelines.runs.dagster_names import (
    DISPATCH_SENSOR,
    LAUNCH_TAG,
    dagster_name,
    prefixed,
)
from dds_pipelines.runs.flow import Job, Schedule
from dds_pipelines.runs.heartbeats import DAEMON, beat, heartbeats, job_heartbeat
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run

Context: TypeAlias = dg.SensorEvaluationContext | dg.ScheduleEvaluationContext

# The daemon's rounds are five seconds apart, or less when work is requested. A sensor that asked
# for five would miss each round that came a moment early.
_EVERY_ROUND = 1
# The sensor leaves a job's schedule this long to start the work itself.
_SCHEDULE_GRACE = timedelta(seconds=20)
_CATCH_UP_SECONDS = 30


class Dispatcher:
    """Makes the schedules and sensors that turn due work into Dagster runs."""

    def __init__(
        self,
        project_folder: ProjectFolder,
        wirings: Sequence[Wiring],
        unwired: Sequence[tuple[Job, Exception]],
    ) -> None:
        self.project_folder = project_folder
        self._unwired = unwired
        self.wirings = {(wiring.job.flow, wiring.job.id): wiring for wiring in wirings}
        self._caught_up: tuple[Project | None, float] = (None, 0.0)

    def definitions(self) -> dg.Definitions:
        wirings = self.wirings.values()
        return dg.Definitions(
            schedules=[self._schedule(w, entry) for w in wirings for entry in w.job.schedules],
            sensors=[
                self._main_sensor(),
                *(self._sensor(w, w.sensor) for w in wirings if w.sensor),
            ],
        )

    def _main_sensor(self) -> dg.SensorDefinition:
        @dg.sensor(
            name=prefixed(self.project_folder, DISPATCH_SENSOR),
            description="Starts retries, missed work and runs requested from the pages or the API.",
            jobs=[job for w in self.wirings.values() for job in _jobs(w).values()] or None,
            minimum_interval_seconds=_EVERY_ROUND,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )
        @not_in_previews
        def dispatch(context: dg.SensorEvaluationContext) -> list[dg.RunRequest]:
            with self._tick(context) as tick:
                beat(tick.ledger.connection, DAEMON, tick.now)
                recover(tick.project, tick.ledger, context.instance, tick.now)
                for job, error in self._unwired:
                    tick.note_failure(job, error)
                if self._should_catch_up(tick.project):
                    for wiring in self.wirings.values():
                        if not wiring.sensor:
                            tick.claim_due(wiring, tick.now - _SCHEDULE_GRACE)
                return tick.launch(list(self.wirings.values()))

        return dispatch

    def _schedule(self, wiring: Wiring, schedule: Schedule) -> dg.ScheduleDefinition:
        return dg.ScheduleDefinition(
            name=dagster_name(wiring.job, schedule.name),
            job=_jobs(wiring)[wiring.main_job],
            cron_schedule=schedule.cron,
            execution_timezone=schedule.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
            execution_fn=not_in_previews(lambda context: self._start_due(context, wiring)),
        )

    def _sensor(self, wiring: Wiring, suffix: str) -> dg.SensorDefinition:
        return dg.SensorDefinition(
            name=dagster_name(wiring.job, suffix),
            job=_jobs(wiring)[wiring.main_job],
            minimum_interval_seconds=_EVERY_ROUND,
            default_status=dg.DefaultSensorStatus.RUNNING,
            evaluation_fn=not_in_previews(lambda context: self._start_due(context, wiring)),
        )

    def _start_due(
        self, context: Context, wiring: Wiring
    ) -> Iterator[dg.RunRequest | dg.SkipReason]:
        # A generator, because Dagster takes no list from a schedule.
        with self._tick(context) as tick:
            tick.claim_due(wiring, tick.now)
            requests = tick.launch([wiring], only_job=wiring.main_job)
        yield from requests
        if not requests:
            yield dg.SkipReason("Nothing is due.")

    def _should_catch_up(self, project: Project) -> bool:
        seen, when = self._caught_up
        if project is seen and time.monotonic() - when < _CATCH_UP_SECONDS:
            return False
        self._caught_up = (project, time.monotonic())
        return True

    @contextmanager
    def _tick(self, context: Context) -> Iterator["_Tick"]:
        project = current_project(self.project_folder.root)
        with project.project_folder.connect() as connection:
            yield _Tick(context, project, Ledger(connection))


class _Tick:
    """One evaluation of a schedule or sensor. A job's error goes to health, and fails no other."""

    def __init__(self, context: Context, project: Project, ledger: Ledger) -> None:
        self.context, self.project, self.ledger = context, project, ledger
        self.pauses = note_pauses(context.instance, project, ledger)
        self.now = utc_now()
        self._troubled = {n for n, b in heartbeats(ledger.connection).items() if b.problem}

    @cached_property
    def _current_jobs(self) -> dict[tuple[str, str], Any]:
        return {(job.flow, job.id): job for job in self.project.jobs}

    def claim_due(self, wiring: Wiring, now: datetime) -> None:
        key = (wiring.job.flow, wiring.job.id)
        # The files may have changed since the definitions were loaded.
        if job := self._current_jobs.get(key):
            with self._guard(wiring):
                job.claim_due(self.ledger, now, {p[2] for p in self.pauses if p[:2] == key})

    def launch(self, wirings: Sequence[Wiring], only_job: str | None = None) -> list[dg.RunRequest]:
        def job_of(run: Run) -> tuple[str, str]:
            return run.flow, run.job

        wanted = {(wiring.job.flow, wiring.job.id): wiring for wiring in wirings}
        waiting = sorted(launches.launchable(self.ledger, utc_now()), key=job_of)
        requests: list[dg.RunRequest] = []
        for key, runs in groupby(waiting, job_of):
            if key in wanted and key in self._current_jobs:
                with self._guard(wanted[key]):
                    for group in launches.belong_together(list(runs)):
                        for launch in wanted[key].launches(group, self.context.instance):
                            if only_job in (None, launch.request.job_name):
                                requests += self._request(launch)
        return requests

    def _request(self, launch: Launch) -> list[dg.RunRequest]:
        request, first, token = launch.request, launch.runs[0], uuid4()
        repository = self.context.repository_def
        if repository and request.job_name:
            # Dagster would do this later, and then fail the whole tick on one bad request.
            target = repository.get_job(request.job_name)
            if request.partition_key:
                request.with_resolved_tags_and_config(target, [], self.context.instance)
        if not launches.mark_launched(self.ledger, launch.runs, token, self.now):
            return []
        tags = {LAUNCH_TAG: str(token), "dds/attempt": str(first.attempt + 1)}
        if first.first_dagster_run_id:
            tags["dagster/root_run_id"] = first.first_dagster_run_id
            tags["dagster/parent_run_id"] = first.dagster_run_id or first.first_dagster_run_id
        return [request.with_replaced_attrs(run_key=str(token), tags={**request.tags, **tags})]

    def note_failure(self, job: Job, error: Exception) -> None:
        """Tell health why a job cannot be started. Only admins get a text that may quote data."""
        name, connection = job_heartbeat(job.flow, job.id), self.ledger.connection
        beat(connection, name + DETAIL, self.now, describe(error))
        beat(connection, name, self.now, describe_publicly(error))

    @contextmanager
    def _guard(self, wiring: Wiring) -> Iterator[None]:
        name = job_heartbeat(wiring.job.flow, wiring.job.id)
        try:
            yield
        except Exception as error:
            problem = describe_publicly(error)
            self.context.log.warning(f"{wiring.job.name} cannot be started: {problem}")
            self.note_failure(wiring.job, error)
        else:
            if name in self._troubled:
                beat(self.ledger.connection, name, self.now)


def _jobs(wiring: Wiring) -> dict[str, Any]:
    return {job.name: job for job in wiring.definitions.jobs or ()}
