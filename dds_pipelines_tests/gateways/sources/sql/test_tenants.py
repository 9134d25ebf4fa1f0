"""Tenants as real systems hold them, and the choice among them."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from dds_pipelines.core.clock import utc_now
from dds_pipelines.storage.connections import connect

from .test_values import use_sqlite

BASE, OTHER = "437dbf0e-84ff-417a-965d-ed2bb9650972", "11111111-2222-3333-4444-555555555555"


def test_navision_companies_share_one_table_with_the_union_of_their_columns(source):
    script = f"""
        CREATE TABLE Company (Name TEXT);
        CREATE TABLE "CRONUS USA, Inc_$G_L Entry${BASE}" (
            "Entry No_" INTEGER PRIMARY KEY, "Posting Date" DATETIME, Amount DECIMAL(38,20));
        CREATE TABLE "CRONUS USA, Inc_$G_L Entry${OTHER}" (
            "Entry No_" INTEGER PRIMARY KEY, Project TEXT);
        CREATE TABLE "Süd$G_L Entry" ("Entry No_" INTEGER, "Posting Date" DATETIME, Region TEXT);
        CREATE VIEW "Süd$G_L Entry$VSIFT$0" AS SELECT 1;
        INSERT INTO "CRONUS USA, Inc_$G_L Entry${BASE}" VALUES
            (1, '2024-12-31 23:59:59', 2.5), (2, '1753-01-01 00:00:00', 1);
        INSERT INTO "CRONUS USA, Inc_$G_L Entry${OTHER}" VALUES (1, 'bridge');
        INSERT INTO "Süd$G_L Entry" VALUES (3, '2024-03-31 00:00:00', 'south')"""
    tenants = {"table_prefix": "$", "fiscal_year_starts": {"Süd": "04-01"}}
    use_sqlite(source, script, {"*": {"date_column": "Posting Date"}}, tenants=tenants)
    assert {s["table"] for s in source.run().json["slices"]} == {"Company", "G_L Entry"}
    columns = '"Entry No_", "Amount", "Project", "Region", _tenant, _fiscal_year'
    assert source.staged(columns, "G_L Entry") == [
        (1, Decimal("2.5"), "bridge", None, "CRONUS USA, Inc_", 2024),
        (2, 1, None, None, "CRONUS USA, Inc_", None),
        (3, None, None, "south", "Süd", 2023),
    ]
    assert source.dds("gateway", "draft", "nav", "--url", "sqlite:///erp.db").code == 0
    assert len(source.loaded(name="nav")) == 4


def test_each_schema_is_a_tenant(source):
    source.sql("""CREATE SCHEMA m1; CREATE SCHEMA m2; CREATE TABLE rates AS SELECT 1 AS id;
        CREATE TABLE m1.postings AS SELECT 1::smallint AS id, 1.5::numeric(3,1) AS amount;
        CREATE TABLE m2.postings AS SELECT 2::bigint AS id""")
    source.configure({"postings": {}, "rates": {"shared": True}}, tenants={"schemas": "m?"})
    source.run()
    assert source.staged("id, amount, _tenant") == [(1, Decimal("1.5"), "m1"), (2, None, "m2")]
    source.sql("DELETE FROM m1.postings; DROP SCHEMA m2 CASCADE")
    assert "Tenant m2 is no longer in the source" in source.run().err
    assert source.staged() == [2]


@pytest.mark.services
def test_a_tenant_whose_database_is_down_keeps_its_rows_and_stops_no_other(erp, server):
    south = server.new_database()
    with connect(south) as connection:
        connection.execute("CREATE TABLE postings AS SELECT 9 AS id, date '2024-01-01' AS day")
    erp.configure(source={"kind": "sql"}, tenants={"databases": {"north": erp.url, "south": south}})
    assert erp.loaded() == {("north", 2023), ("north", 2024), ("south", 2024)}
    erp.sql("DELETE FROM postings WHERE id = 1")
    down = {"north": erp.url, "south": south.replace("/test_", "/gone_")}
    erp.configure(source={"kind": "sql"}, tenants={"databases": down})
    assert erp.outcomes(code=1)["south", 2024] == "failed"
    assert erp.staged() == [2, 3, 4, 5, 9]


def test_a_parent_whose_key_repeats_is_refused_rather_than_doubling_rows(erp):
    erp.sql("CREATE TABLE lines AS SELECT date '2023-05-01' AS day")
    erp.configure({"lines": {"via": {"table": "postings", "key": "day"}}})
    assert "day is not unique in postings" in erp.run(code=1).err


def test_each_tenant_has_its_own_year_start_and_can_be_chosen_by_name(erp):
    erp.sql("CREATE TABLE firms AS SELECT 'b' AS code, 'Bau GmbH' AS title")
    names = {"table": "firms", "key": "code", "name": "title"}
    erp.configure(
        tenants={"column": "tenant", "names": names, "fiscal_year_starts": {"b": "05-02"}}
    )
    assert erp.loaded("--tenant", "bau gmbh") == {("b", 2022), ("b", 2023)}
    assert erp.loaded("--year", "2023") == {("a", 2023)}
    erp.project.sql("ALTER TABLE staging.postings ADD CONSTRAINT no CHECK (id <> 4) NOT VALID")
    erp.run("--force", "--tenant", "Bau GmbH", code=1)
    assert erp.outcomes("--failed", "--force", "--tenant", "Bau GmbH", code=1) == {
        ("b", 2022): "failed"
    }
    assert 'Did you mean "Bau GmbH"' in erp.run("--tenant", "Bau GmbG", code=2).err


def test_the_selection_has_rolling_years_and_exclusions_which_options_replace(erp):
    year = utc_now().year
    erp.sql("CREATE TABLE accounts AS SELECT 1 AS id")
    for tenant, offset in (("a", 0), ("a", 1), ("a", 2), ("b", 0)):
        number = 10 + offset + 5 * (tenant == "b")
        erp.sql(
            "INSERT INTO postings VALUES (%s, %s, %s)", [number, tenant, f"{year - offset}-06-01"]
        )
    erp.configure(
        datasets={
            "books": {"postings": {"date_column": "day"}},
            "other": {"accounts": {"shared": True}},
        },
        select={
            "fiscal_years": ["current", "previous"],
            "exclude_tenants": "b",
            "exclude_datasets": "other",
        },
    )
    assert erp.loaded() == {("a", year), ("a", year - 1)}
    assert erp.loaded("--tenant", "b", "--year", "..2023") == {("b", 2023)}
    assert erp.loaded("--dataset", "other") == {(None, None)}
    assert "no rows of the fiscal year 1999" in erp.run("--year", "1999").err
    assert 'Did you mean "books"' in erp.run("--dataset", "book", code=2).err
    assert "not a fiscal year" in erp.run("--year", "soon", code=2).err
    assert "Write 2020..2025" in erp.run("--year", "2025..2020", code=2).err
    assert "Write current-3..previous" in erp.run("--year", "previous..current-3", code=2).err
    assert "end before they start" in erp.run("--year", "9000..current").err


def tables_named(*names):
    return ";".join(f'CREATE TABLE "{name}" AS SELECT {n} AS id' for n, name in enumerate(names))


@pytest.mark.parametrize("entry", ["G_L Entry", "G_L*", "*"])
def test_a_company_may_have_the_separator_in_its_name(source, entry):
    companies = ["A", "A$B", "C$D", "E$D", "US$"]
    script = tables_named(*(f"{company}$G_L Entry${BASE}" for company in companies[2:]))
    script += ";" + tables_named(*(f"{company}$G_L Entry" for company in companies[:2]))
    use_sqlite(source, script, {entry: {}}, tenants={"table_prefix": "$"})
    source.run()
    assert sorted(source.staged("_tenant", "G_L Entry")) == companies


def test_a_name_that_splits_in_two_ways_is_loaded_or_reported(source):
    script = tables_named("north_lines", "north_sales_lines", "far_east_lines")
    use_sqlite(source, script, {"lines": {}}, tenants={"table_prefix": "_"})
    assert '"north_sales_lines" is left out' in source.run().err
    assert source.staged("_tenant", "lines") == ["far_east", "north"]


@pytest.mark.parametrize(("key", "side"), [("inv", "parent"), ("id", "child of")])
def test_a_key_that_one_side_of_via_lacks_is_explained(erp, key, side):
    erp.sql("CREATE TABLE lines AS SELECT 1 AS inv")
    erp.configure({"lines": {"via": {"table": "postings", "key": key}}})
    message = erp.run(code=1).err
    assert f'The {side} postings has no column "{key}" for `via.key`' in message
    assert "{child: parent}" in message


@pytest.mark.parametrize(
    "values",
    [
        ("unknown", "2024-02-01", "2024-02-01 10:00:00"),
        ("2024-02-01", "unknown"),
        ("2024-02-01 10:00:00", "2024-02-01T10:00:00Z"),
    ],
)
def test_a_sqlite_date_column_loads_whichever_way_its_values_change(source, values):
    script = "CREATE TABLE t (d date); INSERT INTO t VALUES ('2024-01-01'), (NULL)"
    use_sqlite(source, script, {"t": {"date_column": "d"}}, tenants=None)
    for value in values:
        with closing(sqlite3.connect(source.project.root / "erp.db")) as file, file:
            file.execute("UPDATE t SET d = ? WHERE rowid = 2", [value])
        source.run()
    assert source.staged("d", "t") == ["2024-01-01", values[-1]]
