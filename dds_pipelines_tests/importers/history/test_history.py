import csv
import random
import threading
from datetime import UTC, datetime

import pytest

from dds_pipelines.importers.config.loader import load_importer
from dds_pipelines.importers.run import ImportRequest, import_deliveries
from dds_pipelines.runs.worker import Worker
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines_tests.importers.conftest import COLUMNS, OPEN, many, units, zipped

SNAPSHOTS = [(503, 0, 0), (6, 9, 6), (10, 75, 10), (8, 10, 8), (5, 25, 5)]
SNAPSHOTS += [(7, 24, 7), (4, 16, 4), (5, 0, 5), (18, 14, 18), (8, 8, 8)]


def import_files(project, paths, **worker):
    importer = load_importer(project.project_folder, "register")
    request = ImportRequest(
        trigger="adhoc", deliveries=[importer.inbox.given(str(p)) for p in paths]
    )
    with Worker(importer.project_folder, **worker) as owner:
        return list(import_deliveries(importer, owner, request))


def test_ten_real_snapshots_load_shuffled_and_read_back_by_their_dates(example, samples, dds):
    layout = example.root / "config/importers/register/layout.yaml"
    layout.write_text(layout.read_text() + 'delivery_date: {name_format: "constituents_%Y-%m-%d"}')
    files = sorted((samples / "register").glob("*.csv"))
    assert dds("import", "run", "register", *random.Random(1).sample(files, 10)).code == 0
    assert example.sql('SELECT count(*) FROM register."Constituents"') == [(755,)]
    query = """SELECT "Symbol", "Security", "GICS Sector", "GICS Sub-Industry",
        "Headquarters Location", coalesce("Unreliable"->>'Date added', "Date added"::text, ''),
        "CIK"::text, "Founded" FROM register."Constituents_as_of"(%s)"""
    for file, counts in zip(files, SNAPSHOTS, strict=True):
        _, *rows = csv.reader(file.read_text("utf-8").splitlines())
        delivered, day = (
            sorted(tuple(field.strip() for field in row) for row in rows),
            file.stem[-10:],
        )
        assert sorted(example.sql(query, [f"{day} 00:00Z"])) == delivered
        changes = dds("import", "diff", "register", "--to", f"{day}T00:01", "--json").json[
            "changes"
        ]
        kinds = [change["change"] for change in changes]
        assert tuple(map(kinds.count, ("added", "changed", "removed"))) == counts


def test_changed_missing_and_unchanged_rows(register):
    results = [
        register.load(units("1;same;", "2;old;", "3;away;")),
        register.load(units("1;same;", "2;new;")),
        register.load(units("1;same;", "2;new;", "3;away;")),
    ]
    a, b, c = (datetime.fromisoformat(result["valid_from"]) for result in results)
    assert register.select(
        ["UniqueCurrentKey", "ValidFrom", "ValidTo", "ModifiedDate", "Name"]
    ) == [
        ("1", a, OPEN, a, "same"),
        ("2", a, b, b, "old"),
        ("2", b, OPEN, b, "new"),
        ("3", a, b, b, "away"),
        ("3", c, OPEN, c, "away"),
    ]


@pytest.mark.parametrize(
    "again",
    [
        {"units.csv": units("1;Næstved;2020-01-31", "2;b;")},
        {"units.csv": b'"Id","Name","Since"\n"2","b",""\n"1","N\xc3\xa6stved","2020-01-31"'},
        {"export/Units .CSV": "SINCE\t name \tid\r31.01.2020\t Næstved\t1\r\r\tb\t2\r"},
        {"x\\units.csv": 'Units\n\nId|Name|Since\n"=""1"""|Næstved|2020-01-31\n||\n2|b|\n'},
    ],
)
def test_the_same_rows_saved_another_way_give_no_new_version(register, again):
    register.load(units("1;Næstved;2020-01-31", "2;b;"))
    before = register.everything()
    assert register.load(again)["warnings"] == []
    assert register.everything() == before


def test_swapped_headers_over_the_same_records_are_a_change(register):
    register.layout(columns={"Id": {}, "A": {}, "B": {}})
    register.load(units("1;x;y", header="Id;A;B"))
    assert register.counts(units("1;x;y", header="Id;B;A")) == (0, 1, 0)


def test_only_changed_records_are_parsed(register, monkeypatch):
    register.load(many(1000))
    parse, parsed = CsvTable.parse, []
    monkeypatch.setattr(CsvTable, "parse", lambda *a: parsed.append(len(a[1])) or parse(*a))
    assert register.counts(many(1000).replace("\n7;unit", "\n7;other")) == (0, 1, 0)
    assert register.counts(many(1000)) == (0, 1, 0)
    assert parsed == [1, 1]


def test_a_table_with_too_many_rows_for_fingerprints_is_compared_by_value(register, monkeypatch):
    monkeypatch.setattr("dds_pipelines.importers.history.fingerprints.MOST_FINGERPRINTS", 3)
    sizes = [5, 4, 3, 2, 5, 4]
    assert [register.counts(many(size)) for size in sizes] == [
        (max(now - before, 0), 0, max(before - now, 0))
        for before, now in zip([0, *sizes], sizes, strict=False)
    ]


@pytest.mark.parametrize(
    "meddling",
    [
        """UPDATE register."Units" SET "Name" = 'x'""",
        'DELETE FROM register."Units" WHERE "Id" = \'1\'',
        'TRUNCATE register."Units"',
        'DROP TABLE register."Units" CASCADE',
        "DROP SCHEMA register CASCADE",
        'ALTER TABLE register."Units" DROP "Name" CASCADE',
        """ALTER TABLE register."Units" DISABLE TRIGGER ALL; DELETE FROM register."Units";
           ALTER TABLE register."Units" ENABLE TRIGGER ALL""",
    ],
)
def test_the_next_delivery_repairs_a_change_by_hand(register, meddling):
    register.load(units("1;a;", "2;b;"))
    register.project.sql(meddling)
    register.load(units("1;a;", "2;b;"))
    assert register.current() == [("1", "a"), ("2", "b")]


@pytest.mark.parametrize("known", [False, True])
def test_one_key_with_different_values_is_hard_and_names_both_lines(register, known):
    if known:
        register.load(units("1;a;", "2;b;"))
    error = register.refuse(units("1;a;", "2;b;", "1;c;"))
    assert 'units.csv, lines 2 and 4: the key (Id) "1" has different values' in error


@pytest.mark.parametrize(("policy", "names"), [("first", "aca"), ("last", "cac")])
def test_the_layout_may_say_which_duplicate_wins(register, policy, names):
    register.layout(on_duplicate=policy)
    for rows, name in zip(["ac", "ca", "ac"], names, strict=True):
        (warning,) = register.load(units(*(f"1;{row};" for row in rows)))["warnings"]
        assert f"The {policy} one wins" in warning and register.current() == [("1", name)]


def test_the_same_row_twice_is_stored_once_with_a_warning(register):
    register.load(units("1;a;", "2;b;"))
    for _ in range(2):
        (warning,) = register.load(units("1;a;", "2;b;", "1;a;", '"1";a;'))["warnings"]
        assert warning == "units.csv: 2 repeated rows stored once, such as lines 2 and 4."
    assert register.select(["Id"]) == [("1",), ("2",)]


def test_key_format(register):
    columns = {"A": {}, "B": {}, "T": {"type": "timestamp"}, "D": {"type": "decimal"}}
    register.layout(key=list(columns), columns=columns)
    rows = [
        "a|b;c;2020-01-31;1,50",
        "a;b|c;31.01.2020 10:00;100",
        "\\;;soon;-0,0",
        "x" * 5000 + ";;;",
    ]
    register.load(units(*rows, header="A;B;T;D"))
    long, *keys = (key for (key,) in register.current("UniqueCurrentKey"))
    assert keys == [r"\\||soon|0", r"a\|b|c|2020-01-31|1.5", r"a|b\|c|2020-01-31 10:00:00|100"]
    assert long.startswith("\\#") and len(long) == 34
    assert register.counts(units(*rows, header="A;B;T;D").replace("\r", "")) == (0, 0, 0)


def test_ids_and_codes_stay_text(register):
    register.load(units('"=""21000016006""";0800;', "665033G;362,1;"))
    assert register.current() == [("21000016006", "0800"), ("665033G", "362,1")]


def test_awkward_column_names_are_all_kept(register):
    headers = ["ValidFrom", "xmin", "Tax %s {x}", "æ" * 40 + "1", "æ" * 40 + "2"]
    register.layout(incomplete=True, key=[], columns={})
    for value in "ab":
        register.load(units(f"1;2;{value};4;5", header=";".join(headers)))
    (row,) = register.project.sql('SELECT * FROM register."Units_current"')
    assert row[:5] == ("1", "2", "b", "4", "5")
    assert register.current("ValidFrom (file)", "xmin (file)") == [("1", "2")]


def test_valid_from_rises_while_the_clock_stands_still(register):
    paths = [register.project.write(f"{name}.zip", zipped(units(f"1;{name};"))) for name in "abc"]
    runs = import_files(register.project, paths, clock=lambda: datetime(2024, 1, 1, tzinfo=UTC))
    assert [register.as_of(run.result["valid_from"]) for run in runs] == [[("1", n)] for n in "abc"]


def test_imports_at_once_take_turns(register):
    paths = [register.project.write(f"{name}.zip", zipped(many(300, name))) for name in "abcd"]
    runs = []
    threads = [
        threading.Thread(target=lambda p=path: runs.extend(import_files(register.project, [p])))
        for path in paths
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(runs) == 4 and len(register.current()) == 300
    for run in runs:
        names = register.as_of(run.result["valid_from"], '"Name"')
        assert names == [(run.result["delivery"][0],)] * 300


def test_dry_run_reports_what_the_real_run_then_does(register):
    register.deliver(units("1;a;", "2;b;"), "1.zip")
    register.deliver(units("1;x;", "3;c;soon"), "transactional_2.zip")
    planned = register.run("--dry-run").json["deliveries"]
    assert register.everything() == {} and register.status()[2] == "Last import: Never run"
    done = register.run().json["deliveries"]
    assert [(r["tables"], r["warnings"]) for r in planned] == [
        (r["tables"], r["warnings"]) for r in done
    ]
    assert done[1]["report"] == [
        "Units: 2 rows; 1 new, 1 changed, 1 closed, 0 unchanged; 1 unreliable."
    ]


def test_a_failing_dry_run_locks_nothing(register):
    register.deliver(units(";a;"))
    result = register.dds("import", "run", "register", "--dry-run")
    assert result.code == 1 and "the value is empty" in result.out and not register.is_locked


def test_a_transactional_delivery_is_validated_whole_before_its_first_commit(register):
    register.properties("transaction.chunksize=10")
    register.load(many(50))
    assert "line 52" in register.refuse(many(50, "new") + ";x;\r\n", "transactional_1.zip")


@pytest.mark.parametrize(("name", "commits"), [("transactional_1.zip", 5), ("whole.zip", 1)])
def test_only_a_transactional_delivery_commits_in_chunks(register, name, commits):
    register.properties("transaction.chunksize=10")
    register.project.sql("""
        CREATE TABLE seen (id xid8);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO seen VALUES (pg_current_xact_id()); RETURN NULL; END'""")
    register.load(many(45))
    register.project.sql(
        'CREATE TRIGGER note AFTER INSERT ON register."Units" FOR EACH ROW EXECUTE FUNCTION note()'
    )
    register.load(many(45, "new"), name)
    assert register.project.sql("SELECT count(DISTINCT id) FROM seen") == [(commits,)]


def test_a_transactional_delivery_that_dies_closes_nothing_and_is_completed_later(register):
    register.properties("transaction.chunksize=10")
    register.load(many(50))
    register.project.sql("""ALTER TABLE register."Units"
        ADD CONSTRAINT stop CHECK (("Id", "Name") <> ('35', 'new'))""")
    register.deliver(many(40, "new"), "transactional_1.zip")
    assert register.run().code == 1
    assert [name for _, name in register.current()].count("new") == 30
    assert len(register.current()) == 50
    register.project.sql('ALTER TABLE register."Units" DROP CONSTRAINT stop')
    register.unlock()
    stamp = register.run().json["deliveries"][0]["valid_from"]
    assert set(register.current("ValidFrom")) == {(datetime.fromisoformat(stamp),)}
    assert (len(register.current()), len(register.select(["Id"]))) == (40, 90)


def test_half_a_delivery_that_is_set_aside_shows_until_the_next_takes_it_back(register, dds):
    register.properties("transaction.chunksize=10")
    register.load(many(20))
    before = register.everything()
    register.project.sql("""ALTER TABLE register."Units"
        ADD CONSTRAINT stop CHECK (("Id", "Name") <> ('15', 'new'))""")
    register.deliver(many(20, "new"), "transactional_1.zip")
    assert register.run().code == 1 and register.everything() != before
    register.unlock("--reject", "transactional_1.zip")
    assert "only a part of it" in dds("status").out
    assert "has been taken back" in register.load(many(20))["warnings"][0]
    assert register.everything() == before and "only a part" not in dds("status").out


def test_rows_that_the_database_drops_in_silence_fail_the_count(register):
    register.load(units("1;a;"))
    register.project.sql("""
        CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER skip BEFORE INSERT ON register."Units" FOR EACH ROW EXECUTE FUNCTION skip()
    """)
    assert "would have 1 open rows, but its file has 2" in register.refuse(units("1;a;", "2;b;"))


def test_a_table_that_is_not_ours_is_left_alone(register):
    register.project.sql('CREATE SCHEMA register; CREATE TABLE register."Units" AS SELECT 1 AS a')
    assert "is no history table" in register.refuse(units("1;a;"))


def test_times_with_an_offset_are_kept(register):
    kinds = {"Local": {"type": "timestamp"}, "Instant": {"type": "timestamptz"}}
    register.layout(columns=COLUMNS | kinds, top={"timezone": "Europe/Copenhagen"})
    time = "2024-07-01T10:00:00Z"
    register.load(units(f"1;a;;{time};{time}", header="Id;Name;Since;Local;Instant"))
    assert register.current("Local", "Instant") == [
        (datetime(2024, 7, 1, 12), datetime(2024, 7, 1, 10, tzinfo=UTC))
    ]
