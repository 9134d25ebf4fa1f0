"""MariaDB and MySQL. InnoDB's tables are read from one snapshot."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.sql.database import Field, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.dialects import mysql_catalog
from dds_pipelines.gateways.sources.sql.dialects.packed import BLOCK_BYTES, NULL, SEPARATOR, Packed
from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines.tabular.arrays import keep, matches

NO_DATE_RULE = "a date that does not exist, such as 0000-00-00, became NULL"
_NO_DATE = (
    r"^0000|^....-00|^....-..-00|^....-02-3|^....-(04|06|09|11)-31"
    r"|^(..([02468][1235679]|[13579][01345789])|([02468][1235679]|[13579][01345789])00)-02-29"
)


class MariaDb(Packed):
    """A MariaDB or MySQL source."""

    compares_text_loosely = True
    rows_per_range = 24

    def __init__(self, db: SqlDatabase, check_cancelled: Callable[[], None]) -> None:
        super().__init__(db, check_cancelled)
        self._innodb: dict[str | None, set[str]] = {}
        self._longest = min(db.rows("SELECT @@max_allowed_packet")[0][0] // 2, 4 * BLOCK_BYTES)
        db.rows(f"SET SESSION group_concat_max_len = {self._longest}")
        db.rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        db.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def describe(self, schema: str | None, name: str) -> Relation | None:
        if name not in self.table_names(schema):
            return None
        return mysql_catalog.describe(self, schema, name, self.has_snapshot(schema, name))

    def foreign_keys(self, relation: Relation) -> list[tuple[str, dict[str, str]]]:
        return mysql_catalog.foreign_keys(self, relation)

    def hides_columns(self, relation: Relation) -> bool:
        return mysql_catalog.hides_columns(self, relation)

    def has_snapshot(self, schema: str | None, name: str) -> bool:
        if schema not in self._innodb:
            place = self.literal(schema) if schema else "DATABASE()"
            query = f"""SELECT table_name FROM information_schema.tables
                WHERE table_schema = {place} AND engine = 'InnoDB'"""
            self._innodb[schema] = {table for (table,) in self.rows(query)}
        return name in self._innodb[schema]

    def text(self, value: str) -> str:
        return f"CAST({value} AS CHAR CHARACTER SET utf8mb4)"

    def tenant_text(self, field: Field) -> str:
        # ZEROFILL pads the text of a number.
        value = f"{field.sql} + 0" if field.column.kind == "integer" else field.sql
        return f"NULLIF(RTRIM({self.text(value)}) COLLATE utf8mb4_bin, '')"

    def unpadded(self, field: Field) -> str:
        # These collations, MySQL's default among them, do not ignore trailing spaces.
        is_strict = any(mark in field.column.collation for mark in ("_nopad_", "_0900_"))
        return f"RTRIM({field.sql})" if is_strict else field.sql

    def collated_literal(self, text: str, column: SourceColumn) -> str:
        """A plain literal is an error if the column's character set lacks one of its letters."""
        if not column.collation:
            return self.literal(text)
        charset = column.collation.partition("_")[0]
        return f"CONVERT({self.literal(text)} USING {charset}) COLLATE {column.collation}"

    def date_parts(self, field: Field) -> tuple[str, str, str]:
        if field.column.kind not in ("date", "timestamp"):
            return super().date_parts(field)
        year, month, day = (f"{part}({field.sql})" for part in ("YEAR", "MONTH", "DAY"))
        return f"IF({year} AND {month} AND {day}, {year}, NULL)", month, day

    def number(self, text: str, start: int, length: int) -> str:
        return f"CAST(SUBSTRING({text}, {start}, {length}) AS SIGNED)"

    def exact_sum(self, field: Field) -> str | None:
        return f"SUM({field.sql})" if field.column.kind in ("decimal", "integer") else None

    def checksum(self, fields: Sequence[Field]) -> str:
        """CRC32, since MD5 takes twice as long.

        It is linear in its input's bits, so some edits and swapped values would cancel out.
        Writing texts in hex, and the row's CRC in digits, takes that pattern away.
        """
        values = ", ".join(map(self._hashable, fields))
        return f"SUM(CRC32(CRC32(CONCAT_WS(',', {values}))))"

    def _hashable(self, field: Field) -> str:
        """Empty only for NULL, without a comma, and short however long the value is."""
        if field.column.kind in ("integer", "decimal", "date", "timestamp"):
            return f"IFNULL({field.sql}, '')"
        # HEX gives NULL if its result outgrows max_allowed_packet.
        value = field.sql if field.column.kind == "text" else self.value(field)
        return f"COALESCE(CRC32(HEX({value})), CRC32({value}), '')"

    def quotient(self, value: str, divisor: int) -> str:
        return f"({value} DIV {divisor})"

    def may_narrow_by(self, column: SourceColumn) -> bool:
        return column.kind in ("date", "timestamp")

    def value(self, field: Field) -> str:
        column = field.column
        # A function whose result outgrows max_allowed_packet gives NULL, and no error.
        if column.sql_type == "bytea":
            return field.sql
        if column.kind == "text":
            # As bytes, which IF makes of it at any length. A `str` may take four times the memory.
            return f"IF(0, CAST('' AS BINARY), CONVERT({field.sql} USING utf8mb4))"
        # FLOAT is shown with six digits, and FLOAT(M,D) with D places, unless it is widened.
        # DOUBLE(M,D) means those places: rounding to them may have stored a neighbouring double.
        if column.kind == "float" and column.reading != "rounded":
            return self.text(f"{field.sql} + 0e0")
        return self.text(f"{field.sql} + 0" if column.reading == "bits" else field.sql)

    def key_of(self, relation: Relation) -> Sequence[str]:
        kinds = {column.name: column.kind for column in relation.columns}
        is_plain = all(kinds[name] in ("integer", "text") for name in relation.primary_key)
        return [self.quote(name) for name in relation.primary_key] if is_plain else ()

    def joined(self, values: Sequence[str]) -> Sequence[str]:
        row = ", ".join(f"IFNULL({value}, '{NULL}')" for value in values)
        return [f"GROUP_CONCAT(CONCAT_WS('{SEPARATOR}', {row}) SEPARATOR '{SEPARATOR}')"]

    def packable(self, field: Field) -> str:
        if field.column.sql_type == "bytea":
            formatted = f"CONCAT(CHAR(92 USING utf8mb4), 'x', HEX({field.sql}))"
        elif field.column.kind == "text":
            formatted = self.text(field.sql)
        else:
            needs_no_cast = field.column.kind in ("integer", "decimal", "date", "timestamp")
            return field.sql if needs_no_cast else self.value(field)
        return f"IFNULL({formatted}, IF({field.sql} IS NULL, NULL, '{SEPARATOR}'))"

    def fits(self, text: str) -> bool:
        # The limit counts bytes, and a character has up to four.
        return 4 * len(text) < self._longest - 4 or len(text.encode()) < self._longest - 4

    def storable(self, column: SourceColumn, values: pa.Array, spill: TableSpill) -> pa.Array:
        if column.kind == "text" and values.type == pa.binary():
            return _as_utf8(column, values)
        if column.kind in ("date", "timestamp"):
            is_no_date = matches(values, _NO_DATE)
            spill.amended[column.name, NO_DATE_RULE] += is_no_date.true_count
            return keep(values, pc.invert(is_no_date))
        return super().storable(column, values, spill)


def _as_utf8(column: SourceColumn, values: pa.Array) -> pa.Array:
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        raise BadData(f'The column "{column.name}" holds text that is not valid Unicode.') from None
