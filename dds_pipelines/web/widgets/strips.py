"""An export job's recent windows, as a row of coloured cells."""

from dataclasses import dataclass
from datetime import datetime

from dds_pipelines.core.calendars import Window
from dds_pipelines.exports import Coverage, ExportJob, coverage, recent_windows, window_of
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run, State

LENGTH = 24


@dataclass(frozen=True)
class Cell:
    """One window or run in a strip."""

    state: str
    title: str
    run: int | None


def strip_of(job: ExportJob, ledger: Ledger, now: datetime) -> list[Cell]:
    """Return cells for a job's recent windows, oldest first, or for an ad hoc job's runs."""
    if not job.is_periodic:
        runs = reversed(ledger.history(job.flow, job.id, LENGTH))
        return [_cell(job, window_of(run), run, *_state_of(run)) for run in runs]
    windows = recent_windows(job, now, LENGTH)
    return [_window_cell(job, covered, now) for covered in coverage(ledger, job.id, windows)]


def _window_cell(job: ExportJob, covered: Coverage, now: datetime) -> Cell:
    """Return a window's cell. It counts as exported by the same rule as for `--missing`."""
    window, run, missing = covered.window, covered.outstanding, covered.missing
    if run and (missing or not run.settled_at):
        return _cell(job, window, run, *_state_of(run))
    if not missing:
        run = max(covered.exports, key=lambda r: (r.result["missing"] > 0, bool(r.warnings), r.id))
        return _cell(job, window, run, *_state_of(run))
    if job.due_at(window) > now:
        return _cell(job, window, None, "missing", "not due yet")
    if missing != [window]:
        return _cell(job, window, covered.exports[-1], "warning", "partly exported")
    if covered.runs and (run := covered.runs[-1]).state is State.CANCELLED:
        return _cell(job, window, run, *_state_of(run))
    return _cell(job, window, None, "missing", "not exported")


def _state_of(run: Run) -> tuple[str, str]:
    """A CSS class, and its words."""
    if run.state is State.FAILED and run.settled_at:
        return "acknowledged", "failed, then made good or acknowledged"
    if run.result.get("held_back"):
        return "warning", "exported, and a revision is held back"
    if run.state is State.SUCCESS and run.result["missing"]:
        return "warning", "incomplete"
    if run.state is State.SUCCESS and run.warnings:
        return "warning", "success with warnings"
    return run.state.value, run.state.value


def _cell(job: ExportJob, window: Window, run: Run | None, state: str, text: str) -> Cell:
    return Cell(state, f"{window.formatted(job.zone)}: {text}", run.id if run else None)
