"""Random series around clock changes, against pandas on Python's decimals."""

import random
from datetime import time
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import pytest

from dds_pipelines.core.calendars import Calendar
from dds_pipelines.exports import preview_export
from dds_pipelines.exports.calculation import calculator
from dds_pipelines.exports.series import external_sort

CHANGES = [
    ("Europe/Vienna", "2024-10-27"),
    ("Europe/Vienna", "2024-03-31"),
    ("America/New_York", "2024-11-03"),
    ("America/Santiago", "2024-09-08"),
    ("Asia/Kolkata", "2024-12-31"),
]
FUNCTIONS = ["sum", "mean", "min", "max", "last", "difference"]
PERIODS = {"1h": "daily", "6h": "daily", "1d": "daily", "1w": "weekly", "1mo": "monthly"}


def bucket_keys(times, interval, day_start):
    clock = times.tz_localize(None) - pd.Timedelta(hours=day_start)
    if interval == "1h":
        return times - pd.to_timedelta(times.minute, unit="min")
    return clock.floor("6h") if interval == "6h" else clock.to_period(interval[1].upper())


def model(frame, interval, function, day_start):
    """The frame has a row for every slot, and None where a value is missing."""
    results = {}
    for _, group in frame.reset_index(drop=True).groupby(
        bucket_keys(frame.index, interval, day_start)
    ):
        for name, values in group.items():
            if function == "difference":
                values = frame[name].iloc[group.index[0] : group.index[-1] + 2]
                if values.iloc[[0, -1]].notna().all() and values.dropna().is_monotonic_increasing:
                    results[name, frame.index[group.index[0]]] = values.iloc[-1] - values.iloc[0]
            elif values.notna().all():
                of = {"sum": sum, "min": min, "max": max, "last": lambda v: v[-1]}
                of["mean"] = lambda v: sum(v) / len(v)
                results[name, frame.index[group.index[0]]] = of[function](list(values))
    return results


def added(results):
    pairs = ((t, v, results.get(("B", t))) for (name, t), v in results.items() if name == "A")
    return {("site", moment): a + b for moment, a, b in pairs if b is not None}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_resampling_agrees_with_pandas_over_clock_changes(setup, monkeypatch, function):
    monkeypatch.setattr(external_sort, "MARK_EVERY", 4)
    monkeypatch.setattr(external_sort, "PILE_ROWS", 150)
    compared = 0
    for seed in range(10):
        dice = random.Random(f"{function}{seed}")
        (zone, day), interval = CHANGES[seed % 5], list(PERIODS)[(seed + seed // 5 * 2) % 5]
        day_start, marks = dice.choice([0, 6]), dice.choice(["start", "end"])
        step = pd.Timedelta("15min" if PERIODS[interval] == "daily" else "1h")
        monkeypatch.setattr(calculator, "_TILE_ROWS", dice.choice([50, 170, 100_000]))
        factor, is_summed = dice.choice([None, Decimal("-0.25")]), dice.random() < 0.3
        setup.job(timezone=zone, period=PERIODS[interval], day_start=f"{day_start:02}:00")
        setup.target(csv={"layout": dice.choice(["long", "wide"])})
        setup.block(
            resample={"interval": interval, "function": function},
            **{"factor": factor} if factor else {},
            **{"sum_as": "site/load"} if is_summed else {},
        )
        calendar = Calendar(PERIODS[interval], ZoneInfo(zone), time(day_start))
        window = calendar.containing(pd.Timestamp(f"{day} 04:00", tz=zone).to_pydatetime())
        times = pd.date_range(window.start - 8 * step, window.end + 8 * step, freq=step)
        frame = pd.DataFrame(index=times.tz_convert(zone))
        for name in "AB":
            values = [Decimal(dice.randint(-3, 9999)).scaleb(-dice.randint(0, 3)) for _ in times]
            frame[name] = (
                pd.Series(values, frame.index).cumsum() if function == "difference" else values
            )
        for _ in range(holes := dice.choice([0, 0, 3])):
            frame.iloc[dice.randrange(len(frame)), dice.randrange(2)] = dice.choice(
                [None, Decimal(1)]
            )
        shift = step if marks == "end" and function != "difference" else 0 * step
        lines = [
            f"{(moment + shift).isoformat()},{name},{'' if value is None else value}"
            for name in frame
            for moment, value in frame[name].items()
        ]
        dice.shuffle(lines)
        setup.csv(
            "\n".join(["time,point,load", *lines, ""]),
            **{"points": {}, "point_column": "point", "value_column": "load", "decimal": "."},
            **{"interval": f"{step.seconds}s", "timestamp_marks": marks, "timezone": zone},
        )

        if factor and function != "difference":
            frame, factor = frame.map(lambda v, by=factor: None if v is None else v * by), None
        if is_summed and function in ("min", "max"):
            total = [None if None in row else sum(row) for row in frame.itertuples(index=False)]
            wanted = model(
                pd.DataFrame({"site": total}, frame.index), interval, function, day_start
            )
        else:
            wanted = model(frame, interval, function, day_start)
            wanted = added(wanted) if is_summed else wanted
        wanted = {
            k: v * (factor or 1) for k, v in wanted.items() if window.start <= k[1] < window.end
        }
        with preview_export(setup.loaded(), window) as preview:
            found = {
                (preview.series[row["series"]].point, row["timestamp"]): Decimal(row["value"])
                for batch in preview.batches()
                for row in batch.to_pylist()
            }
        wanted = {(name, moment.tz_convert("UTC")): v for (name, moment), v in wanted.items()}
        rounded = pytest.approx(wanted, rel=Decimal("1e-14"), abs=Decimal("1e-12"))
        assert found == (rounded if function == "mean" else wanted), seed
        assert preview.counts["delivered"] == len(wanted)
        if function == "sum" and not holes:
            inside = frame[(frame.index >= window.start) & (frame.index < window.end)]
            assert sum(found.values()) == inside.sum().sum()
            assert preview.counts["missing"] == 0
        compared += len(wanted)
    assert compared > 50
