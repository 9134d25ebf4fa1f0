"""Reads series from any other database that SQLAlchemy knows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.calendars import moment_at
from dds_pipelines.core.errors import BadData, InvalidConfig, Problem, Unreachable
from dds_pipelines.exports.config.source_spec import DatabaseSource
from dds_pipelines.exports.series.readings import Numbers, Readings
from dds_pipelines.exports.sources.catalog import Series
from dds_pipelines.exports.sources.key_variants import KeyVariants
from dds_pipelines.exports.sources.request import Request, Watch
from dds_pipelines.exports.sources.sql_catalog import catalog_of_rows
from dds_pipelines.exports.sources.time_checks import TimeChecks
from dds_pipelines.exports.sources.timeline import Timeline
from dds_pipelines.exports.sources.value_rules import RowIndex, flag_text, stored_numbers
from dds_pipelines.sources.sql.database import QueryFailed, SqlDatabase
from dds_pipelines.tabular.arrays import first_row
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.parsing import ColumnParser
from dds_pipelines.tabular.time_patterns import UNIX_FORMATS
from dds_pipelines.tabular.times import Times

# Databases limit a query's parameters. With more series, the unwanted ones are dropped here.
_MOST_KEYS_LISTED = 1000
_ROWS_PROBED = 5000
_MYSQL_FLOAT, _MYSQL_TIMESTAMP = 4, 7


@dataclass(frozen=True)
class _Plan:
    query: sa.Select[*tuple[Any, ...]]
    timeline: Timeline
    checks: TimeChecks
    is_single_precision: bool


class SqlReader:
    """The `Reader` of a source in a database other than PostgreSQL."""

    def __init__(
        self,
        project_folder: ProjectFolder,
        name: str,
        file: str,
        spec: DatabaseSource,
        watch: Watch,
    ) -> None:
        self.project_folder, self.name, self.file, self.spec, self._watch = (
            project_folder,
            name,
            file,
            spec,
            watch,
        )

    def catalog(self) -> list[Series]:
        with self._database() as database, database.stream(self.spec.catalog.query) as rows:
            return catalog_of_rows(self.name, self.file, self.spec, list(rows.keys()), rows)

    def probe(self, request: Request) -> None:
        index = RowIndex(enumerate((series.key for series in request.series), request.first))
        with self._database() as database:
            if (plan := self._plan(database, request)) is None:
                return
            for batch in database.batches(sa.select(*self._columns()[:2]).limit(_ROWS_PROBED)):
                for rows, series in index.find(as_text(batch[0])):
                    self._times(batch[1].filter(rows), series, plan)

    def read(self, request: Request) -> Iterator[Readings]:
        keys = [series.key for series in request.series]
        index = RowIndex(enumerate(keys, request.first))
        variants = KeyVariants(keys, lambda: (s.key for s in self.catalog()), self._are_equal)
        with self._database() as database:
            if (plan := self._plan(database, request)) is None:
                return
            for batch in database.batches(plan.query):
                self._watch.check_cancelled()
                for rows, series in index.find(variants.as_in_catalog(as_text(batch[0]))):
                    yield from self._readings(batch.filter(rows), series, plan, request)
            yield from plan.timeline.rest()

    def _are_equal(self, *variants: str) -> bool:
        """By the series column's type and collation. The first connection is busy streaming."""
        key = self._columns()[0]
        query = sa.select(key).where(*(key == sa.literal(one) for one in variants)).limit(1)
        with self._database() as database:
            return bool(database.rows(query))

    def _times(self, cells: pa.Array, series: Numbers, plan: _Plan) -> Times:
        values = self.spec.values
        parser = ColumnParser(
            Column(values.time_column, "timestamp"), Notation(time_format=values.time_format)
        )
        written, invalid = parser.parse_times(cells)
        if (row := first_row(invalid)) is not None:
            text = as_text(cells)[row].as_py()[:80]
            raise BadData(f'The source "{self.name}" holds "{text}", which is not a timestamp.')
        plan.checks.batch(cells, written, lambda: [(np.ones(len(series), bool), series)])
        return written

    def _readings(
        self, batch: pa.RecordBatch, series: Numbers, plan: _Plan, request: Request
    ) -> Iterator[Readings]:
        for rows, times, local in plan.timeline.wanted(self._times(batch[1], series, plan)):
            cells = batch[2].filter(rows)
            flags = flag_text(batch[3].filter(rows)) if batch.num_columns > 3 else None
            readings = Readings(series[rows], times, cells, qualities=flags)
            place = partial(request.findings.place, readings)
            values = stored_numbers(
                cells.cast(pa.float32()) if plan.is_single_precision else cells, place
            )
            yield plan.timeline.in_utc(replace(readings, values=values), local)

    def _plan(self, database: SqlDatabase, request: Request) -> _Plan | None:
        """None if there are no rows at all. One row tells how the timestamps are stored."""
        key, time, value, *flags = self._columns()
        with database.stream(sa.select(key, time, value).where(time.is_not(None)).limit(1)) as rows:
            codes = [column[1] for column in rows.cursor.description]
            if not (samples := rows.scalars(1).all()):
                return None
        zone, is_mysql = None, database.dialect == "mysql"
        if is_mysql and codes[1] == _MYSQL_TIMESTAMP:
            # Such a column holds instants, and shows them in the session's zone.
            database.rows("SET time_zone = '+00:00'")
            zone = "UTC"
        # Left alone, the server rounds a FLOAT to six digits.
        is_single_precision = is_mysql and codes[2] == _MYSQL_FLOAT
        number = value + sa.literal_column("0e0") if is_single_precision else value
        timeline = Timeline(self.spec, self.file, request, zone)
        start, end = self._bounds(samples[0], timeline)
        wanted = sa.and_(time >= start, time < end)
        if isinstance(samples[0], str) and not self.spec.values.time_format:
            # Any other format sorts elsewhere, and would be lost unseen.
            wanted |= time.not_like("____-__-__%")
        query = sa.select(key, time, number, *flags).where(wanted)
        if len(keys := [series.key for series in request.series]) <= _MOST_KEYS_LISTED:
            listed: list[object] = list(keys)
            if database.dialect == "sqlite":
                # Where a column has no declared type, SQLite finds 1 by 1 only, and not by '1'.
                listed += [int(text) for text in keys if re.fullmatch(r"-?\d{1,18}", text)]
            query = query.where(key.in_([sa.literal(one) for one in listed]))
        checks = TimeChecks(self.spec, self.file, timeline, "the database")
        return _Plan(query, timeline, checks, is_single_precision)

    def _bounds(self, sample: object, timeline: Timeline) -> list[object]:
        if time_format := self.spec.values.time_format:
            unit = 10 ** UNIX_FORMATS[time_format]
            first, last = timeline.bounds(local=False)
            return [first // unit, last // unit + 1]
        if isinstance(sample, str) and re.match(r"\d{4}-\d\d-\d\d", sample):
            # As text, ISO timestamps sort by their day, whatever follows it.
            start, end = (moment.date() for moment in timeline.span)
            return [str(start - timedelta(days=1)), str(end + timedelta(days=2))]
        if not isinstance(sample, date):
            message = "It holds neither timestamps nor ISO 8601 text"
            remedy = "For Unix time, set `values.time_format`. Else convert it in `values.query`."
            raise InvalidConfig(Problem(self.file, "values.time_column", message, remedy))
        local = not isinstance(sample, datetime) or sample.tzinfo is None
        moments = map(moment_at, timeline.bounds(local))
        return [moment.replace(tzinfo=None) if local else moment for moment in moments]

    def _columns(self) -> list[Any]:
        values = self.spec.values
        names = [values.series_column, values.time_column, values.value_column]
        names += [values.quality_column] if values.quality_column else []
        columns: list[Any] = [sa.column(name) for name in names]
        if values.table:
            schema, _, table = values.table.rpartition(".")
            relation: sa.FromClause = sa.table(table, *columns, schema=schema or None)
        else:
            text = (values.query or "").rstrip("; \n\t").replace(":", r"\:")
            relation = sa.text(f"{text}\n").columns(*columns).subquery("source")
        return [relation.c[name] for name in names]

    @contextmanager
    def _database(self) -> Iterator[SqlDatabase]:
        try:
            with (
                SqlDatabase(self.spec.url.get_secret_value(), self.project_folder.root) as database,
                self._watch.on_cancel(database.interrupt),
            ):
                yield database
        except (Unreachable, QueryFailed) as error:
            self._watch.check_cancelled()
            raise type(error)(f'The source "{self.name}" cannot be read: {error}') from None
