"""What a verification has found."""

import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.closed_years import ClosedYears
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.differences import RowDifference
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.verify.digests import Content
from dds_pipelines.runs.model import Outcome

_MOST_IN_LEDGER, _TABLES_NAMED = 100, 3


class StagingDiffers(PermanentError):
    """A verification has found differences. The message counts them, and quotes none."""


@dataclass(frozen=True, slots=True)
class VerifiedSlice:
    """One slice that was compared."""

    table: str
    key: TenantYear
    source: Content
    staged: Content


class Verification:
    """The compared slices and their differences, which wait on disk however many they are."""

    def __init__(self, report: Report, closed: ClosedYears, folder: Path) -> None:
        # It takes the errors and the warnings.
        self.report = report
        self.closed = closed
        self.slices: list[VerifiedSlice] = []
        # The number of differences, by table and slice.
        self.counts: Counter[tuple[str, TenantYear]] = Counter()
        # What the config keeps out of the compared tables, which an auditor must know.
        self.rules: list[str] = []
        self.is_finished = False
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, difference: RowDifference) -> None:
        pickle.dump(difference, self._file)
        self.counts[difference.table, difference.slice] += 1

    def differences(self, most: int | None = None) -> Iterator[RowDifference]:
        """By table, slice and key."""
        return islice(self._stored(), most)

    def _stored(self) -> Iterator[RowDifference]:
        self._file.seek(0)
        with suppress(EOFError):
            while True:
                yield pickle.load(self._file)

    def line(self, difference: RowDifference) -> str:
        """A difference with its slice, such as "tenant 1, year 2024: journal, key 4711, ..."."""
        table, key = difference.table, difference.slice
        closed = f", in closed year {key.year}" if self.closed.guards(table, key) else ""
        return f"{key}: {difference}{closed}"

    @property
    def is_complete(self) -> bool:
        """Whether everything that was chosen has been compared."""
        return self.is_finished and not self.report.errors

    @property
    def is_equal(self) -> bool:
        return self.is_complete and not self.counts

    def sentence(self) -> str:
        """The result, without any data."""
        rows = counted(sum(one.source.rows for one in self.slices), "row")
        compared = f"Compared {rows} in {counted(len(self.slices), 'slice')}"
        gaps = "" if self.is_complete else " Not everything could be compared."
        if not self.counts:
            return f"{compared}.{gaps or ' Source and staging are equal.'}"
        tables = sorted({table for table, _ in self.counts})
        more = f" and {n} more" if (n := len(tables[_TABLES_NAMED:])) else ""
        return (
            f"{compared}. Found {counted(self.counts.total(), 'difference')} in "
            f"{counted(len(self.counts), 'slice')} of {', '.join(tables[:_TABLES_NAMED])}{more}."
            f"{gaps}"
        )

    def outcome(self) -> Outcome:
        """Only admins may read a gateway's warnings, so the differences go there."""
        result = {
            "rows": sum(one.source.rows for one in self.slices),
            "compared": len(self.slices),
            "differences": self.counts.total(),
            "equal": self.is_equal,
        }
        lines = [self.line(difference) for difference in self.differences(_MOST_IN_LEDGER)]
        failure = self.report.outcome().failure
        if self.counts and not failure:
            failure = StagingDiffers(self.sentence())
        warnings = [*self.report.warnings, *lines]
        return Outcome(result=result, report=[self.sentence()], warnings=warnings, failure=failure)
