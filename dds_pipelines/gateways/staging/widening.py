"""The type that a staging column must have to take the values of its sources."""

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
