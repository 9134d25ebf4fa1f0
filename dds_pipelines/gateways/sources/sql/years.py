"""The SQL that gives a row its fiscal year, from a date, a declared date, a year or a period."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, timedelta
from itertools import pairwise, product
from typing import cast
from zoneinfo import ZoneInfo

from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import Table, TableUnfit
from dds_pipelines.gateways.sources.sql.database import Database, Field, SourceColumn
from dds_pipelines.gateways.sources.sql.spec import DeclaredColumn, SqlGateway, SqlTable
from dds_pipelines.gateways.sources.sql.tenant_column import TenantColumn, TenantColumns
from dds_pipelines.gateways.staging.names import one_of

# Navision writes 1753-01-01 for no date.
_BLANK_YEARS = "1752, 1753"
_WRITTEN_DATES = ("____-__-__%", "____/__/__%", "____.__.__%", "__.__.____%")
_TEMPORAL = ("date", "timestamp", "instant")
_TEXT = SourceColumn("", "text", "text")


class YearColumn:
    """The SQL that groups and filters rows by the column that decides their fiscal year."""

    def __init__(
        self,
        db: Database,
        field: Field,
        declared: DeclaredColumn | None,
        table: Table,
        context: Context,
        tenant: TenantColumn | TenantColumns | str | None,
    ) -> None:
        """`tenant` is the rows' tenant, or the column that holds it."""
        self._db, self._field, self._context = db, field, context
        self._table, self._spec = table, cast(SqlTable, table.spec)
        is_date = declared and declared.type in ("date", "timestamp", "timestamptz")
        self._declared = declared if is_date and self._spec.date_column else None
        self.sql = self._of_date(tenant) if self._spec.date_column else db.leading_year(field)

    @property
    def needs_zone(self) -> bool:
        return self._field.column.kind == "instant" and self._db.forgets_offsets

    def implausible(self) -> str | None:
        """An expression for the year of a number or period that is out of range, else NULL."""
        field = self._field
        if self._declared or field.column.kind in _TEMPORAL:
            return None
        year, (first, last) = self._db.leading_year(field), self._spec.plausible_years
        cases = f"WHEN {year} NOT BETWEEN {first} AND {last} THEN {year}"
        if self._spec.date_column and field.column.kind in ("text", "other"):
            text = self._db.tenant_text(field)
            is_date = " OR ".join(f"{text} LIKE '{form}'" for form in _WRITTEN_DATES)
            cases = f"WHEN {is_date} THEN NULL {cases}"
        return f"(CASE {cases} END)"

    def equals(self, year: int | None, roughly: bool = False) -> str:
        return f"{self.sql} IS NULL" if year is None else self.between(year, year, roughly)

    def between(self, first: int, last: int, roughly: bool = False) -> str:
        """`roughly` may let some days of the neighbouring years through, which is cheaper."""
        exact, field, db = f"{self.sql} BETWEEN {first} AND {last}", self._field, self._db
        if not self._spec.date_column or not db.may_narrow_by(field.column):
            return exact
        gateway = self._context.spec
        starts = sorted([gateway.fiscal_year_start, *gateway.tenants.fiscal_year_starts.values()])
        bounds = []
        # Two days to spare, for any zone.
        if 1800 < first < 9000:
            day = date.fromisoformat(f"{first}-{starts[0]}") - timedelta(days=2)
            bounds.append(f"{field.sql} >= {db.date_literal(day)}")
        if 1800 < last < 9000:
            day = date.fromisoformat(f"{last + 1}-{starts[-1]}") + timedelta(days=2)
            bounds.append(f"{field.sql} < {db.date_literal(day)}")
        return " AND ".join(bounds if roughly and len(bounds) == 2 else [*bounds, exact])

    def _of_date(self, tenant: TenantColumn | TenantColumns | str | None) -> str:
        gateway = cast(SqlGateway, self._context.spec)
        year = self._starting(self._context.year_start(tenant if isinstance(tenant, str) else None))
        if not isinstance(tenant, str | None) and gateway.tenants.fiscal_year_starts:
            by_start: defaultdict[str, list[str]] = defaultdict(list)
            for key, start in gateway.tenants.fiscal_year_starts.items():
                by_start[start].append(key)
            cases = " ".join(
                f"WHEN {tenant.is_in(keys)} THEN {self._starting(start)}"
                for start, keys in by_start.items()
            )
            year = f"(CASE {cases} ELSE {year} END)"
        if self._declared and self._declared.missing:
            text, missing = self._db.tenant_text(self._field), self._declared.missing
            year = f"(CASE WHEN NOT {one_of(text, missing, self._db.literal)} THEN {year} END)"
        if gateway.tenants.table_prefix or self._db.has_blank_dates:
            return f"(CASE WHEN {year} NOT IN ({_BLANK_YEARS}) THEN {year} END)"
        return year

    def _starting(self, start: str) -> str:
        """For years that start on MM-DD."""
        declared, field, zone = self._declared, self._field, self._context.chosen_timezone
        if declared and (is_before := self._comparison(declared)):
            first, last = self._spec.plausible_years
            local = ZoneInfo(zone or declared.timezone or "UTC")
            starts = [
                datetime.fromisoformat(f"{year:04}-{start}").replace(tzinfo=local)
                for year in range(max(first, 1754), min(last, 9997) + 2)
            ]
            return _year_among(starts, is_before)
        if declared and declared.time_format and field.column.kind not in _TEMPORAL:
            return self._of_text(declared.time_format, start)
        return self._db.fiscal_year(field, start, zone)

    def _comparison(self, declared: DeclaredColumn) -> Callable[[datetime], str] | None:
        """For instants that the database takes for something else: whether one lies earlier."""
        field, db = self._field, self._db
        if declared.units_per_second:
            number, units = field.sql, declared.units_per_second
            if field.column.kind not in ("integer", "decimal", "float"):
                number = f"CAST({db.tenant_text(field)} AS DECIMAL(24, 6))"
            return lambda time: f"{number} < {int(time.timestamp()) * units}"
        is_shifted = self._context.chosen_timezone not in (None, declared.timezone)
        if not declared.timezone or not is_shifted or declared.type != "timestamptz":
            return None
        zone = ZoneInfo(declared.timezone)
        if field.column.kind == "instant":
            return None
        if field.column.kind in _TEMPORAL and not field.column.is_inferred:
            return lambda time: db.is_before(field, time.astimezone(zone))
        is_iso = re.match(r"(%Y-%m-%d|%F)[ T](%H:%M|%T)(?!.*%z)", declared.time_format or "")
        if field.column.kind not in _TEMPORAL and not is_iso:
            raise self._unfit('To count in another zone, it needs "%Y-%m-%d %H:%M:%S" or the like')
        text = f"REPLACE({db.tenant_text(field)}, 'T', ' ')"
        return lambda time: (
            f"{text} < '{f'{time.astimezone(zone):%Y-%m-%d %H:%M}'.removesuffix(' 00:00')}'"
        )

    def _of_text(self, time_format: str, start: str) -> str:
        """A branch for each width of day and month. It casts nothing but the year."""
        db, (month, day) = self._db, map(int, start.split("-"))
        text, cases = db.tenant_text(self._field), []
        for like, places in _layouts(time_format):
            y, m, d = (db.substring(text, *places[letter]) for letter in "Ymd")
            year = db.leading_year(Field(y, _TEXT))
            early = f"{m} IN ({_texts(1, month)}) OR {m} IN ({_texts(month, month + 1)})"
            early = f"CASE WHEN {early} AND {d} IN ({_texts(1, day)}) THEN 1 ELSE 0 END"
            year += f" - {early}" * (start != "01-01")
            cases.append(f"WHEN {text} LIKE {db.literal(like)} THEN {year}")
        if not cases:
            raise self._unfit("It must start with %d, %m and %Y, in any order")
        return f"(CASE {' '.join(cases)} END)"

    def _unfit(self, remedy: str) -> TableUnfit:
        return TableUnfit(
            f"The database cannot find the fiscal year of {self._table.name} by the `time_format` "
            f'of "{self._field.column.name}". {remedy}.'
        )


def _year_among(starts: Sequence[datetime], is_before: Callable[[datetime], str]) -> str:
    """By comparisons alone, which is exact in every zone and needs no function of the database."""
    years = list(pairwise(starts))
    cases = [f"WHEN {is_before(starts[0])} THEN NULL"]
    # In two steps, since SQL Server allows no more than ten levels of CASE.
    for group in (years[first : first + 16] for first in range(0, len(years), 16)):
        inner = " ".join(f"WHEN {is_before(end)} THEN {start.year}" for start, end in group)
        cases.append(f"WHEN {is_before(group[-1][1])} THEN CASE {inner} END")
    return f"(CASE {' '.join(cases)} END)"


def _layouts(time_format: str) -> Iterator[tuple[str, dict[str, tuple[int, int]]]]:
    """For each way to write the date: a LIKE pattern, and start and length of Y, m and d."""
    written = time_format.replace("%F", "%Y-%m-%d").replace("%-", "%")
    found = re.match(r"%([Ymd])([-./ ]*)%([Ymd])([-./ ]*)%([Ymd])([^%]?)", written)
    if not found or set(letters := found.group(1, 3, 5)) != set("Ymd"):
        return
    after, short = found.group(2, 4, 6), [2, 1] if found[2] and found[4] else [2]
    for widths in product(*([4] if letter == "Y" else short for letter in letters)):
        like, places = "", {}
        for letter, width, separator in zip(letters, widths, after, strict=True):
            places[letter] = (len(like) + 1, width)
            like += "_" * width + (separator if separator.strip("-./ ") == "" else "_")
        yield like + "%" * (found.end(5) < len(written)), places


def _texts(first: int, stop: int) -> str:
    """The numbers as literals, with and without a leading zero."""
    texts = {f"'{n:0{width}}'" for n in range(first, stop) for width in (1, 2)}
    return ", ".join(sorted(texts)) or "'none'"
