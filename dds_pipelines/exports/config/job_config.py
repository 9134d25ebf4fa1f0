"""The config of one export job, with everything that its files refer to."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import IO
from zoneinfo import ZoneInfo

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import Calendar, Window, in_utc, microseconds, parse_range
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.config.files import ConfigFiles
from dds_pipelines.exports.config.spec import ExportSpec
from dds_pipelines.exports.config.target_spec import AnyTargetSpec, FileFormat, FileTarget
from dds_pipelines.exports.sources.catalog import Block, Series
from dds_pipelines.runs.flow import Schedule


@dataclass(frozen=True)
class JobConfig:
    """A job's settings, blocks and target, and the calendar that follows from them."""

    loader: ConfigFiles
    name: str
    spec: ExportSpec
    blocks: Sequence[Block]
    target: AnyTargetSpec
    # Of the metadata fields that are exported.
    captions: Mapping[str, str]
    # Its own file first.
    files: Sequence[Path]
    flow: str = "export"

    @property
    def project_folder(self) -> ProjectFolder:
        return self.loader.project_folder

    @property
    def id(self) -> str:
        return self.spec.id or self.name

    @property
    def health_check(self) -> bool:
        return self.spec.health_check

    @property
    def config_hash(self) -> str:
        return self.project_folder.loaded_hash(*self.files)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.spec.timezone)

    @property
    def file_format(self) -> FileFormat:
        """The format of its files, or of its previews if it writes to a database."""
        return self.target.format if isinstance(self.target, FileTarget) else "zip"

    @property
    def is_periodic(self) -> bool:
        return self.spec.period != "adhoc"

    @cached_property
    def calendar(self) -> Calendar:
        if self.spec.period == "adhoc":
            raise UsageError(
                f'The job "{self.name}" is ad hoc and has no windows. '
                f"Name a range with `dds export run {self.name} --from TIME --to TIME`."
            )
        return Calendar(self.spec.period, self.zone, self.spec.day_start)

    @property
    def starts_at(self) -> datetime:
        return in_utc(self.spec.start, self.zone)

    @property
    def start_on_the_clock(self) -> datetime:
        start = self.spec.start
        return start.astimezone(self.zone).replace(tzinfo=None) if start.tzinfo else start

    @cached_property
    def earliest(self) -> datetime:
        """Where the first window that a backfill may export starts."""
        first = self.calendar.last_full(self.starts_at).start
        if self.spec.backfill_from is None:
            return first
        wanted = in_utc(self.spec.backfill_from, self.zone)
        return min(first, self.calendar.containing(wanted).start)

    def due_at(self, window: Window) -> datetime:
        return self.calendar.due_at(window, self.start_on_the_clock)

    def read_range(self, start: str, end: str, zone: ZoneInfo | None = None) -> Window:
        """Read a range that a user typed. A date alone means the start of that day of the job."""
        return parse_range(start, end, zone or self.zone, self.spec.day_start)

    def expected_until(self, series: Series, span: Window) -> int:
        """Up to when within the span the series should have values, in microseconds."""
        if series.retired_on is None:
            return microseconds(span.end)
        retired = in_utc(datetime.combine(series.retired_on, self.spec.day_start), self.zone)
        return microseconds(min(max(retired, span.start), span.end))

    def sort_file(self) -> IO[bytes]:
        """A nameless file, which cannot outlast the process."""
        return tempfile.TemporaryFile(dir=self.project_folder.private_folder("tmp"))

    def require_active(self) -> None:
        if self.spec.draft:
            raise UsageError(
                f'The job "{self.name}" is a draft, so it can only be previewed. '
                "Turn `draft` off, and activate it."
            )
        if not self.spec.active:
            raise UsageError(
                f'The job "{self.name}" is inactive. Run `dds export activate {self.name}` first.'
            )

    @property
    def schedules(self) -> Sequence[Schedule]:
        if not (self.spec.active and self.is_periodic):
            return ()
        cron = self.calendar.cron(self.start_on_the_clock)
        return [Schedule("schedule", cron, self.spec.timezone)]
