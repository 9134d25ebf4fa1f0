"""Settings for reading a table from a file. Config models import this, so it loads no Arrow."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, field_validator

from dds_pipelines.tabular.columns import Notation


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'"{name}" is not an encoding. Try windows-1252 or utf-16.') from None
    return name


Encoding = Annotated[str, AfterValidator(_encoding)]


class FileOptions(Notation, frozen=True, extra="forbid"):
    """How a file lays out its table. What is left unset is found from the file."""

    format: Literal["csv", "xlsx", "parquet"] | None = Field(
        None, description="By default the file's ending decides, and an unknown one means CSV."
    )
    encoding: Encoding = Field(
        "utf-8", description="Of a CSV file, such as windows-1252 or utf-16."
    )
    delimiter: str | None = Field(
        None,
        description="Of a CSV file. By default the header decides among tab, `;`, `|` and `,`.",
    )
    quoting: bool | None = Field(
        None,
        description="Of a CSV file: false if a quote is plain text, true if it encloses a field. "
        "Unset, it encloses a field, but one that seems to span whole rows is refused.",
    )
    sheet: str | None = Field(None, description="The worksheet. Needed only if several hold data.")
    header_line: PositiveInt | None = Field(
        None, description="The line of the column names. By default titles above it are skipped."
    )
    names: tuple[str, ...] = Field(
        (), description="The columns' names in order, for a file that has no header."
    )
    footer_rows: NonNegativeInt | None = Field(
        None,
        description="Rows to leave out at the end. Unset, a last row that looks like a total "
        "is refused; 0 reads it as data.",
    )
    footer_label: str | None = Field(
        None,
        min_length=1,
        description="The text that the first of the `footer_rows` starts with. A file that lacks "
        "it is read to its end. Unset, a footer that looks like data is refused. "
        "With `*` the rows are left out unchecked.",
    )
    max_line_bytes: int = Field(
        4 * 2**20, ge=1, le=2**28, description="A longer row of a CSV file is refused."
    )

    @field_validator("delimiter")
    @classmethod
    def _delimiter_is_one_character(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n\0'):
            raise ValueError('This is not one ASCII character. Write one such as ";", or tab.')
        return delimiter
