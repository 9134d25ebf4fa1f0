"""The gateway file of DATEVconnect Accounting."""

from functools import cache
from typing import Literal

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.gateways.connector import Table, TableSpec
from dds_pipelines.gateways.sources.presets import PresetGateway, read_preset
from dds_pipelines.sources.http.spec import Server, WebAddress
from dds_pipelines.tabular.columns import ColumnType

CLIENTS, FISCAL_YEARS = "clients", "fiscal-years"


class Endpoint(Spec):
    """An entry of datevconnect.yaml."""

    dataset: str
    columns: dict[str, ColumnType]
    query: dict[str, str] = Field(default_factory=dict)
    paged: bool = True
    key: str | None = None
    parent: str | None = None


@cache
def endpoints() -> dict[str, Endpoint]:
    """The endpoints of the DATEVconnect preset, by table name."""
    return {
        name: Endpoint(dataset=dataset, **entry)
        for dataset, entries in read_preset("datevconnect").items()
        for name, entry in entries.items()
    }


class DatevSource(Server):
    """A DATEVconnect server."""

    kind: Literal["datevconnect"] = Field(description="DATEVconnect Accounting.")
    url: WebAddress = Field(
        "http://localhost:58454/datev/api/accounting/v1",
        description="From another machine, https://HOST:58452/datev/api/accounting/v1.",
    )
    page_size: PositiveInt = Field(1000, description="Rows asked for per page.")
    posting_days: int = Field(
        31,
        ge=1,
        le=366,
        description="Postings are fetched in ranges of so many days. Keep each under 100,000.",
    )
    compare_balances: bool = Field(
        True, description="Warn where an account's postings do not add up to its balance."
    )


class DatevTable(TableSpec):
    """One table of DATEVconnect."""

    columns: dict[Text, ColumnType] = Field(
        default_factory=dict, description="Types of fields that the preset lacks."
    )


class DatevGateway(PresetGateway):
    """A gateway that reads DATEVconnect."""

    source: DatevSource = Field(description="The DATEV installation to read.")
    datasets: dict[Text, dict[Text, DatevTable]] = Field(  # type: ignore[assignment]
        default_factory=dict, description="The tables, by dataset and name. Default: all."
    )

    def preset(self) -> list[Table]:
        return [
            Table(name, endpoint.dataset, by_year=name != CLIENTS, spec=DatevTable())
            for name, endpoint in endpoints().items()
        ]
