"""Applies new column rules to what was staged before: in every year, and without the source."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import psycopg

from dds_pipelines.core.errors import DdsError
from dds_pipelines.gateways.config.privacy import ColumnRules
from dds_pipelines.gateways.config.signatures import STALE, slicing_of
from dds_pipelines.gateways.copies.state import mark_private
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.staging import drift
from dds_pipelines.gateways.staging.changes import ChangeLog
from dds_pipelines.gateways.staging.foreign_writes import OWN_WRITES
from dds_pipelines.gateways.staging.names import SOURCE_ID, literal, quote, staged_table_name
from dds_pipelines.gateways.staging.state import StagingState, StoredTable
from dds_pipelines.storage.connections import Connection, fetch_value, lock
from dds_pipelines.storage.errors import reason_of
from dds_pipelines.storage.table_locks import TableInUse
from dds_pipelines.storage.views import views_on

log = logging.getLogger(__name__)

# In `hash_rules`, in place of a key's digest: the columns hold both hashes and clear values.
_MIXED = ""
_VALUES_AT_ONCE = 20_000


def remove_private_data(gateway: Gateway, target: Connection, report: Report) -> None:
    """Clear or hash the staged columns that a rule covers now. A failure goes into the report."""
    for stored in gateway.state(target).own_tables():
        try:
            _PrivateColumns(gateway, target, stored).apply(report)
        except (DdsError, psycopg.Error) as error:
            if target.closed:
                raise
            cause = DdsError(reason_of(error)) if isinstance(error, psycopg.Error) else error
            report.error(f"{stored.table_name} still holds private values", cause)


def planned_removals(gateway: Gateway, state: StagingState) -> dict[str, list[str]]:
    """By table, what `remove_private_data` would do."""
    return {
        stored.table_name: steps
        for stored in state.own_tables()
        if (steps := list(_PrivateColumns(gateway, state.target, stored).planned()))
    }


def pending_rules(target: Connection, gateway: Gateway, table: Table) -> bool:
    """Whether staging may hold values or rows of the table that its rules keep out."""
    state, slicing = gateway.state(target), slicing_of(gateway, table)
    if (stored := state.tables(table.name).get(table.name)) is None:
        return False
    columns = _PrivateColumns(gateway, target, stored)
    has_other_rows = any(map(slicing.has_other_filter, state.slices(table.name).values()))
    return bool(columns.to_clear or columns.to_hash or has_other_rows)


class _PrivateColumns:
    """One staging table, its rules, and the rules that its rows are known to follow."""

    def __init__(self, gateway: Gateway, target: Connection, stored: StoredTable) -> None:
        self._gateway, self._target, self._stored = gateway, target, stored
        self._name, self._schema = stored.table_name, quote(gateway.schema)
        self._table = quote(gateway.schema, staged_table_name(self._name))
        self._own_rows = f"{quote(SOURCE_ID)} = {gateway.spec.source_id}"
        self._own = f"source_id = {gateway.spec.source_id} AND table_name = {literal(self._name)}"
        self._rules = rules = ColumnRules.of(gateway.spec, self._name)
        # A run that read before the last hashing and committed after it has written clear values.
        self._applied: dict[str, str]
        [(self._applied, is_overtaken)] = target.execute(f"""
            SELECT hash_rules, EXISTS (SELECT FROM {self._schema}._dds_slices WHERE {self._own}
                                       AND loaded_at < hashed_at AND committed_at > hashed_at)
            FROM {self._schema}._dds_tables WHERE {self._own}""")
        done = () if is_overtaken else [rule for rule, key in self._applied.items() if key]
        self.to_clear = [name for name in stored.columns if rules.excludes(name)]
        self.to_hash = [
            name for name in stored.columns if rules.hashes(name) and not self._covers(done, name)
        ]

    def _covers(self, rules: Collection[str], column: str) -> bool:
        return replace(self._rules, excluded=(), hashed=tuple(rules)).hashes(column)

    def planned(self) -> Iterator[str]:
        """What `apply` would do, in words."""
        yield from self._column_changes()
        if self.to_clear or self.to_hash:
            yield "rewritten with VACUUM FULL, for which readers wait"
            yield from ["written anew to its copies"] if self._gateway.spec.copies else ()
        if self._has_old_hashes:
            yield "loaded again in every year, to replace its old hashes"

    def _column_changes(self) -> Iterator[str]:
        for names, what in ((self.to_clear, "removed"), (self.to_hash, "hashed")):
            yield from (f'{what} the column "{name}" in every year' for name in names)

    def apply(self, report: Report) -> None:
        wanted = self._rules.hash_rules
        settled = dict.fromkeys(self._applied, _MIXED) | wanted
        if not (self.to_clear or self.to_hash or settled != self._applied):
            return
        if self.to_hash:
            # If this attempt fails, a load may put hashes among the clear values.
            self._store(hash_rules=dict.fromkeys(wanted, _MIXED) | self._applied)
        with self._target.transaction():
            spec = self._gateway.spec
            lock(self._target, "gateway units", self._gateway.schema, spec.source_id)
            self._target.execute(OWN_WRITES)
            if self._has_old_hashes:
                self._target.execute(f"""UPDATE {self._schema}._dds_slices
                    SET slicing = coalesce(slicing, '') || '{STALE}' WHERE {self._own}""")
            self._store(hash_rules=settled)
            if not (self.to_clear or self.to_hash):
                return
            # Afterwards the rows no longer show which of them someone else has written.
            drift.locate_writes(self._target, self._gateway.schema, [self._name])
            staged = drift.staged_columns(self._target, self._gateway.schema, self._name)
            columns = self._stored.columns
            for name in (*self.to_clear, *self.to_hash):
                kept = {drift.old_name(columns[name])}.difference(columns.values())
                for column in staged.keys() & {columns[name], *kept}:
                    if name in self.to_clear:
                        self._clear(column)
                    else:
                        is_mixed = self._covers(self._applied, name)
                        self._hash(column, staged[column].sql_type, is_mixed)
            self._forget_values()
        self._gateway.forget_values()
        for change in self._column_changes():
            log.info("%s: %s.", self._name, change)
        self._refill_views(report)
        self._rewrite(report)

    def _store(self, **values: Any) -> None:
        self._gateway.state(self._target).update_table(self._name, **values)

    @property
    def _has_old_hashes(self) -> bool:
        """Only the source can replace the hashes of a lifted rule or another key, in all years."""
        old = [rule for rule, key in self._applied.items() if key]
        same = [rule for rule in old if self._applied[rule] in self._rules.hash_rules.values()]
        return any(
            self._covers(old, name) and not (self._rules.hashes(name) and self._covers(same, name))
            for name in self._stored.columns.keys() - self.to_clear
        )

    def _clear(self, column: str) -> None:
        """The column is dropped, unless another gateway, a view or a reader still has a use."""
        target, place = self._target, self._gateway.spec.target
        values = f"{self._table} WHERE {quote(column)} IS NOT NULL"
        others = f"SELECT EXISTS (SELECT FROM {values} AND NOT {self._own_rows})"
        fillers = drift.gateways_filling(target, place, self._name, column)
        if fillers.keys() <= {self._gateway.spec.source_id} and not fetch_value(target, others):
            try:
                with target.transaction():
                    drift.alter_column(target, place, self._name, column, None)
                return
            except (TableInUse, psycopg.ProgrammingError, psycopg.InternalError) as error:
                log.info("%s keeps the empty column %s: %s", self._name, quote(column), error)
        target.execute(f"""UPDATE {self._table} SET {quote(column)} = NULL
            WHERE {self._own_rows} AND {quote(column)} IS NOT NULL""")

    def _hash(self, column: str, sql_type: str, is_mixed: bool) -> None:
        """The hashes are made here, so that the key never reaches the server that holds them."""
        import pyarrow as pa

        from dds_pipelines.gateways.privacy import hashes_of

        target, name = self._target, quote(column)
        if sql_type != "text":
            drift.refuse_text(target, self._gateway.spec.target, self._name, column, sql_type)
            drift.alter_column(target, self._gateway.spec.target, self._name, column, "text")
        clear = f"{self._own_rows} AND {name} " + (
            "!~ '^[0-9a-f]{64}$'" if is_mixed else "IS NOT NULL"
        )
        target.execute("CREATE TEMP TABLE _dds_hashes (_dds_clear text, _dds_hash text)")
        with target.cursor("clear_values") as cursor:
            cursor.execute(f"SELECT DISTINCT {name} FROM {self._table} WHERE {clear}")
            while values := [value for (value,) in cursor.fetchmany(_VALUES_AT_ONCE)]:
                hashes = hashes_of(pa.array(values), sql_type, self._rules.key).to_pylist()
                with target.cursor().copy("COPY _dds_hashes FROM STDIN") as copy:
                    for row in zip(values, hashes, strict=True):
                        copy.write_row(row)
        target.execute(f"""ANALYZE _dds_hashes;
            UPDATE {self._table} SET {name} = _dds_hash FROM _dds_hashes
            WHERE {self._own_rows} AND {name} = _dds_clear;
            DROP TABLE _dds_hashes""")

    def _forget_values(self) -> None:
        """Sums, digests, messages and the keys of past changes all stem from the clear values."""
        names = ", ".join(map(literal, [*self.to_clear, *self.to_hash]))
        self._target.execute(f"""UPDATE {self._schema}._dds_slices
            SET sums = sums - ARRAY[{names}], fingerprint = NULL, source_fingerprint = NULL,
                committed_at = CASE WHEN loaded_at IS NOT NULL THEN clock_timestamp() END,
                error = CASE WHEN error IS NOT NULL THEN 'It failed under other column rules.' END
            WHERE {self._own}""")
        stored, gone = self._stored, set(self.to_clear)
        self._store(
            columns={name: column for name, column in stored.columns.items() if name not in gone},
            declared_columns=[name for name in stored.declared_columns if name not in gone],
            vanished_columns=[name for name in stored.vanished_columns if name not in gone],
            memory={},
            error=None,
            hashed_at=fetch_value(self._target, "SELECT clock_timestamp()"),
        )
        gateway = self._gateway
        changes = ChangeLog(self._target, gateway.schema, gateway.spec.source_id, gateway.id)
        changes.forget_table(self._name)
        mark_private(self._target, gateway.schema, gateway.spec.source_id, self._name)

    def _refill_views(self, report: Report) -> None:
        """A materialized view has its own copy of the values."""
        target, schema = self._target, self._gateway.schema
        columns = [self._stored.columns[name] for name in (*self.to_clear, *self.to_hash)]
        try:
            with target.transaction():
                target.execute(f"SET LOCAL {self._lock_timeout}")
                views = views_on(target, schema, staged_table_name(self._name), columns)
                if any(statement.startswith("DROP MATERIALIZED") for statement in views.drop):
                    target.execute("; ".join([*views.drop, *views.create]))
        except (DdsError, psycopg.Error):
            report.warn(f"Refresh any materialized view on {self._name}: it holds private values.")

    @property
    def _lock_timeout(self) -> str:
        return f"lock_timeout = '{self._gateway.spec.target.lock_timeout_seconds}s'"

    def _rewrite(self, report: Report) -> None:
        """Old versions of the rows stay in the table's files, and values in its statistics."""
        self._target.execute(f"SET {self._lock_timeout}")
        try:
            self._target.execute(f"ANALYZE {self._table}")
            self._target.execute(f"VACUUM FULL {self._table}")
        except psycopg.errors.UndefinedTable:
            pass
        except (psycopg.errors.LockNotAvailable, psycopg.errors.DiskFull) as error:
            report.warn(
                f"No query shows the private values of {self._name} any more, but its files "
                f"still hold them: {reason_of(error)}. Run in the target: VACUUM FULL {self._table}"
            )
        finally:
            self._target.execute("RESET lock_timeout")
