from datetime import UTC, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines_tests.exports.conftest import Export

AUTUMN = ("--from", "2024-10-27", "--to", "2024-10-28")


@pytest.mark.parametrize(
    ("start", "end", "count", "total"),
    [
        ("2024-03-31", "2024-04-01", 92, "864718.00"),
        ("2024-10-27", "2024-10-28", 100, "1096052.00"),
        ("2024-01-01", "2025-01-01", 35136, "465500907.50"),
    ],
)
def test_grid_load_gives_the_published_figures(example, dds, start, end, count, total):
    result = dds("export", "run", "grid-daily", "--from", start, "--to", end, "--json")
    export = Export(result.json["runs"][0]["file"])
    load = {row["timestamp"]: row["value"] for row in export.rows("load")}
    assert (len(load), str(sum(map(Decimal, load.values())))) == (count, total)
    assert export.manifest["warnings"] == []
    if start != "2024-03-31":
        assert load["2024-10-27T02:00:00+02:00"] == "9133.00"
        assert load["2024-10-27T02:00:00+01:00"] == "8889.75"


@pytest.fixture
def weather(setup, samples):
    def use(pattern, **fields):
        setup.source(
            kind="file",
            path=f"{samples}/weather/{pattern}",
            timezone="Europe/Zurich",
            time_column="timestamp_cet",
            interval="10min",
            **fields,
            points={"Mythenquai": {"varieties": {"air_temperature": None}}},
        )

    setup.job(timezone="Europe/Zurich", backfill_from="2020-01-01")
    return use


def test_dirty_weather_year_keeps_every_time_and_reports_each_oddity_in_its_window(setup, weather):
    weather("*2020*")
    assert "begins one interval after midnight" in setup.failure()
    weather("*2020*", timestamp_marks="start")
    year = setup.export("--from", "2020-01-01", "--to", "2021-01-02").manifest
    assert year["counts"]["rows"] == 49_534 - 1 - 8
    assert any(
        gap["from"] == "2020-01-31T14:30:00+01:00" and gap["to"].startswith("2020-02-20T13:")
        for gap in year["gaps"]
    )
    spring = setup.backfill("2020-03-28", "2020-03-31").json["runs"]
    assert [run["skipped_local_times"] for run in spring] == [0, 1, 0]
    assert "zurich_mythenquai_2020_10min.csv, line " in spring[1]["warnings"][0]
    autumn = setup.export("--from", "2020-10-25", "--to", "2020-10-26").manifest
    assert (autumn["counts"]["expected"], autumn["counts"]["unsure_local_times"]) == (150, 6)
    assert {"from": "2020-10-25T02:00:00+01:00", "to": "2020-10-25T03:00:00+01:00"}.items() <= (
        autumn["gaps"][0].items()
    )
    doubled = setup.export("--from", "2020-11-17", "--to", "2020-11-18").manifest
    assert doubled["counts"]["duplicates"] == 8


def test_weather_with_offsets_has_nine_gaps(setup, weather):
    weather("*2023*")
    export = setup.export("--from", "2023-01-01", "--to", "2023-02-01")
    last = export.rows()[-1]["timestamp"]
    assert len(export.lines) == 1125
    assert len([gap for gap in export.manifest["gaps"] if gap["from"] < last]) == 9


@pytest.mark.parametrize(
    "rows",
    [
        "01:30,0 02:00,1 02:30,2 02:00,3 02:30,4 03:00,5",
        "03:00,5 02:30,4 02:00,3 02:30,2 02:00,1 01:30,0",
        "01:30,0 02:00,1 02:00,3 02:30,2 02:30,4 03:00,5",
        "01:30,0 02:10,1 02:50,2 02:05,3 02:40,4 03:00,5",
    ],
    ids=["in order", "newest first", "sorted by the clock", "irregular"],
)
def test_file_order_tells_the_repeated_hours_apart(setup, rows):
    setup.csv("time,load\n" + "".join(f"2024-10-27 {row}\n" for row in rows.split()))
    export = setup.export(*AUTUMN)
    assert export.values == list("012345")
    assert [row["timestamp"][-5:] for row in export.rows()] == ["02:00"] * 3 + ["01:00"] * 3
    assert export.manifest["warnings"] == []
    second = setup.export("--from", "2024-10-27T02:00+01:00", "--to", "2024-10-27T03:00")
    assert second.values == ["3", "4"]


def test_a_skipped_time_and_a_doubled_one_are_kept_and_named(setup):
    setup.csv("time,load\n2024-03-31 02:00,1\n2024-03-31 03:00,2\n")
    export = setup.export("--from", "2024-03-31", "--to", "2024-04-01")
    assert export.lines == [f"A,load,2024-03-31T03:00:00+02:00,{n}" for n in (1, 2)]
    skipped, doubled = export.manifest["warnings"]
    assert "skips" in skipped and "data/readings.csv, line 2 " in skipped
    assert "several values" in doubled and "data/readings.csv, line 3 " in doubled


def test_a_value_on_the_boundary_is_in_the_later_window_only(setup):
    setup.job(period="hourly")
    setup.csv("time,load\n2024-05-01 09:59:59.9995,1\n2024-05-01 10:00:00,2\n")
    runs = setup.backfill("2024-05-01T09:00", "2024-05-01T11:00").json["runs"]
    assert [Export(run["file"]).lines for run in runs] == [
        ["A,load,2024-05-01T09:59:59.999500+02:00,1"],
        ["A,load,2024-05-01T10:00:00+02:00,2"],
    ]


def test_series_in_rows_are_found_in_the_files(setup):
    setup.csv(
        "Station;Kind;Time;Value\nB;t;01.05.2024 00:00;1,50\nA;t;01.05.2024 00:15;\n"
        "A;t;01.05.2024 00:00;1.234,5\nA;note;01.05.2024 00:00;text\n",
        point_column="station",
        variety_column="kind",
        value_column="value",
        points={},
    )
    setup.block(varieties=["t"])
    assert setup.export().lines == [
        "A,t,2024-05-01T00:00:00+02:00,1234.5",
        "A,t,2024-05-01T00:15:00+02:00,",
        "B,t,2024-05-01T00:00:00+02:00,1.50",
    ]


def test_points_in_rows_with_varieties_in_columns(setup):
    text = "time,site,p,q\n2024-05-01T00:00Z,X,1,2\n2024-05-01T00:00Z,Y,3,4\n"
    setup.csv(text, point_column="site", points={}, varieties={"p": None, "var": {"column": "q"}})
    found = [(row["point"], row["variety"], row["value"]) for row in setup.export().rows()]
    assert found == [("X", "p", "1"), ("X", "var", "2"), ("Y", "p", "3"), ("Y", "var", "4")]


def test_parquet_floats_round_trip_and_decimals_keep_their_digits(setup, project):
    floats, exact = [0.1 + 0.2, 1e-320, None], Decimal("12345678901234567.890")
    times = [datetime(2024, 5, 1, hour, tzinfo=UTC) for hour in range(3)]
    table = pa.table({"time": times, "a": floats, "b": [exact, None, None]})
    pq.write_table(table, project.root / "in.parquet")
    setup.csv("", path="in.parquet", timezone=None, points={"A": {"varieties": {"a": {}, "b": {}}}})
    values = setup.export().values
    assert [float(text) for text in values[:2]] == floats[:2]
    assert values[2:] == ["", str(exact), "", ""]


def test_workbook(setup, project):
    book = openpyxl.Workbook()
    for row in (["time", "load"], [datetime(2024, 5, 1, 0, 15), 9.1], ["01.05.2024 00:30", "9,25"]):
        book.active.append(row)
    book.save(project.root / "load [MWh].xlsx")
    setup.csv("", path="load [MWh].xlsx")
    assert setup.export().values == ["9.1", "9.25"]


@pytest.mark.parametrize(
    ("text", "fields", "complaint"),
    [
        ("time,load\n2024-05-01 00:00,abc\n", {}, 'line 2, column "load": "abc" is not a number'),
        ("time,load\nnoon,1\n", {}, 'line 2, column "time"'),
        ("time,load\n2024-05-01 00:00,1\n,2\n", {"footer_rows": 0}, 'row has no "time"'),
        ("time,lode\n2024-05-01 00:00,1\n", {}, 'has no column "load"'),
        ("time,load\n2024-05-01 00:00,1\n", {"timezone": None}, "timezone: The timestamps carry"),
        ("", {"path": "elsewhere/*.csv"}, "finds no file at elsewhere/*.csv"),
    ],
)
def test_bad_files_are_explained_and_nothing_is_published(setup, text, fields, complaint):
    setup.csv(text, **fields)
    assert complaint in setup.failure()
    assert setup.spooled() == []


def test_a_parquet_float_that_is_listed_as_missing_is_no_value(setup, project):
    times = [datetime(2024, 5, 1, hour, tzinfo=UTC) for hour in range(2)]
    pq.write_table(pa.table({"time": times, "load": [-999.0, 1.5]}), project.root / "in.parquet")
    for marker in ("-999", "-999.0"):
        setup.csv("", path="in.parquet", missing=[marker])
        assert setup.export().values == ["", "1.5"]
