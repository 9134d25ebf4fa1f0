"""A job's query and formatting, with nothing stored and nothing in the ledger."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from time import monotonic
from typing import IO
from zoneinfo import ZoneInfo

import pyarrow as pa

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.waiting import in_background
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.config.target_spec import CsvFormat, FileTarget
from dds_pipelines.exports.formats.csv_layouts import data_csv
from dds_pipelines.exports.formats.kinds import open_format
from dds_pipelines.exports.formats.zip import ZipFormat
from dds_pipelines.exports.series.extraction import Extract, extract_all
from dds_pipelines.exports.sources.request import Unwatched
from dds_pipelines.tabular.arrays import keep

_INSIST_SECONDS = 0.25


class Preview(Extract):
    """One window's values, to look at or to download."""

    @property
    def csv(self) -> CsvFormat:
        return self.job.target.preview_format

    def batches(self) -> Iterator[pa.RecordBatch]:
        """`series` is a place in `self.series`, and `value` is exact text, or null.

        Each series comes in time order, but may be spread over several batches.
        """
        for tile in self.tiles():
            times = pa.array(tile.times, pa.timestamp("us", "UTC"))
            values = keep(tile.values, pa.array(~tile.is_missing()))
            yield pa.record_batch([tile.series, times, values], ["series", "timestamp", "value"])

    def write_csv(self, stream: IO[bytes]) -> None:
        for piece in data_csv(self, self.csv):
            stream.write(piece())

    def write_file(self, file: IO[bytes]) -> None:
        """Write what the target would, or a ZIP for a database. `file` must be seekable."""
        target = self.job.target
        writer = open_format(target) if isinstance(target, FileTarget) else ZipFormat(self.csv)
        writer.write(file, self, utc_now(), {"preview": True})


class _Deadline:
    """A `Watch` that gives a source up after some seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, monotonic() + seconds

    def check_cancelled(self) -> None:
        if monotonic() >= self._end:
            raise Unreachable(
                f"The source has not answered within {self._seconds:g} s. It is slow, or a table "
                "is locked. Try again shortly, or choose a shorter range."
            )

    @contextmanager
    def on_cancel(self, interrupt: Callable[[], object]) -> Iterator[None]:
        is_left = threading.Event()

        def insist() -> None:
            while not is_left.wait(max(self._end - monotonic(), _INSIST_SECONDS)):
                with suppress(Exception):
                    interrupt()

        in_background(insist)
        try:
            yield
        finally:
            is_left.set()


@contextmanager
def preview_export(
    job: JobConfig,
    window: Window,
    zone: ZoneInfo | None = None,
    clearance: Confidentiality | None = None,
    seconds: float | None = None,
) -> Iterator[Preview]:
    """Read a window as a run would, with the same refusals, also for an inactive job.

    Sources that take longer than `seconds` in all are cancelled.
    """
    watch = Unwatched() if seconds is None else _Deadline(seconds)
    extraction = extract_all(job, [window], watch, clearance=clearance, who="You", zone=zone)
    with closing(extraction):
        yield Preview(extraction, 0, Unwatched())
