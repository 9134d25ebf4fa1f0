"""An OData v4 service: types from $metadata, and counts checked against $count."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.connector import Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.api import ApiConnector, segment
from dds_pipelines.gateways.sources.declared import whole_piece
from dds_pipelines.gateways.sources.odata.metadata import Metadata
from dds_pipelines.gateways.sources.odata.spec import ODataGateway, ODataServer
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import LinkPaging, Listing
from dds_pipelines.sources.json.records import Records

_OR = re.compile(r"\bor\b", re.I)
_NESTED_LINK = re.compile(r".@(odata\.)?nextLink$")


class ODataConnector(ApiConnector):
    """Reads the entity sets of an OData v4 service."""

    ignored_fields = "[@#]"  # annotations, such as @odata.etag, and actions

    def __init__(self, server: ODataServer, context: Context, **headers: str) -> None:
        # $top would cap the whole result, so the page size is a preference in a header.
        headers |= {
            "Accept": "application/json;IEEE754Compatible=true",
            "Prefer": f"odata.maxpagesize={server.page_size}",
        }
        super().__init__(server, context, headers)
        self.server = server

    def tables(self) -> list[Table]:
        metadata, tables = Metadata(self.api), []
        for table in self.context.spec.declared_tables():
            try:
                tables.append(replace(table, columns=metadata.columns(table.name)))
            except BadData as error:
                tables.append(replace(table, error=error))
        return tables

    def tenants(self) -> list[Tenant]:
        return [Tenant(single)] if (single := self.context.spec.tenants.single) else []

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        yield whole_piece(table, self.context.spec)

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        return self.entities(table, listing_of(segment(table.name), own_filter(table)))

    def entities(self, table: Table, listing: Listing) -> Iterator[Rows]:
        before, found = self.count(listing), 0
        for rows in self.typed(table, map(_whole, Pages(self.api, listing))):
            found += len(rows.data)
            yield rows
        # Rows that are posted meanwhile may or may not be among those read.
        if before not in (None, found) and (after := self.count(listing)) != found:
            raise BadData(
                f"{table.name}: {found:,} rows arrived, but $count gave {before:,} before and "
                f"{after:,} after."
            )

    def count(self, listing: Listing) -> int | None:
        """Unlike $count=true, the path /$count is exact."""
        if not self.server.check_counts:
            return None
        with self.api.get(self.api.url(f"{listing.path}/$count", listing.query), "*/*") as response:
            text = (
                b"".join(islice(response.iter_bytes(64), 1)).decode("utf-8-sig", "replace").strip()
            )
        if not text.isdecimal():
            raise BadData(f"{listing.path}/$count is no number. Set `check_counts` to false.")
        return int(text)


def own_filter(table: Table) -> str | None:
    """The $filter that the table's entry gives, if any."""
    return getattr(table.spec, "filter", None)


def listing_of(path: str, *filters: str | None) -> Listing:
    """The paged request for an entity set's rows that pass all the filters."""
    given = [text for text in filters if text]
    joined = " and ".join(f"({text})" if _OR.search(text) else text for text in given)
    paging = LinkPaging(kind="link", field="@odata.nextLink")
    return Listing(
        path=path, query={"$filter": joined} if given else {}, rows="value", paging=paging
    )


def _whole(rows: Records) -> Records:
    if link := next(filter(_NESTED_LINK.search, rows.names), None):
        raise BadData(f'The server cut the nested list "{link.partition("@")[0]}" short.')
    return rows


def open_connector(spec: ODataGateway, context: Context) -> ODataConnector:
    """The connector for a gateway of this kind."""
    return ODataConnector(spec.source, context)
