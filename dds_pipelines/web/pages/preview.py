"""What a job would export, as charts, a table and a file. Nothing is stored."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, timedelta
from typing import IO, Any
from urllib.parse import quote
from zoneinfo import ZoneInfo

from starlette.responses import Response, StreamingResponse

from dds_pipelines.config.model import ZoneName
from dds_pipelines.config.validation import validate
from dds_pipelines.config.variables import escape_variables
from dds_pipelines.core.calendars import Window, format_time, moment_at
from dds_pipelines.core.errors import DdsError, InvalidConfig, Unreachable, UsageError, describe
from dds_pipelines.exports import (
    Catalogs,
    EmptyBlock,
    ExportJob,
    ExportRefused,
    Preview,
    Series,
    preview_export,
)
from dds_pipelines.web.access.model import Refused, Role
from dds_pipelines.web.toolkit.errors import FormErrors
from dds_pipelines.web.toolkit.ownership import export_job
from dds_pipelines.web.toolkit.paging import page_of
from dds_pipelines.web.toolkit.ranges import range_values, read_range
from dds_pipelines.web.toolkit.rendering import HEADERS
from dds_pipelines.web.toolkit.request_context import RequestContext
from dds_pipelines.web.toolkit.routing import Routes
from dds_pipelines.web.widgets.chart import Chart, Line, draw
from dds_pipelines.web.widgets.sampling import SeriesSummary, first_rows, is_cut, sample

routes = Routes()

_DEFAULT_DAYS = 14
# How long the source gets, since a locked table would keep the page waiting for ever.
_SHOW_SECONDS, _DOWNLOAD_SECONDS = 30, 300
# As many as there are colours.
_SERIES_PER_PAGE = 8
_MEDIA_TYPES = {
    "zip": "application/zip",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}


@routes.add("GET", "/dds/jobs/{name}/preview", Role.USER)
def preview_job(context: RequestContext, name: str) -> Response:
    """Show what a job would export for a range."""
    job = export_job(context, name)
    values = _asked(context, job)
    form = {"job": job, "values": values, "shown": None}
    try:
        window, zone = _read(values)
        with _opened(context, job, window, zone, _SHOW_SECONDS) as data:
            form["shown"] = _shown(context, data, zone)
    except FormErrors as error:
        return context.page("preview", error.status, errors=error.errors, **form)
    context.audit("preview", f"export {name}", window.formatted(zone))
    return context.page("preview", errors={}, **form)


@routes.add("GET", "/dds/jobs/{name}/preview/download", Role.USER)
def download_preview(context: RequestContext, name: str) -> Response:
    """Send a preview as a file."""
    job = export_job(context, name)
    values = _asked(context, job)
    try:
        with context.auditing_refusal("download preview", f"export {name}"):
            context.account.require_download_right()
            return _download(context, job, *_read(values))
    except FormErrors as error:
        form = {"job": job, "values": values, "shown": None}
        return context.page("preview", error.status, errors=error.errors, **form)


def _download(context: RequestContext, job: ExportJob, window: Window, zone: ZoneInfo) -> Response:
    name = job.name
    is_csv = context.query.get("format") == "csv" or job.file_format == "csv"
    with ExitStack() as until_written:
        # Whole before the first byte is sent, so that a failure cannot pass for a short file.
        # It has no name, and is gone once it is closed.
        file = until_written.enter_context(tempfile.TemporaryFile(dir=job.project_folder.var))
        with _opened(context, job, window, zone, _DOWNLOAD_SECONDS) as data:
            (data.write_csv if is_csv else data.write_file)(file)
        context.audit("download preview", f"export {name}", window.formatted(zone))
        until_written.pop_all()
    days = "_".join(f"{moment.astimezone(zone):%Y-%m-%d}" for moment in window)
    file_name = quote(f"{name}_preview_{days}.{'csv' if is_csv else job.file_format}")
    headers = HEADERS | {"Content-Disposition": f"attachment; filename*=utf-8''{file_name}"}
    headers["Content-Length"] = str(file.seek(0, 2))
    kind = f"text/csv; charset={data.csv.encoding}" if is_csv else _MEDIA_TYPES[job.file_format]
    return StreamingResponse(_chunks(file), headers=headers, media_type=kind)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(2**20):
            yield chunk


def _asked(context: RequestContext, job: ExportJob) -> dict[str, str]:
    # Up to the last full hour, so that values which are not due yet do not count as missing.
    end = context.now.astimezone(job.zone).replace(minute=0, second=0, microsecond=0)
    start = end - timedelta(days=_DEFAULT_DAYS)
    usual = range_values(Window(start.astimezone(UTC), end.astimezone(UTC)), job.zone)
    usual["zone"] = job.spec.timezone
    return {name: context.query.get(name, "").strip() or usual[name] for name in usual}


def _read(values: dict[str, str]) -> tuple[Window, ZoneInfo]:
    try:
        zone = ZoneInfo(validate(ZoneName, escape_variables(values["zone"]), "", lambda _: None))
    except InvalidConfig as error:
        raise FormErrors({"zone": str(error).lstrip(": ")}) from None
    return read_range(values, zone), zone


@contextmanager
def _opened(
    context: RequestContext, job: ExportJob, window: Window, zone: ZoneInfo, seconds: float
) -> Iterator[Preview]:
    try:
        with preview_export(
            job, window, zone, context.account.rights.clearance, seconds=seconds
        ) as data:
            yield data
    except ExportRefused as error:
        raise Refused(str(error)) from None
    except (EmptyBlock, UsageError) as error:
        raise FormErrors({"": describe(error)}) from None
    except DdsError as error:
        raise FormErrors({"": _reason(context, job, error)}, 503) from None


def _reason(context: RequestContext, job: ExportJob, error: DdsError) -> str:
    audience = context.account.audience(job.spec.author, *job.spec.notify)
    if not (audience.is_admin or audience.is_involved):
        return "A source cannot be read. The job's author and admins can see why. Try again later."
    sources = (block.spec.source for block in job.blocks)
    if error.shows_data and not audience.may_read(lambda: Catalogs(job.loader).of_sources(sources)):
        return (
            "A source cannot be read, and the reason may quote data above your clearance. "
            "Ask an admin who is cleared for all of the source to open this preview."
        )
    if isinstance(error, Unreachable):
        return f"{describe(error)}\nAn admin can test the connections with `dds check`."
    return describe(error)


def _shown(context: RequestContext, data: Preview, zone: ZoneInfo) -> dict[str, Any]:
    by_variety = sorted(range(len(data.series)), key=lambda number: data.series[number].variety)
    page = page_of(context, by_variety, _SERIES_PER_PAGE)
    series = [data.series[number] for number in page.rows]
    # The ends of intervals reach to the end of the range, and may lie beyond it.
    shown = data.clock_of_stamps.span
    samples = sample(data.batches(), page.rows, shown)
    rows = [(format_time(moment_at(time), zone), cells) for time, cells in first_rows(samples)]
    return {
        "page": page,
        "total": data.rows,
        "series": list(zip(series, samples, strict=True)),
        "charts": _charts(series, samples, shown, zone),
        "rows": rows,
        "is_cut": is_cut(samples),
        "warnings": data.warnings,
    }


def _charts(
    series: Sequence[Series], samples: Sequence[SeriesSummary], window: Window, zone: ZoneInfo
) -> list[Chart]:
    """Draw one chart per variety, since volts and kilowatt-hours cannot share an axis."""
    lines: dict[str, list[Line]] = {}
    for one, values in zip(series, samples, strict=True):
        unit = one.metadata.get("unit")
        title = f"{one.variety}, in {unit}" if unit else one.variety
        lines.setdefault(title, []).append(Line(one.heading, values, one.interval))
    return [chart for title in lines if (chart := draw(title, lines[title], window, zone))]
