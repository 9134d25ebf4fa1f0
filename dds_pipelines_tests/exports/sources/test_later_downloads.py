"""A later download that means something else than the one for which its source was written."""

import pytest

from dds_pipelines.sources.csv import table
from dds_pipelines_tests.exports.draft.test_draft import IN_VIENNA, download


def hours(head, row, day):
    rows = (row.format(t=f"2024-06-0{day} {h:02}:00", u=f"{h + 1:02}:00", h=h) for h in range(24))
    return "\n".join([head, *rows, ""])


def days(*numbers):
    return ("--from", f"2024-06-0{numbers[0]}", "--to", f"2024-06-0{numbers[-1] + 1}")


@pytest.mark.parametrize(
    ("head", "row", "first", "later", "named"),
    [
        ("Zeit;Wert\n;@", "{t};{h},5", "kWh", "Wh", '"Wh"'),
        ("Werte in @\nZeit;Wert", "{t};{h},5", "kWh", "kW", '"kW"'),
        ("Zeit;Last (306,4 @)", "{t};{h},5", "Wh", "kWh", '"kWh"'),
        ("Aika;Yksikkö;Määrä", "{t};@;{h},5", "KWH", "MWh", '"MWh"'),
        ("Time;Usage;Units;Cost", "{t};{h},5;@;0,25", "gallons", "litres", None),
        ("Alle Zeiten in @\nZeit;kWh", "{t};{h},5", "UTC", "Lokalzeit", "Lokalzeit"),
        ("Zone: @\nZeit;kWh", "{t};{h},5", "CET", "UTC", "UTC"),
        ("(UTC+0@) Stadt\nZeit;kWh", "{t};{h},5", "1:00", "0:00", "UTC+00:00"),
        ("Time;Z;kWh", "{t};@;{h},5", "UTC+2", "UTC+1", "UTC+1"),
        ("Time;Z;kWh", "{t};@;{h},5", "Europe/Berlin", "Europe/Lisbon", "Lisbon"),
        ("MTU;kWh", "{t} - {u} (@);{h},5", "CET/CEST", "UTC", "UTC"),
    ],
)
def test_another_unit_or_zone_stops_its_own_windows(project, dds, head, row, first, later, named):
    def save(day, word):
        return download(project, hours(head, row, day).replace("@", word), f"{day}.csv")

    assert dds("export", "draft", "m", save(1, first), *IN_VIENNA).code == 0
    source = project.root / "config/sources/m.yaml"
    source.write_text(source.read_text().replace("1.csv", "*.csv"))
    dds("export", "activate", "m")
    save(3, first), save(5, later)
    assert dds("export", "run", "m", *days(1, 3)).code == 0
    stopped = dds("export", "preview", "m", *days(5))
    assert stopped.code == 1 and "5.csv, line" in stopped.err and (named or later) in stopped.err
    source.write_text(source.read_text() + "disregard: [unit, timezone]\n")
    assert dds("export", "preview", "m", *days(5)).code == 0


def test_a_series_without_a_declared_unit_keeps_the_one_that_a_run_has_found(setup):
    setup.csv("time,load,unit\n2024-05-01 10:00,1.5,kWh\n")
    setup.export()
    setup.csv("time,load,unit\n2024-05-01 10:00,1500,Wh\n")
    assert 'in "Wh", but other values were in "kWh"' in setup.failure()
    load = {"load": {"metadata": {"unit": "Wh"}}}
    setup.csv("time,load,unit\n2024-05-01 10:00,1500,Wh\n", points={"A": {"varieties": load}})
    assert setup.export().values == ["1500"]


def test_another_interval_stops_end_stamps_and_is_a_warning_for_starts(setup):
    rows = "".join(f"2024-05-01 {q // 4:02}:{q % 4 * 15:02},1\n" for q in range(4, 40))
    setup.csv(f"time,load\n{rows}", interval="1h", timestamp_marks="end")
    assert "0:15:00 apart" in setup.failure()
    setup.csv(f"time,load\n{rows}", interval="1h")
    assert setup.export().manifest["counts"]["crowded_slots"] == 27


@pytest.mark.parametrize("joint", [";", " "])
@pytest.mark.parametrize("order", [1, -1])
def test_a_wrap_past_midnight_is_found_in_batches_of_any_size(setup, monkeypatch, joint, order):
    rows = [f"01.05.2024{joint}{h % 24:02}:00;{m};{h}" for h in range(6, 30) for m in "AB"]
    source = {"point_column": "meter", "points": {}, "value_column": "load", "interval": "1h"}
    source["time_column"] = f"day{joint}time".split(";")
    setup.csv("\n".join([f"day{joint}time;meter;load", *rows[::order], ""]), **source)
    for size in (48, 96, 2**20):
        monkeypatch.setattr(table, "BLOCK_BYTES", size)
        assert "past midnight" in setup.failure()


def test_one_series_first_midnight_is_not_the_end_of_the_series_before(setup):
    rows = [f"01.05.2024;{h:02}:00;{m};{h}" for m in "AB" for h in range(24)]
    source = {"point_column": "meter", "points": {}, "value_column": "load", "interval": "1h"}
    source |= {"time_column": ["day", "time"], "timestamp_marks": "end"}
    setup.csv("\n".join(["day;time;meter;load", *rows, ""]), **source)
    assert setup.export().values == 2 * [str(h) for h in range(1, 24)]


@pytest.mark.parametrize(
    ("day", "rows"),
    [
        ("03-31", ["{0}T01:00+01:00,{0}T03:00+02:00", "{0}T03:00+02:00,{0}T04:00+02:00"]),
        ("10-27", ["{0} 02:00,{0} 02:30", "{0} 02:30,{0} 03:00", "{0} 03:00,{0} 02:30"]),
    ],
)
def test_rows_that_span_a_clock_change_are_one_interval_long(setup, day, rows):
    lines = [f"{row.format(f'2024-{day}')},{n}" for n, row in enumerate(rows)]
    interval = "1h" if day == "03-31" else "30min"
    setup.csv("\n".join(["time,end,load", *lines, ""]), end_column="end", interval=interval)
    export = setup.export("--from", f"2024-{day}", "--to", f"2024-{day}T12:00")
    assert export.values == list(map(str, range(len(rows))))
    assert export.manifest["counts"]["gaps"] == 2
