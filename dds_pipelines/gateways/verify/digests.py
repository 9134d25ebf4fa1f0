"""Content digests, by which the database servers compare rows without sending them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dds_pipelines.gateways.config.selection import TenantYear, shared_key
from dds_pipelines.gateways.differences import row_hash
from dds_pipelines.gateways.sources.model import Sum, as_sum

# By bucket: the number of rows, and the sum of their hashes.
Buckets: TypeAlias = dict[int, tuple[int, int]]

_BUCKETS = 2**16


@dataclass(frozen=True, slots=True)
class Content:
    """What one side holds in a slice."""

    rows: int = 0
    sums: Mapping[str, Sum] = field(default_factory=dict)
    # The sum of the rows' hashes, so their order does not matter.
    hashes: int = 0

    @property
    def digest(self) -> str:
        return f"{self.hashes % 2**64:016x}"

    def matches(self, other: "Content") -> bool:
        return (self.rows, self.hashes) == (other.rows, other.hashes)


@dataclass(frozen=True)
class HashedRows:
    """Some rows on a PostgreSQL server, and the queries that sum them up."""

    fetch: Callable[[str], Iterable[Sequence[Any]]]
    # What follows FROM, and what follows WHERE.
    relation: str
    condition: str
    # The expressions for a row's tenant and year, and for its values.
    place: tuple[str, str]
    values: Sequence[str]
    types: Sequence[str]

    def contents(self, summed: Mapping[str, str]) -> dict[TenantYear, Content]:
        """By slice. `summed` has the expression of each column that is added up."""
        totals = [
            "count(*)",
            *(f"sum({v})" for v in (row_hash(self.values, self.types), *summed.values())),
        ]
        query = f"""SELECT {", ".join([*self.place, *totals])}
            FROM {self.relation} WHERE {self.condition} GROUP BY 1, 2"""
        return {
            shared_key(tenant, year): Content(
                rows, dict(zip(summed, map(as_sum, sums), strict=True)), int(hashes)
            )
            for tenant, year, rows, hashes, *sums in self.fetch(query)
        }

    def buckets(self) -> Buckets:
        """A row's hash decides its bucket, so this needs no key and no order."""
        # OFFSET keeps the server from hashing each row twice.
        query = f"""SELECT hash & {_BUCKETS - 1}, count(*), sum(hash)
            FROM (SELECT {self._hash} FROM {self.relation} WHERE {self.condition} OFFSET 0)
                AS hashed (hash) GROUP BY 1"""
        return {bucket: (rows, int(hashes)) for bucket, rows, hashes in self.fetch(query)}

    def within(self, buckets: Iterable[int]) -> str:
        """The condition for those of its rows that lie in these buckets."""
        bits = bytearray(_BUCKETS // 8)
        for bucket in buckets:
            bits[bucket // 8] |= 1 << bucket % 8
        bit = f"get_bit(decode('{bits.hex()}', 'hex'), ({self._hash} & {_BUCKETS - 1})::integer)"
        return f"({self.condition}) AND {bit} = 1"

    @property
    def _hash(self) -> str:
        return row_hash([*self.place, *self.values], ["text", "integer", *self.types])


def differing_buckets(source: Iterable[Buckets], staged: Buckets) -> set[int]:
    """Those in which the source's parts, taken together, differ from staging."""
    left = dict(staged)
    for part in source:
        for bucket, (rows, hashes) in part.items():
            rows_left, hashes_left = left.get(bucket, (0, 0))
            left[bucket] = rows_left - rows, hashes_left - hashes
    return {bucket for bucket, rest in left.items() if rest != (0, 0)}
