"""The geometry of a line chart, for a template to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from zoneinfo import ZoneInfo

import numpy as np

from dds_pipelines.core.calendars import Calendar, Period, Window
from dds_pipelines.web.widgets.sampling import SLOTS, SeriesSummary

LEFT, TOP, HEIGHT = 80, 10, 220
_MOST_TIME_LABELS = 9
# The longest range for which each period gives the marks on the time axis.
_TIME_SCALES: Sequence[tuple[timedelta, Period, str]] = (
    (timedelta(hours=4), "quarter_hourly", "%H:%M"),
    (timedelta(days=3), "hourly", "%d %b %H:%M"),
    (timedelta(days=120), "daily", "%d %b"),
    (timedelta(days=4 * 365), "monthly", "%b %Y"),
    (timedelta.max, "yearly", "%Y"),
)


@dataclass(frozen=True)
class Line:
    """One series in a chart."""

    heading: str
    sample: SeriesSummary
    # The spacing of its values, if the catalogue states one.
    interval: timedelta | None


@dataclass(frozen=True)
class Chart:
    """A chart's lines as SVG paths, and the marks on its axes."""

    title: str
    paths: Sequence[tuple[Line, str]]
    # Each mark's position and label.
    time_marks: Sequence[tuple[float, str]]
    value_marks: Sequence[tuple[float, str]]


def draw(title: str, lines: Sequence[Line], window: Window, zone: ZoneInfo) -> Chart | None:
    """Lay out a chart, or return None if there is no number to draw."""
    low = min(float(line.sample.low.min()) for line in lines)
    high = max(float(line.sample.high.max()) for line in lines)
    if low > high:
        return None
    marks = round_values(low, high)
    scale = (marks[0], marks[-1])
    decimals = max(-math.floor(math.log10(marks[1] - marks[0]) + 1e-6), 0)
    largest = max(map(abs, scale))
    # With an exponent, as many digits as it takes to tell the marks apart.
    digits = math.floor(math.log10(largest)) - math.floor(math.log10(marks[1] - marks[0]) + 1e-6)
    style = f",.{decimals}f" if decimals < 7 and largest < 1e12 else f".{max(digits, 0)}e"
    return Chart(
        title,
        [(line, _path(line, scale, window)) for line in lines],
        _time_marks(window, zone),
        [(_height(value, scale), format(value, style)) for value in marks],
    )


def round_values(low: float, high: float) -> list[float]:
    """A few evenly spaced round numbers that enclose the range."""
    least_span = max(abs(low), abs(high), 1e-100) * 1e-9
    if high - low < least_span:
        margin = max(abs(low) / 10, 1)
        low, high = low - margin, high + margin
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _height(value: float, scale: tuple[float, float]) -> float:
    return round(TOP + HEIGHT * (scale[1] - value) / (scale[1] - scale[0]), 1)


def _path(line: Line, scale: tuple[float, float], window: Window) -> str:
    slots = line.sample.filled
    steps = np.diff(slots)
    if line.interval:
        usual = line.interval / (window.end - window.start) * SLOTS * 1.5
    else:
        usual = float(np.median(steps)) * 5 if len(steps) else 0
    # A gap in the values is a gap in the line.
    after_gap = np.concatenate([[True], steps > max(usual, math.ceil(usual / 1.5))])
    commands = []
    for slot, is_start in zip(slots.tolist(), after_gap[: len(slots)], strict=True):
        low, high = (_height(side[slot], scale) for side in (line.sample.low, line.sample.high))
        commands.append(f"{'M' if is_start else 'L'}{LEFT + slot} {low}V{high}")
    return "".join(commands)


def _time_marks(window: Window, zone: ZoneInfo) -> list[tuple[float, str]]:
    span = window.end - window.start
    _, period, pattern = next(scale for scale in _TIME_SCALES if span <= scale[0])
    calendar = Calendar(period, zone)
    moments = [piece.start for piece in calendar.pieces(*window)]
    if len(moments) > 1 and calendar.containing(window.start).start != window.start:
        del moments[0]
    return [
        (
            round(LEFT + (moment - window.start) / span * SLOTS, 1),
            f"{moment.astimezone(zone):{pattern}}",
        )
        for moment in moments[:: math.ceil(len(moments) / _MOST_TIME_LABELS)]
    ]
