"""The gateway file of a folder of plain files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.gateways.connector import GatewaySpec, Table, TableSpec
from dds_pipelines.gateways.sources.declared import has_declared_tenant
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.tabular.columns import ColumnType


def _pattern(written: str) -> str:
    pattern = written.replace("\\", "/").removeprefix("./")
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise ValueError("The pattern leaves the folder. Start it at `source.path`.")
    if unknown := set(re.findall(r"\{(.*?)\}", pattern)) - {"tenant", "year"}:
        raise ValueError(f"{{{unknown.pop()}}} is unknown. Use {{tenant}} or {{year}}.")
    if 0 < pattern.count("{tenant}*") == pattern.count("{tenant}"):
        raise ValueError('"{tenant}*" leaves open where the tenant ends. Put a separator between.')
    return pattern


class FilesSource(FileOptions, Spec, frozen=True):
    """A folder of CSV, xlsx or Parquet files."""

    kind: Literal["files"] = Field(description="CSV, xlsx and Parquet files in a folder.")
    path: Text = Field(description="The folder. The other settings here hold for all tables.")


class FilesTable(FileOptions, TableSpec, frozen=True):
    """One table, and the files that hold it."""

    files: Annotated[Text, AfterValidator(_pattern)] | None = Field(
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

    def in_path(self, placeholder: str) -> bool:
        return f"{{{placeholder}}}" in (self.files or "")


class FilesGateway(GatewaySpec):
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
        return super().has_tenants or any(spec.in_path("tenant") for spec in specs)

    def declared_tables(self) -> list[Table]:
        tables = []
        for table in super().declared_tables():
            spec = self.table_spec(table)
            by_tenant = spec.in_path("tenant") or has_declared_tenant(table, self)
            by_year = spec.in_path("year") or table.by_year
            tables.append(replace(table, by_tenant=by_tenant, by_year=by_year))
        return tables

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
        for table in self.declared_tables():
            spec, field = self.table_spec(table), f"datasets.{table.dataset}.{table.name}"
            if spec.in_path("year") and spec.year_source:
                yield field, "The fiscal year is given by the path and by a column", "Keep one."
            if spec.in_path("tenant") and (spec.shared or spec.tenant_column):
                yield field, "The path gives the tenant", "Remove `shared` and `tenant_column`."
