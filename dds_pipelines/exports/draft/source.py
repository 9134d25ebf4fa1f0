"""Drafts the settings of a file source."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.config.drafts import as_yaml
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.draft.catalog import CatalogDraft, catalog_lines
from dds_pipelines.exports.draft.marks import find_marks
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.series import ColumnRoles
from dds_pipelines.exports.draft.times import find_timing
from dds_pipelines.exports.draft.zones import StatedZone, find_zone
from dds_pipelines.exports.sources.files.rows import MOST_LABEL_ROWS, holds_data
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.headers import without_number

_MOST_FOOTER_ROWS = 10


class SourceDraft:
    """The settings that a sample calls for. `stated` holds those that the user has given."""

    def __init__(
        self, sample: Sample, name: str, stated: Mapping[str, Any], zone: ZoneInfo
    ) -> None:
        self._sample, self._zone, self._stated = sample, zone, stated
        self.timing = find_timing(sample, tuple(stated.get("time_column", ())))
        if doubt := self.timing.start.doubt:
            raise UsageError(doubt)
        self.stated_zone = StatedZone()
        if "timezone" not in stated.get("disregard", ()):
            self.stated_zone = find_zone(sample, self.timing.start, zone)
        if self.stated_zone.key != zone.key or zone.key == "UTC":
            start = replace(self.timing.start, zone=self.stated_zone.key)
            self.timing = replace(self.timing, start=start)
        self._contents = ColumnRoles(sample, self.timing)
        self._catalog = CatalogDraft(
            sample, self.timing, self._contents, name, stated.get("interval")
        )
        self.varieties, self.intervals = self._catalog.varieties, self._catalog.intervals
        # What the user should check or add, in whole sentences.
        self.notes: list[str] = list(filter(None, [self.stated_zone.note]))
        self._comments: dict[str, str] = {}
        self.settings = {k: v for k, v in dict(self._settings()).items() if v not in (None, [], {})}

    @property
    def has_unreadable_times(self) -> bool:
        """Among the rows of data. Such a row fails every window."""
        start = self.timing.start
        end = len(start.has_time) - self.settings.get("footer_rows", 0)
        return bool(start.stamps.unreadable[start.has_time.argmax() : end].any())

    def lines(self) -> Iterator[str]:
        """The settings as YAML."""
        for name, value in self.settings.items():
            if name in ("points", "varieties"):
                yield from catalog_lines(name, value)
            else:
                comment = f"    # {self._comments[name]}" if name in self._comments else ""
                yield f"{name}: {as_yaml(value)}{comment}"

    def _settings(self) -> Iterator[tuple[str, Any]]:
        start, contents = self.timing.start, self._contents
        yield "kind", "file"
        yield "path", self._sample.file
        self._comments["path"] = "a pattern such as downloads/*.csv reads later downloads too"
        yield from ((k, list(v) if isinstance(v, tuple) else v) for k, v in self._stated.items())
        if self.stated_zone.key:
            yield "timezone", self.stated_zone.key
            self._comments["timezone"] = "as the file says"
        yield "time_column", self._columns(start.names)
        yield from start.settings.items()
        yield from self._ends()
        yield from self._odd_rows()
        if mark := contents.decimal():
            yield "decimal", mark
        yield "missing", contents.missing()
        yield "point_column", self._columns(contents.point_columns)
        yield "variety_column", self._columns(contents.variety_columns)
        yield from self._catalog.settings()
        if not any(self.intervals):
            self.notes.append(
                "The times have no regular spacing, so missing values are not counted. If they "
                "should have one, set `interval`."
            )
        own = without_number(start.names[0])
        if twins := [
            n for n in self._sample.names if without_number(n) == own and n != start.names[0]
        ]:
            other = self._sample.lasting_name(twins[0])
            self.notes.append(
                f'Another table stands beside this one. Draft it with --time-column "{other}".'
            )
        if left_out := contents.left_out:
            names = ", ".join(f'"{name}"' for name in left_out[:20])
            self.notes.append(f"These columns are not exported: {names}.")

    def _ends(self) -> Iterator[tuple[str, Any]]:
        timing, stated = self.timing, self._stated.get("timestamp_marks")
        intervals = set(filter(None, self.intervals))
        if timing.lengths is not None:
            # The starts are known, whatever the user has said.
            yield "timestamp_marks", None
            yield "end_column", timing.end and self._columns(timing.end.names)
        elif intervals and not stated:
            day_start = self._stated.get("day_start")
            marks = find_marks(timing.start, intervals, self._zone, self._sample.file, day_start)
            self._comments["timestamp_marks"] = marks.reason
            yield "timestamp_marks", marks.setting
            if not marks.is_confirmed:
                self.notes.append(
                    "The times are read as the starts of their intervals, and nothing in the file "
                    "confirms that. If they are the ends, set `timestamp_marks: end`."
                )
        elif stated and not intervals:
            raise UsageError("The times have no regular spacing that could end. Set `interval`.")

    def _odd_rows(self) -> Iterator[tuple[str, Any]]:
        """Labels above the first row with a time, and totals or remarks below the last one."""
        sample, start = self._sample, self.timing.start
        timed = np.flatnonzero(start.has_time)
        if timed[0] > MOST_LABEL_ROWS or any(
            holds_data(sample.rows, row) for row in range(timed[0])
        ):
            times = sample.text(start.names[0])[: timed[0]]
            if timed[0] <= 100 and not matches(times, r"^\d").true_count:
                yield "label_rows", int(timed[0])
        is_odd = start.stamps.unreadable.copy()
        for variety in self.varieties:
            is_odd |= np.asarray(sample.text(variety.column).is_valid())
        below = np.flatnonzero(is_odd[timed[-1] + 1 :]) + timed[-1] + 1
        if not len(below) or (count := len(is_odd) - int(below[0])) > _MOST_FOOTER_ROWS:
            return
        label = next(filter(None, (sample.text(name)[below[0]].as_py() for name in sample.names)))
        # A time that cannot be read is damage, and no footer.
        if not matches(sample.text(start.names[0])[below[0] :], r"^\d").true_count:
            yield "footer_rows", count
            yield "footer_label", (word := re.match(r"[^\W\d]+", label)) and word[0]
            line = sample.rows.lines[below[0]]
            self.notes.append(f"From line {line} on, the rows have no time and are left out.")

    def _columns(self, names: Sequence[str]) -> str | list[str]:
        stated = list(map(self._sample.lasting_name, names))
        return stated[0] if len(stated) == 1 else stated
