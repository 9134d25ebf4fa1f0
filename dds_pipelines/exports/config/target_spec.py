"""The models of config/targets/."""

import codecs
import re
from abc import abstractmethod
from pathlib import PurePosixPath
from typing import Annotated, Literal, NamedTuple, Self, TypeAlias, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from dds_pipelines.config.model import PostgresUrl, ResultSchema, Spec, Text
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.exports.config.destination_spec import SendTo
from dds_pipelines.exports.config.file_names import check_template

FileFormat: TypeAlias = Literal["zip", "csv", "xlsx", "parquet"]
MOST_PRECISION = 76
DAY_CODES, CLOCK_CODES = "YymdjaAbBGVuF", "HMSIpTR"
TIME_CODE = re.compile(r"(%:z|%.?)", re.DOTALL)
_KNOWN_CODES = {f"%{code}" for code in (*DAY_CODES, *CLOCK_CODES, "f", "z", ":z", "%")}
# These codecs would start each piece of a file with a mark of their own.
_WITH_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


class CsvFormat(Spec):
    """The layout, notation and encoding of exported CSV files."""

    layout: Literal["long", "wide"] = Field(
        "long", description="One row per value, or one row per timestamp and a column per series."
    )
    delimiter: str = Field(",", description="One character, or the word tab.")
    decimal: Literal[".", ","] = Field(".", description="The decimal mark.")
    quoting: Literal["minimal", "text", "all"] = Field(
        "minimal", description="Which fields get quotes: where needed, all but numbers, or all."
    )
    timestamp_format: Text | None = Field(
        None, description='strftime codes, such as "%d.%m.%Y %H:%M". Default: ISO 8601 with offset.'
    )
    missing: str = Field("", max_length=40, description="Stands for a missing value.")
    encoding: str = Field("utf-8", description="Such as windows-1252 or utf-16.")
    bom: bool = Field(
        False, description="Start with a byte order mark, by which Excel knows UTF-8."
    )
    escape_formulas: bool = Field(
        True,
        description="Put ' before a text that a spreadsheet would evaluate, such as +A. "
        "Switch it off for files that only programs read.",
    )
    line_ending: Literal["crlf", "lf"] = Field("crlf", description="What ends a row.")

    @property
    def codec(self) -> str:
        return _WITH_MARK.get(self.encoding, self.encoding)

    @property
    def starts_with_mark(self) -> bool:
        return self.bom or self.encoding in _WITH_MARK

    @field_validator("delimiter")
    @classmethod
    def _is_one_sign(cls, delimiter: str) -> str:
        delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        if len(delimiter) != 1 or delimiter.isalnum() or delimiter in "\"'+-.\r\n\0":
            raise ValueError('This cannot separate fields. Use a sign such as ";", or tab.')
        return delimiter

    @field_validator("timestamp_format")
    @classmethod
    def _codes_are_known(cls, pattern: str | None) -> str | None:
        codes = set(TIME_CODE.findall(pattern or ""))
        if pattern and (not codes or codes - _KNOWN_CODES):
            known = " ".join(sorted(_KNOWN_CODES))
            raise ValueError(f'"{pattern}" is not a format. Build it from {known}.')
        return pattern

    @field_validator("encoding")
    @classmethod
    def _encoding_is_known(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f'"{encoding}" is no encoding. Try utf-8 or windows-1252.') from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _mark_fits_encoding(self) -> Self:
        if self.bom and not self.encoding.startswith("utf"):
            raise ValueError(f"{self.encoding} has no byte order mark. Remove `bom`, or use utf-8.")
        return self


class DecimalType(Spec):
    """The type of a Parquet file's values."""

    precision: int = Field(38, ge=1, le=MOST_PRECISION, description="Digits in all.")
    scale: int = Field(ge=0, description="Digits after the point.")

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.scale > self.precision:
            raise ValueError("`scale` is a part of `precision`, and cannot be larger.")
        return self


class Shape(NamedTuple):
    """How a target arranges values, which decides how they are sorted and deduplicated."""

    # One row per time and a column per series, in place of one row per value.
    is_wide: bool = False
    # Rows have the key source, point, variety and time. Series of two sources may then share a
    # name, and no series can have two values for one time.
    is_keyed: bool = False
    # Each value is written with the end of its interval.
    marks_end: bool = False


class TargetBase(Spec):
    """What the files of all kinds of target have in common."""

    description: str = Field("", description="A short description.")
    max_confidentiality: Confidentiality = Field(
        Confidentiality.INTERNAL, description="The target refuses data above this level."
    )

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """How the target arranges values."""

    @property
    def preview_format(self) -> CsvFormat:
        """How a preview writes its CSV."""
        return CsvFormat()

    def platform_schema(self, project_folder: ProjectFolder) -> str | None:
        """The schema that it writes to in the platform's own database, if any."""
        return None

    @field_validator("max_confidentiality")
    @classmethod
    def _is_exportable(cls, level: Confidentiality) -> Confidentiality:
        if level is Confidentiality.STRICTLY_CONFIDENTIAL:
            raise ValueError("Strictly confidential data goes to no target. Choose a lower level.")
        return level


class FileTarget(TargetBase):
    """A target that writes files into a folder."""

    kind: Literal["files"] = Field(description="One file per run.")
    directory: Text = Field(description="A folder under the spool folder.")
    format: FileFormat = Field("zip", description="`csv` is the ZIP's data.csv alone.")
    layout: Literal["long", "wide"] | None = Field(
        None, description="Like `csv.layout`, which is its default, for every format."
    )
    timestamp_marks: Literal["start", "end"] = Field(
        "start", description="Which end of its interval a value is written with."
    )
    file_name: Annotated[Text, AfterValidator(check_template)] | None = Field(
        None,
        description='A template such as "LP_{start:%Y%m%d}_{revision}.csv", with {job}, {start}, '
        "{end} and {revision}. Times are in the job's zone.",
    )
    send_to: SendTo | None = Field(None, description="Where the finished file is delivered.")
    csv: CsvFormat = Field(default_factory=CsvFormat, description="How the CSV files are written.")
    parquet: DecimalType | None = Field(
        None, description="Default: decimal(38, 18), or a wider type where the values need one."
    )

    @property
    def shape(self) -> Shape:
        is_wide = (self.layout or self.csv.layout) == "wide"
        return Shape(is_wide=is_wide, marks_end=self.timestamp_marks == "end")

    @property
    def preview_format(self) -> CsvFormat:
        return self.csv.model_copy(update={"layout": self.layout or self.csv.layout})

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if "layout" in self.csv.model_fields_set and self.layout not in (None, self.csv.layout):
            raise ValueError("`layout` and `csv.layout` differ. Remove one of them.")
        if self.parquet and self.format != "parquet":
            raise ValueError(f"`parquet` has no meaning for {self.format}. Set `format: parquet`.")
        ending = (self.file_name or "").rpartition(".")[2].lower()
        if ending in get_args(FileFormat) and ending != self.format:
            raise ValueError(
                f"`file_name` ends in .{ending}, but the format is {self.format}. "
                f"Set `format: {ending}`, or change the name."
            )
        return self

    @field_validator("directory")
    @classmethod
    def _stays_in_the_spool(cls, directory: str) -> str:
        path = PurePosixPath(directory)
        if path.is_absolute() or ".." in path.parts or not directory.isprintable():
            raise ValueError("This leaves the spool folder. Write a plain name, such as billing.")
        return directory


class DatabaseTarget(TargetBase):
    """A target that writes rows into PostgreSQL tables."""

    kind: Literal["database"] = Field(description="Tables in PostgreSQL.")
    url: PostgresUrl | None = Field(None, description="Default: the platform's database.")
    schema_name: ResultSchema = Field("exports", alias="schema", description="Holds the tables.")

    @property
    def shape(self) -> Shape:
        return Shape(is_keyed=True)

    def platform_schema(self, project_folder: ProjectFolder) -> str | None:
        is_own = self.url is None or self.url.get_secret_value() == project_folder.database_url
        return self.schema_name if is_own else None


AnyTargetSpec: TypeAlias = FileTarget | DatabaseTarget
TargetSpec = Annotated[AnyTargetSpec, Field(discriminator="kind")]
