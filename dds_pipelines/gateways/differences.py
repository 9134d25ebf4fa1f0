"""The rows in which a source and its staging table differ."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, TypeAlias
from zlib import crc32

from dds_pipelines.gateways.config.selection import TenantYear, shared_key
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT, quote, staged_column_name
from dds_pipelines.storage.connections import Connection

Value: TypeAlias = str | None

_LONGEST_SHOWN, _COLUMNS_SHOWN = 80, 8
_NULLS = (None, None)
# The functions that give a value's binary form.
_SENDERS = {
    "smallint": "int2send",
    "integer": "int4send",
    "bigint": "int8send",
    "numeric": "numeric_send",
    "double precision": "float8send",
    "boolean": "boolsend",
    "text": "textsend",
    "character varying": "varcharsend",
    "date": "date_send",
    "timestamp without time zone": "timestamp_send",
    "timestamp with time zone": "timestamptz_send",
}


@dataclass(frozen=True, slots=True)
class RowDifference:
    """A row that only one side has, or whose values differ. All values are PostgreSQL's text."""

    table: str
    slice: TenantYear
    # By key column. It is empty if the table has no key.
    key: Mapping[str, Value]
    # `missing` from staging, `extra` in staging, or `changed`.
    change: Literal["missing", "extra", "changed"]
    # The source's value and the staged one, of each column in which they differ. The side that
    # lacks the row counts as all NULL.
    columns: Mapping[str, tuple[Value, Value]]

    def summary(self) -> dict[str, Any]:
        place = {"table": self.table, "tenant": self.slice.tenant, "fiscal_year": self.slice.year}
        columns = {name: {"source": s, "staged": t} for name, (s, t) in self.columns.items()}
        return place | {"key": self.key, "change": self.change, "columns": columns}

    def __str__(self) -> str:
        """Such as "journal, key 4711, debit 100.00 to 1000.00": from staging to the source."""
        parts = [self.table]
        parts += [f"key {'/'.join(map(shown, self.key.values()))}"] if self.key else []
        if self.change == "changed":
            values = [f"{n} {shown(t)} to {shown(s)}" for n, (s, t) in self.columns.items()]
        else:
            side = int(self.change == "extra")
            parts.append("only in staging" if side else "only in the source")
            values = [f"{n} {shown(v[side])}" for n, v in self.columns.items() if not self.key]
        more = [f"and {n} more"] if (n := len(values) - _COLUMNS_SHOWN) > 0 else []
        return ", ".join([*parts, *values[:_COLUMNS_SHOWN], *more])


def shown(value: Value) -> str:
    """A value for a message. It is quoted where bare text would hide something, such as blanks."""
    if value is None:
        return "NULL"
    if len(value) > _LONGEST_SHOWN:
        value = value[:_LONGEST_SHOWN] + "…"
    is_plain = value not in ("", "NULL") and value.isprintable() and not {*value} & {*' ,"/'}
    return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())


def slice_fields(table: Table) -> tuple[str, str]:
    """The expressions for a staged row's tenant and fiscal year."""
    return (
        TENANT if table.by_tenant else "NULL::text",
        FISCAL_YEAR if table.by_year else "NULL::integer",
    )


def row_differences(
    target: Connection, table: Table, source: str, staged: str, columns: Sequence[str]
) -> Iterator[RowDifference]:
    """Compare two sets of rows in `columns`, by slice and key. Call it inside a transaction.

    `source` and `staged` are what follows FROM, with any WHERE. Both have the staging table's
    names and types. A key that is NULL or not unique loses no difference.
    """
    key = [name for name in table.key if name not in (TENANT, FISCAL_YEAR)]
    names = list(dict.fromkeys([*key, *columns]))
    fields = [*slice_fields(table), *(quote(staged_column_name(name)) for name in names)]
    # Rows are compared as text, since `=` takes 1.0 for 1.00 and does not exist for every type.
    cells = ", ".join(f'{field}::text COLLATE "C"' for field in fields[2:])
    sides = " UNION ALL ".join(
        f"SELECT {fields[0]}, {fields[1]}, ARRAY[{cells}]::text[], {sign} FROM {rows}"
        for sign, rows in ((1, source), (-1, staged))
    )
    order = "".join(f"length(cells[{n + 1}]), cells[{n + 1}], " for n in range(len(key)))
    query = f"""
        SELECT tenant, year, cells, sum(sign) FROM ({sides}) both_sides (tenant, year, cells, sign)
        GROUP BY 1, 2, 3 HAVING sum(sign) <> 0 ORDER BY 1, 2, {order} 4, 3"""
    with target.cursor("_dds_differences", binary=True) as cursor:
        cursor.itersize = 100
        cursor.execute(query)
        rows = (
            _one_sided(table.name, shared_key(tenant, year), key, names, cells, surplus)
            for tenant, year, cells, surplus in cursor
            for _ in range(abs(surplus))
        )
        yield from _paired(rows)


def _one_sided(
    table: str, place: TenantYear, key: list[str], names: list[str], cells: list[Value], sign: int
) -> RowDifference:
    columns = {
        name: (value, None) if sign > 0 else (None, value)
        for name, value in zip(names, cells, strict=True)
        if value is not None
    }
    change: Literal["missing", "extra"] = "missing" if sign > 0 else "extra"
    return RowDifference(table, place, dict(zip(key, cells, strict=False)), change, columns)


def _paired(rows: Iterator[RowDifference]) -> Iterator[RowDifference]:
    """An extra row that a missing one with the same key follows is one changed row."""
    old = None
    for row in rows:
        is_pair = old and old.key and (old.slice, old.key) == (row.slice, row.key)
        if old and is_pair and (old.change, row.change) == ("extra", "missing"):
            both = {
                name: (row.columns.get(name, _NULLS)[0], old.columns.get(name, _NULLS)[1])
                for name in {**old.columns, **row.columns}
            }
            changed = {name: pair for name, pair in both.items() if pair[0] != pair[1]}
            yield RowDifference(row.table, row.slice, row.key, "changed", changed)
            old = None
            continue
        if old:
            yield old
        old = row
    if old:
        yield old


def row_hash(values: Sequence[str], types: Iterable[str] = ()) -> str:
    """The SQL for a 64-bit hash of the values' types and bytes, whatever the session's settings.

    With the values' `types` it is another hash, which takes a third less time.
    """
    names = [re.sub(r"\(.*\)", "", kind) for kind in types]
    # Not the types' own hashes, which take 5.10 for -5.10. An array is the way to hash a bytea.
    sent = [f"{_SENDERS[n]}({v})" for v, n in zip(values, names, strict=False) if n in _SENDERS]
    others = [v for v, n in zip_longest(values, names) if n not in _SENDERS]
    sent += [f"record_send(ROW({', '.join(others)}))"] if others or not sent else []
    seed = crc32(repr(names).encode())
    # An array's hash is linear in its elements, so a sum would miss values that swap their rows.
    return f"hashint4extended(0, hash_array_extended(ARRAY[{', '.join(sent)}], {seed}))"
