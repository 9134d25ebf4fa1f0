"""The staging type of each type that SQLAlchemy reflects."""

from typing import Any

from sqlalchemy import types

from dds_pipelines.gateways.sources.sql.database import Kind, SourceColumn

_LONGEST_VARCHAR = 10 * 2**20
_BY_NAME: dict[tuple[str, str], tuple[str, Kind, str]] = {
    ("mssql", "MONEY"): ("numeric(19,4)", "decimal", ""),
    ("mssql", "SMALLMONEY"): ("numeric(10,4)", "decimal", ""),
    ("mssql", "UNIQUEIDENTIFIER"): ("uuid", "other", ""),
    ("mssql", "TIMESTAMP"): ("bytea", "other", ""),
    ("mssql", "ROWVERSION"): ("bytea", "other", ""),
    ("mssql", "TINYINT"): ("smallint", "integer", ""),
    ("mssql", "BIT"): ("boolean", "other", ""),
    ("mssql", "DATETIMEOFFSET"): ("timestamp with time zone", "instant", "offset"),
    ("mssql", "REAL"): ("real", "float", ""),
    ("mssql", "SQL_VARIANT"): ("text", "other", "text"),
    ("mssql", "NullType"): ("text", "other", "text"),
    ("mysql", "TINYINT"): ("smallint", "integer", ""),
    ("mysql", "MEDIUMINT"): ("integer", "integer", ""),
    ("mysql", "YEAR"): ("smallint", "integer", ""),
    ("mysql", "FLOAT"): ("real", "float", ""),
    ("mysql", "BIT"): ("numeric(20,0)", "other", "bits"),
    # It runs from -838 to 838 hours.
    ("mysql", "TIME"): ("interval", "other", ""),
    ("mysql", "ENUM"): ("text", "other", ""),
    ("mysql", "SET"): ("text", "other", ""),
    # Geometries and whatever else SQLAlchemy does not know.
    ("mysql", "NullType"): ("bytea", "other", ""),
    # Oracle's dates have a time.
    ("oracle", "DATE"): ("timestamp without time zone", "timestamp", ""),
}


def source_column(name: str, kind: types.TypeEngine[Any], dialect: str) -> SourceColumn:
    """The staged type of a column that SQLAlchemy has reflected, and how to read it."""
    if known := _BY_NAME.get((dialect, type(kind).__name__)):
        return SourceColumn(name, *known)
    return SourceColumn(name, *_general(kind))


def _general(kind: types.TypeEngine[Any]) -> tuple[str, Kind]:
    match kind:
        case types.Boolean():
            return "boolean", "other"
        case types.Integer():
            size = isinstance(kind, types.BigInteger) - isinstance(kind, types.SmallInteger) + 1
            ladder = ("smallint", "integer", "bigint", "numeric(20,0)")
            return ladder[size + bool(getattr(kind, "unsigned", False))], "integer"
        case types.Float():
            return "double precision", "float"
        case types.Numeric(precision=int(precision), scale=scale) if (scale or 0) >= 0:
            return f"numeric({precision},{scale or 0})", "decimal"
        case types.Numeric():
            return "numeric", "decimal"
        case types.DateTime(timezone=True):
            return "timestamp with time zone", "instant"
        case types.DateTime():
            return "timestamp without time zone", "timestamp"
        case types.Date():
            return "date", "date"
        case types.Time():
            return "time without time zone", "other"
        case types.Uuid():
            return "uuid", "other"
        case types._Binary():
            return "bytea", "other"
        case types.String(length=int(length)) if 0 < length < _LONGEST_VARCHAR:
            return (
                "text" if isinstance(kind, types.Text) else f"character varying({length})"
            ), "text"
        case types.String():
            return "text", "text"
    return "text", "other"
