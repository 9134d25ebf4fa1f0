"""The deliveries behind an SCD2 table, and the period for which each one holds.

A table is a sequence of snapshots. A version begins and ends only at their dates.
"""

from dataclasses import astuple, dataclass, fields
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from psycopg import sql
from psycopg.rows import class_row

from dds_pipelines.importers.errors import HardError
from dds_pipelines.importers.history.diff import Diff
from dds_pipelines.importers.history.table import OPEN, OPEN_TIME, History

# How far ahead of our clock a sender in another zone may be.
CLOCK_TOLERANCE = timedelta(days=1)
_STANDING = "history_id = {id} AND replaced_at IS NULL AND undone_at IS NULL"


@dataclass(frozen=True)
class TableLoad:
    """The record of one delivery in one table."""

    loaded_at: datetime
    valid_from: datetime
    name: str
    run_id: int
    member_time: datetime | None = None
    is_adoption: bool = False
    added: int | None = None
    changed: int | None = None
    removed: int | None = None
    replaced_at: datetime | None = None
    can_return: bool = True
    undone_at: datetime | None = None
    undone_by: str | None = None
    # The zone in which its date was read, if it needed one.
    zone: str | None = None
    # The old and the new name of each column that it renamed.
    renamed: list[list[str]] | None = None

    @property
    def stands(self) -> bool:
        """Whether it is part of the history: neither replaced nor undone."""
        return not (self.replaced_at or self.undone_at)


_COLUMNS = ", ".join(field.name for field in fields(TableLoad))


class Deliveries:
    """A table's rows of dds.deliveries."""

    def __init__(self, history: History) -> None:
        self.history = history

    def _select(self, condition: str, **parts: Any) -> list[TableLoad]:
        query = self.history.compose(
            f"SELECT {_COLUMNS} FROM dds.deliveries WHERE {condition}", **parts
        )
        cursor = self.history.connection.cursor(row_factory=class_row(TableLoad))
        return cursor.execute(query, prepare=False).fetchall()

    def all(self) -> list[TableLoad]:
        """In the order of their import, with those that were replaced or undone."""
        return self._select("history_id = {id} ORDER BY loaded_at")

    def standing(self) -> list[TableLoad]:
        """In the order of their dates."""
        return self._select(f"{_STANDING} ORDER BY valid_from")

    def unfinished(self) -> TableLoad | None:
        """The last delivery, if it was broken off and can be undone."""
        query = f"""{_STANDING} AND loaded_at = {{at}} AND NOT EXISTS (SELECT FROM dds.deliveries
                    WHERE history_id = {{id}} AND replaced_at = {{at}} AND NOT can_return)"""
        found = self._select(query, at=self.history.latest_stamp)
        return found[0] if found and self.history.unfinished else None

    def replaced_by(self, loaded_at: datetime) -> TableLoad | None:
        found = self._select("history_id = {id} AND replaced_at = {at}", at=loaded_at)
        return next(iter(found), None)

    def placed(self, date: datetime, zone: str) -> tuple[datetime, str]:
        """A date and its zone, or those of a delivery for the same date in an earlier zone."""
        written = date.astimezone(ZoneInfo(zone)).replace(tzinfo=None)
        for load in self.standing():
            former = load.zone and load.zone != zone and ZoneInfo(load.zone)
            if former and written.replace(tzinfo=former) == load.valid_from.astimezone(former):
                return load.valid_from.astimezone(UTC), former.key
        return date, zone

    def end_of(self, start: datetime) -> datetime:
        """The end of the period that begins at `start`: the next delivery, or the next change."""
        query = f"""SELECT least(
            (SELECT min(valid_from) FROM dds.deliveries WHERE {_STANDING} AND valid_from > {{at}}),
            (SELECT min("ValidFrom") FROM {{table}} WHERE "ValidFrom" > {{at}}),
            (SELECT min("ValidTo") FROM {{table}} WHERE {{is_closed}} AND "ValidTo" > {{at}}))"""
        return min(self.history.value(query, at=start) or OPEN_TIME, OPEN_TIME)

    def refuse_misfits(self, start: datetime, loaded_at: datetime, adopt_command: str) -> None:
        """Raise HardError if a delivery with this date would damage rows from elsewhere."""
        table, standing = self.history.name, self.standing()
        for load in standing:
            if load.is_adoption and start <= load.valid_from:
                raise HardError(
                    f"The delivery's date, {start.isoformat()}, lies within the history that "
                    f"{table} has adopted. Only dates after {load.valid_from.isoformat()} fit."
                )
        latest_end = self.history.value(
            'SELECT max("ValidTo")::text FROM {table} WHERE {is_closed}'
        )
        known = max([loaded_at, *(load.valid_from for load in standing)])
        if self.history.value("SELECT {end}::timestamptz > {known}", end=latest_end, known=known):
            raise HardError(
                f"{table} has rows that end at {latest_end}. Open rows must end at {OPEN}, or the "
                f"delivery would store them a second time. Repair the table with `{adopt_command}`."
            )

    def add(self, load: TableLoad, headers: list[str]) -> None:
        """Record a delivery in place of any other of its date. A resumed one keeps its row."""
        statements = f"""
            UPDATE dds.deliveries SET replaced_at = {{at}}
            WHERE {_STANDING} AND valid_from = {{date}} AND loaded_at <> {{at}};
            INSERT INTO dds.deliveries (history_id, headers, {_COLUMNS}) VALUES ({{id}}, {{row}})
            ON CONFLICT (history_id, loaded_at)
                DO UPDATE SET name = excluded.name, run_id = excluded.run_id"""
        row = sql.SQL(", ").join(map(sql.Literal, (headers, *astuple(load))))
        self.history.run(statements, at=load.loaded_at, date=load.valid_from, row=row)

    def withdraw(self, load: TableLoad, now: datetime, user: str) -> None:
        """Record an undo. The delivery that this one replaced stands again."""
        statements = f"""
            UPDATE dds.deliveries SET undone_at = {{now}}, undone_by = {{user}}
            WHERE history_id = {{id}} AND loaded_at = {{at}};
            UPDATE dds.deliveries SET replaced_at = NULL
            WHERE history_id = {{id}} AND replaced_at = {{at}};
            DELETE FROM dds.undo_log WHERE history_id = {{id}} AND loaded_at = {{at}};
            UPDATE dds.history_tables SET rules = NULL, unfinished = NULL, headers = coalesce(
                (SELECT headers FROM dds.deliveries WHERE {_STANDING}
                 ORDER BY loaded_at DESC LIMIT 1), ARRAY[]::text[])
            WHERE id = {{id}}"""
        self.history.run(statements, at=load.loaded_at, now=now, user=user)

    def set_counts(self, valid_from: datetime, added: int, changed: int, removed: int) -> None:
        statement = f"""UPDATE dds.deliveries SET (added, changed, removed) = ({{a}}, {{c}}, {{r}})
                        WHERE {_STANDING} AND valid_from = {{at}}"""
        self.history.run(statement, at=valid_from, a=added, c=changed, r=removed)

    def recount(self, *dates: datetime) -> None:
        """Count the changes at these dates again, after the delivery before them has changed."""
        for date in dates:
            if date < OPEN_TIME:
                self.set_counts(date, *Diff.at(self.history, date).counts())
