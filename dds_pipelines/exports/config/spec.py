"""The models of config/exports/, templates/, blocks/ and metadata.yaml."""

import re
from datetime import datetime, time
from typing import Annotated, Any, Literal, TypeAlias
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from dds_pipelines.config.model import MailAddress, Spec, Text, ZoneName
from dds_pipelines.core.calendars import Period, clock_changes, in_utc, read_time
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.exports.config.calculation_spec import Calculating
from dds_pipelines.exports.config.source_spec import OneOrMore
from dds_pipelines.runs.retry import Supervised


def _time(value: Any) -> Any:
    # Left to pydantic, 2024 would be a number of seconds since 1970.
    return value if value is None or isinstance(value, datetime) else read_time(str(value))


def _time_of_day(value: Any) -> time:
    if not (clock := re.fullmatch(r"([01]?\d|2[0-3]):(00|15|30|45)(:00)?", str(value).strip())):
        raise ValueError(f'"{value}" is not a time on the quarter-hour. Write one like 06:00.')
    return time(int(clock[1]), int(clock[2]))


Time = Annotated[datetime, BeforeValidator(_time)]


class Authored(Spec):
    """A config file that has a description and may have an author."""

    description: str = Field("", description="A short description.")
    author: MailAddress | None = Field(
        None, description="The account that may edit it, beside the admins."
    )


class ExportSpec(Authored, Supervised):
    """An export job: what it exports, where to, and when."""

    notes: str = Field("", description="Longer documentation.")
    template: Text = Field(description="The file in templates/ that selects the series.")
    target: Text = Field(description="The file in targets/ that says where they go.")
    period: Literal[Period, "adhoc"] = Field(
        description="The length of a window, and the spacing of runs. `adhoc` never runs by itself."
    )
    timezone: ZoneName = Field(description="The zone of the windows and the exported timestamps.")
    day_start: Annotated[time, BeforeValidator(_time_of_day, json_schema_input_type=str)] = Field(
        time(), description='Where days, weeks and months begin, such as "06:00" for gas days.'
    )
    start: Time = Field(description="The first run, which exports the last full period before it.")
    backfill_from: Time | None = Field(
        None, description="How far back backfills may go. Default: the first run's window."
    )
    look_back_windows: int = Field(
        0,
        ge=0,
        le=1000,
        description="Each scheduled run reads this many earlier windows again, and exports "
        "those whose data has changed as a new revision.",
    )
    allow_empty: bool = Field(
        False,
        description="Publish a window without any value, although its series have an interval.",
    )
    min_completeness_percent: float = Field(
        0,
        ge=0,
        le=100,
        description="A window is held back, and retried, until this share of its expected values "
        "has arrived.",
    )
    draft: bool = Field(False, description="A draft can be previewed, but not activated.")
    active: bool = Field(False, description="Only an active job runs, on schedule or ad hoc.")

    @field_validator("timezone")
    @classmethod
    def _hours_are_whole(cls, name: str, info: ValidationInfo) -> str:
        if info.data.get("period") == "hourly":
            changes = clock_changes(ZoneInfo(name), utc_now().year)
            if any((change.after - change.before) % 3600 for change in changes):
                raise ValueError(
                    f"The clocks of {name} change by half an hour, so its hours are not all "
                    "whole. Use quarter_hourly, or another zone."
                )
        return name

    @field_validator("day_start")
    @classmethod
    def _occurs_once_a_day(cls, start: time, info: ValidationInfo) -> time:
        name = info.data.get("timezone")
        for change in (
            clock_changes(ZoneInfo(name), utc_now().year) if name and start != time() else ()
        ):
            odd_from = change.at + min(change.before, change.after)
            seconds = (start.hour * 3600 + start.minute * 60 - odd_from) % 86_400
            if seconds < abs(change.after - change.before):
                raise ValueError(
                    f"A clock change in {name} skips or repeats {start:%H:%M}. Choose another time."
                )
        return start

    @field_validator("backfill_from")
    @classmethod
    def _is_before_start(cls, moment: datetime | None, info: ValidationInfo) -> datetime | None:
        if moment and {"start", "timezone"} <= info.data.keys():
            zone = ZoneInfo(info.data["timezone"])
            if in_utc(moment, zone) > in_utc(info.data["start"], zone):
                raise ValueError("This is later than `start`. Name an earlier date, or remove it.")
        return moment

    @field_validator("active")
    @classmethod
    def _draft_stays_inactive(cls, active: bool, info: ValidationInfo) -> bool:
        if active and info.data.get("draft"):
            raise ValueError("A draft cannot be active. Set `draft` or `active` to false.")
        return active


class Search(Spec):
    """A search of a catalogue. A series must meet every condition; * stands for any text."""

    points: OneOrMore = Field((), description="Only these points. * stands for any text.")
    varieties: OneOrMore = Field((), description="Only these varieties. * stands for any text.")
    where: dict[Text, OneOrMore] = Field(
        default_factory=dict, description="Metadata fields, each with the values that it may have."
    )
    text: str = Field("", description="Words that must all occur in the names or the metadata.")
    exclude: OneOrMore = Field(
        (), description="Not these series, each as POINT or POINT/VARIETY. * stands for any text."
    )
    max_confidentiality: Confidentiality | None = Field(
        None,
        description="Only series up to this level. The pages set it to what the block's author "
        "may see.",
    )


class BlockSpec(Calculating, Authored, Search):
    """A saved search of one source's catalogue, with labels and a calculation for its series."""

    source: Text = Field(description="The file in sources/ whose catalogue is searched.")
    labels: dict[Text, Text] = Field(
        default_factory=dict,
        description="Names by POINT/VARIETY, for the metadata and the wide layout's header.",
    )


class TemplateSpec(Authored):
    """A list of blocks that are exported together."""

    blocks: OneOrMore = Field(min_length=1, description="The files in blocks/ to export together.")


class MetadataField(Spec):
    """Whether and under which heading a metadata field is exported."""

    caption: Text | None = Field(None, description="Heads the field's column in CSV files.")
    export: bool = Field(False, description="Whether the field is exported.")


MetadataSpec: TypeAlias = dict[Text, MetadataField]
