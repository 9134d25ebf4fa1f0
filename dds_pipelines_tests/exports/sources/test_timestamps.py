"""What a timestamp means: the end of an interval, a date alone, a day without a midnight."""

import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines_tests.exports.conftest import Export


def table(*times):
    return "time,load\n" + "".join(f"{time},{n}\n" for n, time in enumerate(times))


def every(minutes, first, count, suffix=""):
    start = datetime.fromisoformat(first)
    return [f"{start + n * timedelta(minutes=minutes)}{suffix}" for n in range(count)]


def stamps(export):
    return [row["timestamp"] for row in export.rows()]


def store_in_sqlite(setup, times, **fields):
    with closing(sqlite3.connect(setup.project.root / "plant.db")) as database, database:
        database.executescript("""
            CREATE TABLE series (id, station); INSERT INTO series VALUES (1, 'A');
            CREATE TABLE readings (series_id, ts, value)""")
        database.executemany("INSERT INTO readings VALUES (1, ?, 5)", [[time] for time in times])
    setup.sql_source("sqlite:///plant.db", timezone="Europe/Vienna", **fields)


def test_a_value_belongs_to_the_window_of_the_interval_that_it_ends(setup):
    times = "02.05.2024 23:45", "03.05.2024 00:00", "03.05.2024 00:15"
    setup.csv(table(*times), interval="15min", timestamp_marks="end")
    runs = setup.backfill("2024-05-02", "2024-05-04").json["runs"]
    assert [Export(run["file"]).lines for run in runs] == [
        ["A,load,2024-05-02T23:30:00+02:00,0", "A,load,2024-05-02T23:45:00+02:00,1"],
        ["A,load,2024-05-03T00:00:00+02:00,2"],
    ]


@pytest.mark.parametrize(
    ("zone", "end", "start"),
    [
        ("Europe/Vienna", "2024-03-31 24:00", "2024-03-31T00:00:00+01:00"),
        ("Europe/Vienna", "2024-10-28", "2024-10-27T00:00:00+02:00"),
        ("Europe/Vienna", "2024-03-31 06:00", "2024-03-30T06:00:00+01:00"),
        ("Europe/Vienna", "2024-03-31T22:00Z", "2024-03-31T00:00:00+01:00"),
        ("America/Sao_Paulo", "2018-11-04", "2018-11-03T00:00:00-03:00"),
        ("America/Sao_Paulo", "2018-11-05", "2018-11-04T01:00:00-02:00"),
    ],
)
def test_a_day_that_ends_began_a_day_earlier_by_the_clock(setup, zone, end, start):
    setup.job(timezone=zone)
    source_zone = "UTC" if end.endswith("Z") else zone
    setup.csv(table(end), interval="1d", timestamp_marks="end", timezone=source_zone)
    minute_later = (datetime.fromisoformat(start) + timedelta(minutes=1)).isoformat()
    assert stamps(setup.export("--from", start, "--to", minute_later)) == [start]


@pytest.mark.parametrize(
    ("times", "sign"),
    [
        (["01.05.2024 23:45", "01.05.2024 24:00"], "has the time 24:00"),
        (every(15, "2024-05-01 00:15", 96), "begins one interval after midnight"),
        (every(15, "2024-05-01 00:15", 96)[::-1], "begins one interval after midnight"),
        (every(15, "2024-04-30 22:15", 96, "Z"), "begins one interval after midnight"),
    ],
)
def test_signs_of_end_stamps_stop_the_source_until_it_says_what_they_are(setup, dds, times, sign):
    setup.csv(table(*times), interval="15min")
    assert f"data/readings.csv {sign}" in setup.failure()
    assert "timestamp_marks: end" in dds("check").out
    for marks, count in (("start", len(times) - 1), ("end", len(times))):
        setup.csv(table(*times), interval="15min", timestamp_marks=marks)
        assert len(setup.export().lines) == count


@pytest.mark.parametrize(
    ("times", "interval"),
    [
        (every(15, "2024-05-01 00:00", 97), "15min"),
        (every(15, "2024-05-01 00:15", 95), "15min"),
        (every(15, "2024-05-01 00:15", 96), None),
        (every(60, "2024-01-24 00:00", 24, "Z"), "1h"),
        (["2024-05-01", "2024-05-02"], "1d"),
        (["2024-05-01 00:00"] * 3, "15min"),
    ],
)
def test_ordinary_files_pass_the_checks(setup, dds, times, interval):
    setup.csv(table(*times), interval=interval)
    assert dds("check").code == 0


def test_a_database_with_the_time_24_00_is_stopped_too(setup):
    store_in_sqlite(setup, ["2024-05-01 23:00", "2024-05-01 24:00"], interval="1h")
    assert "the database has the time 24:00" in setup.failure()


def test_end_stamps_need_an_interval(setup):
    setup.csv(table("2024-05-01 10:00"), timestamp_marks="end")
    assert "Set `interval`" in setup.failure()


@pytest.mark.parametrize("kind", ["csv", "parquet", "sqlite", "postgres"])
def test_dates_alone_cannot_carry_quarter_hours(setup, project, dds, kind):
    if kind == "csv":
        setup.csv(table(*["01.05.2024"] * 4), interval="15min")
    elif kind == "parquet":
        columns = {"time": [datetime(2024, 5, 1)] * 96, "load": range(96)}
        pq.write_table(pa.table(columns), project.root / "in.parquet")
        setup.csv("", path="in.parquet", interval="15min")
    elif kind == "sqlite":
        store_in_sqlite(setup, ["2024-05-01"] * 4, interval="15min")
    else:
        setup.postgres((1, "2024-05-01", 1), time="date", timezone="UTC", interval="15min")
    check = dds("check")
    assert check.code != 0 and "dates without a time of day" in check.out
    assert "dates without a time of day" in setup.failure()


def test_many_meters_at_one_midnight_are_not_taken_for_dates(setup):
    rows = "".join(f"2024-05-01 00:00,M{n},1\n" for n in range(20))
    fields = {"point_column": "meter", "value_column": "load", "points": {}}
    setup.csv(f"time,meter,load\n{rows}", interval="15min", **fields)
    assert len(setup.export().lines) == 20


def test_a_period_is_not_read_as_a_time_with_an_offset(setup):
    setup.csv(table("01.05.2024 09:00-10:00"), interval="1h")
    assert stamps(setup.export()) == ["2024-05-01T09:00:00+02:00"]


@pytest.mark.parametrize(
    ("zone", "days"),
    [
        ("America/Sao_Paulo", ["2018-11-03", "2018-11-04", "2018-11-05", "2018-11-06"]),
        ("America/Havana", ["2024-11-02", "2024-11-03", "2024-11-04", "2024-11-05"]),
    ],
)
def test_a_day_with_no_midnight_or_two_has_one_daily_value(setup, zone, days):
    setup.job(timezone=zone, backfill_from="2018-01-01")
    setup.csv(table(*days), interval="1d", timezone=zone)
    runs = setup.backfill(days[0], days[-1]).json["runs"]
    assert [(r["expected"], r["delivered"], r["warnings"]) for r in runs] == [(1, 1, [])] * 3
    setup.csv(table(days[0], days[2]), interval="1d", timezone=zone)
    (gap,) = setup.export("--from", days[0], "--to", days[-1]).manifest["gaps"]
    assert (gap["from"][:10], gap["to"][:16]) == (days[1], f"{days[2]}T00:00")


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize(("marks", "first"), [("start", "00:00"), ("end", "06:00")])
def test_six_hourly_values_have_no_gap_at_a_clock_change(setup, day, marks, first):
    setup.csv(table(*every(360, f"{day} {first}", 4)), interval="6h", timestamp_marks=marks)
    next_day = (datetime.fromisoformat(day) + timedelta(days=1)).isoformat()
    export = setup.export("--from", day, "--to", next_day)
    assert [stamp[11:13] for stamp in stamps(export)] == ["00", "06", "12", "18"]
    assert (export.manifest["counts"]["expected"], export.manifest["warnings"]) == (4, [])
