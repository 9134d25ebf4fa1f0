from datetime import timedelta

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.calendars import EPOCH, Window
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.exports.schedule.watchlist import next_check
from dds_pipelines.exports.series.census import Census
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.exports.sources.catalog import Series

SERIES = [Series("s", str(n), "v", "", Confidentiality.PUBLIC, None, {}, {}) for n in range(30)]
LENGTH = 1001
keys = st.sets(st.tuples(st.integers(0, 29), st.integers(0, LENGTH - 1)), min_size=1, max_size=60)


def census(values):
    found = Census(SERIES, Window(EPOCH, EPOCH + timedelta(microseconds=LENGTH)))
    series, times = np.array(sorted(values)).T
    found.add(Readings(series, times, pa.array(["1"] * len(times))))
    return found


@given(keys, keys)
def test_a_change_is_never_overstated_and_is_exact_in_one_direction(before, after):
    earlier = census(before).cells.tolist()
    gained, lost = census(after).since(earlier)
    assert lost <= len(before - after) and gained - lost == len(after) - len(before)
    assert census(before | after).since(earlier) == (len(after - before), 0)


def test_checks_for_late_data_thin_out_to_about_one_an_hour():
    checks = [since := EPOCH + timedelta(days=20_000, seconds=77)]
    while checks[-1] < since + timedelta(days=7):
        checks.append(next_check(since, checks[-1]))
    pauses = np.diff(checks)
    assert pauses[0] <= timedelta(minutes=1) and max(pauses) == timedelta(minutes=64)
    assert len(checks) < 180
