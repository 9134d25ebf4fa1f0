"""config/importers/NAME/layout.yaml"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dds_pipelines.config.model import ResultSchema, Spec, Text
from dds_pipelines.core.errors import suggest
from dds_pipelines.importers.delivery.name_format import check_format
from dds_pipelines.runs.retry import Recipients
from dds_pipelines.sources.archives.member import Limits
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.storage.names import LONGEST_NAME_BYTES
from dds_pipelines.tabular.headers import name_key

# The view and the functions beside each table add a suffix.
LONGEST_TABLE_NAME = LONGEST_NAME_BYTES - len("_current")
MOST_COLUMNS = 1000
_ROW_BYTES = 8160
# The least that a filled field takes, and its alignment. Integers and timestamps take eight bytes.
_STORED_BYTES = {
    "text": (2, 1),
    "decimal": (5, 1),
    "boolean": (1, 1),
    "date": (4, 4),
    "key": (24, 1),
}


def _table_name(name: str) -> str:
    if len(name.encode()) > LONGEST_TABLE_NAME or not name.isprintable():
        raise ValueError(
            f"A table's name is printable and has at most {LONGEST_TABLE_NAME} bytes. "
            "Choose another."
        )
    return name


def _header(name: str) -> str:
    if not name.split():
        raise ValueError("A column's name is empty. Write it as in the file's header.")
    return " ".join(name.split())


def member_key(name: str) -> str:
    """A file name reduced for comparison: without its folder, letter case and spaces."""
    return name_key(name.replace("\\", "/").rpartition("/")[2])


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f'The {what} "{name}" occurs twice. Give each its own name.')


def _refuse_wide_rows(types: Sequence[str]) -> None:
    """Refuse columns whose shortest values, with the history's own, are more than a row holds."""
    if len(types) > MOST_COLUMNS:
        raise ValueError(f"It has {len(types):,} columns, and a table holds {MOST_COLUMNS:,}.")
    size = 0
    for kind in (*types, "key", "timestamptz", "timestamptz", "timestamptz"):
        length, alignment = _STORED_BYTES.get(kind, (8, 8))
        size += -size % alignment + length
    # The header has a bit for each column, and is padded to eight bytes.
    size += -(-(23 + (len(types) + 12) // 8) // 8) * 8
    if size > _ROW_BYTES:
        raise ValueError(
            f"A row with these {len(types):,} columns takes at least {size:,} bytes, and a row of "
            f"PostgreSQL holds {_ROW_BYTES:,}. Leave columns out, or declare short numbers as text."
        )


Header = Annotated[str, AfterValidator(_header)]


class ColumnSpec(Spec):
    """One column of a delivered file."""

    type: Literal["text", "integer", "decimal", "boolean", "date", "timestamp", "timestamptz"] = (
        Field("text", description="What the values are parsed and stored as.")
    )
    on_error: Literal["fail", "default", "empty"] = Field(
        "empty",
        description="`fail`: an unparseable or empty value is a hard error. `default`: either is "
        "replaced by field.default.TABLE.FIELD from config.properties. `empty`: an unparseable "
        "value becomes NULL.",
    )
    also_named: tuple[Header, ...] = Field(
        (),
        description="Other headers that the column may have, such as a former name. A stored "
        "column with one of these names is renamed, and keeps its history.",
    )
    optional: bool = Field(
        False, description="A file may lack the column, as older ones do. It is then empty."
    )


class _SharedOptions(FileOptions, frozen=True, defer_build=True):
    max_closed_percent: float = Field(
        20,
        ge=0,
        le=100,
        description="A delivery that would close more of a table's rows without a successor "
        "waits until it is accepted.",
    )


class FileSpec(_SharedOptions, frozen=True):
    """One file of a delivery, and the SCD2 table that it fills."""

    table: Annotated[Text, AfterValidator(_table_name)] = Field(
        description="The SCD2 history table that the file fills."
    )
    also_named: tuple[Text, ...] = Field(
        (), description="Other names that the file may have, with `*` for any text."
    )
    key: tuple[Header, ...] = Field(
        (), description="The columns that identify a row. Without any, the whole row is the key."
    )
    columns: dict[Header, ColumnSpec] = Field(
        default_factory=dict, description="The headers that every delivery must have."
    )
    incomplete: bool = Field(
        False,
        description="Keep the first delivery's unlisted columns as text, and expect them in "
        "every later one. Other unlisted columns are skipped with a warning.",
    )
    retired: tuple[Header, ...] = Field(
        (), description="Headers that are neither expected nor loaded any more."
    )
    on_duplicate: Literal["fail", "first", "last"] = Field(
        "fail", description="Which row wins where one key comes with different values."
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.columns and not self.incomplete:
            raise ValueError("It lists no columns. Add `columns`, or set `incomplete: true`.")
        _refuse_repeats("key column", self.key)
        for name in self.key:
            if name not in self.columns and not self.incomplete:
                remedy = suggest(name, self.columns)
                raise ValueError(f'The key column "{name}" is not under `columns`. {remedy}')
        _refuse_repeats("header", [*self.listed, *self.other_names])
        _refuse_wide_rows([self.column(name).type for name in self.listed])
        for name in self.retired:
            if name in self.listed:
                raise ValueError(f'"{name}" is both listed and retired. Remove one of the two.')
        return self

    @property
    def listed(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.key]))

    @property
    def other_names(self) -> list[str]:
        return [name for column in self.columns.values() for name in column.also_named]

    def expected(self, fixed: Iterable[str]) -> list[str]:
        """The headers to load. `fixed` holds those that the latest delivery filled."""
        settled = set(map(name_key, [*self.listed, *self.other_names, *self.retired]))
        learnt = [name for name in fixed if self.incomplete and name_key(name) not in settled]
        return self.listed + learnt

    def column(self, name: str) -> ColumnSpec:
        return self.columns.get(name) or ColumnSpec()


class DeliveryDate(Spec):
    """Where a delivery says as of when it is valid."""

    name_format: Annotated[Text, AfterValidator(check_format)] = Field(
        description='The delivery\'s name without its ending, such as "list_%d.%m.%Y". It may hold '
        "%Y, %y, %m, %b, %B, %d, %j, %H, %M, %S and %z, and `*` for any text."
    )


class Layout(_SharedOptions, frozen=True):
    """An importer's files and tables. A file inherits the file options that it does not set."""

    description: str = Field("", description="What the register is.")
    id: Text | None = Field(
        None, description="Keeps the runs across a rename: set it to the folder's former name."
    )
    schema_name: ResultSchema | None = Field(
        None, alias="schema", description="Holds the tables. Default: the importer's name."
    )
    files: dict[Text, FileSpec] = Field(
        min_length=1,
        description="The files of a delivery by name, in the order of their import. In a name, "
        "`*` stands for any text.",
    )
    delivery_date: DeliveryDate | None = Field(
        None, description="Takes ValidFrom from each delivery's name. Default: the load time."
    )
    limits: Limits = Field(default_factory=Limits, description="What a delivery may not exceed.")
    stop_on_unparseable: bool | None = Field(
        None,
        description="Whether a delivery in which most of a column newly fails to parse waits "
        "until it is accepted. Default: true, except for sor2importer.",
    )
    notify: Recipients = Field((), description="Up to three addresses for status reports.")
    health_check: bool = Field(False, description="Whether a failure turns /system/health to 503.")

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        _refuse_repeats("table", (file.table for file in self.files.values()))
        names = (other for name, file in self.files.items() for other in (name, *file.also_named))
        _refuse_repeats("file", map(member_key, names))
        return self

    def files_with_options(self, zone: str) -> dict[str, FileSpec]:
        shared = {name: getattr(self, name) for name in _SharedOptions.model_fields}
        shared["timezone"] = self.timezone or zone
        return {
            name: file.model_copy(
                update={k: v for k, v in shared.items() if k not in file.model_fields_set}
            )
            for name, file in self.files.items()
        }
