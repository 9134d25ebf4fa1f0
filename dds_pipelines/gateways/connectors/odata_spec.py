"""The gateway files of an OData v4 service and of Business Central."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import Text
from dds_pipelines.gateways.connector import Connector, Context, GatewaySpec, Table, TableSpec
from dds_pipelines.gateways.connectors.presets import PresetGateway, read_preset
from dds_pipelines.sources.http_spec import Server


class ODataServer(Server):
    page_size: PositiveInt = Field(5000, description="Rows wished for per page.")
    check_counts: bool = Field(
        True, description="Compare the rows read with $count. Turn off for a service without it."
    )


class ODataSource(ODataServer):
    kind: Literal["odata"] = Field(description="An OData v4 service, by its root.")


class BusinessCentralSource(ODataServer):
    kind: Literal["business_central"] = Field(description="Business Central, by its /api/v2.0.")


class ODataTable(TableSpec):
    filter: Text | None = Field(None, description="An OData $filter that limits the rows.")


class ODataGateway(GatewaySpec):
    source: ODataSource = Field(description="The service to read.")
    datasets: dict[Text, dict[Text, ODataTable]] = Field(  # type: ignore[assignment]
        description="The tables, by dataset and by the name of their entity set."
    )

    def open(self, context: Context) -> Connector:
        from dds_pipelines.gateways.connectors.odata import ODataConnector

        return ODataConnector(self.source, context)


class BusinessCentralGateway(PresetGateway):
    takes_other_tables: ClassVar[bool] = True

    source: BusinessCentralSource = Field(description="The environment to read.")
    datasets: dict[Text, dict[Text, ODataTable]] = Field(  # type: ignore[assignment]
        default_factory=dict,
        description="The entity sets, by dataset. Default: the general ledger and its master data.",
    )

    def open(self, context: Context) -> Connector:
        from dds_pipelines.gateways.connectors.business_central import BusinessCentralConnector

        return BusinessCentralConnector(self.source, context)

    def preset(self) -> list[Table]:
        return [
            Table(name, dataset, not spec.shared, bool(spec.year_source), spec=spec)
            for dataset, entries in read_preset("business_central.yaml").items()
            for name, spec in ((name, ODataTable(**entry)) for name, entry in entries.items())
        ]
