"""The rows of one staging table."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from psycopg import sql

from dds_pipelines.gateways.config.selection import Selection, TenantYear, shared_key
from dds_pipelines.gateways.differences import slice_fields
from dds_pipelines.gateways.refresh.spill_file import SpillCursor, SpilledFields, TableSpill
from dds_pipelines.gateways.sources.model import EXACT, Sum, Table, as_sum
from dds_pipelines.gateways.staging.names import (
    FISCAL_YEAR,
    SOURCE_ID,
    TENANT,
    any_key,
    literal,
    one_of,
    quote,
    staged_column_name,
    staged_table_name,
)
from dds_pipelines.storage.connections import Connection
from dds_pipelines.storage.copy import copy_bytes

# Other writers extend a table by up to 512 pages at a time, and leave most of them empty.
_SPARE_PAGES = 1024
_FEW_SEGMENTS = 16
_HASHABLE = ("smallint", "integer", "bigint", "uuid", "date")
# The planner cannot guess how few groups there are, and would sort every row instead.
FEW_GROUPS = "SET enable_sort = off; SET jit = off; SET parallel_tuple_cost = 0.001"


@dataclass(frozen=True, slots=True)
class Totals:
    """The row count and the sums of one slice."""

    rows: int
    sums: dict[str, Sum]
    # The first and the last row's place: with them, a table needs no index to find a slice.
    places: tuple[str, str] | None = None

    def plus(self, other: "Totals", sign: int = 1) -> "Totals":
        sums = {
            name: as_sum(
                EXACT.fma(Decimal(other.sums.get(name, 0)), sign, Decimal(self.sums.get(name, 0)))
            )
            for name in self.sums | other.sums
        }
        return Totals(self.rows + sign * other.rows, sums)

    @property
    def is_finite(self) -> bool:
        """Whether rows can be subtracted from it. A NaN would stay."""
        return not any(isinstance(total, str) for total in self.sums.values())


NOTHING = Totals(0, {})


@dataclass(frozen=True)
class Held:
    """A staging table within a transaction."""

    types: Mapping[str, str]
    # A cheap condition that most often finds all the rows that the transaction goes on to write.
    new_rows: str
    # The condition for the rows that the transaction has not written.
    old_rows: str


def own_columns(table: Table) -> dict[str, str]:
    """The gateway's own columns, which come first in each spilled row, with their types."""
    year = {FISCAL_YEAR: "integer"} if table.by_year else {}
    return year | ({TENANT: "text"} if table.by_tenant else {}) | {SOURCE_ID: "integer"}


class StagingTable:
    """Counts, deletes and copies one DatenquellenID's rows in a staging table."""

    def __init__(self, schema: str, source_id: int, table: Table) -> None:
        self.table, self.source_id = table, source_id
        self.name = quote(schema, staged_table_name(table.name))

    def chosen_totals(
        self, target: Connection, selection: Selection, summed: Sequence[str]
    ) -> dict[TenantYear, Totals]:
        conditions = [f"{quote(SOURCE_ID)} = {self.source_id}"]
        if self.table.by_tenant and selection.tenants is not None:
            conditions.append(one_of(TENANT, selection.tenants, literal))
        if self.table.by_year and (bounds := selection.year_bounds):
            conditions.append(f"{FISCAL_YEAR} BETWEEN {bounds[0]} AND {bounds[1]}")
        return self.totals(target, f"{self.name} WHERE {' AND '.join(conditions)}", summed, True)

    def slices(self, target: Connection) -> set[TenantYear]:
        """Those that hold rows. It scans the table."""
        return set(
            self.totals(target, f"{self.name} WHERE {quote(SOURCE_ID)} = {self.source_id}", ())
        )

    def delete(
        self,
        target: Connection,
        keys: list[TenantYear],
        known: list[Totals] | None,
        held: Held | None = None,
    ) -> None:
        """`known` are the slices' totals, if no run has written to them since those were taken.

        With `held`, the rows that this transaction has written stay.
        """
        statement = f"DELETE FROM {self.name} WHERE {self.holds(keys)}"
        statement += f" AND {held.old_rows}" if held else ""
        if known is not None and not any(totals.rows for totals in known):
            return
        if known and (places := [place for totals in known for place in totals.places or ()]):
            ordered = sorted(places, key=lambda place: tuple(map(int, place[1:-1].split(","))))
            within = f"ctid BETWEEN '{ordered[0]}' AND '{ordered[-1]}'"
            if target.execute(f"{statement} AND {within}").rowcount == sum(t.rows for t in known):
                return
        target.execute(statement)

    def lock(self, target: Connection) -> None:
        """Keeps TRUNCATE and changes of its columns away until the transaction ends."""
        target.execute(f"LOCK TABLE {self.name} IN ROW EXCLUSIVE MODE")

    def held(self, target: Connection) -> Held:
        """After `lock`, and before the first row is written."""
        table = f"{literal(self.name)}::regclass"
        [(pages, transaction, types)] = target.execute(f"""
            SELECT pg_relation_size({table}) / current_setting('block_size')::integer,
                txid_current() % {2**32},
                json_object_agg(attname, format_type(atttypid, atttypmod) ORDER BY attnum)
            FROM pg_attribute WHERE attrelid = {table} AND attnum > 0""")
        page = max(pages - _SPARE_PAGES, 0)
        return Held(
            types, f"ctid >= '({page},0)' AND xmin = '{transaction}'", f"xmin <> '{transaction}'"
        )

    def copy(
        self,
        target: Connection,
        layout: SpilledFields,
        chunks: Iterable[tuple[bytes, int]],
        advance: Callable[[int], None],
        staged_types: Mapping[str, str],
        into: str | None = None,
    ) -> None:
        """Append spilled rows to the table, or `into` another that has its columns."""
        into = into or self.name
        own = own_columns(self.table)
        names = [*own, *map(staged_column_name, layout.columns)]
        listed = ", ".join(map(quote, names))
        if layout.types is None:
            _copy(target, f"{into} ({listed})", "text", chunks, advance)
            return
        sent = dict(zip(names, [*own.values(), *layout.types], strict=True))
        if all(staged_types.get(name, kind) == kind for name, kind in sent.items()):
            _copy(target, f"{into} ({listed})", "binary", chunks, advance)
            return
        # A column was widened after these rows were read, and binary COPY converts nothing.
        columns = ", ".join(f"{quote(name)} {kind}" for name, kind in sent.items())
        target.execute(f"CREATE TEMP TABLE _dds_narrow ({columns})")
        _copy(target, "_dds_narrow", "binary", chunks, advance)
        values = ", ".join(f"{quote(n)}::text::{staged_types.get(n, 'text')}" for n in names)
        target.execute(f"""INSERT INTO {into} ({listed}) SELECT {values} FROM _dds_narrow;
            DROP TABLE _dds_narrow""")

    def written_totals(
        self,
        target: Connection,
        keys: list[TenantYear],
        summed: Sequence[str],
        held: Held | None,
        rows: int,
    ) -> dict[TenantYear, Totals]:
        """Of these slices, into which this transaction has written `rows`."""
        if held:
            found = self.totals(target, f"{self.name} WHERE {held.new_rows}", summed)
            found = {key: found[key] for key in keys if key in found}
            if sum(totals.rows for totals in found.values()) == rows:
                return found
        return self.totals(target, self.rows_of(keys), summed)

    def sharing_keys(
        self, target: Connection, added: str, others: Collection[TenantYear]
    ) -> list[tuple[TenantYear, TenantYear]]:
        """Pairs of a slice of the `added` rows and one of the `others` that has the same key."""
        parts = ", ".join(f"key_{n}" for n in range(len(self.key)))
        fields = ", ".join([*slice_fields(self.table), *self.key])
        one, other = (
            f"(SELECT {fields} FROM {rows}) AS {alias} (tenant, year, {parts})"
            for alias, rows in (("one", added), ("other", self.rows_of(others)))
        )
        # The statistics know nothing of the rows that were just written.
        target.execute("SET LOCAL enable_nestloop = off")
        pairs = target.execute(f"""SELECT DISTINCT one.tenant, one.year, other.tenant, other.year
            FROM {one} JOIN {other} USING ({parts})""").fetchall()
        target.execute("SET LOCAL enable_nestloop = DEFAULT")
        return [(shared_key(*pair[:2]), shared_key(*pair[2:])) for pair in pairs]

    def ambiguous(self, target: Connection, rows: str) -> set[TenantYear]:
        """The slices in which the key does not tell these rows apart."""
        fields, key = ", ".join(slice_fields(self.table)), ", ".join(self.key)
        nulls = " OR ".join(f"{part} IS NULL" for part in self.key)
        query = f"""SELECT DISTINCT {fields} FROM {rows} GROUP BY 1, 2, {key}
            HAVING count(*) > 1 OR {nulls}"""
        return {shared_key(*row) for row in target.execute(query)}

    @property
    def key(self) -> list[str]:
        """The key's expressions. Only text is sure to have an equality that can be hashed."""
        plain = {c.name for c in self.table.columns if c.sql_type in _HASHABLE}
        return [
            f"coalesce({name}::text, '')"
            if name in (TENANT, FISCAL_YEAR)
            else quote(staged_column_name(name)) + ("" if name in plain else "::text")
            for name in self.table.key
        ]

    def rows_of(self, keys: Collection[TenantYear]) -> str:
        """What follows FROM to give the rows of these slices."""
        return f"{self.name} WHERE {self.holds(keys)}"

    def holds(self, keys: Collection[TenantYear]) -> str:
        def tenants_are(tenants: set[str | None]) -> str:
            return one_of(TENANT, tenants, literal) if self.table.by_tenant else "true"

        def year_is(year: int | None) -> str:
            if not self.table.by_year:
                return "true"
            return f"{FISCAL_YEAR} IS NULL" if year is None else f"{FISCAL_YEAR} = {year}"

        return f"{any_key(keys, tenants_are, year_is)} AND {quote(SOURCE_ID)} = {self.source_id}"

    def totals(
        self, target: Connection, rows: str, summed: Sequence[str], with_places: bool = False
    ) -> dict[TenantYear, Totals]:
        """`rows` is what follows FROM, or a statement that writes rows."""
        columns = [quote(staged_column_name(name)) for name in summed]
        fields = [
            *slice_fields(self.table),
            "count(*)",
            "min(ctid)::text, max(ctid)::text" if with_places else "NULL, NULL",
            *(f"sum({column})" for column in columns),
        ]
        start = ""
        if rows.startswith(("DELETE ", "INSERT ")):
            returned = ", ".join([*map(quote, own_columns(self.table)), *columns])
            start, rows = f"WITH written AS ({rows} RETURNING {returned}) ", "written"
        query = f"{start}SELECT {', '.join(fields)} FROM {rows} GROUP BY 1, 2"
        return {
            shared_key(tenant, year): Totals(
                count, dict(zip(summed, map(as_sum, sums), strict=True)), first and (first, last)
            )
            for tenant, year, count, first, last, *sums in target.execute(query)
        }


class Feed:
    """Appends a table's spilled rows to staging within one transaction, each row once."""

    def __init__(self, target: Connection, staging: StagingTable, spill: TableSpill) -> None:
        self._target, self._staging, self.cursor = target, staging, SpillCursor(spill)
        # Set with the first row.
        self.held: Held | None = None

    def send(
        self, keys: Iterable[TenantYear], advance: Callable[[int], None], in_part: bool = False
    ) -> None:
        """The rows that it has not yet sent. `in_part` leaves off after some megabytes."""
        for layout, chunks in self.cursor.next(keys, _FEW_SEGMENTS if in_part else None).items():
            if not self.held:
                self._staging.lock(self._target)
                self.held = self._staging.held(self._target)
            self._staging.copy(self._target, layout, chunks, advance, self.held.types)


def _copy(
    target: Connection,
    place: str,
    format: str,
    chunks: Iterable[tuple[bytes, int]],
    advance: Callable[[int], None],
) -> None:
    def pieces() -> Iterator[bytes]:
        for data, rows in chunks:
            yield data
            advance(rows)

    copy_bytes(target, sql.SQL(place), pieces(), is_binary=format == "binary")
