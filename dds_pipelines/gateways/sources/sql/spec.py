"""The gateway file of a SQL database."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dds_pipelines.config.model import SecretUrl, Spec, Text
from dds_pipelines.gateways.config.selection import Names, as_list
from dds_pipelines.gateways.config.spec import GatewaySpec, Tenants
from dds_pipelines.gateways.config.table_spec import TableSpec, is_pattern, matches
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.tabular.columns import ColumnType, Notation

SELF = "self"
App = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{8}[0-9a-fA-F-]{0,28}$")]
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.DOTALL)


def _condition(written: str) -> str:
    """It is put in brackets, which it must not leave."""
    bare, depth = _QUOTED.sub("", written), 0
    for bracket in re.findall(r"[()]", bare):
        depth += 1 if bracket == "(" else -1
        if depth < 0:
            break
    if depth or ";" in bare:
        raise ValueError("This is not one SQL condition. Pair its brackets, and leave out any ;.")
    return written


def _one_or_several(names: str | tuple[str, ...]) -> str | tuple[str, ...]:
    return names[0] if isinstance(names, tuple) and len(names) == 1 else names


TenantColumnNames = Annotated[Text | tuple[Text, ...], AfterValidator(_one_or_several)]


def _same_names(value: Any) -> Any:
    names = as_list(value)
    is_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return {name: name for name in names} if is_names else value


class Via(Spec):
    """The join to a parent table that gives a row its tenant or fiscal year."""

    table: Text = Field(description="The parent table.")
    key: Annotated[
        dict[Text, Text],
        BeforeValidator(_same_names, json_schema_input_type=str | list[str] | dict[str, str]),
    ] = Field(
        min_length=1,
        description="The columns that both tables have, or this table's mapped to the parent's.",
    )
    app: App | None = Field(None, description="The parent's app, unless its own entry names it.")


class DeclaredColumn(Notation, frozen=True):
    """The type that a column has in staging, and how the source writes its values."""

    type: ColumnType = Field(description="The type in staging.")

    @property
    def units_per_second(self) -> int | None:
        """Of Unix time."""
        return {"unix": 1, "unix_ms": 1000}.get(self.time_format or "")

    @model_validator(mode="after")
    def _unix_time_is_an_instant(self) -> Self:
        if self.units_per_second and self.type != "timestamptz":
            raise ValueError("Unix time is an instant. Write `type: timestamptz`.")
        return self


class SqlTable(TableSpec):
    """One table or view of a database, or a pattern for several."""

    table: Text | None = Field(
        None, description="Its name in the source, where staging is to use the entry's name."
    )
    tenant_column: TenantColumnNames | None = Field(  # type: ignore[assignment]
        None, description="Replaces `tenants.column` here."
    )
    where: Annotated[Text, AfterValidator(_condition)] | None = Field(
        None, description="A condition in the source's SQL. Only the rows that meet it are read."
    )
    columns: dict[
        Text,
        Annotated[
            DeclaredColumn,
            BeforeValidator(
                lambda value: {"type": value} if isinstance(value, str) else value,
                json_schema_input_type=ColumnType | DeclaredColumn,
            ),
        ],
    ] = Field(default_factory=dict, description="Types by column, in place of the source's own.")
    schema_name: Text | None = Field(
        None, alias="schema", description="Replaces `source.schema` here."
    )
    via: Annotated[
        tuple[Via, ...],
        BeforeValidator(
            lambda value: [value] if isinstance(value, dict) else value,
            json_schema_input_type=Via | list[Via],
        ),
    ] = Field((), description="The parent, or a chain of parents, that holds tenant or date.")
    year_from: Text | None = Field(
        None,
        description="Whose column decides the fiscal year where the table and a parent both have "
        "it: the parent's name, or `self`.",
    )
    app: App | None = Field(
        None, description="Navision: the GUID of the table's app, where two apps use its name."
    )
    row_security: bool = Field(
        False, description="Stage the rows that row-level security lets the login see."
    )
    as_text: Names = Field(
        (), description="Columns to store as text, such as a SQLite column of mixed values."
    )

    def respelt(self, spell: Callable[[str], str]) -> Self:
        """With the names of its own columns as the source spells them."""

        def respell(value: Any) -> Any:
            return spell(value) if isinstance(value, str) else value and tuple(map(spell, value))

        fields = ("date_column", "year_column", "period_column", "version_column", "key")
        changes = {f: respell(getattr(self, f)) for f in (*fields, "sums", "decimals", "as_text")}
        changes["columns"] = {spell(name): column for name, column in self.columns.items()}
        changes["join_keys"] = {name: respell(parts) for name, parts in self.join_keys.items()}
        fields = ("debit", "credit", "amount", "indicator", "per")
        changes["balance"] = tuple(
            rule.model_copy(update={f: respell(getattr(rule, f)) for f in fields})
            for rule in self.balance
        )
        return self.model_copy(update=changes)


class TenantNames(Spec):
    """The source table that lists the tenants' names."""

    table: Text = Field(description="A table with one row for each tenant.")
    key: TenantColumnNames = Field(description="Its column that holds the tenant, or several.")
    name: Text = Field(description="Its column that holds the name.")


class SqlTenants(Tenants):
    """How a database's tenants are told apart."""

    column: TenantColumnNames | None = Field(  # type: ignore[assignment]
        None, description="The column that holds a row's tenant, or a list of several."
    )
    table_prefix: Text | None = Field(
        None, description="The separator after a tenant's prefix in table names: $ for Navision."
    )
    schemas: Names = Field((), description="A schema for each tenant: names or patterns.")
    databases: dict[Text, SecretUrl] = Field(
        default_factory=dict, description="A database for each tenant: its URL by tenant."
    )
    names: TenantNames | None = Field(None, description="Where the tenants' names are.")
    canonical_keys: Names = Field(
        (),
        description="Tenants' keys that stand for every spelling that the column's collation "
        "takes as equal, such as ACME for acme.",
    )
    exact_keys: bool = Field(
        False, description="Spellings that the collation takes as equal are different tenants."
    )

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else self.column or ()

    @property
    def ways(self) -> list[str]:
        fields = ("column", "single", "table_prefix", "schemas", "databases")
        return [name for name in fields if getattr(self, name)]

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if len(self.ways) > 1:
            raise ValueError(f"Tenants are given by {' and by '.join(self.ways)}. Keep one.")
        return self


class SqlSourceSpec(Spec):
    """A SQL database."""

    kind: Literal["sql"] = Field(description="PostgreSQL, or any database that SQLAlchemy knows.")
    url: SecretUrl | None = Field(
        None, description="The database. With `tenants.databases` it holds the shared tables."
    )
    schema_name: Text | None = Field(
        None, alias="schema", description="The tables' schema. Default: the login's own."
    )


class SqlGateway(GatewaySpec):
    """A gateway that reads a SQL database."""

    source: SqlSourceSpec = Field(description="The database to read.")
    tenants: SqlTenants = Field(
        default_factory=SqlTenants, description="How tenants are told apart. Default: there is one."
    )
    datasets: dict[Text, dict[Text, SqlTable]] = Field(  # type: ignore[assignment]
        description="The tables, by dataset and by name or pattern (* and ?)."
    )
    exclude_tables: Names = Field((), description="Names or patterns that no pattern takes.")

    @property
    def has_tenants(self) -> bool:
        return bool(self.tenants.ways)

    def faults(self) -> Iterator[tuple[str, str, str]]:
        yield from super().faults()
        if not self.source.url and not self.tenants.databases:
            yield "source.url", "This field is required", "Add it."
        for dataset, tables in self.datasets.items():
            for name in (name for name, spec in tables.items() if spec.table):
                if is_pattern(name) or is_pattern(tables[name].table or ""):
                    field = f"datasets.{dataset}.{name}.table"
                    yield field, "A pattern cannot be renamed", "Give each table its own entry."

    def entries(self) -> list[Table]:
        """Names and patterns. A table inherits from a parent that is in the file too."""
        specs = {name: spec for tables in self.datasets.values() for name, spec in tables.items()}
        entries = []
        for table in super().declared_tables():
            spec = _with_inheritance(table.name, specs)
            by_year, parents = bool(spec.year_source), tuple(via.table for via in spec.via)
            entries.append(replace(table, spec=spec, by_year=by_year, parents=parents))
        return entries

    def would_take(self, table: str, ignore_case: bool = False) -> bool:
        def is_among(patterns: Iterable[str]) -> bool:
            return any(matches(pattern, table, ignore_case=ignore_case) for pattern in patterns)

        names = (name for tables in self.datasets.values() for name in tables)
        return not is_among(self.exclude_tables) and is_among(names)

    def entry_of(self, table: str, ignore_case: bool = False) -> SqlTable:
        """The table's settings as written: its own, else the first pattern's, else none."""
        specs = {name: spec for tables in self.datasets.values() for name, spec in tables.items()}
        names = [name for name in specs if matches(name, table, ignore_case=ignore_case)]
        best = min(names, key=lambda name: (name != table, is_pattern(name)), default=None)
        return specs[best] if best else SqlTable.model_construct()

    def declared_tables(self) -> list[Table]:
        return [table for table in self.entries() if not is_pattern(table.name)]


def _with_inheritance(name: str, specs: dict[str, SqlTable]) -> SqlTable:
    spec, seen = specs[name], {name}
    while spec.via and (last := spec.via[-1].table) in specs and last not in seen:
        seen.add(last)
        parent = specs[last]
        changes: dict[str, Any] = {
            "via": (*spec.via, *parent.via),
            "tenant_column": spec.tenant_column or parent.tenant_column,
        }
        if not spec.year_source:
            fields = ("date_column", "year_column", "period_column", "plausible_years")
            changes |= {field: getattr(parent, field) for field in fields}
        spec = spec.model_copy(update=changes)
    return spec
