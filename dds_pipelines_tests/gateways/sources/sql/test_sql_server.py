"""Gateways and exports on the TDS server that DDS_TEST_SQL_SERVER_URL names."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa

from dds_pipelines.core.errors import TransientError
from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines_tests.exports.conftest import COLUMNS, setup  # noqa: F401
from dds_pipelines_tests.sql_server import (
    needs_sql_server,
    sql_server_connection,
    sql_server_database,
)

pytestmark = [pytest.mark.services, needs_sql_server]

GUID = "3fbf23b2-a2ee-4905-83f4-26b3d6bedce0"
# For each type: a value, how it is staged, and the value that differs least from it.
VALUES = {
    "tinyint": ("255", 255, "254"),
    "bigint": ("-9223372036854775807", -(2**63) + 1, "0"),
    "bit": ("1", True, "0"),
    "decimal(38,20)": ("0", Decimal(0), "0.00000000000000000001"),
    "money": ("12.3456", Decimal("12.3456"), "12.3457"),
    "float": ("0.3", 0.3, "0.30000000000000004"),
    "real": ("0.5", 0.5, "0.50000006"),
    "date": ("'00010101'", date(1, 1, 1), "'00010102'"),
    "datetime": (
        "'20241231 23:59:59.997'",
        datetime(2024, 12, 31, 23, 59, 59, 997000),
        "'20241231 23:59:59.993'",
    ),
    "datetime2": ("'2024-01-01'", datetime(2024, 1, 1), "'2024-01-01 00:00:00.000001'"),
    "datetimeoffset": (
        "'2024-01-01 00:30 +01:00'",
        datetime(2023, 12, 31, 23, 30, tzinfo=UTC),
        "'2024-01-01 00:30 +02:00'",
    ),
    "time": ("'12:00:01.25'", time(12, 0, 1, 250000), "'12:00:01.250001'"),
    "uniqueidentifier": (f"'{GUID}'", UUID(GUID), f"'{GUID[:-1]}1'"),
    "varbinary(9)": ("0x00ff", b"\0\xff", "0x00fe"),
    "image": ("0x01", b"\x01", "0x02"),
    "varchar(9)": ("'é'", "é", "'É'"),
    "nvarchar(9)": ("NULL", None, "N''"),
    "nvarchar(max)": ("N'Łódź 😀'", "Łódź 😀", "N'Łódź 😁'"),
    "nchar(3)": ("N'a'", "a  ", "N'A'"),
    "ntext": ("N'a'", "a", "N'a '"),
    "xml": ("'<a/>'", "<a/>", "'<b/>'"),
}
ENTRIES = """CREATE TABLE [{}$G_L Entry] ([timestamp] rowversion, [Entry No_] int PRIMARY KEY,
    [Posting Date] datetime, Amount decimal(38,20), Description nvarchar(50))"""


@pytest.fixture
def tds(source):
    """Runs T-SQL in a new database, which `source` then mirrors."""
    with sql_server_database() as url, sql_server_connection(url) as connection:
        source.url = url
        yield lambda *statements: [connection.exec_driver_sql(one) for one in statements]


def test_every_type_arrives_and_the_least_change_of_each_is_noticed(source, tds):
    names = [f"c{n}" for n in range(len(VALUES))]
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(names, VALUES, strict=True))
    row = ", ".join(value for value, _, _ in VALUES.values())
    tds(f"CREATE TABLE Kinds (Tenant varchar(4), {columns})")
    tds(*(f"INSERT INTO Kinds VALUES ('{name}', {row})" for name in [*names, "same"]))
    source.configure({"Kinds": {}})
    source.run()
    assert source.staged(", ".join(names), "Kinds")[0] == tuple(v[1] for v in VALUES.values())
    assert source.loaded() == set()
    for name, (_, _, other) in zip(names, VALUES.values(), strict=True):
        tds(f"UPDATE Kinds SET {name} = {other} WHERE Tenant = '{name}'")
    assert source.loaded() == {(name, None) for name in names}
    assert source.dds("gateway", "verify", "erp").code == 0


def test_navision_is_refreshed_by_rowversion_also_after_a_transaction_that_was_open(source, tds):
    digits = "(VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9))"
    tds(ENTRIES.format("North"))
    tds(f"""INSERT INTO [North$G_L Entry] ([Entry No_], [Posting Date], Amount, Description)
        SELECT a.n * 100 + b.n * 10 + c.n, '20241231 23:59:59', a.n, N'first'
        FROM {digits} a (n), {digits} b (n), {digits} c (n)""")
    entry = {"date_column": "POSTING DATE", "sums": "amount", "exclude_columns": "timestamp"}
    source.configure({"g_l entry": entry}, tenants={"table_prefix": "$"})
    assert source.loaded() == {("North", 2024)}
    update = "UPDATE [North$G_L Entry] SET Description = N'{}' WHERE [Entry No_] = {}"
    with sql_server_connection(source.url) as other:
        other.exec_driver_sql("BEGIN TRANSACTION")
        other.exec_driver_sql(update.format("early", 7))
        tds(update.format("late", 900))
        assert source.loaded() == {("North", 2024)}
        other.exec_driver_sql("COMMIT")
    tds("DELETE FROM [North$G_L Entry] WHERE [Entry No_] = 8")
    assert "read 1,000" not in source.run().err
    changed = source.project.sql("""SELECT "Entry No_", "Description" FROM staging."g_l entry"
        WHERE "Description" <> 'first' OR "Entry No_" = 8 ORDER BY 1""")
    assert changed == [(7, "early"), (900, "late")] and source.loaded() == set()


def test_rules_declared_types_two_tenant_columns_and_a_draft(source, tds):
    tds(
        """CREATE TABLE Heads (Id int PRIMARY KEY, Client char(3), Company nvarchar(4), Test bit,
            OrderDate datetime, Written varchar(10), Mail nvarchar(50), IBAN varchar(34))""",
        "CREATE TABLE Lines (Head int REFERENCES Heads (Id), Test bit)",
        """INSERT INTO Heads VALUES (1, '100', 'a', 0, '20241231 23:30', '1/7/2024', 'x', 'DE1'),
            (2, '100', 'a', 1, '20240101', NULL, 'y', 'DE2')""",
        "INSERT INTO Lines VALUES (1, 1), (2, 0)",
    )
    heads = {
        "where": "test = 0",
        "date_column": "orderdate",
        "plausible_years": [2023, 2026],
        "columns": {
            "orderdate": {"type": "timestamptz", "timezone": "UTC"},
            "written": {"type": "date", "time_format": "%d/%m/%Y"},
        },
        "hash_columns": "mail",
    }
    lines = {"via": {"table": "heads", "key": {"head": "id"}}}
    fields = {"tenants": {"column": ["client", "company"]}, "timezone": "Europe/Vienna"}
    source.configure({"heads": heads, "lines": lines}, hash_key="k" * 20, **fields)
    assert source.loaded("--tenant", "100/a") == {("100/a", 2025)}
    assert source.staged('"Written", length("Mail")', "heads") == [(date(2024, 7, 1), 64)]
    assert source.staged('"Head"', "lines") == [1]
    source.project.set_variables(URL=source.url)
    assert source.dds("gateway", "draft", "new", "--url", "${URL}").code == 0
    draft = (source.project.root / "config/gateways/new.yaml").read_text()
    assert "exclude_columns: [IBAN]" in draft and "via: {table: Heads" in draft


@contextmanager
def through_a_proxy(url, *swap):
    """The URL of a proxy that replaces some bytes, for answers that not every server can give."""
    url = sa.make_url(url)

    def pump(reader, writer, *change):
        with suppress(OSError), writer:
            while data := reader.recv(65536):
                writer.sendall(data.replace(*change) if change else data)
            writer.shutdown(socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection((url.host, url.port or 1433))
                for arguments in ((client, server), (server, client, *swap)):
                    threading.Thread(target=pump, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        plain = url.update_query_dict({"Encrypt": "no"})
        yield plain.set(host="127.0.0.1", port=listener.getsockname()[1]).render_as_string(False)


def test_a_lone_surrogate_stops_no_tenant_and_costs_no_other_letter(source, tds):
    tds("CREATE TABLE notes (tenant int, note nvarchar(9))")
    tds("INSERT INTO notes VALUES (1, N'a§z'), (2, N'fine')")
    with through_a_proxy(source.url, "a§".encode("utf-16le"), b"a\0\x3d\xd8") as source.url:
        source.configure({"notes": {}})
        assert "U+FFFD in 1 value" in source.run().err
    assert source.staged("note", "notes") == ["a\ufffdz", "fine"]


def test_error_3961_is_retried_and_names_its_remedy(source, tds):
    tds("CREATE TABLE t (tenant int, n int)", "CREATE VIEW v AS SELECT tenant, 1 / n AS n FROM t")
    tds("INSERT INTO t VALUES (1, 0)")
    division_by_zero, changed_by_ddl = (struct.pack("<i", number) for number in (8134, 3961))
    with through_a_proxy(source.url, division_by_zero, changed_by_ddl) as source.url:
        source.configure({"v": {}}, retry={"max_attempts": 2, "interval_seconds": 0})
        log = source.run("--retry", code=1).err
        assert log.count("Refreshing erp") == 2 and "snapshot=off" in log
        tds("UPDATE t SET n = 1")
        assert source.loaded() == {("1", None)}


def test_an_export_reads_a_query_that_starts_with_with(setup, source, tds):  # noqa: F811
    tds(
        "CREATE TABLE series (id int, station nvarchar(9))",
        "CREATE TABLE readings (series_id int, ts datetime2, value decimal(38,20))",
        "INSERT INTO series VALUES (1, N'Ł')",
        "INSERT INTO readings VALUES (1, '2024-05-01 12:00', 0), (1, '2024-05-03', 1)",
    )
    query = """-- with (a comment
        ;WITH [a) select] (i, t, v) AS (SELECT * FROM readings WHERE ') SELECT' <> ''),
        b AS (SELECT i AS series_id, t AS ts, v AS value FROM [a) select]) SELECT * FROM b"""
    setup.sql_source(source.url, timezone="Europe/Vienna", values=COLUMNS | {"query": query})
    assert setup.export().lines == [f"Ł,load,2024-05-01T12:00:00+02:00,{0:.20f}"]


def test_the_url_sets_the_lock_timeout_and_switches_snapshots_off(source, tds, tmp_path):
    tds("CREATE TABLE notes (tenant int)", "INSERT INTO notes VALUES (1)")
    url = sa.make_url(source.url).update_query_dict({"lock_timeout": "1", "snapshot": "off"})
    source.url = url.render_as_string(False)
    source.configure({"notes": {}})
    assert source.loaded() == {("1", None)}
    with sql_server_connection(url.difference_update_query(["lock_timeout", "snapshot"])) as other:
        other.exec_driver_sql("BEGIN TRANSACTION")
        other.exec_driver_sql("ALTER TABLE notes ADD more int")
        with SqlDatabase(source.url, tmp_path) as db, pytest.raises(TransientError, match="timeo"):
            db.rows("SELECT * FROM notes")
        other.exec_driver_sql("ROLLBACK")
