"""Tenants in two columns, renamed tables and declared types."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from .test_values import maria, use_sqlite  # noqa: F401

KINDS = ["postgres", "sqlite", pytest.param("mariadb", marks=pytest.mark.services)]


@pytest.fixture(params=KINDS)
def fill(request, source):
    """Runs a script in each kind of database in turn, and returns the gateway's `source`."""

    def fill(script):
        if request.param == "sqlite":
            use_sqlite(source, script)
            return {"kind": "sql", "url": "sqlite:///erp.db"}
        if request.param == "postgres":
            source.sql(script.replace("datetime", "timestamp"))
            return {"kind": "sql", "url": source.url}
        results = list(map(request.getfixturevalue("maria"), script.split(";")))
        return {"kind": "sql", "url": str(results[0].context.engine.url)}

    return fill


def test_a_tenant_in_two_columns_joins_and_is_chosen_as_one(source, fill):
    database = fill("""
        CREATE TABLE heads (client integer, company varchar(4), id integer, day date,
            PRIMARY KEY (client, company, id));
        CREATE TABLE items (client integer, company varchar(4), head integer);
        INSERT INTO heads VALUES (1, 'a', 7, '2023-03-01'), (2, 'a', 7, '2024-03-01'),
            (1, '/%', 7, '2024-03-01');
        INSERT INTO items VALUES (1, 'a', 7), (2, 'a', 7), (3, NULL, 7), (NULL, NULL, 7)""")
    items = {"via": {"table": "heads", "key": {"head": "id"}}}
    tenants = {"column": ["client", "company"], "fiscal_year_starts": {"2/a": "07-01"}}
    tables = {"heads": {"date_column": "day"}, "items": items}
    source.configure(tables, source=database, tenants=tenants)
    assert source.loaded("--tenant", "1/%2F%25") == {("1/%2F%25", 2024)}
    assert source.loaded("--tenant", "3/") == {("3/", None)}
    assert source.loaded(table="items") == {("1/a", 2023), ("2/a", 2023), (None, None)}


def test_declared_dates_count_in_the_year_that_python_finds(source, fill):
    chance, zone = random.Random(2), ZoneInfo("Australia/Sydney")
    # Around the start of the year, on which Sydney's clocks have changed in some years.
    times = [
        datetime(chance.randrange(1975, 2037), 4, 2, 13, 30, tzinfo=UTC)
        + timedelta(minutes=chance.randrange(-60, 60), days=chance.choice([0, 0, 0, -40, 200]))
        for _ in range(60)
    ]
    days = [time.astimezone(zone).date() for time in times]
    rows = ", ".join(
        f"({n}, {time.timestamp():.0f}000, '{time:%F %T}', '{day.month}/{day.day}/{day.year}', "
        f"'{day:%d%m%Y}', '1.234,5')"
        for n, (time, day) in enumerate(zip(times, days, strict=True))
    )
    database = fill(f"""CREATE TABLE events (id integer, ms bigint, utc datetime,
            us varchar(10), packed varchar(8), amount varchar(9));
        INSERT INTO events VALUES {rows}, (99, 0, NULL, '', '00000000', NULL)""")
    declared = {
        "ms": {"type": "timestamptz", "time_format": "unix_ms", "missing": ["0"]},
        "utc": {"type": "timestamptz", "timezone": "UTC"},
        "us": {"type": "date", "time_format": "%m/%d/%Y"},
        "packed": {"type": "date", "time_format": "%d%m%Y", "missing": ["00000000"]},
    }
    amount = {"amount": {"type": "decimal", "decimal": ","}}
    tables = {
        name: {"table": "events", "date_column": name, "columns": {name: kind} | amount}
        for name, kind in declared.items()
    }
    fields = {"tenants": None, "timezone": zone.key, "fiscal_year_start": "04-03"}
    source.configure(tables, source=database, **fields)
    source.run()
    years = [day.year - (day < date(day.year, 4, 3)) for day in days]
    for name, kind in declared.items():
        values = days if kind["type"] == "date" else times
        staged = [row[1:] for row in source.staged(f"id, {name}, _fiscal_year, amount", name)]
        assert staged[:-1] == [
            (*pair, Decimal("1234.5")) for pair in zip(values, years, strict=True)
        ]
        assert staged[-1] == (None, None, None)
    assert source.loaded() == set() and source.dds("gateway", "verify", "erp").code == 0


def test_a_value_that_does_not_fit_its_declared_type_fails_its_tenant_alone(erp):
    erp.sql("UPDATE postings SET note = '5' WHERE tenant = 'a'")
    erp.configure({"postings": {"columns": {"note": "integer"}}})
    result = erp.run(code=1)
    assert '"four" is not a whole number' in result.err and erp.staged("note") == [5, 5, 5]


def test_a_date_whose_year_the_database_cannot_find_is_not_staged_without_one(erp):
    erp.sql("UPDATE postings SET note = '3 May 2024'")
    erp.configure({"postings": {"date_column": "note", "columns": {"note": "date"}}})
    assert "Give the column a `time_format`" in erp.run(code=1).err


def test_equal_names_in_two_schemas_get_their_own_staging_names(source):
    source.sql("""CREATE SCHEMA sales; CREATE SCHEMA buying;
        CREATE TABLE sales.orders AS SELECT 1 AS id, date '2023-01-01' AS day;
        CREATE TABLE buying.orders AS SELECT 1 AS id, date '2024-01-01' AS day;
        CREATE TABLE sales.notes AS SELECT 1 AS id""")
    tables = {
        "sales_orders": {"schema": "sales", "table": "orders", "date_column": "day"},
        "purchases": {"schema": "buying", "table": "orders", "date_column": "day"},
        "notes": {"schema": "sales", "via": {"table": "purchases", "key": "id"}},
        "*": {"schema": "sales"},
    }
    source.configure(tables, tenants=None)
    slices = {(s["table"], s["fiscal_year"]) for s in source.run().json["slices"]}
    assert slices == {("sales_orders", 2023), ("purchases", 2024), ("notes", 2024)}


@pytest.mark.parametrize("entry", ["bills", "bil*"])
def test_a_key_may_hold_the_fiscal_year(source, entry):
    source.sql("""CREATE TABLE bills AS SELECT n AS no, 'a' AS tenant, make_date(y, 1, 1) AS day,
        '' AS note FROM generate_series(1, 3000) n, generate_series(2023, 2024) y""")
    source.configure({entry: {"date_column": "day", "key": ["no", "_tenant", "_fiscal_year"]}})
    assert source.run().json["warnings"] == 0
    versions = set(source.staged("xmin::text, no, day", "bills"))
    source.sql("UPDATE bills SET note = 'x' WHERE no = 7 AND day = '2024-01-01'")
    assert source.loaded() == {("a", 2024)}
    assert len(versions - set(source.staged("xmin::text, no, day", "bills"))) == 1
    assert source.dds("gateway", "verify", "erp").code == 0
