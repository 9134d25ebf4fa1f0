"""Files that are still being copied, and meters that they no longer name."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dds_pipelines.exports.sources.files import index, reader, scan, stillness
from dds_pipelines_tests.exports.conftest import DAY

CUT = "time,load\n2024-05-01 00:00,15"


def append(project, text):
    with (project.root / "data/readings.csv").open("a") as file:
        file.write(text)


@pytest.mark.services
def test_a_file_that_is_still_being_copied_is_read_once_it_is_whole(setup, project, monkeypatch):
    setup.csv(CUT, still_seconds=1)
    pieces, state_of = list("98.316\n"), stillness.state_of

    def copy_more(path):
        if pieces:
            append(project, pieces.pop(0))
        return state_of(path)

    monkeypatch.setattr(stillness, "state_of", copy_more)
    assert setup.export().values == ["1598.316"]


def test_an_old_file_is_read_at_once(setup, project):
    setup.csv(CUT, still_seconds=600)
    os.utime(project.root / "data/readings.csv", (time.time() - 601,) * 2)
    assert "Waiting" not in setup.run().err


def test_a_file_that_never_rests_fails_the_attempt(setup, project, monkeypatch):
    monkeypatch.setattr(stillness, "PATIENCE_SECONDS", -2)
    setup.csv(CUT, still_seconds=3)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(setup.failure)
        while not running.done():
            append(project, "0")
            time.sleep(0.05)
    assert "data/readings.csv is still being written" in running.result()
    assert setup.spooled() == []


def test_a_copy_that_goes_on_during_the_read_fails_the_attempt(setup, project, monkeypatch):
    setup.csv(CUT, still_seconds=5)
    os.utime(project.root / "data/readings.csv", (1000, 1000))
    numbers = scan._numbers

    def go_on(*arguments):
        append(project, "98.316\n")
        return numbers(*arguments)

    monkeypatch.setattr(scan, "_numbers", go_on)
    assert "changed while it was being read" in setup.failure()


@pytest.fixture
def meters(setup):
    def deliver(names, **fields):
        rows = [f"2024-05-0{day},{name},1\n" for name, days in names.items() for day in days]
        source = {"point_column": "meter", "value_column": "load", "points": {}, "interval": "1d"}
        setup.csv("time,meter,load\n" + "".join(rows), **source | fields)

    return deliver


def completeness(setup, *arguments):
    counts = setup.export(*arguments).manifest["counts"]
    return counts["delivered"], counts["expected"]


@pytest.mark.parametrize("name", ["B", "B/load", "B*"])
def test_a_meter_that_stops_sending_is_expected_until_it_is_retired(setup, meters, name):
    meters({"A": [1], "B": [1]})
    assert completeness(setup) == (2, 2)
    meters({"A": [2]})
    second = ("--from", "2024-05-02", "--to", "2024-05-03")
    manifest = setup.export(*second).manifest
    assert (manifest["counts"]["delivered"], manifest["counts"]["expected"]) == (1, 2)
    assert "no longer hold B/load" in manifest["warnings"][0]
    meters({"A": [2]}, retired={name: "2024-05-02"})
    manifest = setup.export(*second).manifest
    assert ([series["point"] for series in manifest["series"]], manifest["warnings"]) == (["A"], [])


def test_a_retired_meter_is_expected_before_that_day_and_exported_after_it(setup, meters):
    meters({"A": [1, 2, 3, 4, 5], "B": [1, 5]}, retired={"B": "2024-05-03"})
    manifest = setup.export("--from", "2024-05-01", "--to", "2024-05-06").manifest
    assert [(s["rows"], s["expected"], s["missing"]) for s in manifest["series"]] == [
        (5, 5, 0),
        (2, 2, 1),
    ]


def test_only_runs_add_meters_to_those_that_are_expected(setup, meters, dds):
    meters({"A": [1], "Test": [1]})
    assert dds("check").code == dds("export", "preview", "meters", *DAY).code == 0
    meters({"A": [1]})
    assert completeness(setup) == (1, 1)


@pytest.mark.parametrize("in_rows", [False, True])
def test_a_run_opens_only_new_files_changed_ones_and_those_near_its_window(
    setup, project, monkeypatch, in_rows
):
    fields = {"point_column": "meter", "value_column": "load", "points": {}} if in_rows else {}
    setup.csv("time,meter,load\n2024-05-01 10:00,A,1\n", **fields)
    old = project.write("data/old.csv", "time,meter,load\n2024-01-05 11:00,A,2\n")
    opened, open_table = [], reader.open_table

    def open_and_note(path, *arguments, **options):
        opened.append(path.name)
        return open_table(path, *arguments, **options)

    def export():
        opened.clear()
        return setup.export("--from", "2024-05-01", "--to", "2024-05-02", "--replace").values

    monkeypatch.setattr(reader, "open_table", open_and_note)
    assert export() == export() == ["1"] and "old.csv" in opened  # too fresh to be remembered
    monkeypatch.setattr(index, "SETTLED_SECONDS", 0)
    assert export() == export() == ["1"] and opened == ["readings.csv"]
    # Other settings put the same bytes into the window.
    setup.csv("time,meter,load\n2024-01-05 10:00,A,1\n", time_format="%Y-%d-%m %H:%M", **fields)
    assert export() == ["1", "2"]
    setup.csv("time,meter,load\n2024-05-01 10:00,A,1\n", **fields)
    assert export() == ["1"]
    # An edit that keeps the file's size and its time of modification.
    before = old.stat()
    old.write_text(old.read_text().replace("01-05", "05-01"))
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert export() == ["1", "2"]
    for path in (project.root / "var/file_index").iterdir():
        path.write_text(path.read_text()[:-9])
    assert export() == ["1", "2"]
