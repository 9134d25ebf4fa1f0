"""The closed years of a gateway's file, and what may still change in them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dds_pipelines.gateways.config.selection import ALL, NONE, TenantYear
from dds_pipelines.gateways.config.table_spec import matches


@dataclass(frozen=True)
class ClosedYears:
    """Answers which slices no run may change, and which of their columns are exempt."""

    # The keys of the closed tenants by year. NONE stands for the slices that have no tenant.
    tenants: Mapping[int, Sequence[str]]
    # Patterns of columns, or ALL, by pattern of tables.
    exemptions: Mapping[str, Sequence[str]]

    def __contains__(self, key: TenantYear) -> bool:
        """Whether the tenant-year is closed. A slice without a year never is."""
        tenants = () if key.year is None else self.tenants.get(key.year, ())
        return tuple(tenants) == ALL or (key.tenant or NONE) in tenants

    def guards(self, table: str, key: TenantYear) -> bool:
        """Whether the slice is closed, and its table is not exempt as a whole."""
        return key in self and ALL not in self._exemptions_of(table)

    def exempt_columns(self, table: str, columns: Iterable[str]) -> set[str]:
        """Those of the source's columns that may change in a closed year."""
        patterns = [pattern for listed in self._exemptions_of(table) for pattern in listed]
        return {name for name in columns if any(_matches(name, p) for p in patterns)}

    def _exemptions_of(self, table: str) -> list[tuple[str, ...]]:
        return [tuple(columns) for p, columns in self.exemptions.items() if _matches(table, p)]


def _matches(name: str, pattern: str) -> bool:
    return matches(pattern, name, ignore_case=True)
