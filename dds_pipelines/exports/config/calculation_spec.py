"""The fields by which a block calculates."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Literal, TypeAlias

from pydantic import Field, field_validator

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.core.calendars import Period
from dds_pipelines.exports.config.source_spec import MONTH, read_interval

Function: TypeAlias = Literal["sum", "mean", "min", "max", "last", "difference"]

HOUR, DAY, WEEK = timedelta(hours=1), timedelta(days=1), timedelta(days=7)
# Like MONTH, each of these lengths stands for a piece of the calendar.
QUARTER, YEAR = timedelta(days=92), timedelta(days=366)
MONTHS_IN = {MONTH: 1, QUARTER: 3, YEAR: 12}
PERIOD_LENGTHS: dict[Period, timedelta] = {
    "quarter_hourly": HOUR / 4,
    "hourly": HOUR,
    "daily": DAY,
    "weekly": WEEK,
    "monthly": MONTH,
    "quarterly": QUARTER,
    "yearly": YEAR,
}
_LONG = {"1 ?w(eek)?|7 ?d(ays)?": WEEK, "3 ?mo(nths)?": QUARTER, "1 ?y(ear)?": YEAR}


def fills(part: timedelta, whole: timedelta) -> bool:
    """Whether every interval of the length `whole` consists of whole ones of the length `part`."""
    if part > DAY:
        return part == whole or (part in MONTHS_IN and whole > part)
    return not min(whole, DAY) % part


def _read_length(text: str) -> timedelta:
    for pattern, length in _LONG.items():
        if re.fullmatch(pattern, text.strip().lower()):
            return length
    return read_interval(text)


class Resample(Spec):
    """A longer interval, and the function that gives each of its buckets a value."""

    interval: Text = Field(
        description="A part of an hour such as 15min, hours that divide a day, 1d, 1w, 1mo, 3mo "
        "or 1y."
    )
    function: Function = Field(description="`difference` turns meter readings into consumption.")

    @property
    def length(self) -> timedelta:
        return _read_length(self.interval)

    @field_validator("interval")
    @classmethod
    def _fits_the_clock(cls, text: str) -> str:
        try:
            length = _read_length(text)
        except ValueError:
            length = None
        if not length or not (
            length > DAY or fills(length, HOUR) or (fills(HOUR, length) and fills(length, DAY))
        ):
            raise ValueError(
                f'"{text}" does not fit the clock. Write a part of an hour such as 15min, hours '
                "that divide a day, 1d, 1w, 1mo, 3mo or 1y."
            )
        return text


class Calculating(Spec):
    """What a block does to the series that it finds, and what it calls the results."""

    resample: Resample | None = Field(None, description="Gives the series a longer interval.")
    factor: Decimal | None = Field(None, max_digits=30, description="Multiplies every value.")
    sum_as: Text | None = Field(
        None, description="Exports the sum of the series in their place, as this POINT/VARIETY."
    )
    unit: Text | None = Field(None, description="The metadata field `unit` of the results.")
    variety_suffix: Text | None = Field(
        None, description="Added to each variety, to export a series in several calculations."
    )

    @field_validator("factor")
    @classmethod
    def _is_not_zero(cls, factor: Decimal | None) -> Decimal | None:
        if factor == 0:
            raise ValueError("This would turn every value into 0. Write another number.")
        return factor

    @field_validator("sum_as")
    @classmethod
    def _names_a_series(cls, name: str | None) -> str | None:
        if name and not all(name.rpartition("/")):
            raise ValueError("Write the sum's name as POINT/VARIETY, such as site/energy.")
        return name
