"""The staging type of each type that a source's catalogue names, or that SQLAlchemy reflects."""

from typing import Any

from sqlalchemy import types

from dds_pipelines.gateways.sources.sql.database import Kind, SourceColumn

_TIMESTAMP = "timestamp without time zone"
_INTEGERS = ("smallint", "integer", "bigint", "numeric(20,0)")
_Type = tuple[str, Kind] | tuple[str, Kind, str]


def _each(names: str, staged: _Type) -> dict[str, _Type]:
    return dict.fromkeys(names.split(), staged)


_COMMON: dict[str, _Type] = {
    **_each("tinyint smallint", ("smallint", "integer")),
    "int": ("integer", "integer"),
    "bigint": ("bigint", "integer"),
    "date": ("date", "date"),
    "datetime": (_TIMESTAMP, "timestamp"),
}
# By dialect and the type's name. "" stands for all others.
_BY_NAME: dict[str, dict[str, _Type]] = {
    "mssql": {
        **_COMMON,
        "bit": ("boolean", "other"),
        "money": ("numeric(19,4)", "decimal", "money"),
        "smallmoney": ("numeric(10,4)", "decimal", "money"),
        "real": ("real", "float"),
        "float": ("double precision", "float"),
        **_each("datetime2 smalldatetime", (_TIMESTAMP, "timestamp")),
        "datetimeoffset": ("timestamp with time zone", "instant", "offset"),
        "time": ("time without time zone", "other"),
        "uniqueidentifier": ("uuid", "other"),
        **_each("timestamp rowversion", ("bytea", "other", "rowversion")),
        **_each("binary varbinary image", ("bytea", "other")),
        **_each("text ntext", ("text", "text", "text")),
        # xml, sql_variant, hierarchyid and the geometries.
        "": ("text", "other", "text"),
    },
    "mysql": {
        **_COMMON,
        "mediumint": ("integer", "integer"),
        "year": ("smallint", "integer"),
        "float": ("real", "float"),
        "double": ("double precision", "float"),
        "bit": ("numeric(20,0)", "other", "bits"),
        "timestamp": (_TIMESTAMP, "timestamp"),
        # It runs from -838 to 838 hours.
        "time": ("interval", "other"),
        "uuid": ("uuid", "other"),
        **_each("tinytext text mediumtext longtext", ("text", "text")),
        **_each("enum set json inet4 inet6", ("text", "other")),
        # Binary strings and the geometries.
        "": ("bytea", "other"),
    },
}


def named_column(
    dialect: str,
    name: str,
    type_name: str,
    size: int | None,
    scale: int | None,
    collation: str | None,
    is_unsigned: bool = False,
) -> SourceColumn:
    """A column of SQL Server or MySQL, which hold their values to the size that they declare."""
    staged = _BY_NAME[dialect].get(type_name, _BY_NAME[dialect][""])
    if type_name in ("decimal", "numeric"):
        staged = f"numeric({size},{scale or 0})", "decimal"
    elif type_name in ("char", "varchar", "nchar", "nvarchar"):
        staged = f"character varying({size})" if size and size > 0 else "text", "text"
    elif is_unsigned and type_name in ("smallint", "int", "bigint"):
        staged = _INTEGERS[_INTEGERS.index(staged[0]) + 1], "integer"
    elif type_name == "double" and scale is not None:
        staged = "double precision", "float", "rounded"
    sql_type, kind, *reading = staged
    collation = collation if kind == "text" else None
    return SourceColumn(name, sql_type, kind, "".join(reading), collation=collation or "")


def source_column(name: str, kind: types.TypeEngine[Any], dialect: str) -> SourceColumn:
    """A column that SQLAlchemy has reflected. Nobody knows which sizes its database enforces."""
    return SourceColumn(name, *_reflected(kind, is_oracle=dialect == "oracle"))


def _reflected(kind: types.TypeEngine[Any], is_oracle: bool) -> tuple[str, Kind]:
    match kind:
        case types.Boolean():
            return "boolean", "other"
        # Oracle's FLOAT and INTEGER are decimals of 38 digits.
        case types.Float() if not is_oracle or type(kind).__name__.startswith("BINARY"):
            return "double precision", "float"
        # Before Integer, since Oracle's NUMBER is both.
        case types.Numeric() | types.Float():
            return "numeric", "decimal"
        case types.Integer():
            is_known = not is_oracle and not getattr(kind, "unsigned", False)
            return "bigint" if is_known else "numeric", "integer"
        case types.DateTime(timezone=True):
            return "timestamp with time zone", "instant"
        # Oracle's DATE, which has a time, is one too.
        case types.DateTime():
            return _TIMESTAMP, "timestamp"
        case types.Date():
            return "date", "date"
        case types.Time(timezone=False):
            return "time without time zone", "other"
        case types.Uuid():
            return "uuid", "other"
        case types._Binary():
            return "bytea", "other"
        case types.String():
            return "text", "text"
    return "text", "other"
