"""The columns of entity sets, from an OData v4 service's $metadata."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, XMLParser

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.sources.http.client import Api, shown
from dds_pipelines.tabular.columns import Column, ColumnType

MAX_METADATA_BYTES = 64 * 2**20

_TYPES: dict[str, ColumnType] = {
    **dict.fromkeys(("Byte", "SByte", "Int16", "Int32", "Int64"), "integer"),
    **dict.fromkeys(("Single", "Double"), "float"),
    "Decimal": "decimal",
    "Boolean": "boolean",
    "Date": "date",
    "DateTimeOffset": "timestamptz",
}


class Metadata:
    """The entity sets and types that a service's $metadata declares."""

    def __init__(self, api: Api) -> None:
        root = _download(api)
        self._types = {
            f"{prefix}.{entry.get('Name')}": entry
            for schema in root.iterfind(".//{*}Schema")
            for prefix in (schema.get("Namespace"), schema.get("Alias"))
            for entry in schema
            if prefix and entry.tag.endswith(("Type", "TypeDefinition"))
        }
        # A set that exists only inside a company is declared as a link from it.
        self._sets = {
            link.get("Name", ""): link.get("Type", "").removeprefix("Collection(").rstrip(")")
            for link in root.iterfind(".//{*}NavigationProperty[@ContainsTarget='true']")
        } | {
            entry.get("Name", ""): entry.get("EntityType", "")
            for entry in root.iterfind(".//{*}EntitySet")
        }

    def columns(self, entity_set: str) -> list[Column]:
        if self._sets.get(entity_set) not in self._types:
            remedy = suggest(entity_set, self._sets)
            raise BadData(f'The service has no entity set "{entity_set}". {remedy}')
        return [
            Column(field.get("Name", ""), self._column_type(field.get("Type", "")))
            for field in self._properties(self._sets[entity_set], set())
            if field.get("Type") != "Edm.Stream"  # not part of a row
        ]

    def _properties(self, type_name: str, seen: set[str]) -> Iterator[Element]:
        if type_name in self._types and type_name not in seen:
            declared = self._types[type_name]
            yield from self._properties(declared.get("BaseType", ""), seen | {type_name})
            yield from declared.iterfind("{*}Property")

    def _column_type(self, type_name: str) -> ColumnType:
        declared = self._types.get(type_name, Element(""))
        if type_name.startswith(("Collection(", "Edm.Geo")) or declared.tag.endswith("ComplexType"):
            return "json"
        return _TYPES.get(declared.get("UnderlyingType", type_name).removeprefix("Edm."), "text")


def _download(api: Api) -> Element:
    url, parser, size = api.url("$metadata"), XMLParser(), 0
    try:
        with api.get(url, accept="application/xml") as response:
            for chunk in response.iter_bytes():
                if (size := size + len(chunk)) > MAX_METADATA_BYTES:
                    raise BadData(f"{shown(url)} is larger than 64 MB.")
                parser.feed(chunk)
        root: Element = parser.close()
    except ParseError as error:
        raise BadData(f"{shown(url)} is not XML: {error}.") from None
    if not root.get("Version", "").startswith("4"):
        raise BadData(f"{shown(url)} does not describe an OData v4 service. Check `url`.")
    return root
