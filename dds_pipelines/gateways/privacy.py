"""Applies `exclude_columns` and `hash_columns` to rows, before they reach the spill file."""

import hmac
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, time
from decimal import MAX_PREC, Context, Decimal

import numpy as np
import pyarrow as pa

from dds_pipelines.core.errors import BadData, DdsError
from dds_pipelines.gateways.config.privacy import ColumnRules, misspelt_rules, tenant_columns
from dds_pipelines.gateways.connector import Column, Connector, Piece, Rows, Table, Tenant
from dds_pipelines.tabular.arrays import map_distinct, without_nul
from dds_pipelines.tabular.cells import as_text

_EXACT = Context(prec=MAX_PREC)


def hashes_of(values: pa.Array, sql_type: str, key: bytes) -> pa.Array:
    """HMAC-SHA256 in hex of each value's canonical text. NULL stays NULL."""
    canonical = _CANONICAL.get(sql_type.split()[0].partition("(")[0])

    def hashed(text: str) -> str:
        # SQL Server pads char(n), and like MariaDB joins without regard to trailing spaces.
        text = text.rstrip(" ")
        if canonical:
            with suppress(ValueError, ArithmeticError):
                text = canonical(text)
        return hmac.digest(key, text.encode(), "sha256").hex()

    return map_distinct(without_nul(as_text(values))[0], hashed)


def _number(text: str) -> str:
    return f"{Decimal(text).normalize(_EXACT) or Decimal(0):f}"


def _timestamp(text: str) -> str:
    written = datetime.fromisoformat(text)
    return (written.astimezone(UTC) if written.tzinfo else written).isoformat(" ")


# By the first word of a type. Equal values must get one text, whichever database wrote them.
_CANONICAL: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("smallint", "integer", "bigint", "numeric", "double"), _number),
    "real": lambda text: _number(str(np.float32(text))),
    "boolean": lambda text: {"1": "true", "0": "false"}.get(text, text),
    "uuid": str.lower,
    "timestamp": _timestamp,
    "time": lambda text: time.fromisoformat(text).isoformat(),
}


def with_column_rules(connector: Connector) -> Connector:
    """The connector as the engine may see it."""
    spec = connector.context.spec
    levels = [spec, *(table for tables in spec.datasets.values() for table in tables.values())]
    has_rules = any(level.exclude_columns or level.hash_columns for level in levels)  # type: ignore[attr-defined]
    return _PrivateConnector(connector) if has_rules else connector


class _PrivateConnector(Connector):
    """Another connector's tables and rows, less the excluded columns and with hashes."""

    def __init__(self, inner: Connector) -> None:
        super().__init__(inner.context)
        self._inner = inner
        self._originals: dict[str, Table] = {}
        self._rules: dict[str, ColumnRules] = {}

    def tables(self) -> Sequence[Table]:
        self._originals = {table.name: table for table in self._inner.tables()}
        self._rules = {name: ColumnRules.of(self.context.spec, name) for name in self._originals}
        columns = {n: [c.name for c in table.columns] for n, table in self._originals.items()}
        errors = misspelt_rules(self.context.spec, columns, self.context.warn)
        tables = map(self._visible, self._originals.values())
        return [replace(table, error=table.error or errors.get(table.name)) for table in tables]

    def _visible(self, table: Table) -> Table:
        rules, names = self._rules[table.name], [column.name for column in table.columns]
        try:
            rules.check_roles(table.spec, tenant_columns(self.context.spec, table))
            rules.check_names(names, are_all=False)
        except DdsError as error:
            return replace(table, error=table.error or error)
        return replace(
            table,
            columns=[
                Column(column.name) if rules.hashes(column.name) else column
                for column in table.columns
                if not rules.excludes(column.name)
            ],
            key=() if any(map(rules.excludes, table.key)) else table.key,
            hash_rules=rules.hash_rules,
            excluded_columns=tuple(filter(rules.excludes, names)),
        )

    def tenants(self) -> Sequence[Tenant]:
        return self._inner.tenants()

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterable[Piece]:
        return self._inner.pieces(self._originals[table.name], tenants)

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        rules, met = self._rules[table.name], set[str]()
        try:
            for rows in self._inner.read(self._originals[table.name], piece):
                if not met.issuperset(names := [column.name for column in rows.columns]):
                    met.update(names, (c.name for c in self._originals[table.name].columns))
                    rules.check_names(met, are_all=False)
                yield _ruled(rows, rules)
        except BadData as error:
            raise _without_private_values(error, rules) from None

    def close(self) -> None:
        self._inner.close()


def _without_private_values(error: BadData, rules: ColumnRules) -> BadData:
    """A reader names the column first, and then quotes the value that it could not read."""
    for place in re.finditer(r'(?:column|field) "(.*?)": ', str(error)):
        if rules.covers(place[1]):
            reason = "a private value, which is not shown, does not fit the column's type."
            return BadData(f"{str(error)[: place.end()]}{reason}")
    return error


def _ruled(rows: Rows, rules: ColumnRules) -> Rows:
    kept = [n for n, column in enumerate(rows.columns) if not rules.excludes(column.name)]
    columns, data = [rows.columns[n] for n in kept], rows.data.select(kept)
    for number, column in enumerate(columns):
        if rules.hashes(column.name):
            hashes = hashes_of(data[number], column.sql_type, rules.key)
            columns[number], data = (
                Column(column.name),
                data.set_column(number, column.name, hashes),
            )
    return replace(rows, columns=columns, data=data)
