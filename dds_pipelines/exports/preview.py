"""A job's query and formatting, with nothing stored and nothing in the ledger."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO
from zoneinfo import ZoneInfo

import pyarrow as pa

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.config.target_spec import CsvFormat, FileTarget
from dds_pipelines.exports.formats.csv_layouts import data_csv
from dds_pipelines.exports.formats.kinds import open_format
from dds_pipelines.exports.formats.zip import ZipFormat
from dds_pipelines.exports.series.extraction import Extract, extract_all
from dds_pipelines.exports.sources.request import Unwatched
from dds_pipelines.tabular.arrays import keep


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


@contextmanager
def preview_export(
    job: JobConfig,
    window: Window,
    zone: ZoneInfo | None = None,
    clearance: Confidentiality | None = None,
) -> Iterator[Preview]:
    """Read a window as a run would, with the same refusals, also for an inactive job."""
    watch = Unwatched()
    extraction = extract_all(job, [window], watch, clearance=clearance, who="You", zone=zone)
    with closing(extraction):
        yield Preview(extraction, 0, watch)
