"""Names in the target, and SQL text made from names and keys."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable

from psycopg import sql

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.storage.names import SYSTEM_COLUMNS, fitted_name

SOURCE_ID, TENANT, FISCAL_YEAR, ROW_KEY = "DatenquellenID", "_tenant", "_fiscal_year", "RowKey"


def staged_table_name(name: str) -> str:
    """The name that a source table has in staging."""
    return fitted_name(name, is_taken=name.startswith("_dds_"))


def staged_column_name(name: str) -> str:
    """The name that a source column has in staging."""
    return fitted_name(name, is_taken=name in (SOURCE_ID, TENANT, FISCAL_YEAR, *SYSTEM_COLUMNS))


def digest(*parts: object) -> str:
    """A short hash of the parts' `repr`, which may be stored."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def quote(*names: str) -> str:
    """The names as one quoted SQL identifier."""
    return sql.Identifier(*names).as_string()


def literal(text: str) -> str:
    """The text as a SQL string literal."""
    return sql.Literal(text).as_string()


def one_of(
    expression: str, values: Iterable[str | None], format_value: Callable[[str], str]
) -> str:
    """The SQL condition that the expression has one of the values. None stands for NULL."""
    values = set(values)
    listed = ", ".join(format_value(value) for value in sorted(v for v in values if v is not None))
    options = [f"{expression} IN ({listed})"] if listed else []
    options += [f"{expression} IS NULL"] if None in values else []
    return f"({' OR '.join(options) or '1 = 0'})"


def any_key(
    keys: Iterable[TenantYear],
    tenants_are: Callable[[set[str | None]], str],
    year_is: Callable[[int | None], str],
) -> str:
    """Years are few and tenants many, so the condition has one branch for each year."""
    by_year: defaultdict[int | None, set[str | None]] = defaultdict(set)
    for tenant, year in keys:
        by_year[year].add(tenant)
    branches = [f"{tenants_are(tenants)} AND {year_is(year)}" for year, tenants in by_year.items()]
    return f"({' OR '.join(branches) or '1 = 0'})"
