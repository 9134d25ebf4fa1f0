"""One value per time, whatever the source, the target and the clock."""

import csv
import io
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import chain
from zoneinfo import ZoneInfo

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.core.calendars import Window
from dds_pipelines.exports.preview import preview_export
from dds_pipelines.exports.series import external_sort, extraction
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.exports.conftest import COLUMNS

SPRING = ("--from", "2024-03-31", "--to", "2024-04-01")
AUTUMN = ("--from", "2024-10-27", "--to", "2024-10-28")
HOUR = timedelta(hours=1)
CHANGES = [
    (ZoneInfo("Europe/Vienna"), datetime(2024, 10, 27, 1, tzinfo=UTC)),
    (ZoneInfo("Europe/Vienna"), datetime(2024, 3, 31, 1, tzinfo=UTC)),
    (ZoneInfo("America/Sao_Paulo"), datetime(2018, 2, 18, 2, tzinfo=UTC)),
    (ZoneInfo("America/Sao_Paulo"), datetime(2018, 11, 4, 3, tzinfo=UTC)),
]


def download(project, name, modified, rows):
    path = project.write(f"data/{name}.csv", "time,load\n" + "".join(f"{row}\n" for row in rows))
    os.utime(path, (modified, modified))


def exported(setup, target, *arguments):
    """The run's result, and the values of A/load in time order."""
    if target == "database":
        setup.target(kind="database", schema="exports")
        (run,) = setup.run(*arguments).json["runs"]
        query = "SELECT coalesce(value::text, '') FROM exports.export_values ORDER BY timestamp"
        return run, [value for (value,) in setup.project.sql(query)]
    setup.target(csv={"layout": target})
    export = setup.export(*arguments)
    run = export.manifest["counts"] | {"warnings": export.manifest["warnings"]}
    return run, [line.split(",")[-1] for line in export.lines]


@pytest.mark.parametrize("target", ["long", "wide", "database"])
def test_overlapping_downloads_give_each_value_once(setup, project, target):
    setup.csv("time,load\n", interval="1h")
    hours = [f"2024-05-01 0{hour}:00" for hour in range(4)]
    download(project, "z", 1000, map("{},{}".format, hours, ["1.5", "7", "", "4"]))
    download(project, "a", 2000, map("{},{}".format, hours, ["1.50", "2", "2.5", ""]))
    run, values = exported(setup, target, "--from", "2024-05-01", "--to", "2024-05-01T04:00")
    assert values == ["1.50", "2", "2.5", "4"]
    assert (run["rows"], run["duplicates"], run["conflicts"], run["missing"]) == (4, 4, 1, 0)
    (warning,) = run["warnings"]
    assert "1 value: data/z.csv, line 3 (2024-05-01T01:00+02:00)" in warning


@pytest.mark.parametrize(("target", "values"), [("long", ["1", "2", ""]), ("database", ["2"])])
def test_a_series_without_an_interval_keeps_all_rows_where_it_can(setup, target, values):
    setup.csv("time,load\n2024-05-01 10:00,1\n2024-05-01 10:00,2\n2024-05-01 10:00,\n")
    run, found = exported(setup, target)
    assert (found, run["duplicates"], len(run["warnings"])) == (values, 2, 1)


@pytest.mark.parametrize("kind", ["file", "postgres"])
def test_a_time_that_the_clock_skips_does_not_replace_the_real_one(setup, kind):
    rows = [(1, "2024-03-31 03:00", 5), (1, "2024-03-31 02:00", 0)]
    if kind == "file":
        setup.csv("time,load\n" + "".join(f"{t},{v}\n" for _, t, v in rows), interval="1h")
    else:
        setup.postgres(*rows, time="timestamp", timezone="Europe/Vienna", interval="1h")
    run, values = exported(setup, "database", *SPRING)
    assert (values, run["skipped_local_times"], run["conflicts"]) == (["5"], 1, 1)
    assert any("a certain time beats a skipped" in warning for warning in run["warnings"])


def test_a_file_with_one_of_the_repeated_hours_does_not_replace_one_with_both(setup, project):
    setup.csv("time,load\n", interval="1h")
    both = ["01:00,1", "02:00,2", "02:00,3", "03:00,4"]
    download(project, "both", 1000, [f"2024-10-27 {row}" for row in both])
    download(project, "one", 2000, [f"2024-10-27 {row}" for row in both[:1] + both[2:]])
    assert setup.export(*AUTUMN).values == list("1234")


def test_files_of_one_hour_each_follow_each_other_through_the_repeated_hour(setup, project):
    setup.csv("time,load\n", interval="30min")
    download(project, "1", 2000, ["2024-10-27 02:00,1", "2024-10-27 02:30,2"])
    download(project, "2", 1000, ["2024-10-27 02:00,3", "2024-10-27 02:30,4"])
    assert setup.export(*AUTUMN).values == list("1234")


def test_a_short_window_reads_the_repeated_hour_as_a_long_one_does(setup):
    rows = ["01:45,0", "02:15,1", "02:30,2", "02:00,3", "02:15,4", "03:00,5"]
    setup.csv("time,load\n" + "".join(f"2024-10-27 {row}\n" for row in rows))
    first = setup.export("--from", "2024-10-27T02:00+02:00", "--to", "2024-10-27T02:15+02:00")
    assert first.values == []


def test_nan_neither_wins_nor_fills_a_slot(setup):
    rows = [("10:00", "2.5"), ("10:00", "NaN"), ("11:00", "NaN")]
    setup.postgres(*((1, f"2024-05-01 {time}Z", value) for time, value in rows), interval="1h")
    export = setup.export()
    assert (export.values, export.manifest["counts"]["delivered"]) == (["2.5", "NaN"], 1)


def test_postgres_gives_a_conflict_to_the_later_row_whatever_its_plan(setup, project):
    setup.postgres(interval="15min")
    project.sql("""
        ALTER TABLE readings SET (autovacuum_enabled = false);
        INSERT INTO readings SELECT 1, '2020-01-01', 0 FROM generate_series(1, 5000);
        ANALYZE readings;
        INSERT INTO readings SELECT series, '2024-05-01 00:00+02'::timestamptz
            + slot * interval '15 min', delivery
        FROM generate_series(1, 3) delivery, generate_series(0, 95) slot,
            generate_series(1, 2) series ORDER BY delivery, slot, series""")
    assert setup.export().values == ["3"] * 192


@dataclass(frozen=True)
class Case:
    zone: ZoneInfo
    step: timedelta
    # `end` names the moment, and `clock end` adds the interval to the start's clock reading.
    marks: str
    has_offsets: bool
    # The oldest first. Each has its rows of start, point and value in the order of writing.
    downloads: list
    names: list
    window: Window

    def stamp(self, start, has_offsets):
        clock = start.astimezone(self.zone)
        if self.marks == "end":
            clock = (start + self.step).astimezone(self.zone)
        elif self.marks == "clock end":
            fixed = datetime.fromisoformat(clock.isoformat())
            clock = fixed + self.step
        return clock.isoformat() if has_offsets else clock.replace(tzinfo=None).isoformat()

    def rows(self, rows, has_offsets=True):
        return [(point, self.stamp(start, has_offsets), value) for start, point, value in rows]

    def model(self):
        """The value of each point and time, and the counts."""
        offered = {}
        for start, point, value in chain(*self.downloads):
            if self.window.start <= start < self.window.end:
                offered.setdefault((point, start), []).append(value)
        kept = {key: ([v for v in values if v] or [None])[-1] for key, values in offered.items()}
        conflicts = sum(
            Decimal(v) != Decimal(kept[key]) for key in offered for v in offered[key] if v
        )
        return kept, {
            "rows": len(kept),
            "duplicates": sum(map(len, offered.values())) - len(kept),
            "conflicts": conflicts,
            "delivered": sum(map(bool, kept.values())),
            "skipped_local_times": 0,
            "unsure_local_times": 0,
        }


@st.composite
def cases(draw):
    zone, change = draw(st.sampled_from(CHANGES))
    step = timedelta(minutes=draw(st.sampled_from([15, 30, 60])))
    starts = [change + n * step for n in range(-3 * HOUR // step, 3 * HOUR // step)]
    values = st.sampled_from([None, "2.5", "2.50", "-7", "0"])
    downloads = []
    for _ in range(draw(st.integers(1, 3))):
        # It begins before the change or ends after it, and its other end may lie anywhere.
        cut = draw(st.integers(0, len(starts) - 1))
        chosen = draw(st.sampled_from([starts[: cut + 1], starts[cut:], starts]))
        rows = [(start, point, draw(values)) for start in chosen for point in "AB"]
        downloads.append(rows[::-1] if draw(st.booleans()) else rows)
    edges = st.lists(st.sampled_from(starts), min_size=2, max_size=2, unique=True)
    window = draw(st.just([starts[0], starts[-1] + step]) | edges.map(sorted))
    marks = draw(st.sampled_from(["start", "end", "clock end"]))
    names = draw(st.permutations("abc"))
    return Case(zone, step, marks, draw(st.booleans()), downloads, names, Window(*window))


def store_files(setup, case, ending, settings):
    shutil.rmtree(folder := setup.project.root / "in", ignore_errors=True)
    folder.mkdir()
    for age, (name, rows) in enumerate(zip(case.names, case.downloads, strict=False)):
        path, table = folder / f"{name}.{ending}", case.rows(rows, case.has_offsets)
        header = ("site", "time", "load")
        if ending == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([header, *table])
        elif ending == "parquet":
            columns = [pa.array(cells, pa.string()) for cells in zip(*table, strict=True)]
            pq.write_table(pa.table(columns, header), path)
        else:
            book = openpyxl.Workbook()
            for row in (header, *table):
                book.active.append(row)
            book.save(path)
        os.utime(path, (1000 + age, 1000 + age))
    columns = {"time_column": "time", "point_column": "site", "value_column": "load"}
    setup.source(kind="file", path="in/*", timezone=case.zone.key, **columns, **settings)


def store_rows(setup, case, kind, settings):
    rows = [row for rows in case.downloads for row in case.rows(rows)]
    tables = """DROP TABLE IF EXISTS readings;
        CREATE TABLE readings (series_id text, ts timestamptz, value {})"""
    if kind == "sqlite":
        url = "sqlite:///plant.db"
        with closing(sqlite3.connect(setup.project.root / "plant.db")) as database, database:
            database.executescript(tables.format("text"))
            database.executemany("INSERT INTO readings VALUES (?, ?, ?)", rows)
    else:
        url = "${DDS_DATABASE_URL}"
        with connect(setup.project.url) as database:
            database.execute(tables.format("numeric"))
            database.cursor().executemany("INSERT INTO readings VALUES (%s, %s, %s)", rows)
    query = """SELECT p AS series, p AS point, 'load' AS variety
        FROM (SELECT 'A' AS p UNION SELECT 'B') AS points"""
    values = {"table": "readings", **COLUMNS}
    setup.source(kind="sql", url=url, values=values, catalog={"query": query}, **settings)


def cells_of(text, layout):
    rows = list(csv.reader(io.StringIO(text)))[1:]
    if layout == "wide":
        rows = [(p, "", time, v) for time, *cells in rows for p, v in zip("AB", cells, strict=True)]
    return sorted((p, datetime.fromisoformat(time), v or None) for p, _, time, v in rows)


@pytest.mark.services
@pytest.mark.parametrize(
    ("kind", "examples"),
    [("csv", 120), ("parquet", 10), ("xlsx", 10), ("sqlite", 20), ("postgres", 20)],
)
def test_downloads_over_a_clock_change_agree_with_a_plain_model(setup, monkeypatch, kind, examples):
    monkeypatch.setattr(external_sort, "PILE_ROWS", 9)
    monkeypatch.setattr(external_sort, "MARK_EVERY", 4)
    monkeypatch.setattr(extraction, "TILE_ROWS", 12)

    @settings(max_examples=examples)
    @given(cases(), st.sampled_from(["long", "wide"]))
    def check(case, layout):
        source = {"interval": f"{case.step.seconds}s", "timestamp_marks": case.marks.split()[-1]}
        (store_rows if kind in ("sqlite", "postgres") else store_files)(setup, case, kind, source)
        setup.target(csv={"layout": layout})
        with preview_export(setup.loaded(), case.window, case.zone) as found:
            found.write_csv(text := io.BytesIO())
        kept, counts = case.model()
        assert cells_of(text.getvalue().decode(), layout) == sorted(
            (*key, value) for key, value in kept.items()
        )
        assert {name: found.counts[name] for name in counts} == counts

    check()
