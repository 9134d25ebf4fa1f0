"""What a refresh says about the slices that it has loaded."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.plan import RefreshPlan
from dds_pipelines.gateways.refresh.report import Report
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.gateways.staging.transaction import Load

log = logging.getLogger(__name__)

_SLICES_NAMED = 3


class Remarks:
    """The damage that committed transactions have mended, and the rows that they have removed."""

    def __init__(self) -> None:
        self._mended: list[tuple[str, TenantYear, str]] = []
        self._removed: list[tuple[str, int]] = []
        self._ambiguous: dict[str, str] = {}

    def add(self, load: Load) -> None:
        for part in load.writes:
            sync, name = part.sync, part.sync.table.name
            self._mended.extend([(name, key, cause) for key, cause in part.damage.items()])
            if part.ambiguous and sync.table.spec.key:
                self._ambiguous[name] = ", ".join(sync.table.spec.key)
            losses = (rows - sync.expected(key).rows for key, rows in part.rows_before.items())
            self._removed.append((name, sum(loss for loss in losses if loss > 0)))

    def tell(self, report: Report) -> None:
        mended: defaultdict[tuple[str, str], list[TenantYear]] = defaultdict(list)
        for name, key, cause in self._mended:
            mended[name, cause].append(key)
        for (name, cause), keys in sorted(mended.items()):
            named = [str(key) for key in sorted(keys, key=lambda key: key.order)[:_SLICES_NAMED]]
            named += [f"{len(keys) - len(named):,} more"] if len(keys) > len(named) else []
            report.warn(
                f"Someone else changed {name} in staging ({cause}). The damaged rows were loaded "
                f"again: {'; '.join(named)}."
            )
        for name, columns in sorted(self._ambiguous.items()):
            report.warn(
                f"The key ({columns}) of {name} is NULL or not unique, so its slices are replaced "
                "whole. Correct `key` in the table's entry."
            )
        removed: Counter[str] = Counter()
        for name, rows in self._removed:
            removed[name] += rows
        for name, rows in sorted((+removed).items()):
            log.info("%s: removed %s, where the source has fewer now.", name, counted(rows, "row"))


def warn_of_strays(report: Report, tables: Iterable[Table]) -> None:
    """Warn of loaded rows that have no tenant or no fiscal year."""
    by_name = {table.name: table for table in tables}
    strays: Counter[tuple[str, str]] = Counter()
    for result in report.slices.values():
        if result.outcome == "loaded" and result.rows:
            table = by_name[result.table]
            if table.by_tenant and result.key.tenant is None:
                strays[table.name, "no tenant"] += result.rows
            if table.by_year and result.key.year is None:
                strays[table.name, "no date that gives a fiscal year"] += result.rows
    for (name, lack), rows in strays.items():
        report.warn(f"{name}: a slice of its own holds {counted(rows, 'row')} with {lack}.")


def unmatched(plan: RefreshPlan) -> Iterator[str]:
    """A warning for each chosen tenant or year that has no rows, since it is most likely a slip."""
    selection = plan.selection
    split = [table.sync for table in plan.tables if table.sync.table.by_tenant]
    yearly = [table.sync for table in plan.tables if table.sync.table.by_year]
    if not (split or yearly) or (selection.tenants is None and not selection.year_bounds):
        return
    seen = {key.tenant for sync in split for key in sync.chosen} | plan.kept_tenants
    for tenant in sorted(t for t in (selection.tenants or set()) - seen if t and split):
        yield f'The source has no rows of the tenant "{tenant}" in this selection.'
    for backwards in selection.backward_years:
        yield f"The fiscal years {backwards} end before they start, so they choose nothing."
    years = selection.select.fiscal_years
    if yearly and all(map(str.isdigit, years)) and not any(sync.chosen for sync in yearly):
        yield f"The source has no rows of the fiscal year {', '.join(years)} in this selection."
