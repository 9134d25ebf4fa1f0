"""Takes a table's last imported delivery back."""

from datetime import datetime
from pathlib import Path

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.importers.history.conversion import rename_back
from dds_pipelines.importers.history.deliveries import Deliveries, TableLoad
from dds_pipelines.importers.history.diff import Diff
from dds_pipelines.importers.history.splice import Splice, chunks
from dds_pipelines.importers.history.table import History

_LOGGED = "FROM dds.undo_log WHERE history_id = {id} AND loaded_at = {at}"


def against_replaced(history: History, valid_from: datetime, loaded_at: datetime) -> Diff:
    """What a delivery has changed in the one that it replaced."""
    old = f"""SELECT row.* FROM (SELECT version {_LOGGED} AND version IS NOT NULL) log,
              jsonb_populate_record(NULL::{{table}}, version) row"""
    new = f"""SELECT * FROM {{table}} WHERE "ValidFrom" <= {{date}} AND "ValidTo" > {{date}}
              AND {{key}} IN (SELECT key {_LOGGED})"""
    sides = (history.compose(side, at=loaded_at, date=valid_from) for side in (old, new))
    return Diff(history, *sides)


def undo(history: History, load: TableLoad, now: datetime, user: str, scratch: Path) -> None:
    """Give the delivery's period its former rows, and columns their names. Needs a transaction."""
    deliveries = Deliveries(history)
    if load.is_adoption:
        if not load.can_return:
            raise PermanentError(
                f"{history.name} was adopted in its own place, which cannot be undone. "
                f"`dds runs show {load.run_id}` names the copy of the table as it was."
            )
        history.run("DELETE FROM {table}")
        deliveries.withdraw(load, now, user)
    else:
        end = deliveries.end_of(load.valid_from)
        splice = Splice(history, load.valid_from, end, load.loaded_at, is_undo=True)
        _set_back(splice, changes_of(history, load))
        deliveries.withdraw(load, now, user)
        deliveries.recount(load.valid_from, end)
        if load.renamed:
            rename_back(history, load.renamed, scratch)


def changes_of(history: History, load: TableLoad) -> Diff:
    """What undoing the last delivery takes back. Of an adoption, these are only the open rows."""
    if load.is_adoption:
        return Diff.between(history, "-infinity", "infinity")
    replaced = Deliveries(history).replaced_by(load.loaded_at)
    if replaced is None:
        return Diff.at(history, load.valid_from)
    if not replaced.can_return:
        raise PermanentError(
            f"{load.name} cannot be undone. It replaced {replaced.name}, whose rows no longer fit "
            f"{history.name}, since a type or the key has changed in the layout. "
            f"Import {replaced.name} again instead."
        )
    return against_replaced(history, load.valid_from, load.loaded_at)


def _set_back(splice: Splice, diff: Diff) -> None:
    keys = splice.history.work_table("changes")
    splice.create_staged()
    stage = "INSERT INTO {staged} ({key}, {values}) SELECT {key}, {values} FROM ({old}) old"
    splice.run(stage, old=diff.old)
    listing = """
        CREATE TABLE {keys} AS SELECT row_number() OVER () AS number, {key}, s.ctid AS place
        FROM {staged} s FULL JOIN (SELECT {key} FROM ({new}) new) n USING ({key})"""
    for chunk in chunks(splice.run(listing, keys=keys, new=diff.new).rowcount):
        splice.write(keys, chunk)
