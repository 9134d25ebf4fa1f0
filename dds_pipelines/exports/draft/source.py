"""Drafts the settings of a file source."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dds_pipelines.config.drafts import as_yaml, settings
from dds_pipelines.core.calendars import MICROSECOND
from dds_pipelines.core.errors import UsageError
from dds_pipelines.exports.config.source_spec import read_interval
from dds_pipelines.exports.draft import vocabulary
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.draft.series import Contents, Variety
from dds_pipelines.exports.draft.times import find_timing
from dds_pipelines.exports.series.clocks import DAY
from dds_pipelines.exports.sources.file_rows import MOST_LABEL_ROWS, holds_data
from dds_pipelines.exports.sources.time_columns import Midnights, clock_readings
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.cells import as_text

_MOST_FOOTER_ROWS = 10
_MOST_POINTS_LISTED = 100


class SourceDraft:
    """The settings that a sample calls for. `stated` holds those that the user has given."""

    def __init__(self, sample: Sample, name: str, stated: Mapping[str, Any]) -> None:
        self._sample, self._name, self._stated = sample, name, stated
        self.timing = find_timing(sample, tuple(stated.get("time_column", ())))
        if doubt := self.timing.start.doubt:
            raise UsageError(doubt)
        self._contents = Contents(sample, self.timing)
        self.varieties = list(self._contents.varieties())
        self.intervals = [stated.get("interval") or self._interval(v) for v in self.varieties]
        # What the user should check or add, in whole sentences.
        self.notes: list[str] = []
        self._comments: dict[str, str] = {}
        self.settings = {k: v for k, v in self._settings() if v not in (None, [], {})}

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
                yield from _nested(name, value)
            else:
                comment = f"    # {self._comments[name]}" if name in self._comments else ""
                yield f"{name}: {as_yaml(value)}{comment}"

    def _settings(self) -> Iterator[tuple[str, Any]]:
        start, end, contents = self.timing.start, self.timing.end, self._contents
        yield "kind", "file"
        yield "path", self._sample.file
        self._comments["path"] = "a pattern such as downloads/*.csv reads later downloads too"
        yield from self._stated.items()
        if start.is_called(vocabulary.UTC) and not start.has_offsets:
            yield "timezone", "UTC"
            self._comments["timezone"] = "as the header says"
        yield "time_column", self._columns(start.names)
        yield from start.settings.items()
        if (marks := self._stated.get("timestamp_marks") or self._marks()) != "end" and end:
            yield "end_column", self._columns(end.names)
        yield "timestamp_marks", marks
        yield from self._odd_rows()
        if mark := contents.decimal():
            yield "decimal", mark
        yield "missing", contents.missing()
        yield "point_column", self._columns(contents.point_columns)
        yield "variety_column", self._columns(contents.variety_columns)
        yield from self._catalog()
        if not any(self.intervals):
            self.notes.append(
                "The times have no regular spacing, so missing values are not counted. If they "
                "should have one, set `interval`."
            )
        if left_out := contents.left_out:
            names = ", ".join(f'"{name}"' for name in left_out[:20])
            self.notes.append(f"These columns are not exported: {names}.")

    def _catalog(self) -> Iterator[tuple[str, Any]]:
        """What all varieties share is stated once, for the source."""
        in_rows = bool(self._contents.variety_columns)
        fields = [
            {
                "column": self._column(variety.column),
                "quality_column": variety.quality_column and self._column(variety.quality_column),
                "interval": interval,
                "metadata": variety.unit and {"unit": variety.unit},
            }
            for variety, interval in zip(self.varieties, self.intervals, strict=True)
        ]
        for field in ("column",) * in_rows + ("quality_column", "interval"):
            if len(values := {own[field] for own in fields}) == 1:
                yield "value_column" if field == "column" else field, values.pop()
                for own in fields:
                    del own[field]
        by_point: dict[str, dict[str, Any]] = {}
        for variety, own in zip(self.varieties, fields, strict=True):
            point = variety.point if not self._contents.point_columns else None
            stated = {field: value for field, value in own.items() if value}
            by_point.setdefault(point or self._name, {})[variety.name] = stated
        if not self._contents.point_columns:
            yield "points", {point: {"varieties": listed} for point, listed in by_point.items()}
            return
        owners = {variety.name: self._points_of(variety) for variety in self.varieties}
        shared, points = by_point[self._name], sorted(set().union(*owners.values()))
        if all(len(own) == len(points) for own in owners.values()):
            yield "varieties", shared
        elif len(points) <= _MOST_POINTS_LISTED:
            # A gas meter must not be expected to send what the electricity meters do.
            listed = {p: {v: shared[v] for v in shared if p in owners[v]} for p in points}
            yield "points", {point: {"varieties": own} for point, own in listed.items()}
        elif not in_rows:
            yield "varieties", shared

    def _points_of(self, variety: Variety) -> set[str]:
        names = self._sample.joined(self._contents.point_columns)
        return set(names.filter(variety.rows).unique().to_pylist())

    def _interval(self, variety: Variety) -> str | None:
        """A column with few values, such as a reading at each day's end, may have its own."""
        timing, rows = self.timing, self._contents.rows
        if self._contents.variety_columns or 2 * variety.rows.sum() >= rows.sum():
            return timing.interval(variety.rows) or timing.interval(rows)
        if timing.lengths is None:
            return timing.interval(variety.rows)
        # Without an interval, totals that stand among its rows would be exported with them.
        is_mixed = np.ptp(timing.lengths[rows]) >= DAY // 2
        return timing.interval(rows) if is_mixed or timing.is_dense(variety.rows) else None

    def _marks(self) -> str | None:
        """Whether the times are starts or ends, by their header and by the first and last one."""
        start = self.timing.start
        lengths = [read_interval(one) // MICROSECOND if one else 0 for one in self.intervals]
        if self.timing.lengths is not None or not any(lengths):
            return None
        if start.is_called(vocabulary.END) != start.is_called(vocabulary.START):
            self._comments["timestamp_marks"] = "as the header says"
            return "end" if start.is_called(vocabulary.END) else "start"
        if not (short := [length for length in lengths if 0 < length < DAY]):
            return None
        if matches(as_text(start.stamps.cells), "[ T]24[:.]00").true_count:
            self._comments["timestamp_marks"] = "the file has the time 24:00"
            return "end"
        times = start.stamps.times
        local = clock_readings(Midnights().moved_to_next_day(times) if start.names[1:] else times)
        length, stamps = min(short), local[self._contents.rows]
        first, last = stamps.min() % DAY, stamps.max() % DAY
        if first == length and last == 0 and not (start.is_utc and length % (DAY // 24) == 0):
            self._comments["timestamp_marks"] = "the file begins one interval after midnight"
            return "end"
        is_read_at, is_whole_days = start.is_called(vocabulary.READ_AT), last == DAY - length
        if is_read_at and not (first == 0 and is_whole_days):
            self._comments["timestamp_marks"] = "a meter is read when its interval is over"
            return "end"
        if is_read_at or (not start.is_utc and first != 0 and (first == length or last == 0)):
            raise UsageError(
                f'{self._sample.file}: the times in "{start.names[-1]}" may mark the starts or the '
                "ends of their intervals, and a wrong guess would shift every value. Look up what "
                "the portal writes, and set `timestamp_marks` to start or end."
            )
        if not (first == 0 and is_whole_days):
            self.notes.append(
                "The times are read as the starts of their intervals, and nothing in the file "
                "confirms that. If they are the ends, set `timestamp_marks: end`."
            )
        return None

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
        stated = list(map(self._column, names))
        return stated[0] if len(stated) == 1 else stated

    def _column(self, name: str) -> str:
        """The name by which this download and the next one find a column."""
        names = self._sample.names
        if f"{name} (2)" in names:
            return f"{name} (1)"
        lasting = vocabulary.lasting_name(name)
        return lasting if list(map(vocabulary.lasting_name, names)).count(lasting) == 1 else name


def _nested(name: str, entries: Mapping[str, Any], indent: str = "") -> Iterable[str]:
    """Points and varieties, with a line for each variety."""
    yield f"{indent}{as_yaml(name, True)}:"
    if name == "varieties":
        yield from settings(entries, f"{indent}  ")
        return
    for point, own in entries.items():
        yield f"  {as_yaml(point, True)}:"
        yield from _nested("varieties", own["varieties"], "    ")
