"""Whether a job may export the series that it selects."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import InvalidConfig, PermanentError, Problem
from dds_pipelines.core.wording import counted
from dds_pipelines.exports.calculation.plan import NameClash
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.sources.catalog import Series


class ExportRefused(PermanentError):
    """A confidentiality rule forbids the export. Every login sees it, so it names no series."""


def require_exportable(job: JobConfig, series: Sequence[Series]) -> None:
    """Raise if the job's target may not take the series, or cannot tell them apart."""
    if count := _above(series, Confidentiality.CONFIDENTIAL):
        raise ExportRefused(
            f"{_series_are(count)} strictly_confidential, and such data goes to no target. "
            "Narrow the blocks."
        )
    limit = job.target.max_confidentiality
    if count := _above(series, limit):
        raise ExportRefused(
            f'The target "{job.spec.target}" takes data up to {limit}, but {_series_are(count)} '
            f"up to {max(s.confidentiality for s in series)}. "
            "Choose another target, or narrow the blocks."
        )
    if not job.target.shape.is_keyed:
        _require_distinct_names(job, series)
    _require_intervals(job, {one.interval for one in series})


def require_clearance(series: Sequence[Series], level: Confidentiality | None, who: str) -> None:
    """Raise if a series is above the clearance of `who`. None stands for no limit."""
    if level is not None and (count := _above(series, level)):
        raise ExportRefused(
            f"{who} may export data up to {level}, but {_series_are(count)} above that "
            "confidentiality. Narrow the blocks, or ask an admin."
        )


def _series_are(count: int) -> str:
    return counted(count, "series is", "series are")


def _above(series: Sequence[Series], limit: Confidentiality) -> int:
    levels = Counter(one.confidentiality for one in series)
    return sum(count for level, count in levels.items() if level > limit)


def _require_distinct_names(job: JobConfig, series: Sequence[Series]) -> None:
    is_wide = job.target.shape.is_wide
    names = Counter(s.heading if is_wide else (s.point, s.variety) for s in series)
    if len(names) < len(series):
        name = names.most_common(1)[0][0]
        remedy = "Give them different labels." if is_wide else "Export their sources separately."
        shown = name if isinstance(name, str) else "/".join(name)
        raise NameClash(f'Several series would appear as "{shown}" in the file. {remedy}')


def _require_intervals(job: JobConfig, intervals: set[timedelta | None]) -> None:
    file, shape = job.project_folder.label(job.files[0]), job.target.shape
    if intervals == {None} and (job.spec.min_completeness_percent or shape.marks_end):
        field = "min_completeness_percent" if job.spec.min_completeness_percent else "target"
        message = "No series has an interval, so none has expected values or interval ends"
        raise InvalidConfig(Problem(file, field, message, "Set `interval` in the source."))
    if shape.is_wide and shape.marks_end and len(intervals) > 1:
        message = "Series with different intervals cannot share a column of interval ends"
        remedy = "Resample them to one interval, or use the long layout."
        raise InvalidConfig(Problem(file, "target", message, remedy))
