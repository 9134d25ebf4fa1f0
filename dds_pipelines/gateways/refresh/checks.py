"""What must hold before a slice commits."""

import threading
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cache
from typing import Any

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.sources.model import Table, TableUnfit
from dds_pipelines.gateways.staging.names import staged_column_name
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.tabular.validation import header_failures, total_failures

_ZERO = Decimal(0)


@cache
def warm_up() -> threading.Thread:
    """Load pandera while the caller waits for a source. A part of it loads on its first check."""
    thread = threading.Thread(target=header_failures, args=([""], [""]), name="load-pandera")
    thread.start()
    return thread


def check_columns(table: Table, staged: Iterable[str]) -> None:
    """Raise if the staging table lacks one of the source's columns."""
    warm_up().join()
    expected = [staged_column_name(column.name) for column in table.columns]
    wanted = set(expected)
    if failures := header_failures([name for name in staged if name in wanted], expected):
        missing = ", ".join(failure.column for failure in failures)
        raise TableUnfit(f"The staging table of {table.name} lacks the columns {missing}.")


def differences(
    table: Table, staged: Mapping[TenantYear, Totals], source: Mapping[TenantYear, Totals]
) -> dict[TenantYear, BadData]:
    """The slices whose count, sums or balance is wrong, found in one pandera check."""
    warm_up().join()
    found: dict[str, Any] = {}
    expected: dict[str, Any] = {}
    wording: dict[str, tuple[TenantYear, str, str]] = {}

    def compare(key: TenantYear, subject: str, value: Any, other: str, wanted: Any) -> None:
        name = str(len(found))
        found[name], expected[name], wording[name] = value, wanted, (key, subject, other)

    for key, totals in source.items():
        here = staged.get(key, Totals(0, {}))
        compare(key, "the staged row count", here.rows, "the source's is", totals.rows)
        for column, total in totals.sums.items():
            value = here.sums.get(column, _ZERO)
            compare(key, f'the staged sum of "{column}"', value, "the source's is", total)
        for rule in table.spec.balance:
            credit = here.sums.get(rule.credit or "", _ZERO)
            other = f'that of "{rule.credit}" is' if rule.credit else "its balance rule requires"
            compare(
                key, f'the sum of "{rule.debit}"', here.sums.get(rule.debit, _ZERO), other, credit
            )
    failed: dict[TenantYear, BadData] = {}
    for failure in total_failures(found, expected):
        key, subject, other = wording[failure.column]
        values = f"{subject} is {failure.value}, but {other} {expected[failure.column]}"
        failed.setdefault(key, BadData(f"In {table.name}, {values}. The old rows stay."))
    return failed
