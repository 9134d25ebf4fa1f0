"""The zone that a file states for its times, and whether the source reads them in that zone."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.exports.series.clocks import DAY, HOUR, Clock
from dds_pipelines.exports.series.readings import Mask, Numbers
from dds_pipelines.exports.sources.files import vocabulary
from dds_pipelines.sources.table import TabularFile
from dds_pipelines.tabular.cells import as_text

# In hours. People also say CET for a clock that shows CEST in summer.
_STANDARD = {"CET": 1, "MEZ": 1, "EET": 2, "AEST": 10, "EST": -5, "CST": -6, "MST": -7, "PST": -8}
_SUMMER = {"CEST": 2, "MESZ": 2, "EEST": 3, "BST": 1, "AEDT": 11}
_SUMMER |= {"EDT": -4, "CDT": -5, "MDT": -6, "PDT": -7}
_ZONE = re.compile(
    r"(?i:utc|gmt)(?: ?(?P<sign>[-+−–]) ?(?P<hours>\d\d?)(?:[:.]?(?P<minutes>\d\d))?h?)?"
    r"|(?P<place>\b(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific)/[\w/-]+)"
    rf"|\b(?P<short>{'|'.join(_STANDARD | _SUMMER)}|(?i:local time|lokalzeit|ortszeit))\b"
)
HEADER, TITLE = "The header", "A title"


class ZoneStatement(NamedTuple):
    """A text that names one or more zones."""

    where: str
    text: str

    def __str__(self) -> str:
        return f'{self.where} says "{self.text[:80]}"'

    @property
    def zones(self) -> list[re.Match[str]]:
        has_utc = vocabulary.UTC.occur_in(self.text)
        return [one for one in _ZONE.finditer(self.text) if has_utc or one["place"] or one["short"]]

    @property
    def dates_the_file(self) -> bool:
        """As in "Made at 09:30 UTC", which says nothing of the rows."""
        before = self.text[: self.zones[0].start()]
        return self.where == TITLE and re.search(r"\d:\d\d", before) is not None

    @property
    def is_of_winter(self) -> bool:
        """As in "(UTC+01:00) Vienna", which names a zone by its offset in winter."""
        after = self.text[self.zones[0].end() - 1 :]
        return self.where == TITLE and re.match(r"\d\)? +\w", after) is not None

    def holds(self, local: Numbers, clock: Clock, job_zone: ZoneInfo) -> Mask:
        """Whether any of its zones means the same by each clock reading as `clock` does."""
        holds, in_utc = np.zeros(len(local), bool), clock.in_utc(local)
        for zone in self.zones:
            if zone["place"]:
                with suppress(ZoneInfoNotFoundError):
                    holds |= Clock(ZoneInfo(zone["place"]), clock.span).in_utc(local) == in_utc
            elif (offset := offset_of(zone)) is None:
                # Local time can be any zone's but UTC's.
                holds |= clock.zone.key != "UTC" or job_zone.key == "UTC"
            elif zone["short"] in _STANDARD:
                holds |= offset == clock.after.min()
            else:
                meant = local - offset
                holds |= (meant == in_utc) | (self.is_of_winter and offset == clock.after.min())
                # At a clock change, an interval may end by the clock that ran during it.
                holds |= (clock.offsets(meant) == offset) | (clock.offsets(meant - 1) == offset)
        return holds


def offset_of(zone: re.Match[str]) -> int | None:
    """In microseconds, of a zone that is no place."""
    if short := zone["short"]:
        hours = (_STANDARD | _SUMMER).get(short)
        return None if hours is None else hours * HOUR
    size = int(zone["hours"] or 0) * HOUR + int(zone["minutes"] or 0) * HOUR // 60
    return size if zone["sign"] == "+" else -size


def statements_above(table: TabularFile, time_headers: Iterable[str]) -> Iterator[ZoneStatement]:
    """Those in the headers of the times, and then those in the titles."""
    titles = (" ".join(filter(None, row.cells)).strip() for row in table.titles)
    for where, texts in ((HEADER, time_headers), (TITLE, titles)):
        yield from (one for text in texts if (one := ZoneStatement(where, text)).zones)


def holds_zones(cells: pa.Array) -> bool:
    """Whether most of a column's first cells name a zone."""
    texts = cells[:100].to_pylist()
    return 2 * sum(bool(text and _ZONE.fullmatch(text)) for text in texts) > len(texts)


def zones_after_ranges(cells: pa.Array) -> pa.Array:
    """Such as UTC in `00:00 - 01:00 (UTC)`. Null where there is none."""
    return pc.extract_regex(as_text(cells), r"\((?P<zone>[A-Z/]+)\)").flatten()[0]


def are_dates(local: Numbers) -> bool:
    """A day is the plant's own, whichever zone a portal notes beside it."""
    return not (local % DAY).any()
