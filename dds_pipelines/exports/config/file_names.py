"""Templates for the names of exported files."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import PurePosixPath
from string import Formatter
from zoneinfo import ZoneInfo

from dds_pipelines.core.calendars import Calendar, Window, clock_changes, moment_at

_SPECS = {
    "job": "",
    "start": r"([^%{}]|%[YymdjGVuFHMSzb])*",
    "end": r"([^%{}]|%[YymdjGVuFHMSzb])*",
    "revision": r"(0[1-9])?d?",
}
_TIME = "%Y%m%dT%H%M%z"
# The hidden name of a file in transfer is longer, and most file systems allow 255 bytes.
_MOST_BYTES = 200
_SAMPLE = Window(datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC))


def check_template(template: str) -> str:
    """Raise ValueError unless the template gives plain names within the target's folder."""
    try:
        fields = [entry[1:] for entry in Formatter().parse(template) if entry[1] is not None]
    except ValueError:
        raise ValueError("A brace lacks its partner. Write fields like {start:%Y%m%d}.") from None
    for field, spec, conversion in fields:
        if field not in _SPECS or conversion or not re.fullmatch(_SPECS[field], spec or ""):
            raise ValueError(
                f'The field "{field}" or its format is unknown. Use {{job}}, {{revision}} or '
                "{revision:03}, and {start:CODES} or {end:CODES} with %Y %y %m %b %d %j %G %V %u "
                "%F %H %M %S %z."
            )
    name = file_name(template, "job", _SAMPLE, ZoneInfo("UTC"), 1)
    parts = name.split("/")
    if "\\" in name or any(not part or part.startswith(".") for part in parts):
        raise ValueError(
            "This leaves the target's folder, or is hidden. Write a name such as "
            "LP_{start:%Y%m%d}.csv, perhaps in a subfolder."
        )
    if not name.isprintable() or max(len(part.encode()) for part in parts) > _MOST_BYTES:
        raise ValueError(f"A name has up to {_MOST_BYTES} bytes, and no control characters.")
    return template


def file_name(template: str, job: str, window: Window, zone: ZoneInfo, revision: int) -> str:
    """The name of one revision. If the template has no place for it, later ones end in _r002."""
    times = {"start": window.start.astimezone(zone), "end": window.end.astimezone(zone)}
    values: dict[str, object] = {"job": job, "revision": revision, **times}
    name, fields = "", set()
    for text, field, spec, _ in Formatter().parse(template):
        name += text + (format(values[field], spec or _TIME * (field in times)) if field else "")
        fields.add(field)
    if revision == 1 or "revision" in fields:
        return name
    path = PurePosixPath(name)
    return str(path.with_stem(f"{path.stem}_r{revision:03}"))


@lru_cache
def names_in_use(template: str, calendar: Calendar) -> dict[str, list[Window]]:
    """The windows that get each name, among those at which templates go wrong."""
    names: dict[str, list[Window]] = {}
    for window in _telling_windows(calendar):
        names.setdefault(file_name(template, "job", window, calendar.zone, 1), []).append(window)
    return names


@lru_cache
def _telling_windows(calendar: Calendar) -> list[Window]:
    """A day's quarter-hours, a year's days, clock changes, and the turns of twelve years."""
    day, quarter, start = timedelta(days=1), timedelta(minutes=15), _SAMPLE.start
    moments = [start + n * quarter for n in range(96)] + [start + n * day for n in range(366)]
    for change in clock_changes(calendar.zone, start.year):
        moments += [moment_at(change.at * 10**6) + n * quarter for n in range(-8, 8)]
    for year in range(start.year, start.year + 12):
        moments += [start.replace(year=year) + n * day for n in range(-8, 8)]
    return sorted(set(map(calendar.containing, moments)))
