from datetime import datetime, time, timedelta

import pandas as pd
import pytest

from dds_pipelines.core.calendars import Calendar
from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.exports import partition_key, partitions_of
from dds_pipelines.exports import reclassify
from dds_pipelines_tests.exports.conftest import VIENNA, Export, at

HOURLY = {"interval": "1h", "function": "sum"}
TWO = {name: {"varieties": {"load": {"column": name.lower()}}} for name in "AB"}


def quarter_hours(start, end, row="0.25,1"):
    times = pd.date_range(start, end, freq="15min", tz=VIENNA, inclusive="left")
    return "time,a,b\n" + "".join(f"{moment.isoformat()},{row}\n" for moment in times)


def test_gas_days_are_the_windows_of_backfills_and_partitions(setup):
    setup.csv(quarter_hours("2024-10-25", "2024-10-29"), points=TWO, interval="15min")
    setup.block(resample={"interval": "1d", "function": "sum"}, exclude="B")
    setup.job(day_start="06:00", min_completeness_percent=100)
    runs = setup.backfill("2024-10-25", "2024-10-28").json["runs"]
    assert [Export(run["file"]).lines for run in runs] == [
        ["A,load,2024-10-25T06:00:00+02:00,24.00"],
        ["A,load,2024-10-26T06:00:00+02:00,25.00"],
        ["A,load,2024-10-27T06:00:00+01:00,24.00"],
    ]
    job = setup.loaded()
    for run in runs:
        window = tuple(datetime.fromisoformat(run[side]) for side in ("from", "to"))
        found = partitions_of(job).time_window_for_partition_key(partition_key(job, window[0]))
        assert [m.timestamp() for m in (found.start, found.end)] == [m.timestamp() for m in window]


@pytest.mark.parametrize(
    ("period", "first_run", "due"),
    [
        ("daily", "2024-01-02T07:00", "2024-10-01T07:00"),
        ("daily", "2024-01-02T05:00", "2024-10-02T05:00"),
        ("monthly", "2024-02-01T05:00", "2024-11-01T05:00"),
        ("monthly", "2024-02-02T05:00", "2024-10-02T05:00"),
    ],
)
def test_a_run_keeps_its_time_of_day_and_waits_for_the_gas_day_to_end(period, first_run, due):
    calendar = Calendar(period, VIENNA, time(6))
    window = calendar.containing(at("2024-10-01T05:59"))
    assert window.end == at("2024-10-01T06:00")
    assert calendar.due_at(window, datetime.fromisoformat(first_run)) == at(due)


def test_a_window_is_held_back_until_enough_has_arrived(setup):
    day = utc_now().astimezone(VIENNA).date() - timedelta(days=3)
    start, end = str(day), str(day + timedelta(days=1))
    setup.block(resample=HOURLY, sum_as="site/load")
    setup.job(min_completeness_percent=90, retry={"max_attempts": 2, "interval_seconds": 0})
    setup.csv(quarter_hours(start, f"{start} 12:15"), points=TWO, interval="15min")
    (run,) = setup.run("--from", start, "--to", end).json["runs"]
    assert (run["state"], run["attempt"], setup.spooled()) == ("failed", 2, [])
    assert "held back until 90%" in run["error"]
    setup.csv(quarter_hours(start, f"{start} 23:45"), points=TWO, interval="15min")
    export = setup.export("--from", start, "--to", end)
    assert set(export.values) == {"5.00"}
    assert [export.manifest["counts"][name] for name in ("missing", "incomplete_buckets")] == [1, 2]


def test_a_meter_that_runs_backwards_is_reported_and_flags_are_merged(setup):
    readings = zip(range(5), ("10.5", "12", "3", "4.25", "5"), "mmmem", strict=True)
    rows = "".join(f"2024-05-01 0{hour}:00,{value},{flag}\n" for hour, value, flag in readings)
    setup.csv(f"time,load,flag\n{rows}", interval="1h", quality_column="flag")
    setup.block(resample={"interval": "1h", "function": "difference"}, factor=1000)
    export = setup.export()
    assert [(r["timestamp"][11:13], r["value"], r["quality"]) for r in export.rows()] == [
        ("00", "1500.0", "m"),
        ("02", "1250.00", "e|m"),
        ("03", "750.00", "e|m"),
    ]
    assert "below the one before it" in export.manifest["warnings"][0]
    assert "data/readings.csv, line 4" in export.manifest["warnings"][0]


def test_a_series_can_be_exported_in_several_calculations(setup, project):
    points = {
        n: {"varieties": {"load": {"column": n.lower(), "metadata": {"unit": "kW"}}}} for n in "AB"
    }
    rows = quarter_hours("2024-05-01", "2024-05-01 01:00").replace("0.25,1", "3,0.5", 1)
    setup.csv(rows, points=points, interval="15min")
    project.write("config/metadata.yaml", {"unit": {"export": True}})
    peak = {"source": "plant", "resample": {"interval": "1h", "function": "max"}}
    project.write("config/blocks/peak.yaml", peak | {"points": "A"})
    project.write("config/blocks/site.yaml", peak | {"sum_as": "site/peak"})
    project.write("config/templates/all.yaml", {"blocks": ["all", "peak", "site"]})
    setup.block(resample=HOURLY, factor="0.25")
    assert '"A/load". Give one of them a `variety_suffix`' in setup.failure()
    project.write("config/blocks/peak.yaml", peak | {"points": "A", "variety_suffix": "_max"})
    export = setup.export()
    found = {f"{row['point']}/{row['variety']}": row["value"] for row in export.rows()}
    assert found == {
        "A/load": "0.9375",
        "B/load": "0.875",
        "A/load_max": "3.00",
        "site/peak": "3.50",
    }
    assert "plant,A,load,,kW x 0.25" in export.files["varieties.csv"].decode()


@pytest.mark.parametrize(
    ("interval", "block", "message"),
    [
        (None, {"resample": HOURLY}, "has no `interval`"),
        ("1d", {"resample": HOURLY}, "Intervals of 1d do not add up to 1h"),
        ("1h", {"resample": HOURLY | {"interval": "5h"}}, "does not fit the clock"),
        ("1h", {"resample": HOURLY | {"interval": "1mo"}}, "which such a window cuts apart"),
        ("1h", {"resample": HOURLY}, "no values that have all inputs"),
    ],
)
def test_a_result_that_could_be_wrong_is_refused(setup, interval, block, message):
    setup.csv(quarter_hours("2024-05-01", "2024-05-02"), points=TWO, interval=interval)
    setup.block(**block)
    result = setup.run()
    assert result.code and message in result.out + result.err
    assert setup.spooled() == []


def test_a_preview_in_another_zone_keeps_the_jobs_buckets(setup):
    setup.csv(quarter_hours("2024-10-26", "2024-10-29"), points=TWO, interval="15min")
    setup.block(resample={"interval": "1d", "function": "sum"}, exclude="A")
    span = ("--from", "2024-10-26T12:00", "--to", "2024-10-28", "--timezone", "UTC")
    assert setup.dds("export", "preview", "meters", *span).out.split()[1:] == [
        "B,load,2024-10-26T22:00:00+00:00,100",
        "B,load,2024-10-27T23:00:00+00:00,96",
    ]
    assert setup.dds("export", "preview", "meters", *span, "--json").json["missing"] == 0


def test_calendar_days_are_not_passed_off_as_gas_days(setup):
    setup.csv("time,load\n2024-05-01 00:00,1\n2024-05-02 00:00,2\n", interval="1d")
    setup.block(resample={"interval": "1d", "function": "sum"})
    for least in (0, 100):
        setup.job(day_start="06:00", min_completeness_percent=least, retry={"max_attempts": 1})
        assert "reaches over the end of its bucket" in setup.run().err
    setup.job(min_completeness_percent=0, allow_empty=True)
    export = setup.export()
    assert (export.values, export.manifest["counts"]["straddled_buckets"]) == ([], 1)


def test_monthly_values_add_up_to_quarters_that_can_be_marked_by_their_ends(setup):
    rows = "".join(f"2024-{month:02}-01 00:00,{month}\n" for month in range(1, 13) if month != 8)
    setup.csv(f"time,load\n{rows}", interval="1mo", timestamp_marks="start")
    setup.block(resample={"interval": "3mo", "function": "sum"})
    setup.job(period="yearly")
    setup.target(timestamp_marks="end")
    export = setup.export("--from", "2024-01-01", "--to", "2025-01-01")
    assert [(row["timestamp"], row["value"]) for row in export.rows()] == [
        ("2024-04-01T00:00:00+02:00", "6"),
        ("2024-07-01T00:00:00+02:00", "15"),
        ("2025-01-01T00:00:00+01:00", "33"),
    ]
    assert [gap["from"][:10] for gap in export.manifest["gaps"]] == ["2024-07-01"]


def test_a_sum_follows_the_level_of_its_series_in_the_database(setup, project, ledger):
    rows = quarter_hours("2024-05-01", "2024-05-02")
    setup.csv(rows, points=TWO, interval="15min", retired={"B": "2024-05-01"})
    setup.block(sum_as="site/load")
    setup.target(kind="database")
    assert setup.run().json["runs"][0]["rows"] == 96
    setup.csv(rows, points=TWO | {"B": TWO["B"] | {"confidentiality": "confidential"}})
    assert reclassify(project.project_folder, ledger.connection, utc_now()) is None
    levels = project.sql("SELECT source, point, level::text FROM dds.series_levels")
    assert levels == [("plant/all", "site", "confidential")]
