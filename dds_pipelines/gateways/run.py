"""Carries out a gateway's runs and inventories."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress

import psycopg

from dds_pipelines.core.errors import DdsError, UsageError
from dds_pipelines.gateways.config.selection import ALL, NONE
from dds_pipelines.gateways.config.tenants import tenant_keys, unknown_tenant
from dds_pipelines.gateways.copies.sync import update_copies
from dds_pipelines.gateways.events import store_events
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.apply import refresh
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.refresh.spill_file import SpillFile
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.requests import only_failed
from dds_pipelines.gateways.sources.opening import open_source
from dds_pipelines.gateways.staging.drift import source_types, staged_columns
from dds_pipelines.gateways.staging.state_schema import ensure_state
from dds_pipelines.gateways.verify.findings import StagingDiffers, Verification
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Outcome, Run, State
from dds_pipelines.runs.worker import Worker
from dds_pipelines.storage.connections import fetch_value

log = logging.getLogger(__name__)


class Runner:
    """Carries out a gateway's claimed runs on a worker."""

    def __init__(self, gateway: Gateway, worker: Worker) -> None:
        self.gateway, self.worker = gateway, worker
        # Of the latest attempt.
        self.report = Report()
        # Of the latest attempt, if that was a verification.
        self.findings: Verification | None = None

    def attempt(self, run: Run) -> Run:
        return self._settle(self.worker.attempt(run, self._work, self.gateway.config_hash))

    def finish(self, run: Run) -> Run:
        return self._settle(self.worker.finish([run], self._work, self.gateway.config_hash)[0])

    def _work(self, attempt: Attempt) -> Outcome:
        self.report = Report()
        if RefreshRequest.of(attempt.run).verify:
            return self._verify(attempt)
        try:
            refresh(self.gateway, attempt, self.report)
            update_copies(self.gateway, self.report, attempt)
        finally:
            with suppress(DdsError, psycopg.Error):
                store_events(self.gateway.project_folder, attempt.run, self.report)
        return self.report.outcome()

    def _verify(self, attempt: Attempt) -> Outcome:
        from dds_pipelines.gateways.verify.report import write_report
        from dds_pipelines.gateways.verify.run import verify

        gateway, folder = self.gateway, self.gateway.project_folder.private_folder("tmp")
        findings = self.findings = Verification(self.report, gateway.spec.closed, folder)
        verify(gateway, attempt, findings)
        write_report(gateway, attempt.run, findings, self.worker.clock())
        return findings.outcome()

    def _settle(self, run: Run) -> Run:
        """An earlier failure is made good once none of its slices is failed any more."""
        if run.state is not State.SUCCESS:
            return run
        ledger: Ledger = self.worker.ledger
        request = RefreshRequest.of(run)
        is_whole = (
            request.select == self.gateway.spec.select and not request.only and not request.tables
        )
        with suppress(DdsError, psycopg.Error):
            failures = [f for f in ledger.earlier_failures(run) if _may_mend(request, f)]
            by_scope = {failure.scope: failure for failure in failures}
            mended = {
                scope
                for scope, failure in by_scope.items()
                if (
                    is_whole
                    or request.covers(RefreshRequest.of(failure))
                    or failure.result.get("failed")
                    or failure.result.get("differences")
                )
                and only_failed(self.gateway, RefreshRequest.of(failure)) is None
            }
            ledger.settle([f.id for f in failures if f.scope in mended], self.worker.clock())
        return run


def _may_mend(request: RefreshRequest, failure: Run) -> bool:
    """A refresh mends what a verification has found, but not what it could not compare."""
    if not RefreshRequest.of(failure).verify:
        return not request.verify
    return request.verify or failure.error_type == StagingDiffers.__name__


def take_inventory(gateway: Gateway, *, reads: bool = True) -> Report:
    """Compare source and staging with what was loaded, and note the result. Nothing is loaded.

    It `reads` the loaded slices of a source that offers no other evidence.
    """
    report = Report()
    with gateway.connect() as target:
        ensure_state(target, gateway.schema)
        state, now = gateway.state(target), fetch_value(target, "SELECT clock_timestamp()")
        with (
            closing(SpillFile(gateway.project_folder.private_folder("tmp"))) as file,
            open_source(gateway, report.warn, lambda: None) as source,
        ):
            comparison = Comparison(
                gateway, source, state, file, report, RefreshRequest(), lambda: None, now
            )
            comparison.choose()
            comparison.for_each(comparison.keep_shape)
            for sync in comparison.syncs:
                columns = staged_columns(target, gateway.schema, sync.table.name)
                sync.spill.staged_types = source_types(sync.table, columns)
            comparison.compare()
            for sync in comparison.syncs if reads else ():
                _read_undecided(comparison, sync)
            comparison.note()
    return report


def _read_undecided(comparison: Comparison, sync: TableSync) -> None:
    keys = {key for key in sync.chosen if key in sync.found and sync.differs(key) is None}
    if keys:
        comparison.source.extract(sync.table, keys, sync.spill)
        sync.spill.requested |= keys
    for key in sorted(keys & sync.spill.errors.keys(), key=lambda key: key.order):
        comparison.report.error(f"{sync.table.name}, {key}", sync.spill.errors[key])


def check_tenants(gateway: Gateway, names: Sequence[str]) -> None:
    """Refuse a misspelt tenant before it becomes a run. The source is asked only if need be."""
    names = [name for name in names if name not in (*ALL, NONE)]
    if not names:
        return
    known = gateway.known_tenants()
    if set(tenant_keys(names, known)) <= {tenant.key for tenant in known}:
        return
    try:
        with open_source(gateway, log.debug, lambda: None) as source:
            listed = source.tenants()
    except DdsError:
        # The run reports that, and records it.
        return
    # A connector that lists none finds its tenants in the rows.
    if not listed and gateway.spec.has_tenants:
        return
    known += listed
    for name in set(tenant_keys(names, known)) - {tenant.key for tenant in known}:
        raise UsageError(unknown_tenant(name, known))
