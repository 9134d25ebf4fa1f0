"""Column declarations and notations. Config models import this, so it loads no Arrow."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, Field, field_validator

from dds_pipelines.tabular.time_patterns import UNIX_FORMATS, pattern_of

if TYPE_CHECKING:
    import pyarrow as pa

ColumnType: TypeAlias = Literal[
    "text", "integer", "decimal", "float", "boolean", "date", "timestamp", "timestamptz", "json"
]

SQL_TYPES: dict[ColumnType, str] = {
    "text": "text",
    "integer": "bigint",
    "decimal": "numeric",
    "float": "double precision",
    "boolean": "boolean",
    "date": "date",
    "timestamp": "timestamp without time zone",
    "timestamptz": "timestamp with time zone",
    "json": "text",
}


@dataclass(frozen=True)
class Column:
    """The declaration of one column."""

    name: str
    type: ColumnType = "text"
    required: bool = False

    @property
    def sql_type(self) -> str:
        """The SQL type, as PostgreSQL's `format_type` writes it."""
        return SQL_TYPES[self.type]

    @property
    def arrow_type(self) -> "pa.DataType":
        """Decimals travel as plain text, which keeps any length and each value's own scale."""
        import pyarrow as pa

        return {
            "integer": pa.int64(),
            "float": pa.float64(),
            "boolean": pa.bool_(),
            "date": pa.date32(),
            "timestamp": pa.timestamp("us"),
            "timestamptz": pa.timestamp("us", "UTC"),
        }.get(self.type, pa.string())


class Notation(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """How a file writes its values. What is left unset is settled from each column's values."""

    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark. Needed only where values such as 1.234 leave it open."
    )
    date_order: Literal["dmy", "mdy"] | None = Field(
        None, description="Day or month first. Needed only where 01/02/2024 leaves it open."
    )
    time_format: str | None = Field(
        None,
        description='The format of dates and times, such as "%d.%m.%y %H:%M". '
        "`unix` and `unix_ms` are seconds and milliseconds since 1970.",
    )
    timezone: str | None = Field(None, description="The zone of times that carry no offset.")
    missing: tuple[str, ...] = Field(
        (), description='Texts that stand for no value, such as "n/a". An empty cell always does.'
    )
    exact_text: bool = Field(
        False,
        description='Keep text as written. By default outer spaces and Excel\'s ="..." wrapping '
        "are removed, accents are composed (NFC) and line breaks become LF.",
    )

    @field_validator("time_format")
    @classmethod
    def _format_is_usable(cls, time_format: str | None) -> str | None:
        if time_format is not None and time_format not in UNIX_FORMATS:
            pattern_of(time_format)
        return time_format

    @field_validator("timezone")
    @classmethod
    def _zone_is_known(cls, name: str | None) -> str | None:
        try:
            return name if name is None else ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(
                f'"{name}" is not a time zone. Write one like Europe/Vienna.'
            ) from None
