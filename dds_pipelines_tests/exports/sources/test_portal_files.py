"""Files as portals write them: times in several forms, odd rows, and flags."""

import random
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines_tests.exports.conftest import COLUMNS, VIENNA, Export


def pairs(export):
    return [(row["timestamp"][5:-6], row["value"]) for row in export.rows()]


TWO = [("05-01T23:30:00", "1"), ("05-01T23:45:00", "2")]


@pytest.mark.parametrize(
    ("first", "second", "fields"),
    [
        ("01.05.2024 23:30 - 01.05.2024 23:45", "01.05.2024 23:45 - 02.05.2024 00:00", {}),
        ("2024-05-01 23:30 to 2024-05-01 23:45", "2024-05-01 23:45 – 24:00", {}),
        ("01.05.2024 23:30-23:45 Uhr", "01.05.2024 23:45-00:00 Uhr", {}),
        ("2024-05-01T21:30Z/2024-05-01T21:45Z", "2024-05-01T21:45Z/2024-05-01T22:00Z", {}),
        ("5/1/2024 11:30 PM - 11:45 PM", "5/1/2024 11:45 PM - 12:00 AM", {"date_order": "mdy"}),
        ("1714599000", "1714599900.000", {"time_format": "unix", "timezone": None}),
        ("1714599000000", "1714599900000", {"time_format": "unix_ms"}),
    ],
)
def test_ranges_and_unix_time(setup, first, second, fields):
    setup.csv(f"time;load\n{first};1\n{second};2\n", interval="15min", **fields)
    assert pairs(setup.export()) == TWO


def test_unix_time_keeps_its_fractions_from_text_and_from_floats(setup, project):
    setup.csv("time;load\n1714599000,1234567;1\n", time_format="unix")
    assert pairs(setup.export()) == [("05-01T23:30:00.123456", "1")]
    pq.write_table(pa.table({"time": [1714599000.1], "load": [1]}), project.root / "in.parquet")
    setup.csv("", path="in.parquet", time_format="unix")
    assert pairs(setup.export()) == [("05-01T23:30:00.100000", "1")]
    setup.csv("time;load\n1714599000000;1\n", time_format="unix")
    assert "`time_format: unix_ms`" in setup.failure()


@pytest.mark.parametrize("last", ["01.05.2024;24:00", "02.05.2024;00:00", "01.05.2024;00:00"])
def test_a_day_in_two_columns_may_end_in_three_ways(setup, last):
    text = f"day;clock;load\n01.05.2024;00:15;0\n01.05.2024;23:45;1\n{last};2\n"
    setup.csv(text, time_column=["day", "clock"], interval="15min")
    assert "timestamp_marks" in setup.failure()
    setup.csv(text, time_column=["day", "clock"], interval="15min", timestamp_marks="end")
    assert pairs(setup.export())[1:] == TWO


def test_typed_dates_and_clocks(setup, project):
    book = openpyxl.Workbook()
    book.active.append(["day", "clock", "load"])
    book.active.append([datetime(2024, 5, 1), time(23, 45), 1])
    book.active.append([date(2024, 5, 1), 1, 2])
    book.active["B3"].number_format = "hh:mm"
    book.save(project.root / "in.xlsx")
    days = [datetime(2024, 5, 1), datetime(2024, 5, 2)]
    table = pa.table({"day": days, "clock": [time(23, 45), time(0)], "load": [1, 2]})
    pq.write_table(table, project.root / "in.parquet")
    for path in ("in.xlsx", "in.parquet"):
        fields = {"time_column": ["day", "clock"], "interval": "15min", "timestamp_marks": "end"}
        setup.csv("", path=path, **fields)
        assert pairs(setup.export()) == TWO


def test_totals_among_the_rows_are_left_out_across_clock_changes(setup):
    """The model writes each quarter-hour with the clock readings of its two ends."""
    chance = random.Random(17)
    for day in (datetime(2024, 3, 31, tzinfo=VIENNA), datetime(2024, 10, 27, tzinfo=VIENNA)):
        start, end = day.astimezone(UTC), (day + timedelta(1)).astimezone(UTC)
        starts = [
            start + timedelta(minutes=15 * n) for n in range((end - start) // timedelta(minutes=15))
        ]
        rows = [(one, one + timedelta(minutes=15), chance.randrange(99)) for one in starts]
        totals = [(start, end, 1000), (start, start + timedelta(hours=1), 1000)]
        lines = (
            f"{first.astimezone(VIENNA):%F %R};{last.astimezone(VIENNA):%F %R};{value}\n"
            for first, last, value in [*rows, *totals]
        )
        setup.csv("time;to;load\n" + "".join(lines), end_column="to", interval="15min")
        export = setup.export("--from", start.isoformat(), "--to", end.isoformat())
        found = [(datetime.fromisoformat(r["timestamp"]), int(r["value"])) for r in export.rows()]
        assert found == [(first, value) for first, _, value in rows]
        counts = export.manifest["counts"]
        assert (counts["other_intervals"], counts["missing"], counts["duplicates"]) == (2, 0, 0)


def test_ranges_that_contradict_the_settings_stop_the_source(setup):
    text = "time;load\n01.05.2024 00:00 - 01.05.2024 01:00;1\n"
    setup.csv(text, interval="15min")
    assert "interval: No row of data/readings.csv is that long" in setup.failure()
    setup.csv(text, interval="1h", timestamp_marks="end")
    assert "are ranges" in setup.failure()


@pytest.mark.parametrize(
    ("times", "marks"),
    [
        (["2024-02", "2024-04"], None),
        (["Februar 2024", "04/2024"], None),
        (["01.02.2024 - 29.02.2024", "01.04.2024 - 30.04.2024"], None),
        (["29.02.2024", "30.04.2024"], "end"),
        (["2024-02-29T23:00Z", "2024-04-30T22:00Z"], "end"),
    ],
)
def test_monthly_values_and_the_month_between_them(setup, times, marks):
    setup.csv("time;load\n{};1\n{};2\n".format(*times), interval="1mo", timestamp_marks=marks)
    export = setup.export("--from", "2024-02-01", "--to", "2024-05-01")
    assert pairs(export) == [("02-01T00:00:00", "1"), ("04-01T00:00:00", "2")]
    (gap,) = export.manifest["gaps"]
    assert (gap["from"], gap["to"]) == ("2024-03-01T00:00:00+01:00", "2024-04-01T00:00:00+02:00")


ROWS = "2024-05-01 23:30;1\n2024-05-01 23:45;2\n"


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (f"time;load\ndd.mm.yyyy;kWh\nMeter: AT001;\n;1.8.0\n{ROWS}", {}),
        (f"time;load\nMeter;4711\n{ROWS}", {"label_rows": 3}),
        ("time;load;note;\n2024-05-01 23:30;1;new;\n2024-05-01 23:45;2\n", {}),
        ("time;load;note\n2024-05-01 23:30;1\n2024-05-01 23:45;2", {}),
        (f"time;Load (1.234,5 kWh)\n{ROWS}", {"column": "load (* kWh)"}),
        (
            "FROM;VALUE;FROM;VALUE\n2024-05-01;3;2024-05-01 23:30;1\n;;2024-05-01 23:45;2\n",
            {"time_column": "FROM (2)", "column": "VALUE (2)"},
        ),
        (
            "FROM;VALUE;FROM;VALUE\n2024-05-01 23:30;1;2024-05-01;3\n2024-05-01 23:45;2\n",
            {"time_column": "FROM (1)", "column": "VALUE (1)"},
        ),
    ],
)
def test_odd_rows_and_headers(setup, text, fields):
    points = {"A": {"varieties": {"load": {"column": fields.get("column", "load")}}}}
    setup.csv(text, points=points, **{k: v for k, v in fields.items() if k != "column"})
    assert pairs(setup.export()) == TWO


@pytest.mark.parametrize(
    ("text", "column", "complaint"),
    [
        (f"time;load\nMeter;4711\n{ROWS}", "load", 'line 2, column "time"'),
        (f"time;load\n{ROWS}Meter: AT002;\n{ROWS}", "load", 'line 4, column "time"'),
        ("time;load;flag\n2024-05-01 23:30;1,25;G\n2024-05-01 23:45;1,2", "load", "cut off"),
        ("time;load;load\n2024-05-01 23:30;1;2\n", "load", '"load (1)" or "load (2)"'),
        ("time;load A;load B\n2024-05-01 23:30;1;2\n", "load*", "are both headed"),
    ],
)
def test_rows_that_could_hide_a_wrong_value_are_refused(setup, text, column, complaint):
    setup.csv(text, points={"A": {"varieties": {"load": {"column": column}}}})
    assert complaint in setup.failure()


@pytest.mark.parametrize(
    ("path", "cells", "complaint"),
    [
        ("data/*.csv", ["stray", "A"], "line 3: the row has 4 fields"),
        ("data/*.csv", ['"A"B'], "line 3: a quote opens a field"),
        ("in.xlsx", ["stray", "A"], "cell D3"),
    ],
)
def test_a_bad_row_fails_only_its_own_window_and_names_no_series(
    setup, project, path, cells, complaint
):
    rows = [["time", "meter", "load"], *([f"2024-05-0{day} 10:00", "A", day] for day in (1, 2, 3))]
    rows[2][1:2] = cells
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(project.root / "in.xlsx")
    fields = {"point_column": "meter", "value_column": "load", "points": {}}
    setup.csv("".join(",".join(map(str, row)) + "\n" for row in rows), path=path, **fields)
    runs = setup.backfill("2024-05-01", "2024-05-04").json["runs"]
    assert [run["state"] for run in runs] == ["success", "failed", "success"]
    assert complaint in runs[1]["error"]
    assert Export(runs[2]["file"]).manifest["counts"]["series"] == 1


@pytest.mark.parametrize("kind", ["csv", "sqlite", "postgres"])
def test_flags_follow_their_values_from_every_kind_of_source(setup, project, kind):
    rows = [(1714599900.5, 2, " estimated"), (1714599000, 1, "measured"), (1714600000, 3, None)]
    values = {"table": "readings", **COLUMNS, "time_format": "unix", "quality_column": "flag"}
    if kind == "csv":
        lines = "".join(f"{moment};{value};{flag or ''}\n" for moment, value, flag in rows)
        setup.csv(f"time;load;flag\n{lines}", time_format="unix", quality_column="flag")
    elif kind == "postgres":
        setup.postgres(time="numeric", value="numeric, flag text", values=values)
        for row in rows:
            project.sql("INSERT INTO readings VALUES (1, %s, %s, %s)", row)
    else:
        with closing(sqlite3.connect(project.root / "plant.db")) as database, database:
            database.executescript("""
                CREATE TABLE series (id, station); INSERT INTO series VALUES (1, 'A');
                CREATE TABLE readings (series_id, ts, value, flag)""")
            database.executemany("INSERT INTO readings VALUES (1, ?, ?, ?)", rows)
        setup.sql_source("sqlite:///plant.db", values=values)
    assert [(row["timestamp"][11:-6], row["quality"]) for row in setup.export().rows()] == [
        ("23:30:00", "measured"),
        ("23:45:00.500000", "estimated"),
        ("23:46:40", ""),
    ]
