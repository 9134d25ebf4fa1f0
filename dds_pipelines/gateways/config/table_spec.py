"""The entry of one table in a gateway's file."""

import re
from typing import Literal, Self, TypeAlias

from pydantic import Field, model_validator

from dds_pipelines.config.model import Spec, Text
from dds_pipelines.gateways.config.balance import Balance
from dds_pipelines.gateways.config.selection import Names

Index: TypeAlias = Literal["none", "slice", "rowkey"]


def is_pattern(name: str) -> bool:
    """Whether a name holds wildcards."""
    return "*" in name or "?" in name


def matches(pattern: str, name: str, *, ignore_case: bool = False) -> bool:
    """Only * and ? are special, since brackets occur in the names of tables."""
    if not is_pattern(pattern):
        return pattern.casefold() == name.casefold() if ignore_case else pattern == name
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, name, re.DOTALL | re.IGNORECASE * ignore_case) is not None


class TableSpec(Spec):
    """How one table is split into slices and checked."""

    shared: bool = Field(False, description="The table is the same for all tenants.")
    tenant_column: Text | None = Field(None, description="Replaces `tenants.column` here.")
    date_column: Text | None = Field(None, description="The date that decides the fiscal year.")
    year_column: Text | None = Field(None, description="A column that holds the fiscal year.")
    period_column: Text | None = Field(
        None, description="A period number that starts with the fiscal year, such as 2021004."
    )
    plausible_years: tuple[int, int] = Field(
        (1900, 2099), description="The first and last year that a number or a period may give."
    )
    key: Names | None = Field(
        None,
        description="The columns that tell a tenant's rows apart. Default: the primary key. "
        "With `[]` the table has no key.",
    )
    version_column: Text | None = Field(
        None, description="A column that every write to a row changes, such as a counter."
    )
    exclude_columns: Names = Field(
        (), description="Columns that are not staged: names or patterns, in any letter case."
    )
    hash_columns: Names = Field(
        (), description="Columns that are staged as a hash under `hash_key`: names or patterns."
    )
    sums: Names | None = Field(
        None, description="The columns whose sums are compared. Default: all decimal columns."
    )
    decimals: Names = Field((), description="Float columns to store as decimals, like `sums`.")
    balance: tuple[Balance, ...] = Field((), description="Sums that must be equal in each slice.")
    join_keys: dict[Text, Names] = Field(
        default_factory=dict,
        description="Extra columns for joins: each holds the DatenquellenID and the listed "
        "columns, which may include _tenant and _fiscal_year, separated by |.",
    )
    index: Index | None = Field(None, description="Replaces `target.index` here.")
    may_be_emptied: bool = Field(
        False, description="The table is routinely emptied, so losing most rows does not stop it."
    )

    @model_validator(mode="after")
    def _one_year(self) -> Self:
        if len([c for c in (self.date_column, self.year_column, self.period_column) if c]) > 1:
            raise ValueError(
                "The fiscal year is given twice. "
                "Keep one of date_column, year_column and period_column."
            )
        return self

    @property
    def year_source(self) -> str | None:
        return self.date_column or self.year_column or self.period_column

    @property
    def balanced(self) -> list[str]:
        return [name for rule in self.balance for name in rule.amounts]

    @property
    def exact(self) -> set[str]:
        """The columns that must not be floats."""
        return {*(self.sums or ()), *self.decimals, *self.balanced}
