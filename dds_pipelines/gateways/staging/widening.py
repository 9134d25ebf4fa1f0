"""The type that a staging column must have to take the values of its sources."""

from dds_pipelines.gateways.config.table_spec import matches
from dds_pipelines.gateways.sources.model import AnyColumn, SqlColumn, Table
from dds_pipelines.storage.widening import is_float, widest

_ONE_TEXT = ("smallint", "integer", "bigint", "uuid", "date")


def common_type(first: str, second: str, is_inferred: bool) -> str | None:
    """Where the values decide between the kinds of date and text, text holds them all."""
    is_dated = all(kind.startswith(("date", "time", "text")) for kind in (first, second))
    return widest(first, second) or ("text" if is_inferred and is_dated else None)


def fits_text(sql_type: str) -> bool:
    """Whether every source writes the type's values alike, so that a text column can take them."""
    return sql_type in _ONE_TEXT or widest(sql_type, "text") == "text"


def staged_type(staged: str, source: str, is_inferred: bool = False) -> str | None:
    """What a staged column must be to take the source's values. Floats may become decimals."""
    if is_float(staged) and source == "numeric":
        return "numeric"
    return common_type(staged, source, is_inferred)


def type_for(table: Table, column: AnyColumn, old: str) -> str | None:
    """What the staged column must be to take the source's values. None if no type can."""
    is_inferred = isinstance(column, SqlColumn) and column.is_inferred
    if wide := staged_type(old, column.sql_type, is_inferred):
        return wide
    if column.name in table.summed:
        return None
    if old == "text" and fits_text(column.sql_type):
        return old
    # Text would change what queries on the column mean, so only config can ask for it.
    declared = (*getattr(table.spec, "as_text", ()), *getattr(table.spec, "columns", ()))
    is_hashed = any(matches(rule, column.name, ignore_case=True) for rule in table.hash_rules)
    return "text" if column.sql_type == "text" and (column.name in declared or is_hashed) else None
