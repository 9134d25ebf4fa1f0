"""Dated deliveries in any order, with undos, against a model that keeps every snapshot whole.

MODEL_SEEDS plays more histories than usual.
"""

import os
import random
from datetime import UTC, datetime
from itertools import groupby

import pytest

from dds_pipelines.importers.delivery import reading
from dds_pipelines.importers.history import changes
from dds_pipelines.importers.history.diff import TICK
from dds_pipelines_tests.importers.conftest import OPEN, units

DAYS = [datetime(2024, 1, day, tzinfo=UTC) for day in range(1, 7)]
# `?` does not parse, and so is never skipped by its fingerprint.
VALUES = [("a", "2020-01-01"), ("b", "2020-01-01"), ("a", "?"), ("", "")]
FIELDS = """"Id", coalesce("Name", ''), coalesce("Unreliable"->>'Since', "Since"::text, '')"""


def versions_of(snapshots):
    """One version for each stretch of snapshots in which a key has the same values."""
    days = sorted(snapshots)
    ends = dict(zip(days, [*days[1:], OPEN], strict=False))
    found = []
    for key in {key for rows in snapshots.values() for key in rows}:
        for values, stretch in groupby(days, lambda day, key=key: snapshots[day].get(key)):
            stretch = list(stretch)
            found += [(key, *values, stretch[0], ends[stretch[-1]])] if values else []
    return sorted(found)


def as_of(snapshots, time):
    return snapshots.get(max((day for day in snapshots if day <= time), default=None), {})


def differences(old, new):
    kinds = {key: "changed" for key in old.keys() & new.keys() if old[key] != new[key]}
    return (
        kinds
        | dict.fromkeys(new.keys() - old, "added")
        | dict.fromkeys(old.keys() - new, "removed")
    )


def check(register, snapshots, chance):
    sql = register.project.sql
    stored = sql(f'SELECT {FIELDS}, "ValidFrom", "ValidTo" FROM register."Units"')
    assert sorted(stored) == versions_of(snapshots)
    answers = sql(f'SELECT day, {FIELDS} FROM unnest(%s) day, register."Units_as_of"(day)', [DAYS])
    rows = [(day, key, *v) for day in DAYS for key, v in as_of(snapshots, day).items()]
    assert sorted(answers) == sorted(rows)
    since, until = sorted(chance.sample(DAYS, 2))
    query = 'SELECT "UniqueCurrentKey", change FROM register."Units_changes"(%s, %s)'
    expected = differences(*(as_of(snapshots, time - TICK) for time in (since, until)))
    assert dict(sql(query, [since, until])) == expected
    counts = sql("""SELECT valid_from, added, changed, removed FROM dds.deliveries
                    WHERE replaced_at IS NULL AND undone_at IS NULL ORDER BY 1""")
    assert [day for day, *_ in counts] == sorted(snapshots)
    for before, (day, *numbers) in zip([None, *sorted(snapshots)], counts, strict=False):
        kinds = list(differences(snapshots.get(before, {}), snapshots[day]).values())
        assert numbers == [kinds.count(kind) for kind in ("added", "changed", "removed")]


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", "2"))))
def test_any_order_of_deliveries_and_undos_gives_the_models_history(register, monkeypatch, seed):
    # So small that a delivery is written in several parts while it is read.
    monkeypatch.setattr(reading, "BLOCK_BYTES", 64)
    monkeypatch.setattr(reading, "BATCH_ROWS", 4)
    monkeypatch.setattr(changes, "BATCHES_PER_PART", 2)
    register.layout(top={"timezone": "UTC", "stop_on_unparseable": False})
    register.properties("transaction.chunksize=7")
    chance, snapshots, undoable = random.Random(seed), {}, []
    for step in range(14):
        if undoable and chance.random() < 0.3:
            assert register.dds("import", "undo", "register", "--yes").code == 0
            snapshots, everything = undoable.pop()
            # ModifiedDate too is as it was.
            assert register.everything().get("Units") == everything.get("Units", [])
        else:
            day = chance.choice(DAYS)
            rows = {str(key): chance.choice(VALUES) for key in range(40) if chance.random() < 0.8}
            rows |= {k: v for k, v in as_of(snapshots, day).items() if chance.random() < 0.3}
            if chance.random() < 0.4:
                # One column changes in most rows, and the delivery is the latest.
                day = min((d for d in DAYS if all(d > other for other in snapshots)), default=day)
                rows |= as_of(snapshots, day)
                rows |= {k: (f"{step}", v[1]) for k, v in rows.items() if chance.random() < 0.85}
                rows = {k: v for k, v in rows.items() if chance.random() < 0.9}
            lines = [";".join((key, *values)) for key, values in rows.items()]
            lines += [chance.choice(lines)] * (chance.random() < 0.2)
            name = chance.choice(["units.csv", "units.csv", "transactional.csv"])
            undoable.append((snapshots, register.everything()))
            result = register.run(
                register.project.write(name, units(*lines)), "--valid-from", day.date()
            )
            assert result.code == 0, result.err
            snapshots = snapshots | {day: rows}
        check(register, snapshots, chance)
