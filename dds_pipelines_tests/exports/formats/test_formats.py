import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import openpyxl
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook

from dds_pipelines.exports.formats import xlsx
from dds_pipelines_tests.exports.conftest import Export

CHANGE = ("--from", "2024-10-27", "--to", "2024-10-28")
FLAGGED = """time,load,flag,other
2024-10-27T02:00+02:00,9.10,measured,1
2024-10-27T02:00+01:00,-0.30000000000000004,"=1+1, <b>",
2024-10-27T23:00+01:00,,,3
"""
POINTS = {"+A": {"varieties": {"load": {"quality_column": "flag"}, "other": {}}}}


def exported(setup, *arguments, **target):
    setup.target(**target)
    result = setup.run(*arguments)
    assert result.code == 0, result.err
    return Path(result.json["runs"][0]["file"])


@pytest.fixture
def flagged(setup):
    setup.csv(FLAGGED, points=POINTS, interval="1h")
    return setup


def test_csv_carries_flags_and_can_mark_ends_and_leave_names_alone(flagged):
    in_zip = Export(exported(flagged, *CHANGE))
    assert in_zip.manifest["qualities"] == {"measured": 1, "=1+1, <b>": 1}
    assert (
        in_zip.lines[1] == "'+A,load,2024-10-27T02:00:00+01:00,-0.30000000000000004,\"'=1+1, <b>\""
    )
    assert exported(flagged, *CHANGE, format="csv").read_bytes() == in_zip.files["data.csv"]
    csv = {"escape_formulas": False, "missing": "-"}
    file = exported(flagged, *CHANGE, format="csv", layout="wide", timestamp_marks="end", csv=csv)
    assert file.read_text().splitlines() == [
        "timestamp,+A/load,+A/load quality,+A/other",
        "2024-10-27T02:00:00+01:00,9.10,measured,1",
        '2024-10-27T03:00:00+01:00,-0.30000000000000004,"=1+1, <b>",-',
        "2024-10-28T00:00:00+01:00,-,,3",
    ]


def test_parquet_has_exact_decimals_for_other_readers(flagged):
    file = exported(flagged, *CHANGE, format="parquet")
    query = f"SELECT point, epoch(timestamp), value, quality FROM '{file}' WHERE variety = 'load'"
    assert duckdb.sql(query).fetchall() == [
        ("+A", 1729987200, Decimal("9.1"), "measured"),
        ("+A", 1729990800, Decimal("-0.30000000000000004"), "=1+1, <b>"),
        ("+A", 1730066400, None, None),
    ]
    assert json.loads(pq.read_metadata(file).metadata[b"dds.manifest"])["counts"]["rows"] == 6
    wide = pq.read_table(exported(flagged, *CHANGE, format="parquet", layout="wide"))
    assert wide.drop("timestamp").to_pydict() == {
        "+A/load": [Decimal("9.1"), Decimal("-0.30000000000000004"), None],
        "+A/load quality": ["measured", "=1+1, <b>", None],
        "+A/other": [1, None, 3],
    }
    assert wide["timestamp"][1].as_py().isoformat() == "2024-10-27T02:00:00+01:00"
    flagged.target(format="parquet", parquet={"precision": 12, "scale": 3})
    assert "17 after it, which decimal(12, 3) cannot hold" in flagged.failure(*CHANGE)


@pytest.mark.parametrize("values", [["1e-25", "5"], ["9" * 21, "-0.5"], ["9" * 45, "1e-20"]])
def test_parquet_widens_its_type_for_values_that_need_it(setup, values):
    setup.csv(f"time,load\n2024-05-01 00:00,{values[0]}\n2024-05-01 01:00,{values[1]}\n")
    table = pq.read_table(exported(setup, format="parquet"))
    assert table["value"].to_pylist() == list(map(Decimal, values))


def test_a_workbook_has_dates_numbers_and_text_that_is_no_formula(flagged):
    file, two = exported(flagged, *CHANGE, format="xlsx"), datetime(2024, 10, 27, 2)
    book = openpyxl.load_workbook(file)
    assert list(book["data"].values)[:4] == [
        ("point", "variety", "timestamp", "value", "quality", "utc_offset"),
        ("+A", "load", two, 9.1, "measured", "+02:00"),
        ("+A", "load", two, -0.30000000000000004, "=1+1, <b>", "+01:00"),
        ("+A", "load", two.replace(hour=23), None, None, "+01:00"),
    ]
    assert book["data"]["E3"].data_type == "s"
    assert ("qualities: measured", "1") in book["about"].values
    wide = CalamineWorkbook.from_path(exported(flagged, *CHANGE, format="xlsx", layout="wide"))
    assert wide.get_sheet_by_name("data", load_merged_cells=False).to_python()[:2] == [
        ["timestamp", "+A/load", "+A/load quality", "+A/other", "utc_offset"],
        [two, 9.1, "measured", 1, "+02:00"],
    ]


def test_what_a_sheet_cannot_hold_is_refused(setup, monkeypatch):
    setup.target(format="xlsx")
    setup.csv("time,load\n2024-05-01 00:00,12345678901234567.89\n")
    assert "would change 12345678901234567.89" in setup.failure()
    setup.csv("time,load\n2024-05-01 00:00,1\n2024-05-01 01:00,2\n")
    setup.block(labels={"A/load": "x" * 40_000})
    assert "A cell holds 32,767 characters" in setup.failure()
    monkeypatch.setattr(xlsx, "MOST_ROWS", 2)
    assert "A sheet holds 2 rows" in setup.failure()
    assert setup.spooled() == []


def test_the_database_gets_a_column_for_flags_and_follows_their_changes(setup, project):
    setup.target(kind="database")
    query = """SELECT value::text, quality FROM exports.export_values
               WHERE variety = 'load' ORDER BY timestamp"""
    for text, points in ((FLAGGED, {"+A": {"varieties": {"load": {}}}}), (FLAGGED, POINTS)):
        setup.csv(text, points=points)
        assert setup.run(*CHANGE).code == 0
    assert [flag for _, flag in project.sql(query)] == ["measured", "=1+1, <b>", None]
    setup.csv(FLAGGED.replace("measured", "estimated"), points=POINTS)
    assert setup.run(*CHANGE).json["runs"][0]["written"] == 1
    assert project.sql(query)[0] == ("9.10", "estimated")
