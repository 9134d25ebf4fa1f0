"""An export job's recent windows, as a row of coloured cells."""

from dataclasses import dataclass
from datetime import datetime

from dds_pipelines.core.calendars import Window
from dds_pipelines.exports.claims import recent_windows, window_of, window_runs
from dds_pipelines.exports.job import ExportJob
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State

LENGTH = 24


@dataclass(frozen=True)
class Cell:
    state: str
    title: str
    run: int | None


def strip_of(job: ExportJob, ledger: Ledger, now: datetime) -> list[Cell]:
    """Oldest first. An ad hoc job has no windows, so its runs stand in."""
    if not job.is_periodic:
        runs = reversed(ledger.history(job.flow, job.id, LENGTH))
        return [_cell(job, window_of(run), run, now) for run in runs]
    windows = recent_windows(job, now, LENGTH)
    found = window_runs(job, ledger, windows) if windows else {}
    return [_cell(job, window, run, now) for window, run in found.items()]


def _cell(job: ExportJob, window: Window, run: Run | None, now: datetime) -> Cell:
    if run is None:
        state, text = "missing", "not due yet" if job.due_at(window) > now else "not exported"
    elif run.state is State.FAILED and run.settled_at:
        state, text = "acknowledged", "failed, then made good or acknowledged"
    elif run.state is State.SUCCESS and run.warnings:
        state, text = "warning", "success with warnings"
    else:
        state = text = run.state.value
    return Cell(state, f"{window.spelt(job.zone)}: {text}", run.id if run else None)
