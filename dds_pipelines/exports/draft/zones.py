"""Finds the zone that a file states for its times: in their header, in a column, or in a title."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from dds_pipelines.core.calendars import offset_at
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.draft import vocabulary
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.times import TimeCandidate
from dds_pipelines.exports.series.clocks import DAY, SECOND

_ZONE = re.compile(
    r"(?i:utc|gmt)(?: ?(?P<sign>[-+−–]) ?(?P<hours>\d\d?)(?:[:.]?(?P<minutes>\d\d))?h?)?"
    r"|(?P<place>\b(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific)/[\w/-]+)"
)


class StatedZone(NamedTuple):
    """The zone in which the times are read, if the file decides that, and a note that says so."""

    key: str | None = None
    note: str | None = None


def find_zone(sample: Sample, times: TimeCandidate, zone: ZoneInfo) -> StatedZone:
    """`zone` is the job's."""
    if times.has_offsets or not (statement := next(_statements(sample, times), None)):
        return StatedZone()
    where, text = statement
    found, *_ = all_found = list(_ZONE.finditer(text))
    says = f'{where} says "{text[:80]}"'
    unused = StatedZone(
        note=f"{says}, but the times are read in {zone.key}. If that is wrong, set `timezone`."
    )
    # A title may tell when the file was made, or name a zone by its offset in winter.
    is_aside = where == "A title" and re.search(
        r"\d:\d\d|\d\)? +\w", f"{text[: found.start()]}\n{text[found.end() - 1 :]}"
    )
    # A day is the plant's own, whichever offset a portal notes beside it.
    is_beside_dates = where != "The header" and not (times.local % DAY).any()
    if is_aside or is_beside_dates or len({one[0] for one in all_found}) > 1:
        return unused
    offset = timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    seconds = int(offset.total_seconds()) * (1 if found["sign"] == "+" else -1)
    # The names of these zones have the opposite sign.
    key = found["place"] or (f"Etc/GMT{-seconds / 3600:+g}" if seconds else "UTC")
    is_known = key in available_timezones()
    days = np.unique(times.local[times.has_time] // DAY) * (DAY // SECOND)
    agrees = not found["place"] and all(offset_at(zone, day) == seconds for day in days.tolist())
    if key == zone.key or (agrees and not is_known):
        return StatedZone(zone.key)
    # The next download may state the offset of summer there, and no run would notice.
    if agrees and where != "The header" and found[0].upper() != "UTC":
        return unused
    if not is_known:
        raise UsageError(f"{sample.file}: {says}. Set `timezone` to a zone that always has that.")
    return StatedZone(key, f"{says}, so the times are read in {found[0]}, and not in {zone.key}.")


def _statements(sample: Sample, times: TimeCandidate) -> Iterator[tuple[str, str]]:
    def names_zone(text: str) -> bool:
        return any(one["place"] or vocabulary.UTC.occur_in(text) for one in _ZONE.finditer(text))

    yield from (("The header", name) for name in times.names if names_zone(name))
    for name in sample.names:
        cells = sample.text(name).filter(times.has_time).drop_null()
        if len(cells) and _ZONE.fullmatch(cells[0].as_py()):
            zones = ", ".join(cells.unique()[:5].to_pylist())
            yield f'The column "{name}"', zones
    titles = (" ".join(filter(None, row.cells)).strip() for row in sample.titles)
    yield from (("A title", title) for title in titles if names_zone(title))
