"""Brings an existing SCD2 table in line with a changed layout, and keeps every row."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from psycopg import sql

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.config.spec import ColumnSpec, FileSpec
from dds_pipelines.importers.delivery.contents import Warn
from dds_pipelines.importers.delivery.rows import RowMaker
from dds_pipelines.importers.errors import BadRows, HardError
from dds_pipelines.importers.history.diff import create_function, has_function
from dds_pipelines.importers.history.retyping import Retyping, renamings, retypings
from dds_pipelines.importers.history.table import (
    KEY,
    OWN_COLUMNS,
    UNRELIABLE,
    History,
    names,
    stored_name,
    text_column,
)
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.storage.copy import copy_batches
from dds_pipelines.storage.views import views_on
from dds_pipelines.tabular.columns import SQL_TYPES, Column, Notation
from dds_pipelines.tabular.parsing import ColumnParser

log = logging.getLogger(__name__)

_AS_STORED = Notation(decimal=".", exact_text=True)
_NEW_KEY, _NEW_MARKS = " key", " marks"
# No key of ours starts like this, since a backslash in a value is doubled.
FORMER_KEY_PREFIX = "\\former:"


def column_types(spec: FileSpec, headers: Sequence[str]) -> dict[str, str]:
    """The stored name and the SQL type of each column that the file fills."""
    return {stored_name(header): SQL_TYPES[spec.column(header).type] for header in headers}


def fit_table(
    history: History, spec: FileSpec, headers: Sequence[str], scratch: Path, warn: Warn
) -> bool:
    """Create the table, or adapt it to the layout. True if it is new, and still lacks indexes."""
    before = history.columns()
    if before:
        history.create_indexes()
        _adapt(history, spec, headers, scratch, warn)
    else:
        history.create(column_types(spec, headers))
    history.key = spec.key
    if history.columns() != before or not has_function(history):
        create_function(history)
    return not before


def _adapt(
    history: History, spec: FileSpec, headers: Sequence[str], scratch: Path, warn: Warn
) -> None:
    """Add, rename, convert and rekey columns to fit the layout. Removed ones stay in the table."""
    renamed = renamings(spec, headers, _used_columns(history, spec, headers))
    for old, new in renamed.items():
        history.rename_column(old, new)
    wanted, stored = column_types(spec, headers), history.columns()
    if added := {name: kind for name, kind in wanted.items() if name not in stored}:
        history.add_columns(added)
    retyped = list(retypings(spec, headers, stored))
    if retyped and history.value("SELECT EXISTS (SELECT FROM {table})"):
        if unsafe := [str(change) for change in retyped if not change.is_safe]:
            raise HardError("\n".join(unsafe))
        for change in retyped:
            warn(str(change))
    old_key = list(map(stored_name, history.key))
    # Without a key, the columns' names are part of each row's hash.
    is_rekeyed = old_key != list(map(stored_name, spec.key)) or (renamed and not spec.key)
    if retyped or is_rekeyed:
        _Conversion(history, spec, headers, retyped, warn).run(scratch)
        history.forget_replaced_rows()


def _used_columns(history: History, spec: FileSpec, headers: Sequence[str]) -> set[str]:
    """Without the empty ones that an undo has left in the way of a rename."""
    stored, query = set(history.columns()), "SELECT count({column}) FROM {table}"
    arriving = {
        stored_name(h) for h in {*headers} - {*history.headers} if spec.column(h).also_named
    }
    return stored - {c for c in arriving & stored if not history.value(query, column=names([c]))}


def rename_back(history: History, renamed: Sequence[Sequence[str]], scratch: Path) -> None:
    """Give columns their former names, once the delivery that renamed them is withdrawn."""
    for old, new in reversed(renamed):
        history.rename_column(new, old)
    history.record(key=list(history.key))
    create_function(history)
    # Without a key, the names are part of each row's hash.
    if not history.key:
        headers = history.value("SELECT headers FROM dds.history_tables WHERE id = {id}")
        stored, kinds = history.columns(), {SQL_TYPES[kind]: kind for kind in reversed(SQL_TYPES)}
        columns = {header: {"type": kinds[stored[stored_name(header)]]} for header in headers}
        if columns:
            spec = FileSpec.model_validate({"table": history.name, "columns": columns})
            _Conversion(history, spec, headers, [], log.warning).run(scratch)


class _Conversion:
    """Sends all rows through the parsers and the key rule that deliveries go through."""

    def __init__(
        self,
        history: History,
        spec: FileSpec,
        headers: Sequence[str],
        retyped: Sequence[Retyping],
        warn: Warn,
    ) -> None:
        self.history, self.spec, self.headers = history, spec, headers
        self.retyped, self.warn = retyped, warn
        self.from_text = [change.column for change in retyped if change.old_type == "text"]
        history.lock()
        if self.from_text:
            history.add_columns(dict.fromkeys(map(text_column, self.from_text), "text"))
        loaded, stored = column_types(spec, headers), history.columns()
        to_text = [change for change in retyped if change.new_type == "text"]
        # Their text goes back into the converted column.
        self.emptied = [name for c in to_text if (name := text_column(c.column)) in stored]
        self.others = [name for name in stored if name not in (*loaded, *self.emptied)]
        self.others += OWN_COLUMNS
        self.all_columns = [*loaded, *self.others]
        self.sources = self._sources(to_text)
        self.converted = history.work_table("converted")

    def _sources(self, to_text: Sequence[Retyping]) -> dict[str, sql.Composable]:
        """The expressions for those columns that do not keep their stored value."""
        sources: dict[str, sql.Composable] = {text_column(n): names([n]) for n in self.from_text}
        restored: list[sql.Composable] = [sql.NULL]
        for change in to_text:
            column, kept = change.column, text_column(change.column)
            mark = sql.SQL('btrim("Unreliable" ->> {})').format(change.header)
            text = sql.SQL("coalesce({}, {}::text, {})").format(
                names([kept]) if kept in self.emptied else sql.NULL, names([column]), mark
            )
            sources[column] = text
            restored.append(
                sql.SQL("CASE {} WHEN btrim({}) THEN {} END").format(mark, text, change.header)
            )
        # A field that has its text back is no longer a replaced one.
        unmarked = sql.SQL("""nullif("Unreliable" - ARRAY[{}]::text[], '{{}}')""")
        return sources | {UNRELIABLE: unmarked.format(sql.SQL(", ").join(restored))}

    def run(self, scratch: Path) -> None:
        # Named after the table, so that the next try overwrites what a killed one has left.
        exported = scratch / f"conversion_{self.history.id}.csv"
        try:
            self._export(exported)
            self._run(
                """CREATE TABLE {converted} AS SELECT {columns}, {key} AS {new_key},
                       "Unreliable" AS {marks} FROM {table} WITH NO DATA"""
            )
            self._retype(self.converted)
            columns = [*self.all_columns, _NEW_KEY, _NEW_MARKS]
            copy_batches(self.history.connection, self.converted, self._rows(exported), columns)
        except BadData as error:
            message = f"The stored history cannot be converted to the new layout. {error}"
            raise BadRows(message, self.history.name) from error
        finally:
            exported.unlink(missing_ok=True)
        self._keep_former_keys_where_periods_overlap()
        self._replace_rows()

    def _run(self, statement: str, **parts: object) -> int:
        return self.history.run(
            statement,
            converted=self.converted,
            columns=names(self.all_columns),
            new_key=sql.Identifier(_NEW_KEY),
            marks=sql.Identifier(_NEW_MARKS),
            **parts,
        ).rowcount

    def _export(self, path: Path) -> None:
        query = self.history.compose(
            "COPY (SELECT {columns} FROM {table}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)",
            columns=sql.SQL(", ").join(self.sources.get(n, names([n])) for n in self.all_columns),
        )
        with path.open("wb") as file, self.history.connection.cursor().copy(query) as copy:
            file.writelines(copy)

    def _rows(self, exported: Path) -> Iterator[pa.RecordBatch]:
        if not exported.stat().st_size:
            return
        spec, headers = self.spec, self.headers
        others = [f"stored {number} of {self.history.id}" for number in range(len(self.others))]
        options = FileOptions(
            delimiter=",",
            quoting=True,
            names=(*headers, *others),
            footer_rows=0,
            max_line_bytes=2**28,
        )
        label = f"{self.history.name} as stored"
        csv = CsvTable(lambda: exported.open("rb"), label, options, options.names)
        parsers = {header: self._parser(csv, header) for header in headers}
        # The past is neither refused nor filled with defaults.
        lenient = {name: ColumnSpec(type=column.type) for name, column in spec.columns.items()}
        maker = RowMaker(spec.model_copy(update={"columns": lenient}), parsers, {})
        for batch in csv.batches():
            rows = maker.rows(batch, batch.text(others[self.others.index(UNRELIABLE)]))
            arrays = [*rows.values, *map(batch.text, others), rows.key, rows.unreliable]
            yield pa.record_batch(arrays, [*options.names, _NEW_KEY, _NEW_MARKS])
        for warning in maker.warnings(label):
            self.warn(warning)

    def _parser(self, csv: CsvTable, header: str) -> ColumnParser:
        spec = self.spec
        notation = spec if stored_name(header) in self.from_text else _AS_STORED
        return csv.parser(Column(header, spec.column(header).type), notation)

    def _retype(self, table: sql.Identifier) -> None:
        changes = [
            sql.SQL("ALTER {} TYPE {} USING NULL").format(names([c.column]), sql.SQL(c.new_type))
            for c in self.retyped
        ]
        if changes:
            statement = "ALTER TABLE {target} {changes}"
            self._run(statement, target=table, changes=sql.SQL(", ").join(changes))

    def _keep_former_keys_where_periods_overlap(self) -> None:
        """The new key need not have been unique in every past delivery."""
        statement = """
            UPDATE {converted} SET {new_key} = CASE WHEN starts_with({key}, {prefix}) THEN {key}
                ELSE {prefix} || {key} END WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM (
                    SELECT ctid,
                        "ValidFrom" < max("ValidTo") OVER (
                            periods ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
                        OR "ValidTo" > lead("ValidFrom") OVER periods AS overlapping
                    FROM {converted}
                    WINDOW periods AS (PARTITION BY {new_key} ORDER BY "ValidFrom")) judged
                WHERE overlapping))"""
        if count := self._run(statement, prefix=FORMER_KEY_PREFIX):
            self.warn(
                f"{self.history.name}: the new key does not tell {counted(count, 'stored row')} "
                f"apart. They keep their former key, behind {FORMER_KEY_PREFIX}."
            )

    def _replace_rows(self) -> None:
        self._run("TRUNCATE {table}")
        if self.retyped:
            connection, columns = self.history.connection, [c.column for c in self.retyped]
            views = views_on(connection, *self.history.place(), columns)
            for statement in views.drop:
                connection.execute(statement)
            self._retype(self.history.table)
            for name in self.emptied:
                self._run("ALTER TABLE {table} DROP {name}", name=names([name]))
            for statement in views.create:
                connection.execute(statement)
            self.history.create_views()
        kept = [name for name in self.all_columns if name not in (KEY, UNRELIABLE)]
        statement = """
            INSERT INTO {table} ({kept}, {key}, "Unreliable")
            SELECT {kept}, {new_key}, coalesce({marks} || "Unreliable", "Unreliable", {marks})
            FROM {converted}"""
        count = self._run(statement, kept=names(kept))
        log.info("%s: converted %d rows to the new layout.", self.history.name, count)
