import io
import random
import shutil
from decimal import Context, Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines.gateways.copies.columns import CopiedColumn, Misfit
from dds_pipelines.gateways.copies.extract import _decimals
from dds_pipelines_tests.gateways.copies.conftest import copy

LAKE = [{"kind": "parquet", "path": "lake"}]


def in_lake(source, columns="id", table="postings"):
    files = source.project.root / "lake" / table / "**" / "*.parquet"
    query = f"SELECT {columns} FROM read_parquet('{files}', hive_partitioning = true) ORDER BY 1"
    return [row[0] if len(row) == 1 else row for row in duckdb.sql(query).fetchall()]


def files_of(source):
    lake = source.project.root / "lake"
    return {str(p.relative_to(lake)): p.stat().st_ino for p in lake.rglob("*") if p.is_file()}


def test_every_value_arrives_with_its_type(things):
    things.configure({"things": {"date_column": "day"}}, copies=LAKE)
    things.run()
    names = list(things.types("things"))
    table = pq.read_table(things.project.root / "lake/things").select(names).sort_by("id")
    quoted = [f'"{name}"' + "::text" * (name == "document") for name in names]
    staged = things.project.sql(f"SELECT {', '.join(quoted)} FROM staging.things ORDER BY id")
    assert [tuple(row.values()) for row in table.to_pylist()] == staged
    types = dict(zip(names, table.schema.types, strict=True))
    assert types["price"] == pa.decimal128(12, 2)
    assert types["loose"] == pa.decimal128(38, 9)
    assert (types["small"], types["instant"]) == (pa.int16(), pa.timestamp("us", "UTC"))
    shown = in_lake(things, "id, _tenant, dds_tenant, _fiscal_year, dds_year", "things")
    assert [row[1] for row in shown[:8]] == ["a", "a", "a", "A", "a ", "007", "../x=y", None]
    assert all(row[1] == row[2] and row[3] == row[4] for row in shown)


def test_only_changed_slices_are_written_and_removals_follow(erp):
    erp.configure(copies=LAKE)
    erp.run()
    before = files_of(erp)
    erp.sql("UPDATE postings SET note = 'new' WHERE id = 2; DELETE FROM postings WHERE id = 1")
    erp.run("--accept-loss", "all")
    after = files_of(erp)
    assert [name for name in before if after.get(name) != before[name] and "=a/" not in name] == []
    assert in_lake(erp, "id, note") == erp.staged("id, note")
    assert erp.dds("gateway", "purge", "erp", "--tenant", "b", "--yes").code == 0
    assert list(files_of(erp)) == ["postings/dds_source=1/dds_tenant=a/dds_year=2024/data.parquet"]
    assert in_lake(erp, "id, note") == [(2, "new"), (3, "three")]


def test_all_files_follow_a_change_of_columns_in_one_slice(erp):
    erp.sql("ALTER TABLE postings ALTER amount TYPE numeric")
    erp.configure(copies=LAKE)
    erp.run()
    erp.sql("UPDATE postings SET amount = 0.12345 WHERE id = 5; ALTER TABLE postings ADD due date")
    erp.run("--tenant", "b", "--year", "2024")
    assert in_lake(erp, "id, amount, due") == erp.staged("id, amount, due")
    erp.sql("UPDATE postings SET amount = 1e37, due = 'infinity' WHERE id = 5")
    assert 'column "due" of postings as text' in erp.run().err
    assert in_lake(erp, "id, amount, due")[3:] == [(4, "40.00", None), (5, f"{10**37}", "infinity")]


def test_new_column_rules_reach_files_of_years_that_the_run_leaves_out(erp):
    erp.sql("ALTER TABLE postings ADD iban text DEFAULT 'DE02'")
    erp.configure(copies=LAKE)
    erp.run()
    for rule in (
        {"exclude_columns": ["iban"]},
        {"exclude_columns": ["iban"], "hash_columns": ["note"]},
    ):
        erp.configure({"postings": {"date_column": "day", **rule}}, copies=LAKE, hash_key="k" * 32)
        erp.run("--year", "2024")
        assert "DE02" not in str(in_lake(erp, "*"))
    assert not {"one", "two", "four"} & set(in_lake(erp, "note"))
    assert in_lake(erp, "id, note") == erp.staged("id, note")


def test_failed_copy_leaves_staging_shows_and_catches_up(erp):
    erp.configure(copies=LAKE)
    blocker = erp.project.write("lake", "a file")
    assert set(erp.outcomes(code=1).values()) == {"loaded"}
    assert erp.staged() == [1, 2, 3, 4, 5]
    [status] = erp.dds("gateway", "inventory", "erp", "--cached", "--json").json["copies"]
    assert (status["check"], status["behind"]) == ("failed", 4)
    assert "The copy lake has failed" in str(erp.health())
    assert "not a folder" in erp.dds("check").out
    blocker.unlink()
    assert erp.loaded() == set()
    assert in_lake(erp) == [1, 2, 3, 4, 5]
    assert "copy" not in str(erp.health())
    shutil.rmtree(blocker / "postings/dds_source=1/dds_tenant=a")
    assert "removed 2 slices" in copy(erp)["log"]
    assert in_lake(erp) == [1, 2, 3, 4, 5]


def test_rows_that_someone_edited_in_staging_are_not_passed_on(erp):
    erp.run()
    erp.project.sql("UPDATE staging.postings SET amount = 1 WHERE id = 1")
    erp.configure(copies=LAKE)
    assert copy(erp, code=1)["behind"] == 1
    assert in_lake(erp) == [2, 3, 4, 5]
    erp.run()
    assert in_lake(erp, "id, amount")[0] == (1, Decimal(10))


def test_two_gateways_share_one_table_with_one_scale(erp):
    erp.sql("ALTER TABLE postings ALTER amount TYPE numeric")
    erp.configure(copies=LAKE)
    erp.configure(name="other", source_id=2, copies=LAKE)
    erp.run()
    erp.sql("UPDATE postings SET amount = 0.12345 WHERE id = 5")
    erp.run(name="other")
    assert "behind" in str(erp.health())
    copy(erp)
    assert in_lake(erp, "amount") == erp.staged("amount")


def test_random_rows_with_gaps_and_long_values_arrive(source, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.copies.extract._PAGES", 2)
    monkeypatch.setattr("dds_pipelines.gateways.copies.extract._LONG_VALUE_BYTES", 20_000)
    # Some rows are written ahead, some spilled and some held, and the late misfit undoes all.
    monkeypatch.setattr("dds_pipelines.gateways.copies.slice_buffer._OFFERED_BYTES", 30_000)
    monkeypatch.setattr("dds_pipelines.gateways.copies.slice_buffer._HELD_BYTES", 40_000)
    monkeypatch.setattr("dds_pipelines.gateways.copies.parquet._MOST_DRAFTS", 2)
    monkeypatch.setattr("dds_pipelines.gateways.copies.sync._SAMPLE_ROWS", 1)
    chance = random.Random(3)
    source.sql("CREATE TABLE postings (id int, tenant text, n numeric, note text, blob bytea)")
    with source.connection.cursor().copy("COPY postings FROM STDIN") as rows:
        for number in range(2000):
            size = 9000 if chance.random() < 0.02 else chance.randrange(3)
            amount = Decimal(chance.randrange(-(10**20), 10**20)).scaleb(-chance.randrange(18))
            # Late rows hold the sign that stands between packed texts.
            note = chance.randbytes(size).hex() + "\x1f" * (number > 1900)
            values = [chance.choice("abc"), amount, note, b"\0" * size]
            rows.write_row([number, *(v if chance.random() < 0.7 else None for v in values)])
    source.sql("INSERT INTO postings (id, tenant, n) VALUES (2000, 'c', 1e-18)")
    source.configure({"postings": {}}, copies=LAKE)
    source.run()
    columns = "id, _tenant, n, note, blob"
    assert in_lake(source, columns) == source.staged(columns)
    assert all(name.endswith("/data.parquet") for name in files_of(source))


@pytest.mark.parametrize("sign", ["chr(31)", "'a' || chr(31) || 'b'"])
def test_a_null_does_not_make_up_for_a_text_that_holds_the_separator(source, sign):
    source.sql(f"""CREATE TABLE postings (id int, tenant text, note text);
                   INSERT INTO postings VALUES (1, 'a', NULL), (2, 'a', {sign}), (3, 'b', '')""")
    source.configure({"postings": {}}, copies=LAKE)
    source.run()
    assert in_lake(source, "id, note") == source.staged("id, note")


def test_random_decimals_are_exact_or_do_not_fit(source):
    chance, exact = random.Random(5), Context(prec=99)
    query = "SELECT string_agg(numeric_send(n), '\\x8000') FROM unnest(%s::numeric[]) n"
    for _ in range(300):
        column = CopiedColumn("n", "numeric", 38, chance.randrange(39))
        bound = 10 ** chance.choice([1, 5, 19, 20, 37, 38, 39])
        wholes = [0, bound - 1, 1 - bound, *(chance.randrange(-bound, bound) for _ in range(5))]
        shift = chance.choice([0, 0, 0, 1, -1, -6])
        values = [exact.scaleb(Decimal(n), -column.scale - shift) for n in wholes]
        [(data,)] = source.connection.execute(query, [values])
        if shift > 0 or bound * 10**-shift > 10**38:
            with pytest.raises(Misfit):
                _decimals(data, column)
        else:
            assert _decimals(data, column).to_pylist() == values


def test_value_that_does_not_fit_in_the_middle_of_a_scan_becomes_text(source):
    source.sql("""CREATE TABLE postings AS SELECT n AS id, (n % 40)::text AS tenant,
        repeat(md5(n::text), 50) AS note, 'infinity'::date AS due
        FROM generate_series(1, 2000) n""")
    source.configure({"postings": {}}, copies=LAKE)
    source.run()
    assert in_lake(source, "count(*), min(due)") == [(2000, "infinity")]


@pytest.mark.services
def test_s3_gets_the_same_files(erp, bucket):
    erp.configure(copies=[{"kind": "parquet", "path": f"{bucket.url}/lake", **bucket.settings}])
    erp.run()
    erp.dds("gateway", "purge", "erp", "--tenant", "a", "--yes")
    files = bucket.files()
    start = "lake/postings/dds_source=1/dds_tenant=b"
    assert list(files) == [f"{start}/dds_year={year}/data.parquet" for year in (2023, 2024)]
    bucket.client.delete_object(Bucket=bucket.name, Key=next(iter(files)))
    assert "1 slice written" in copy(erp)["log"]
    tables = [pq.read_table(io.BytesIO(data)) for data in bucket.files().values()]
    assert pa.concat_tables(tables)["amount"].to_pylist() == [Decimal(40), Decimal(50)]
