"""Works out all that one file changes in its table, and has it written."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import psycopg
import pyarrow as pa
from psycopg import sql

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.importers.delivery.contents import Warn
from dds_pipelines.importers.delivery.reading import DeliveryReader
from dds_pipelines.importers.errors import BadRows
from dds_pipelines.importers.history import fingerprints
from dds_pipelines.importers.history.direct import find_marker, write_directly
from dds_pipelines.importers.history.duplicates import resolve_duplicates
from dds_pipelines.importers.history.fingerprints import Digests, DigestSet, as_hex
from dds_pipelines.importers.history.splice import STEP, Splice, chunks
from dds_pipelines.importers.history.table import HASH, KEY, UNRELIABLE, names
from dds_pipelines.storage.copy import copy_batches

# A file with more changed batches is written in parts of this size, while the next is parsed.
BATCHES_PER_PART = 4


@dataclass
class Counts:
    """The row counts of one delivery in one table. A row is open if it holds at that date."""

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


class _NotationChanged(Exception):
    """A record such as `1.234` takes its meaning from the other values in its column."""


class _KeyRepeated(Exception):
    """A key came again after its row had been written."""


class FileMerge:
    """The merge of one file into its table: planned in work tables, and written by a Splice."""

    def __init__(self, splice: Splice, reader: DeliveryReader, warn: Warn) -> None:
        self.splice, self.history, self.reader, self._warn = splice, splice.history, reader, warn
        work = ("hashes", "suspects", "changes", "missing", "written")
        self._tables: dict[str, sql.Composable] = {n: self.history.work_table(n) for n in work}
        self._tables["parsed"] = self.history.compose(
            "(SELECT {key}, {hash} FROM {written} UNION ALL SELECT {key}, {hash} FROM {staged})",
            written=self._tables["written"],
            staged=self.history.work_table("staged"),
        )
        # An older delivery leaves the open rows as they are, so it works on a copy.
        self._tables["known"] = (
            self.history.fingerprints if splice.is_latest else self.history.work_table("known")
        )
        # The versions that held at the delivery's date before it came.
        held = '"ValidFrom" <= {start} AND "ValidTo" > {start}'
        if splice.appends:
            held = '"ValidFrom" < {start} AND "ValidTo" >= {start}'
        self.held_before = self.history.compose(held, start=splice.start)
        self._start_over()

    def _start_over(self) -> None:
        file = self.reader.file
        self.counts = Counts(
            self.history.name, file.table.file, unexpected_headers=file.unexpected_headers
        )
        self._to_write, self._writes_early = 0, False
        # Once rows are written early: the query for a key that has come again.
        self._repeats: str | None = None
        self.reader.start_over()

    def _run(self, statement: str, **parts: object) -> psycopg.Cursor[tuple[Any, ...]]:
        return self.splice.run(statement, held=self.held_before, **self._tables, **parts)

    def _value(self, query: str, **parts: object) -> Any:
        return next(self._run(query, **parts))[0]

    # A new table

    def load_new(self, scratch: Path) -> bool:
        """Copy the rows straight into place. False, with the table empty, if a key repeats."""
        try:
            with self.history.connection.transaction():
                self._copy_straight(scratch)
                self.history.create_indexes()
        except psycopg.errors.UniqueViolation:
            self.history.run("TRUNCATE {table}, {fingerprints}")
            self.history.create_indexes()
            self._start_over()
            return False
        self.counts.rows, self.counts.new = self.reader.records, self.counts.open_now
        return True

    def _copy_straight(self, scratch: Path) -> None:
        history, schema = self.history, pa.schema({KEY: pa.string(), HASH: pa.string()})

        def rows(spill_file: pa.ipc.RecordBatchStreamWriter) -> Iterator[pa.RecordBatch]:
            for batch in self.reader.batches():
                self.counts.unreliable += len(batch) - batch[UNRELIABLE].null_count
                spill_file.write(batch.select(schema.names))
                yield batch.select([*self.reader.columns, UNRELIABLE, KEY])

        # As defaults, the timestamps are parsed once and not for each row.
        self._run("""ALTER TABLE {table} ALTER "ValidFrom" SET DEFAULT {start},
                     ALTER "ModifiedDate" SET DEFAULT {loaded_at}""")
        with tempfile.TemporaryFile(dir=scratch) as file:
            with pa.ipc.new_stream(file, schema) as spill_file:
                self.counts.open_now = copy_batches(
                    history.connection, history.table, rows(spill_file)
                )
            file.seek(0)
            if self.counts.open_now <= fingerprints.MOST_FINGERPRINTS:
                copy_batches(history.connection, history.fingerprints, pa.ipc.open_stream(file))
        self._run("""ALTER TABLE {table} ALTER "ValidFrom" DROP DEFAULT,
                     ALTER "ModifiedDate" DROP DEFAULT""")

    # Planning

    def plan(self, *, trust_fingerprints: bool, may_write: bool) -> None:
        """Read the whole file. With `may_write`, a large delivery is partly written by then."""
        self._stage_file(trust_fingerprints, may_write and self.splice.appends)
        counts = self.counts
        counts.rows = self.reader.records
        counts.open_now += counts.open_before
        counts.duplicates = resolve_duplicates(self.splice, self.reader.file, self._warn)
        self._compare()
        missing = """
            CREATE TABLE {missing} AS
            SELECT row_number() OVER () AS number, {key}, true AS differs, NULL::tid AS place
            FROM {suspects} m WHERE {any_left}
                AND NOT EXISTS (SELECT FROM {parsed} s WHERE s.{key} = m.{key})"""
        counts.closed = self._run(missing, any_left=counts.changed != counts.open_before).rowcount
        counts.unchanged = counts.keys - counts.new - counts.changed
        if self.splice.is_latest and counts.keys <= fingerprints.MOST_FINGERPRINTS:
            self._run("INSERT INTO {fingerprints} SELECT * FROM {parsed} s")

    def _stage_file(self, skip_known: bool, write_early: bool) -> None:
        """Try both shortcuts, and start again without one that turns out not to hold."""
        self._writes_early = write_early
        try:
            with self.history.connection.transaction():
                self.splice.create_staged()
                self._run("""CREATE TABLE {suspects} ({key} text COLLATE "C");
                             CREATE TABLE {written} ({key} text COLLATE "C", {hash} uuid)""")
                self._stage_unknown() if skip_known else self._stage_all()
                if self._repeats and self._run(f"{self._repeats} LIMIT 1").rowcount:
                    raise _KeyRepeated
            return
        except (_KeyRepeated, psycopg.errors.UniqueViolation):
            if not write_early:
                raise
            write_early = False
        # The pass over all records reports a fault, if there is one.
        except (_NotationChanged, BadData, BadRows):
            if not skip_known:
                raise
            skip_known = False
        self._start_over()
        self._stage_file(skip_known, write_early)

    def _stage(self, batches: Iterator[pa.RecordBatch]) -> None:
        connection, staged = self.history.connection, self.history.work_table("staged")
        if not self._writes_early:
            copy_batches(connection, staged, batches)
            return
        copy_batches(connection, staged, islice(batches, BATCHES_PER_PART))
        if (following := next(batches, None)) is None:
            return
        batches = chain([following], batches)
        del following  # The chain lets go of it, and it is several megabytes.
        if marker := find_marker(self.splice, self.reader.columns):
            self._repeats = self._repeats or "SELECT FROM {staged} JOIN {written} USING ({key})"
            self._write_directly(batches, marker)
            return
        self._repeats = "SELECT FROM {parsed} s GROUP BY {key} HAVING count(*) > 1"
        with closing(prefetch(batches, ahead=BATCHES_PER_PART)) as ahead:
            for first in ahead:
                self._write_staged()
                part = chain([first], islice(ahead, BATCHES_PER_PART - 1))
                copy_batches(connection, staged, part)

    def _write_directly(self, batches: Iterator[pa.RecordBatch], marker: str) -> None:
        history, counts = self.history, self.counts
        with closing(write_directly(self.splice, batches, marker, self._tables["written"])) as done:
            for changed, unreliable, growth, rest in done:
                counts.changed += changed
                counts.unreliable += unreliable
                counts.open_now += growth
                if len(rest):
                    copy_batches(history.connection, history.work_table("staged"), [rest])

    def _write_staged(self) -> None:
        self._compare()
        for chunk in self.chunks(STEP):
            self.write(chunk)
        self._run("""INSERT INTO {written} SELECT {key}, {hash} FROM {staged};
                     TRUNCATE {staged}; DROP TABLE {changes}""")

    def _stage_all(self) -> None:
        if self.splice.is_latest:
            self._run("TRUNCATE {fingerprints}")
        query = "INSERT INTO {suspects} SELECT {key} FROM {table} WHERE {held}"
        self.counts.open_before = self._run(query).rowcount
        self._stage(self.reader.batches())

    def _stage_unknown(self) -> None:
        """Skip the known records, and leave the fingerprints of just those."""
        reader, notations = self.reader, self.history.notations
        if any(reader.notation(header) != notations[header] for header in notations):
            raise _NotationChanged
        self.counts.open_before = self._choose_fingerprints()
        # The file is read meanwhile. No row is staged before the fingerprints have come.
        with ThreadPoolExecutor(1, "fingerprints") as pool:
            coming = pool.submit(self._digests, "SELECT {hash} FROM {known}")
            self._stage(reader.batches(lambda digests: ~coming.result().contains(digests)))
        known = coming.result()
        # A skipped record whose key comes again must meet its twin after all.
        again = [DigestSet(known.asked_for_repeatedly())]
        if not known.count_asked_for_once():
            self._run("INSERT INTO {suspects} SELECT {key} FROM {known}; TRUNCATE {known}")
        else:
            self._forget(known.not_asked_for_once())
            again.append(self._forget_twins())
        for wanted in filter(len, again):
            self._stage(reader.batches(wanted.contains))
        if reader.notations() != notations:
            raise _NotationChanged

    def _choose_fingerprints(self) -> int:
        """Returns how many rows hold at the delivery's date."""
        if self.splice.is_latest:
            return self.history.open_rows or 0
        # An open version that had begun by then held then too.
        begun = """
            CREATE TABLE {known} AS SELECT * FROM {fingerprints} f WHERE NOT EXISTS (
                SELECT FROM {table} h WHERE h.{key} = f.{key} AND "ValidFrom" > {start})"""
        ended = "INSERT INTO {suspects} SELECT {key} FROM {table} WHERE {is_closed} AND {held}"
        return self._run(begun).rowcount + self._run(ended).rowcount

    def _digests(self, source: str) -> DigestSet:
        # In parts, since libpq keeps a buffer of its largest row for as long as it is connected.
        statement = f"""
            WITH found AS ({source})
            SELECT string_agg(uuid_send({{hash}}), '') FROM found
            GROUP BY uuid_hash({{hash}}) & 31"""
        query = self.history.compose(statement, held=self.held_before, **self._tables)
        parts = self.history.connection.cursor().stream(query, binary=True)
        return DigestSet(fingerprints.from_bytes(b"".join(part for (part,) in parts)))

    def _forget(self, digests: Digests) -> None:
        """Their rows are missing from the file, unless a staged row has the same key."""
        if not len(digests):
            return
        self._run("CREATE TABLE {hashes} ({hash} uuid)")
        parts = (as_hex(digests[start : start + STEP]) for start in range(0, len(digests), STEP))
        batches = (pa.record_batch({HASH: part}) for part in parts)
        copy_batches(self.history.connection, self._tables["hashes"], batches)
        self._run("""
            WITH forgotten AS (
                DELETE FROM {known} WHERE {hash} IN (SELECT {hash} FROM {hashes}) RETURNING {key})
            INSERT INTO {suspects} SELECT {key} FROM forgotten""")

    def _forget_twins(self) -> DigestSet:
        """The hashes of the skipped records whose key a parsed record has too."""
        # The table's index shows that there are none, without a scan of the fingerprints.
        return self._digests("""
            DELETE FROM {known} WHERE {key} IN (
                SELECT {key} FROM {table} WHERE ({held}) IS TRUE AND {key} = ANY(ARRAY(
                    SELECT {key} FROM {parsed} s EXCEPT SELECT {key} FROM {suspects})))
            RETURNING {hash}""")

    def _compare(self) -> None:
        # One index probe per row, so that the time does not grow with the closed rows.
        # `differs` is null for a new key. OFFSET keeps the probe from being made twice.
        changes = """
            CREATE TABLE {changes} AS
            SELECT row_number() OVER () AS number, * FROM (
                SELECT ctid AS place, {key}, (
                    SELECT CASE WHEN "ValidFrom" <= {start} THEN {differs} END FROM {table} h
                    WHERE h.{key} = s.{key} AND "ValidTo" > {start}
                    ORDER BY "ValidTo" LIMIT 1) AS differs
                FROM {staged} s OFFSET 0) compared
            WHERE differs IS NOT FALSE"""
        self._to_write = self._run(changes, differs=self.splice.differs("h", "s")).rowcount
        changed = self._value("SELECT count(*) FROM {changes} WHERE differs")
        self.counts.changed += changed
        self.counts.new += self._to_write - changed
        self.counts.unreliable += self._value('SELECT count("Unreliable") FROM {staged}')

    def skipped_values(self, column: str, most: int) -> int:
        """How many of the records that were not parsed again fill this column, up to `most`."""
        query = """
            SELECT count(*) FROM (
                SELECT FROM {table} h WHERE {held} AND {column} IS NOT NULL
                AND NOT EXISTS (SELECT FROM {parsed} s WHERE s.{key} = h.{key})
                AND NOT EXISTS (SELECT FROM {missing} m WHERE m.{key} = h.{key})
                LIMIT {most}) skipped"""
        return int(self._value(query, column=names([column]), most=most))

    def missing_keys(self, most: int) -> list[str]:
        """The first keys of the rows that will be closed without a successor."""
        query = "SELECT {key} FROM {missing} ORDER BY 1 LIMIT {most}"
        return [key for (key,) in self._run(query, most=most)] if self.counts.closed else []

    # Writing

    def chunks(self, size: int) -> list[range]:
        """The new and changed rows that are not yet written, by their numbers."""
        if self._to_write > size:
            self._run("CREATE INDEX ON {changes} (number)")
        return chunks(self._to_write, size)

    def write(self, chunk: range) -> None:
        self.counts.open_now += self.splice.write(self.history.work_table("changes"), chunk)

    def close_missing(self) -> None:
        for chunk in chunks(self.counts.closed):
            self.counts.open_now += self.splice.write(self.history.work_table("missing"), chunk)
