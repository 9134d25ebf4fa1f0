import io
import re
import zipfile
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.calendars import Window, microseconds
from dds_pipelines.web.widgets.chart import HEIGHT, TOP, Line, draw
from dds_pipelines.web.widgets.sampling import TABLE_ROWS, SeriesSummary, first_rows, sample
from dds_pipelines_tests.web.conftest import problems_on
from dds_pipelines_tests.web.plant import AUTHOR, DAY, JOB, STRANGER

PREVIEW = "/dds/jobs/daily/preview"
START, MINUTE = datetime(2024, 5, 1, tzinfo=UTC), timedelta(minutes=1)


def sampled(*series, minutes=2000):
    """Each series is a dict of texts by minute."""
    window = Window(START, START + minutes * MINUTE)
    rows = [(n, START + at * MINUTE, v) for n, one in enumerate(series) for at, v in one.items()]
    types = (pa.int32(), pa.timestamp("us", "UTC"), pa.string())
    columns = [pa.array([row[i] for row in rows], kind) for i, kind in enumerate(types)]
    batch = pa.record_batch(columns, ["series", "timestamp", "value"])
    return sample([batch[:3], batch[3:]], range(len(series)), window), window


def test_a_draft_is_previewed_in_any_zone_and_nothing_is_stored(web, plant):
    plant.write("config/exports/daily.yaml", JOB.replace("active: true", "draft: true"))
    browser, asked = web.user(STRANGER), DAY | {"zone": "America/New_York"}
    page = browser.get(PREVIEW, params=asked).text
    assert "48 values in 2 series" in page and page.count("<svg") == 2
    assert re.search(r"2024-05-01T00:00-04:00</td><td[^>]*>4.50</td><td[^>]*>104<", page)
    archive = browser.get(f"{PREVIEW}/download", params=asked)
    data = zipfile.ZipFile(io.BytesIO(archive.content)).read("data.csv")
    assert b"river,level,2024-05-01T00:00:00-04:00,4.50" in data
    assert browser.get(f"{PREVIEW}/download", params=asked | {"format": "csv"}).content == data
    assert plant.sql("SELECT * FROM dds.runs") == []
    assert not [path for path in (plant.root / "var").rglob("*") if path.is_file()]


def test_the_default_range_is_two_weeks(web, plant):
    page = web.user(AUTHOR).get(PREVIEW).text
    start, end = map(datetime.fromisoformat, re.findall('datetime-local" value="(.*?)"', page))
    assert end - start == timedelta(days=14)
    assert datetime.now(UTC) - end.replace(tzinfo=UTC) < timedelta(minutes=61)
    assert "no values in this range" in page


def test_a_preview_stays_within_the_users_clearance(web, plant):
    for url in ("/dds/jobs/secret/preview", "/dds/jobs/secret/preview/download"):
        assert web.user(AUTHOR).get(url, params=DAY).status_code == 403
        assert web.user(STRANGER, clearance="confidential").get(url, params=DAY).status_code == 200


def test_a_bad_range_or_zone_is_marked(web, plant):
    def problems(**asked):
        return problems_on(web.user(AUTHOR).get(PREVIEW, params=DAY | asked))

    assert "Europe/Vienna" in problems(zone="Europe/Viena")["zone"]
    assert "clock change" in problems(zone="Europe/Vienna", to="2024-10-27T02:30")["to"]
    assert "is empty" in problems(to="2020-01-01")["to"]


@given(st.dictionaries(st.integers(0, 1999), st.floats(-1e200, 1e200), min_size=1))
def test_the_chart_keeps_every_extreme_inside_its_frame(values):
    [one], window = sampled({at: repr(values[at]) for at in sorted(values)})
    assert (one.low.min(), one.high.max()) == (min(values.values()), max(values.values()))
    chart = draw("", [Line("", one, None)], window, ZoneInfo("UTC"))
    heights = map(float, re.findall(r"[ V]([-\d.]+)", chart.paths[0][1]))
    assert all(TOP <= height <= TOP + HEIGHT for height in heights)
    assert len({label for _, label in chart.value_marks}) == len(chart.value_marks)


def test_a_gap_in_the_values_is_a_gap_in_the_line():
    values = dict.fromkeys(range(0, 2000, 15), "1") | {900: None, 1500: "NaN"}
    [one], window = sampled(values)
    chart = draw("", [Line("", one, 15 * MINUTE)], window, ZoneInfo("UTC"))
    assert chart.paths[0][1].count("M") == 3


def test_the_table_shows_no_blank_where_a_value_was_merely_cut_off():
    samples, _ = sampled(dict.fromkeys(range(1000), "1"), {0: "2", 900: "3"})
    rows = first_rows(samples)
    assert rows[0] == (microseconds(START), ["1", "2"])
    assert len(rows) == TABLE_ROWS and all(cells[0] == "1" for _, cells in rows)


@pytest.mark.parametrize("level", [123_456_789, 1.2345e15, 1.2345e-9])
def test_the_marks_of_an_axis_can_be_told_apart(level):
    values = SeriesSummary()
    values.low[0], values.high[0] = level, level * 1.0000001
    day = Window(datetime(2024, 5, 1, tzinfo=UTC), datetime(2024, 5, 2, tzinfo=UTC))
    labels = [label for _, label in draw("", [Line("", values, None)], day, UTC).value_marks]
    assert len(set(labels)) == len(labels) > 2
