"""Progress as throttled log lines, so that it reads alike in a terminal, a file and Dagster."""

import logging
from time import monotonic

log = logging.getLogger(__name__)

_BAR_WIDTH = 20
_FIRST_REPORT_SECONDS = 1.0
_SLOWEST_REPORT_SECONDS = 15.0


class Progress:
    """Counts work done. Short jobs stay silent, and long ones report ever less often."""

    def __init__(self, label: str, total: int | None = None, unit: str = "rows") -> None:
        self.label, self.total, self.unit = label, total, unit
        self.done = 0
        self._started = monotonic()
        self._pause = _FIRST_REPORT_SECONDS
        self._next_report = self._started + self._pause

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        if (now := monotonic()) >= self._next_report:
            self._pause = min(self._pause * 1.5, _SLOWEST_REPORT_SECONDS)
            self._next_report = now + self._pause
            log.info("%s %s%s", self.label, self._bar(), self.summary())

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    def summary(self) -> str:
        rate = self.done / max(self.seconds, 1e-6)
        return f"{self.done:,} {self.unit} in {self.seconds:.1f} s ({rate:,.0f} {self.unit}/s)"

    def _bar(self) -> str:
        if not self.total:
            return ""
        share = min(self.done / self.total, 1.0)
        return f"[{'#' * round(share * _BAR_WIDTH):.<{_BAR_WIDTH}}] {share:.0%} "
