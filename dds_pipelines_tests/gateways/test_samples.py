"""The public samples, compared value by value."""

import re
import sqlite3
from collections import Counter
from datetime import datetime
from decimal import Decimal

import pytest
from psycopg import sql


def load_finance(source, samples):
    script = (samples / "finance" / "load.sql").read_text()
    source.sql(script[: script.index("\\copy")])
    for table, file, options in re.findall(r"\\copy (\S+) FROM '(.*?)' (.*)", script):
        with source.connection.cursor().copy(f"COPY {table} FROM STDIN {options}") as copy:
            copy.write((samples / "finance" / file).read_bytes())


def load_pagila(source, samples):
    for name in ("pagila-schema.sql", "pagila-data.sql"):
        script = re.sub(
            r"(?m)^(ALTER .* OWNER TO|GRANT|REVOKE) .*$",
            "",
            (samples / "pagila" / name).read_text(),
        )
        parts = iter(re.split(r"(?ms)^(COPY [^\n]* FROM stdin);\n(.*?)^\\\.\n", script))
        source.sql(next(parts))
        for statement, rows, rest in zip(parts, parts, parts, strict=True):
            with source.connection.cursor().copy(statement) as copy:
                copy.write(rows)
            source.sql(rest)
    source.sql("SET search_path = public")


def assert_mirrored(source, table):
    names = [
        c.name for c in source.connection.execute(f'SELECT * FROM "{table}" LIMIT 0').description
    ]
    texts = ", ".join(f"{sql.Identifier(name).as_string()}::text" for name in names)
    staged = source.project.sql(f'SELECT {texts} FROM staging."{table}"')
    assert Counter(staged) == Counter(source.sql(f'SELECT {texts} FROM "{table}"')), table
    assert list(source.types(table))[: len(names) + 1] == ["DatenquellenID", *names]


@pytest.mark.services
def test_the_finance_example_stages_every_value(example, source, samples):
    load_finance(source, samples)
    example.set_variables(FINANCE_URL=source.url)
    answer = source.run(name="finance").json
    facts = [s for s in answer["slices"] if s["table"] == "FactFinance"]
    assert (answer["errors"], answer["warnings"], len(facts)) == (0, 0, 32)
    total = source.staged('count(*), sum("Amount")', "FactFinance")
    assert total == [(39409, Decimal("1358640412.6999999990684979"))]
    assert {s["fiscal_year"]: s["rows"] for s in facts if s["tenant"] == "3"} == {
        2010: 1120,
        2011: 1961,
        2012: 1444,
        2013: 602,
    }
    assert source.dds("gateway", "verify", "finance").code == 0
    for table in ("FactFinance", "DimOrganization", "DimAccount"):
        assert_mirrored(source, table)
    assert source.loaded(name="finance") == set()


@pytest.mark.services
def test_pagila_keeps_its_types_and_reaches_the_store_through_staff(source, samples):
    load_pagila(source, samples)
    payment = {"date_column": "payment_date", "via": {"table": "staff", "key": "staff_id"}}
    source.configure(
        {"payment": payment, "*": {}},
        tenants={"column": "store_id"},
        exclude_tables=["rental_by_category", "*_list", "sales_by_*", "actor_info"],
    )
    tables = {s["table"] for s in source.run().json["slices"]}
    assert len(tables) == 15
    for table in tables:
        assert_mirrored(source, table)
    by_store = "SELECT _tenant, count(*), sum(amount) FROM staging.payment GROUP BY 1 ORDER BY 1"
    assert source.project.sql(by_store) == [
        ("25", 8057, Decimal("33489.47")),
        ("33", 7992, Decimal("33927.04")),
    ]
    film = source.types("film")
    assert [film[c] for c in ("special_features", "fulltext", "release_year", "rating")] == [
        "text[]",
        "tsvector",
        "integer",
        "text",
    ]
    assert source.loaded() == set()


@pytest.mark.services
def test_chinook_stages_its_floats_as_the_decimals_they_stand_for(source, samples):
    file = samples / "chinook" / "Chinook_Sqlite.sqlite"
    tables = {
        "Invoice": {"date_column": "InvoiceDate"},
        "InvoiceLine": {"via": {"table": "Invoice", "key": "InvoiceId"}},
        "*": {},
    }
    source.configure(tables, source={"kind": "sql", "url": f"sqlite:///{file}"}, tenants=None)
    names = {s["table"] for s in source.run().json["slices"]}
    assert len(names) == 11
    for table, amount in (("Invoice", '"Total"'), ("InvoiceLine", '"UnitPrice" * "Quantity"')):
        query = f'SELECT _fiscal_year, sum({amount}) FROM staging."{table}" GROUP BY 1 ORDER BY 1'
        totals = [f"{total:.2f}" for _, total in source.project.sql(query)]
        assert totals == ["449.46", "481.45", "469.58", "477.53", "450.58"]

    def plain(value):
        return str(value) if isinstance(value, datetime | Decimal | float) else value

    original = sqlite3.connect(f"file:{file}?mode=ro", uri=True)
    for table in names:
        cursor = original.execute(f'SELECT * FROM "{table}"')
        columns = ", ".join(f'"{column[0]}"' for column in cursor.description)
        staged = Counter(tuple(map(plain, row)) for row in source.staged(columns, table))
        assert staged == Counter(tuple(map(plain, row)) for row in cursor), table
    original.close()
    assert source.loaded() == set()
