"""What the inventory compares, and what the health rules make of it."""

import shutil
import sqlite3
import time
from decimal import Decimal

import pytest

from dds_pipelines.storage.cluster import Cluster
from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.gateways.conftest import POSTINGS
from dds_pipelines_tests.gateways.refresh.test_refresh import trigger
from dds_pipelines_tests.stalling import Relay
from dds_pipelines_tests.web.conftest import Web


@pytest.mark.parametrize("kind", ["table", "view", "sqlite"])
def test_an_edit_in_the_source_that_keeps_the_count_is_outdated(erp, kind, tmp_path):
    change = erp.sql
    if kind == "view":
        erp.sql("ALTER TABLE postings RENAME TO base; CREATE VIEW postings AS TABLE base")
    if kind == "sqlite":
        change = sqlite3.connect(tmp_path / "erp.db").executescript
        change(POSTINGS)
        erp.configure(source={"kind": "sql", "url": f"sqlite:///{tmp_path}/erp.db"})
    erp.run()
    assert erp.troubles() == {}
    change(
        "UPDATE postings SET amount = 11 WHERE id = 1; UPDATE postings SET note = '' WHERE id = 5"
    )
    outdated = dict.fromkeys([("a", 2023), ("b", 2024)], "outdated")
    assert erp.troubles() == erp.troubles("--cached") == outdated
    assert erp.health()["state"] == "ok"
    assert erp.loaded("--tenant", "a") == {("a", 2023)}
    assert erp.troubles("--cached") == {("b", 2024): "outdated"}


@pytest.mark.services
def test_a_source_that_is_put_back_from_a_cold_copy_is_judged_by_its_sums_too(erp, tmp_path):
    def post_and_refresh(amount):
        with connect(cluster.acquire()) as source:
            while fetch_value(source, "SELECT txid_current()") < 1000:
                pass
            insert = "INSERT INTO postings VALUES (6, 'a', '2024-07-01', %s) RETURNING xmin, ctid"
            version = source.execute(insert, [amount]).fetchone()
        erp.run()
        cluster.release()
        return version

    cluster = Cluster(tmp_path / "source")
    with connect(cluster.acquire()) as source:
        source.execute(POSTINGS)
    erp.configure(source={"kind": "sql", "url": cluster.url})
    cluster.release()
    data = cluster.data
    copy = shutil.copytree(data, tmp_path / "copy")
    first = post_and_refresh(Decimal(99_999))
    for path in (path for path in data.rglob("*") if path.is_file()):
        if (old := copy / path.relative_to(data)).exists():
            path.write_bytes(old.read_bytes())
        else:
            path.unlink()
    assert post_and_refresh(Decimal("99.99")) == first
    assert erp.staged("id, amount")[-1] == (6, Decimal("99.99"))


def test_a_table_that_cannot_be_compared_has_not_passed(erp):
    erp.run()
    erp.sql("ALTER TABLE postings RENAME TO elsewhere")
    assert erp.dds("gateway", "inventory", "erp").code == 1
    assert set(erp.checks("--cached").values()) == {"outdated"}
    erp.sql("ALTER TABLE elsewhere RENAME TO postings")
    assert erp.troubles() == {}


@pytest.mark.services
def test_damage_fails_the_gateways_health_until_it_is_mended(erp):
    erp.configure(health_check=True)
    erp.run()
    assert erp.health()["state"] == "ok"
    erp.project.sql("UPDATE staging.postings SET note = 'edited' WHERE id = 1")
    assert erp.health()["state"] == "failed"
    web = Web(erp.project)
    with web.connection:
        assert "gateway erp: failed" in web.anonymous().get("/system/health").text
        page = web.user("root@example.org", "admin").get("/dds/").text
        assert "Someone else changed staging" in page
    erp.run("--tenant", "b")
    assert "1 slice of postings" in erp.health()["concerns"][0]["reason"]
    erp.run()
    assert erp.health()["state"] == "warning"
    erp.run()
    assert erp.health()["state"] == "ok"


def test_a_failed_slice_counts_after_its_run_was_acknowledged(erp):
    erp.run()
    trigger(erp, "IF NEW.id = 4 THEN RAISE 'no room'; END IF")
    run = erp.run("--force", code=1).json["run"]
    assert erp.dds("runs", "acknowledge", run).code == 0
    assert erp.health()["state"] == "failed"
    erp.configure(select={"exclude_tenants": ["b"]})
    assert erp.health()["state"] == "warning"


@pytest.mark.services
def test_a_silent_target_delays_the_health_check_once_and_is_not_ok(erp, server):
    with Relay(server.new_database()) as relay:
        for number, name in enumerate(["erp", "second", "third", "fourth", "fifth"]):
            erp.configure(name=name, source_id=number, target={"url": relay.url})
        erp.run()
        assert erp.health()["state"] == "ok"
        relay.is_dead, started = True, time.monotonic()
        assert erp.health()["state"] == "warning"
        assert time.monotonic() - started < 12
