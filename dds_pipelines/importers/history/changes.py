"""The SCD2 merge: works out all that one file changes in its table, and then writes it."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psycopg
import pyarrow as pa
from psycopg import sql

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.delivery.contents import Warn
from dds_pipelines.importers.delivery.reading import FileReader
from dds_pipelines.importers.errors import BadRows
from dds_pipelines.importers.history import fingerprints
from dds_pipelines.importers.history.fingerprints import NEVER_MATCHES, Digests, DigestSet, as_hex
from dds_pipelines.importers.history.table import HASH, KEY, UNRELIABLE, History, names
from dds_pipelines.storage.copy import copy_batches

# Rows per statement, where the delivery asks for no other number.
STEP = 200_000


@dataclass
class Counts:
    """The row counts of one delivery in one table."""

    table: str
    file: str
    # Records in the file, and those of them that repeat a key.
    rows: int = 0
    duplicates: int = 0
    new: int = 0
    changed: int = 0
    # Open before, and missing from the file.
    closed: int = 0
    unchanged: int = 0
    unreliable: int = 0
    unexpected_headers: int = 0
    open_before: int = 0
    # By the server's count of the rows that it wrote.
    open_now: int = 0

    @property
    def keys(self) -> int:
        return self.rows - self.duplicates


class Changes:
    """The SCD2 merge of one file into its table: planned in work tables, then written."""

    def __init__(self, history: History, reader: FileReader, stamp: datetime, warn: Warn) -> None:
        self.history, self.reader, self._stamp, self._warn = history, reader, stamp, warn
        file = reader.file
        self.counts = Counts(
            history.name, file.csv.file, unexpected_headers=file.unexpected_headers
        )
        self._to_write = self._to_close = 0
        self._values = [*reader.columns, UNRELIABLE]
        work = ("staged", "hashes", "suspects", "twins", "changes", "missing")
        self._tables = {purpose: history.work_table(purpose) for purpose in work}

    def _run(self, statement: str, **parts: object) -> psycopg.Cursor[tuple[Any, ...]]:
        return self.history.run(statement, stamp=self._stamp, **self._tables, **parts)

    def _count(self, query: str, **parts: object) -> int:
        return int(self.history.value(query, **self._tables, **parts))

    # A new table

    def load_new(self, scratch: Path) -> bool:
        """Copy the rows straight into place. False, with the table empty, if a key repeats."""
        try:
            with self.history.connection.transaction():
                self._copy_straight(scratch)
                self.history.create_index()
        except psycopg.errors.UniqueViolation:
            self.history.run("TRUNCATE {table}, {fingerprints}")
            self.history.create_index()
            self.reader.start_over()
            return False
        self.counts.rows, self.counts.new = self.reader.records, self.counts.open_now
        return True

    def _copy_straight(self, scratch: Path) -> None:
        history, schema = self.history, pa.schema({KEY: pa.string(), HASH: pa.string()})

        def rows(spill_file: pa.ipc.RecordBatchStreamWriter) -> Iterator[pa.RecordBatch]:
            for batch in self.reader.batches():
                self.counts.unreliable += len(batch) - batch[UNRELIABLE].null_count
                spill_file.write(batch.select(schema.names))
                yield batch.select([*self._values, KEY])

        # As a default, the timestamp is parsed once and not for each row.
        defaults = 'ALTER TABLE {table} ALTER "ValidFrom" {change}, ALTER "ModifiedDate" {change}'
        self._run(defaults, change=sql.SQL("SET DEFAULT {}").format(self._stamp))
        with tempfile.TemporaryFile(dir=scratch) as file:
            with pa.ipc.new_stream(file, schema) as spill_file:
                self.counts.open_now = copy_batches(
                    history.connection, history.table, rows(spill_file)
                )
            file.seek(0)
            if self.counts.open_now <= fingerprints.MOST_FINGERPRINTS:
                copy_batches(history.connection, history.fingerprints, pa.ipc.open_stream(file))
        self._run(defaults, change=sql.SQL("DROP DEFAULT"))

    # Planning

    def plan(self, trust_fingerprints: bool) -> None:
        """Reads the whole file, and changes no row of the history."""
        # What is scanned alone comes first, where the server need not step over the values.
        self._run(
            """CREATE TABLE {staged} AS SELECT NULL::uuid AS {hash}, 0::bigint AS {line}, {key},
                   "Unreliable", {values} FROM {table} WITH NO DATA;
               CREATE TABLE {suspects} ({key} text COLLATE "C")""",
            values=names(self.reader.columns),
        )
        staged = self._stage_unless_notation_changed() if trust_fingerprints else None
        staged = self._stage_all() if staged is None else staged
        counts = self.counts
        counts.rows, counts.open_now = self.reader.records, counts.open_before
        counts.duplicates = self._resolve_duplicates()
        self._compare()
        counts.unchanged = counts.keys - counts.new - counts.changed
        if staged and counts.keys <= fingerprints.MOST_FINGERPRINTS:
            self._run("INSERT INTO {fingerprints} SELECT {key}, {hash} FROM {staged}")

    def _stage(self, batches: Iterable[pa.RecordBatch]) -> int:
        return copy_batches(self.history.connection, self._tables["staged"], batches)

    def _stage_all(self) -> int:
        self._run("TRUNCATE {fingerprints}")
        query = 'INSERT INTO {suspects} SELECT {key} FROM {table} WHERE "ValidTo" = {open}'
        self.counts.open_before = self._run(query).rowcount
        return self._stage(self.reader.batches())

    def _stage_unless_notation_changed(self) -> int | None:
        """Skip the known records. None, with nothing staged, if they might read otherwise now.

        A record such as `1.234` takes its meaning from the other values in its column.
        """
        reader, known = self.reader, self.history.notations
        # The pass over all records reports a fault, if there is one.
        with suppress(BadData, BadRows), self.history.connection.transaction():
            if all(reader.notation(header) == known[header] for header in known):
                staged = self._stage_unknown()
                if reader.notations() == known:
                    return staged
            raise psycopg.Rollback
        reader.start_over()
        return None

    def _stage_unknown(self) -> int:
        """Leaves the fingerprints of just those records that were skipped."""
        self.counts.open_before = self.history.open_rows or 0
        known = self._digests("SELECT {hash} FROM {fingerprints}")
        staged = self._stage(self.reader.batches(lambda digests: ~known.contains(digests)))
        self._run("CREATE TABLE {hashes} ({hash} uuid)")
        self._forget(known.never_asked_for())
        # A skipped record whose key comes again must meet its twin after all.
        repeated = known.asked_for_repeatedly()
        self._forget(repeated)
        twins = "DELETE FROM {fingerprints} WHERE {key} IN (SELECT {key} FROM {staged})"
        for wanted in (DigestSet(repeated), self._digests(f"{twins} RETURNING {{hash}}")):
            if len(wanted):
                staged += self._stage(self.reader.batches(wanted.contains))
        return staged

    def _digests(self, source: str) -> DigestSet:
        # In parts, since libpq keeps a buffer of its largest row for as long as it is connected.
        statement = f"""
            WITH found AS ({source})
            SELECT string_agg(uuid_send({{hash}}), '') FROM found
            GROUP BY uuid_hash({{hash}}) & 31"""
        query = self.history.compose(statement, **self._tables)
        parts = self.history.connection.cursor().stream(query, binary=True)
        return DigestSet(fingerprints.from_bytes(b"".join(part for (part,) in parts)))

    def _forget(self, digests: Digests) -> None:
        """Their rows are missing from the file, unless a staged row has the same key."""
        if not len(digests):
            return
        parts = (as_hex(digests[start : start + STEP]) for start in range(0, len(digests), STEP))
        batches = (pa.record_batch({HASH: part}) for part in parts)
        copy_batches(self.history.connection, self._tables["hashes"], batches)
        self._run("""
            WITH forgotten AS (
                DELETE FROM {fingerprints} WHERE {hash} IN (SELECT {hash} FROM {hashes})
                RETURNING {key})
            INSERT INTO {suspects} SELECT {key} FROM forgotten""")

    def _resolve_duplicates(self) -> int:
        policy = self.reader.file.spec.on_duplicate
        twins = """CREATE TABLE {twins} AS SELECT {key}, {pick}({line}) AS kept FROM {staged}
                   GROUP BY {key} HAVING count(*) > 1"""
        if not self._run(twins, pick=sql.SQL("max" if policy == "last" else "min")).rowcount:
            return 0
        pairs = """
            SELECT DISTINCT ON (differs) ROW({ours}) IS DISTINCT FROM ROW({theirs}) AS differs,
                count(*) OVER (PARTITION BY ROW({ours}) IS DISTINCT FROM ROW({theirs})),
                t.{key}, least(kept, s.{line}), greatest(kept, s.{line})
            FROM {twins} t JOIN {staged} k ON k.{line} = kept
            JOIN {staged} s ON s.{key} = t.{key} AND s.{line} <> kept
            ORDER BY differs DESC, s.{line}"""
        sides = {"ours": names(self._values, "s"), "theirs": names(self._values, "k")}
        for differs, count, key, line, other_line in self._run(pairs, **sides):
            lines = f"lines {line} and {other_line}"
            self._report_duplicates(bool(differs), count, key, lines)
        keep = "UPDATE {staged} s SET {hash} = {never} FROM {twins} WHERE s.{line} = kept"
        self._run(keep, never=NEVER_MATCHES)
        drop = "DELETE FROM {staged} s USING {twins} t WHERE s.{key} = t.{key} AND {line} <> kept"
        return self._run(drop).rowcount

    def _report_duplicates(self, differs: bool, count: int, key: object, lines: str) -> None:
        spec, file = self.reader.file.spec, self.counts.file
        if not differs:
            self._warn(f"{file}: {counted(count, 'repeated row')} stored once, such as {lines}.")
            return
        fault = f'{file}, {lines}: the key ({", ".join(spec.key)}) "{key}" has different values.'
        if spec.on_duplicate == "fail":
            raise BadRows(
                f"{fault} That concerns {counted(count, 'row')} in all. Have the sender correct "
                "the file, add a column to `key`, or set `on_duplicate` to first or last.",
                spec.table,
            )
        left_out = counted(count, "row")
        self._warn(f"{fault} The {spec.on_duplicate} one wins, which leaves out {left_out} in all.")

    def _compare(self) -> None:
        # One index probe per row, so that the time does not grow with the closed rows.
        # `differs` is null for a new key. OFFSET keeps the probe from being made twice.
        changes = """
            CREATE TABLE {changes} AS
            SELECT row_number() OVER () AS number, * FROM (
                SELECT ctid AS place, {key}, (
                    SELECT ROW({stored}) IS DISTINCT FROM ROW({delivered}) FROM {table} h
                    WHERE h.{key} = s.{key} AND h."ValidTo" = {open}) AS differs
                FROM {staged} s OFFSET 0) compared
            WHERE differs IS NOT FALSE"""
        # A column that is no longer delivered counts as empty, so no open row keeps an old value.
        unfilled = {*self._values, *self.history.text_columns()}
        removed = [name for name in self.history.columns() if name not in unfilled]
        delivered = names(self._values, "s") + sql.SQL(", NULL" * len(removed))
        sides = {"stored": names([*self._values, *removed], "h"), "delivered": delivered}
        self._to_write = self._run(changes, **sides).rowcount
        missing = """
            CREATE TABLE {missing} AS
            SELECT row_number() OVER () AS number, {key}, true AS differs FROM {suspects} m
            WHERE NOT EXISTS (SELECT FROM {staged} s WHERE s.{key} = m.{key})"""
        counts = self.counts
        counts.closed = self._to_close = self._run(missing).rowcount
        counts.changed = self._count("SELECT count(*) FROM {changes} WHERE differs")
        counts.new = self._to_write - counts.changed
        counts.unreliable = self._count('SELECT count("Unreliable") FROM {staged}')

    def skipped_values(self, column: str, most: int) -> int:
        """How many of the records that were not parsed again fill this column, up to `most`."""
        query = """
            SELECT count(*) FROM (
                SELECT FROM {table} h WHERE "ValidTo" = {open} AND {column} IS NOT NULL
                AND NOT EXISTS (SELECT FROM {staged} s WHERE s.{key} = h.{key})
                AND NOT EXISTS (SELECT FROM {missing} m WHERE m.{key} = h.{key})
                LIMIT {most}) skipped"""
        return self._count(query, column=names([column]), most=most)

    # Writing

    def chunks(self, size: int) -> list[range]:
        """The new and changed rows, by their numbers."""
        if self._to_write > size:
            self._run("CREATE INDEX ON {changes} (number)")
        return _ranges(self._to_write, size)

    def write(self, chunk: range) -> None:
        self._close("changes", chunk)
        insert = """
            INSERT INTO {table} ({values}, {key}, "ValidFrom", "ValidTo", "ModifiedDate")
            SELECT {values}, {key}, {stamp}, {open}, {stamp} FROM {staged}
            WHERE ctid = ANY(ARRAY(
                SELECT place FROM {changes} WHERE number >= {start} AND number < {stop}))"""
        written = self._run(insert, values=names(self._values), start=chunk.start, stop=chunk.stop)
        self.counts.open_now += written.rowcount

    def close_missing(self) -> None:
        for chunk in _ranges(self._to_close, STEP):
            self._close("missing", chunk)

    def _close(self, source: str, chunk: range) -> None:
        update = """
            UPDATE {table} SET "ValidTo" = {stamp}, "ModifiedDate" = {stamp}
            WHERE "ValidTo" = {open} AND {key} = ANY(ARRAY(
                SELECT {key} FROM {source} WHERE differs AND number >= {start} AND number < {stop}))
            """
        # A bitmap scan visits each page once. In the order of the keys, it is once for each row.
        self._run("SET LOCAL enable_indexscan = off")
        closed = self._run(update, source=self._tables[source], start=chunk.start, stop=chunk.stop)
        self._run("SET LOCAL enable_indexscan = DEFAULT")
        self.counts.open_now -= closed.rowcount


def _ranges(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count + 1)) for start in range(1, count + 1, size)]
