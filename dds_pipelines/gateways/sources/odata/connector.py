"""An OData v4 service: types from $metadata, and counts checked against $count."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.privacy import ColumnRules
from dds_pipelines.gateways.connector import Context, GatewaySpec, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.api import ApiConnector, segment
from dds_pipelines.gateways.sources.declared import whole_piece
from dds_pipelines.gateways.sources.odata.metadata import Metadata
from dds_pipelines.gateways.sources.odata.spec import ODataServer
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import LinkPaging, Listing
from dds_pipelines.sources.json.records import Records

_OR = re.compile(r"\bor\b", re.I)
_COUNT = re.compile(rb'"@(?:odata\.)?count" *: *"?(\d+)')
# Dataverse counts no further in its standard and its elastic tables.
_DATAVERSE_CAPS = (5000, 500)
_NESTED_LINK = re.compile(r".@(odata\.)?nextLink$")


class ODataConnector(ApiConnector):
    """Reads the entity sets of an OData v4 service."""

    ignored_fields = "[@#]"  # annotations, such as @odata.etag, and actions

    def __init__(self, spec: GatewaySpec, context: Context, **headers: str) -> None:
        server: ODataServer = spec.source
        # $top would cap the whole result, so the page size is a preference in a header.
        headers |= {
            "Accept": "application/json;IEEE754Compatible=true",
            "Prefer": f"odata.maxpagesize={server.page_size}",
        }
        super().__init__(server, context, headers)
        self.server = server

    @cached_property
    def metadata(self) -> Metadata:
        return Metadata(self.api)

    def tables(self) -> list[Table]:
        metadata, tables = self.metadata, []
        for table in self.context.spec.declared_tables():
            try:
                tables.append(self.described(table, metadata))
            except BadData as error:
                tables.append(replace(table, error=error))
        return tables

    def described(self, table: Table, metadata: Metadata) -> Table:
        """The table with its columns and its key."""
        return replace(table, **metadata.entity([set_of(table)])._asdict())

    def tenants(self) -> list[Tenant]:
        return [Tenant(single)] if (single := self.context.spec.tenants.single) else []

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        yield whole_piece(table, self.context.spec)

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        return self.entities(table, listing_of(segment(set_of(table)), own_filter(table)))

    def entities(self, table: Table, listing: Listing) -> Iterator[Rows]:
        """The table's rows, without asking for its excluded columns."""
        rules = ColumnRules.of(self.context.spec, table.name)
        kept = [column.name for column in table.columns if not rules.excludes(column.name)]
        if 0 < len(kept) < len(table.columns):
            listing = with_options(listing, select=",".join(kept))
        return self.typed(table, map(whole, self.counted_pages(table, listing)))

    def counted_pages(self, table: Table, listing: Listing) -> Iterator[Records]:
        """The pages of the list. It fails at the end unless their rows are as many as $count."""
        before, found = self.count(listing), 0
        for rows in Pages(self.api, listing):
            found += len(rows)
            yield rows
        # Rows that are posted meanwhile may or may not be among those read.
        if not self._agrees(before, found) and not self._agrees(
            after := self.count(listing), found
        ):
            raise BadData(
                f"{table.name}: {found:,} rows arrived, but $count gave {before:,} before and "
                f"{after:,} after."
            )

    def _agrees(self, count: int | None, found: int) -> bool:
        is_capped = self.metadata.is_dataverse and count in _DATAVERSE_CAPS
        return count is None or count == found or (is_capped and found > count)

    def count(self, listing: Listing) -> int | None:
        """Unlike $count=true, the path /$count is exact."""
        if not self.server.check_counts:
            return None
        query = {name: value for name, value in listing.query.items() if name == "$filter"}
        if self.metadata.is_dataverse:
            # It documents a filtered count only in this form.
            url = self.api.url(listing.path, query | {"$count": "true", "$top": "1"})
            with self.api.get(url) as response:
                found = _COUNT.search(b"".join(islice(response.iter_bytes(2**16), 1)))
            text = found[1].decode() if found else ""
        else:
            with self.api.get(self.api.url(f"{listing.path}/$count", query), "*/*") as response:
                text = b"".join(islice(response.iter_bytes(64), 1)).decode("utf-8-sig", "replace")
        text = text.strip()
        if not text.isdecimal():
            raise BadData(f"{listing.path}/$count is no number. Set `check_counts` to false.")
        return int(text)


def set_of(table: Table) -> str:
    """The name that the service has for the table."""
    return getattr(table.spec, "table", None) or table.name


def with_options(listing: Listing, **options: str) -> Listing:
    """The request with further options, which are named without their $."""
    added = {f"${name}": value for name, value in options.items()}
    return listing.model_copy(update={"query": listing.query | added})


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


def whole(rows: Records) -> Records:
    """The rows, unless a list within them is only a first page."""
    if link := next(filter(_NESTED_LINK.search, rows.names), None):
        raise BadData(f'The server cut the nested list "{link.partition("@")[0]}" short.')
    return rows
