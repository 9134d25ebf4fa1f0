"""Which tenants, fiscal years and datasets a run covers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.core.errors import UsageError

# Stands for the slice of rows that have no tenant, or no date.
NONE = "(none)"

_YEAR = r"(\d{1,4}|current(?:-\d{1,3})?|previous)"
_YEARS = re.compile(rf"{_YEAR}|{_YEAR}?\.\.{_YEAR}?")
_FIRST_YEAR, _LAST_YEAR = -9999, 999_999


class TenantYear(NamedTuple):
    """None where a table is not split that way, and for rows that lack the value."""

    tenant: str | None
    year: int | None

    def __str__(self) -> str:
        parts = [f"tenant {self.tenant}"] if self.tenant is not None else []
        parts += [f"year {self.year}"] if self.year is not None else []
        return ", ".join(parts) or "shared"

    @property
    def order(self) -> tuple[int, str, int]:
        """Tenant 2 comes before tenant 10."""
        tenant = self.tenant or ""
        return len(tenant) if tenant.isdigit() else 999, tenant, self.year or _FIRST_YEAR


# A run holds each key several times for each table, so equal keys are one object.
shared_key = lru_cache(maxsize=2**14)(TenantYear)


def fiscal_year_of(day: date, start: str) -> int:
    """A fiscal year is named by the year it starts in. `start` is MM-DD."""
    return day.year - (f"{day.month:02}-{day.day:02}" < start)


def check_years(written: str) -> str:
    """Validate a fiscal year or a range of them, and return it in normal form."""
    years = written.replace(" ", "").lower()
    if years not in (NONE, "all") and not _YEARS.fullmatch(years):
        raise ValueError(
            f'"{written}" is not a fiscal year. '
            "Write 2024, current, previous, current-2, or a range such as 2020..previous."
        )
    if all(is_backwards(years, current) for current in (0, _LAST_YEAR // 2)):
        first, _, last = years.partition("..")
        raise ValueError(f'"{written}" ends before it starts. Write {last}..{first}.')
    return years


def is_backwards(years: str, current: int) -> bool:
    """Whether a range of years ends before it starts, in the fiscal year `current`."""
    if ".." not in years:
        return False
    first, last = year_range(years, current)
    return first > last


def year_range(years: str, current: int) -> tuple[int, int]:
    """Both ends included."""

    def number(year: str) -> int:
        if year.isdigit():
            return int(year)
        return current - 1 if year == "previous" else current - int(year[8:] or 0)

    first, dots, last = years.partition("..")
    if not dots:
        return number(first), number(first)
    return number(first) if first else _FIRST_YEAR, number(last) if last else _LAST_YEAR


def as_list(value: Any) -> Any:
    """Turn a single name or number into a list of texts."""
    values = [value] if isinstance(value, str | int) else value
    return [str(v) if isinstance(v, int) else v for v in values] if type(values) is list else values


def _unless_all(values: tuple[str, ...]) -> tuple[str, ...]:
    if not values:
        raise ValueError("This chooses nothing. Write `all`, or name at least one.")
    return values


_ONE_OR_MANY = BeforeValidator(as_list, json_schema_input_type=str | list[str])
Names = Annotated[tuple[Text, ...], _ONE_OR_MANY]
Years = Annotated[tuple[Annotated[str, AfterValidator(check_years)], ...], _ONE_OR_MANY]
ALL = ("all",)


class Select(Spec):
    """The tenants, fiscal years and datasets that a run covers."""

    tenants: Annotated[Names, AfterValidator(_unless_all)] = Field(
        ALL, description="Keys or names of tenants, or `all`."
    )
    fiscal_years: Annotated[Years, AfterValidator(_unless_all)] = Field(
        ALL,
        description="`all`, or such as 2024, current, previous, current-2 and 2020..previous.",
    )
    datasets: Annotated[Names, AfterValidator(_unless_all)] = Field(
        ALL, description="Names of datasets, or `all`."
    )
    exclude_tenants: Names = Field((), description="Tenants to leave out.")
    exclude_fiscal_years: Years = Field((), description="Fiscal years to leave out.")
    exclude_datasets: Names = Field((), description="Datasets to leave out.")

    def overridden(self, **chosen: Iterable[str]) -> "Select":
        """What is named explicitly replaces the choice of that kind, and its exclusions."""
        changes: dict[str, tuple[str, ...]] = {}
        for field, values in chosen.items():
            if values := tuple(values):
                changes |= {field: values, f"exclude_{field}": ()}
        try:
            if "fiscal_years" in changes:
                changes["fiscal_years"] = tuple(map(check_years, changes["fiscal_years"]))
        except ValueError as error:
            raise UsageError(str(error)) from None
        return self.model_copy(update=changes)

    def __str__(self) -> str:
        parts = [
            f"{field.replace('_', ' ')} {', '.join(values)}"
            for field, values in self
            if values and values != ALL
        ]
        return "; ".join(parts) or "everything"


@dataclass(frozen=True)
class Selection:
    """A `Select` on a given day, with tenants known by their keys."""

    select: Select
    today: date
    default_start: str
    starts: dict[str, str]
    # Narrows it further, for a retry of what failed and for partitions picked in Dagster.
    only: frozenset[TenantYear] | None = None

    @property
    def tenants(self) -> set[str | None] | None:
        """The only tenants that can be chosen, if they are limited."""
        if self.select.tenants == ALL:
            return None
        return {None if tenant == NONE else tenant for tenant in self.select.tenants}

    @property
    def year_bounds(self) -> tuple[int, int] | None:
        """No chosen year lies outside these, whichever the tenant."""
        if {"all", NONE} & set(self.select.fiscal_years):
            return None
        currents = {self._current(tenant) for tenant in (None, *self.starts)}
        ranges = [year_range(y, now) for y in self.select.fiscal_years for now in currents]
        return min(first for first, _ in ranges), max(last for _, last in ranges)

    @property
    def backward_years(self) -> list[str]:
        """Ranges such as 2040..current, which hold no year today."""
        return [y for y in self.select.fiscal_years if is_backwards(y, self._current(None))]

    def of_tenant(self, tenant: str | None) -> "Selection":
        return replace(self, select=self.select.model_copy(update={"tenants": (tenant or NONE,)}))

    def widened(self, *, to_all_tenants: bool) -> "Selection":
        """With all years."""
        tenants = ALL if to_all_tenants else ()
        select = self.select.overridden(fiscal_years=ALL, tenants=tenants)
        return replace(self, select=select, only=None)

    def has_dataset(self, dataset: str) -> bool:
        return _is_chosen(dataset, self.select.datasets, self.select.exclude_datasets)

    def has_tenant(self, tenant: str | None) -> bool:
        return _is_chosen(tenant or NONE, self.select.tenants, self.select.exclude_tenants)

    def has(self, key: TenantYear, by_tenant: bool, by_year: bool) -> bool:
        if by_tenant and not self.has_tenant(key.tenant):
            return False
        if by_year and not self._has_year(key):
            return False
        if self.only is None or key in self.only:
            return True
        return not (by_tenant and by_year) and any(
            (not by_tenant or tenant == key.tenant) and (not by_year or year == key.year)
            for tenant, year in self.only
        )

    def _has_year(self, key: TenantYear) -> bool:
        def matches(years: str) -> bool:
            if years in ("all", NONE) or key.year is None:
                return years == "all" or (years == NONE and key.year is None)
            first, last = year_range(years, self._current(key.tenant))
            return first <= key.year <= last

        chosen = any(map(matches, self.select.fiscal_years))
        return chosen and not any(map(matches, self.select.exclude_fiscal_years))

    def _current(self, tenant: str | None) -> int:
        return fiscal_year_of(self.today, self.starts.get(tenant or "", self.default_start))


def _is_chosen(name: str, chosen: tuple[str, ...], excluded: tuple[str, ...]) -> bool:
    return (chosen == ALL or name in chosen) and name not in excluded
