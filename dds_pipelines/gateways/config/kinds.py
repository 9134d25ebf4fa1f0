"""The kinds of source, and the model that a gateway file of each kind follows."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Annotated, Any, Union

from pydantic import Discriminator, Tag

from dds_pipelines.core.errors import InvalidConfig, Problem, describe, suggest
from dds_pipelines.gateways.config.spec import GatewaySpec

ENTRY_POINTS = "dds_pipelines.connectors"
_SOURCES = "dds_pipelines.gateways.sources"
# For each kind: the model of its file, and what opens it. Only a run imports the latter.
BUILT_IN = {
    "sql": ("sql.spec:SqlGateway", "sql.source:SqlSource"),
    "files": ("files.spec:FilesGateway", "files.connector:FilesConnector"),
    "datev_extf": ("datev_extf.spec:ExtfGateway", "datev_extf.connector:ExtfConnector"),
    "gdpdu": ("gdpdu.spec:GdpduGateway", "gdpdu.connector:GdpduConnector"),
    "http": ("http.spec:HttpGateway", "http.connector:HttpConnector"),
    "datevconnect": ("datevconnect.spec:DatevGateway", "datevconnect.connector:DatevConnector"),
    "odata": ("odata.spec:ODataGateway", "odata.connector:ODataConnector"),
    "business_central": (
        "odata.spec:BusinessCentralGateway",
        "odata.business_central:BusinessCentralConnector",
    ),
}


def kind_of(document: Any) -> str | None:
    """The `source.kind` of a gateway file, if it has one."""
    source = document.get("source") if isinstance(document, dict) else None
    kind = source.get("kind") if isinstance(source, dict) else None
    return kind if isinstance(kind, str) else None


def model_of(document: Any, file: str) -> type[GatewaySpec]:
    """The model that validates a gateway file of this kind, built in or installed."""
    if (kind := kind_of(document)) is None:
        remedy = 'Write it like `source: {kind: sql, url: "${ERP_URL}"}`.'
        raise InvalidConfig(Problem(file, "source.kind", "This field is required", remedy))
    if kind in BUILT_IN:
        return _built_in_model(kind)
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
    """The union of the built-in models, for the JSON Schema and the reference."""
    models = [Annotated[_built_in_model(kind), Tag(kind)] for kind in BUILT_IN]
    return Annotated[Union[tuple(models)], Discriminator(kind_of)]  # noqa: UP007


def opener_of(spec: GatewaySpec) -> Callable[[Any], Any]:
    """The function that opens the gateway's source or connector, given a `Context`."""
    kind = spec.source.kind
    if kind in BUILT_IN and type(spec).open is GatewaySpec.open:
        return partial(resolve_name(f"{_SOURCES}.{BUILT_IN[kind][1]}"), spec)
    return spec.open


def _built_in_model(kind: str) -> type[GatewaySpec]:
    return _imported(f"{_SOURCES}.{BUILT_IN[kind][0]}")


def _imported(path: str) -> type[GatewaySpec]:
    model: type[GatewaySpec] = resolve_name(path)
    if not issubclass(model, GatewaySpec):
        raise TypeError("it is not a subclass of GatewaySpec")
    return model
