"""One attempt at a verification. It trusts no stored evidence, and changes no staged row."""

import logging
import time
from contextlib import closing

from dds_pipelines.core.errors import Cancelled, DdsError, PermanentError
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import Selection
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.spill_file import SpillFile
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.sources.opening import open_source
from dds_pipelines.gateways.staging.drift import locate_writes
from dds_pipelines.gateways.staging.privacy import pending_rules
from dds_pipelines.gateways.staging.rows import FEW_GROUPS
from dds_pipelines.gateways.staging.state import ReadOnlyState
from dds_pipelines.gateways.staging.state_schema import has_state
from dds_pipelines.gateways.verify.findings import Verification
from dds_pipelines.gateways.verify.table import TableVerifier
from dds_pipelines.runs.attempt import Attempt
from dds_pipelines.storage.connections import Connection, fetch_value
from dds_pipelines.storage.errors import translated

log = logging.getLogger(__name__)

# The values of differences are shown as text, which must not depend on the login's settings.
_SESSION = f"""{FEW_GROUPS}; SET TimeZone = UTC; SET IntervalStyle = postgres;
    SET bytea_output = hex; SET statement_timeout = 0;
    SET idle_in_transaction_session_timeout = 0"""


def verify(gateway: Gateway, attempt: Attempt, findings: Verification) -> None:
    """Carry out one attempt. Failures go into the findings, unless the run is cancelled."""
    request = RefreshRequest.of(attempt.run)
    log.info("Comparing %s with its source: %s.", gateway.name, request.select)
    try:
        with (
            translated("The target failed", attempt.check_cancelled),
            gateway.connect() as target,
            attempt.on_cancel(target.cancel_safe),
        ):
            target.execute(_SESSION)
            is_set_up = has_state(target, gateway.schema)
            try:
                _compare(gateway, attempt, target, findings)
            finally:
                if is_set_up and not target.closed:
                    _distrust(gateway, target, findings)
        findings.is_finished = True
    except Cancelled:
        raise
    except DdsError as error:
        attempt.check_cancelled()
        findings.report.error("", error)


def _compare(
    gateway: Gateway, attempt: Attempt, target: Connection, findings: Verification
) -> None:
    report, check_cancelled = findings.report, attempt.check_cancelled
    request, now = RefreshRequest.of(attempt.run), fetch_value(target, "SELECT clock_timestamp()")
    state = ReadOnlyState(target, gateway.schema, gateway.spec.source_id, gateway.id)

    def verify_table(sync: TableSync) -> None:
        name, started, before = sync.table.name, time.monotonic(), len(findings.slices)
        try:
            with translated("The target failed"):
                if state.tables(name) and pending_rules(target, gateway, sync.table):
                    raise PermanentError(
                        "Staging may still hold what a new rule keeps out, so it is not compared. "
                        f"Run `dds gateway run {gateway.name}` first."
                    )
                TableVerifier(comparison, sync, findings, check_cancelled).verify()
        except DdsError as error:
            check_cancelled()
            if target.closed:
                raise
            report.error(name, error)
            return
        rows = counted(sum(one.source.rows for one in findings.slices[before:]), "row")
        log.info("%s: compared %s in %.1f s.", name, rows, time.monotonic() - started)

    with (
        closing(SpillFile(gateway.project_folder.private_folder("tmp"))) as file,
        open_source(gateway, report.warn, check_cancelled) as source,
        attempt.on_cancel(source.interrupt),
    ):
        comparison = Comparison(gateway, source, state, file, report, request, check_cancelled, now)
        comparison.choose()
        comparison.for_each(comparison.keep_shape)
        for sync in sorted(comparison.syncs, key=lambda sync: sync.table.name):
            findings.rules += _rules(sync.table.name, sync.table.spec)
            verify_table(sync)
    findings.rules += _rules("All tables", gateway.spec)
    if request.only is None and not report.errors:
        _warn_of_unmatched(comparison.selection, findings)


def _warn_of_unmatched(selection: Selection, findings: Verification) -> None:
    """A chosen tenant or year without rows is equal, but most likely a slip."""
    keys = {one.key for one in findings.slices}
    tenants = (selection.tenants or set()) - {None, *(key.tenant for key in keys)}
    years = set(filter(str.isdigit, selection.select.fiscal_years)) - {str(k.year) for k in keys}
    for name in sorted([*(f"tenant {t}" for t in tenants), *(f"fiscal year {y}" for y in years)]):
        findings.report.warn(
            f"Neither source nor staging has rows of the {name} in this selection."
        )


def _rules(place: str, spec: object) -> list[str]:
    rules = {
        name: getattr(spec, name, None) for name in ("exclude_columns", "hash_columns", "where")
    }
    return [
        f"{place}: {name} {rule if isinstance(rule, str) else ', '.join(rule)}"
        for name, rule in rules.items()
        if rule
    ]


def _distrust(gateway: Gateway, target: Connection, findings: Verification) -> None:
    """Without its evidence, a slice is outdated, and the next run reads all its rows."""
    state = gateway.state(target)
    names = {table.table_name for table in state.own_tables()} & {n for n, _ in findings.counts}
    locate_writes(target, gateway.schema, names)
    # Those are loaded anyway, and in a closed year their evidence shows the source unchanged.
    damaged = {name: state.damaged(name) for name in names}
    state.write(
        (name, key, {"fingerprint": None})
        for name, key in findings.counts
        if name in names and key not in damaged[name]
    )
