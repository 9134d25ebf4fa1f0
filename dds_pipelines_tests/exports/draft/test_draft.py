"""From a download to the first result in two commands."""

import csv
import io
import os
import shlex

import pytest

from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.exports.config.source_spec import format_interval
from dds_pipelines.exports.sources.readers import Sources
from dds_pipelines_tests.exports.conftest import Export
from dds_pipelines_tests.exports.draft.layouts import LAYOUTS

IN_VIENNA = ("--timezone", "Europe/Vienna")


def download(project, content, name="download.csv"):
    path = project.write(f"data/{name}", content)
    os.utime(path, (1000, 1000))
    return path


def preview(dds, drafted):
    """Runs the command that the draft suggests."""
    assert drafted.code == 0, drafted.err
    result = dds(*shlex.split(drafted.out.splitlines()[-1].partition(": dds ")[2])[2:])
    assert result.code == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_each_layout_is_exported_rightly_without_an_edit(project, dds, layout):
    rows = preview(dds, dds("export", "draft", "m", download(project, layout.text), *IN_VIENNA))
    found = (
        (
            r["variety"],
            r["timestamp"][5:16].removeprefix("01-02T"),
            r["value"],
            r.get("quality", ""),
        )
        for r in rows
    )
    assert "; ".join(" ".join(row).strip() for row in found) == layout.rows
    first = Sources(ConfigLoader(project.project_folder)).catalog("m")[0]
    interval = first.interval and format_interval(first.interval)
    assert (first.metadata.get("unit"), interval, first.point) == layout[2:]


def test_the_job_is_inactive_and_then_reads_the_next_download(project, dds):
    text = "Zeit;Last ({} kWh);${{HOME}}: #1\n{day} 00:00;1,5;2\n{day} 12:00;2,5;3\n"
    path = download(project, text.format("4,0", day="2023-01-02"), "load [1].csv")
    assert dds("export", "draft", "m", path, *IN_VIENNA, "--json").json["values"] == 4
    assert dds("check").code == 0
    days = ("--from", "2023-01-03", "--to", "2023-01-04", "--json")
    assert "activate" in dds("export", "backfill", "m", *days).err
    dds("export", "activate", "m")
    download(project, text.format("1.204,7", day="2023-01-03"), path.name)
    export = Export(dds("export", "backfill", "m", *days).json["runs"][0]["file"])
    assert [row["value"] for row in export.rows("Last")] == ["1.5", "2.5"]
    assert len(export.rows("${HOME}: #1")) == 2
    assert "kWh" in export.files["varieties.csv"].decode()
    assert "exists already" in dds("export", "draft", "m", path, *IN_VIENNA).err


@pytest.mark.parametrize(
    ("content", "option", "value", "first"),
    [
        ("t;v\n01/02/2023 00:00;1\n", "--date-order", "mdy", "2023-01-02T00:00"),
        ("t;v\n01/02/23 00:00;1\n", "--time-format", "%m/%d/%y %H:%M", "2023-01-02T00:00"),
        ("t;v\n2023-01-02;1,234\n", "--decimal", ",", "2023-01-02T00:00"),
        (
            "t;v\n2023-01-02 00:15;1\n2023-01-02 00:30;2\n",
            "--timestamp-marks",
            "end",
            "2023-01-02T00:00",
        ),
        ("t;Zähler\n2023-01-02;1,5\n".encode("cp1252"), "--encoding", "cp1252", "2023-01-02T00:00"),
        ("2023-01-02,1\n2023-01-03,2\n", "--names", "t,v", "2023-01-02T00:00"),
        ("t;v\n2023-01-02;1\n", "--timezone", "Asia/Tokyo", "2023-01-02T00:00:00+09:00"),
    ],
)
def test_what_the_file_leaves_open_is_named_and_nothing_is_written(
    project, dds, content, option, value, first
):
    command = ["export", "draft", "m", download(project, content)]
    command += () if option == "--timezone" else IN_VIENNA
    refused = dds(*command)
    assert refused.code != 0 and option in refused.err
    assert not list((project.root / "config").iterdir())
    assert preview(dds, dds(*command, option, value))[0]["timestamp"].startswith(first)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("t;v\n", "no rows below its header"),
        ("name;v\nA;1\n", "no column holds times"),
        ("t;v\n2023-01-02;high\n", "no column of numbers"),
        ("t;v\n2023-01-02;1\nMeter B;\n2023-01-02;2\n", "line 3"),
        ("day;period;v\n" + "".join(f"2023-01-02;{n};{n}\n" for n in range(48)), "several values"),
    ],
)
def test_a_file_that_cannot_be_exported_is_explained(project, dds, text, complaint):
    result = dds("export", "draft", "m", download(project, text), *IN_VIENNA)
    assert result.code != 0 and complaint in result.err
    assert not list((project.root / "config").iterdir())


def test_each_meter_is_expected_to_send_only_what_it_has(project, dds):
    times = [f"2023-01-02 {n // 4:02}:{n % 4 * 15:02}" for n in range(40)]
    rows = [*(f"E1,{time},1,2" for time in times), *(f"G1,{time},3," for time in times[::4])]
    text = "\n".join(["meter,end,low,high", *rows])
    dds("export", "draft", "m", download(project, text), *IN_VIENNA)
    found = Sources(ConfigLoader(project.project_folder)).catalog("m")
    intervals = {one.name: format_interval(one.interval) for one in found}
    assert intervals == {"E1/high": "15min", "E1/low": "15min", "G1/low": "1h"}
