"""The fast path against plain Python, with piles and tiles so small that every seam is crossed."""

import csv
import io
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import groupby
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dds_pipelines.core.calendars import Window, microseconds, moment_at
from dds_pipelines.exports.calculation.plan import plan_export
from dds_pipelines.exports.formats import csv_layouts, layouts
from dds_pipelines.exports.formats.timestamps import Stamps
from dds_pipelines.exports.preview import Preview
from dds_pipelines.exports.series import external_sort, extraction
from dds_pipelines.exports.series.clocks import Clock
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.exports.sources.readers import Sources
from dds_pipelines.exports.sources.request import Unwatched
from dds_pipelines_tests.exports.conftest import VIENNA, at

START, QUARTER = at("2024-10-27T01:00"), timedelta(minutes=15)
WINDOWS = [Window(START + n * 4 * QUARTER, START + (n + 1) * 4 * QUARTER) for n in range(3)]
readings = st.tuples(
    st.integers(0, 2),
    st.integers(-2, 38).map(lambda n: START + timedelta(minutes=5 * n)),
    st.sampled_from(["", "1", "-2.50", "1e+20"]),
)


@pytest.mark.services
@pytest.mark.parametrize("layout", ["long", "wide"])
@settings(max_examples=60)
@given(st.lists(st.lists(readings, min_size=1, max_size=25), max_size=6))
def test_any_arrival_order_gives_the_sorted_file_and_true_counts(
    setup, monkeypatch, layout, batches
):
    for module, name, size in (
        (external_sort, "PILE_ROWS", 9),
        (external_sort, "MARK_EVERY", 2),
        (extraction, "TILE_ROWS", 6),
        (layouts, "MOST_CELLS_AT_ONCE", 8),
        (csv_layouts, "MOST_STAMPS_KEPT", 6),
    ):
        monkeypatch.setattr(module, name, size)
    varieties = {"0": {"interval": "15min"}, "1": {}, "2": {"interval": "30min"}}
    setup.csv("", points={"A": {"varieties": varieties}})
    setup.target(csv={"layout": layout})
    job = setup.loaded()
    found = extraction.Extraction(
        job, plan_export(Sources(job.loader), job.blocks), WINDOWS, VIENNA
    )
    for batch in batches:
        series, times, values = zip(*batch, strict=True)
        stamps = np.array(list(map(microseconds, times)))
        found.sort.add(Readings(np.array(series, np.int32), stamps, pa.array(values)))
    found.sort.flush()
    for index, window in enumerate(WINDOWS):
        rows = [row for batch in batches for row in batch if window.start <= row[1] < window.end]
        arrived, rows = len(rows), one_per_time(sorted(rows, key=lambda row: row[:2]))
        preview = Preview(found, index, Unwatched())
        preview.write_csv(text := io.BytesIO())
        written = list(csv.reader(io.StringIO(text.getvalue().decode())))[1:]
        assert written == (as_long if layout == "long" else as_wide)(rows)
        assert counts(rows, arrived, window).items() <= preview.counts.items()
    found.close()


def one_per_time(rows):
    """Series 1 has no interval, and keeps all its rows."""
    kept = []
    for (series, _), group in groupby(rows, lambda row: row[:2]):
        same = list(group)
        kept += same if series == 1 else ([row for row in same if row[2]] or same)[-1:]
    return kept


def spelt(time):
    return time.astimezone(VIENNA).isoformat()


def as_long(rows):
    return [["A", str(series), spelt(time), value] for series, time, value in rows]


def as_wide(rows):
    table, seen = {}, Counter()
    for series, time, value in rows:
        table.setdefault((time, seen[series, time]), [spelt(time), "", "", ""])[series + 1] = value
        seen[series, time] += 1
    return [table[key] for key in sorted(table)]


def counts(rows, arrived, window):
    missing = gaps = 0
    for series, length in ((0, QUARTER), (2, 2 * QUARTER)):
        filled = {(t - window.start) // length for s, t, value in rows if s == series and value}
        slots = [slot in filled for slot in range(4 * QUARTER // length)]
        missing += slots.count(False)
        gaps += sum(not is_filled for is_filled, _ in groupby(slots))
    duplicates = arrived - len({row[:2] for row in rows})
    return {
        "rows": len(rows),
        "expected": 6,
        "missing": missing,
        "gaps": gaps,
        "duplicates": duplicates,
    }


@given(
    st.sampled_from(["Europe/Vienna", "America/St_Johns", "Europe/Amsterdam", "UTC"]),
    st.lists(st.datetimes(datetime(1925, 1, 1), datetime(2045, 1, 1)), min_size=1, max_size=20),
    st.sampled_from([None, "%d.%m.%Y %I:%M %p", "%f%%%j %z week %V", "%H%z%Y"]),
)
def test_timestamps_are_spelt_as_python_spells_them(zone, moments, pattern):
    zone, times = ZoneInfo(zone), np.array([microseconds(m.replace(tzinfo=UTC)) for m in moments])
    clock = Clock(zone, Window(moment_at(times.min()), moment_at(times.max())))
    local = [moment_at(time).astimezone(zone) for time in times]
    expected = [moment.strftime(pattern) if pattern else moment.isoformat() for moment in local]
    assert Stamps(pattern, clock).format(times).to_pylist() == expected


def test_daily_values_follow_the_clock_over_its_changes(setup):
    days = [f"2024-10-{day},1\n" for day in (25, 26, 27, 29)]
    setup.csv("time,load\n" + "".join(days), interval="1d")
    manifest = setup.export("--from", "2024-10-25", "--to", "2024-10-30").manifest
    assert (manifest["counts"]["expected"], manifest["counts"]["missing"]) == (5, 1)
    assert [gap["from"] for gap in manifest["gaps"]] == ["2024-10-28T00:00:00+01:00"]
