"""The columns of entity sets, from an OData v4 service's $metadata."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple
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


class Entity(NamedTuple):
    """The columns of a type of entity, and those of its key."""

    columns: list[Column]
    key: list[str]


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
        self.is_dataverse = any(name.startswith("Microsoft.Dynamics.CRM.") for name in self._types)

    def __contains__(self, entity_set: str) -> bool:
        return self._sets.get(entity_set) in self._types

    def entity(self, path: Sequence[str]) -> Entity:
        """The rows of an entity set, or of the lists that these links lead to from it."""
        if path[0] not in self:
            remedy = suggest(path[0], self._sets)
            raise BadData(f'The service has no entity set "{path[0]}". {remedy}')
        type_name = self._sets[path[0]]
        for parent, name in pairwise(path):
            links = {
                link.get("Name", ""): link.get("Type", "")[len("Collection(") : -1]
                for link in self._members(type_name, "{*}NavigationProperty")
                if link.get("Type", "").startswith("Collection(")
            }
            if (type_name := links.get(name, "")) not in self._types:
                raise BadData(f'{parent} has no list "{name}". {suggest(name, links)}')
        columns = [
            Column(field.get("Name", ""), self._column_type(field.get("Type", "")))
            for field in self._members(type_name, "{*}Property")
            if field.get("Type") != "Edm.Stream"  # not part of a row
        ]
        key = [part.get("Name", "") for part in self._members(type_name, "{*}Key/{*}PropertyRef")]
        return Entity(columns, key if {column.name for column in columns} >= set(key) else [])

    def _members(self, type_name: str, path: str, seen: Sequence[str] = ()) -> Iterator[Element]:
        """Those of its base types come first."""
        if type_name in self._types and type_name not in seen:
            declared = self._types[type_name]
            yield from self._members(declared.get("BaseType", ""), path, [*seen, type_name])
            yield from declared.iterfind(path)

    def _column_type(self, type_name: str) -> ColumnType:
        declared = self._types.get(type_name, Element(""))
        if type_name.startswith(("Collection(", "Edm.Geo")) or declared.tag.endswith("ComplexType"):
            return "json"
        return _TYPES.get(declared.get("UnderlyingType", type_name).removeprefix("Edm."), "text")


def _download(api: Api) -> Element:
    # The sets may lie within an entity, as in .../ODataV4/Company('CRONUS').
    is_within = api.url("").path.endswith(")/")
    url, parser, size = api.url("../$metadata" if is_within else "$metadata"), XMLParser(), 0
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
