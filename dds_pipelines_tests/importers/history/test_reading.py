"""`dds import diff`, `history` and `undo`, as a user calls them."""

import getpass
from datetime import UTC, datetime

import pytest

from dds_pipelines_tests.importers.conftest import COLUMNS, many, units


def load(register, day, *rows, dry_run=()):
    path = register.project.write(f"{day}.csv", units(*rows))
    return register.run(path, "--valid-from", day, *dry_run)


def test_diff_dry_run_function_and_history_agree_field_by_field(register, dds):
    load(register, "2024-01-01", "1;same;", "2;old;2020-01-01", "3;away;")
    rows = ("1;same;", "2;new;soon", "4;;")
    announced = load(register, "2024-02-01", *rows, dry_run=["--dry-run"]).json["changes"]
    load(register, "2024-02-01", *rows)
    changes = dds("import", "diff", "register", "--json").json["changes"]
    assert announced == [change | {"delivery": "2024-02-01.csv"} for change in changes]
    listed = [
        (change["key"]["Id"], change["change"], field, values["from"], values["to"])
        for change in changes
        for field, values in change["fields"].items()
    ]
    assert listed == [
        ("2", "changed", "Name", "old", "new"),
        ("2", "changed", "Since", "2020-01-01", None),
        ("2", "changed", "Unreliable", None, '{"Since": "soon"}'),
        ("3", "removed", "Id", "3", None),
        ("3", "removed", "Name", "away", None),
        ("4", "added", "Id", None, "4"),
    ]
    query = """SELECT * FROM register."Units_changes"('2024-01-15', 'infinity') ORDER BY 1, 3"""
    assert register.project.sql(query) == listed
    text = dds("import", "diff", "register", "--from", "2024-02-01", "--limit", "1").out
    assert '~ 2\n    Name: "old" -> "new"' in text and "2 more rows" in text
    text = dds("import", "diff", "register", "--from", "2024-01-01", "--to", "2024-02-01").out
    assert "3 added, 0 changed" in text and "2024-02-01.csv is left out" in text
    versions = dds("import", "history", "register", "units", "2", "--json").json["versions"]
    assert [(v["valid_to"], v["delivery"], v["fields"]["Name"]) for v in versions] == [
        ("2024-02-01T00:00:00+00:00", "2024-01-01.csv", "old"),
        (None, "2024-02-01.csv", "new"),
    ]
    assert dds("import", "history", "register", "Units", "9").code == 1
    # A replacement is shown against the delivery that it replaces.
    (change,) = load(register, "2024-02-01", *rows[:2], dry_run=["--dry-run"]).json["changes"]
    assert (change["unique_key"], change["change"]) == ("4", "removed")


def test_a_dry_run_shows_what_a_guard_would_stop(register):
    register.load(many(100))
    register.deliver(many(50))
    result = register.run("--dry-run")
    assert result.code == 1 and len(result.json["changes"]) == 50 and not register.is_locked


def test_undo_asks_first_records_who_and_can_be_repeated(register, dds):
    register.load(units("1;a;"))
    register.load(units("1;b;"), "wrong.zip")
    refused = dds("import", "undo", "register")
    assert refused.code == 2 and "wrong.zip" in refused.err and register.current() == [("1", "b")]
    assert dds("import", "undo", "register", "--yes").code == 0
    assert f"undone by {getpass.getuser()}" in dds("import", "runs", "register").out
    assert register.project.sql("SELECT action, detail FROM dds.audit") == [("undo", "wrong.zip")]
    assert register.counts(units("1;b;")) == (0, 1, 0)
    assert [dds("import", "undo", "register", "--yes").code for _ in range(3)] == [0, 0, 1]
    assert register.everything() == {"Units": []} and register.status()[0] == 0


def test_a_replacement_is_not_undone_into_a_converted_table(register, dds):
    load(register, "2024-01-01", "1;5;")
    load(register, "2024-01-01", "1;6;")
    register.project.sql('CREATE VIEW names AS SELECT "Name" FROM register."Units_current"')
    register.layout(columns=COLUMNS | {"Name": {"type": "integer"}})
    load(register, "2024-02-01", "1;7;")
    assert dds("import", "undo", "register", "--yes").code == 0
    assert "no longer fit" in dds("import", "undo", "register", "--yes").err
    assert register.project.sql("SELECT * FROM names") == [(6,)]


def load_as(register, day, column, key=("Id",), **options):
    register.layout(key=list(key), columns={"Id": {}, column: options, "Since": COLUMNS["Since"]})
    path = register.project.write("a.csv", units("1;a;soon", header=f"Id;{column};Since"))
    return register.run(path, "--valid-from", day).json["deliveries"][0]["tables"][0]


@pytest.mark.parametrize("key", [("Id", "Id"), ("Name", "Town"), ("", "")])
def test_undo_takes_a_rename_back(register, dds, key):
    old_key, new_key = (name.split() for name in key)
    load_as(register, "2024-01-01", "Name", old_key)
    before = register.everything()
    load_as(register, "2024-04-01", "Town", new_key, also_named=["Name"])
    assert 'renamed "Name" to "Town"' in dds("import", "diff", "register").out
    assert dds("import", "undo", "register", "--yes").code == 0
    assert register.everything() == before and register.current() == [("1", "a")]
    assert dds("import", "diff", "register").code == 0
    assert register.project.sql("""SELECT * FROM register."Units_changes"('2020-01-01', now())""")
    assert load_as(register, "2024-03-01", "Name", old_key)["unchanged"] == 1


def test_a_replacement_is_undone_after_a_rename(register, dds):
    def deliver(day, name, date, row, former=([], [])):
        columns = {"Id": {}, name: {"also_named": former[0]}}
        register.layout(columns=columns | {date: COLUMNS["Since"] | {"also_named": former[1]}})
        path = register.project.write("a.csv", units(row, header=f"Id;{name};{date}"))
        assert register.run(path, "--valid-from", day).code == 0

    deliver("2024-01-01", "Name", "Since", "1;a;soon")
    before = register.everything()
    deliver("2024-01-01", "Name", "Since", "1;b;")
    deliver("2024-01-01", "Town", "From", "1;c;", (["Name"], ["Since"]))
    deliver("2024-02-01", "City", "Day", "1;d;", (["Town"], ["From"]))
    assert [dds("import", "undo", "register", "--yes").code for _ in range(3)] == [0, 0, 0]
    assert register.everything() == before


def test_the_column_of_an_undone_delivery_is_not_in_the_way_of_a_rename(register, dds):
    load_as(register, "2024-01-01", "Name")
    assert load_as(register, "2024-02-01", "Title")["changed"] == 1
    assert dds("import", "undo", "register", "--yes").code == 0
    assert load_as(register, "2024-02-01", "Title", also_named=["Name"])["unchanged"] == 1
    assert dds("import", "undo", "register", "--yes").code == 0
    assert register.select(["Name", "Title"]) == [("a", None)]


def test_a_date_is_replaced_after_a_change_of_zone_and_diff_previews_the_undo(register, dds):
    for zone, name in (("UTC", "a"), ("Europe/Vienna", "b"), ("America/Lima", "c")):
        register.layout(top={"timezone": zone, "delivery_date": {"name_format": "%Y-%m-%d*"}})
        register.load(units(f"1;{name};"), f"2024-02-01 {name}.zip")
        assert register.select(["Name", "ValidFrom"]) == [(name, datetime(2024, 2, 1, tzinfo=UTC))]
    assert 'Name: "b" -> "c"' in dds("import", "diff", "register").out
