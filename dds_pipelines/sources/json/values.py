"""Single JSON values in Python.

Numbers are delivered as their own digits, in `bytes`: exact, and still distinct from strings.
"""

import json
import re
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]

DECODER = json.JSONDecoder(
    parse_float=str.encode, parse_int=str.encode, parse_constant=str.encode, strict=False
)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_quote = json.JSONEncoder(ensure_ascii=False).encode


def find(document: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key may hold dots itself, as @odata.nextLink does."""
    if not isinstance(document, dict):
        return None
    if path in document:
        return document[path]
    inner = (find(v, path[len(k) + 1 :]) for k, v in document.items() if path.startswith(f"{k}."))
    return next((value for value in inner if value is not None), None)


def text_of(value: Any) -> str | None:
    """A string as it is, and anything else as JSON text."""
    return value if value is None or isinstance(value, str) else json_of(value)


def json_of(value: Any) -> str:
    """Format a value as JSON. NUL stays bare, for later removal. A lone surrogate becomes NUL."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        parts = _HALF_CHARACTER.sub("\0", value).split("\0")
        return '"' + "\0".join(_quote(part)[1:-1] for part in parts) + '"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{json_of(k)}:{json_of(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(json_of, value)) + "]"
    return _quote(value)
