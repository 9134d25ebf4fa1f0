"""What the gateway files of all folders have in common."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, Field

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.config.spec import Tenants
from dds_pipelines.gateways.connector import GatewaySpec, Table, TableSpec
from dds_pipelines.gateways.sources.declared import has_declared_tenant
from dds_pipelines.gateways.sources.sql.spec import TenantColumnNames, Via
from dds_pipelines.sources.archives.member import Limits
from dds_pipelines.sources.file_options import Encoding


def _pattern(written: str) -> str:
    pattern = written.replace("\\", "/").removeprefix("./")
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise ValueError("The pattern leaves the folder. Start it at `source.path`.")
    if unknown := set(re.findall(r"\{(.*?)\}", pattern)) - {"tenant", "year"}:
        raise ValueError(f"{{{unknown.pop()}}} is unknown. Use {{tenant}} or {{year}}.")
    if 0 < pattern.count("{tenant}*") == pattern.count("{tenant}"):
        raise ValueError('"{tenant}*" leaves open where the tenant ends. Put a separator between.')
    return pattern


Pattern = Annotated[Text, AfterValidator(_pattern)]


class FolderSource(Spec):
    """A folder of files."""

    path: Text = Field(description="The folder, which is searched with its subfolders, or a ZIP.")
    encodings: dict[Text, Encoding] = Field(
        default_factory=dict, description="By tenant, where its files differ from `encoding`."
    )
    limits: Limits = Field(default_factory=Limits, description="Of each ZIP or gzip file.")


class FolderTenants(Tenants):
    """How the tenants in files are told apart, unless by their paths."""

    column: TenantColumnNames | None = Field(  # type: ignore[assignment]
        None, description="The column that holds a row's tenant, or a list of several."
    )


class FolderTable(TableSpec):
    """A table that is read from files."""

    tenant_column: TenantColumnNames | None = Field(  # type: ignore[assignment]
        None, description="Replaces `tenants.column` here."
    )
    via: Via | None = Field(
        None, description="The parent table that gives a row the tenant or year that it lacks."
    )
    file_and_line: bool = Field(
        False, description="Add the columns _file and _line, which say where each row stands."
    )


class FolderGateway(GatewaySpec):
    """A gateway whose tenants and years may come from paths, columns or parent tables."""

    tenants: FolderTenants = Field(
        default_factory=FolderTenants,
        description="How tenants are told apart. Default: by the path, or there is one.",
    )

    def pattern_of(self, spec: TableSpec) -> str:
        """The pattern of the table's files, if it has one."""
        raise NotImplementedError

    def in_path(self, spec: TableSpec, placeholder: str) -> bool:
        return f"{{{placeholder}}}" in self.pattern_of(spec)

    @property
    def entries(self) -> dict[str, Table]:
        return {table.name: table for table in super().declared_tables()}

    def split(self, table: Table, children: tuple[str, ...] = ()) -> Table:
        """The table with the tenants, years and parents that the gateway's file gives it."""
        spec, via = table.spec, getattr(table.spec, "via", None)
        by_tenant = self.in_path(spec, "tenant") or has_declared_tenant(table, self)
        by_year, parents = self.in_path(spec, "year") or bool(spec.year_source), []
        if via and via.table in self.entries and via.table not in children:
            parent = self.split(self.entries[via.table], (*children, table.name))
            by_tenant |= parent.by_tenant and not spec.shared
            by_year, parents = by_year or parent.by_year, [parent.name, *parent.parents]
        return Table(table.name, table.dataset, by_tenant, by_year, spec=spec, parents=parents)

    def declared_tables(self) -> list[Table]:
        return list(map(self.split, self.entries.values()))

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
        entries = self.entries
        for table in map(self.split, entries.values()):
            spec, field = table.spec, f"datasets.{table.dataset}.{table.name}"
            if self.in_path(spec, "year") and spec.year_source:
                yield field, "The fiscal year is given by the path and by a column", "Keep one."
            if self.in_path(spec, "tenant") and (spec.shared or spec.tenant_column):
                yield field, "The path gives the tenant", "Remove `shared` and `tenant_column`."
            if not (via := getattr(spec, "via", None)):
                continue
            if via.table not in entries:
                yield field, f'There is no table "{via.table}"', suggest(via.table, entries)
            elif self._circles(table):
                yield field, "The table is its own parent", "Remove `via`."
            elif via.app:
                yield f"{field}.via.app", "Only Navision's tables have an app", "Remove it."
        specs = [table.spec for table in entries.values()] or [TableSpec()]
        if self.source.encodings and not any(self.in_path(spec, "tenant") for spec in specs):
            yield "source.encodings", "No path gives a tenant", "Use {tenant} in `files`."

    def _circles(self, table: Table) -> bool:
        """Whether the chain of parents leads back to the table."""
        via = getattr(self.entries[table.parents[-1]].spec, "via", None)
        return via is not None and via.table == table.name
