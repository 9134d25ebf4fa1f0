"""Reads series from PostgreSQL.

The server packs many values into each row of its answer. That spares both
sides the cost per row, which is most of what even a binary COPY takes.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa
from psycopg import sql

from dds_pipelines.core.calendars import moment_at
from dds_pipelines.core.errors import InvalidConfig, Problem, TransientError, Unreachable
from dds_pipelines.exports.config.source_spec import DatabaseSource
from dds_pipelines.exports.series.clocks import SECOND
from dds_pipelines.exports.series.parallel import THREADS, in_order
from dds_pipelines.exports.series.readings import Readings, text_array
from dds_pipelines.exports.sources.catalog import Series
from dds_pipelines.exports.sources.request import Request, Watch
from dds_pipelines.exports.sources.sql_catalog import catalog_of_rows
from dds_pipelines.exports.sources.time_checks import TimeChecks
from dds_pipelines.exports.sources.timeline import Timeline
from dds_pipelines.exports.sources.value_rules import flag_text, stored_numbers
from dds_pipelines.storage.connections import (
    KEEP_FREED_MEMORY,
    Connection,
    fetch_value,
    open_snapshot,
)
from dds_pipelines.storage.errors import translated
from dds_pipelines.storage.snapshots import is_rewritten
from dds_pipelines.tabular.time_patterns import UNIX_FORMATS

PACK_ROWS = 200_000
PACK_BLOCKS = 2000
# From this share of a table on, reading all of it beats any index.
_LARGE_SHARE = 0.25
# From this share of some blocks on, it is cheaper to drop the other rows after packing.
_NEARLY_ALL = 0.85
_YEAR_2000 = 946_684_800_000_000
_NUMBERS = ("smallint", "integer", "bigint", "numeric", "real", "double precision")
_CONVERTIBLE = {"boolean": "integer", "money": "numeric"}
_WITH_ZONE, _WITHOUT_ZONE = "timestamp with time zone", "timestamp without time zone"

# A row for each series of a pack. Its head holds the series' place and its count of values.
# The server must group by hashing. That keeps the rows in their order, which decides between two
# values for one time; its sort would shuffle them. An xid cannot be sorted, which forces that.
_SERIES = sql.SQL("""
    SELECT int4send(place::integer) || int4send(length(times) / 8) AS head, times,
           textsend(numbers) AS numbers, flags {pack}
    FROM (SELECT key {pack}, string_agg({send}(moment), NULL) AS times,
                 string_agg(coalesce({number}, ''), E'\\n') AS numbers, {flags} AS flags
          FROM ({rows}) AS chosen GROUP BY key {pack} {unsortable}) AS grouped
    JOIN unnest({keys}) WITH ORDINALITY AS wanted (key, place) USING (key)""")
_FLAGS = r"textsend(string_agg(translate(coalesce(flag, ''), E'\n', ' '), E'\n'))"
# A stream has a high cost per row, so there the server joins the series of each pack.
_PACKS = sql.SQL("""
    SELECT string_agg(head, NULL), string_agg(times, NULL), string_agg(numbers, E'\\n'),
           string_agg(flags, E'\\n')
    FROM ({series} ORDER BY pack, place) AS ordered GROUP BY pack ORDER BY pack""")


@dataclass(frozen=True)
class _Types:
    series: str
    time: str
    value: str

    @property
    def is_zoned(self) -> bool:
        return self.time in (_WITH_ZONE, *_NUMBERS)

    @property
    def holds_numbers(self) -> bool:
        return self.value in _NUMBERS or self.value in _CONVERTIBLE


class PostgresReader:
    """The `Reader` of a source in PostgreSQL."""

    def __init__(self, name: str, file: str, spec: DatabaseSource, watch: Watch) -> None:
        self.name, self.file, self.spec, self._watch = name, file, spec, watch
        values = spec.values
        if values.table:
            self._relation: sql.Composable = sql.Identifier(*values.table.split(".", 1))
        else:
            query = sql.SQL((values.query or "").rstrip("; \n\t"))
            self._relation = sql.SQL("({}\n) AS source").format(query)

    def catalog(self) -> list[Series]:
        with self._snapshot() as connection:
            cursor = connection.execute(sql.SQL(self.spec.catalog.query))
            columns = [column.name for column in cursor.description or ()]
            return catalog_of_rows(self.name, self.file, self.spec, columns, cursor)

    def probe(self, request: Request) -> None:
        with self._snapshot() as connection:
            connection.execute(sql.SQL("{} LIMIT 0").format(self._query(connection, request).rows))

    def read(self, request: Request) -> Iterator[Readings]:
        with self._snapshot() as connection:
            query = self._query(connection, request)
            with closing(self._packs(connection, query)) as packs:
                for readings in packs:
                    yield query.timeline.in_utc(readings, query.is_local)
            yield from query.timeline.rest()

    def _query(self, connection: Connection, request: Request) -> "_Query":
        timeline, types = Timeline(self.spec, self.file, request), self._types(connection)
        if types.time == "date":
            TimeChecks(self.spec, self.file, timeline, "the database").refuse_dates()
        return _Query(connection, self._relation, self.spec, types, request, timeline)

    def _packs(self, connection: Connection, query: "_Query") -> Generator[Readings, None, None]:
        blocks, table_rows = self._blocks_to_scan(connection, query)
        if blocks <= PACK_BLOCKS:
            stream: Any = connection.cursor(binary=True).stream(query.in_one_go())
            with closing(stream):
                yield from (query.unpack([row]) for row in stream)
            return
        idle: SimpleQueue[Connection] = SimpleQueue()
        picks_rows = True

        def read_blocks(first: int) -> list[Readings]:
            nonlocal picks_rows
            helper = idle.get()
            try:
                statement = query.of_blocks(first, picks_rows=picks_rows)
                rows = helper.execute(statement, binary=True).fetchall()
            finally:
                idle.put(helper)
            packs = [query.unpack(sorted(rows))] if rows else []
            # The next blocks are likely to be like these, which the planner cannot know.
            expected = table_rows * PACK_BLOCKS / blocks
            picks_rows = expected <= 0 or sum(map(len, packs)) < expected * _NEARLY_ALL
            return packs

        with ExitStack() as stack:
            helpers = [connection]
            shared = fetch_value(connection, "SELECT pg_export_snapshot()")
            # A login may be allowed one connection only.
            with suppress(Unreachable):
                for _ in range(THREADS - 1):
                    helpers.append(stack.enter_context(self._snapshot(shared)))
            for helper in helpers:
                # A range of blocks has one plan, so this is a cheaper way to force hashing.
                helper.execute("SET LOCAL enable_sort = off; SET LOCAL enable_hashagg = on")
                helper.execute(KEEP_FREED_MEMORY)
                idle.put(helper)
            pool = stack.enter_context(ThreadPoolExecutor(THREADS, "postgres"))
            tasks = (partial(read_blocks, first) for first in range(0, blocks, PACK_BLOCKS))
            for packs in stack.enter_context(closing(in_order(pool, tasks, THREADS + 1))):
                yield from packs

    def _blocks_to_scan(self, connection: Connection, query: "_Query") -> tuple[int, float]:
        """The table's size if it is best read whole, in ranges of blocks side by side; else 0.

        Beside it, about how many rows it has.
        """
        if not self.spec.values.table or connection.info.server_version < 140000:
            return 0, 0
        facts = connection.execute(
            """SELECT pg_relation_size(oid) / current_setting('block_size')::integer, reltuples
               FROM pg_class WHERE oid = %s::regclass AND relkind IN ('r', 'm')
               AND NOT relhassubclass AND has_table_privilege(oid, 'SELECT')
               AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap')""",
            [self._relation.as_string(connection)],
        ).fetchone()
        if facts is None or facts[0] <= PACK_BLOCKS:
            return 0, 0
        explain = sql.SQL("EXPLAIN (FORMAT json) {}").format(query.rows)
        plan = fetch_value(connection, explain)[0]["Plan"]
        share = plan["Plan Rows"] / facts[1] if facts[1] > 0 else 0
        is_scanned = share >= _LARGE_SHARE or plan["Node Type"] == "Seq Scan"
        return int(facts[0]) if is_scanned else 0, facts[1]

    def _types(self, connection: Connection) -> _Types:
        values = self.spec.values
        names = map(sql.Identifier, (values.series_column, values.time_column, values.value_column))
        empty = sql.SQL("SELECT {}, {}, {} FROM {} LIMIT 0").format(*names, self._relation)
        codes = [column.type_code for column in connection.execute(empty).description or ()]
        naming = "SELECT format_type(%s, -1), format_type(%s, NULL), format_type(%s, NULL)"
        types = _Types(*connection.execute(naming, codes).fetchall()[0])
        if types.time not in (
            _NUMBERS if values.time_format else (_WITH_ZONE, _WITHOUT_ZONE, "date")
        ):
            message = f"Its type is {types.time}"
            remedy = "Set `values.time_format` for Unix time only, or convert it in `values.query`."
            raise InvalidConfig(Problem(self.file, "values.time_column", message, remedy))
        return types

    @contextmanager
    def _snapshot(self, shared: str | None = None) -> Iterator[Connection]:
        """A read-only transaction that a cancel interrupts."""
        failure = f'The source "{self.name}" cannot be read'
        try:
            connection = open_snapshot(self.spec.url.get_secret_value(), shared)
        except Unreachable as error:
            raise Unreachable(f"{failure}: {error}") from None
        with (
            translated(failure, self._watch.check_cancelled),
            closing(connection),
            self._watch.on_cancel(connection.cancel_safe),
        ):
            connection.execute(
                "SET LOCAL jit = off; SET LOCAL work_mem = '64MB';"
                "SET LOCAL max_parallel_workers_per_gather = 0;"
                # Rows then come in the table's own order, which settles duplicates.
                "SET LOCAL synchronize_seqscans = off"
            )
            yield connection
            if fetch_value(connection, f"SELECT {is_rewritten()}"):
                raise TransientError(
                    f"{failure}: a table was truncated, rewritten or replaced meanwhile."
                )
            connection.execute("COMMIT")


class _Query:
    def __init__(
        self,
        connection: Connection,
        relation: sql.Composable,
        spec: DatabaseSource,
        types: _Types,
        request: Request,
        timeline: Timeline,
    ) -> None:
        self._types, self._request = types, request
        values, zoned = spec.values, types.is_zoned
        self.timeline, self.is_local = timeline, not zoned
        bounds = timeline.bounds(self.is_local)
        keys = sql.Literal([series.key for series in request.series])
        # Rendered once, since it is part of many statements.
        self._keys = sql.SQL(f"{keys.as_string(connection)}::{types.series}[]")
        time = sql.Identifier(values.time_column)
        moment = sql.SQL("{}::{}").format(time, sql.SQL(_WITH_ZONE if zoned else _WITHOUT_ZONE))
        limits: list[Any] = [m if zoned else m.replace(tzinfo=None) for m in map(moment_at, bounds)]
        if values.time_format:
            unit = 10 ** UNIX_FORMATS[values.time_format]
            moment = sql.SQL("to_timestamp({}::float8 / {})").format(time, SECOND // unit)
            limits = [bounds[0] // unit, bounds[1] // unit + 1]
        self._has_flags = bool(values.quality_column)
        self._in_span = sql.SQL("""
            SELECT {key} AS key, {moment} AS moment, {value} AS value, {flag}::text AS flag,
                   '0'::xid AS unsortable
            FROM {relation} WHERE {time} >= {start} AND {time} < {end}""").format(
            start=limits[0],
            end=limits[1],
            key=sql.Identifier(values.series_column),
            time=time,
            moment=moment,
            value=sql.Identifier(values.value_column),
            flag=sql.Identifier(values.quality_column) if values.quality_column else sql.NULL,
            relation=relation,
        )
        key = sql.Identifier(values.series_column)
        self.rows = sql.SQL("{} AND {} = ANY({})").format(self._in_span, key, self._keys)

    def in_one_go(self) -> sql.Composed:
        numbered = sql.SQL("SELECT row_number() OVER () / {} AS pack, * FROM ({}) AS found")
        return _PACKS.format(
            series=self._by_series(numbered.format(PACK_ROWS, self.rows), ", pack")
        )

    def of_blocks(self, first: int, *, picks_rows: bool) -> sql.Composed:
        blocks = sql.SQL("{} AND ctid >= {}::tid AND ctid < {}::tid")
        chosen = self.rows if picks_rows else self._in_span
        rows = blocks.format(chosen, f"({first},0)", f"({first + PACK_BLOCKS},0)")
        return self._by_series(rows)

    def unpack(self, rows: Sequence[Sequence[bytes]]) -> Readings:
        heads, moments, numbers, flags = zip(*rows, strict=True)
        places, sizes = np.frombuffer(b"".join(heads), ">i4").reshape(-1, 2).T
        series = np.repeat((places + (self._request.first - 1)).astype(np.int32), sizes)
        times = np.frombuffer(b"".join(moments), ">i8") + _YEAR_2000
        qualities = flag_text(_lines(flags)) if self._has_flags else None
        readings = Readings(series, times, _lines(numbers), qualities=qualities)
        if self._types.holds_numbers:
            return readings
        place: Callable[[int], str] = partial(self._request.findings.place, readings)
        return replace(readings, values=stored_numbers(readings.values, place))

    def _by_series(self, rows: sql.Composable, pack: str = "") -> sql.Composed:
        number = "translate(value::text, E'\\n', ' ')"
        if self._types.holds_numbers:
            number = f"value::{_CONVERTIBLE.get(self._types.value, self._types.value)}::text"
        send = "timestamptz_send" if self._types.is_zoned else "timestamp_send"
        parts = {"send": sql.SQL(send), "number": sql.SQL(number), "keys": self._keys}
        parts["flags"] = sql.SQL(_FLAGS if self._has_flags else "NULL::bytea")
        parts["unsortable"] = sql.SQL(", unsortable" if pack else "")
        return _SERIES.format(pack=sql.SQL(pack), rows=rows, **parts)


def _lines(packs: Sequence[bytes]) -> pa.Array:
    """The lines of all packs, as one array of text."""
    lines = b"\n".join(packs)
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    text = lines.translate(None, b"\n")
    offsets = np.arange(-1, len(ends) + 1, dtype=np.int32)
    np.subtract(ends, offsets[1:-1], out=offsets[1:-1], casting="unsafe")
    offsets[0], offsets[-1] = 0, len(text)
    return text_array(offsets, text)
