"""A small ERP system in plain Python: its rows, the gateway's settings, and the slices of both."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import NamedTuple

TENANTS = ("a", "b", "c")
YEARS = (2022, 2023, 2024, 2025)
TYPES = {
    "id": "integer",
    "header_id": "integer",
    "tenant": "text",
    "day": "date",
    "due": "date",
    "amount": "decimal",
    "debit": "decimal",
    "credit": "decimal",
    "quantity": "integer",
    "note": "text",
}
COLUMNS = {
    "headers": ("id", "tenant", "day", "due", "quantity", "note"),
    "lines": ("id", "header_id", "debit", "credit", "quantity", "note"),
    "postings": ("id", "tenant", "day", "due", "amount", "quantity", "note"),
    "accounts": ("id", "tenant", "quantity", "note"),
    "currencies": ("id", "quantity", "note"),
}
DATASETS = {
    "headers": "sales",
    "lines": "sales",
    "postings": "ledger",
    "accounts": "master",
    "currencies": "master",
}
BY_TENANT = ("headers", "lines", "postings", "accounts")
BY_YEAR = ("headers", "lines", "postings")


class Slice(NamedTuple):
    table: str
    tenant: str | None
    year: int | None


@dataclass(frozen=True)
class Selection:
    """What a run is asked for. An empty field stands for all."""

    tenants: tuple = ()
    fiscal_years: tuple = ()
    datasets: tuple = ()

    def __or__(self, fallback):
        return Selection(**{kind: v or vars(fallback)[kind] for kind, v in vars(self).items()})

    def __contains__(self, place):
        return (
            (not self.datasets or DATASETS[place.table] in self.datasets)
            and (not self.tenants or place.table not in BY_TENANT or place.tenant in self.tenants)
            and (
                not self.fiscal_years
                or place.table not in BY_YEAR
                or place.year in self.fiscal_years
            )
        )

    def options(self):
        kinds = zip(("--tenant", "--year", "--dataset"), vars(self).values(), strict=True)
        return [word for option, values in kinds for v in values for word in (option, str(v))]


@dataclass
class Erp:
    # Rows by table and id. A row is replaced and never changed, so a shallow copy keeps a state.
    tables: dict
    dropped: set = field(default_factory=set)
    # The tables whose `quantity` has become text.
    retyped: set = field(default_factory=set)
    first_month: int = 1
    date_columns: dict = field(default_factory=lambda: {"headers": "day", "postings": "day"})
    select: Selection = field(default_factory=Selection)
    last_id: int = 0

    def types(self, table):
        changed = {"quantity": "text"} if table in self.retyped else {}
        return {column: TYPES[column] for column in COLUMNS[table]} | changed

    def slice_of(self, table, row):
        dated = table
        if table == "lines":
            dated, row = "headers", self.tables["headers"].get(row["header_id"], {})
        day = row.get(self.date_columns.get(dated))
        year = day and day.year - (day.month < self.first_month)
        return Slice(table, row.get("tenant"), year)

    def slices(self):
        found = defaultdict(list)
        for table in self.tables.keys() - self.dropped:
            for row in self.tables[table].values():
                found[self.slice_of(table, row)].append(as_text(row[c] for c in COLUMNS[table]))
        return {place: sorted(rows) for place, rows in found.items()}

    def is_balanced(self):
        return all(row["debit"] == row["credit"] for row in self.tables.get("lines", {}).values())

    def add(self, random, table, **given):
        self.last_id += 1
        row = {column: any_value(random, column) for column in COLUMNS[table]} | given
        if table == "lines":
            row["credit"] = row["debit"]
        self.tables[table][self.last_id] = row = row | {"id": self.last_id}
        for _ in range(
            random.randint(1, 2) if table == "headers" and "lines" in self.tables else 0
        ):
            self.add(random, "lines", header_id=row["id"])
        return row

    def delete_tenant(self, tenant):
        self.tables = {
            table: {k: row for k, row in rows.items() if self.slice_of(table, row).tenant != tenant}
            for table, rows in self.tables.items()
        }

    def change(self, table, row, **values):
        self.tables[table][row["id"]] = row | values


def any_value(random, column):
    """Values are few, so that different rows often have equal counts and sums."""
    if column == "tenant":
        return random.choice(TENANTS)
    if TYPES[column] == "date":
        return date(random.choice(YEARS[1:]), random.choice([2, 9]), 15)
    if TYPES[column] == "decimal":
        return Decimal(random.choice(["10.25", "10.25", "20.50"]))
    return random.randint(1, 9) if TYPES[column] == "integer" else f"n{random.randint(1, 99)}"


def as_text(values):
    return tuple(f"{v:.2f}" if isinstance(v, Decimal) else str(v) for v in values)
