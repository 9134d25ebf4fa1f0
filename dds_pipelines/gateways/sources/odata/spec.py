"""The gateway files of an OData v4 service and of Business Central."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import Text
from dds_pipelines.gateways.connector import GatewaySpec, Table, TableSpec
from dds_pipelines.gateways.sources.presets import PresetGateway
from dds_pipelines.sources.http.spec import Server

PERIODS = "accountingPeriods"
_LAMBDA = re.compile(r"/(any|all)\s*\(", re.I)


class ODataServer(Server):
    """The settings that all OData services share."""

    page_size: PositiveInt = Field(5000, description="Rows wished for per page.")
    check_counts: bool = Field(
        True, description="Compare the rows read with $count. Turn off for a service without it."
    )


class ODataSource(ODataServer):
    """An OData v4 service."""

    kind: Literal["odata"] = Field(description="An OData v4 service, by its root.")


class BusinessCentralSource(ODataServer):
    """A Business Central environment."""

    kind: Literal["business_central"] = Field(description="Business Central, by its /api/v2.0.")
    parallel_requests: int = Field(
        4, ge=1, le=5, description="How many slices are requested side by side. It allows five."
    )


class ODataTable(TableSpec):
    """One entity set."""

    filter: Text | None = Field(None, description="An OData $filter that limits the rows.")
    table: Text | None = Field(
        None, description="The entity set or list, where the entry's name is another."
    )


class BusinessCentralTable(ODataTable):
    """One entity set, or a list within each row of another."""

    parent: Text | None = Field(
        None,
        description="The table whose rows hold these as a list, such as salesInvoices. Its "
        "`filter` and fiscal year then hold for them too.",
    )


class ODataGateway(GatewaySpec):
    """A gateway that reads an OData service."""

    source: ODataSource = Field(description="The service to read.")
    datasets: dict[Text, dict[Text, ODataTable]] = Field(  # type: ignore[assignment]
        description="The tables, by dataset and by the name of their entity set."
    )


class BusinessCentralGateway(PresetGateway):
    """A gateway that reads Business Central."""

    takes_other_tables: ClassVar[bool] = True

    source: BusinessCentralSource = Field(description="The environment to read.")
    datasets: dict[Text, dict[Text, BusinessCentralTable]] = Field(  # type: ignore[assignment]
        default_factory=dict,
        description="The entity sets, by dataset. Default: the general ledger and its master data.",
    )

    def preset(self) -> list[Table]:
        by_date, plain = BusinessCentralTable(date_column="postingDate"), BusinessCentralTable()
        return [
            Table("generalLedgerEntries", "accounting", spec=by_date),
            Table("companies", "master_data", False, False, spec=BusinessCentralTable(shared=True)),
            Table("accounts", "master_data", by_year=False, spec=plain),
            Table(PERIODS, "master_data", by_year=False, spec=plain),
        ]

    def ancestry(self, table: Table) -> list[Table]:
        """The entity set through which the table is reached, the lists between, and the table."""
        known, tables = {t.name: t for t in (*self.preset(), *self.chosen_tables())}, [table]
        while (parent := getattr(tables[0].spec, "parent", None)) and len(tables) <= len(known):
            tables.insert(0, known.get(parent) or Table(parent, "", spec=BusinessCentralTable()))
        return tables

    def declared_tables(self) -> list[Table]:
        return [
            replace(table, by_year=table.by_year or bool(self.ancestry(table)[0].spec.date_column))
            for table in self.chosen_tables()
        ]

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
        for table in self.chosen_tables():
            if getattr(self.ancestry(table)[0].spec, "parent", None):
                field = f"datasets.{table.dataset}.{table.name}"
                yield field, "The table is its own parent", "Remove `parent`."
        for dataset, tables in self.datasets.items():
            for name in (n for n, table in tables.items() if _LAMBDA.search(table.filter or "")):
                message = (
                    "Business Central ignores a filter with any() or all(), and sends all rows"
                )
                yield (
                    f"datasets.{dataset}.{name}.filter",
                    message,
                    "Filter by the set's own fields.",
                )
