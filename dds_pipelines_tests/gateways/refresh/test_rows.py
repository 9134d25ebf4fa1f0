"""A refresh reads the key ranges that changed, and writes the rows that differ."""

import re
from array import array
from random import Random

import pytest

from dds_pipelines.gateways.refresh.key_ranges import KeyRanges, within
from dds_pipelines.gateways.staging import transaction
from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES
from dds_pipelines_tests.interleaving import interleave

MORE = """INSERT INTO postings SELECT n, 'a', '2024-03-01', n % 97, 'n' || n
    FROM generate_series(-1000, 3000) n WHERE n NOT BETWEEN 1 AND 5"""
NIGHT = """UPDATE postings SET amount = 5.00, note = NULL WHERE id = -700;
    DELETE FROM postings WHERE id = 0; UPDATE postings SET day = '2023-01-01' WHERE id = 2000;
    INSERT INTO postings VALUES (9000, 'a', '2024-12-31', 1, ''); UPDATE postings SET note = note
    WHERE id = 900"""
COLUMNS = "id, tenant, day, amount, note"


@pytest.fixture
def ledger(erp):
    """With a slice that is large enough for key ranges, and loaded."""
    erp.sql(MORE)
    erp.run()
    return erp


def is_mirrored(erp):
    return erp.staged(COLUMNS) == erp.sql(f"SELECT {COLUMNS} FROM postings ORDER BY 1")


def rows_read(result):
    return sum(int(n.replace(",", "")) for n in re.findall(r"; read ([\d,]+) row", result.err))


def changes(erp):
    return erp.project.sql("""SELECT fiscal_year, change, key, columns, rows
        FROM staging._dds_changes WHERE run_id = (SELECT max(id) FROM dds.runs) ORDER BY 1, 2, 3""")


@pytest.mark.services
def test_a_night_reads_a_few_ranges_and_writes_and_records_only_what_differs(ledger):
    assert {(change, key) for _, change, key, *_ in changes(ledger)} == {("added", None)}
    before = set(ledger.staged("id, xmin::text"))
    ledger.sql(NIGHT)
    planned = sum(s["rows_to_read"] for s in ledger.run("--dry-run").json["slices"])
    result = ledger.run()
    assert is_mirrored(ledger) and rows_read(result) == planned < 400
    assert {row for row, _ in set(ledger.staged("id, xmin::text")) - before} == {-700, 2000, 9000}
    assert changes(ledger) == [
        (2023, "added", {"id": 2000}, None, 1),
        (2024, "added", {"id": 9000}, None, 1),
        (2024, "changed", {"id": -700}, ["amount", "note"], 1),
        (2024, "removed", {"id": 0}, None, 1),
        (2024, "removed", {"id": 2000}, None, 1),
    ]
    assert [result.json["slices"][1][n] for n in ("added", "changed", "removed")] == [1, 1, 2]
    assert (ledger.troubles(), rows_read(ledger.run())) == ({}, 0)


def test_of_a_key_with_several_numbers_the_widest_gives_the_ranges(source):
    source.sql("""CREATE TABLE lines (
            kind smallint, document bigint, line integer, tenant text, note text,
            PRIMARY KEY (tenant, kind, document, line));
        INSERT INTO lines SELECT n % 2, 10^12 + n / 6, n % 3, t, '' FROM generate_series(1, 3000) n,
            unnest(ARRAY['a', 'o''b 1%']) t""")
    source.configure({"lines": {}})
    source.run()
    source.sql("UPDATE lines SET note = 'new' WHERE document = 10^12 + 77 AND tenant > 'a'")
    assert 6 <= rows_read(source.run()) < 100 and len(changes(source)) == 6


@pytest.mark.parametrize("start", ["01-01", "02-28", "03-01", "07-15", "12-31"])
def test_each_day_of_three_centuries_gets_its_fiscal_year(source, start):
    source.sql("""CREATE TABLE days AS SELECT day::date, 'a' AS tenant
        FROM generate_series(timestamp '1895-01-01', '2105-01-01', '1 day') day
        WHERE to_char(day, 'MM-DD') IN ('01-01', '02-27', '02-28', '02-29', '03-01', '07-14',
                                        '07-15', '12-30', '12-31')""")
    source.configure({"days": {"date_column": "day"}}, fiscal_year_start=start)
    source.run()
    staged = source.staged("day, _fiscal_year", "days")
    assert all(year == day.year - (f"{day:%m-%d}" < start) for day, year in staged) and staged


def test_new_storage_in_the_source_is_read_and_nothing_is_written(ledger):
    ledger.sql("VACUUM FULL postings")
    result = ledger.run()
    assert {s["outcome"] for s in result.json["slices"]} == {"unchanged"}
    assert (rows_read(result), changes(ledger), rows_read(ledger.run())) == (4001, [], 0)


@pytest.mark.services
def test_a_slice_that_has_mostly_changed_is_replaced_and_counted(ledger, monkeypatch):
    monkeypatch.setattr(transaction, "MANY_CHANGES", 100)
    ledger.sql("UPDATE postings SET note = 'x' WHERE id > 5")
    ledger.run()
    assert is_mirrored(ledger) and changes(ledger) == [(2024, "changed", None, None, 2995)]


@pytest.mark.services
def test_ranges_that_do_not_add_up_are_followed_by_a_read_of_the_whole_slice(ledger):
    ledger.project.sql(f"{OWN_WRITES}; DELETE FROM staging.postings WHERE id = 901")
    ledger.sql(NIGHT)
    assert rows_read(ledger.run()) > 4000 and is_mirrored(ledger)


def test_ranges_are_not_applied_to_what_an_earlier_run_has_loaded_since(ledger, monkeypatch):
    meanwhile = f"""{OWN_WRITES}; UPDATE staging.postings SET note = 'older' WHERE id = 1500;
        UPDATE staging._dds_slices SET loaded_at = loaded_at + '1 ms', fingerprint = 'other'"""
    ledger.sql(NIGHT)
    interleave(monkeypatch, Committer, "publish", lambda: ledger.project.sql(meanwhile))
    ledger.run()
    assert is_mirrored(ledger)


def test_values_that_are_only_equal_still_differ(source):
    source.sql("""CREATE TABLE odd (k json, n numeric, f float8, j json, t text, tenant text);
        INSERT INTO odd SELECT to_json(n), 1.0, 0, '{}', '', 'a' FROM generate_series(1, 5) n""")
    source.configure({"odd": {"key": ["k"]}})
    source.run()
    for row, edit in enumerate(["n = 1.00", "f = '-0'", "j = '{ }'", "t = NULL"], 1):
        source.sql(f"UPDATE odd SET {edit} WHERE k::text = '{row}'")
    source.run()
    assert [(key["k"], *columns) for _, _, key, columns, _ in changes(source)] == [
        *zip("1234", "nfjt", strict=True)
    ]


def test_a_declared_key_that_is_not_one_loses_no_row(erp):
    erp.configure({"postings": {"date_column": "day", "key": ["note"]}})
    erp.run()
    for edit in ["note = 'two'", "amount = 1", "note = NULL", "note = 'three'"]:
        erp.sql(f"UPDATE postings SET {edit} WHERE id = 3")
        assert ("not unique" in erp.run().err) == ("three" not in edit)
        assert is_mirrored(erp)


def test_a_key_that_is_staged_twice_is_mended_by_a_comparison_of_all_rows(erp):
    erp.run()
    erp.project.sql(f"""{OWN_WRITES}; INSERT INTO staging.postings TABLE staging.postings;
        UPDATE staging._dds_slices SET fingerprint = NULL, loaded_rows = NULL""")
    assert len(erp.loaded()) == 4 and is_mirrored(erp)


def test_changes_expire_and_go_with_their_tenant(erp):
    erp.run()
    erp.project.sql("UPDATE staging._dds_changes SET changed_at = now() - interval '91 days'")
    erp.sql("UPDATE postings SET note = 'new'")
    erp.run()
    erp.dds("gateway", "purge", "erp", "--tenant", "b", "--yes")
    kept = erp.project.sql("SELECT key ->> 'id' FROM staging._dds_changes ORDER BY 1")
    assert kept == [("1",), ("2",), ("3",)]


@pytest.mark.parametrize("seed", range(30))
def test_a_patch_covers_just_the_keys_of_the_ranges_that_differ(seed):
    def ranges(rows):
        numbers = {int(key / width) for key in rows}
        held = {n: [v for k, v in rows.items() if int(k / width) == n] for n in numbers}
        flat = [value for n, values in held.items() for value in (n, len(values), sum(values))]
        return KeyRanges.load(KeyRanges("", "id", width, array("q", flat)).dump())

    def fits(key, most):
        pairs = re.findall(r"(-?\d+) AND (-?\d+)", within("id", patch.intervals, most))
        assert len(pairs) <= most
        return any(int(first) <= key <= int(last) for first, last in pairs)

    random = Random(seed)
    width, old = random.randint(2, 5), {key: random.getrandbits(40) for key in range(-90, 90)}
    edited = random.sample(range(-95, 95), 6)
    new = old | {key: random.getrandbits(40) for key in edited}
    del new[edited[0]]
    patch = ranges(new).patch_since(ranges(old))
    changed = {int(key / width) for key in range(-99, 99) if old.get(key) != new.get(key)}
    wanted = [key for key in range(-110, 110) if int(key / width) in changed]
    assert [key for key in range(-110, 110) if fits(key, 500)] == wanted
    assert all(fits(key, 2) for key in wanted) and patch.rows == len(new.keys() & wanted)


def test_a_staging_table_that_was_dropped_is_filled_again_although_it_had_key_ranges(ledger):
    ledger.project.sql("DROP TABLE staging.postings")
    assert "Someone else changed postings in staging" in ledger.run().err
    assert is_mirrored(ledger)
