"""Brings each copy of a gateway in line with staging.

It compares the commits that staging and the copy hold, whatever the run has done. So it also
carries purges over, and makes up for a copy that failed or was lost.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from dds_pipelines.core.errors import BadData, DdsError, Problem, describe
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.copies.columns import (
    CopiedTable,
    Misfit,
    Need,
    copied_column,
    lacks_scale,
    measure_needs,
    widest,
)
from dds_pipelines.gateways.copies.destination import CopyDestination
from dds_pipelines.gateways.copies.spec import Copy, ParquetCopy
from dds_pipelines.gateways.copies.state import CopyState, Slice
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.sources.model import is_exact_number
from dds_pipelines.gateways.sources.threads import side_by_side
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, SOURCE_ID, TENANT, literal, quote
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.gateways.staging.state_schema import has_state
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.storage.connections import Connection, fetch_value, lock_for_session
from dds_pipelines.storage.errors import translated

if TYPE_CHECKING:
    from dds_pipelines.gateways.copies.extract import StagedRows

log = logging.getLogger(__name__)
T = TypeVar("T")

_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
# A further connection pays only for so many ranges of pages.
_SCANS_FOR_A_CONNECTION = 4
_SAMPLE_ROWS = 20_000


def update_copies(gateway: Gateway, report: Report, attempt: Attempt | None = None) -> None:
    """Update all copies of the gateway. Failures go into the report, and stop only their table."""
    for spec in gateway.spec.copies:
        try:
            with translated("Staging cannot be read"), gateway.connect() as target:
                if has_state(target, gateway.schema):
                    _Update(gateway, spec, target, report, attempt).run()
        except DdsError as error:
            if attempt:
                attempt.check_cancelled()
            report.error(f"The copy {spec.place}", error)


def copy_problems(gateway: Gateway) -> Iterator[Problem]:
    """What would keep the gateway's copies from being written."""
    for number, spec in enumerate(gateway.spec.copies):
        try:
            with _opened(gateway, spec):
                pass
        except DdsError as error:
            yield Problem(gateway.file, f"copies.{number}", describe(error))


@contextmanager
def _opened(gateway: Gateway, spec: Copy) -> Iterator[CopyDestination]:
    destination: CopyDestination
    if isinstance(spec, ParquetCopy):
        from dds_pipelines.gateways.copies.parquet import ParquetDestination

        destination = ParquetDestination(spec, gateway.project_folder)
    else:
        from dds_pipelines.gateways.copies.sql import SqlDestination

        destination = SqlDestination(spec, gateway.project_folder)
    with closing(destination):
        destination.probe()
        yield destination


class _Update:
    """One pass over the tables of one copy."""

    def __init__(
        self,
        gateway: Gateway,
        spec: Copy,
        target: Connection,
        report: Report,
        attempt: Attempt | None,
    ) -> None:
        self._gateway, self._spec, self._report, self._attempt = gateway, spec, report, attempt
        self._state = self._state_on(target)
        self._written: list[int] = []
        self._removed = 0

    def run(self) -> None:
        started, left = time.monotonic(), self._state.claim_tables()
        try:
            with (
                _opened(self._gateway, self._spec) as self._destination,
                self._gateway.connect() as self._reader,
                self._on_cancel(self._destination.interrupt),
                self._on_cancel(self._reader.cancel_safe),
            ):
                while left:
                    self._state.note_result(left[0], self._try_table(left[0]))
                    left.pop(0)
        except DdsError as error:
            self._check_cancelled()
            for name in left:
                self._state.note_result(name, describe(error))
            raise
        written = f"{counted(len(self._written), 'slice')} written"
        rows, seconds = counted(sum(self._written), "row"), time.monotonic() - started
        counts = f"{written} with {rows}, {self._removed:,} removed"
        log.info("The copy %s: %s in %.1f s.", self._spec.place, counts, seconds)

    def _try_table(self, name: str) -> str | None:
        """The error, if some of its slices stay behind."""
        lock_for_session(self._reader, "gateway copy", self._gateway.schema, self._spec.place, name)
        try:
            errors = self._update_table(name)
        except BadData as error:
            errors = [(None, error)]
        finally:
            self._remove_private(name)
        self._check_cancelled()
        self._reader.execute("SELECT pg_advisory_unlock_all()")
        if not errors:
            return None
        key, first = errors[0]
        more = f" and {len(errors) - 1} more" if errors[1:] else ""
        place = f"{name}, {key}{more}" if key else name
        self._report.error(f"The copy {self._spec.place}, {place}", first)
        return f"{place}: {describe(first)}"

    def _update_table(self, name: str) -> Sequence[tuple[TenantYear | None, DdsError]]:
        reader, schema = self._reader, self._gateway.schema
        if not staged_columns(reader, schema, name):
            if any(one.totals for one in self._state.slices(name).values()):
                raise _damaged()
            return []
        with ExitStack() as stack:
            with reader.transaction():
                # Before the first query: a snapshot does not hold across TRUNCATE or ALTER.
                reader.execute(f"{_SNAPSHOT}; LOCK {quote(schema, name)} IN ACCESS SHARE MODE")
                types = {n: c.sql_type for n, c in staged_columns(reader, schema, name).items()}
                slices = self._state_on(reader).slices(name)
                before, needs = self._state.shape(name)
                table = self._table(name, types, needs)
                stamps = self._remove_and_list(table, slices)
                unknown = {n: t for n, t in types.items() if lacks_scale(t) and n not in needs}
                # First by some rows. Only if a value does not fit then, by all.
                for chosen, rows in ((unknown, _SAMPLE_ROWS), (types, None)):
                    needs = self._measured(name, chosen, rows, needs)
                    table = self._table(name, types, needs)
                    stale = [
                        k for k, one in slices.items() if self._is_stale(table, k, one, stamps)
                    ]
                    # Before any draft, so that a purge finds what a killed run leaves.
                    self._state.note_slices(name, [k for k in stale if not slices[k].is_private])
                    keys = [key for key in stale if not slices[key].is_damaged]
                    try:
                        # Without a condition on the slices, the scan is quicker.
                        wanted = keys if len(keys) < len(slices) else None
                        extract = self._extract(table, wanted, stack) if keys else None
                        break
                    except Misfit:
                        stack.close()
                else:
                    raise BadData("A value fits no type of the copy. Exclude its column.")
            if stale or before != table.types:
                self._destination.prepare(table, before)
                self._state.note_shape(name, table.types, needs, table.digest)
            errors = self._write(extract, {key: slices[key] for key in keys}, types)
        return errors + [(key, _damaged()) for key in stale if slices[key].is_damaged]

    def _remove_private(self, name: str) -> None:
        """Remove the slices that older column rules have left, and that were not written anew."""
        keys = [key for key, one in self._state.slices(name).items() if one.is_private]
        if copied := keys and self._state.shape(name)[0]:
            types = {SOURCE_ID: "integer", TENANT: "text", FISCAL_YEAR: "integer"}
            self._remove(self._table(name, {n: types[n] for n in types if n in copied}, {}), keys)

    def _remove(self, table: CopiedTable, keys: Iterable[TenantYear]) -> None:
        for key in keys:
            self._destination.remove(table, key)
            self._state.forget_slice(table.name, key)
            self._removed += 1

    def _table(self, name: str, types: Mapping[str, str], needs: Mapping[str, Need]) -> CopiedTable:
        columns = [copied_column(n, kind, needs.get(n)) for n, kind in types.items()]
        return CopiedTable(name, self._gateway.spec.source_id, columns)

    def _measured(
        self, name: str, types: Mapping[str, str], rows: int | None, needs: dict[str, Need]
    ) -> dict[str, Need]:
        table = f"(SELECT * FROM {quote(self._gateway.schema, name)} LIMIT {rows or 'ALL'}) t"
        found = measure_needs(self._reader, table, types, holds_nan=self._destination.holds_nan)
        for column in (n for n, need in found.items() if isinstance(need, str)):
            if needs.get(column) != found[column]:
                self._report.warn(
                    f'The copy {self._spec.place} holds the column "{column}" of {name} as text, '
                    f"since it has values that {types[column]} cannot hold there."
                )
        return widest(needs, found)

    def _remove_and_list(
        self, table: CopiedTable, slices: Mapping[TenantYear, Slice]
    ) -> dict[str, str]:
        """Remove the slices that staging no longer has. Returns the stamps of the others."""
        gone = [key for key, one in slices.items() if not one.totals]
        self._state.note_slices(table.name, gone)
        self._remove(table, gone)
        stamps, place = self._destination.stamps(table), f"The copy {self._spec.place}"
        known = {
            self._destination.address(table, k): one for k, one in slices.items() if one.totals
        }
        if strays := sorted(stamps.keys() - known.keys()):
            self._report.warn(
                f"{place} holds {counted(len(strays), 'slice')} of {table.name} that this gateway "
                f"has not written, such as {strays[0]}. They stay until you remove them."
            )
        if lost := [a for a, one in known.items() if one.stamp not in (None, stamps.get(a))]:
            self._report.warn(
                f"{place}: someone else has changed or removed {counted(len(lost), 'slice')} of "
                f"{table.name}, which will be written again."
            )
        return stamps

    def _is_stale(
        self, table: CopiedTable, key: TenantYear, one: Slice, stamps: Mapping[str, str]
    ) -> bool:
        there = table.digest, stamps.get(self._destination.address(table, key))
        return bool(one.totals) and not (one.is_current and (one.columns, one.stamp) == there)

    def _extract(
        self, table: CopiedTable, keys: list[TenantYear] | None, stack: ExitStack
    ) -> "StagedRows":
        from dds_pipelines.gateways.copies.extract import StagedRows, release_memory

        gateway, idle = self._gateway, SimpleQueue[Connection]()
        folder = gateway.project_folder.private_folder("tmp")
        extract = StagedRows(table, folder, self._destination)
        stack.callback(extract.close)
        scans = extract.scans(self._reader, quote(gateway.schema, table.name), keys)
        connections = min(gateway.spec.parallel, 1 + len(scans) // _SCANS_FOR_A_CONNECTION)
        with ExitStack() as others:
            for _ in range(connections - 1):
                snapshot = fetch_value(self._reader, "SELECT pg_export_snapshot()")
                other = others.enter_context(closing(gateway.connect()))
                other.execute(f"BEGIN; {_SNAPSHOT}; SET TRANSACTION SNAPSHOT {literal(snapshot)}")
                idle.put(other)
            idle.put(self._reader)
            self._side_by_side([partial(scan, idle) for scan in scans], connections + 1)
        release_memory()
        return extract

    def _write(
        self,
        extract: "StagedRows | None",
        slices: Mapping[TenantYear, Slice],
        types: Mapping[str, str],
    ) -> list[tuple[TenantYear, DdsError]]:
        errors: list[tuple[TenantYear, DdsError]] = []

        def write(key: TenantYear, one: Slice) -> None:
            assert extract and one.totals
            table, sums = extract.table, one.totals.sums.items()
            kept = {name: total for name, total in sums if is_exact_number(types.get(name, ""))}
            batches, expected = self._watched(extract.batches(key)), Totals(one.totals.rows, kept)
            try:
                stamp = self._destination.replace(table, key, batches, expected)
            except BadData as error:
                errors.append((key, error))
                return
            self._state.note_slices(table.name, [key], one.committed_at, table.digest, stamp)
            self._written.append(expected.rows)

        # One more, since each waits for the disk or the network at its end.
        threads = self._gateway.spec.parallel + 1 if self._destination.is_thread_safe else 1
        self._side_by_side([partial(write, *entry) for entry in slices.items()], threads)
        return sorted(errors, key=lambda error: error[0].order)

    def _side_by_side(self, tasks: Sequence[Callable[[], None]], threads: int) -> None:
        def carry_out(task: Callable[[], None]) -> None:
            self._check_cancelled()
            task()

        side_by_side(carry_out, tasks, threads)

    def _watched(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self._check_cancelled()
            yield item

    def _check_cancelled(self) -> None:
        if self._attempt:
            self._attempt.check_cancelled()

    def _on_cancel(self, interrupt: Callable[[], object]) -> Any:
        return self._attempt.on_cancel(interrupt) if self._attempt else nullcontext()

    def _state_on(self, connection: Connection) -> CopyState:
        gateway = self._gateway
        source_id, place = gateway.spec.source_id, self._spec.place
        return CopyState(connection, gateway.schema, source_id, gateway.id, place)


def _damaged() -> BadData:
    return BadData("Someone else has changed it in staging. Run the gateway for it.")
