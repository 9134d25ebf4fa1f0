"""config/gateways/NAME.yaml: what all kinds of source have in common."""

import re
from collections.abc import Iterator
from datetime import date, datetime
from typing import Annotated, Any, ClassVar

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, model_validator

from dds_pipelines.config.model import PostgresUrl, ResultSchema, Secret, Spec, Text, ZoneName
from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.config.closed_years import ClosedYears
from dds_pipelines.gateways.config.selection import ALL, Names, Select, TenantYear
from dds_pipelines.gateways.config.table_spec import Index, TableSpec
from dds_pipelines.gateways.copies.spec import Copy
from dds_pipelines.gateways.sources.model import Table
from dds_pipelines.runs.retry import Supervised


def _month_and_day(written: str) -> str:
    try:
        month, day = re.fullmatch(r"(\d\d?)(?:-(\d\d?))?", written).groups("1")  # type: ignore[union-attr]
        return f"{date(2001, int(month), int(day)):%m-%d}"
    except (AttributeError, ValueError):
        message = f'"{written}" is not a day of every year. Write month and day, like 07-01.'
        raise ValueError(message) from None


def _cron(written: str) -> str:
    try:
        if len(written.split()) != 5:
            raise CronSimError("it needs five fields")
        next(CronSim(written, datetime(2001, 1, 1)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f'"{written}" is not a cron expression ({str(error).lower() or "it never occurs"}). '
            'Write minute, hour, day, month and weekday, like "30 2 * * *".'
        ) from None
    return written


YearStart = Annotated[str, AfterValidator(_month_and_day)]
Parallel = Annotated[int, Field(ge=1, le=16)]


class Tenants(Spec):
    """How the source's tenants are told apart."""

    column: Text | None = Field(None, description="The column that holds a row's tenant.")
    single: Text | None = Field(None, description="A name for the source's only tenant.")
    fiscal_year_starts: dict[str, YearStart] = Field(
        default_factory=dict, description="By tenant, where it differs from `fiscal_year_start`."
    )


class StagingTarget(Spec):
    """The database and schema of the staging tables."""

    url: PostgresUrl | None = Field(None, description="Default: the platform's database.")
    schema_name: ResultSchema = Field(
        "staging", alias="schema", description="The schema of the staging tables."
    )
    index: Index = Field(
        "none",
        description="`slice` indexes DatenquellenID, tenant and year; `rowkey` adds a numbered "
        "RowKey column as the primary key.",
    )
    lock_timeout_seconds: int = Field(
        5,
        ge=1,
        le=3600,
        description="How long a change of columns or a truncate waits for readers.",
    )


class GatewaySchedule(Spec):
    """A regular refresh or verification."""

    cron: Annotated[str, AfterValidator(_cron)] = Field(
        description='When it starts, in the gateway\'s zone, such as "30 2 * * *".'
    )
    select: Select = Field(
        default_factory=Select, description="Replaces those fields of the gateway's `select`."
    )
    force: bool = Field(False, description="Reload unchanged slices too.")
    verify: bool = Field(False, description="Compare every value instead of loading.")
    parallel: Parallel | None = Field(None, description="Replaces the gateway's `parallel`.")


class GatewaySpec(Supervised):
    """A gateway's file. Each kind of source has a subclass that narrows `source`."""

    # True where the connector has tables of its own, so that `datasets` may be left out.
    brings_tables: ClassVar[bool] = False

    source_id: int = Field(
        ge=0,
        le=2**31 - 1,
        description="The DatenquellenID, which tells instances of one system apart.",
    )
    source: Any = Field(description="The system to read.")
    target: StagingTarget = Field(
        default_factory=StagingTarget, description="Where the staging tables are."
    )
    description: str = Field("", description="A note for people.")
    tenants: Tenants = Field(
        default_factory=Tenants, description="How tenants are told apart. Default: there is one."
    )
    fiscal_year_start: YearStart = Field("01-01", description="Its first month and day.")
    timezone: ZoneName | None = Field(
        None,
        description="The zone of schedules, and of the day on which an instant was posted. "
        "Default: the platform's.",
    )
    datasets: dict[Text, dict[Text, TableSpec]] = Field(
        default_factory=dict, description="The tables, by dataset and by their name in the source."
    )
    exclude_columns: Names = Field(
        (), description="Columns that no table stages: names or patterns, in any letter case."
    )
    hash_columns: Names = Field((), description="Columns that every table stages as a hash.")
    hash_key: Secret | None = Field(None, description="The secret behind `hash_columns`.")
    select: Select = Field(default_factory=Select, description="What a run covers by default.")
    schedules: dict[Text, GatewaySchedule] = Field(
        default_factory=dict, description="Regular refreshes and verifications, by name."
    )
    copies: tuple[Copy, ...] = Field(
        (), description="Further places that receive each changed slice after its commit."
    )
    closed_years: dict[Annotated[int, Field(ge=1, le=9999)], Names] = Field(
        default_factory=dict,
        description="By fiscal year, the keys of the tenants whose staged rows no run may change, "
        "or `all`. `dds gateway close` and `reopen` write it.",
    )
    may_change_when_closed: dict[Text, Names] = Field(
        default_factory=dict,
        description="By table, the columns that may still change in a closed year, or `all` for "
        "the whole table. Names may hold `*`.",
    )
    active: bool = Field(True, description="Whether schedules and inventories start by themselves.")
    parallel: Parallel = Field(2, description="How many transactions load slices at once.")
    max_age_hours: int | None = Field(
        None,
        ge=1,
        le=24 * 366 * 10,
        description="When Dagster calls a table stale. Default: after twice the longest pause of "
        "its most frequent schedule, or after a week.",
    )
    changes_retention_days: int = Field(
        90,
        ge=1,
        le=36600,
        description="How long _dds_changes keeps the rows that runs added, changed and removed.",
    )
    inventory_minutes: int = Field(
        360, ge=1, description="How often the platform looks for new tenants and years."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_tables(cls, document: Any) -> Any:
        """`Accounts:` with nothing after it means `Accounts: {}`."""
        datasets = document.get("datasets") if isinstance(document, dict) else None
        if not isinstance(datasets, dict):
            return document
        filled: dict[str, Any] = {
            dataset: {name: {} if table is None else table for name, table in tables.items()}
            if isinstance(tables, dict)
            else tables
            for dataset, tables in datasets.items()
        }
        return document | {"datasets": filled}

    def open(self, context: Any) -> Any:
        """The `Connector` of an installed kind of source, for a `Context`.

        Import the connector in here, so that reading config stays quick.
        """
        raise NotImplementedError

    @property
    def has_tenants(self) -> bool:
        return bool(self.tenants.column or self.tenants.single)

    @property
    def closed(self) -> ClosedYears:
        return ClosedYears(self.closed_years, self.may_change_when_closed)

    @property
    def refresh_schedules(self) -> dict[str, GatewaySchedule]:
        return {name: entry for name, entry in self.schedules.items() if not entry.verify}

    def declared_tables(self) -> list[Table]:
        """The tables as far as config alone tells, without columns."""
        return [
            Table(
                name,
                dataset,
                by_tenant=not spec.shared and (self.has_tenants or bool(spec.tenant_column)),
                by_year=bool(spec.year_source),
                spec=spec,
            )
            for dataset, tables in self.datasets.items()
            for name, spec in tables.items()
        ]

    def would_take(self, table: str) -> bool:
        """Whether a table that the file does not name would be loaded if the source had it."""
        return False

    def asks_for(self, table: str, key: TenantYear) -> bool:
        """Whether the source is ever asked for the slice. If not, its staged rows stay."""
        return True

    def faults(self) -> Iterator[tuple[str, str, str]]:
        """Field, message and remedy of each fault that lies between fields."""
        specs = (spec for tables in self.datasets.values() for spec in tables.values())
        has_key = self.hash_key and self.hash_key.get_secret_value()
        if not has_key and (self.hash_columns or any(spec.hash_columns for spec in specs)):
            yield "hash_key", "`hash_columns` needs a key", "Add `hash_key: ${HASH_KEY}`."
        if not self.brings_tables and not any(self.datasets.values()):
            remedy = "List them by dataset, or draft the file with `dds gateway draft`."
            yield "datasets", "There are no tables", remedy
        seen: dict[str, str] = {}
        for dataset, tables in self.datasets.items():
            for name in tables:
                if seen.setdefault(name, dataset) != dataset:
                    message = f'The table is in the dataset "{seen[name]}" too'
                    yield f"datasets.{dataset}.{name}", message, "Keep one of them."
        for name, entry in self.schedules.items():
            if entry.verify and entry.force:
                message = "A verification loads nothing, so there is nothing to force"
                yield f"schedules.{name}", message, "Give each a schedule of its own."
        selects = {f"schedules.{name}.select": s.select for name, s in self.schedules.items()}
        for field, select in ({"select": self.select} | selects).items():
            for name in (*select.datasets, *select.exclude_datasets):
                if not self.brings_tables and name not in (*self.datasets, *ALL):
                    yield field, f'There is no dataset "{name}"', suggest(name, self.datasets)

    def select_of(self, schedule: str) -> Select:
        own = self.schedules[schedule].select
        return self.select.model_copy(update={f: getattr(own, f) for f in own.model_fields_set})
