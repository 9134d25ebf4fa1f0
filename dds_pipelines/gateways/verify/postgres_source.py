"""A table of a PostgreSQL source, which hashes its rows itself and sends only those that differ."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.base import Source
from dds_pipelines.gateways.sources.sql.database import Query
from dds_pipelines.gateways.sources.sql.part import Part
from dds_pipelines.gateways.sources.sql.source import SqlSource
from dds_pipelines.gateways.verify.digests import Buckets, HashedRows


class PostgresTable:
    """The parts of one table, all of which lie on PostgreSQL servers."""

    def __init__(self, parts: Sequence[Part], spill: TableSpill) -> None:
        self._parts, self._spill = parts, spill

    @classmethod
    def of(cls, source: Source, spill: TableSpill) -> Self | None:
        """None unless each part can hash the staged columns as staging does."""
        parts = source.parts(spill.table) if isinstance(source, SqlSource) else ()
        can_hash = all(
            [field.column.name for field in part.fields] == list(spill.staged_types)
            and part.db.staged_values(part.fields, spill.staged_types)
            for part in parts
        )
        return cls(parts, spill) if parts and can_hash else None

    def buckets(self, keys: Collection[TenantYear]) -> list[Buckets]:
        """Of these slices, for each part."""
        return [self._rows(part, query).buckets() for part, query in self._queries(keys)]

    def read(self, keys: Collection[TenantYear], buckets: Collection[int]) -> None:
        """Spill the rows of these slices that lie in these buckets."""
        for part, query in self._queries(keys):
            condition = self._rows(part, query).within(buckets)
            part.db.spill(replace(query, condition=condition, in_any_order=True), self._spill)

    def _queries(self, keys: Collection[TenantYear]) -> list[tuple[Part, Query]]:
        return [
            (part, part.query(own))
            for part in self._parts
            if (own := [key for key in keys if part.tenant in (None, key.tenant)])
        ]

    def _rows(self, part: Part, query: Query) -> HashedRows:
        types = self._spill.staged_types
        place = f"({query.tenant or 'NULL'})::text", f"({query.year or 'NULL'})::integer"
        values = part.db.staged_values(query.fields, types)
        return HashedRows(
            part.db.rows, query.source, query.condition, place, values, [*types.values()]
        )
