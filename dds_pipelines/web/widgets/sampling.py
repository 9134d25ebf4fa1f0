"""Boils a preview's values down to what a page can show, in memory that does not grow."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dds_pipelines.core.calendars import Window, microseconds

# About one per pixel of the chart.
SLOTS = 1000
TABLE_ROWS = 500


@dataclass
class SeriesSummary:
    """A summary of one series. Each slot of time keeps its extremes, so that no peak is lost."""

    count: int = 0
    low: NDArray[np.float64] = field(default_factory=lambda: np.full(SLOTS, np.inf))
    high: NDArray[np.float64] = field(default_factory=lambda: np.full(SLOTS, -np.inf))
    # The first values as they would be exported, by their time in microseconds.
    head: list[tuple[int, str | None]] = field(default_factory=list)

    @property
    def filled(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.isfinite(self.low))

    def add(self, batch: pa.RecordBatch, window: Window) -> None:
        times, texts = batch["timestamp"].cast(pa.int64()), batch["value"]
        self.count += len(batch)
        room = TABLE_ROWS - len(self.head)
        self.head += zip(times[:room].to_pylist(), texts[:room].to_pylist(), strict=True)
        is_number = pc.match_substring_regex(texts, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
        values = texts.filter(is_number).cast(pa.float64()).to_numpy()
        start, end = map(microseconds, window)
        shares = (times.filter(is_number).to_numpy() - start) / (end - start)
        drawable = np.abs(values) < 1e300
        slots = np.minimum((shares[drawable] * SLOTS).astype(np.intp), SLOTS - 1)
        np.minimum.at(self.low, slots, values[drawable])
        np.maximum.at(self.high, slots, values[drawable])


def sample(
    batches: Iterable[pa.RecordBatch], wanted: Iterable[int], window: Window
) -> list[SeriesSummary]:
    """Summarise each series whose number is `wanted`. Its values must come in time order."""
    samples = {number: SeriesSummary() for number in wanted}
    for batch in batches:
        for number in set(pc.unique(batch["series"]).to_pylist()) & samples.keys():
            samples[number].add(batch.filter(pc.equal(batch["series"], number)), window)
    return list(samples.values())


def first_rows(samples: list[SeriesSummary]) -> list[tuple[int, list[str]]]:
    """The earliest times, each with one cell per series. Values of the same time share a cell."""
    rows: dict[int, list[list[str]]] = defaultdict(lambda: [[] for _ in samples])
    for column, one in enumerate(samples):
        for time, text in one.head:
            rows[time][column].append(text or "")
    # Past the end of a head that was cut, a blank cell would claim that a value is missing.
    horizon = min((one.head[-1][0] for one in samples if one.count > TABLE_ROWS), default=2**63)
    times = [time for time in sorted(rows)[:TABLE_ROWS] if time <= horizon]
    return [(time, [" | ".join(cell) for cell in rows[time]]) for time in times]


def is_cut(samples: list[SeriesSummary]) -> bool:
    """Whether `first_rows` leaves times out. Series at different times add up."""
    times = {time for one in samples for time, _ in one.head}
    return len(times) > TABLE_ROWS or any(one.count > TABLE_ROWS for one in samples)
