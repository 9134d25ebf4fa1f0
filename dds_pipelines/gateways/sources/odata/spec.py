"""The gateway files of an OData v4 service and of Business Central."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import Text
from dds_pipelines.gateways.connector import GatewaySpec, Table, TableSpec
from dds_pipelines.gateways.sources.presets import PresetGateway
from dds_pipelines.sources.http.spec import Server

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


class ODataTable(TableSpec):
    """One entity set."""

    filter: Text | None = Field(None, description="An OData $filter that limits the rows.")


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
    datasets: dict[Text, dict[Text, ODataTable]] = Field(  # type: ignore[assignment]
        default_factory=dict,
        description="The entity sets, by dataset. Default: the general ledger and its master data.",
    )

    def preset(self) -> list[Table]:
        by_date = ODataTable(date_column="postingDate")
        return [
            Table("generalLedgerEntries", "accounting", spec=by_date),
            Table("companies", "master_data", False, False, spec=ODataTable(shared=True)),
            Table("accounts", "master_data", by_year=False, spec=ODataTable()),
            Table("accountingPeriods", "master_data", by_year=False, spec=ODataTable()),
        ]

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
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
