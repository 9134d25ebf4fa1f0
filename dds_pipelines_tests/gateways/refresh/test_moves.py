"""A row that changes its tenant or year is staged once, whichever runs take it."""

import pytest

from dds_pipelines.gateways.staging import commit as publish
from dds_pipelines.gateways.staging.commit import Committer
from dds_pipelines_tests.gateways.refresh.test_refresh import LINES, trigger
from dds_pipelines_tests.interleaving import interleave

MOVE = "UPDATE postings SET day = '2023-12-31' WHERE id = 2"
SWAP = f"{MOVE}; UPDATE postings SET day = '2024-01-01' WHERE id = 1"
PLACES = "SELECT id, tenant, date_part('year', day)::integer FROM postings ORDER BY 1"


@pytest.fixture(params=["keyed", "keyless"])
def either(request, erp):
    if request.param == "keyless":
        erp.sql("ALTER TABLE postings DROP CONSTRAINT postings_pkey")
    return erp


def places(erp, table="postings"):
    return erp.staged("id, _tenant, _fiscal_year", table)


@pytest.mark.services
def test_a_narrowed_run_takes_along_the_other_side_of_a_move(either):
    either.sql("CREATE TABLE lines AS SELECT id FROM postings")
    either.configure(LINES)
    either.run()
    # The chosen slice gains the row, loses it, gains it from a tenant, and loses it to a new year.
    for change, options in [
        ("day = '2023-12-31'", ["--year", "2023"]),
        ("day = '2024-01-01'", ["--year", "2023"]),
        ("tenant = 'b'", ["--tenant", "b"]),
        ("day = '2025-01-01'", ["--year", "2024"]),
    ]:
        either.sql(f"UPDATE postings SET {change} WHERE id = 2")
        either.run(*options)
        assert places(either) == places(either, "lines") == either.sql(PLACES), change


def test_a_narrowed_run_leaves_alone_what_has_only_grown_or_was_archived(either):
    either.sql("INSERT INTO postings SELECT n, 'a', '2015-01-01' FROM generate_series(10, 12) n")
    either.run()
    either.sql("""DELETE FROM postings WHERE id >= 10;
        INSERT INTO postings VALUES (6, 'a', '2023-01-01'), (7, 'a', '2024-01-01')""")
    assert either.loaded("--year", "2024") == {("a", 2024)}
    assert either.staged() == [1, 2, 3, 4, 5, 7, 10, 11, 12]


def test_a_move_that_leaves_the_counts_alone_is_found_by_the_key(erp):
    erp.run()
    erp.sql(SWAP)
    assert erp.loaded("--year", "2023") == {("a", 2023), ("a", 2024)}
    assert places(erp) == erp.sql(PLACES)
    assert erp.troubles("--cached") == {}


@pytest.mark.parametrize(
    ("either", "units_at_once"), [("keyed", 1), ("keyed", 50), ("keyless", 1)], indirect=["either"]
)
def test_a_slice_that_gains_a_row_waits_for_the_one_that_loses_it(
    either, monkeypatch, units_at_once
):
    monkeypatch.setattr(publish, "MOST_UNITS", units_at_once)
    either.run()
    before = places(either)
    trigger(either, "IF NEW.id = 3 THEN RAISE 'no room'; END IF")
    either.sql(f"{MOVE}; UPDATE postings SET note = 'new' WHERE id IN (3, 5)")
    either.run(code=1)
    assert (places(either), either.staged("id, note")[-1]) == (before, (5, "new"))
    assert either.troubles("--cached") == dict.fromkeys([("a", 2023), ("a", 2024)], "failed")
    either.project.sql("DROP FUNCTION meddle CASCADE")
    either.run("--failed")
    assert places(either) == either.sql(PLACES)


@pytest.mark.parametrize(
    ("either", "year"),
    [("keyed", "2023"), ("keyless", "2024"), ("keyed", "2030")],
    indirect=["either"],
)
def test_a_new_start_of_the_year_reloads_the_table(either, year):
    either.run()
    either.configure(fiscal_year_start="06-01")
    either.run("--year", year, "--tenant", "a")
    expected = [(1, "a", 2022), (2, "a", 2023), (3, "a", 2024), (4, "b", 2022), (5, "b", 2023)]
    assert places(either) == expected


def test_a_new_start_of_the_year_passes_over_a_tenant_that_has_vanished(either):
    either.run()
    either.configure(fiscal_year_start="06-01")
    either.sql("DELETE FROM postings WHERE tenant = 'b'")
    either.run()
    expected = [(1, "a", 2022), (2, "a", 2023), (3, "a", 2024), (4, "b", 2023), (5, "b", 2024)]
    assert places(either) == expected


def test_a_new_tenant_column_leaves_no_rows_under_the_old_tenants(either):
    either.sql("ALTER TABLE postings ADD firm text DEFAULT 'x'")
    either.run()
    either.configure(tenants={"column": "firm"})
    assert either.run("--year", "2024").json["warnings"] == 0
    assert either.staged("id, _tenant") == [(n, "x") for n in range(1, 6)]


@pytest.mark.parametrize("options", [[], ["--year", "2023"]], ids=["whole", "narrowed"])
def test_a_date_that_is_corrected_between_two_overlapping_reads(either, monkeypatch, options):
    def correct_and_refresh():
        either.sql("UPDATE postings SET day = '2023-12-31' WHERE id = 6")
        either.run(*options)

    either.run()
    either.sql("INSERT INTO postings VALUES (6, 'a', '2024-12-31')")
    interleave(monkeypatch, Committer, "publish", correct_and_refresh)
    either.run()
    assert places(either) == either.sql(PLACES)


def test_a_load_that_an_inventory_has_overtaken_is_outdated(erp, monkeypatch):
    def edit_and_look():
        erp.sql("UPDATE postings SET note = 'newer' WHERE id = 1")
        erp.checks()

    interleave(monkeypatch, Committer, "publish", edit_and_look)
    erp.run()
    assert erp.troubles("--cached") == {("a", 2023): "outdated"}


def test_the_rows_of_a_renamed_tenant_wait_for_the_purge_of_the_old_one(erp):
    erp.run()
    erp.sql("UPDATE postings SET tenant = 'c' WHERE tenant = 'b'")
    assert "would be staged twice" in erp.run(code=1).err
    assert erp.staged() == [1, 2, 3, 4, 5]
    erp.dds("gateway", "purge", "erp", "--tenant", "b", "--yes")
    erp.run()
    assert places(erp) == erp.sql(PLACES)
