"""Two refreshes of the same slices at once."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dds_pipelines.gateways.refresh.apply import _Refresh
from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.gateways.refresh.test_refresh import trigger
from dds_pipelines_tests.interleaving import interleave
from dds_pipelines_tests.live import eventually

WAITING = """SELECT 1 FROM pg_locks JOIN pg_database ON oid = database
    WHERE datname = current_database() AND NOT granted"""


def refresh(erp, *options):
    return [*DDS, "--project", erp.project.root, "gateway", "run", "erp", *options]


def test_a_slow_run_does_not_overwrite_the_rows_of_a_later_one(erp, monkeypatch):
    def overtake():
        erp.sql("UPDATE postings SET note = 'newer'")
        erp.run()

    interleave(monkeypatch, Committer, "publish", overtake)
    assert erp.loaded() == set()
    assert erp.staged("note") == ["newer"] * 5


def test_a_later_run_replaces_rows_that_were_loaded_while_it_read(erp, monkeypatch):
    erp.run()
    erp.project.sql("DELETE FROM staging.postings")
    meanwhile = """INSERT INTO staging.postings VALUES (1, 9, 'a', NULL, 0, '', 'a', 2023);
        UPDATE staging._dds_slices SET loaded_at = loaded_at + '1 ms'"""
    interleave(monkeypatch, Committer, "publish", lambda: erp.project.sql(meanwhile))
    erp.run()
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_a_forced_run_does_not_yield_to_one_that_loaded_nothing(erp, monkeypatch):
    erp.run()
    erp.project.sql(f"{OWN_WRITES}; UPDATE staging.postings SET note = 'damaged'")
    interleave(monkeypatch, Committer, "publish", erp.run)
    assert len(erp.loaded("--force")) == 4
    assert "damaged" not in erp.staged("note")


def test_a_slow_failure_does_not_mark_the_slices_of_a_later_run(erp, monkeypatch):
    def mend_and_refresh():
        erp.project.sql("DROP TRIGGER meddle ON staging.postings")
        erp.run("--force")

    erp.run()
    trigger(erp, "RAISE 'refused'")
    interleave(monkeypatch, _Refresh, "_record", mend_and_refresh)
    erp.run("--force", code=1)
    assert erp.project.sql("SELECT DISTINCT error FROM staging._dds_slices") == [(None,)]


@pytest.mark.services
@pytest.mark.parametrize("day", ["2025-01-01", "2024-07-01"], ids=["new slice", "grown slice"])
def test_a_run_that_waits_for_a_truncate_doubles_nothing(erp, monkeypatch, day):
    erp.run()
    erp.sql("INSERT INTO postings VALUES (6, 'b', %s, 1, 'six')", [day])
    trigger(erp, "PERFORM pg_advisory_xact_lock(7)")
    others = []

    def let_it_commit_once_we_wait():
        with holder:
            eventually(lambda: erp.project.sql(f"{WAITING} AND locktype = 'relation'"))

    def begin_truncate():
        holder.execute("SELECT pg_advisory_lock(7)")
        others.append(pool.submit(subprocess.run, refresh(erp, "--truncate", "--yes"), check=True))
        eventually(lambda: erp.project.sql(f"{WAITING} AND objid = 7"))
        others.append(pool.submit(let_it_commit_once_we_wait))

    with ThreadPoolExecutor(2) as pool, connect(erp.project.url) as holder:
        interleave(monkeypatch, Committer, "publish", begin_truncate)
        erp.run()
    assert [other.exception() for other in others] == [None, None]
    assert erp.staged() == [1, 2, 3, 4, 5, 6]
