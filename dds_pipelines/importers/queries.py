"""Reads an importer's history: its deliveries, their changes, and the versions of a key."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from psycopg import sql

from dds_pipelines.core.errors import UsageError, suggest
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.history.deliveries import Deliveries, TableLoad
from dds_pipelines.importers.history.diff import TICK, ChangeCounts, Diff
from dds_pipelines.importers.history.stops import Stop, find_stop
from dds_pipelines.importers.history.table import OPEN_TIME, History
from dds_pipelines.importers.history.undo import changes_of
from dds_pipelines.importers.importer import Importer
from dds_pipelines.storage.connections import Connection


@dataclass(frozen=True)
class Imported:
    """A delivery that has been imported, with its record in each table that it filled."""

    loads: dict[str, TableLoad]

    @property
    def load(self) -> TableLoad:
        return next(iter(self.loads.values()))

    @property
    def stands(self) -> bool:
        return any(load.stands for load in self.loads.values())

    @property
    def state(self) -> str:
        if not self.stands:
            return "undone" if self.load.undone_at else "replaced"
        if self.load.is_adoption:
            return "adopted"
        return "unfinished" if self.load.added is None else "imported"

    @property
    def counts(self) -> ChangeCounts:
        """Over all tables, against the delivery before it by date."""
        rows = [(one.added or 0, one.changed or 0, one.removed or 0) for one in self.loads.values()]
        return ChangeCounts(*map(sum, zip(*rows, strict=True)))


class Version(NamedTuple):
    """One version of a row. All values are text."""

    valid_from: datetime
    # None while it is open.
    valid_to: datetime | None
    modified: datetime
    # The delivery that it begins with, and the run of that, if they are known.
    delivery: str | None
    run: int | None
    fields: dict[str, str | None]


def histories(connection: Connection, importer: Importer) -> list[History]:
    """The importer's tables that exist."""
    tables = (file.table for file in importer.files.values())
    return [h for table in tables if (h := History.read(connection, importer.schema, table))]


def table_named(importer: Importer, written: str) -> str:
    """The layout's name for a table that a user has named, whatever its letter case."""
    tables = [file.table for file in importer.files.values()]
    for table in (written, *(name for name in tables if name.lower() == written.lower())):
        if table in tables:
            return table
    raise UsageError(f'{importer.name} has no table "{written}". {suggest(written, tables)}')


class HistoryReader:
    """Answers questions about one importer's tables."""

    def __init__(self, connection: Connection, importer: Importer) -> None:
        self.importer = importer
        self.tables = {history.name: history for history in histories(connection, importer)}

    def deliveries(self) -> list[Imported]:
        """In the order of their import."""
        loads: dict[datetime, dict[str, TableLoad]] = defaultdict(dict)
        for name, history in self.tables.items():
            for load in Deliveries(history).all():
                loads[load.loaded_at][name] = load
        return [Imported(loads[loaded_at]) for loaded_at in sorted(loads)]

    def last_delivery(self) -> Imported | None:
        """The one that was imported last, and is neither replaced nor undone."""
        return next((one for one in reversed(self.deliveries()) if one.stands), None)

    def standing(self) -> list[TableLoad]:
        """The deliveries that are part of the history, in the order of their dates."""
        loads = (one.load for one in self.deliveries() if one.stands)
        return sorted(loads, key=lambda load: load.valid_from)

    def diffs(self, since: datetime, until: datetime | None = None) -> list[Diff]:
        """For each table, the changes from one time on. `until` is exclusive."""
        return [Diff.between(h, since, until or OPEN_TIME) for h in self.tables.values()]

    def diffs_at(self, date: datetime) -> list[Diff]:
        """For each table, the changes of the delivery with this date."""
        return self.diffs(date, date + TICK)

    def undo_preview(self, last: Imported) -> tuple[list[str], list[Diff]]:
        """What undoing the last delivery takes back, with notes where the rows do not tell."""
        notes, diffs = [], []
        for table, load in last.loads.items():
            history = self.tables[table]
            replaced = Deliveries(history).replaced_by(load.loaded_at)
            if load.is_adoption:
                versions = counted(history.value("SELECT count(*) FROM {table}"), "version")
                undone = "An undo removes them all." if load.can_return else "It cannot be undone."
                notes.append(f"The adoption brought {versions}. {undone} The open ones follow.")
            elif replaced and not replaced.can_return:
                notes.append(f"{table} is compared with the date before. It cannot be undone.")
                diffs.append(Diff.at(history, load.valid_from))
                continue
            elif replaced:
                notes.append(f"{table} is compared with {replaced.name}, which it replaced.")
            notes += [f'It renamed "{a}" to "{b}" in {table}.' for a, b in load.renamed or ()]
            diffs.append(changes_of(history, load))
        return notes, diffs

    def stops(self) -> list[Stop]:
        """For each table, the rows that a stopped delivery would have closed."""
        return list(filter(None, map(find_stop, self.tables.values())))

    def versions(self, table: str, key: str) -> list[Version]:
        """The versions of the row with this UniqueCurrentKey, oldest first."""
        if (history := self.tables.get(table)) is None:
            return []
        fields = history.fields()
        query = """SELECT "ValidFrom", nullif("ValidTo", {open}), "ModifiedDate", ARRAY[{texts}]
                   FROM {table} WHERE {key} = {wanted} ORDER BY 1"""
        texts = sql.SQL(", ").join(sql.Identifier(name) + sql.SQL("::text") for name in fields)
        loads = {one.valid_from: (one.name, one.run_id) for one in Deliveries(history).standing()}
        versions = []
        for start, end, modified, row in history.run(query, texts=texts, wanted=key):
            name, run = loads.get(start, (None, None))
            values = dict(zip(fields, row, strict=True))
            versions.append(Version(start, end, modified, name, run, values))
        return versions

    def keys_starting_with(self, table: str, start: str, most: int) -> list[str]:
        if (history := self.tables.get(table)) is None:
            return []
        query = """SELECT DISTINCT {key} FROM {table} WHERE {key} >= {start} AND {key} < {end}
                   ORDER BY 1 LIMIT {most}"""
        return [
            key for (key,) in history.run(query, start=start, end=f"{start}\U0010ffff", most=most)
        ]


@contextmanager
def read_history(connection: Connection, importer: Importer) -> Iterator[HistoryReader]:
    """A reader whose answers all come from one moment, even while a delivery is imported."""
    with connection.transaction():
        connection.execute("""SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;
                              SET LOCAL jit = off; SET LOCAL work_mem = '64MB';
                              SET LOCAL cursor_tuple_fraction = 1""")
        yield HistoryReader(connection, importer)


def unique_key(parts: Sequence[str]) -> str:
    """The UniqueCurrentKey that a user means: as it is stored, or one value for each column."""
    if len(parts) == 1:
        return parts[0]
    return "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)
