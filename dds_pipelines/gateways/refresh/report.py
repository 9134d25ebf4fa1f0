"""What a refresh did, slice by slice."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from dds_pipelines.core.errors import DdsError, PermanentError, TransientError, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.runs.model import Outcome

log = logging.getLogger(__name__)

_MOST_LINES = 30
CHANGES = ("added", "changed", "removed")
SliceOutcome: TypeAlias = Literal["loaded", "unchanged", "failed"]


@dataclass(frozen=True, slots=True)
class SliceResult:
    """What became of one slice in a refresh."""

    table: str
    key: TenantYear
    # Those in staging now: after a failure, the old ones.
    rows: int
    outcome: SliceOutcome
    error: str | None = None
    # The rows that it would lose, if that is why it failed.
    held_loss: int | None = None
    # Numbers of rows by kind of change, if it was written or compared by row.
    changes: Mapping[str, int] | None = None

    def summary(self) -> dict[str, Any]:
        place = {"table": self.table, "tenant": self.key.tenant, "fiscal_year": self.key.year}
        changes = self.changes if self.changes and self.outcome == "loaded" else {}
        extra = {"error": self.error} if self.error else {}
        return {**place, "rows": self.rows, "outcome": self.outcome, **changes, **extra}


class SlicesFailed(TransientError):
    """Some slices failed, and another attempt may load them."""


class SlicesStopped(PermanentError):
    """Some slices failed, and will do so until someone acts."""


class Report:
    """The slice results, errors and warnings of one attempt. Threads share it."""

    def __init__(self) -> None:
        self.slices: dict[tuple[str, TenantYear], SliceResult] = {}
        # Unchanged slices whose last refresh had failed.
        self.mended: set[tuple[str, TenantYear]] = set()
        self.warnings: list[str] = []
        self.errors: list[str] = []
        self._may_pass = self._shows_data = False
        self.exit_code = 1
        self._lock = threading.Lock()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            log.warning("%s", message)

    def error(self, place: str, error: BaseException) -> str:
        message = f"{place}: {describe(error)}" if place else describe(error)
        with self._lock:
            if message in self.errors:
                return message
            self.errors.append(message)
            self._may_pass |= not isinstance(error, PermanentError)
            if len(self.errors) == 1:
                self.exit_code = getattr(error, "exit_code", 1)
                self._shows_data = not isinstance(error, DdsError) or error.shows_data
        log.error("%s", message)
        return message

    def add(self, results: Iterable[SliceResult]) -> None:
        self.slices.update({(result.table, result.key): result for result in results})

    @contextmanager
    def next_read(self) -> Iterator[None]:
        """Within it, `slices` holds only the results of this read of the source."""
        earlier, self.slices = self.slices, {}
        try:
            yield
        finally:
            news = {p: s for p, s in self.slices.items() if s.outcome != "unchanged"}
            self.slices |= earlier | news

    def ordered(self) -> list[SliceResult]:
        return sorted(self.slices.values(), key=lambda s: (s.table, s.key.order))

    def counts(self) -> dict[str, int]:
        outcomes = Counter(result.outcome for result in self.slices.values())
        rows = sum(result.rows for result in self.slices.values() if result.outcome == "loaded")
        return {
            "rows": rows,
            "loaded": outcomes["loaded"],
            "unchanged": outcomes["unchanged"],
            "failed": outcomes["failed"],
            "errors": len(self.errors),
            "warnings": len(self.warnings),
        }

    def summary(self, with_slices: bool = True) -> dict[str, Any]:
        slices = [result.summary() for result in self.ordered()] if with_slices else []
        return {"errors": len(self.errors), "warnings": len(self.warnings), "slices": slices}

    def sentence(self) -> str:
        counts = self.counts()
        loaded = (
            f"{counted(counts['loaded'], 'slice')} loaded with {counted(counts['rows'], 'row')}"
        )
        slices = f"{loaded}, {counts['unchanged']:,} unchanged, {counts['failed']:,} failed"
        remarks = [counted(n, word) for word in ("error", "warning") if (n := counts[f"{word}s"])]
        changes: Counter[str] = Counter()
        for result in self.slices.values():
            changes.update(result.changes)
        # Unless all rows of the loaded slices are new.
        if changes["added"] != counts["rows"] or changes["removed"]:
            remarks.insert(0, "rows " + ", ".join(f"{c} {changes[c]:,}" for c in CHANGES))
        return "; ".join([slices, *remarks]) + "."

    def outcome(self) -> Outcome:
        failed = [s for s in self.ordered() if s.outcome == "failed"][:_MOST_LINES]
        lines = [self.sentence(), *(f"Failed: {s.table}, {s.key}" for s in failed)]
        return Outcome(
            result=self.counts(), report=lines, warnings=self.warnings, failure=self._failure()
        )

    def _failure(self) -> DdsError | None:
        if not self.errors:
            return None
        more = f" {counted(n, 'more error')} followed." if (n := len(self.errors) - 1) else ""
        failure = (SlicesFailed if self._may_pass else SlicesStopped)(self.errors[0] + more)
        failure.shows_data = self._shows_data
        return failure
