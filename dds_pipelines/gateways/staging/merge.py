"""Compares the rows that were read with the staged ones, and writes only those that differ."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count

from dds_pipelines.gateways.config.selection import TenantYear, shared_key
from dds_pipelines.gateways.differences import slice_fields
from dds_pipelines.gateways.refresh.key_ranges import within
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.staging.names import (
    FISCAL_YEAR,
    SOURCE_ID,
    TENANT,
    literal,
    quote,
    staged_column_name,
)
from dds_pipelines.gateways.staging.rows import Totals, own_columns
from dds_pipelines.storage.connections import Connection

_INTEGERS = ("smallint", "integer", "bigint")
_numbers = count()


class Merge:
    """Some slices' old and new rows, side by side in a temporary table of the transaction.

    Of a slice that has a patch, both are only the rows in its key ranges.
    """

    def __init__(
        self,
        target: Connection,
        sync: TableSync,
        keys: Sequence[TenantYear],
        columns: Collection[str],
        advance: Callable[[int], None],
    ) -> None:
        """Call it once the table is locked. `columns` are the source's, past and present."""
        self._target, self._sync, self._staging = target, sync, sync.staging
        self._types = sync.staging.held(target).types
        by_staged_name = {staged_column_name(name): name for name in columns}
        self.columns = [by_staged_name[name] for name in self._types if name in by_staged_name]
        staged = [*own_columns(sync.table), *map(staged_column_name, self.columns)]
        self._listed = ", ".join(map(quote, staged))
        self._number = next(_numbers)
        self._name = f"pg_temp._dds_rows_{self._number}"
        # What follows FROM to give the one or the other.
        self.old = f"{self._name} WHERE _dds_place IS NOT NULL"
        self.new = f"{self._name} WHERE _dds_place IS NULL"
        target.execute(f"""CREATE TEMP TABLE {self._name} ON COMMIT DROP AS
            SELECT ctid AS _dds_place, {self._listed} FROM {sync.staging.name}
            WHERE {self._scope(keys)}""")
        for layout, chunks in sync.spill.chunks(keys).items():
            sync.staging.copy(target, layout, chunks, advance, self._types, self._name)
        # Those of `_dds_diff`, which all merges of a transaction share to save the server's locks.
        self.differences = f"pg_temp._dds_diff WHERE merge = {self._number}"

    def _scope(self, keys: Sequence[TenantYear]) -> str:
        staging, patches = self._staging, self._sync.patches
        patched = {key: patches[key] for key in keys if key in patches}
        whole = staging.holds([key for key in keys if key not in patched])
        if not (patched := {key: patch for key, patch in patched.items() if patch.numbers}):
            return whole
        # One branch for each year and width, since tenants are many.
        branches: dict[tuple[int | None, str, int], dict[TenantYear, Sequence[int]]] = {}
        for key, patch in patched.items():
            branches.setdefault((key.year, patch.column, patch.width), {})[key] = patch.numbers
        conditions = [whole]
        for (_, name, width), numbers in branches.items():
            column = quote(staged_column_name(name))
            is_integer = self._types[staged_column_name(name)] in _INTEGERS
            number = f"({column} / {width})::bigint" if is_integer else f"div({column}, {width})"
            tenant = f"coalesce({slice_fields(staging.table)[0]}, '')"
            pairs = [f"{n} {key.tenant or ''}" for key, some in numbers.items() for n in some]
            listed = ", ".join(map(str, {n for some in numbers.values() for n in some}))
            bounds = within(column, (i for key in numbers for i in patched[key].intervals), 1)
            # The cheap conditions come first, and leave few rows for the exact one.
            conditions.append(f"""{bounds} AND {number} = ANY('{{{listed}}}')
                AND {staging.holds(numbers)}
                AND {number}::text || ' ' || {tenant} IN ({", ".join(map(literal, pairs))})""")
        return " OR ".join(conditions)

    def compare(self, keys: Collection[TenantYear]) -> Counter[tuple[TenantYear, str]]:
        """Find the rows that differ in these slices, by key, and count them by kind of change."""
        table, key, chosen = self._sync.table, self._staging.key, self._staging.holds(keys)
        tenant, year = slice_fields(table)
        parts = [f"coalesce({tenant}, '')", f"coalesce({year}, -2147483648)", *key]
        aliases = [f"_dds_key_{n}" for n in range(len(parts))]
        fields = ", ".join(f"{part} AS {alias}" for part, alias in zip(parts, aliases, strict=True))
        fields += f", {tenant} AS _dds_tenant, {year} AS _dds_year, {self._listed}"
        staged = [quote(staged_column_name(name)) for name in self.columns]
        changed = ", ".join(
            f"CASE WHEN NOT {_is_same([column])} THEN {literal(name)} END"
            for name, column in zip(self.columns, staged, strict=True)
        )
        self._target.execute(f"""
            CREATE TEMP TABLE IF NOT EXISTS _dds_diff (
                merge bigint, {TENANT} text, {FISCAL_YEAR} integer, {quote(SOURCE_ID)} integer,
                change text, old tid, new tid, key jsonb, columns text[]) ON COMMIT DROP;
            INSERT INTO pg_temp._dds_diff
            SELECT {self._number}, coalesce(n._dds_tenant, o._dds_tenant),
                coalesce(n._dds_year, o._dds_year), {self._staging.source_id},
                CASE WHEN o._dds_at IS NULL THEN 'added' WHEN n._dds_at IS NULL THEN 'removed'
                     ELSE 'changed' END,
                o._dds_at, n._dds_at, {self._key_as_json()},
                CASE WHEN o._dds_at IS NOT NULL AND n._dds_at IS NOT NULL
                     THEN array_remove(ARRAY[{changed}], NULL) END
            FROM (SELECT _dds_place AS _dds_at, {fields} FROM {self.old} AND {chosen}) o
            FULL JOIN (SELECT ctid AS _dds_at, {fields} FROM {self.new} AND {chosen}) n
                USING ({", ".join(aliases)})
            WHERE o._dds_at IS NULL OR n._dds_at IS NULL OR NOT {_is_same(staged)}""")
        rows = self._target.execute(f"""SELECT {TENANT}, {FISCAL_YEAR}, change, count(*)
            FROM {self.differences} GROUP BY 1, 2, 3""")
        return Counter({(shared_key(*key), change): n for *key, change, n in rows})

    def traded(
        self, identity: Collection[str], kept: Collection[str]
    ) -> list[tuple[TenantYear, TenantYear]]:
        """Pairs of a slice that gains a row, and one that loses a row with the same `kept` values.

        Within a slice, a row is known by the columns of its `identity`.
        """
        row, mark = (
            f"md5(ROW({', '.join(quote(staged_column_name(name)) for name in columns)})::text)"
            for columns in (identity, kept)
        )
        gain = "sum(CASE WHEN _dds_place IS NULL THEN 1 ELSE -1 END)"
        pairs = self._target.execute(f"""
            WITH changes (tenant, year, mark, is_gained) AS (
                SELECT DISTINCT {", ".join(slice_fields(self._sync.table))}, {mark}, {gain} > 0
                FROM {self._name} GROUP BY 1, 2, 3, {row} HAVING {gain} <> 0)
            SELECT DISTINCT one.tenant, one.year, other.tenant, other.year
            FROM changes one JOIN changes other USING (mark)
            WHERE one.is_gained AND NOT other.is_gained""")
        return [(shared_key(*pair[:2]), shared_key(*pair[2:])) for pair in pairs]

    def _key_as_json(self) -> str:
        """Whole numbers stay numbers. All else is text, so that no reader rounds it."""
        pairs = []
        for name in (name for name in self._sync.table.key if name not in (TENANT, FISCAL_YEAR)):
            staged = staged_column_name(name)
            cast = "" if self._types[staged] in _INTEGERS else "::text"
            pairs.append(f"{literal(name)}, coalesce(n.{quote(staged)}, o.{quote(staged)}){cast}")
        return f"jsonb_build_object({', '.join(pairs)})"

    @property
    def added(self) -> str:
        """After `compare`: what follows FROM to give the new rows whose slice lacked their key."""
        places = f"SELECT new FROM {self.differences} AND old IS NULL"
        return f"{self._name} WHERE ctid = ANY(ARRAY({places}))"

    def write(
        self, replaced: Collection[TenantYear], summed: Sequence[str]
    ) -> tuple[Mapping[TenantYear, Totals], Mapping[TenantYear, Totals]]:
        """Write what differs, and all rows of the `replaced`. Returns the deleted and inserted."""
        staging, is_replaced = self._staging, f"({self._staging.holds(replaced)})"
        old, new = (
            f"""ctid = ANY(ARRAY(SELECT {side} FROM {self.differences} AND {side} IS NOT NULL
                AND {is_replaced} IS NOT TRUE UNION ALL SELECT {place} FROM {rows} AND {is_replaced}
            ))"""
            for side, place, rows in (("old", "_dds_place", self.old), ("new", "ctid", self.new))
        )
        delete = f"DELETE FROM {staging.name} WHERE {old}"
        insert = f"""INSERT INTO {staging.name} ({self._listed})
            SELECT {self._listed} FROM {self._name} WHERE {new}"""
        deleted = staging.totals(self._target, delete, summed)
        return deleted, staging.totals(self._target, insert, summed)


def _is_same(columns: Sequence[str]) -> str:
    """Byte for byte: `=` takes 1.0 for 1.00, and does not exist for every type."""
    old, new = (", ".join(f"{side}.{column}" for column in columns) for side in "on")
    return f"record_image_eq(ROW({old}), ROW({new}))"
