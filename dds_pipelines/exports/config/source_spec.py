"""The models of config/sources/."""

import re
from datetime import date, timedelta
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from dds_pipelines.config.model import SecretUrl, Spec, Text, ZoneName
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.sources.file_options import FileOptions

# Stands for a calendar month. No other interval is longer than a day, and no month than this.
MONTH = timedelta(days=31)

_UNIT_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_UNIT_SECONDS |= {"d": 86_400, "day": 86_400}


@lru_cache
def read_interval(text: str) -> timedelta:
    """`15min` and its like, or `00:15:00` as databases write it. Raises ValueError."""
    seconds, plain = 0, text.strip().lower()
    if re.fullmatch(r"1 ?mo(n|nth)?", plain):
        return MONTH
    if clock := re.fullmatch(r"(\d{1,2}):(\d\d):(\d\d)", plain):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif written := re.fullmatch(r"(\d{1,6}) ?([a-z]+?)s?(, 0:00:00)?", plain):
        seconds = int(written[1]) * _UNIT_SECONDS.get(written[2], 0)
    if not 0 < seconds <= 86_400:
        raise ValueError(f'"{text}" is not an interval. Write 30s, 15min, 1h, up to 1d, or 1mo.')
    return timedelta(seconds=seconds)


def format_interval(interval: timedelta) -> str:
    """The shortest text that `read_interval` reads as this interval."""
    if interval == MONTH:
        return "1mo"
    seconds = int(interval.total_seconds())
    unit = next(unit for unit in ("d", "h", "min", "s") if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def _interval(text: str) -> str:
    read_interval(text)
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else () if value is None else value


Interval = Annotated[str, AfterValidator(_interval)]
OneOrMore = Annotated[tuple[Text, ...], BeforeValidator(_listed, json_schema_input_type=Any)]


class Classified(Spec):
    """A part of a source that may state a confidentiality level."""

    confidentiality: Confidentiality | None = Field(
        None,
        description="The highest level that source, point or variety states applies. "
        "Default: internal.",
    )


class VarietySpec(Classified):
    """One quantity that is measured at a point."""

    column: Text | None = Field(
        None, description="The column of its values. Default: `value_column`, else its own name."
    )
    quality_column: Text | None = Field(
        None, description="The column of its flags. Default: the source's `quality_column`."
    )
    interval: Interval | None = Field(
        None, description="The spacing of its values, such as 15min, to check completeness."
    )
    metadata: dict[Text, str | None] = Field(default_factory=dict, description="Such as a unit.")


class PointSpec(Classified):
    """A place of measurement, such as a meter."""

    metadata: dict[Text, str | None] = Field(default_factory=dict, description="Such as a name.")
    varieties: dict[Text, VarietySpec | None] = Field(
        default_factory=dict, description="What is measured there."
    )


class SourceBase(Classified):
    """What the files of all kinds of source have in common."""

    description: str = Field("", description="A short description.")
    interval: Interval | None = Field(None, description="For series that state none themselves.")
    timestamp_marks: Literal["start", "end"] | None = Field(
        None,
        description="Which end of its interval a value's time names. Unset, it is the start, and "
        "a source that shows signs of the end stops.",
    )


class FileSource(SourceBase, FileOptions, frozen=True):
    """A source whose values are in CSV, xlsx or Parquet files."""

    kind: Literal["file"] = Field(description="CSV, xlsx or Parquet files.")
    path: Text = Field(description="A file, or a pattern with * for several.")
    still_seconds: NonNegativeInt = Field(
        5,
        le=600,
        description="A file is read once it has not changed for this long, since it may still be "
        "being copied. 0 reads it at once.",
    )
    time_column: OneOrMore = Field(
        min_length=1,
        max_length=2,
        description="The column of the timestamps or time ranges, or [Date, Time] for two. "
        "In the name of any column, * stands for any text.",
    )
    day_start: str | None = Field(
        None,
        pattern=r"^([01]\d|2[0-3]):[0-5]\d$",
        description='When the date in `time_column` changes, such as "06:00" for gas days. '
        "Earlier times belong to the next calendar day.",
    )
    end_column: OneOrMore = Field(
        (),
        max_length=2,
        description="Where rows also state their end: its column or columns. A row that is not "
        "one `interval` long, such as a day's total, is then left out.",
    )
    label_rows: NonNegativeInt = Field(
        0,
        le=100,
        description="So many rows below the header are skipped if they have no time. "
        "Needed only for labels that are numbers.",
    )
    disregard: tuple[Literal["unit", "timezone"], ...] = Field(
        (),
        description="What the files state wrongly. Otherwise, a file stops the run if it states "
        "another unit than its series has, or another zone than `timezone`.",
    )
    point_column: OneOrMore = Field(
        (), description="For series in rows: the column or columns that name each row's point."
    )
    variety_column: OneOrMore = Field(
        (), description="For series in rows: the column or columns that name each row's variety."
    )
    value_column: Text | None = Field(
        None, description="For series in rows: the column of the values."
    )
    quality_column: Text | None = Field(
        None, description="The column of the values' flags, such as measured or estimated."
    )
    points: dict[Text, PointSpec] = Field(
        default_factory=dict,
        description="The catalogue. With `point_column`, it adds to what the files hold.",
    )
    varieties: dict[Text, VarietySpec | None] = Field(
        default_factory=dict, description="Varieties that every point has."
    )
    retired: dict[Text, date] = Field(
        default_factory=dict,
        description="By POINT or POINT/VARIETY, the first day on which no values are expected. "
        "* stands for any text.",
    )

    @property
    def naming(self) -> tuple[str, ...]:
        """The columns that name each row's series."""
        return (*self.point_column, *self.variety_column)

    @cached_property
    def intervals(self) -> set[str]:
        """All that it states."""
        return set(filter(None, [self.interval, *(v.interval for v in self._variety_specs())]))

    @cached_property
    def columns(self) -> list[str]:
        """All that it names."""
        names = [*self.time_column, *self.end_column, *self.naming]
        stated = [self.value_column, self.quality_column]
        stated += [name for v in self._variety_specs() for name in (v.column, v.quality_column)]
        return list(dict.fromkeys([*names, *filter(None, stated)]))

    @cached_property
    def value_columns(self) -> list[str]:
        """Those of the varieties that it lists."""
        groups = [self.varieties, *(point.varieties for point in self.points.values())]
        return [
            (variety and variety.column) or self.value_column or name
            for group in groups
            for name, variety in group.items()
        ]

    def _variety_specs(self) -> list[VarietySpec]:
        groups = [self.varieties, *(point.varieties for point in self.points.values())]
        return [variety for group in groups for variety in group.values() if variety]

    @model_validator(mode="after")
    def _names_its_series(self) -> Self:
        if self.end_column and self.timestamp_marks == "end":
            raise ValueError(
                "With `end_column`, `time_column` is the start. Remove `timestamp_marks`."
            )
        if self.variety_column and not self.value_column:
            raise ValueError("`variety_column` needs a column of values. Add `value_column`.")
        if not self.point_column and not self.points:
            raise ValueError("It has no points. List them under `points`, or set `point_column`.")
        if self.variety_column and not self.point_column and len(self.points) > 1:
            raise ValueError("The rows of several points cannot be told apart. Set `point_column`.")
        if not (self.value_column or self.varieties) and not (
            self.points and all(point.varieties for point in self.points.values())
        ):
            raise ValueError("A point has no varieties. Add `varieties`, or set `value_column`.")
        return self


class ValuesTable(Spec):
    """The table or query that holds a database source's values."""

    table: Text | None = Field(None, description="A table or view, as NAME or SCHEMA.NAME.")
    query: Text | None = Field(None, description="A SELECT in place of `table`.")
    series_column: Text = Field(description="Holds the catalogue's `series`.")
    time_column: Text = Field(description="Holds the timestamps.")
    time_format: Literal["unix", "unix_ms"] | None = Field(
        None, description="For a time column of numbers: seconds or milliseconds since 1970."
    )
    value_column: Text = Field(description="Holds the numbers.")
    quality_column: Text | None = Field(
        None, description="Holds the values' flags, such as measured or estimated."
    )

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.table) == bool(self.query):
            raise ValueError("The values need one origin. Set either `table` or `query`.")
        return self


class CatalogQuery(Spec):
    """The query that lists a database source's series."""

    query: Text = Field(
        description="A SELECT with one row per series and the columns series, point and variety; "
        "confidentiality and interval are optional."
    )
    point_fields: tuple[Text, ...] = Field((), description="Its columns that describe the point.")
    variety_fields: tuple[Text, ...] = Field((), description="Those that describe the variety.")


class DatabaseSource(SourceBase):
    """A source whose values are in a database."""

    kind: Literal["sql"] = Field(description="PostgreSQL, or any database of SQLAlchemy.")
    url: SecretUrl = Field(description="The database. Keep its password in a ${VARIABLE}.")
    timezone: ZoneName | None = Field(None, description="The zone of timestamps that have none.")
    values: ValuesTable = Field(description="One row per series and timestamp.")
    catalog: CatalogQuery = Field(description="Which series there are.")


Source: TypeAlias = FileSource | DatabaseSource
SourceSpec = Annotated[Source, Field(discriminator="kind")]
