"""Plans a refresh without changing the target or the ledger."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from dds_pipelines.core.errors import UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.guards.losses import hold_back_losses
from dds_pipelines.gateways.refresh.plan import Action, RefreshPlan
from dds_pipelines.gateways.refresh.planner import Planner
from dds_pipelines.gateways.refresh.remarks import unmatched
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.refresh.spill_file import SpillFile
from dds_pipelines.gateways.sources.opening import open_source
from dds_pipelines.gateways.staging.privacy import planned_removals
from dds_pipelines.gateways.staging.rows import NOTHING
from dds_pipelines.gateways.staging.state import ReadOnlyState
from dds_pipelines.gateways.staging.state_schema import FORMAT, stored_format
from dds_pipelines.storage.connections import fetch_value


@dataclass(frozen=True)
class DryRun:
    """A plan as users see it, with the errors and warnings that are known before the load."""

    slices: list[dict[str, Any]]
    column_changes: dict[str, list[str]]
    report: Report

    def summary(self) -> dict[str, Any]:
        counts = {"errors": len(self.report.errors), "warnings": len(self.report.warnings)}
        return counts | {"slices": self.slices, "column_changes": self.column_changes}

    def sentence(self) -> str:
        counts = Counter(entry["action"] for entry in self.slices)
        errors = f" It would report {counted(len(self.report.errors), 'error')}."
        return (
            f"A run would load {counted(counts[Action.LOAD], 'slice')}, read "
            f"{counts[Action.COMPARE]:,} to compare them, skip {counts[Action.SKIP]:,} and fail "
            f"{counts[Action.FAIL]:,}.{errors if self.report.errors else ''} Nothing was changed."
        )


def refuse_upgrade(gateway: Gateway) -> None:
    """Stop a dry run on a schema of an earlier release, whose first use would upgrade it."""
    with gateway.connect() as target:
        if 0 < stored_format(target, gateway.schema) < FORMAT:
            raise UsageError(
                f'The schema "{gateway.schema}" was set up by an earlier release, and a dry run '
                f"does not upgrade it. Run `dds gateway setup {gateway.name} --no-tables` first."
            )


def dry_run(gateway: Gateway, request: RefreshRequest) -> DryRun:
    """Make the plan that a run would make, over a read-only connection to the target."""
    report = Report()
    with (
        gateway.connect() as target,
        closing(SpillFile(gateway.project_folder.private_folder("tmp"))) as file,
        open_source(gateway, report.warn, lambda: None) as source,
    ):
        target.execute("SET default_transaction_read_only = on")
        state = ReadOnlyState(target, gateway.schema, gateway.spec.source_id, gateway.id)
        now = fetch_value(target, "SELECT clock_timestamp()")
        comparison = Comparison(gateway, source, state, file, report, request, lambda: None, now)
        plan = Planner(comparison).plan()
        for remark in () if report.errors else unmatched(plan):
            report.warn(remark)
        changes = planned_removals(gateway, state)
        for table in (table for table in plan.tables if table.sync.column_changes):
            changes.setdefault(table.name, []).extend(table.sync.column_changes)
        return DryRun(_slices(plan, report), changes, report)


def _slices(plan: RefreshPlan, report: Report) -> list[dict[str, Any]]:
    held = hold_back_losses(plan, report, {})
    return [
        {
            "table": table.name,
            "tenant": key.tenant,
            "fiscal_year": key.year,
            "action": Action.FAIL if key in held[table.name] else action,
            "source_rows": table.sync.source_rows(key),
            "rows_to_read": table.sync.rows_to_read(key) if key in table.wanted else 0,
            "staged_rows": table.sync.staged.get(key, NOTHING).rows,
        }
        for table, key, action in plan.slices()
    ]
