"""Whatever happens between deliveries, reading as of one's time gives exactly that delivery."""

import csv
import io
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.importers.delivery import reading
from dds_pipelines.importers.history.changes import FileMerge
from dds_pipelines.sources.archives import zip as zips
from dds_pipelines_tests.importers.conftest import zipped

PARTS = st.sampled_from(["", "a", "a|", "|a", "\\"])
SNAPSHOTS = st.dictionaries(
    st.tuples(st.sampled_from("123"), PARTS),
    st.tuples(st.sampled_from(["", "x", 'æ;"\ny']), st.sampled_from(["", "7", "many"])),
    min_size=1,
    max_size=8,
)
STEPS = st.fixed_dictionaries(
    {
        "rows": SNAPSHOTS,
        # How many rows of the snapshot before stay as they are.
        "kept": st.integers(0, 8),
        "name": st.sampled_from(["whole.zip", "transactional.zip"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "repeat": st.booleans(),
        "fault": st.sampled_from([None, None, "corrupt", "conflict", "connection", "death"]),
        "dies_at": st.integers(0, 4),
        "retried": st.booleans(),
    }
)
COLUMNS = {"A": {}, "B": {}, "Text": {}, "Size": {"type": "integer"}}
AS_DELIVERED = """"A", coalesce("B", ''), coalesce("Text", ''),
                  coalesce("Unreliable"->>'Size', "Size"::text, '')"""


class Death(BaseException):
    """Passes every handler for errors, so nothing is locked, archived or tidied."""


def delivery_of(rows, step):
    rows = [*rows, *rows[: step["repeat"]]]
    if step["fault"] == "conflict":
        rows.append((*rows[0][:2], "other", ""))
    text = io.StringIO()
    csv.writer(text, delimiter=";", quoting=step["quoting"]).writerows([COLUMNS, *rows])
    content = zipped({"units.csv": text.getvalue(), "twin.csv": text.getvalue()})
    return content[:-10] if step["fault"] == "corrupt" else content


@contextmanager
def dying(step):
    """Strikes after one of the writes: of a chunk, or of a table's missing rows."""
    writes = iter(range(step["dies_at"]))

    def mortal(method):
        def write(changes, *arguments):
            method(changes, *arguments)
            if next(writes, None) is None:
                if step["fault"] == "death":
                    raise Death
                changes.history.run("SELECT pg_terminate_backend(pg_backend_pid())")

        return write

    with pytest.MonkeyPatch.context() as patch:
        if step["fault"] in ("connection", "death"):
            patch.setattr(FileMerge, "write", mortal(FileMerge.write))
            patch.setattr(FileMerge, "close_missing", mortal(FileMerge.close_missing))
        yield


def attempt(register):
    """The delivery's timestamp, if it was imported."""
    try:
        return register.run().json["deliveries"][0]["valid_from"]
    except Death:
        return None
    finally:
        (register.inbox / "LOCKED").unlink(missing_ok=True)


@pytest.mark.services
@settings(max_examples=8)
@given(steps=st.lists(STEPS, min_size=3, max_size=7))
def test_reading_as_of_any_delivery_gives_exactly_that_delivery(register, monkeypatch, steps):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 32)
    monkeypatch.setattr(zips, "PIECE_BYTES", 100)
    monkeypatch.setattr(reading, "BATCH_ROWS", 3)
    register.project.sql("DROP SCHEMA IF EXISTS register CASCADE")
    file = {"key": ["A", "B"], "columns": COLUMNS}
    register.layout({"twin.csv": {"table": "Twin", "columns": COLUMNS}}, **file)
    register.properties("transaction.chunksize=2")
    imported, snapshot = {}, {}
    for step in steps:
        snapshot = step["rows"] | dict(list(snapshot.items())[: step["kept"]])
        rows = [(*key, *values) for key, values in snapshot.items()]
        register.deliver(delivery_of(rows, step), step["name"])
        with dying(step):
            stamp = attempt(register)
        if step["fault"] in ("corrupt", "conflict"):
            assert stamp is None
        elif stamp is None and (step["retried"] or not step["fault"]):
            stamp = attempt(register)
            assert step["fault"] and stamp
        if stamp:
            assert all(earlier < stamp for earlier in imported)
            imported[stamp] = sorted(rows)
        shutil.rmtree(register.inbox)
    for table in ("Units", "Twin") if imported else ():
        for stamp, rows in imported.items():
            query = f'SELECT {AS_DELIVERED} FROM register."{table}_as_of"(%s)'
            assert sorted(register.project.sql(query, [stamp])) == rows
        assert not register.project.sql(f"""
            SELECT 1 FROM register."{table}" a JOIN register."{table}" b USING ("UniqueCurrentKey")
            WHERE a."ValidFrom" >= a."ValidTo" OR a.ctid <> b.ctid
              AND a."ValidFrom" < b."ValidTo" AND b."ValidFrom" < a."ValidTo" """)
