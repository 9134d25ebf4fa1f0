"""Rows that go into staging while the source is still being read."""

import threading
import time

import pytest

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.apply import _Refresh
from dds_pipelines.gateways.staging import pipeline
from dds_pipelines.gateways.staging.rows import StagingTable
from dds_pipelines_tests.interleaving import interleave
from dds_pipelines_tests.live import eventually

WRITERS = """SELECT pid FROM pg_locks WHERE relation = 'staging.postings'::regclass
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND mode = 'RowExclusiveLock'"""
A_2024 = TenantYear("a", 2024)


def pipeline_all_rows(monkeypatch):
    """However few the rows are, each read ends only once the pipelines have taken them."""
    extract = _Refresh._extract

    def is_busy(one):
        slices = [sync.spill.slices.get(k) for sync, keys in one.tables.values() for k in keys]
        return one._thread.is_alive() and one.rows < sum(s.rows for s in slices if s)

    def waiting(refresh, *arguments):
        extract(refresh, *arguments)
        while any(map(is_busy, refresh._pipelines)):
            time.sleep(0.01)

    monkeypatch.setattr(pipeline, "ENOUGH_ROWS", 0)
    monkeypatch.setattr(pipeline, "_LOOK_AROUND_SECONDS", 0.05)
    monkeypatch.setattr(_Refresh, "_extract", waiting)


@pytest.fixture
def meanwhile(erp, monkeypatch):
    """Has some work done after the read, when all rows are in open transactions."""
    pipeline_all_rows(monkeypatch)

    def arrange(work):
        steady = _Refresh._read_until_steady

        def after(refresh, comparison, *arguments):
            monkeypatch.setattr(_Refresh, "_read_until_steady", steady)
            assert len(erp.project.sql(WRITERS)) == 2
            work(comparison)
            return steady(refresh, comparison, *arguments)

        monkeypatch.setattr(_Refresh, "_read_until_steady", after)

    yield arrange
    assert "pipeline" not in [thread.name for thread in threading.enumerate()]
    eventually(lambda: not erp.project.sql(WRITERS))


def test_early_rows_are_unseen_until_they_replace_the_old_ones_and_are_sent_once(
    erp, meanwhile, monkeypatch
):
    erp.sql("ALTER TABLE postings DROP CONSTRAINT postings_pkey")
    erp.run()
    erp.sql("UPDATE postings SET note = 'new'")
    seen = []

    def look(comparison):
        seen.extend(erp.staged("note"))
        interleave(monkeypatch, StagingTable, "copy", lambda: seen.append("sent again"))

    meanwhile(look)
    assert len(erp.loaded()) == 4
    assert seen == ["five", "four", "one", "three", "two"]
    assert erp.staged("id, note") == [(n, "new") for n in range(1, 6)]


def test_a_slice_that_is_read_again_gets_only_the_rows_of_the_second_read(erp, meanwhile):
    def read_again(comparison):
        [sync] = comparison.syncs
        sync.spill.discard(A_2024)
        comparison.source.extract(sync.table, [A_2024], sync.spill)

    meanwhile(read_again)
    erp.run()
    assert erp.staged() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("fault", ["in reading", "in the check"])
def test_a_slice_that_fails_late_takes_no_other_with_it(erp, meanwhile, fault):
    def spoil(comparison):
        [sync] = comparison.syncs
        if fault == "in reading":
            sync.spill.fail(A_2024, BadData("The source hung up."))
        else:
            sync.found[A_2024].sums["amount"] += 1

    meanwhile(spoil)
    assert erp.outcomes(code=1)["a", 2024] == "failed"
    assert erp.staged() == [1, 4, 5]


def test_a_run_that_loads_the_slices_meanwhile_is_not_held_up_and_doubles_nothing(erp, meanwhile):
    def overtake(comparison):
        erp.sql("UPDATE postings SET note = 'newer'")
        erp.run()

    meanwhile(overtake)
    erp.run()
    assert erp.staged("note") == ["newer"] * 5


@pytest.mark.parametrize("cause", ["its session ends", "someone waits", "the source pauses"])
def test_what_a_pipeline_gives_up_is_loaded_afterwards(erp, meanwhile, monkeypatch, cause):
    def disturb(comparison):
        if cause == "its session ends":
            erp.project.sql(f"SELECT pg_terminate_backend(pid) FROM ({WRITERS}) writers")
        elif cause == "someone waits":
            erp.project.sql("SET LOCAL lock_timeout = '8s'; ALTER TABLE staging.postings ADD x int")
        else:
            monkeypatch.setattr(pipeline, "PATIENCE_SECONDS", 0)
            eventually(lambda: not erp.project.sql(WRITERS))

    meanwhile(disturb)
    assert len(erp.loaded()) == 4
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_a_run_that_fails_after_the_read_leaves_no_rows_and_no_transaction(erp, meanwhile):
    def fail(comparison):
        raise BadData("The source hung up.")

    meanwhile(fail)
    erp.run(code=1)
    assert erp.staged() == []
