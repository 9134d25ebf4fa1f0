"""What the connectors of JSON APIs share."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData, DdsError
from dds_pipelines.gateways.connector import Column, Connector, Context, Rows, Table
from dds_pipelines.sources.http.client import Api
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import Listing, Server
from dds_pipelines.sources.json.batches import JsonBatches
from dds_pipelines.sources.json.records import Records
from dds_pipelines.sources.json.values import Record, find, text_of
from dds_pipelines.tabular.arrays import first_row, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Notation

_AWAY_FROM_UTC = re.compile(rb':\d\d(?:[.,]\d+)? ?[+-](?!00:?(?:00)?")\d\d(?::?\d\d)?"')


@dataclass(frozen=True)
class Days:
    """Half-open. None leaves a side open."""

    start: date | None
    end: date | None

    def hold(self, days: pa.Array) -> pa.Array:
        """Null where there is no date."""
        inside = pc.greater_equal(days, self.start or date.min)
        return pc.and_(inside, pc.less(days, self.end)) if self.end else inside


class ApiConnector(Connector):
    """A connector that reads a JSON API."""

    # The names of fields that are no data.
    ignored_fields: str | None = None

    def __init__(
        self, server: Server, context: Context, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(context)
        self.api = Api(server, context.home.root, headers, context.check_cancelled)
        self.threads = server.parallel_requests
        # Tenants whose years could not be listed. They fail, and the others go on.
        self.unreadable: dict[str, DdsError] = {}
        self._said: set[str] = set()

    def close(self) -> None:
        self.api.close()

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.context.warn(message)

    def records(self, listing: Listing) -> list[Record]:
        """For short lists, such as that of the tenants."""
        return [row for rows in Pages(self.api, listing) for row in rows]

    def typed(
        self, table: Table, lists: Iterable[Iterable[Record]], **notation: object
    ) -> Iterator[Rows]:
        declared = [Column(c.name, c.type) for c in table.columns if isinstance(c, Column)]
        settings = {"decimal": ".", "exact_text": True, "timezone": self.context.timezone}
        reader = JsonBatches(
            table.name, declared, Notation.model_validate(settings | notation), self.ignored_fields
        )
        day = reader.columns.get(table.spec.date_column or "")
        if day and day.type.startswith("timestamp") and not self.context.chosen_timezone:
            lists = (_in_utc(table, day.name, Records.of(rows)) for rows in lists)
        for data in reader.read(lists):
            yield Rows(list(reader.columns.values()), data)
        for name in list(reader.columns)[len(declared) :]:
            self.warn_once(
                f'{table.name} has the undeclared field "{name}", which is staged as text.'
            )
        if reader.repaired_values:
            self.context.warn(
                f"{table.name}: NUL or half characters were removed from "
                f"{reader.repaired_values} values."
            )

    def check_days(self, table: Table, rows: Rows, days: Days) -> None:
        """A server that ignores a filter would put every row into every year."""
        values = rows.data[table.spec.date_column]
        if pa.types.is_timestamp(values.type) and values.type.tz:
            values = pc.local_timestamp(values.cast(pa.timestamp("us", self.context.timezone)))
        if not pa.types.is_temporal(values.type):
            raise BadData(f'{table.name}: the `date_column` "{table.spec.date_column}" is no date.')
        if (row := first_row(pc.invert(days.hold(values.cast(pa.date32()))))) is not None:
            raise _outside(table, values[row])

    def check_year(self, table: Table, rows: Rows, year: int) -> None:
        """The same for a year or period column, whose first four digits are the fiscal year."""
        values = as_text(rows.data[table.spec.year_source])
        others = pc.and_not(matches(values, r"^\d{4}"), pc.starts_with(values, str(year)))
        if (row := first_row(others)) is not None:
            raise _outside(table, values[row])


def _outside(table: Table, value: object) -> BadData:
    return BadData(
        f"{table.name}: the server sent a row of {value}, which is outside the "
        "fiscal year that was asked for. Check the request's filter."
    )


def _in_utc(table: Table, field: str, rows: Records) -> Records:
    """Counted in UTC, the midnight that starts a local year would fall into the year before."""
    if match := _AWAY_FROM_UTC.search(lines := rows.lines(field)):
        value = lines[lines.rfind(b"\n", 0, match.start()) + 1 : match.end()].decode()
        raise BadData(
            f'{table.name}, field "{field}": {value} has an offset, so its fiscal year depends on '
            "a zone. Set the gateway's `timezone`."
        )
    return rows


def field_of(record: Record, field: str, what: str) -> str:
    """The text of a field that the record must have. `what` names its list in the error."""
    if not (text := text_of(find(record, field))):
        raise BadData(f'A row of {what} has no "{field}". Its fields: {", ".join(record)}.')
    return text


def segment(text: str) -> str:
    """A value as one step of a path, whatever it holds."""
    if text in (".", ".."):
        raise BadData(f'"{text}" cannot be part of an address.')
    return quote(text, safe="")
