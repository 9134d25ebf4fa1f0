"""Exported time stays exported when the period changes, and unexported time is reported."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.calendars import EPOCH, Window, subtract
from dds_pipelines.exports.config.activation import set_active
from dds_pipelines.exports.schedule.claims import window_of
from dds_pipelines.web.widgets.strips import strip_of
from dds_pipelines_tests.exports.conftest import at


@pytest.fixture(autouse=True)
def readings(setup):
    rows = (f"2024-05-0{day} {hour:02}:00,1\n" for day in (1, 2, 3) for hour in range(24))
    setup.csv("time,load\n" + "".join(rows), interval="1h")


def missing(setup, start="2024-05-01", end="2024-05-04"):
    runs = setup.backfill(start, end, "--missing", "--dry-run").json["runs"]
    return [f"{run['from'][8:13]} {run['to'][8:13]}" for run in runs]


def strip(setup, ledger, now):
    return [cell.title.rpartition(": ")[2] for cell in strip_of(setup.loaded(), ledger, at(now))]


def test_days_that_were_exported_cover_their_hours(setup, ledger):
    setup.export()
    setup.job(period="hourly")
    assert missing(setup, end="2024-05-02T02:00") == ["02T00 02T01", "02T01 02T02"]
    assert strip(setup, ledger, "2024-05-02T02:00") == ["success"] * 22 + ["not exported"] * 2


@pytest.mark.services
def test_hours_that_were_exported_cover_their_days_and_the_rest_is_missing(setup, ledger):
    setup.job(period="hourly")
    setup.backfill("2024-05-01", "2024-05-02T10:00")
    setup.job(period="daily")
    assert missing(setup) == ["02T10 03T00", "03T00 04T00"]
    assert strip(setup, ledger, "2024-05-04T12:00")[-3:] == [
        "success",
        "partly exported",
        "not exported",
    ]
    assert [
        r["rows"] for r in setup.backfill("2024-05-01", "2024-05-04", "--missing").json["runs"]
    ] == [14, 24]
    assert (missing(setup), strip(setup, ledger, "2024-05-04T12:00")[-3:]) == ([], ["success"] * 3)


def test_a_few_hours_exported_by_hand_do_not_split_their_day(setup, ledger):
    setup.export("--from", "2024-05-01", "--to", "2024-05-02T10:00")
    assert missing(setup) == ["02T00 03T00", "03T00 04T00"]
    assert strip(setup, ledger, "2024-05-04T12:00")[-3:] == [
        "success",
        "not exported",
        "not exported",
    ]


def test_an_incomplete_day_is_revised_whole_after_the_job_has_become_hourly(setup, project, ledger):
    project.write("data/more.csv", "time,load\n2024-05-04 00:00,1\n")
    setup.export("--from", "2024-05-04", "--to", "2024-05-05")
    setup.job(period="hourly")
    assert set(strip(setup, ledger, "2024-05-05")) == {"incomplete"}
    assert missing(setup, "2024-05-04", "2024-05-05") == []
    project.write("data/late.csv", "time,load\n2024-05-04 01:00,1\n")
    assert missing(setup, "2024-05-04", "2024-05-05") == ["04T00 05T00"]


@pytest.mark.parametrize("start", ["2024-01-02T06:00", "2024-05-02T20:00"])
def test_a_change_of_period_while_inactive_for_a_minute_loses_no_hour(
    setup, project, ledger, start
):
    setup.loaded().claim_due(ledger, at("2024-05-02T06:00"), ())
    set_active(project.project_folder, "meters", False, at("2024-05-02T18:10"))
    setup.job(period="hourly", active=False, start=start)
    set_active(project.project_folder, "meters", True, at("2024-05-02T18:11"))
    setup.loaded().claim_due(ledger, at("2024-05-02T20:01"), ())
    claimed = [window_of(run) for run in ledger.find()]
    assert len(claimed) == 21 and claimed[0].start == at("2024-05-01")
    assert subtract(Window(at("2024-05-01"), at("2024-05-02T20:00")), claimed) == []
    assert list(setup.loaded().concerns(ledger, at("2024-05-02T20:01"))) == []


def test_time_skipped_while_inactive_is_a_warning_until_its_backfill(setup, project, ledger, dds):
    setup.loaded().claim_due(ledger, at("2024-05-01T06:00"), ())
    set_active(project.project_folder, "meters", False, at("2024-05-01T08:00"))
    set_active(project.project_folder, "meters", True, now := at("2024-05-04T08:00"))
    setup.loaded().claim_due(ledger, now, ())
    (concern,) = setup.loaded().concerns(ledger, now)
    command = concern.next_step.split("`")[1].split()[1:]
    assert [run["from"][8:10] for run in dds(*command, "--json").json["runs"]] == ["01", "02"]
    assert list(setup.loaded().concerns(ledger, now)) == []


ranges = st.lists(st.integers(0, 20), min_size=2, max_size=2, unique=True).map(sorted)


@given(ranges, st.lists(ranges, max_size=5))
def test_subtracting_ranges_agrees_with_sets(whole, others):
    def window(bounds):
        return Window(*(EPOCH + timedelta(days=n) for n in bounds))

    parts = subtract(window(whole), map(window, others))
    left = [day for part in parts for day in range(*((m - EPOCH).days for m in part))]
    assert left == sorted(set(range(*whole)).difference(*(range(*other) for other in others)))
    assert all(part.start < part.end for part in parts)
