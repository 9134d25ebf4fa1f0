"""The gateway file of audit exports in the GDPdU description standard."""

from typing import ClassVar, Literal

from pydantic import Field

from dds_pipelines.config.model import Text
from dds_pipelines.gateways.config.table_spec import is_pattern, matches
from dds_pipelines.gateways.connector import Table, TableSpec
from dds_pipelines.gateways.sources.folder_spec import (
    FolderGateway,
    FolderSource,
    FolderTable,
    Pattern,
)
from dds_pipelines.sources.file_options import Encoding
from dds_pipelines.tabular.columns import ColumnType

DATASET = "audit"


class GdpduSource(FolderSource):
    """A folder of audit exports."""

    kind: Literal["gdpdu"] = Field(description="Audit exports (GDPdU, GoBD) with an index.xml.")
    files: Pattern = Field(
        "**/index.xml",
        description="Where the exports' index files are, with *, **, ?, {tenant} and {year}.",
    )
    encoding: Encoding | None = Field(None, description="Replaces what index.xml declares.")
    may_lack_files: bool = Field(
        False, description="A missing data file is an empty table, as some tills write it."
    )
    file_and_line: bool = Field(False, description="The default of the tables' `file_and_line`.")


class GdpduTable(FolderTable):
    """One table of an audit export, or a pattern for several."""

    table: Text | None = Field(
        None, description="Its name in index.xml, where the entry's name is another."
    )
    columns: dict[Text, ColumnType] = Field(
        default_factory=dict, description="Types that replace those of index.xml."
    )
    combine_exports: bool = Field(
        False, description="Several exports of one tenant and year each hold a part of the rows."
    )


class GdpduGateway(FolderGateway):
    """A gateway that reads audit exports."""

    brings_tables: ClassVar[bool] = True

    source: GdpduSource = Field(description="The folder to read.")
    datasets: dict[Text, dict[Text, GdpduTable]] = Field(  # type: ignore[assignment]
        default_factory=dict,
        description="The tables, by dataset and by name or pattern. Default: all.",
    )

    @property
    def has_tenants(self) -> bool:
        return super().has_tenants or "{tenant}" in self.source.files

    def pattern_of(self, spec: TableSpec) -> str:
        return self.source.files

    def declared_tables(self) -> list[Table]:
        return [table for table in super().declared_tables() if not is_pattern(table.name)]

    def would_take(self, table: str) -> bool:
        return self.by_pattern(table) is not None

    def by_pattern(self, name: str) -> Table | None:
        """The table that the first matching pattern makes of one that no entry names."""
        if not self.datasets:
            return Table(name, DATASET, spec=GdpduTable())
        patterns = (t for t in self.entries.values() if is_pattern(t.name))
        found = next((table for table in patterns if matches(table.name, name)), None)
        return found and Table(name, found.dataset, spec=found.spec)
