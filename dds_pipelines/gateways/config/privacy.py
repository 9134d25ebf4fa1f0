"""The rules that keep columns out of staging, or stage only their hashes."""

import hmac
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from dds_pipelines.core.errors import closest, suggest
from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.config.table_spec import TableSpec, is_pattern, matches
from dds_pipelines.gateways.sources.model import Table, TableUnfit


@dataclass(frozen=True)
class ColumnRules:
    """A table's `exclude_columns` and `hash_columns`, with those of its gateway."""

    table: str
    excluded: tuple[str, ...]
    hashed: tuple[str, ...]
    # The names that its own entry gives, each of which must be a column.
    named: tuple[str, ...]
    key: bytes = field(repr=False)

    @classmethod
    def of(cls, gateway: GatewaySpec, table: str) -> Self:
        """Every entry that matches the table counts, so that adding one never lifts a rule."""
        entries = {n: spec for tables in gateway.datasets.values() for n, spec in tables.items()}
        own = entries.get(table)
        names = {table, getattr(own, "table", None) or table}
        levels: list[GatewaySpec | TableSpec] = [gateway, *([own] if own else [])]
        levels += [
            entries[pattern]
            for pattern in filter(is_pattern, entries)
            if any(matches(pattern, name, ignore_case=True) for name in names)
        ]
        written = (*own.exclude_columns, *own.hash_columns) if own else ()
        return cls(
            table,
            tuple(rule for level in levels for rule in level.exclude_columns),
            tuple(rule for level in levels for rule in level.hash_columns),
            tuple(rule for rule in written if not is_pattern(rule)),
            gateway.hash_key.get_secret_value().encode() if gateway.hash_key else b"",
        )

    def excludes(self, column: str) -> bool:
        return _covers(self.excluded, column)

    def hashes(self, column: str) -> bool:
        return _covers(self.hashed, column) and not self.excludes(column)

    def covers(self, column: str) -> bool:
        return _covers((*self.excluded, *self.hashed), column)

    @property
    def hash_rules(self) -> dict[str, str]:
        """Each rule that hashes, with a digest of the key that may be stored."""
        return dict.fromkeys(self.hashed, self._derived(b"key id")[:12])

    @property
    def salt(self) -> str:
        """A secret that may go to the source, since it gives no hash of a value away."""
        return self._derived(b"salt")[:32]

    def _derived(self, purpose: bytes) -> str:
        # No value that is hashed holds a NUL.
        return hmac.digest(self.key, b"\0" + purpose, "sha256").hex()

    def check_names(self, columns: Collection[str], *, are_all: bool) -> None:
        """Raise on a misspelt name, which would let its column through.

        Unless `columns` are all that the table has, only a look-alike shows a misspelling.
        """
        clear = [column for column in columns if not self.covers(column)]
        for name in self.named:
            is_met = any(_covers([name], column) for column in columns)
            if not is_met and ((meant := closest(name, clear)) or are_all):
                remedy = "" if meant else f' If the table may lack it, write "{name}*".'
                raise _with_names(
                    f'{self.table} has no column "{name}" to exclude or hash. '
                    f"{suggest(name, clear)}{remedy}"
                )

    def check_new_columns(self, before: Collection[str], now: Collection[str]) -> None:
        """Raise if a new column that no rule covers may be a private one under another name.

        The old name can stay in use, as in last year's files or while a schema is migrated.
        """
        new = [name for name in now if name not in before and not self.covers(name)]
        for private in filter(self.covers, before):
            if suspects := [n for n in new if private not in now or closest(private, [n])]:
                listed = ", ".join(f'"{name}"' for name in suspects)
                raise _with_names(
                    f'The private column "{private}" of {self.table} may have a new name that no '
                    f"rule covers: {listed}. Add it to `exclude_columns` or `hash_columns`. If "
                    "it is not private, refresh once with "
                    f"`--accept-loss {shlex.quote(self.table)}`."
                )

    def check_roles(self, spec: TableSpec, tenant_columns: Iterable[str]) -> None:
        """Raise if the gateway needs the clear values of a column that a rule covers."""
        for name, role, may_be_hashed in _roles(spec, tenant_columns):
            if self.excludes(name) or (self.hashes(name) and not may_be_hashed):
                rule = "exclude_columns" if self.excludes(name) else "hash_columns"
                raise TableUnfit(
                    f'`{rule}` covers the column "{name}" of {self.table}, which is needed for '
                    f"{role}. Change one of the two."
                )


def tenant_columns(gateway: GatewaySpec, table: Table) -> tuple[str, ...]:
    """The columns that hold the table's tenants."""
    written = table.by_tenant and (table.spec.tenant_column or gateway.tenants.column)
    return (written,) if isinstance(written, str) else tuple(written or ())


def misspelt_rules(
    gateway: GatewaySpec, tables: Mapping[str, Collection[str]], warn: Callable[[str], None]
) -> dict[str, TableUnfit]:
    """A gateway's rule that covers no column stops the tables that it probably means."""
    rules = (*gateway.exclude_columns, *gateway.hash_columns)
    errors: dict[str, TableUnfit] = {}
    columns = {column for names in tables.values() for column in names}
    for rule in (rule for rule in rules if not is_pattern(rule)):
        if columns and not any(_covers([rule], column) for column in columns):
            message = f'No table has a column "{rule}" to exclude or hash.'
            if meant := closest(rule, (name for name in columns if not _covers(rules, name))):
                error = TableUnfit(f'{message} Did you mean "{meant}"?')
                errors |= {table: error for table, names in tables.items() if meant in names}
            else:
                warn(message)
    return errors


def _with_names(message: str) -> TableUnfit:
    error = TableUnfit(message)
    # The names may be the first row of a file that has no header.
    error.shows_data = True
    return error


def _covers(rules: Iterable[str], column: str) -> bool:
    return any(matches(rule, column, ignore_case=True) for rule in rules)


def _roles(spec: TableSpec, tenant_columns: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Each column that has a role, that role, and whether a hash can fill it."""
    yield from ((name, "the tenant", False) for name in tenant_columns)
    for name, role in ((spec.year_source, "the fiscal year"), (spec.version_column, "its version")):
        yield from [(name, role, False)] if name else ()
    yield from ((name, "`sums`", False) for name in spec.sums or ())
    for rule in spec.balance:
        yield from ((name, "`balance`", name in rule.per) for name in rule.columns)
    yield from ((name, "`key`", True) for name in spec.key or ())
    yield from ((name, "`join_keys`", True) for key in spec.join_keys.values() for name in key)
