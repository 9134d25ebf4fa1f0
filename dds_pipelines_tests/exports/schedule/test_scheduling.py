from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.calendars import Period, Window
from dds_pipelines.exports.config.activation import set_active
from dds_pipelines.exports.schedule.claims import request_runs, window_of
from dds_pipelines.exports.schedule.due_windows import Cursor, advance
from dds_pipelines.runs.flow import Level
from dds_pipelines.web.widgets.strips import strip_of
from dds_pipelines_tests.exports.conftest import VIENNA, at


@pytest.fixture
def tick(setup, ledger):
    """The ranges that the schedule newly claims at a moment."""
    setup.csv("time,load\n")

    def claimed(now, paused=()):
        known = len(ledger.find())
        setup.loaded().claim_due(ledger, at(now), paused)
        return [
            " ".join(f"{moment.astimezone(VIENNA):%d.%H:%M}" for moment in window_of(run))
            for run in ledger.find()[known:]
        ]

    return claimed


def test_the_first_run_is_at_the_start_time_and_then_one_per_period(tick):
    assert tick("2024-01-01T12:00") == tick("2024-01-02T05:59") == []
    assert tick("2024-01-02T06:00") == ["01.00:00 02.00:00"]
    assert tick("2024-01-02T05:59:40") == tick("2024-01-03T05:59") == []
    assert tick("2024-01-03T06:00") == ["02.00:00 03.00:00"]


def test_after_downtime_every_missed_window_is_claimed_once(setup, tick):
    setup.job(period="hourly")
    assert tick("2024-05-01T00:30") == ["30.23:00 01.00:00"]
    assert tick("2024-05-01T10:30") == [f"01.{h:02}:00 01.{h + 1:02}:00" for h in range(10)]
    assert tick("2024-05-01T10:31") == []


def test_downtime_over_the_start_time_loses_nothing(tick):
    assert tick("2023-12-20") == []
    assert tick("2024-01-03T07:00") == ["01.00:00 02.00:00", "02.00:00 03.00:00"]


def test_moving_the_start_time_repeats_nothing(setup, tick):
    setup.job(start="2024-05-01T01:15")
    assert len(tick("2024-05-01T01:15")) == 1
    setup.job(start="2024-05-01T02:15")
    assert tick("2024-05-01T01:30") == tick("2024-05-01T02:15") == []
    assert tick("2024-05-02T02:15") == ["01.00:00 02.00:00"]


def test_a_longer_period_first_exports_the_rest_of_its_window(setup, tick):
    setup.job(period="hourly")
    tick("2024-05-01T10:00")
    setup.job(period="daily")
    assert tick("2024-05-02T06:00") == ["01.10:00 02.00:00"]


def test_windows_that_pass_while_inactive_wait_for_a_backfill(project, tick):
    tick("2024-05-01T07:00")
    set_active(project.project_folder, "meters", False, at("2024-05-01T08:00"))
    set_active(project.project_folder, "meters", True, at("2024-05-05T08:00"))
    assert tick("2024-05-06T07:00") == ["04.00:00 05.00:00", "05.00:00 06.00:00"]


def test_a_paused_schedule_catches_up(tick):
    tick("2024-05-01T07:00")
    assert tick("2024-05-02T07:00", paused=["schedule"]) == []
    assert len(tick("2024-05-03T07:00")) == 2


@pytest.mark.parametrize("fields", [{"period": "adhoc"}, {"active": False}])
def test_adhoc_and_inactive_jobs_never_run_by_themselves(setup, tick, fields):
    setup.job(**fields)
    assert tick("2024-05-01T07:00") == []


@pytest.mark.parametrize(("asked", "count"), [("2024-05-01T03:00", 1), ("2024-05-01T06:10", 0)])
def test_a_users_run_stands_in_only_if_it_was_no_earlier(setup, ledger, tick, asked, count):
    tick("2024-04-30T07:00")
    request_runs(setup.loaded(), ledger, [Window(at("2024-04-30"), at("2024-05-01"))], at(asked))
    assert len(tick("2024-05-01T06:20")) == count


def test_a_job_is_overdue_while_a_due_window_is_unclaimed(setup, ledger, tick):
    def levels(now):
        return [concern.level for concern in setup.loaded().concerns(ledger, at(now))]

    tick("2024-05-01T07:00")
    assert (levels("2024-05-02T06:05"), levels("2024-05-02T06:30")) == ([], [Level.OVERDUE])
    tick("2024-05-02T06:30")
    assert levels("2024-05-02T06:30") == []
    strip = strip_of(setup.loaded(), ledger, at("2024-05-02T07:00"))
    assert [cell.state for cell in strip[-3:]] == ["missing", "pending", "pending"]


edits = st.fixed_dictionaries(
    {
        "period": st.sampled_from(get_args(Period)),
        "timezone": st.sampled_from(["Europe/Vienna", "Asia/Kathmandu", "America/Havana"]),
        "start": st.integers(-(10**6), 10**4).map(
            lambda n: at("2024-10-20") + timedelta(minutes=n)
        ),
    }
)


@pytest.mark.services
@given(st.lists(st.tuples(edits, st.integers(0, 20_000)), min_size=2, max_size=8))
def test_no_sequence_of_edits_and_downtimes_repeats_or_loses_a_moment(setup, steps):
    setup.csv("time,load\n")
    job, cursor, now, claimed = setup.loaded(), Cursor(), at("2024-10-20"), []
    for edit, minutes in steps:
        job, now = (
            replace(job, spec=job.spec.model_copy(update=edit)),
            now + timedelta(minutes=minutes),
        )
        windows, cursor = advance(job, cursor, now)
        assert all(window.start < window.end <= now for window in windows)
        claimed += windows
    assert all(earlier.end == later.start for earlier, later in pairwise(claimed))
