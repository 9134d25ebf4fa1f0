"""The ledger as seen from inside a Dagster run."""

import logging
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.allocation import collect_garbage_seldom
from dds_pipelines.core.errors import describe_publicly
from dds_pipelines.core.secrets import redact
from dds_pipelines.defs.data_versions import with_versions
from dds_pipelines.defs.recovery import launch_of
from dds_pipelines.orchestration.bulk_events import (
    Event,
    Origin,
    report_in_bulk,
    split_results,
    stores_in_bulk,
)
from dds_pipelines.orchestration.checks import with_targets
from dds_pipelines.orchestration.own_runs import is_cancelled
from dds_pipelines.runs.dagster_names import USER_TAG
from dds_pipelines.runs.flow import Job
from dds_pipelines.runs.mail import run_url
from dds_pipelines.runs.model import Run, State
from dds_pipelines.runs.worker import Worker

Context: TypeAlias = dg.AssetExecutionContext | dg.OpExecutionContext

_MOST_FAILURES_LISTED = 10
_EXIT_SECONDS = 5
# Dagster takes ten times as long for an event that is yielded as we take to store one.
MOST_EVENTS_YIELDED = 20


@contextmanager
def dagster_worker(context: Context, project_folder: ProjectFolder) -> Iterator[Worker]:
    """A worker for this step. Our errors end the step with their message alone."""
    collect_garbage_seldom()
    cancelled_by_user = partial(is_cancelled, context.instance, context.run)
    log, forwarder = logging.getLogger("dds_pipelines"), _InfoForwarder(context.log)
    log.propagate = False
    log.addHandler(forwarder)
    try:
        with Worker(
            project_folder,
            dagster_run_id=context.run.run_id,
            interrupt_means_cancel=cancelled_by_user,
        ) as worker:
            yield worker
    except (dg.Failure, dg.DagsterError):
        raise
    except Exception as error:
        raise dg.Failure(describe_publicly(error), allow_retries=False) from None
    finally:
        log.removeHandler(forwarder)
        log.propagate = True
        if context.run.remote_job_origin:
            # At exit, Python would wait for threads that were abandoned in a call to a silent
            # source. This hook runs before that wait, and the alarm ends it.
            threading._register_atexit(signal.alarm, _EXIT_SECONDS)  # type: ignore[attr-defined]


def launched_runs(context: Context, worker: Worker, job: Job) -> list[Run] | None:
    """The ledger runs that this Dagster run was launched for.

    None means that a user started it, so the step has to claim its own.
    """
    if (launch := launch_of(context.run)) is None:
        return None
    unfinished = worker.ledger.unfinished(job.flow, job.id)
    return worker.adopt([run for run in unfinished if str(run.launch) == launch])


def requested_by(context: Context) -> str | None:
    """The user who launched this run from Dagster's UI, if any."""
    return context.run.tags.get(USER_TAG)


def show(context: Context, events: Iterable[Event]) -> Iterator[Event]:
    """Record the events in this step, which has to yield what comes back."""
    events = with_versions(context.instance, events)
    others, results = split_results(events)
    if len(events) > MOST_EVENTS_YIELDED and stores_in_bulk(context.instance):
        stored = [*others, *(result for result in results if result.partition)]
        report_in_bulk(context.instance, stored, Origin.of(context))
        others, results = [], [result for result in results if not result.partition]
    yield from others
    yield from with_targets(context.instance, results)


def conclude(context: Context, project_folder: ProjectFolder, runs: Sequence[Run]) -> None:
    """Give the Dagster run the colour of its ledger runs. Call it last."""
    unfinished = [run for run in runs if run.state in (State.FAILED, State.RETRY)]
    if unfinished:
        lines = [_failure_line(run) for run in unfinished[:_MOST_FAILURES_LISTED]]
        if len(runs) > 1:
            lines.insert(0, f"{len(unfinished)} of {len(runs)} runs did not succeed.")
        details = {"details": dg.MetadataValue.url(run_url(project_folder, unfinished[0].id))}
        raise dg.Failure("\n".join(lines), metadata=details, allow_retries=False)
    if any(run.state is State.CANCELLED for run in runs):
        context.instance.report_run_canceling(context.run, message="Cancelled by a user.")
        raise dg.DagsterExecutionInterruptedError


def _failure_line(run: Run) -> str:
    sequel = "No attempt follows."
    if run.state is State.RETRY:
        sequel = f"The next attempt is due at {run.due_at:%Y-%m-%d %H:%M:%S} UTC."
    return f"{run.title}, attempt {run.attempt}: {run.public_error} {sequel}"


class _InfoForwarder(logging.Handler):
    """Warnings and errors may quote data, and every login can read Dagster's log."""

    def __init__(self, target: logging.Logger) -> None:
        super().__init__(logging.INFO)
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self._target.info(redact(record.getMessage()))
