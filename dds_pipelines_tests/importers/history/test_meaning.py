"""Stored values keep their text and their meaning when the layout or the notation changes."""

from datetime import date
from decimal import Decimal
from functools import partial

import pytest

from dds_pipelines.importers.history import table as history
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.storage.connections import connect
from dds_pipelines.storage.table_locks import lock_tables
from dds_pipelines_tests.importers.conftest import COLUMNS, many, units


def name_as(kind):
    return COLUMNS | {"Name": {"type": kind}}


CHANGED_LAYOUTS = {
    "added": {"columns": COLUMNS | {"More": {}}},
    "retyped": {"columns": name_as("integer")},
    "rekeyed": {"key": ["Name"]},
    "renamed": {"columns": {"Id": {}, "NAME": {}}},
}


@pytest.mark.parametrize(
    ("kinds", "texts", "key"),
    [
        (["integer"], ["008", "8", "+8", "1 000", "n/a", "eight"], ["Name"]),
        (["integer", "decimal"], ["008", "7", "n/a", "eight"], []),
        (["decimal"], ["1,50", "1.000,5"], ["Name"]),
        (["date", "timestamp"], ["31.01.2020", "2020-01-31", "2020-01-31 10:00"], ["Name"]),
        (["boolean"], ["Ja", "0"], ["Id"]),
    ],
)
def test_text_that_is_converted_and_converted_back_is_as_it_was(register, kinds, texts, key):
    register.layout(key=key)
    first = register.load(units(*(f"{n};{text};" for n, text in enumerate(texts))))
    columns = '"UniqueCurrentKey", "Id", "Name", "Unreliable"'
    before = register.as_of(first["valid_from"], columns)
    for kind in [*kinds, "text"]:
        register.layout(key=key, columns=name_as(kind), missing=["n/a"] * (kind != "text"))
        register.load(units("99;;"))
    assert register.as_of(first["valid_from"], columns) == before
    assert len(register.project.sql('SELECT * FROM register."Units"')[0]) == 8


def test_the_text_stands_beside_the_converted_column_and_makes_no_new_version(register):
    register.load(units("1;008;"))
    register.layout(columns=name_as("integer"))
    assert register.counts(units("1;008;")) == (0, 0, 0)
    assert register.select(["Name", "Name (as text)"]) == [(8, "008")]
    assert len(register.project.sql('SELECT * FROM register."Units_current"')[0]) == 8


def test_a_stored_value_whose_lines_look_like_rows_is_converted(register):
    lines = "\n".join([",".join("abcdefgh")] * 3)
    register.load(units(f'1;"{lines}";'))
    register.layout(columns=COLUMNS | {"Id": {"type": "integer"}})
    assert register.counts(units(f'1;"{lines}";')) == (0, 0, 0)


def test_a_value_that_never_parsed_gets_its_text_back(register):
    first = register.load(units("1;a;2001?"))
    register.layout(columns=COLUMNS | {"Since": {}})
    assert register.counts(units("1;a;2001?")) == (0, 0, 0)
    assert register.as_of(first["valid_from"], '"Since", "Unreliable"') == [("2001?", None)]


def test_check_and_the_dry_run_announce_a_conversion(register):
    register.load(units("1;008;"))
    register.layout(columns=name_as("integer"))
    words = 'converts the column "Name" from text to bigint'
    check = register.dds("check")
    assert check.code == 0 and words in check.out
    assert words in register.run("--dry-run").err
    register.deliver(units("1;008;"))
    assert words in register.run("--dry-run").json["deliveries"][0]["warnings"][0]
    assert register.run().code == 0 and words not in register.dds("check").out
    register.layout(columns=name_as("date"))
    check = register.dds("check")
    assert check.code == 2 and "could lose data" in check.out


@pytest.mark.parametrize(
    ("kind", "doubtful", "witnesses", "readings"),
    [
        ("decimal", "1.234", ["2.5", "2,5"], [Decimal("1.234"), 1234]),
        ("date", "01/02/2024", ["31/01/2024", "01/31/2024"], [date(2024, 2, 1), date(2024, 1, 2)]),
    ],
)
def test_an_unchanged_record_follows_its_file_s_notation(
    register, kind, doubtful, witnesses, readings
):
    register.layout(columns=name_as(kind))
    for witness, reading in zip(witnesses * 2, readings * 2, strict=True):
        register.load(units(f"1;{doubtful};", f"2;{witness};"))
        assert register.current()[0] == ("1", reading)
    mixed = units(f"1;{doubtful};", f"2;{witnesses[1]};", f"3;{witnesses[0]};")
    assert "two ways" in register.refuse(mixed)
    register.unlock()
    assert "two ways" in register.refuse(units(f"1;{doubtful};"))
    register.unlock()
    register.load(mixed.replace(doubtful, ""))


def test_records_are_still_skipped_while_the_notation_stays(register, monkeypatch):
    register.layout(columns=name_as("decimal"))
    register.load(many(500, "1.234") + "x;2.5;\r\n")
    parse, whole_rows = CsvTable.parse, []

    def counting(table, block, names):
        whole_rows.extend(block.lines if len(names) > 1 else ())
        return parse(table, block, names)

    monkeypatch.setattr(CsvTable, "parse", counting)
    assert register.counts(many(500, "1.234") + "x;3.5;\r\n") == (0, 1, 0)
    assert len(whole_rows) == 1


def test_a_removed_column_is_empty_in_every_open_row_and_stays_in_the_past(register):
    first = register.load(units("1;a;2020-01-01", "2;b;2020-01-01", "3;c;"))
    register.layout(columns={"Id": {}, "Name": {}})
    for changed in (2, 0):
        assert register.counts(units("1;a", "2;x", "3;c", header="Id;Name")) == (0, changed, 0)
    assert register.current("Since") == [(None,)] * 3
    assert register.as_of(first["valid_from"], '"Since"')[:2] == [(date(2020, 1, 1),)] * 2


def test_a_footer_without_a_label_can_be_left_out_unchecked(register):
    register.layout(footer_rows=1, footer_label="*")
    assert register.counts(units("1;a;", "2;b;", "2;3;")) == (2, 0, 0)


def test_a_missing_total_costs_no_row(register):
    register.layout(footer_rows=1)
    register.load(units("1;a;", "2;b;", "Total;2;"))
    assert "line 3: `footer_rows` would leave this row out" in register.refuse(
        units("1;a;", "2;b;")
    )


@pytest.mark.services
@pytest.mark.parametrize("change", ["added", "retyped", "rekeyed", "renamed", "cleandb"])
def test_an_idle_reader_is_named_by_an_import_and_does_not_hinder_its_dry_run(
    register, monkeypatch, change
):
    monkeypatch.setattr(history, "lock_tables", partial(lock_tables, seconds=0))
    register.properties("clean.db.enabled=true")
    register.load(units("1;7;", "2;08;"))
    register.layout(**CHANGED_LAYOUTS.get(change, {}))
    register.deliver(units("1;7;;x", "2;8;;", header="Id;Name;Since;More"), f"{change}.zip")
    register.deliver(units("1;7;;x", "3;9;;", header="Id;Name;Since;More"), "then.zip")
    before = register.everything()
    with connect(register.project.url) as reader, reader.transaction():
        reader.execute('SELECT * FROM register."Units_current"')
        tried = register.run("--dry-run")
        assert f"session {reader.info.backend_pid}" in register.run().json["deliveries"][0]["error"]
    register.unlock()
    assert tried.code == 0 and register.everything() == before
    assert not register.project.sql("SELECT 1 FROM pg_class WHERE relname LIKE 'dry_run%%'")
    reports = [[d["report"] for d in run.json["deliveries"]] for run in (tried, register.run())]
    assert reports[0] == reports[1] and len(reports[0]) == 2
