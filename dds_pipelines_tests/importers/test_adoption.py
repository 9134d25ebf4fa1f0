"""Taking over an SCD2 table that another program has kept."""

import random
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from dds_pipelines_tests.importers.conftest import COLUMNS, OPEN, units

JAN, FEB, MAR = (datetime(2024, month, 1, tzinfo=UTC) for month in (1, 2, 3))
PERIODS = ["Id", "Name", "ValidFrom", "ValidTo"]


def adopt(register, *arguments):
    return register.dds("import", "adopt", "register", "Units", "--json", *arguments)


def from_file(register, *rows, options=()):
    path = register.project.write(
        "old.csv", units(*rows, header="ID;name;since;valid_from;valid_to")
    )
    return adopt(register, path, *options)


def test_a_dbt_snapshot_is_adopted_and_the_next_delivery_changes_only_what_changed(register):
    register.layout(columns=COLUMNS | {"Unit price": {"type": "decimal"}}, top={"decimal": ","})
    register.project.sql("""
        CREATE TABLE snapshot (id int, name text, since date, unit_price numeric, dbt_scd_id text,
            dbt_valid_from timestamp, dbt_valid_to timestamp, dbt_is_deleted text);
        INSERT INTO snapshot VALUES
            (1, 'a', NULL, 1.234, 'x', '2024-01-01', '2024-02-01', 'False'),
            (1, 'a', NULL, 1.2340, 'x', '2024-02-01', NULL, 'False'),
            (2, 'b', '2020-01-31', 2, 'x', '2024-01-01', '2024-02-01', 'False'),
            (2, 'b', '2020-01-31', 2, 'x', '2024-02-01', '2024-03-01', 'True'),
            (2, 'b', '2020-01-31', 2, 'x', '2024-03-01', 'infinity', 'False')""")
    assert adopt(register, "--from-table", "snapshot").code == 0
    assert register.select(PERIODS) == [
        ("1", "a", JAN, OPEN),
        ("2", "b", JAN, FEB),
        ("2", "b", MAR, OPEN),
    ]
    shown = register.dds("import", "diff", "register").out
    assert "brought 3 versions. An undo removes them all" in shown and "2 added" in shown
    assert adopt(register, "--from-table", "snapshot").code == 2
    delivery = units("1;a;;1,234", "2;c;31.01.2020;2", header="Id;Name;Since;Unit price")
    assert register.counts(delivery) == (0, 1, 0)
    older = register.run(register.project.write("a.csv", delivery), "--valid-from", "2024-02-15")
    assert "lies within the history" in older.err
    for left in (3, 0):
        assert register.dds("import", "undo", "register", "--yes").code == 0
        assert len(register.select(["Id"])) == left


def test_only_versions_that_repeat_the_one_just_before_are_joined(register):
    chance, rows, expected = random.Random(20), [], []
    days = [*(datetime(2024, 1, day, tzinfo=UTC) for day in range(1, 9)), OPEN]
    for key in map(str, range(100, 160)):
        for start, end in pairwise(days):
            if (name := chance.choice(["a", "a", "b", None, "gap"])) == "gap":
                continue
            rows.append(f"{key};{name or ''};;{start:%F};{end:%F}")
            if expected and (*expected[-1][:2], expected[-1][3]) == (key, name, start):
                start = expected.pop()[2]
            expected.append((key, name, start, end))
    chance.shuffle(rows)
    assert from_file(register, *rows).code == 0
    assert sorted(register.select(PERIODS), key=lambda row: (row[0], row[2])) == expected
    assert len(expected) < len(rows)


def test_every_spelling_of_open_is_one(register):
    ends = ["", "NULL", r"\N", "2999-12-31 00:00+01", "9999-12-31 23:59:59.9999999", "31.12.2099"]
    ends += ["infinity", "0000-00-00 00:00:00", "current", "1900-01-01"]
    rows = [f"{key};a;;2024-01-01;{end}" for key, end in enumerate(ends)]
    assert '"current" is not a time' in from_file(register, *rows).err
    assert (
        from_file(register, *rows, options=["--open", "current", "--open", "1900-01-01"]).code == 0
    )
    assert register.counts(units(*(f"{key};a;" for key in range(len(ends))))) == (0, 0, 0)


@pytest.mark.parametrize(
    ("first_end", "message"),
    [
        ("2024-03-01", '"1": row 2 from 2024-01-01T00:00+00:00, to 2024-03-01T00:00+00:00; row 3'),
        ("", "overlap in 1 place"),
        ("2023-01-01", "end before they begin"),
        ("2024-01-31", "--inclusive-end day"),
    ],
)
def test_periods_that_do_not_fit_are_refused_with_examples(register, first_end, message):
    rows = (f"1;a;;2024-01-01;{first_end}", "1;b;;2024-02-01;")
    result = from_file(register, *rows)
    assert result.code and message in result.err and register.everything() == {}
    assert register.dds("status").code == 0
    if "inclusive" in message:
        assert from_file(register, *rows, options=message.split()).code == 0
        assert register.select(PERIODS) == [("1", "a", JAN, FEB), ("1", "b", FEB, OPEN)]


def test_rows_with_another_open_end_are_not_doubled_and_can_be_repaired(register):
    rows = units("1;a;", "2;b;soon")
    register.load(rows)
    register.project.sql("""UPDATE register."Units"
        SET "ValidTo" = '2999-12-31 00:00+01', "UniqueCurrentKey" = md5("Id")""")
    assert "dds import adopt register Units" in register.refuse(rows)
    assert "is kept as" in adopt(register).json["report"][0]
    register.unlock()
    assert register.counts(rows) == (0, 0, 0) and len(register.select(["Id"])) == 2


def test_columns_may_have_the_names_that_our_own_queries_use(register):
    names = "key line start stop run number place differs modified valid_from version change row"
    columns, header = {name: {} for name in names.split()}, names.replace(" ", ";")
    register.layout(key=["key"], columns=columns)
    old = units("1" + ";a" * 12 + ";2024-01-01;", header=f"{header};dbt_valid_from;dbt_valid_to")
    assert adopt(register, register.project.write("old.csv", old)).code == 0
    adopted = register.everything()
    for value, day in (("b", "2024-03-01"), ("c", "2024-02-01"), ("d", "2024-02-01")):
        path = register.project.write("new.csv", units("1" + f";{value}" * 12, header=header))
        assert len(register.run(path, "--valid-from", day, "--dry-run").json["changes"]) == 1
        assert register.run(path, "--valid-from", day).code == 0
    assert [register.dds("import", "undo", "register", "--yes").code for _ in range(3)] == [0] * 3
    assert register.everything() == adopted
