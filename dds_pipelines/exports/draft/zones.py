"""Chooses the zone of a file's times by what the file states."""

from collections.abc import Iterator
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from dds_pipelines.core.calendars import offset_at
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.times import TimeCandidate
from dds_pipelines.exports.series.clocks import DAY, SECOND
from dds_pipelines.exports.sources.files import stated_zones
from dds_pipelines.exports.sources.files.stated_zones import HEADER, ZoneStatement


class StatedZone(NamedTuple):
    """The zone in which the times are read, if the file decides that, and a note that says so."""

    key: str | None = None
    note: str | None = None


def find_zone(sample: Sample, times: TimeCandidate, zone: ZoneInfo) -> StatedZone:
    """`zone` is the job's. Where it stays, the trial reading stops if the file contradicts it."""
    if times.has_offsets or not (says := next(_statements(sample, times), None)):
        return StatedZone()
    found, *others = says.zones
    if says.dates_the_file or (says.where != HEADER and stated_zones.are_dates(times.local)):
        remedy = "If that is wrong, set `timezone`."
        return StatedZone(note=f"{says}, but the times are read in {zone.key}. {remedy}")
    if any(one[0].upper() != found[0].upper() for one in others):
        return StatedZone()
    if found["short"] or says.is_of_winter:
        remedy = "If they keep one offset all year, set `timezone` to a zone such as Etc/GMT-1."
        return StatedZone(note=f"{says}, and the times are read in {zone.key}. {remedy}")
    seconds = (stated_zones.offset_of(found) or 0) // SECOND
    # The names of these zones have the opposite sign.
    key = found["place"] or (f"Etc/GMT{-seconds / 3600:+g}" if seconds else "UTC")
    is_known = key in available_timezones()
    days = np.unique(times.local[times.has_time] // DAY) * (DAY // SECOND)
    agrees = not found["place"] and all(offset_at(zone, day) == seconds for day in days.tolist())
    if key == zone.key or (agrees and not is_known):
        return StatedZone(zone.key)
    # The next download may well state the offset of summer there.
    if agrees and says.where != HEADER and found[0].upper() != "UTC":
        return StatedZone()
    if not is_known:
        raise UsageError(f"{sample.file}: {says}. Set `timezone` to a zone that always has that.")
    return StatedZone(key, f"{says}, so the times are read in {found[0]}, and not in {zone.key}.")


def _statements(sample: Sample, times: TimeCandidate) -> Iterator[ZoneStatement]:
    """From the closest to the times to the furthest."""
    above = list(stated_zones.statements_above(sample, times.names))
    columns = {f'The column "{name}"': sample.text(name) for name in sample.names}
    yield from (one for one in above if one.where == HEADER)
    if times.stamps.ends is not None:
        columns = {"Each time": stated_zones.zones_after_ranges(times.stamps.cells)} | columns
    for where, column in columns.items():
        if stated_zones.holds_zones(cells := column.filter(times.has_time)):
            yield ZoneStatement(where, ", ".join(cells.drop_null().unique()[:5].to_pylist()))
    yield from sorted(above, key=lambda one: one.dates_the_file)
