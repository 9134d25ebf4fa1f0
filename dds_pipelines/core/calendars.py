"""Periods, their windows and when each is due.

Windows are half-open, cut by a zone's clock, and held in UTC, because Python compares and
subtracts times within any other zone by the wall clock.
"""

import re
from calendar import monthrange
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from typing import Literal, NamedTuple, TypeAlias
from zoneinfo import ZoneInfo

from dds_pipelines.core.errors import UsageError

Period: TypeAlias = Literal[
    "quarter_hourly", "hourly", "daily", "weekly", "monthly", "quarterly", "yearly"
]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
YEARS = range(1900, 2200)
_QUARTER_HOUR = timedelta(minutes=15)
_MINUTES = {"quarter_hourly": 15, "hourly": 60}
_DAYS = {"daily": 1, "weekly": 7}
_MONTHS = {"monthly": 1, "quarterly": 3, "yearly": 12}
# Python alone takes any sign for the T and any fraction for one of seconds: it would read
# 2024-10-27+01:00 as one o'clock, and 06.30 as 06:00:00.3.
_ISO_TIME = re.compile(
    r"\d{4}-?(\d\d-?\d\d|W\d\d(-?\d)?)"
    r"([T ]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)? ?(Z|[+-]\d\d(:?\d\d){0,2})?)?"
)


class Window(NamedTuple):
    """A range of time whose end is excluded."""

    start: datetime
    end: datetime

    def formatted(self, zone: ZoneInfo) -> str:
        return " to ".join(format_time(moment, zone) for moment in self)


def subtract(window: Window, others: Iterable[Window]) -> list[Window]:
    """The parts of the window that none of the others covers."""
    left, start = [], window.start
    for other in sorted(others):
        if start < (end := min(other.start, window.end)):
            left.append(Window(start, end))
        start = max(start, other.end)
    return [*left, Window(start, window.end)] if start < window.end else left


@dataclass(frozen=True)
class Calendar:
    """The windows of one period in one time zone."""

    period: Period
    zone: ZoneInfo
    # Where days, weeks and months begin on the clock.
    day_start: time = time()

    def containing(self, moment: datetime) -> Window:
        moment = moment.astimezone(UTC)
        if self.period in _MINUTES:
            start = moment - (moment - EPOCH) % _QUARTER_HOUR
            end = start + _QUARTER_HOUR
            while not self._is_boundary(start):
                start -= _QUARTER_HOUR
            while not self._is_boundary(end):
                end += _QUARTER_HOUR
            return Window(start, end)
        day = self._first_day(moment.astimezone(self.zone).date())
        # `day_start`, or a clock change at midnight, can put a moment in another date's window.
        while self._start_of(day) > moment:
            day = self._shifted(day, -1)
        while self._start_of(self._shifted(day, 1)) <= moment:
            day = self._shifted(day, 1)
        return Window(self._start_of(day), self._start_of(self._shifted(day, 1)))

    def last_full(self, now: datetime) -> Window:
        return self.containing(self.containing(now).start - MICROSECOND)

    def pieces(self, start: datetime, end: datetime) -> Iterator[Window]:
        """The range cut at each boundary. Only the first and last piece can be partial."""
        start, end = start.astimezone(UTC), end.astimezone(UTC)
        while start < end:
            stop = min(self.containing(start).end, end)
            yield Window(start, stop)
            start = stop

    def is_window(self, window: Window) -> bool:
        return self.containing(window.start) == window

    def due_at(self, window: Window, first_run: datetime) -> datetime:
        """The moment that lies in the following period as `first_run` lies in its own.

        `first_run` is a clock reading, so that a 02:30 that one day lacks stays 02:30.
        """
        if minutes := _MINUTES.get(self.period):
            delay = timedelta(minutes=first_run.minute % minutes, seconds=first_run.second)
            return window.end + delay
        day = self._first_day(window.end.astimezone(self.zone).date())
        if first_run < datetime.combine(self._first_day(first_run.date()), self.day_start):
            day = self._shifted(day, 1)
        if months := _MONTHS.get(self.period):
            day = _add_months(day, (first_run.month - 1) % months)
            day = day.replace(day=min(first_run.day, monthrange(day.year, day.month)[1]))
        else:
            day += timedelta(days=first_run.weekday() % _DAYS[self.period])
        due = datetime.combine(day, first_run.time(), self.zone).astimezone(UTC)
        return max(due, window.end)

    def latest_due(self, now: datetime, first_run: datetime) -> Window:
        window = self.last_full(now)
        while self.due_at(window, first_run) > now:
            window = self.last_full(window.start)
        return window

    def cron(self, first_run: datetime | None = None) -> str:
        """Return a cron expression for the windows' due times, or starts. It may tick too often."""
        if first_run is None:
            start = time() if self.period in _MINUTES else self.day_start
            first_run = datetime.combine(date(2001, 1, 1), start)
        if minutes := _MINUTES.get(self.period):
            return f"{_every(first_run.minute % minutes, 60, minutes)} * * * *"
        clock = f"{first_run.minute} {first_run.hour}"
        if months := _MONTHS.get(self.period):
            day = first_run.day if first_run.day <= 28 else _every(28, first_run.day + 1, 1)
            chosen = _every((first_run.month - 1) % months + 1, 13, months) if months > 1 else "*"
            return f"{clock} {day} {chosen} *"
        return f"{clock} * * {first_run.isoweekday() % 7 if self.period == 'weekly' else '*'}"

    def _is_boundary(self, quarter: datetime) -> bool:
        if self.period == "quarter_hourly":
            return True
        return quarter.astimezone(self.zone).minute < 15

    def _first_day(self, day: date) -> date:
        if months := _MONTHS.get(self.period):
            return date(day.year, day.month - (day.month - 1) % months, 1)
        return day - timedelta(days=day.weekday() % _DAYS[self.period])

    def _shifted(self, day: date, periods: int) -> date:
        if months := _MONTHS.get(self.period):
            return _add_months(day, months * periods)
        return day + timedelta(days=_DAYS[self.period] * periods)

    def _start_of(self, day: date) -> datetime:
        return datetime.combine(day, self.day_start, self.zone).astimezone(UTC)


def _add_months(first: date, months: int) -> date:
    year, month = divmod(first.year * 12 + first.month - 1 + months, 12)
    return date(year, month + 1, 1)


def _every(first: int, stop: int, step: int) -> str:
    return ",".join(map(str, range(first, stop, step)))


def read_time(text: str) -> datetime:
    """Parse ISO 8601, with or without an offset. Raises ValueError."""
    try:
        if not _ISO_TIME.fullmatch(written := text.strip().upper()):
            raise ValueError(text)
        moment = datetime.fromisoformat(written)
    except ValueError:
        remedy = "Write it like 2024-10-27, 2024-10-27T06:00 or 2024-10-27T06:00+01:00."
        raise ValueError(f'"{text}" is not an ISO 8601 time. {remedy}') from None
    if moment.year not in YEARS:
        raise ValueError(f'"{text}" is out of range. Use the years {YEARS[0]} to {YEARS[-1]}.')
    return moment


def in_utc(moment: datetime, zone: ZoneInfo) -> datetime:
    """Convert a time to UTC.

    Without an offset, a repeated time is the first, and a skipped one keeps the old offset.
    """
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(UTC)


def parse_time(text: str, zone: ZoneInfo, day_start: time = time()) -> datetime:
    """Read a time that a user typed. One that a clock change repeats or skips is refused."""
    try:
        moment = read_time(text)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not re.search("[T ]", text.strip().upper()):
        moment = datetime.combine(moment, day_start)
    elif moment.tzinfo is None and moment.time() != time():
        first, second = (moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
        if first.utcoffset() != second.utcoffset():
            raise UsageError(
                f'A clock change in {zone.key} skips or repeats "{text}". '
                f"Write {first.isoformat()} or {second.isoformat()}."
            )
    return in_utc(moment, zone)


def parse_range(start: str, end: str, zone: ZoneInfo, day_start: time = time()) -> Window:
    """Read a range that a user typed, and refuse an empty one."""
    window = Window(parse_time(start, zone, day_start), parse_time(end, zone, day_start))
    if window.start >= window.end:
        raise UsageError(f"The range {window.formatted(zone)} is empty. Its end is exclusive.")
    return window


def format_time(moment: datetime, zone: ZoneInfo) -> str:
    """Format a moment in ISO 8601 in a zone, with seconds only if it has any."""
    exact = moment.second or moment.microsecond
    return moment.astimezone(zone).isoformat(timespec="auto" if exact else "minutes")


def microseconds(moment: datetime) -> int:
    """Return a moment as microseconds since 1970."""
    return (moment - EPOCH) // MICROSECOND


def moment_at(microseconds: int) -> datetime:
    """Return the moment that lies so many microseconds after 1970."""
    return EPOCH + int(microseconds) * MICROSECOND


class ClockChange(NamedTuple):
    """A change of a zone's offset: its moment and the offsets on either side, all in seconds."""

    at: int
    before: int
    after: int


def offset_at(zone: ZoneInfo, second: int) -> int:
    """Return a zone's offset in seconds east of UTC, at a second since 1970."""
    offset = (EPOCH + timedelta(seconds=second)).astimezone(zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0


@cache
def clock_changes(zone: ZoneInfo, year: int) -> tuple[ClockChange, ...]:
    """Return the changes of a zone's offset in one year."""
    first, last = (int(datetime(y, 1, 1, tzinfo=UTC).timestamp()) for y in (year, year + 1))
    changes, before = [], offset_at(zone, first)
    for day in range(first, last, 86_400):
        if (after := offset_at(zone, day + 86_400)) != before:
            low, high = day, day + 86_400
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset_at(zone, middle) == before else (low, middle)
            changes.append(ClockChange(high, before, after))
            before = after
    return tuple(changes)
