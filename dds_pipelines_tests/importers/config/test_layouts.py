"""Incomplete layouts, changes of layout, drafts, and the config's own faults."""

import shutil
import zipfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import yaml

from dds_pipelines.demo import DEMO, sor
from dds_pipelines.importers.config.loader import load_importer
from dds_pipelines.operations.scaffold import STARTER
from dds_pipelines_tests.importers.conftest import COLUMNS, units, zipped

UNKNOWN = {"incomplete": True, "key": [], "columns": {}}


def test_an_incomplete_layout_keeps_everything_and_learns_its_headers(register):
    register.layout(**UNKNOWN)
    assert register.load(units("1;a;x", "2;a;"))["warnings"] == []
    assert register.counts(units("x;1;a", ";2;b", header="since;ID;Name")) == (1, 0, 1)
    wide = units("1;a;x;old", "2;b;;new", header="Id;Name;Since;More")
    (warning,) = register.load(wide)["warnings"]
    assert 'skipped 1 unexpected header: "More"' in warning
    assert register.counts(units("1;a;x", "2;b;")) == (0, 0, 0)
    assert len(register.select(["Id"])) == 3
    register.layout(**UNKNOWN | {"columns": {"More": {}}})
    register.load(wide)
    assert register.current("Id", "More") == [("1", "old"), ("2", "new")]
    register.layout(**UNKNOWN)
    assert 'lacks "More"' in register.refuse(units("1;a;x", "2;b;"))
    register.layout(**UNKNOWN, retired=["More"])
    register.unlock()
    assert register.run().code == 0


def test_repeated_and_blank_headers_are_kept_from_delivery_to_delivery(register):
    register.layout(**UNKNOWN)
    for new in (1, 0):
        assert register.counts(units("1;a;b;c", header="Id;Name;;Name")) == (new, 0, 0)
    assert register.current("Name", "Column 3", "Name (2)") == [("a", "b", "c")]


def test_a_refused_delivery_fixes_no_headers(register):
    register.layout(incomplete=True)
    register.refuse(units(";a;;x", header="Id;Name;Since;Odd"))
    register.unlock()
    register.load(units("1;a;"))


def test_whole_row_keys_tell_apart_which_column_holds_a_value(register):
    register.layout(**UNKNOWN)
    assert register.counts(units("a;;", ";a;", ";;a", "a;a;", "aa;;")) == (5, 0, 0)


def test_a_column_added_to_the_layout_is_filled_from_the_same_file(register):
    register.layout(columns={"Id": {}, "Name": {}})
    register.load(units("1;a;2020-01-01", "2;b;"))
    register.layout()
    assert register.counts(units("1;a;2020-01-01", "2;b;")) == (0, 1, 0)
    assert register.current("Id", "Since") == [("1", date(2020, 1, 1)), ("2", None)]


def test_a_changed_default_reaches_unchanged_records(register):
    register.layout(columns=COLUMNS | {"Name": {"on_error": "default"}})
    for default in ("one", "two"):
        register.properties(f"field.default.Units.Name={default}")
        register.load(units("1;;"))
        assert register.current() == [("1", default)]


def test_moving_to_a_complete_layout_keeps_the_history(register):
    header = "id;Name;Since;Size"
    register.layout(**UNKNOWN)
    first = register.load(units("1;old;2001?;1,5", '2;"b\n""c""";31.01.2020;', header=header))
    latest = units("1;new;2020-02-01;1,5", '2;"b\n""c""";31.01.2020;', header=header)
    register.load(latest)
    periods = register.select(["ValidFrom", "ValidTo", "ModifiedDate", "Name"])
    register.layout(columns=COLUMNS | {"Size": {"type": "decimal"}})
    assert register.counts(latest) == (0, 0, 0)
    assert register.select(["ValidFrom", "ValidTo", "ModifiedDate", "Name"]) == periods
    columns = '"UniqueCurrentKey", "Id", "Since", "Size", "Unreliable"'
    assert register.as_of(first["valid_from"], columns) == [
        ("1", "1", None, Decimal("1.5"), {"Since": "2001?"}),
        ("2", "2", date(2020, 1, 31), None, None),
    ]
    assert register.counts(latest.replace("new", "newer")) == (0, 1, 0)
    assert not list((register.project.root / "var/imports").iterdir())


def test_rows_that_a_new_key_cannot_tell_apart_keep_their_former_key(register):
    register.layout(key=["Id", "Name"])
    first = register.load(units("1;a;", "1;b;", "2;c;"))
    register.layout()
    result = register.load(units("1;a;", "2;c;"))
    assert "does not tell 2 stored rows apart" in result["warnings"][0]
    assert register.as_of(first["valid_from"]) == [("1", "a"), ("1", "b"), ("2", "c")]
    assert register.current("UniqueCurrentKey", "Name") == [("1", "a"), ("2", "c")]


def test_a_change_of_type_that_could_lose_data_is_refused(register):
    register.layout(columns=COLUMNS | {"Since": {"type": "timestamp"}})
    register.load(units("1;a;2020-01-01 10:00"))
    register.layout()
    assert "could lose data" in register.refuse(units("1;a;2020-01-01"))
    register.properties("clean.db.enabled=true")
    register.deliver(b"", "cleandb")
    register.unlock()
    assert register.run().code == 0 and register.current("Since") == [(date(2020, 1, 1),)]


def test_a_draft_has_types_that_lose_nothing_and_a_key(register):
    columns = {
        "Site": ("a", "a", "b", "text"),
        "From": ("2020-01-01", "2021-01-01", "2020-01-01", "date"),
        "At": ("2020-01-01 00:00", "2020-01-01 10:00", "", "timestamp"),
        "Zoned": ("2020-01-01T00:00+01:00", "", "", "timestamptz"),
        "Dotted": ("2020-01-01 10.30", "", "", "timestamp"),
        "Hour": ("2020-01-01T10", "", "", "timestamp"),
        "Instant": ("2020-01-01 00:00:00.5", "", "", "timestamp"),
        "Midnight": ("2020-01-01 00:00:00.0000000", "", "", "date"),
        "Ticks": ("2020-01-01 10:00:00.1234567", "", "", "text"),
        "Country": ("NO", "NO", "NO", "text"),
        "Suffix": ("-007", "", "", "text"),
        "Beds": ("1", "0", "1", "integer"),
        "Area": ("1,5", "-2", "", "decimal"),
        "Doubtful": ("1.234", "", "", "text"),
        "Open": ("True", "False", "", "boolean"),
        "Post": ("0800", "2100", "", "text"),
        "PharmacyId": ("362,1", "", "", "text"),
        "null": ("", "", "", "text"),
        "a: ${B} #": ("x", "", "", "text"),
    }
    rows = [";".join(values[row] for values in columns.values()) for row in range(3)]
    path = register.project.write(
        "d.zip", zipped({"my sites.csv": units(*rows, header=";".join(columns))})
    )
    draft = register.dds("import", "layout", path).out
    file = yaml.safe_load(draft)["files"]["my sites.csv"]
    assert {n: c["type"] for n, c in file["columns"].items()} == {
        n: v[3] for n, v in columns.items()
    }
    assert (file["table"], file["key"]) == ("my_sites", ["Site", "From"])
    register.project.write("config/importers/register/layout.yaml", draft)
    assert register.load(path.read_bytes())["warnings"] == []


def test_a_draft_loads_keys_and_files_whose_names_are_nearly_alike(register):
    chapters = units("1.1;a", "1.10;a", header="Chapter;Title")
    path = register.project.write("d.zip", zipped({"a-b.csv": chapters, "a b.csv": chapters}))
    draft = register.dds("import", "layout", path).out
    register.project.write("config/importers/register/layout.yaml", draft)
    tables = register.load(path.read_bytes())["tables"]
    assert [(table["table"], table["new"]) for table in tables] == [("a_b", 2), ("a_b_2", 2)]


@pytest.mark.parametrize(
    ("file", "content", "options"),
    [
        ("units.csv", units('1;"Zur Post" GmbH;', "2;b;"), ["--no-quoting"]),
        ("new.csv", units("1;æ;", "2;b;").encode("cp1252"), ["--encoding", "cp1252"]),
        ("new.csv", units("1;a;", "2;b;", "Total;;3"), ["--footer-rows", "1"]),
        (
            "new.csv",
            units("2;b;2020-01-02", header="1;a;2020-01-01"),
            ["--names", "Id, Name, Since"],
        ),
        (
            "units.csv",
            '"odd;title\n' + units("1;a;", "2;b;"),
            ["--header-line", "2", "--delimiter", ";"],
        ),
    ],
)
def test_a_draft_takes_the_options_that_a_refusal_advises(register, file, content, options):
    path = register.project.write("d.zip", zipped({file: content}))
    refused = register.dds("import", "layout", path)
    assert refused.code and "dds import layout --help" in refused.err
    draft = register.dds("import", "layout", path, *options).out
    register.project.write("config/importers/register/layout.yaml", draft)
    assert register.counts(path.read_bytes()) == (2, 0, 0)


@pytest.fixture
def sor2(project):
    for template in (STARTER, DEMO):
        shutil.copytree(
            template / "config/importers", project.root / "config/importers", dirs_exist_ok=True
        )
    project.write("config/importers/sor2importer/config.properties", "sdm.stabilizationPeriod=0")
    return project


@pytest.mark.services
def test_generated_sor_deliveries_load_daily_and_move_to_the_drafted_layout(sor2, dds):
    now = datetime(2025, 3, 1, 12, tzinfo=UTC)
    sor.top_up(sor2.project_folder, now)
    results = dds("import", "run", "sor2importer", "--json").json["deliveries"]
    assert [len(result["tables"]) for result in results] == [8, 8, 8]
    assert not any(result["warnings"] for result in results)
    assert all(result["tables"][0]["changed"] for result in results[1:])
    sor.top_up(sor2.project_folder, now)
    sor.top_up(sor2.project_folder, now + timedelta(days=1))
    (path,) = (sor2.root / "var/inbox/sor2importer").iterdir()
    assert path.name == "generated_sor_2025-03-02.zip"
    latest = sor2.root / "latest.zip"
    sor.write_delivery(latest, now.date())
    with zipfile.ZipFile(latest) as archive:
        assert {member.date_time for member in archive.infolist()} == {(2025, 3, 1, 0, 0, 0)}
    sor2.write("config/importers/sor2importer/layout.yaml", dds("import", "layout", latest).out)
    assert not any(
        file.incomplete
        for file in load_importer(sor2.project_folder, "sor2importer").files.values()
    )
    (result,) = dds("import", "run", "sor2importer", latest, "--json").json["deliveries"]
    assert all(table["unchanged"] == table["rows"] > 0 for table in result["tables"])
    # After a long pause, the demo takes steps that pass the guards.
    sor.top_up(sor2.project_folder, now + timedelta(days=140))
    results = dds("import", "run", "sor2importer", "--json").json["deliveries"]
    assert all(result["state"] == "success" and not result["warnings"] for result in results)


def test_the_sor_layout_keeps_what_it_does_not_know(sor2, dds):
    sor.write_delivery(sor2.root / "plain.zip", date(2025, 3, 1))
    with zipfile.ZipFile(sor2.root / "plain.zip") as archive:
        members = {f"Sor/{name}": archive.read(name) for name in archive.namelist()}
    members["Sor/LocationsCode.csv"] = members.pop("Sor/LocationsCodes.csv")
    members["Sor/SOREntity.csv"] = members["Sor/SOREntity.csv"].replace(b"\r\n", b";Later\r\n")
    assert dds("import", "run", "sor2importer", sor2.write("real.zip", zipped(members))).code == 0
    query = (
        'SELECT "UniqueCurrentKey", "SorId", "FromDate", "Later" FROM sor2importer."SOR2SorEntity"'
    )
    key, sor_id, since, later = sor2.sql(query)[0]
    assert sor_id.isdigit() and (key, later) == (f"{sor_id}|{since.date()}", "Later")


def test_properties_are_read_as_java_writes_them(register):
    register.layout(columns=COLUMNS | {"Date added": {}})
    text = (
        "\ufeff# a\r\n! b\r\n\r\n transaction.chunksize : 2\\\r\n  5 \r\nclean.db.enabled=TRUE\r\n"
    )
    text += "field.default.Units.Date\\ added=N\\u00e6stved=by"
    register.project.write("config/importers/register/config.properties", text.encode())
    importer = load_importer(register.project.project_folder, "register")
    assert (importer.properties.chunk_size, importer.properties.clean_enabled) == (25, True)
    assert importer.defaults_of(importer.files["units.csv"]) == {"Date added": "Næstved=by"}


@pytest.mark.parametrize(
    ("file", "properties", "message"),
    [
        ({"key": ["Ident"]}, "", 'The key column "Ident" is not under `columns`'),
        ({"columns": {"Id": {"type": "dat"}}}, "", 'Did you mean "date"?'),
        ({"columns": {"Id": {"on_error": "default"}}}, "", "field.default.Units.Id"),
        ({"top": {"schema": "dds"}}, "", "is reserved"),
        ({"others": {"b.csv": {"table": "Units", "incomplete": True}}}, "", "occurs twice"),
        ({}, "clean.db.enable=true", 'Did you mean "clean.db.enabled"?'),
        ({}, "transaction.chunksize=0", "transaction.chunksize"),
        ({}, "nonsense", "line 2: This is no setting"),
    ],
)
def test_broken_config_is_named_and_locks_nothing(register, file, properties, message):
    register.layout(**file)
    register.properties(properties)
    register.deliver(units("1;a;"))
    result = register.run()
    assert result.code == 2 and message in result.err and not register.is_locked
    assert register.status() == (1, "Configuration is _NOT_ valid", "Last import: Never run")


def test_two_importers_cannot_share_a_table(register):
    file = {"table": "Units", "incomplete": True}
    layout = {"schema": "register", "files": {"a.csv": file}}
    register.project.write("config/importers/other/layout.yaml", layout)
    assert 'The importer "other" also writes to register.Units' in register.run().err


@pytest.mark.parametrize("key", [["Id", "Since"], []])
@pytest.mark.parametrize("policy", ["empty", "default"])
def test_a_conversion_keeps_the_keys_that_hold_an_unparseable_part(register, key, policy):
    columns = {"Id": {}, "Name": {}, "Since": {"type": "date", "on_error": policy}}
    if policy == "default":
        register.properties("field.default.Units.Since=1900-01-01")
    register.layout(key=key, columns=columns, missing=["n/a"])
    rows = units("1;5;2001?", "1;5; 2002? ", "2;7;", "3;7;n/a", "4;7;2020-01-01")
    register.load(rows)
    keys = register.select(["UniqueCurrentKey"])
    register.layout(key=key, columns=columns | {"Name": {"type": "integer"}}, missing=["n/a"])
    assert register.counts(rows) == (0, 0, 0)
    assert register.select(["UniqueCurrentKey"]) == keys
