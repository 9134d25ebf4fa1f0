"""A delivery in which one column has changed is stored as staging would have stored it."""

import pytest

from dds_pipelines.importers.delivery import reading
from dds_pipelines.importers.history import changes
from dds_pipelines_tests.importers.conftest import units

FIELDS = {
    "text": "a\\N\tæ",
    "integer": "-9007199254740993",
    "decimal": "-0,0500",
    "boolean": "nej",
    "date": "1899-12-31",
    "timestamp": "2024-03-31 02:30:00.000001",
    "timestamptz": "2024-10-27T02:30:00+01:00",
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 256)
    monkeypatch.setattr(reading, "BATCH_ROWS", 4)
    monkeypatch.setattr(changes, "BATCHES_PER_PART", 1)


@pytest.mark.parametrize(("key", "place"), [(0, 40), (40, 41), (20, 50), (70, 50)])
def test_a_key_that_comes_again_after_it_was_written_has_one_new_version(register, key, place):
    register.layout(columns={"Id": {}, "Stamp": {}}, on_duplicate="last")
    register.load(units(*(f"{n};{'old' * 9}" for n in range(60)), header="Id;Stamp"))
    rows = [(n, "new" * 9) for n in (*range(45), 70, *range(45, 60))]
    rows.insert(place, (key, "newer"))
    delivery = units(*(f"{n};{stamp}" for n, stamp in rows), header="Id;Stamp")
    assert register.counts(delivery) == (1, 60, 0)
    query = 'SELECT "Id"::int, "Stamp" FROM register."Units" WHERE "Stamp" !~ \'old\' ORDER BY 1'
    assert register.project.sql(query) == sorted(dict(rows).items())


def test_rows_that_are_written_directly_equal_staged_ones(register, monkeypatch):
    columns = {"Id": {}, "Stamp": {}} | {kind: {"type": kind} for kind in FIELDS}
    register.layout(columns=columns)
    header, values = ";".join(columns), ";".join(FIELDS.values())
    register.load(units(*(f"{n};old;{values}" for n in range(30)), header=header))
    rows = dict.fromkeys(range(1, 32), f"new;{values}")
    rows |= {10: "new" + ";" * 7, 15: "new;;many" + ";" * 5, 20: "old" + ";" * 7}
    rows[25] = f"old;{values}"
    direct, write = [], changes.write_directly

    def noting(*arguments):
        for written in write(*arguments):
            direct.append(written.changed)
            yield written

    monkeypatch.setattr(changes, "write_directly", noting)
    delivery = units(*(f"{n};{row}" for n, row in rows.items()), header=header)
    (table,) = register.load(delivery)["tables"]
    counts = [table[name] for name in ("new", "changed", "closed", "unchanged", "unreliable")]
    assert counts == [2, 28, 1, 1, 1] and sum(direct) > 20
    query = 'SELECT t::text FROM (SELECT "Id", "Stamp", "Unreliable", {} FROM {}) t ORDER BY 1'
    query = query.format(", ".join(f'"{kind}"' for kind in FIELDS), 'register."Units_current"')
    stored = register.project.sql(query)
    assert register.dds("import", "undo", "register", "--yes").code == 0
    monkeypatch.setattr(changes, "find_marker", lambda *_: None)
    assert register.counts(delivery) == (2, 28, 1) and register.project.sql(query) == stored
