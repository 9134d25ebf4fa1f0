"""Random histories of a gateway, judged after each step by a model of its source.

`MODEL_SEEDS=100` plays the seeds below 100 on every source, and `MODEL_SEEDS=100:200` the next.
"""

import os
from random import Random

import pytest

from dds_pipelines_tests.gateways.model.sources import Files, Postgres, Sqlite
from dds_pipelines_tests.gateways.model.steps import plan, play, settle
from dds_pipelines_tests.gateways.model.world import World

SEEDS = {Postgres: 4, Sqlite: 1, Files: 1}
ROUNDS = 10


def histories():
    for kind, count in SEEDS.items():
        for seed in range(*map(int, os.environ.get("MODEL_SEEDS", str(count)).split(":"))):
            yield pytest.param(kind, f"{kind.__name__}-{seed}", id=f"{kind.__name__}-{seed}")


@pytest.mark.parametrize(("kind", "seed"), list(histories()))
def test_what_is_shown_as_passed_equals_the_source_and_no_key_is_staged_twice(
    project, dds, request, kind, seed
):
    world = World(project, dds, kind(request))
    try:
        world.begin(Random(seed))
        play(world, plan(seed, ROUNDS))
        settle(world)
        world.finish()
    except Exception as error:
        error.add_note("\n".join(["The steps were:", *world.story]))
        raise
