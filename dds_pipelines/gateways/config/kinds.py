"""The kinds of source, and the model that a gateway file of each kind follows."""

from importlib import import_module
from importlib.metadata import entry_points
from typing import Annotated, Any, Union

from pydantic import Discriminator, Tag

from dds_pipelines.core.errors import InvalidConfig, Problem, describe, suggest
from dds_pipelines.gateways.config.spec import GatewaySpec

ENTRY_POINTS = "dds_pipelines.connectors"
BUILT_IN = {
    "sql": "dds_pipelines.gateways.sources.sql.spec:SqlGateway",
    "files": "dds_pipelines.gateways.sources.files.spec:FilesGateway",
    "datev_extf": "dds_pipelines.gateways.sources.datev_extf.spec:ExtfGateway",
    "http": "dds_pipelines.gateways.sources.http.spec:HttpGateway",
    "datevconnect": "dds_pipelines.gateways.sources.datevconnect.spec:DatevGateway",
    "odata": "dds_pipelines.gateways.sources.odata.spec:ODataGateway",
    "business_central": "dds_pipelines.gateways.sources.odata.spec:BusinessCentralGateway",
}


def kind_of(document: Any) -> str | None:
    source = document.get("source") if isinstance(document, dict) else None
    kind = source.get("kind") if isinstance(source, dict) else None
    return kind if isinstance(kind, str) else None


def model_of(document: Any, file: str) -> type[GatewaySpec]:
    if (kind := kind_of(document)) is None:
        remedy = 'Write it like `source: {kind: sql, url: "${ERP_URL}"}`.'
        raise InvalidConfig(Problem(file, "source.kind", "This field is required", remedy))
    if kind in BUILT_IN:
        return _imported(BUILT_IN[kind])
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    if kind not in installed:
        remedy = suggest(kind, [*BUILT_IN, *installed])
        raise InvalidConfig(Problem(file, "source.kind", f'"{kind}" is unknown', remedy))
    try:
        return _imported(installed[kind])
    except Exception as error:
        message = f"The connector {installed[kind]} cannot be loaded: {describe(error)}"
        raise InvalidConfig(Problem(file, "source.kind", message, "Mend its package.")) from None


def any_built_in() -> Any:
    """One type for the JSON Schema and the reference."""
    models = [Annotated[_imported(path), Tag(kind)] for kind, path in BUILT_IN.items()]
    return Annotated[Union[tuple(models)], Discriminator(kind_of)]  # noqa: UP007


def _imported(path: str) -> type[GatewaySpec]:
    module, _, name = path.partition(":")
    model: type[GatewaySpec] = getattr(import_module(module), name)
    if not issubclass(model, GatewaySpec):
        raise TypeError("it is not a subclass of GatewaySpec")
    return model
