"""What others do to staging is reported by the inventory and mended by the next run."""

import subprocess
from pathlib import Path

import pytest

from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines.storage.connections import connect
from dds_pipelines.storage.programs import find_programs, newest_version
from dds_pipelines_tests.gateways.refresh.test_refresh import ALL
from dds_pipelines_tests.interleaving import interleave

ROWS = "id, tenant, day, amount, note"
EDIT = "UPDATE staging.postings SET note = 'edited' WHERE id = 2"
TRIGGER = "ALTER TABLE staging.postings {} TRIGGER _dds_log_write"
ONE = {("a", 2024)}


def is_mirrored(erp):
    return erp.staged(ROWS) == erp.sql(f"SELECT {ROWS} FROM postings ORDER BY 1")


def stored_checks(erp):
    return {row[0] for row in erp.project.sql("SELECT check_result FROM staging._dds_inventory")}


@pytest.mark.parametrize(
    ("write", "damaged"),
    [
        (EDIT, ONE),
        (f"SET session_replication_role = replica; {EDIT}", ONE),
        (f"BEGIN; SAVEPOINT inner_one; {EDIT}; RELEASE inner_one; COMMIT", ONE),
        (
            """WITH gone AS (DELETE FROM staging.postings WHERE id = 2 RETURNING *)
               INSERT INTO staging.postings
               SELECT 1, 9, tenant, day, amount, note, _tenant, _fiscal_year FROM gone""",
            ONE,
        ),
        ("UPDATE staging.postings SET _tenant = 'x' WHERE id = 2", {("a", 2024), ("x", 2024)}),
        ("TRUNCATE staging.postings", ALL),
        (f"{TRIGGER.format('DISABLE')}; {EDIT}; {TRIGGER.format('ENABLE ALWAYS')}", ALL),
        (f"DROP FUNCTION staging._dds_log_write CASCADE; {EDIT}", ALL),
        ("ALTER TABLE staging.postings ALTER note TYPE text USING upper(note)", ALL),
        (
            """ALTER TABLE staging.postings RENAME TO old;
               CREATE TABLE staging.postings AS TABLE staging.old; """
            + EDIT,
            ALL,
        ),
        ("DROP TABLE staging.postings", ALL),
    ],
    ids=lambda value: " ".join(value.split())[:40] if isinstance(value, str) else "",
)
def test_a_write_by_someone_else_is_reported_and_mended(erp, write, damaged):
    erp.run()
    erp.project.sql(write)
    assert "damaged" in stored_checks(erp)
    assert erp.troubles() == dict.fromkeys(damaged, "damaged")
    result = erp.run()
    slices = [s for s in result.json["slices"] if s["outcome"] == "loaded"]
    assert {(s["tenant"], s["fiscal_year"]) for s in slices} == damaged
    assert (result.json["warnings"], is_mirrored(erp)) == (1, True)
    assert "Someone else changed postings in staging" in result.err
    assert stored_checks(erp) == {"passed"}
    erp.project.sql(EDIT)
    assert erp.troubles("--cached") == dict.fromkeys(ONE, "damaged")


def test_a_writer_needs_no_right_on_the_state_tables(erp):
    erp.run()
    erp.project.sql(f"""BEGIN; CREATE ROLE clerk; GRANT USAGE ON SCHEMA staging TO clerk;
        GRANT SELECT, UPDATE ON staging.postings TO clerk;
        SET LOCAL ROLE clerk; {EDIT}; RESET ROLE; DROP OWNED BY clerk; DROP ROLE clerk; COMMIT""")
    assert erp.loaded() == ONE


@pytest.mark.services
def test_upkeep_and_our_own_writes_are_no_damage(erp):
    erp.run()
    for upkeep in (
        "VACUUM FULL staging.postings",
        "GRANT SELECT (note) ON staging.postings TO PUBLIC",
        "ALTER TABLE staging.postings ADD remark text; CREATE INDEX ON staging.postings (id)",
        f"BEGIN; {EDIT}; ROLLBACK",
        "DELETE FROM staging.postings WHERE false",
    ):
        erp.project.sql(upkeep)
        assert erp.loaded() == set()
    erp.sql("ALTER TABLE postings ALTER id TYPE bigint")
    for options in ([], ["--force"], ["--truncate", "--yes"]):
        assert erp.run(*options).json["warnings"] == 0
    assert erp.dds("gateway", "purge", "erp", "--tenant", "b", "--yes").code == 0
    assert stored_checks(erp) == {"passed"}


def test_gateways_that_share_a_table_each_mend_their_own_rows(erp):
    erp.configure(name="twin", source_id=2)
    erp.run()
    erp.run(name="twin")
    erp.project.sql(f'{EDIT} AND "DatenquellenID" = 2')
    assert (erp.loaded(), erp.troubles()) == (set(), {})
    assert erp.loaded(name="twin") == ONE
    assert "edited" not in erp.staged("note")


def test_a_write_during_a_refresh_is_not_forgotten(erp, monkeypatch):
    erp.run()
    plant = "INSERT INTO staging.postings VALUES (1, 9, 'a', NULL, 0, '', 'a', 2024)"
    interleave(monkeypatch, Committer, "publish", lambda: erp.project.sql(plant))
    erp.sql("UPDATE postings SET note = 'new' WHERE id = 1")
    erp.run()
    assert erp.troubles("--cached") == dict.fromkeys(ONE, "damaged")
    erp.run()
    assert is_mirrored(erp)


def test_a_restored_copy_keeps_its_damage_and_gains_none(erp, server):
    erp.run()
    erp.project.sql(EDIT)
    erp.checks()
    url, programs = server.new_database(), find_programs(newest_version())
    dump = subprocess.check_output([programs / "pg_dump", "-Fc", "-n", "staging", erp.project.url])
    subprocess.run([programs / "pg_restore", "-d", url], input=dump, check=True)
    erp.configure(target={"url": url})
    assert erp.loaded() == ONE
    with connect(url) as target:
        target.execute(EDIT)
    assert erp.loaded() == ONE


def test_staging_of_format_1_is_taken_over_with_all_its_rows(erp):
    """The dump holds the fixture's postings, and one of a year that the source no longer has."""
    erp.project.sql((Path(__file__).parent / "staging_format_1.sql").read_text("utf-8"))
    erp.project.sql(f"{EDIT}; CREATE VIEW report AS TABLE staging._dds_inventory")
    before = erp.staged(ROWS)
    assert erp.health()["state"] == "ok"
    assert set(erp.checks("--cached").values()) == {"outdated"}
    assert erp.staged(ROWS) == before
    assert erp.run("--year", "2023..").json["warnings"] == 0
    assert erp.staged(ROWS) == [before[0], *erp.sql(f"SELECT {ROWS} FROM postings ORDER BY 1")]
    assert erp.troubles() == {("a", 2015): "outdated"}
    erp.project.sql(EDIT)
    assert erp.loaded("--year", "2023..") == ONE
