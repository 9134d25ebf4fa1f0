from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from typing import get_args
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.core.calendars import (
    MICROSECOND,
    Calendar,
    Period,
    clock_changes,
    parse_range,
    parse_time,
)
from dds_pipelines.core.errors import UsageError

VIENNA = ZoneInfo("Europe/Vienna")
# Changes at midnight, by half an hour or by a whole day, and offsets of 30 and 45 minutes.
ODD_ZONES = [
    *(f"America/{city}" for city in ("Sao_Paulo", "Havana", "Nuuk", "St_Johns", "Caracas")),
    *("Asia/Beirut", "Asia/Kathmandu", "Australia/Lord_Howe", "Antarctica/Troll"),
    *("Pacific/Apia", "Pacific/Chatham"),
]
zones = st.sampled_from(ODD_ZONES) | st.sampled_from(sorted(available_timezones()))
periods = st.sampled_from(get_args(Period))


@st.composite
def calendars_and_moments(draw):
    """Mostly close to a clock change."""
    zone, year = ZoneInfo(draw(zones)), draw(st.integers(1990, 2036))
    seconds = [change.at for change in clock_changes(zone, year)]
    near = draw(st.sampled_from(seconds or [datetime(year, 1, 1, tzinfo=UTC).timestamp()]))
    shift = draw(st.integers(-7200, 7200) | st.integers(-(10**7), 10**7))
    return Calendar(draw(periods), zone), datetime.fromtimestamp(near + shift, UTC)


def at(text):
    return parse_time(text, VIENNA)


@pytest.mark.services
@settings(max_examples=1500)
@given(calendars_and_moments())
def test_windows_tile_time_without_gap_or_overlap(case):
    calendar, moment = case
    window = calendar.containing(moment)
    assert window.start <= moment < window.end
    for _ in range(8):
        assert calendar.containing(window.start) == window
        assert calendar.containing(window.end - MICROSECOND) == window
        following = calendar.containing(window.end)
        assert following.start == window.end
        assert calendar.last_full(following.start) == window
        window = following


@pytest.mark.services
@settings(max_examples=500)
@given(calendars_and_moments(), st.datetimes(datetime(2020, 1, 1), datetime(2030, 1, 1)))
def test_each_window_is_due_after_its_end_and_in_order(case, first_run):
    calendar, moment = case
    start = calendar.containing(moment).start
    windows = list(islice(calendar.pieces(start, start + timedelta(days=4000)), 6))
    dues = [calendar.due_at(window, first_run) for window in windows]
    assert all(due >= window.end for due, window in zip(dues, windows, strict=True))
    assert all(earlier <= later for earlier, later in pairwise(dues))
    assert calendar.latest_due(dues[2], first_run).end >= windows[2].end
    assert calendar.latest_due(dues[2] - MICROSECOND, first_run).end < windows[2].end


@pytest.mark.parametrize(
    ("period", "now", "start", "end"),
    [
        ("quarter_hourly", "2024-05-23T22:08", "2024-05-23T21:45", "2024-05-23T22:00"),
        ("hourly", "2024-05-23T22:00", "2024-05-23T21:00", "2024-05-23T22:00"),
        ("daily", "2024-03-31T07:00", "2024-03-30", "2024-03-31"),
        ("weekly", "2024-05-26T23:59", "2024-05-13", "2024-05-20"),
        ("monthly", "2024-03-31", "2024-02-01", "2024-03-01"),
        ("quarterly", "2024-05-23", "2024-01-01", "2024-04-01"),
        ("yearly", "2024-01-01", "2023-01-01", "2024-01-01"),
    ],
)
def test_last_full_period(period, now, start, end):
    assert Calendar(period, VIENNA).last_full(at(now)) == (at(start), at(end))


def test_days_of_clock_changes_have_92_and_100_quarter_hours():
    quarters = Calendar("quarter_hourly", VIENNA)
    assert len(list(quarters.pieces(at("2024-03-31"), at("2024-04-01")))) == 92
    assert len(list(quarters.pieces(at("2024-10-27"), at("2024-10-28")))) == 100


def test_hours_follow_the_zones_clock():
    zone = ZoneInfo("Asia/Kathmandu")
    window = Calendar("hourly", zone).containing(parse_time("2024-01-01T10:50", zone))
    assert window.formatted(zone) == "2024-01-01T10:00+05:45 to 2024-01-01T11:00+05:45"


def dues(period, first_run, start, end):
    calendar = Calendar(period, VIENNA)
    return [
        calendar.due_at(window, first_run).astimezone(VIENNA).isoformat(timespec="minutes")
        for window in calendar.pieces(at(start), at(end))
    ]


def test_half_past_two_runs_once_on_the_days_that_lack_or_repeat_it():
    first = datetime(2024, 1, 1, 2, 30)
    spring = ["2024-03-31T03:30+02:00", "2024-04-01T02:30+02:00"]
    autumn = ["2024-10-27T02:30+02:00", "2024-10-28T02:30+01:00"]
    assert dues("daily", first, "2024-03-30", "2024-04-01") == spring
    assert dues("daily", first, "2024-10-26", "2024-10-28") == autumn


def test_a_start_on_the_31st_runs_in_february_too():
    found = dues("monthly", datetime(2024, 1, 31, 6), "2024-01-01", "2024-03-01")
    assert found == ["2024-02-29T06:00+01:00", "2024-03-31T06:00+02:00"]


@pytest.mark.parametrize(
    ("start", "end", "complaint"),
    [
        ("27.10.2024", "2024-10-28", "not an ISO 8601 time"),
        ("2024-10-27T02:30", "2024-10-28", r"02:30:00\+02:00 or .*02:30:00\+01:00"),
        ("2024-03-31T02:30", "2024-10-28", "skips or repeats"),
        ("2024-10-28", "2024-10-28", "is empty"),
        ("2024-10-28", "9999-12-31", "out of range"),
    ],
)
def test_unclear_ranges_are_refused(start, end, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_range(start, end, VIENNA)


@pytest.mark.parametrize(
    "text",
    ["2024-05-01+02:00", "2024-05-01T06.30", "2024-05-01 06:30,5", "2024-05-01T06:00+05.30"],
)
def test_a_time_that_python_would_misread_is_refused(text):
    with pytest.raises(UsageError, match="not an ISO 8601 time"):
        at(text)


@pytest.mark.parametrize(
    "text", ["20240501T0630", "2024-05-01 06:30:00,0", "2024-W18-3t04:30z", "2024-05-01 05:30 +01"]
)
def test_each_spelling_of_a_time_means_the_same(text):
    assert at(text) == at("2024-05-01T06:30")
