from pathlib import Path

import pytest

ROWS = "time,load\n2024-05-01 00:00,1\n"


@pytest.mark.parametrize(
    ("period", "template", "message"),
    [
        ("daily", "../{start}.csv", "leaves the target's folder"),
        ("daily", "/tmp/{start}.csv", "leaves the target's folder"),
        ("daily", "{start:../%F}.csv", "leaves the target's folder"),
        ("daily", "{start.tzinfo}.csv", "is unknown"),
        ("daily", "{start:%F}.xlsx", "Set `format: xlsx`"),
        ("daily", "LP_{revision}.csv", "get one name"),
        ("daily", "{start:%m%d}.csv", "get one name"),
        ("daily", "{start:%G%m%d}.csv", "get one name"),
        ("weekly", "{start:%Y-W%V}.csv", "get one name"),
        (
            "hourly",
            "{start:%Y%m%d%H}.csv",
            "2024-10-27T02:00+02:00 and from 2024-10-27T02:00+01:00",
        ),
    ],
)
def test_a_template_that_repeats_a_name_or_leaves_its_folder_is_refused(
    setup, period, template, message
):
    setup.csv(ROWS)
    setup.job(period=period)
    setup.target(format="csv", file_name=template)
    result = setup.run()
    assert (result.code, setup.spooled()) == (2, [])
    assert message in result.out + result.err


def test_no_name_is_used_twice_even_after_its_file_was_collected(setup, project):
    setup.csv(ROWS)
    setup.target(format="csv", file_name="LP_{start:%Y%m%d}.csv")
    names = []
    for end in ("2024-05-02", "2024-05-02", "2024-05-01T06:00"):
        file = Path(setup.run("--from", "2024-05-01", "--to", end).json["runs"][0]["file"])
        names.append(file.name)
        file.unlink()
    assert names == ["LP_20240501.csv", "LP_20240501_r002.csv", "LP_20240501_r003.csv"]
    project.write(
        "config/exports/twin.yaml", (project.root / "config/exports/meters.yaml").read_text()
    )
    assert "give their files the same names" in setup.dds("check").out
