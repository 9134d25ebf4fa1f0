"""`dds import diff`, `history` and `undo`, as a user calls them."""

import getpass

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
    text = dds("import", "diff", "register", "--from", "2024-01-01", "--limit", "1").out
    assert '~ 2\n    Name: "old" -> "new"' in text and "2 more rows" in text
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
