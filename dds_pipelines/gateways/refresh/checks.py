"""What must hold before a slice commits."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import cache
from typing import Any

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.balance import Balance
from dds_pipelines.gateways.config.selection import TenantYear, shared_key
from dds_pipelines.gateways.differences import shown, slice_fields
from dds_pipelines.gateways.sources.model import Table, TableUnfit
from dds_pipelines.gateways.staging.names import literal, one_of, quote, staged_column_name
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.storage.connections import Connection
from dds_pipelines.tabular.validation import header_failures, total_failures

_ZERO = Decimal(0)


@cache
def warm_up() -> threading.Thread:
    """Load pandera while the caller waits for a source. A part of it loads on its first check."""
    thread = threading.Thread(target=header_failures, args=([""], [""]), name="load-pandera")
    thread.start()
    return thread


def check_columns(table: Table, staged: Iterable[str]) -> None:
    """Raise if the staging table lacks a column of the source, or that a column of a rule."""
    names = [column.name for column in table.columns]
    for name in (name for rule in table.spec.balance for name in rule.columns if name not in names):
        error = TableUnfit(
            f'{table.name} has no column "{name}" to balance. {suggest(name, names)}'
        )
        # The names may be the first row of a file that has no header.
        error.shows_data = True
        raise error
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
        for rule in (rule for rule in table.spec.balance if rule.is_plain):
            debit = here.sums.get(rule.debit or "", _ZERO)
            credit = here.sums.get(rule.credit or "", _ZERO)
            other = f'that of "{rule.credit}" is' if rule.credit else "its balance rule requires"
            compare(key, f'the sum of "{rule.debit}"', debit, other, credit)
    failed: dict[TenantYear, BadData] = {}
    for failure in total_failures(found, expected):
        key, subject, other = wording[failure.column]
        values = f"{subject} is {failure.value}, but {other} {expected[failure.column]}"
        failed.setdefault(key, BadData(f"In {table.name}, {values}. The old rows stay."))
    return failed


def check_balances(
    target: Connection, table: Table, rows: str, warn: Callable[[str], None]
) -> dict[TenantYear, BadData]:
    """Apply the balance rules that sums cannot answer, and return the slices that fail.

    `rows` is what follows FROM, and gives all staged rows of the slices.
    """
    failed: dict[TenantYear, BadData] = {}
    for rule in (rule for rule in table.spec.balance if not rule.is_plain):
        for key, fault in _imbalances(target, table, rows, rule):
            if rule.on_failure == "warn":
                warn(f"{key}: In {table.name}, {fault}.")
            else:
                failed.setdefault(key, BadData(f"In {table.name}, {fault}. The old rows stay."))
    return failed


def _imbalances(
    target: Connection, table: Table, rows: str, rule: Balance
) -> Iterator[tuple[TenantYear, str]]:
    """Each slice that breaks the rule, with its first fault in words."""
    per = [_staged(name) for name in rule.per]
    document = ", ".join(f"{column}::text" for column in per)
    query = f"""
        SELECT DISTINCT ON (1, 2) *, count(*) OVER (PARTITION BY tenant, year)
        FROM (SELECT {", ".join(slice_fields(table))}, ARRAY[{document}]::text[], {_sides(rule)}
              FROM {rows} GROUP BY {", ".join(["1, 2", *per])})
            AS totals (tenant, year, document, debit, credit, unmarked)
        WHERE debit <> credit OR unmarked IS NOT NULL ORDER BY 1, 2, 3"""
    for tenant, year, values, debit, credit, unmarked, count in target.execute(query).fetchall():
        if unmarked is not None:
            marks = " or ".join("/".join(m) for m in (rule.debit_marks, rule.credit_marks))
            fault = f'"{rule.indicator}" is {shown(unmarked)} in place of {marks}'
        elif rule.credit or rule.indicator:
            fault = f"debit is {debit:f}, but credit is {credit:f}"
        else:
            fault = f'the sum of "{rule.debit}" is {debit:f} in place of zero'
        if per:
            name = ", ".join(f"{n} {shown(v)}" for n, v in zip(rule.per, values, strict=True))
            others = f" (and {counted(count - 1, 'other document')})" if count > 1 else ""
            fault = f"{name} does not balance: {fault}{others}"
        yield shared_key(tenant, year), fault


def _sides(rule: Balance) -> str:
    """The aggregates for debit, for credit, and for an indicator that says neither."""
    if not (rule.amount and rule.indicator):
        sides = [f"sum({_staged(name)})" if name else "0" for name in (rule.debit, rule.credit)]
        unmarked = "NULL::text"
    else:
        amount, written = _staged(rule.amount), f"coalesce({_staged(rule.indicator)}::text, '')"
        debit, credit = (one_of(f"upper(trim({written}))", m, literal) for m in rule.marks)
        sides = [f"sum({amount}) FILTER (WHERE {is_side})" for is_side in (debit, credit)]
        unmarked = f"min({written}) FILTER (WHERE {amount} <> 0 AND NOT ({debit} OR {credit}))"
    return ", ".join([*(f"coalesce({side}, 0)::numeric" for side in sides), unmarked])


def _staged(name: str) -> str:
    return quote(staged_column_name(name))
