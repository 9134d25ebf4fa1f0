"""Short histories that random ones seldom meet, judged by the same model."""

from datetime import date
from random import Random

import pytest

from dds_pipelines_tests.gateways.model import steps
from dds_pipelines_tests.gateways.model.erp import Selection
from dds_pipelines_tests.gateways.model.sources import Files, Postgres, Sqlite
from dds_pipelines_tests.gateways.model.world import World

ONLY_2024 = Selection(fiscal_years=(2024,))
MOVE_IN_STAGING = "UPDATE staging.postings SET _fiscal_year = 2025 WHERE id = 2"


def on(*kinds):
    return pytest.mark.parametrize("world", kinds, indirect=True)


def post(world, tenant, year):
    with world.editing() as erp:
        return erp.add(Random(0), "postings", tenant=tenant, day=date(year, 2, 15))


def run_2024(world):
    world.run(ONLY_2024)


@pytest.fixture
def world(project, dds, request):
    """The postings 1 and 2 of the tenant a in 2023 and 2024, and 3 of b in 2023, all loaded."""
    world = World(project, dds, getattr(request, "param", Postgres)(request))
    world.erp.tables = {"postings": {}, "accounts": {}}
    for tenant, year in [("a", 2023), ("a", 2024), ("b", 2023)]:
        world.erp.add(Random(0), "postings", tenant=tenant, day=date(year, 2, 15))
    world.load()
    return world


@pytest.mark.services
def test_a_tenant_that_comes_back_does_not_pass_with_the_rows_that_were_kept(world):
    with world.editing() as erp:
        erp.delete_tenant("b")
    world.run()
    with world.editing() as erp:
        erp.add(Random(0), "accounts", tenant="b")
    world.run(Selection(datasets=("master",)))
    world.check()


def test_a_table_that_comes_back_does_not_pass_with_the_rows_that_were_kept(world):
    world.erp.dropped.add("postings")
    world.source.drop("postings")
    world.run()
    with world.editing() as erp:
        del erp.tables["postings"][1]
    steps.mend(world)
    world.run(ONLY_2024)
    world.check()


def test_a_stopped_table_does_not_pass_while_its_run_goes_on(world):
    world.erp.retyped.add("postings")
    world.create("postings")
    post(world, "a", 2024)
    with steps.interrupted(world, "publishing", world.check):
        world.run()


@on(Sqlite, Files)
def test_a_slice_is_outdated_as_soon_as_a_run_has_read_other_rows(world):
    with world.editing() as erp:
        erp.change("postings", erp.tables["postings"][1], note="edited")
    with steps.interrupted(world, "publishing", world.check):
        world.run()


@pytest.mark.parametrize("later", [World.run, World.inventory])
@pytest.mark.parametrize("year", [2024, 2025], ids=["known slice", "new slice"])
def test_a_slow_run_does_not_pass_a_row_that_a_later_read_found_deleted(world, year, later):
    def delete_and_read():
        steps.undo(world, None)
        later(world)

    post(world, "a", year)
    with steps.interrupted(world, "noting the stock", delete_and_read):
        world.run(is_disturbed=True)
    world.check()


@on(Sqlite, Files)
def test_a_slow_run_does_not_pass_a_text_that_a_later_inventory_found_restored(world):
    def restore_and_read():
        steps.undo(world, None)
        world.inventory()

    with world.editing() as erp:
        erp.change("postings", erp.tables["postings"][1], note="edited")
    with steps.interrupted(world, "noting the stock", restore_and_read):
        world.run(is_disturbed=True)
    world.check()


@pytest.mark.parametrize(
    ("world", "later"),
    [(Postgres, World.inventory), (Postgres, run_2024), (Sqlite, run_2024)],
    indirect=["world"],
)
def test_a_later_read_that_agrees_with_a_slow_run_raises_no_alarm(world, later):
    post(world, "a", 2025)
    with steps.interrupted(world, "noting the stock", lambda: later(world)):
        world.run()


@pytest.mark.services
def test_a_row_that_someone_moved_into_an_emptied_slice_is_not_staged_twice(world):
    post(world, "a", 2025)
    world.run()
    steps.undo(world, None)
    world.run()
    world.project.sql(MOVE_IN_STAGING)
    world.run(ONLY_2024)
    world.check()


def test_a_row_that_someone_moves_during_a_run_is_not_staged_twice(world):
    with steps.interrupted(world, "publishing", lambda: world.project.sql(MOVE_IN_STAGING)):
        world.run(None, "--force", is_disturbed=True)
    world.check()
