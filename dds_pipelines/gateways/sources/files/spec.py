"""The gateway file of a folder of plain files."""

from typing import Literal

from pydantic import Field

from dds_pipelines.config.model import Text
from dds_pipelines.gateways.connector import Table, TableSpec
from dds_pipelines.gateways.sources.folder_spec import (
    FolderGateway,
    FolderSource,
    FolderTable,
    Pattern,
)
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.tabular.columns import ColumnType


class FilesSource(FileOptions, FolderSource, frozen=True):
    """A folder of CSV, xlsx or Parquet files. Its settings hold for all tables."""

    kind: Literal["files"] = Field(description="CSV, xlsx and Parquet files in a folder.")
    file_and_line: bool = Field(False, description="The default of the tables' `file_and_line`.")


class FilesTable(FileOptions, FolderTable, frozen=True):
    """One table, and the files that hold it."""

    files: Pattern | None = Field(
        None,
        description="A pattern below the folder, with *, **, ?, {tenant} and {year}, in any letter "
        "case. Default: the table's name with any ending.",
    )
    columns: dict[Text, ColumnType] = Field(
        default_factory=dict, description="Types by column. All others are staged as text."
    )

    allow_equal_files: bool = Field(
        False, description="Load all files of equal content in one slice, instead of failing it."
    )


class FilesGateway(FolderGateway):
    """A gateway that reads files."""

    source: FilesSource = Field(description="The folder to read.")
    datasets: dict[Text, dict[Text, FilesTable]] = Field(  # type: ignore[assignment]
        description="The tables, by dataset and name."
    )

    def table_spec(self, table: Table) -> FilesTable:
        return self.datasets[table.dataset][table.name]

    @property
    def has_tenants(self) -> bool:
        specs = (spec for tables in self.datasets.values() for spec in tables.values())
        return super().has_tenants or any(self.in_path(spec, "tenant") for spec in specs)

    def pattern_of(self, spec: TableSpec) -> str:
        return getattr(spec, "files", None) or ""
