"""How Navision and Sage lay out their tables, and what goes wrong with that."""

import pytest

from .test_tenants import BASE, OTHER
from .test_values import use_sqlite

CRONUS = "CRONUS USA, Inc_"
ENTRIES = f'''
    CREATE TABLE "{CRONUS}$E${BASE}" (timestamp BLOB, no INTEGER PRIMARY KEY, d DATETIME);
    INSERT INTO "{CRONUS}$E${BASE}" VALUES
        (x'01', 1, '2024-03-31 23:59:59'), (x'02', 2, '1753-01-01 00:00:00');'''
DATED = {"E": {"date_column": "d"}}


def starting_in_april(tenant):
    return {"table_prefix": "$", "fiscal_year_starts": {tenant: "04-01"}}


def test_the_blank_date_has_no_year_even_where_that_would_be_1752(source):
    use_sqlite(source, ENTRIES, DATED, tenants=starting_in_april(CRONUS))
    assert "fiscal_year_starts" not in source.run().err
    assert source.staged("no, _fiscal_year", "E") == [(1, 2023), (2, None)]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_an_ext_table_is_joined_without_its_own_timestamp(source, key):
    script = f'''{ENTRIES.replace("PRIMARY KEY", key)}
        CREATE TABLE "{CRONUS}$E${BASE}$ext" (timestamp BLOB, no INTEGER {key}, p TEXT, q TEXT);
        INSERT INTO "{CRONUS}$E${BASE}$ext" VALUES (x'03', 1, 'bridge', '')'''
    use_sqlite(source, script, {"*": {}}, tenants={"table_prefix": "$"})
    assert [s["table"] for s in source.run().json["slices"]] == ["E"]
    assert source.staged("no, timestamp, p", "E") == [(1, b"\x01", "bridge"), (2, b"\x02", None)]


@pytest.mark.parametrize("written", ["CRONUS USA, Inc.", "cronus usa, inc_"])
def test_a_year_start_under_another_spelling_of_a_company_is_refused(source, written):
    use_sqlite(source, ENTRIES, DATED, tenants=starting_in_april(written))
    assert f'Write "{CRONUS}"' in source.run(code=1).err
    assert source.project.sql("SELECT FROM staging._dds_slices WHERE staged_rows > 0") == []


@pytest.mark.parametrize("options", [(), ("--year", "2024"), ("--tenant", "b")])
def test_a_year_start_under_another_case_of_a_column_value_is_refused(erp, options):
    erp.configure(tenants={"column": "tenant", "fiscal_year_starts": {"B": "07-01"}})
    assert 'Write "b"' in erp.run(*options, code=1).err
    assert erp.project.sql("SELECT FROM staging._dds_slices WHERE staged_rows > 0") == []


def test_a_year_start_under_the_name_of_a_tenant_is_refused(erp):
    erp.sql("CREATE TABLE firms AS SELECT 'b' AS code, 'Bau GmbH' AS title")
    names = {"table": "firms", "key": "code", "name": "title"}
    starts = {"Bau GmbH": "07-01"}
    erp.configure(tenants={"column": "tenant", "names": names, "fiscal_year_starts": starts})
    assert 'Write "b"' in erp.run(code=1).err


@pytest.mark.parametrize("options", [("--tenant", "b"), ("--year", "2024"), ()])
def test_a_year_start_of_a_tenant_outside_the_selection_is_no_slip(erp, options):
    erp.sql("INSERT INTO postings VALUES (6, 'B', '2020-01-01'), (7, 'c', '2020-01-01')")
    starts = {"B": "07-01", "c": "07-01"}
    erp.configure(tenants={"column": "tenant", "fiscal_year_starts": starts})
    assert "fiscal_year_starts" not in erp.run(*options).err


@pytest.mark.services
@pytest.mark.parametrize("options", [(), ("--year", "2024")])
def test_a_year_start_of_no_tenant_gets_a_warning(source, options):
    use_sqlite(source, ENTRIES, DATED, tenants=starting_in_april("CRONUS UK"))
    assert f'no tenant "CRONUS UK". Did you mean "{CRONUS}"?' in source.run(*options).err


@pytest.mark.parametrize("entry", ["Entry", "*"])
def test_a_company_is_found_wherever_postgresql_cuts_the_app(source, entry):
    companies = [
        "Ü" + "x" * (63 - len("Ü$Entry".encode()) - kept) for kept in range(len(f"${BASE}$ext") + 1)
    ]
    for company in companies:
        source.sql(f'CREATE TABLE "{company}$Entry${BASE}$ext" AS SELECT 1 AS no')
    source.configure({entry: {}}, tenants={"table_prefix": "$"})
    source.run()
    assert set(source.staged("_tenant", "Entry")) == set(companies)


@pytest.mark.parametrize(("length", "companion"), [(53, OTHER), (18, f"{BASE}$ext")])
def test_a_cut_companion_is_not_taken_for_the_base_table(source, length, companion):
    table = "x" * length + "$Entry"
    source.sql(f'''CREATE TABLE "{table}${companion}" AS SELECT 1 AS no, 'p' AS p, 'q' AS q;
        CREATE TABLE "{table}${BASE}" AS SELECT generate_series(1, 2) AS no''')
    source.configure({"Entry": {}}, tenants={"table_prefix": "$"})
    source.run()
    assert source.staged("no, p", "Entry") == [(1, "p"), (2, None)]


def test_a_table_whose_name_looks_like_a_cut_app_stays_a_table(source):
    source.sql(f'CREATE TABLE "{"x" * 59}$Fee" AS SELECT 1 AS no')
    source.configure({"Fee": {}}, tenants={"table_prefix": "$"})
    assert source.loaded() == {("x" * 59, None)}


@pytest.mark.parametrize("entry", ["G_L Entry", "*"])
def test_a_name_that_is_cut_within_the_table_is_reported(source, entry):
    for company in ("A", "x" * 56):
        source.sql(f'CREATE TABLE "{company}$G_L Entry${BASE}" AS SELECT 1 AS no')
    source.configure({entry: {}}, tenants={"table_prefix": "$"})
    assert 'may be "G_L Entry", cut' in source.run().err


SAGE = """
    CREATE TABLE journal ("Mandant" smallint, "Periode" integer, "SollEw" numeric(19,4));
    INSERT INTO journal VALUES (1, 2021004, 1), (2, 2021000, 2), (2, 2022013, 3);
    CREATE TABLE belege ("Mandant" smallint, nr integer, d date, PRIMARY KEY ("Mandant", nr));
    INSERT INTO belege VALUES (1, 1, '2021-01-01'), (2, 1, '2022-01-01');
    CREATE TABLE positionen ("Mandant" smallint, nr integer);
    INSERT INTO positionen VALUES (1, 1), (2, 1)"""


@pytest.fixture(params=["postgresql", "sqlite"])
def sage(source, request):
    tables = {
        "journal": {"period_column": "Periode"},
        "belege": {"date_column": "d"},
        "positionen": {"via": {"table": "belege", "key": "nr"}},
    }
    if request.param == "sqlite":
        use_sqlite(source, SAGE, tables, tenants={"column": "Mandant"})
    else:
        source.sql(SAGE)
        source.configure(tables, tenants={"column": "Mandant"})
    source.run()
    return source


def test_a_period_begins_with_its_fiscal_year(sage):
    rows = sage.staged('"Periode", _tenant, _fiscal_year', "journal")
    assert rows == [(2021000, "2", 2021), (2021004, "1", 2021), (2022013, "2", 2022)]


def test_a_number_that_repeats_per_tenant_finds_that_tenants_parent(sage):
    assert sage.staged("_tenant, _fiscal_year", "positionen") == [("1", 2021), ("2", 2022)]
