"""Random histories of a gateway, judged after each step by a model of its source.

`MODEL_SEEDS=100` plays the seeds below 100 on every source, and `MODEL_SEEDS=100:200` the next.
"""

import os
from functools import partial
from random import Random

import pytest

from dds_pipelines.gateways.refresh import key_ranges
from dds_pipelines.gateways.sources.sql import evidence
from dds_pipelines_tests.gateways.model.sources import Files, MariaDb, Postgres, Sqlite
from dds_pipelines_tests.gateways.model.steps import plan, play, settle
from dds_pipelines_tests.gateways.model.world import World
from dds_pipelines_tests.gateways.staging.test_pipeline import pipeline_all_rows

# Each source, and the number of its seeds.
SOURCES = {
    "postgres": (Postgres, 1),
    "postgres-keyless": (partial(Postgres, has_keys=False), 1),
    "mariadb": (MariaDb, 1),
    "mariadb-versioned": (partial(MariaDb, is_versioned=True), 1),
    "mariadb-keyless": (partial(MariaDb, has_keys=False), 0),
    "sqlite": (Sqlite, 0),
    "sqlite-versioned": (partial(Sqlite, is_versioned=True), 1),
    "files": (partial(Files, has_keys=True), 1),
    "files-keyless": (Files, 0),
}
ROUNDS = 10 if "MODEL_SEEDS" in os.environ else 7


def histories():
    for name, (kind, count) in SOURCES.items():
        marks = [pytest.mark.services] if name.startswith("mariadb") else []
        for seed in range(*map(int, os.environ.get("MODEL_SEEDS", str(count)).split(":"))):
            yield pytest.param(kind, f"{name}-{seed}", id=f"{name}-{seed}", marks=marks)


@pytest.mark.parametrize(("kind", "seed"), list(histories()))
def test_what_is_shown_as_passed_equals_the_source_and_no_key_is_staged_twice(
    project, dds, request, monkeypatch, kind, seed
):
    # So that the model's few rows are read by key range.
    monkeypatch.setattr(evidence, "FEWEST_ROWS", 1)
    monkeypatch.setattr(evidence, "_width", lambda *_: 3)
    monkeypatch.setattr(key_ranges, "_MOST_READ", 1)
    if int(seed.rpartition("-")[2]) % 2 == 0:
        pipeline_all_rows(monkeypatch)
    world = World(project, dds, kind(request))
    try:
        world.begin(Random(seed))
        play(world, plan(seed, ROUNDS))
        settle(world)
        world.finish()
    except Exception as error:
        error.add_note("\n".join(["The steps were:", *world.story]))
        raise
