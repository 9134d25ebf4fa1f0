"""Properties of the rules that decide slices, types and names."""

import sqlite3
from contextlib import closing
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.gateways.config.selection import TenantYear, fiscal_year_of
from dds_pipelines.gateways.refresh.routing import spill_batch
from dds_pipelines.gateways.refresh.spill_file import SpilledFields, SpillFile, TableSpill
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.sources.sql.database import Field, SourceColumn
from dds_pipelines.gateways.sources.sql.dialects.by_url import open_dialect
from dds_pipelines.gateways.sources.sql.dialects.generic_types import named_column
from dds_pipelines.gateways.sources.sql.dialects.postgres import Postgres
from dds_pipelines.gateways.staging.names import staged_column_name
from dds_pipelines.storage.widening import widest

STARTS = st.dates(date(2001, 1, 1), date(2001, 12, 31)).map(lambda day: f"{day:%m-%d}")
TYPES = st.sampled_from(
    [
        *("smallint", "integer", "bigint", "numeric", "numeric(5,2)", "numeric(12,0)", "real"),
        *("double precision", "text", "character varying(3)", "character(9)", "date", "integer[]"),
        *("bigint[]", "timestamp without time zone", "timestamp(3) with time zone", "boolean"),
    ]
)


def test_every_database_puts_a_day_into_the_same_fiscal_year(project):
    sqlite3.connect(project.root / "empty.db").close()
    postgres = Postgres(project.url, lambda: None)
    sqlite = open_dialect("sqlite:///empty.db", project.project_folder, lambda: None)

    @given(STARTS, st.integers(1999, 2025), st.integers(-3, 3) | st.integers(0, 365))
    def check(start, year, offset):
        day = date.fromordinal(date.fromisoformat(f"{year}-{start}").toordinal() + offset)
        for database, value, kind in [
            (postgres, f"date '{day}'", "date"),
            (postgres, f"'{day:%d.%m.%Y}'", "text"),
            (sqlite, f"'{day} 23:59:59'", "timestamp"),
            (sqlite, f"'{day:%d.%m.%Y}'", "text"),
            (sqlite, f"{day:%Y%m%d}", "integer"),
        ]:
            expression = database.fiscal_year(Field(value, SourceColumn("", "", kind)), start, None)
            assert database.rows(f"SELECT {expression}")[0][0] == fiscal_year_of(day, start)

    with closing(postgres), closing(sqlite):
        check()


@given(TYPES, TYPES)
def test_the_widest_type_is_the_same_both_ways_and_needs_no_second_widening(one, other):
    wide = widest(one, other)
    assert wide == widest(other, one)
    assert wide is None or widest(wide, one) == widest(wide, other) == wide


@pytest.mark.parametrize(
    ("one", "other", "wide"),
    [
        ("integer", "numeric(5,2)", "numeric(12,2)"),
        ("bigint", "double precision", None),
        ("integer", "text", None),
        ("timestamp without time zone", "timestamp with time zone", None),
        ("date", "timestamp with time zone", None),
    ],
)
def test_a_widening_never_changes_a_value(one, other, wide):
    assert widest(one, other) == wide


@given(st.text(min_size=50, max_size=70), st.text(max_size=3), st.text(max_size=3))
def test_names_fit_postgres_and_stay_apart(start, one, other):
    first, second = staged_column_name(start + one), staged_column_name(start + other)
    assert len(first.encode()) <= 63
    assert (first == second) == (one == other)


ROWS = st.tuples(
    st.sampled_from(["a", "b\n", None]),
    st.sampled_from([2023, 2024, None]),
    st.text('x",\n\rä', min_size=1),
    st.decimals(-(10**20), 10**20, places=4),
)


@settings(max_examples=50)
@given(st.lists(st.lists(ROWS, min_size=1), min_size=1, max_size=3))
def test_the_spool_gives_each_slice_its_own_rows_in_order_with_their_sum(tmp_path, batches):
    with closing(SpillFile(tmp_path)) as file:
        spill = TableSpill(file, Table("t", "d"), 1)
        for rows in batches:
            tenants, years, notes, amounts = zip(*rows, strict=True)
            batch = pa.record_batch({"note": notes, "amount": list(map(str, amounts))})
            keys = pa.array(tenants, pa.string()), pa.array(years, pa.int64())
            spill_batch(spill, batch, *keys, ["amount"])
        everything = [row for rows in batches for row in rows]
        assert set(spill.slices) == {row[:2] for row in everything}
        for key in list(spill.slices):
            own = [row[2:] for row in everything if TenantYear(*row[:2]) == key]
            chunks = spill.chunks([key])[SpilledFields(("note", "amount"))]
            lines = b"".join(data for data, _ in chunks).decode().split("\n")[:-1]
            fields = [line.replace("\\n", "\n").replace("\\r", "\r").split("\t") for line in lines]
            assert [(row[3], Decimal(row[4])) for row in fields] == own
            assert spill.slice(key).sums["amount"] == sum(amount for _, amount in own)


@pytest.mark.parametrize(
    ("kind", "staged"),
    [
        (("money", 19, 4), "numeric(19,4)"),
        (("uniqueidentifier", None, None), "uuid"),
        (("datetime2", None, None), "timestamp without time zone"),
        (("datetimeoffset", None, None), "timestamp with time zone"),
        (("timestamp", None, None), "bytea"),
        (("decimal", 38, 20), "numeric(38,20)"),
        (("nvarchar", 20, None), "character varying(20)"),
        (("nvarchar", -1, None), "text"),
        (("image", 2**31 - 1, None), "bytea"),
        (("tinyint", 3, 0), "smallint"),
        (("bit", None, None), "boolean"),
    ],
)
def test_sql_server_types_have_an_exact_staging_type(kind, staged):
    assert named_column("mssql", "c", *kind, None).sql_type == staged


def test_each_document_must_balance_by_its_indicator_and_a_rule_may_only_warn(source):
    def configure(**rule):
        rule = {"amount": "amount", "indicator": "side"} | rule
        source.configure({"postings": {"date_column": "day", "balance": [rule]}})

    source.sql("""CREATE TABLE postings (
            id serial PRIMARY KEY, tenant text, day date, doc text, side char(2), amount numeric);
        INSERT INTO postings (tenant, day, doc, side, amount) VALUES
            ('a', '2024-01-01', 'R1', 'S', 150), ('a', '2024-01-01', 'R1', 'h', 100),
            ('a', '2024-01-01', 'R2', 'S', 20), ('a', '2024-01-01', 'R2', 'H', 70),
            ('b', '2024-01-01', 'R1', 'D', 5), ('b', '2024-01-01', 'R1', 'C', 5),
            ('b', '2024-01-01', 'R1', NULL, 0)""")
    configure()
    assert source.loaded() == {("a", 2024), ("b", 2024)}

    fault = "doc R1 does not balance: debit is 150, but credit is 100 (and 1 other document)"
    configure(per="doc")
    assert fault in source.run(code=1).err
    assert source.troubles("--cached") == {("a", 2024): "failed"}
    configure(per="doc", on_failure="warn")
    source.sql("UPDATE postings SET side = 'X' WHERE id = 5")
    result = source.run()
    assert (result.json["warnings"], fault in result.err) == (2, True)
    assert '"side" is X in place of S/D or H/C' in result.err
    assert source.staged("id, side")[4] == (5, "X ")

    # One changed row is judged with the unchanged rows of its document.
    source.sql("""UPDATE postings SET amount = 100 WHERE id = 1;
        UPDATE postings SET amount = 70 WHERE id = 3;
        UPDATE postings SET side = 'S' WHERE id = 5""")
    configure(per="doc")
    source.run()
    source.sql("UPDATE postings SET doc = 'R2' WHERE id = 1")
    assert "doc R1 does not balance: debit is 0, but" in source.run(code=1).err
    assert source.staged("id, doc")[0] == (1, "R1")

    configure(per="document")
    assert 'no column "document" to balance' in source.run(code=1).err
    configure(debit="amount")
    assert "or else `amount` with `indicator`" in source.run(code=2).err
