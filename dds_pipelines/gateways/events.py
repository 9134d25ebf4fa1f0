"""The slices of a run that are worth showing in Dagster, kept until it has shown them."""

import json

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.gateway import RefreshRequest
from dds_pipelines.gateways.refresh.report import Report, SliceResult
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.connections import fetch_value


def store_events(project_folder: ProjectFolder, run: Run, report: Report) -> None:
    """Store a run's slice results until Dagster has shown them."""
    rows = [[s.table, *s.key, s.rows, s.outcome, s.changes] for s in _worth_showing(run, report)]
    with project_folder.connect() as platform:
        # Once an attempt has been shown, the next one starts afresh.
        platform.execute(
            """INSERT INTO dds.gateway_events VALUES (%s, %s::jsonb) ON CONFLICT (run_id)
               DO UPDATE SET slices = CASE
                   WHEN (SELECT shown_in_dagster FROM dds.runs WHERE id = excluded.run_id)
                   THEN '[]' ELSE gateway_events.slices END || excluded.slices""",
            [run.id, json.dumps(rows)],
        )


def stored_events(project_folder: ProjectFolder, run: Run) -> list[SliceResult]:
    """The slice results that `store_events` has kept for the run."""
    with project_folder.connect() as platform:
        query = "SELECT slices FROM dds.gateway_events WHERE run_id = %s"
        rows = fetch_value(platform, query, [run.id]) or []
    return [
        # Earlier releases stored no changes.
        SliceResult(table, TenantYear(tenant, year), count, outcome, changes=(changes or [None])[0])
        for table, tenant, year, count, outcome, *changes in rows
    ]


def _worth_showing(run: Run, report: Report) -> list[SliceResult]:
    """What changed, and what was picked in Dagster, which expects an answer for each partition.

    A table in which nothing changed shows its newest slice, so that it counts as fresh.
    """
    results = report.ordered()
    if RefreshRequest.of(run).tables:
        return results
    changed = [s for s in results if s.outcome != "unchanged" or (s.table, s.key) in report.mended]
    fresh = {s.table for s in changed if s.outcome != "failed"}
    others = [s for s in results if s.outcome == "unchanged" and s.table not in fresh]
    newest = {s.table: s for s in sorted(others, key=lambda s: s.key.year or 0)}
    return [*newest.values(), *changed]
