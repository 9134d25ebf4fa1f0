"""Values, types and names arrive as they are."""

import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random

import pytest
import sqlalchemy as sa

from dds_pipelines.gateways.sources.sql.source import SqlSource

YEARLY = {"postings": {"date_column": "day"}}


def test_postgres_decimals_keep_every_digit_and_named_floats_become_decimals(source):
    source.sql("""CREATE TABLE postings (
            id integer, free numeric, wide numeric(38,20), money float8, small real, ratio float8);
        INSERT INTO postings VALUES
            (1, 12345678901234567.89, 123456789012345678.12345678901234567891, 0.1, 0.1, 0.5),
            (2, 0.123456789012345678, 0.00000000000000000001, 0.30000000000000004, 1234567.9, 0),
            (3, 'NaN', NULL, NULL, NULL, NULL)""")
    source.configure({"postings": {"decimals": ["money", "small"]}}, tenants=None)
    source.run()
    assert source.staged("free::text, wide::text, money::text, small::text")[:2] == [
        ("0.123456789012345678", "0.00000000000000000001", "0.30000000000000004", "1234567.9"),
        ("12345678901234567.89", "123456789012345678.12345678901234567891", "0.1", "0.1"),
    ]
    assert [source.types()[name] for name in ("money", "ratio")] == ["numeric", "double precision"]
    assert source.loaded() == set()


def test_enums_domains_arrays_and_composites_survive(source):
    source.sql("""CREATE TYPE state AS ENUM ('open', 'paid');
        CREATE TYPE pair AS (n numeric, t text);
        CREATE DOMAIN code AS varchar(4) NOT NULL; CREATE DOMAIN codes AS code[];
        CREATE TABLE postings (s state[], c code, cs codes, p pair, j jsonb, r daterange, m money,
            grid integer[][], nothing uuid, rel regclass);
        INSERT INTO postings VALUES ('{paid,NULL}', '0800', '{a,b}', '(1.10,x)', '{"a": 1.10}',
            '[2024-01-01,)', 12.5, '{{1,2},{3,4}}', NULL, 'pg_class')""")
    source.configure({"postings": {}}, tenants=None)
    source.run()
    assert source.staged("s, c, cs, p, j::text, r::text, m, grid, nothing, rel") == [
        (
            ["paid", None],
            "0800",
            ["a", "b"],
            '{"n":1.10,"t":"x"}',
            '{"a": 1.10}',
            "[2024-01-01,)",
            Decimal("12.5"),
            [[1, 2], [3, 4]],
            None,
            "pg_class",
        )
    ]
    types = source.types()
    assert (types["cs"], types["nothing"]) == ("character varying(4)[]", "uuid")


def test_rows_without_date_or_tenant_get_a_slice_of_their_own(erp):
    erp.sql("""INSERT INTO postings (id, tenant, day)
        VALUES (6, NULL, '2024-01-01'), (7, 'a', NULL), (8, '', 'infinity')""")
    result = erp.run()
    assert "2 rows with no tenant" in result.err
    assert "2 rows with no date" in result.err
    assert erp.staged("id, _tenant, _fiscal_year")[5:] == [
        (6, None, 2024),
        (7, "a", None),
        (8, None, None),
    ]
    assert erp.loaded("--force", "--tenant", "(none)", "--year", "(none)") == {(None, None)}


@pytest.mark.parametrize(
    ("kind", "value", "field", "year"),
    [
        ("timestamp", "2024-12-31 23:59:59.9995", "date_column", 2024),
        ("timestamptz", "2024-01-01T00:00:00+01:00", "date_column", 2024),
        ("text", "2024-01-01T00:00:00+01:00", "date_column", 2024),
        ("text", "31.12.2023", "date_column", 2023),
        ("integer", "20231231", "date_column", 2023),
        ("integer", "2021004", "period_column", 2021),
        ("text", "2024/25", "year_column", 2024),
    ],
)
def test_the_fiscal_year_comes_from_a_date_a_year_or_a_period(source, kind, value, field, year):
    source.sql(f"CREATE TABLE postings AS SELECT '{value}'::{kind} AS day")
    source.configure({"postings": {field: "day"}}, tenants=None, timezone="Europe/Vienna")
    assert source.loaded("--year", year) == {(None, year)}
    assert source.staged("day") == [row[0] for row in source.sql("TABLE postings")]


def use_sqlite(source, script, tables=None, **fields):
    with closing(sqlite3.connect(source.project.root / "erp.db")) as file:
        file.executescript(script)
    url = {"kind": "sql", "url": "sqlite:///erp.db"}
    source.configure(tables or YEARLY, **{"source": url, "tenants": None} | fields)


def test_sqlite_types_never_come_from_a_sample(source):
    use_sqlite(
        source,
        """CREATE TABLE postings (amount NUMERIC(10,2), loose, real REAL);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)
        INSERT INTO postings SELECT 10, 10, 0.1 FROM n;
        INSERT INTO postings VALUES
            (10.25, 10.25, 1e-7), (0.001, '0.001', 0.1 + 0.2), ('', NULL, 1e21)""",
        {"postings": {"sums": ["amount", "loose", "real"]}},
    )
    assert "empty text" in source.run().err
    assert source.staged("sum(amount), sum(loose), sum(real)") == [
        (
            Decimal("50010.251"),
            Decimal("50010.251"),
            Decimal("1000000000000000000500.30000010000000004"),
        )
    ]


def test_sqlite_text_dates_and_blobs_arrive_as_written(source):
    use_sqlite(
        source,
        """CREATE TABLE postings (id INTEGER, day DATETIME, due DATE, odd DATE, note TEXT, raw BLOB,
            flag BOOLEAN, ratio REAL);
        INSERT INTO postings VALUES
            (1, '2024-01-01T00:00:00+01:00', '2024-01-01 10:30', 'soon', 'a' || char(0) || 'b',
             x'00ff', 1, 9e999),
            (9223372036854775807, '2023-12-31T23:00:00Z', '2024-01-02', '2024-01-01',
             'say "hi",' || char(10, 13, 29, 30, 31) || '\\.''', '', 0, 0.1),
            (3, NULL, NULL, NULL, '', NULL, NULL, NULL),
            (4, NULL, NULL, NULL, 'NULL', NULL, NULL, 2)""",
    )
    assert 'column "note": NUL characters were removed in 1 value' in source.run().err
    instant = datetime(2023, 12, 31, 23, tzinfo=UTC)
    assert source.staged("id, day, due, odd, note, raw, flag, ratio, _fiscal_year") == [
        (
            1,
            instant,
            datetime(2024, 1, 1, 10, 30),
            "soon",
            "ab",
            b"\0\xff",
            True,
            float("inf"),
            2024,
        ),
        (3, None, None, None, "", None, None, None, None),
        (4, None, None, None, "NULL", None, None, 2, None),
        (
            2**63 - 1,
            instant,
            datetime(2024, 1, 2),
            "2024-01-01",
            'say "hi",\n\r\x1d\x1e\x1f\\.\'',
            b"",
            False,
            0.1,
            2023,
        ),
    ]


def test_text_in_a_sqlite_number_column_is_named_and_can_be_kept_as_text(source):
    script = "CREATE TABLE postings (n INTEGER); INSERT INTO postings VALUES (1), ('n/a')"
    use_sqlite(source, script, {"postings": {}})
    assert 'column n: "n/a"' in source.run(code=1).err
    source.project.sql("DROP TABLE staging.postings")
    use_sqlite(source, "", {"postings": {"as_text": "n"}})
    source.run()
    assert source.staged("n") == ["1", "n/a"]


def test_awkward_names_stay_apart_and_are_recorded(source):
    long, columns = "Ü" * 40, '"Betrag €", "Betrag $", "a%s""b", xmin, _tenant'
    use_sqlite(
        source,
        f"""CREATE TABLE "{long}1" ({columns}, "{long}a", "{long}b"); CREATE TABLE "{long}2" (x);
        INSERT INTO "{long}1" VALUES (1, 2, 3, 4, 5, 6, 7); INSERT INTO "{long}2" VALUES (8)""",
        {"Ü*": {}},
    )
    source.run()
    query = "SELECT staged_name, columns FROM staging._dds_tables ORDER BY table_name"
    (first, names), (second, _) = source.project.sql(query)
    assert source.project.sql(f'TABLE staging."{first}"') == [(1, *"1234567")]
    assert source.staged("x", second) == ["8"]
    assert [names[name] for name in ("Betrag €", "Betrag $", 'a%s"b')] == [
        "Betrag €",
        "Betrag $",
        'a%s"b',
    ]
    assert names[f"{long}a"] != names[f"{long}b"]
    assert source.loaded() == set()


def test_columns_that_differ_only_in_letter_case_are_both_kept(source):
    source.sql('CREATE TABLE postings AS SELECT 1 AS "Aa", 2 AS "aA"')
    source.configure({"postings": {}}, tenants=None)
    source.run()
    assert source.staged('"Aa", "aA"') == [(1, 2)]


def test_sqlite_writers_are_neither_blocked_nor_seen_during_a_refresh(source, monkeypatch):
    use_sqlite(
        source,
        "CREATE TABLE postings (id INTEGER); INSERT INTO postings VALUES (1)",
        {"postings": {}},
    )
    extract = SqlSource.extract

    def write_first(*arguments):
        with closing(sqlite3.connect(source.project.root / "erp.db", timeout=0)) as file, file:
            file.execute("INSERT INTO postings VALUES (2)")
        extract(*arguments)

    monkeypatch.setattr(SqlSource, "extract", write_first)
    source.run()
    assert source.staged() == [1]


# What only MariaDB has, and the nearest thing in MySQL.
IN_MYSQL = {
    "utf8mb4_general_nopad_ci": "utf8mb4_0900_ai_ci",
    "utf8mb4_nopad_bin": "utf8mb4_0900_bin",
    "INET6": "TEXT",
    "seq_1_to_6000": f"JSON_TABLE('{[0] * 6000}', '$[*]' COLUMNS (seq FOR ORDINALITY)) s",
}


@pytest.fixture
def maria(source, mariadb, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.sources.sql.dialects.packed._FEW_ROWS", 1)
    url = mariadb()
    source.configure(YEARLY, source={"kind": "sql", "url": url})
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql("SET sql_mode = 'ALLOW_INVALID_DATES'")
        options = {"no_parameters": True}

        def execute(query):
            if "latin1_nopad" in query and not connection.dialect.is_mariadb:
                pytest.skip("MySQL has no such collation")
            for own, nearest in () if connection.dialect.is_mariadb else IN_MYSQL.items():
                query = query.replace(own, nearest)
            return connection.exec_driver_sql(query, execution_options=options)

        yield execute


@pytest.mark.services
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_mariadb_values_arrive_exactly(source, maria, key):
    maria(f"""CREATE TABLE postings (id BIGINT UNSIGNED {key}, tenant VARCHAR(9), day DATE,
        amount DECIMAL(38,20), at DATETIME(6), span TIME, f FLOAT, d DOUBLE, bits BIT(9), raw BLOB,
        doc JSON, kind ENUM('x'), `50%` TEXT CHARACTER SET latin1, flag BOOL)""")
    maria(r"""INSERT INTO postings VALUES
        (1, 'a', '0000-00-00', 123456789012345678.12345678901234567891,
         '2024-12-31 23:59:59.999999', '-100:00:01', 1234567.9, 0.30000000000000004e0, 257, x'00ff',
         '{"a": 1.10}', 'x',
         CONCAT('ä\0"\n\\', CHAR(29, 30, 31 USING utf8mb4)), 2),
        (2, 'B', '0007-01-05', 0.00000000000000000001, '2023-02-29 10:00:00', NULL, NULL, 1e-300,
         NULL, '', NULL, NULL, '', NULL)""")
    maria(
        "INSERT INTO postings (id, tenant, day) VALUES (18446744073709551615, 'a%''', '2024-02-29')"
    )
    result = source.run()
    assert 'column "day": a date that does not exist' in result.err
    assert source.staged("id, _tenant, day, _fiscal_year") == [
        (1, "a", None, None),
        (2, "B", date(7, 1, 5), 7),
        (2**64 - 1, "a%'", date(2024, 2, 29), 2024),
    ]
    assert source.staged("sum(amount)::text") == ["123456789012345678.12345678901234567892"]
    assert source.staged('id, at, span, f::text, d, bits, raw, doc, kind, "50%", flag')[:2] == [
        (
            1,
            datetime(2024, 12, 31, 23, 59, 59, 999999),
            -timedelta(hours=100, seconds=1),
            "1.2345679e+06",
            0.30000000000000004,
            257,
            b"\0\xff",
            maria("SELECT CAST(doc AS CHAR) FROM postings WHERE id = 1").scalar(),
            "x",
            'ä"\n\\\x1d\x1e\x1f',
            2,
        ),
        (2, None, None, None, 1e-300, None, b"", None, None, "", None),
    ]
    assert source.loaded() == set()
    assert source.loaded("--force", "--tenant", "a%'", "--year", "2024") == {("a%'", 2024)}
    maria("UPDATE postings SET kind = 'x' WHERE id = 2")
    assert source.loaded() == {("B", 7)}


@pytest.mark.services
@pytest.mark.parametrize(
    ("engine", "writes", "code", "total"),
    [("InnoDB", 1, 0, 1), ("MyISAM", 2, 0, 3), ("MyISAM", 99, 1, None)],
)
def test_without_a_snapshot_a_slice_is_read_until_its_totals_hold_still(
    source, maria, monkeypatch, engine, writes, code, total
):
    maria(f"CREATE TABLE postings (tenant INT, day DATE, amount DECIMAL(9,2)) ENGINE = {engine}")
    maria("INSERT INTO postings VALUES (1, '2024-01-01', 1), (2, '2024-01-01', 50)")
    extract, left = SqlSource.extract, iter(range(writes))

    def write_first(*arguments):
        if next(left, None) is not None:
            maria("UPDATE postings SET amount = amount + 1 WHERE tenant = 1")
        extract(*arguments)

    monkeypatch.setattr(SqlSource, "extract", write_first)
    source.run(code=code)
    staged = dict(source.staged("tenant, amount"))
    assert (staged.get(1), staged[2]) == (total, 50)


@pytest.mark.parametrize("packed", [False, True])
def test_sqlite_rows_are_the_same_whether_fetched_packed_or_one_by_one(source, packed):
    chance = Random(7)
    texts = ["", "plain", 'ä"\n\\,', None]
    rows = [
        (
            n,
            chance.choice(texts),
            chance.randrange(-(10**9), 10**9) / 100,
            chance.choice([b"", b"\0a", None]),
        )
        for n in range(6000)
    ]
    rows[300] = (300, "a\x1fb", 0.1 + 0.2, None)
    rows[5999] = (5999, "x", 2**62 + 1, None)
    key = "" if packed else "WITHOUT ROWID"
    script = (
        f"CREATE TABLE postings (id INTEGER PRIMARY KEY, note TEXT, amount NUMERIC, raw BLOB) {key}"
    )
    use_sqlite(source, script, {"postings": {}})
    with closing(sqlite3.connect(source.project.root / "erp.db")) as file, file:
        file.executemany("INSERT INTO postings VALUES (?, ?, ?, ?)", rows)
    source.run()
    expected = [(n, note, Decimal(repr(amount)), raw) for n, note, amount, raw in rows]
    assert source.staged("id, note, amount, raw") == expected


@pytest.mark.services
def test_mariadb_is_walked_by_a_key_of_several_columns_without_gap_or_repeat(source, maria):
    maria("""CREATE TABLE postings (tenant VARCHAR(5), id INT, day DATE, note MEDIUMTEXT,
        PRIMARY KEY (tenant, id))""")
    maria("""INSERT INTO postings SELECT ELT(1 + seq % 3, 'a', 'Ä!', 'B'), seq, '2024-01-01',
        CASE seq WHEN 900 THEN CHAR(31) WHEN 4000 THEN REPEAT('ü', 4500000) END
        FROM seq_1_to_6000""")
    source.run()
    assert source.staged() == list(range(1, 6001))
    lengths = source.project.sql("SELECT id, length(note) FROM staging.postings WHERE note > ''")
    assert sorted(lengths) == [(900, 1), (4000, 4_500_000)]


def test_an_instant_without_a_chosen_zone_is_a_warning_and_the_platforms_zone_settles_it(source):
    source.sql("CREATE TABLE postings AS SELECT timestamptz '2024-01-01T00:00:00+01:00' AS day")
    source.configure(tenants=None)
    assert "Set `timezone`" in source.run().err
    source.project.write("config/platform.yaml", "timezone: Europe/Vienna")
    assert source.run().json["warnings"] == 0
    assert source.staged("_fiscal_year") == [2024]


def test_a_dialect_that_we_do_not_know_is_read_by_standard_sql(erp, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.sources.sql.places.is_postgres", lambda url: False)
    erp.sql("""ALTER TABLE postings ADD "5% tags" text[] DEFAULT '{x}';
        UPDATE postings SET tenant = '1%' WHERE id = 5""")
    erp.configure(fiscal_year_start="05-15")
    assert erp.loaded() == {("a", 2022), ("a", 2023), ("a", 2024), ("b", 2022), ("1%", 2023)}
    assert erp.staged('amount, "5% tags"')[0] == (Decimal("-5.10"), '["x"]')
    assert erp.loaded("--force", "--tenant", "1%") == {("1%", 2023)}


@pytest.mark.services
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_mariadb_values_that_outgrow_a_packet_when_spelt_out_are_not_lost(source, maria, key):
    maria(f"""CREATE TABLE postings (id INT {key}, tenant INT, day DATE, raw LONGBLOB,
        note LONGTEXT CHARACTER SET latin1)""")
    maria("""INSERT INTO postings VALUES (1, 1, '2024-01-01', REPEAT('a', 9000000), NULL),
        (2, 1, '2024-01-01', NULL, REPEAT(_latin1 x'fc', 9000000))""")
    source.run()
    lengths = source.staged("id, length(raw), length(note)")
    assert lengths == [(1, 9_000_000, None), (2, None, 9_000_000)]


@pytest.mark.services
@pytest.mark.parametrize("key", [", PRIMARY KEY (`a``b`)", ""])
def test_mariadb_keeps_every_column_and_character_whatever_the_urls_charset(source, maria, key):
    maria(f"CREATE TABLE postings (`a``b` INT, `net\namount` INT, host INET6, note TEXT {key})")
    maria("INSERT INTO postings VALUES (1, 2, '::1', '🙂'), (3, 4, NULL, NULL)")
    url = maria("DO 0").context.root_connection.engine.url
    database = {"kind": "sql", "url": f"{url}?charset=utf8"}
    source.configure({"postings": {}}, source=database, tenants=None)
    source.run()
    assert source.staged('"a`b", "net\namount", host, note')[0] == (1, 2, "::1", "🙂")


@pytest.mark.parametrize("rows", [2, 2500])
def test_sqlite_long_numbers_kept_as_text_get_no_exponent(source, rows):
    use_sqlite(
        source,
        f"""CREATE TABLE postings (phone NUMERIC, loose);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
        INSERT INTO postings SELECT 43664123456, 12345678901 FROM n;
        INSERT INTO postings VALUES (0.5, 0.5)""",
        {"postings": {"as_text": "phone"}},
    )
    source.run()
    assert set(source.staged("phone, loose")) == {("43664123456", "12345678901"), ("0.5", "0.5")}


def test_a_seventh_fractional_digit_is_cut_so_that_a_row_stays_in_its_year(source):
    end = "2024-12-31 23:59:59.9999999"
    use_sqlite(
        source,
        f"""CREATE TABLE postings (day DATETIME, at DATETIME, kept DATETIME);
        INSERT INTO postings VALUES ('{end}', '{end} +00:00', '{end}')""",
        {"postings": {"date_column": "day", "as_text": "kept"}},
    )
    source.run()
    last = datetime(2024, 12, 31, 23, 59, 59, 999999)
    assert source.staged("day, at, kept") == [(last, last.replace(tzinfo=UTC), end)]


def test_very_large_rows_among_small_ones_arrive_byte_for_byte(source, tmp_path, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.refresh.routing.LARGE_BYTES", 1000)
    monkeypatch.setattr("dds_pipelines.storage.copy._SEND_BYTES", 7)
    monkeypatch.setattr("dds_pipelines.sources.sql.values._LONGEST_STR", 1000)
    text, blob = "ä\\N\t€\r\n" * 200, bytes(range(256)) * 5
    rows = [
        (n, "ab"[n % 2], text if n in (0, 3, 4) else None, blob if n in (4, 9) else b"", 1.5)
        for n in range(10)
    ]
    with closing(sqlite3.connect(tmp_path / "big.db")) as file, file:
        file.execute("CREATE TABLE scans (id int, tenant text, note text, image blob, fee numeric)")
        file.executemany("INSERT INTO scans VALUES (?, ?, ?, ?, ?)", rows)
    source.configure({"scans": {}}, source={"kind": "sql", "url": f"sqlite:///{tmp_path}/big.db"})
    source.run()
    assert source.staged("id, _tenant, note, image, fee", "scans") == rows
