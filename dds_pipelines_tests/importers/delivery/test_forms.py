"""Deliveries as they come: with dates in their names, in any format, and with renamed columns."""

import gzip
import io
from datetime import UTC, date, datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from dds_pipelines.importers.delivery.name_format import check_format, date_in, guess_format
from dds_pipelines_tests.importers.conftest import COLUMNS, OPEN, many, units, zipped

DATED = {"delivery_date": {"name_format": "list_%d.%m.%Y"}, "timezone": "Europe/Copenhagen"}


def saved(ending, *rows):
    buffer, header = io.BytesIO(), list(COLUMNS)
    if ending == "xlsx":
        book = openpyxl.Workbook()
        for row in (header, *rows):
            book.active.append(row)
        book.save(buffer)
    elif ending == "parquet":
        pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), header), buffer)
    else:
        return units(*(";".join(map(str, row)) for row in rows)).encode()
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "name_format", "expected"),
    [
        ("list_31.12.2023.csv.gz", "list_%d.%m.%Y", "2023-12-31T00:00:00"),
        ("sub/Transactional_LIST_1.2.2024", "list_%d.%m.%Y", "2024-02-01T00:00:00"),
        ("a_77_20240531T0800+0200_v2.zip", "*%Y%m%dT%H%M%z*", "2024-05-31T08:00:00+02:00"),
        ("2024/März/list.xlsx", "%Y/%B/*", "2024-03-01T00:00:00"),
        ("list_31.02.2024.csv", "list_%d.%m.%Y", None),
        ("list_2024111.csv", "list_%Y%m%d", None),
        ("list_2024-05-31.csv", "list_%Y-%m", None),
    ],
)
def test_the_date_in_a_name(name, name_format, expected):
    found = date_in(name, check_format(name_format))
    assert (found and found.isoformat()) == expected


def test_formats_that_are_refused_or_not_guessed():
    for wrong in ("list", "%d.%m", "%Y-%M-%d", "%Y%q", "%Y_%Y"):
        with pytest.raises(ValueError):
            check_format(wrong)
    assert guess_format("5%_20240531_0800") == "5%%_%Y%m%d_%H%M"
    assert guess_format("l_13-02-2024") == "l_%d-%m-%Y" and not guess_format("l_01-02-2024")


def test_the_inbox_is_taken_by_date_and_a_name_without_one_locks_it(register):
    register.layout(top=DATED)
    for name in ("list_31.12.2023.csv", "list_01.07.2024.csv", "a.csv", "list_1.7.2024.csv"):
        register.deliver(units(f"1;{name};").encode(), name)
    results = register.run().json["deliveries"]
    assert [(r["valid_from"], r["replaces"]) for r in results[:3]] == [
        ("2023-12-30T23:00:00+00:00", None),
        ("2024-06-30T22:00:00+00:00", None),
        ("2024-06-30T22:00:00+00:00", "list_01.07.2024.csv"),
    ]
    assert "a.csv has no date" in results[3]["error"] and register.is_locked
    assert register.current() == [("1", "list_1.7.2024.csv")]
    assert min(register.select(["ModifiedDate"]))[0].date() == datetime.now(UTC).date()


def test_a_given_date_outlasts_a_stop_and_a_future_one_is_stopped(register):
    register.load(many(200))
    register.deliver(many(10), "next.zip")
    error = register.run("--valid-from", "2199-01-01").json["deliveries"][0]["error"]
    assert "in the future" in error and "cut off" in error
    register.unlock("--accept", "next.zip")
    assert register.run().json["deliveries"][0]["valid_from"].startswith("2199-01-01")
    assert register.run("--valid-from", "2024-01-01").code == 2


@pytest.mark.services
def test_every_format_gives_the_same_rows_and_a_draft_that_fits(register):
    rows = [(1, "Næstved", date(2020, 1, 31)), (2, "b", date(2021, 2, 1))]
    file = {"table": "Units", "key": ["Id"], "columns": COLUMNS}
    register.project.write("config/importers/register/layout.yaml", {"files": {"x_*.*": file}})
    register.load({"x_1.csv": saved("csv", *rows), "y_1.csv": ""})
    for ending in ("csv", "xlsx", "parquet"):
        before, content = register.everything(), saved(ending, *rows)
        assert register.counts(content, f"any.{ending}") == (0, 0, 0)
        assert register.counts(gzip.compress(content), f"any.{ending}.gz") == (0, 0, 0)
        assert register.everything() == before
        rows[1] = (2, ending, rows[1][2])
        assert register.counts(zipped({f"x_2.{ending}": saved(ending, *rows)})) == (0, 1, 0)
        path = register.project.write(f"new_2024-05-31.{ending}", content)
        draft = yaml.safe_load(register.dds("import", "layout", path, "--dated").out)
        file = draft["files"][f"new_*.{ending}"]
        assert draft["delivery_date"] == {"name_format": "new_%Y-%m-%d"}
        assert (file["table"], file["key"], file["columns"]["Since"]) == (
            "new",
            ["Id"],
            {"type": "date"},
        )
    assert "corrupt or cut off" in register.refuse(gzip.compress(many(9).encode())[:-6], "a.csv.gz")


@pytest.mark.parametrize("key", [["Id"], []])
def test_a_renamed_column_keeps_its_history_and_older_files_still_load(register, key):
    rows = ("1;a;2020-01-01", "2;b;soon")
    register.layout(key=key)
    register.run(register.project.write("a.csv", units(*rows)), "--valid-from", "2024-02-01")
    renamed = register.project.write("units.csv", units(*rows, header="Code;Name;Opened"))
    assert register.dds("import", "layout", renamed, "--write", "register").code == 2
    columns = {"Code": {"also_named": ["Id"]}, "Name": {}, "Beds": {"optional": True}}
    columns["Opened"] = {"type": "date", "also_named": ["Since"]}
    if key:
        assert register.dds("import", "layout", renamed, "--write", "register", "--force").code == 0
    else:
        register.layout(key=[], columns=columns)
    assert register.run(renamed).json["deliveries"][0]["tables"][0]["unchanged"] == 2
    assert register.run(register.project.root / "a.csv", "--valid-from", "2024-01-01").code == 0
    first = datetime(2024, 1, 1, tzinfo=UTC)
    assert register.select(["Code", "Opened", "ValidFrom", "ValidTo"]) == [
        ("1", date(2020, 1, 1), first, OPEN),
        ("2", None, first, OPEN),
    ]


def test_a_draft_finds_a_key_that_only_the_end_of_the_file_reveals(register, monkeypatch):
    monkeypatch.setattr("dds_pipelines.sources.csv.table.BLOCK_BYTES", 200)
    lines = [f"n{n // 200};{n % 2};{n // 2 % 2};{n // 4 % 25};{n // 100};{n}.5" for n in range(300)]
    path = register.project.write("facts.csv", units(*lines, header="Note;A;B;C;Year;Amount"))
    draft = register.dds("import", "layout", path, "--write", "facts").out
    assert yaml.safe_load(draft)["files"]["facts.csv"]["key"] == ["A", "B", "C", "Year"]
    assert register.dds("import", "run", "facts", path).code == 0


@pytest.mark.services
def test_check_refuses_columns_that_no_row_can_hold(register):
    register.layout(key=["c0"], columns={f"c{n}": {"type": "integer"} for n in range(1000)})
    result = register.dds("check")
    assert result.code and "a row of PostgreSQL holds 8,160" in result.out + result.err
    columns = {f"c{n}": {"type": "integer"} for n in range(995)}
    register.layout(key=["c0"], columns=columns)
    for value, day in (("1", "2024-02-01"), ("2", "2024-01-01")):
        path = register.project.write(
            "a.csv", units("1" + f";{value}" * 994, header=";".join(columns))
        )
        assert register.run(path, "--valid-from", day).code == 0
    assert (
        len(register.dds("import", "diff", "register", "--json").json["changes"][0]["fields"])
        == 995
    )
