"""Finds the columns of a file that hold its times, their format, and their spacing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData, UsageError
from dds_pipelines.exports.config.source_spec import MONTH, format_interval
from dds_pipelines.exports.draft.sample import Sample
from dds_pipelines.exports.series.clocks import DAY, SECOND
from dds_pipelines.exports.series.readings import Mask, Numbers
from dds_pipelines.exports.sources.files import vocabulary
from dds_pipelines.exports.sources.files.time_columns import (
    CLOCK,
    MONTH_FORMATS,
    RowTimes,
    TimeColumns,
    clock_readings,
    lengths_of,
)
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.columns import Notation

_ROWS_TRIED = 60
_CLOCK_CELL = rf"^{CLOCK}(\.\d+)?( *[-–] *{CLOCK})?( Uhr)?$"
_CLOCKS = ("", " %H:%M", " %H:%M:%S")
# What the reader takes only when it is told. Each is tried on values of that shape alone.
_FORMATS = {
    r"^\d\d?\.\d\d?\.\d\d\b": [f"%d.%m.%y{clock}" for clock in _CLOCKS],
    r"^\d\d?/\d\d?/\d\d\b": [f"{day}/%y{clock}" for day in ("%d/%m", "%m/%d") for clock in _CLOCKS],
    r"^(19|20)\d{10}(\d\d)?$": ["%Y%m%d%H%M", "%Y%m%d%H%M%S"],
    r"^[12]\d{9}([.,]\d+)?$": ["unix"],
    r"^1\d{12}([.,]\d+)?$": ["unix_ms"],
    r"^((19|20)\d\d[-/]\d\d|(\d\d|\pL+)[-./ ](19|20)\d\d)$": MONTH_FORMATS,
}
_EITHER_ORDER = r"^\d\d?[-/]\d\d?[-/]\d{4}"


@dataclass(frozen=True, eq=False)
class TimeCandidate:
    """One or two columns that hold a time in most rows."""

    names: tuple[str, ...]
    # The settings with which they are read.
    settings: dict[str, str]
    # Set if day and month could be swapped. The times are then read with the day first.
    doubt: str | None
    stamps: RowTimes
    # The one that the file states for them, if it is not the job's.
    zone: str | None = None

    @cached_property
    def local(self) -> Numbers:
        return clock_readings(self.stamps.times)

    @cached_property
    def has_time(self) -> Mask:
        return np.asarray(self.stamps.times.local.is_valid())

    @property
    def has_offsets(self) -> bool:
        times = self.stamps.times
        return bool(times.offset.null_count == times.local.null_count)

    @property
    def is_in_other_zone(self) -> bool:
        """Then its midnight is not the one at which the portal cuts its days."""
        in_utc = self.has_offsets and not np.asarray(self.stamps.times.offset.drop_null()).any()
        return in_utc or self.zone is not None

    def is_called(self, words: vocabulary.Words) -> bool:
        return any(map(words.occur_in, self.names))


@dataclass(frozen=True)
class Timing:
    """The columns that time a file's rows."""

    start: TimeCandidate
    end: TimeCandidate | None
    # Every column that holds times, also those that are not used.
    columns: frozenset[str]

    @cached_property
    def lengths(self) -> Numbers | None:
        """Of the rows, if they state their ends."""
        ends = self.end.stamps.times if self.end else self.start.stamps.ends
        return None if ends is None else lengths_of(self.start.stamps.times, ends)

    def is_dense(self, rows: Mask) -> bool:
        """Whether most of these rows follow one another, unlike a reading at each day's end."""
        return _spacing(self.start.local[rows]) == _spacing(self.start.local[self.start.has_time])

    def interval(self, rows: Mask) -> str | None:
        """The spacing of these rows' times, or None if it is irregular."""
        if self.lengths is not None and (lengths := self.lengths[rows & (self.lengths > 0)]).size:
            # An end may be written as 00:14:59 or 00:14, so the spacing is the better witness.
            spacing, usual = _spacing(self.start.local[rows]), _commonest(lengths)
            return _named(spacing if spacing and usual <= spacing < usual * 1.5 else usual)
        return _named(_spacing(self.start.local[rows]))


def find_timing(sample: Sample, stated: tuple[str, ...]) -> Timing:
    """Choose the time columns, or take the stated ones, and find the ends that go with them."""
    stated = tuple(name if name in sample.names else name.removesuffix(" (1)") for name in stated)
    sample.require(stated)
    found = list(_candidates(sample))
    bare = [one for one in found if _is_bare_number(sample, one)]
    varying = [one for one in bare if not one.stamps.unreadable.any() and np.ptp(one.local)]
    found = [one for one in found if one not in bare] or varying[:1]
    if stated and not any(one.names == stated for one in found):
        found += filter(None, [_candidate(sample, stated)])
    pairs = [(start, end) for start in found for end in found if _is_end_of(end, start)]
    starts = [one for one in found if one not in [end for _, end in pairs]] or found
    if stated:
        starts = [one for one in found if one.names == stated]
    if not starts:
        names = ", ".join(f'"{name[:40]}"' for name in sample.names[:10])
        raise UsageError(
            f"{sample.file}: no column holds times in most rows. The columns are {names}. If they "
            "are not, set `delimiter` or `header_line`; else set `time_column` and `time_format`."
        )
    start = max(starts, key=lambda one: (len(np.unique(one.local)), one.has_offsets))
    end = next((end for first, end in pairs if first is start), None)
    return Timing(start, end, frozenset(name for one in found for name in one.names))


def _candidates(sample: Sample) -> Iterator[TimeCandidate]:
    """A clock goes with the nearest date to its left, or else with the first one."""
    singles = {name: one for name in sample.names if (one := _candidate(sample, (name,)))}
    days = [name for name, one in singles.items() if not (one.local % DAY).any()]
    clocks = [name for name in sample.names if _is_clock(sample, name)]
    if len(clocks) >= 24 or sum(bool(re.match(CLOCK, name)) for name in sample.names) >= 24:
        raise BadData(
            f"{sample.file} has a row for each day and a column for each time of day. Only files "
            "with a row for each time are read, so download it in that form."
        )
    for clock in clocks if days else ():
        left = [day for day in days if sample.names.index(day) < sample.names.index(clock)]
        if both := _candidate(sample, (left[-1] if left else days[0], clock)):
            singles.pop(both.names[0], None)
            yield both
    yield from singles.values()


def _is_clock(sample: Sample, name: str) -> bool:
    text = sample.text(name).drop_null()[:_ROWS_TRIED]
    if vocabulary.HOUR.occur_in(name) and matches(text, r"^([01]?\d|2[0-5])$").true_count == len(
        text
    ):
        return len(text) > 0
    # 12.30 is rather a number, unless the header says otherwise.
    has_mark = vocabulary.TIME.occur_in(name) or pc.match_substring(text, ":").true_count
    return bool(has_mark and 2 * matches(text, _CLOCK_CELL).true_count > len(text))


def _candidate(sample: Sample, names: tuple[str, ...]) -> TimeCandidate | None:
    text = sample.text(names[0])
    top = sample.rows.where(np.asarray(text.is_valid())).head(_ROWS_TRIED)
    choices = list(_settings(sample, text.drop_null()[:_ROWS_TRIED]))
    counts = [_count(_read(sample, names, settings, top)) for settings in choices]
    if not choices or not max(counts) or (3 * max(counts) < len(top) and len(top) > 10):
        return None
    tried = [
        (settings, _read(sample, names, settings, sample.rows))
        for settings, count in zip(choices, counts, strict=True)
        if count
    ]
    most = max(_count(stamps) for _, stamps in tried)
    (settings, stamps), *others = (pair for pair in tried if _count(pair[1]) == most)
    doubt = None
    for other, read in others:
        if not read.times.local.equals(stamps.times.local):
            choice = " or ".join(f'"{next(iter(one.values()))}"' for one in (settings, other))
            doubt = (
                f'{sample.file}, column "{names[0]}": no date tells whether the day or the month '
                f"comes first. Set `{next(iter(settings))}` to {choice}."
            )
    return TimeCandidate(names, settings, doubt, stamps)


def _is_bare_number(sample: Sample, one: TimeCandidate) -> bool:
    """A meter's number or reading may look like Unix time or like 20240131."""
    is_number = matches(sample.text(one.names[0]), r"^\d{8,}([.,]\d+)?$").true_count
    return bool(is_number) and len(one.names) == 1 and not one.is_called(vocabulary.TIME)


def _settings(sample: Sample, text: pa.Array) -> Iterator[dict[str, str]]:
    """The settings that are worth a try for a column that starts with these values."""
    if not matches(text, r"\d\d").true_count:
        return
    if sample.options.time_format:
        yield {}
    elif matches(text, _EITHER_ORDER).true_count and not sample.options.date_order:
        yield from ({"date_order": order} for order in ("dmy", "mdy"))
    else:
        yield {}
        ruled_out = {"dmy": "%m/%d", "mdy": "%d/%m", None: "?"}[sample.options.date_order]
        for shape, formats in _FORMATS.items():
            if matches(text, shape).true_count:
                yield from ({"time_format": f} for f in formats if not f.startswith(ruled_out))


def _read(
    sample: Sample, names: tuple[str, ...], settings: dict[str, str], rows: Batch
) -> RowTimes:
    update: dict[str, Any] = {"date_order": sample.options.date_order or "dmy", **settings}
    notation: Notation = sample.options.model_copy(update=update)
    return TimeColumns(sample, names, notation).read(rows)


def _count(stamps: RowTimes) -> int:
    return int(len(stamps.times.local) - stamps.times.local.null_count)


def _is_end_of(end: TimeCandidate, start: TimeCandidate) -> bool:
    """The same time in another zone may also lie an hour later, so the names count too."""
    if end is start or start.stamps.ends is not None:
        return False
    if start.is_called(vocabulary.END) or (
        end.is_called(vocabulary.START) and not end.is_called(vocabulary.END)
    ):
        return False
    lengths = lengths_of(start.stamps.times, end.stamps.times)
    if 2 * np.count_nonzero(lengths > 0) <= np.count_nonzero(start.has_time):
        return False
    usual, spacing = _commonest(lengths[lengths > 0]), _spacing(start.local[start.has_time])
    is_named = end.is_called(vocabulary.END) or start.is_called(vocabulary.START)
    return is_named and (not spacing or spacing / 2 < usual <= spacing * 1.2)


def _spacing(local: Numbers) -> int:
    """The usual step between distinct times, or 0 if most steps are no multiple of it."""
    times = np.unique(local)
    if not len(steps := np.diff(times)):
        return 0
    moments = times.astype("datetime64[us]")
    months = moments.astype("datetime64[M]")
    is_edge = (moments - months < np.timedelta64(1, "D")) | (
        months + 1 - moments <= np.timedelta64(1, "D")
    )
    if is_edge.all() and 28 * DAY <= np.median(steps) <= 31 * DAY:
        return 31 * DAY
    usual = _commonest(steps)
    is_regular = np.mean(steps == usual) >= 0.5 and np.mean(steps % usual == 0) >= 0.95
    return usual if is_regular else 0


def _commonest(numbers: Numbers) -> int:
    distinct, counts = np.unique(numbers, return_counts=True)
    return int(distinct[counts.argmax()])


def _named(length: int) -> str | None:
    if 27 * DAY <= length <= 31 * DAY:
        return format_interval(MONTH)
    if not length or length % SECOND or DAY % length:
        return None
    return format_interval(timedelta(microseconds=length))
