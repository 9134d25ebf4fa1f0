"""Rows that are written while the source is read stay unseen, and may be given up at any time."""

import threading
from decimal import Decimal

import pytest

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh import pipelined_load
from dds_pipelines.gateways.sources.model import SqlColumn
from dds_pipelines.gateways.sources.sql.source import SqlSource
from dds_pipelines.gateways.staging import commit as publish
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.live import eventually

OLD, NEW = ["one", "two", "three", "four", "five"], ["new"] * 5
WAITING = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
    AND state = 'idle in transaction' AND query ~ '^COPY .staging|pg_blocking_pids'"""


@pytest.fixture
def meanwhile(erp, monkeypatch):
    """Sets what happens once all is read and both lanes have written, and changes every row."""
    erp.run()
    erp.sql("UPDATE postings SET note = 'new'")
    monkeypatch.setattr(pipelined_load, "ENOUGH_ROWS", 1)
    monkeypatch.setattr(pipelined_load, "ENOUGH_ROWS_A_SECOND", 0)
    monkeypatch.setattr(pipelined_load, "_LOOK_AROUND_SECONDS", 0.05)
    extract, write, written = SqlSource.extract, pipelined_load.Lane._write, set()

    def noted(lane, *arguments):
        if has_written := write(lane, *arguments):
            written.add(lane)
        return has_written

    monkeypatch.setattr(pipelined_load.Lane, "_write", noted)

    def arrange(action, lanes=2):
        def patched(source, table, keys, spill):
            extract(source, table, keys, spill)
            if table.name == "postings":
                eventually(lambda: len(written) == len(erp.project.sql(WAITING)) == lanes, 20)
                action(spill, lambda keys: extract(source, table, keys, spill))

        monkeypatch.setattr(SqlSource, "extract", patched)

    return arrange


def test_rows_written_early_are_unseen_until_they_are_checked(erp, meanwhile):
    seen = []
    meanwhile(lambda *_: seen.extend(note for _, note in erp.staged("id, note")))
    assert "Wrote 5 rows while the source was being read" in erp.run().err
    assert (seen, erp.staged("note"), erp.loaded()) == (OLD, NEW, set())


def test_a_slice_that_is_read_again_gets_the_rows_of_the_second_reading(erp, meanwhile):
    def read_other_rows(spill, extract):
        key = TenantYear("a", 2024)
        spill.discard(key)
        extract([key])
        [(start, length, _)] = spill.slice(key).segments.values()
        with open(spill.file._file.fileno(), "r+b", closefd=False) as file:
            file.seek(start)
            changed = file.read(length).replace(b"new", b"2nd")
            file.seek(start)
            file.write(changed)

    meanwhile(read_other_rows)
    erp.run()
    assert [note for _, note in erp.staged("id, note")] == ["new", "2nd", "2nd", "new", "new"]


def test_a_slice_that_fails_late_keeps_its_old_rows_and_stops_no_other(erp, meanwhile):
    meanwhile(lambda spill, _: spill.fail(TenantYear("b", 2023), BadData("Cut off.")))
    assert erp.outcomes(code=1)["b", 2023] == "failed"
    assert erp.staged("note") == ["four", *NEW[1:]]


def test_a_failed_check_takes_back_only_its_own_slice(erp, meanwhile):
    erp.project.sql("""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN NEW.amount = NEW.amount + (NEW.id = 4)::integer; RETURN NEW; END $$;
        CREATE TRIGGER meddle BEFORE INSERT ON staging.postings
            FOR EACH ROW EXECUTE FUNCTION meddle()""")
    meanwhile(lambda *_: None)
    assert 'the staged sum of "amount" is 41.00' in erp.run(code=1).err
    assert erp.staged("note") == ["four", *NEW[1:]]
    assert erp.staged("sum(amount)") == [Decimal("115.40")]


def test_a_transaction_that_the_server_ends_is_made_up_for(erp, meanwhile):
    meanwhile(lambda *_: erp.project.sql(f"SELECT pg_terminate_backend(pid) FROM ({WAITING}) w"))
    erp.run()
    assert erp.staged("note") == NEW


def test_it_gives_way_to_a_session_that_waits_for_the_table(erp, meanwhile):
    def lock_table(*_):
        with connect(erp.project.url) as other, other.transaction():
            other.execute("SET lock_timeout = '8s'; LOCK TABLE staging.postings")

    meanwhile(lock_table)
    erp.run()
    assert erp.staged("note") == NEW


def test_it_lets_go_when_the_source_pauses(erp, meanwhile, monkeypatch):
    def pause(*_):
        monkeypatch.setattr(pipelined_load, "PATIENCE_SECONDS", 0)
        eventually(lambda: not erp.project.sql(WAITING), 20)

    meanwhile(pause)
    assert "while the source was being read" not in erp.run().err
    assert erp.staged("note") == NEW


def test_it_does_not_block_a_column_that_the_rows_bring(erp, meanwhile, monkeypatch):
    monkeypatch.setattr(pipelined_load, "_IS_IN_THE_WAY", "SELECT false -- pg_blocking_pids")
    meanwhile(lambda spill, _: spill.columns.update(late=SqlColumn("late", "text")))
    erp.run()
    assert erp.staged("note, late") == [("new", None)] * 5


def test_shared_tables_commit_first_and_need_no_further_connection(erp, meanwhile, monkeypatch):
    erp.sql("CREATE TABLE accounts AS SELECT 1 AS id; CREATE TABLE units AS SELECT 1 AS id")
    shared = {name: {"shared": True} for name in ("accounts", "units")}
    erp.configure({"postings": {"date_column": "day"}, **shared})
    meanwhile(lambda *_: None, lanes=1)
    opened, connect = [], pipelined_load.connect_for_loading
    for module in (pipelined_load, publish):
        monkeypatch.setattr(module, "connect_for_loading", lambda g: opened.append(g) or connect(g))
    log = erp.run().err
    assert log.index("Wrote 5") < log.index("committed units") < log.index("committed tenant")
    assert len(opened) == 2


def test_an_error_while_reading_leaves_no_transaction_and_no_thread(erp, meanwhile):
    meanwhile(lambda *_: 1 / 0)
    erp.run(code=1)
    eventually(lambda: not erp.project.sql(WAITING), 20)
    assert "head-start" not in [thread.name for thread in threading.enumerate()]
    assert sorted(erp.staged("note")) == sorted(OLD)
