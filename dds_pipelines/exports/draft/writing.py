"""Drafts an export for a file, tries its source, and writes the config files."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.config.drafts import new_file, settings, write_lines
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.config.variables import escape_variables
from dds_pipelines.core.calendars import YEARS, Window, in_utc, microseconds, moment_at
from dds_pipelines.core.errors import BadData, UsageError
from dds_pipelines.exports.config.source_spec import FileSource
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.source import SourceDraft
from dds_pipelines.exports.series.clocks import DAY
from dds_pipelines.exports.series.findings import Findings
from dds_pipelines.exports.sources.files.reader import FileReader
from dds_pipelines.exports.sources.request import Request, Unwatched
from dds_pipelines.tabular.evidence import Ambiguous

_FOLDERS = ("sources", "blocks", "templates", "targets", "exports")
# Lets the stated settings be checked before the others are known.
_ANY_SOURCE = {"kind": "file"} | dict.fromkeys(
    ("path", "time_column", "point_column", "value_column"), "?"
)
# A window should hold more than one value.
_PERIODS = {frozenset({"1d"}): "monthly", frozenset({"1mo"}): "yearly"}


@dataclass(frozen=True)
class Draft:
    """The files that were written, and what the source reads from the given file."""

    files: list[Path]
    series: int
    values: int
    # The days that hold those values, in the job's zone. The last one is exclusive.
    first_day: date
    end_day: date
    notes: list[str]


def draft_export(
    project_folder: ProjectFolder, name: str, file: Path, stated: Mapping[str, Any], now: datetime
) -> Draft:
    """`stated` holds settings of the source. Nothing is written while the file is ambiguous."""
    paths = {folder: new_file(project_folder.config / folder, name) for folder in _FOLDERS}
    label = project_folder.label(file.absolute())
    options = _validated({**_ANY_SOURCE, **stated})
    zone = ZoneInfo(options.timezone) if options.timezone else project_folder.zone
    source = SourceDraft(Sample(file, label, options), name, stated, zone)
    if not options.timezone:
        _use_zone_of_project(project_folder, source)
    spec = _validated(source.settings | {"still_seconds": 0})
    reader = FileReader(project_folder, name, "The draft", spec, Unwatched(), remember=False)
    found = _try(reader, source, zone)
    first = found.first_day
    job = {
        "template": name,
        "target": name,
        "period": _PERIODS.get(frozenset(map(str, source.intervals)), "daily"),
        "timezone": zone.key,
        "start": f"{max(now.astimezone(zone).date(), first) + timedelta(days=1)}T06:00",
        "active": False,
    }
    starts = {"daily": first, "monthly": first.replace(day=1), "yearly": date(first.year, 1, 1)}
    job["backfill_from"] = str(starts[str(job["period"])])
    files = {
        paths["sources"]: [*_comments(source.notes), *source.lines()],
        paths["blocks"]: settings({"source": name}),
        paths["templates"]: settings({"blocks": [name]}),
        paths["targets"]: settings({"kind": "files", "directory": name}),
        paths["exports"]: settings(job),
    }
    # Where there are other sources, their users decide whether units are exported.
    metadata = project_folder.config / "metadata.yaml"
    if not metadata.exists() and not any(paths["sources"].parent.glob("*.*")):
        files[metadata] = settings({"unit": {"caption": "Unit", "export": True}})
    for path, lines in files.items():
        write_lines(path, lines)
    return replace(found, files=list(files))


def _comments(notes: Iterable[str]) -> Iterator[str]:
    """Notes quote the file, whose text must not end a comment."""
    for note in notes:
        printable = "".join(sign if sign.isprintable() else " " for sign in note)
        yield from textwrap.wrap(printable, 100, initial_indent="# ", subsequent_indent="# ")


def _validated(values: Mapping[str, Any]) -> FileSource:
    def literal(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: literal(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(literal, value))
        return escape_variables(value) if isinstance(value, str) else value

    spec: FileSource = validate(FileSource, literal(values), "The draft", lambda _: None)
    return spec


def _use_zone_of_project(project_folder: ProjectFolder, source: SourceDraft) -> None:
    """For the job in any case, but for local times only if the project states its zone."""
    zone, start = project_folder.zone, source.timing.start
    if start.has_offsets or source.stated_zone.key:
        source.notes.append(
            f"The job cuts its days in {zone.key}. For another zone, set `timezone`."
        )
    elif "timezone" in project_folder.settings.model_fields_set:
        source.settings["timezone"] = zone.key
        source.notes.append(f"The times are read in the project's zone, {zone.key}.")
    else:
        raise UsageError(
            f"{source.settings['path']}: the times carry no offset. Set `timezone` to their zone, "
            "such as Europe/Vienna."
        )


def _try(reader: FileReader, source: SourceDraft, zone: ZoneInfo) -> Draft:
    """Read the whole file as a run would. Count its series and values, and find its days."""
    start = source.timing.start
    years = (datetime(year, 1, 1) for year in (YEARS[1], YEARS[-1]))
    low, high = (microseconds(in_utc(year, zone)) for year in years)
    local = start.local[start.has_time].clip(low, high)
    span = Window(moment_at(local.min() - 40 * DAY), moment_at(local.max() + 2 * DAY))
    series = reader.series_in_files()
    findings = Findings(series, np.array(list(map(microseconds, span))), zone)
    values, extremes, notes = 0, [], list(source.notes)
    try:
        for readings in reader.read(Request(series, 0, span, findings), known=dict):
            values += int(readings.is_number().sum())
            extremes += [readings.times.min(), readings.times.max()] if len(readings) else []
    except Ambiguous:
        raise
    except BadData as error:
        if source.has_unreadable_times:
            raise
        notes.append(f"At least one window will fail: {error}")
        values = sum(int(variety.rows.sum()) for variety in source.varieties)
        extremes = [local.min(), local.max()]
    first, last = (moment_at(m).astimezone(zone).date() for m in (min(extremes), max(extremes)))
    return Draft([], len(series), values, first, last + timedelta(1), notes + findings.warnings(0))
