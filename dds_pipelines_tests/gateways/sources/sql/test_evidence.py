"""What a server's checksums notice, and what they spare."""

import pytest

from dds_pipelines_tests.gateways.model.sources import MariaDb, Postgres, Sqlite
from dds_pipelines_tests.gateways.refresh.test_rows import rows_read

EDITS = [
    "a = '' WHERE id = 10",
    "a = NULL, b = '' WHERE id = 10",
    "a = 'x,', b = 'y' WHERE id = 10",
    "a = 'x', b = ',y' WHERE id = 10",
    "a = b, b = 'x' WHERE id = 10",
    "b = 'X' WHERE id = 10",
    "b = 'X ' WHERE id = 10",
    "b = 'plumless' WHERE id = 10",
    "b = 'buckeroo' WHERE id = 10",
    "n = 21 - id WHERE id IN (10, 11)",
    "f = 0.30000000000000004 WHERE id = 10",
]
COLUMNS = "id, a, b, n, f"


def fill(source, project, table="items", **settings):
    rows = ", ".join(f"({n}, NULL, NULL, {n}, 0.3, 1)" for n in range(2000))
    source.execute([
        ("CREATE TABLE items (id integer PRIMARY KEY, a text, b text, n integer, "
         "f double precision, version integer)", None),
        (f"INSERT INTO items VALUES {rows}", None),
        ("CREATE VIEW shown AS SELECT * FROM items", None),
    ])  # fmt: skip
    document = {"source_id": 1, "source": source.spec(), "datasets": {"all_": {table: settings}}}
    project.write("config/gateways/erp.yaml", document)


def run(dds, *options):
    result = dds("gateway", "run", "erp", "--json", *options)
    assert result.code == 0, result.err
    return result


@pytest.mark.services
@pytest.mark.parametrize("kind", [Postgres, pytest.param(MariaDb, marks=pytest.mark.services)])
def test_the_checksum_of_a_view_notices_each_edit_and_spares_the_other_rows(
    kind, request, project, dds
):
    fill(source := kind(request), project, "shown", key=["id"])
    assert (rows_read(run(dds)), rows_read(run(dds))) == (2000, 0)
    for edit in EDITS:
        source.execute([(f"UPDATE items SET {edit}", None)])
        result = run(dds)
        assert 0 < rows_read(result) < 200 and result.json["slices"][0]["changed"], edit
    staged = project.sql(f"SELECT {COLUMNS} FROM staging.shown WHERE id = 10")
    assert staged == [(10, ",y", "buckeroo", 11, 0.30000000000000004)]


def test_a_version_column_is_trusted_until_verify_finds_otherwise(request, project, dds):
    fill(source := Sqlite(request), project, version_column="version")
    run(dds)
    source.execute([
        ("UPDATE items SET a = 'seen', version = 2 WHERE id = 5", None),
        ("UPDATE items SET a = 'unseen' WHERE id = 1500", None),
        ("DELETE FROM items WHERE id = 900", None),
    ])  # fmt: skip
    staged = "SELECT count(*), array_agg(a ORDER BY a) FILTER (WHERE a > '') FROM staging.items"
    assert rows_read(run(dds)) < 200 and project.sql(staged) == [(1999, ["seen"])]
    assert dds("gateway", "verify", "erp").code == 1
    assert rows_read(run(dds)) == 1999 and project.sql(staged) == [(1999, ["seen", "unseen"])]


@pytest.mark.services
def test_unsigned_keys_and_awkward_names_are_refreshed_by_range(request, project, dds):
    source, key = MariaDb(request), 2**64 - 5000
    source.execute([
        ("""CREATE TABLE "a%%b" ("o'ld" bigint unsigned PRIMARY KEY, "new" text, "%%s" blob)
            SELECT %s + seq AS "o'ld" FROM seq_1_to_2000""", [key]),
    ])  # fmt: skip
    document = {"source_id": 1, "source": source.spec(), "datasets": {"books": {"a%b": {}}}}
    project.write("config/gateways/erp.yaml", document)
    run(dds)
    source.execute([("""UPDATE "a%%b" SET "%%s" = '' WHERE "o'ld" = %s""", [key + 9])])
    assert 0 < rows_read(run(dds)) < 100
    changed = project.sql("SELECT key, columns FROM staging._dds_changes WHERE key IS NOT NULL")
    assert changed == [({"o'ld": str(key + 9)}, ["%s"])]


def test_sqlite_does_not_join_large_rows_that_follow_small_ones(request, project, dds):
    fill(source := Sqlite(request), project)
    large = "INSERT INTO items (id, a) SELECT 2000 + id, hex(zeroblob(500000)) FROM items LIMIT 10"
    source.execute([(large, None)])
    run(dds)
    assert project.sql("SELECT count(*), sum(length(a)) FROM staging.items") == [(2010, 10**7)]
