from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa

from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines_tests.gateways.copies.conftest import copy
from dds_pipelines_tests.sql_server import needs_sql_server, sql_server_database

SERVICE = pytest.mark.services


class Place:
    """The database of a copy."""

    def __init__(self, url, root, schema=None):
        self.url, self.root, self.schema = url, root, schema
        self.copies = [{"kind": "sql", "url": url} | ({"schema": schema} if schema else {})]

    def run(self, statement):
        with SqlDatabase(self.url, self.root, writable=True) as database:
            result = database.connection.execute(statement)
            rows = result.fetchall() if result.returns_rows else []
            database.connection.commit()
            return [tuple(row) for row in rows]

    def table(self, name="postings", *columns):
        return sa.table(name, *map(sa.column, columns), schema=self.schema)

    def rows(self, *columns, table="postings"):
        fields = list(map(sa.column, columns)) or [sa.text("*")]
        return self.run(sa.select(*fields).select_from(self.table(table)).order_by(sa.text("id")))


@pytest.fixture(
    params=[
        "sqlite",
        "postgres",
        "generic",
        pytest.param("mariadb", marks=SERVICE),
        pytest.param("mssql", marks=[SERVICE, needs_sql_server]),
    ]
)
def place(request, project):
    if request.param == "mssql":
        with sql_server_database() as url:
            yield Place(url, project.root, "mart")
    elif request.param == "mariadb":
        yield Place(request.getfixturevalue("mariadb")(), project.root)
    elif request.param == "postgres":
        yield Place(project.url, project.root, "mart")
    elif request.param == "generic":
        # Dagster's driver, for which we have no path of our own.
        yield Place(project.url.replace("://", "+psycopg2://"), project.root, "mart")
    else:
        yield Place("sqlite:///copy.db", project.root)


def like(found, staged):
    """What a driver returned, in the Python type of the staged value."""
    if isinstance(found, timedelta):
        return (datetime.min + found).time()
    if isinstance(found, str) and not isinstance(staged, str):
        parse = type(staged) if isinstance(staged, Decimal | UUID) else type(staged).fromisoformat
        found = parse(found)
    if isinstance(staged, datetime) and staged.tzinfo and not found.tzinfo:
        return found.replace(tzinfo=UTC)
    return found if not isinstance(staged, time) else found.replace(tzinfo=None)


def test_every_value_arrives_and_similar_tenants_stay_apart(things, place):
    things.configure({"things": {"date_column": "day"}}, copies=place.copies)
    things.run()
    things.sql("UPDATE things SET price = 7 WHERE id = 5")
    assert "1 slice written" in things.run().err
    quoted = [f'"{name}"' + "::text" * (name == "document") for name in things.types("things")]
    staged = things.project.sql(f"SELECT {', '.join(quoted)} FROM staging.things ORDER BY id")
    for found, expected in zip(place.rows(table="things"), staged, strict=True):
        assert tuple(map(like, found, expected)) == expected
    assert "0 slices written" in copy(things)["log"]


def test_columns_purges_and_lost_rows_are_followed(erp, place):
    erp.sql("ALTER TABLE postings ALTER amount TYPE numeric, ADD iban text DEFAULT 'DE02'")
    erp.configure(copies=place.copies)
    erp.run()
    erp.sql("UPDATE postings SET amount = 0.12345 WHERE id = 5; ALTER TABLE postings ADD due date")
    table = {"date_column": "day", "exclude_columns": ["iban"]}
    erp.configure({"postings": table}, copies=place.copies)
    erp.run("--year", "2024")
    assert [Decimal(row[1]) for row in place.rows("id", "amount", "due")] == [
        amount for _, amount in erp.staged("id, amount")
    ]
    assert "DE02" not in str(place.rows())
    erp.dds("gateway", "purge", "erp", "--tenant", "b", "--yes")
    place.run(place.table("postings", "id").delete().where(sa.column("id") == 2))
    assert place.rows("id") == [(1,), (3,)]
    assert "1 slice written" in copy(erp)["log"]
    assert place.rows("id") == [(1,), (2,), (3,)]


def test_slice_that_the_database_would_round_keeps_its_old_rows(erp):
    place = Place(erp.project.url, erp.project.root, "mart")
    erp.configure(copies=place.copies)
    erp.run()
    erp.project.sql("ALTER TABLE mart.postings ALTER amount TYPE numeric(12,1)")
    erp.sql("UPDATE postings SET amount = 1.25 WHERE id = 1")
    erp.sql("UPDATE postings SET amount = 1.20 WHERE id = 4")
    assert 'the sum 1.3 of "amount", not 1.25' in erp.run(code=1).err
    assert place.rows("amount")[::3] == [(10,), (Decimal("1.2"),)]
    assert erp.staged("id, amount")[0] == (1, Decimal("1.25"))


def test_neither_staging_nor_a_foreign_table_is_written(erp):
    erp.configure(
        copies=Place(erp.project.url, None, "staging").copies + Place(erp.url, None).copies
    )
    log = erp.run(code=1).err
    assert "It is a staging schema" in log
    assert "without DatenquellenID, so it is no copy" in log
    assert erp.staged() == [1, 2, 3, 4, 5]
    assert erp.sql("SELECT count(*) FROM postings") == [(5,)]


def test_text_arrives_in_a_database_of_another_encoding(erp, server):
    server.admin.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    place = Place(server.url("latin"), erp.project.root)
    erp.sql("ALTER TABLE postings ADD payee text DEFAULT 'Müller'")
    erp.configure(copies=place.copies)
    erp.run()
    assert set(place.rows("payee")) == {("Müller",)}
    erp.sql("UPDATE postings SET payee = '€' WHERE id = 1")
    assert "LATIN1" in erp.run(code=1).err
    assert set(place.rows("payee")) == {("Müller",)}
    server.drop(place.url)
