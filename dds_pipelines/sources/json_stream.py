"""Reads the rows out of a JSON document while it arrives.

Numbers are delivered as their own digits, in `bytes`: exact, and still distinct from strings.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from dds_pipelines.core.errors import BadData

Record: TypeAlias = dict[str, Any]

MAX_VALUE_CHARACTERS = 32 * 2**20
_READ_CHARACTERS = 2**19
_SPACE = re.compile(r"\s*")
_BETWEEN_ROWS = re.compile(r'\}\s*,\s*\{\s*"(?:[^"\\]|\\.)*"')
_decode = json.JSONDecoder(
    parse_float=str.encode, parse_int=str.encode, parse_constant=str.encode, strict=False
).raw_decode


class JsonRows:
    """Iterates lists of the elements at a dotted path. Afterwards `envelope` holds all else."""

    def __init__(self, chunks: Iterable[bytes], path: str | None, name: str) -> None:
        self.envelope: Record = {}
        self.found = False
        self._chunks = codecs.iterdecode(chunks, "utf-8-sig")
        self._path, self._name = path or "", name
        self._text, self._at = "", 0
        self._boundary = ""

    def __iter__(self) -> Iterator[list[Any]]:
        if self._peek() not in ("[", "{"):
            kind = {"<": "XML or HTML", "": "an empty body"}.get(self._peek(), "something else")
            raise BadData(f"{self._name} sent {kind} instead of a JSON list or object.")
        if self._peek() == "{":
            yield from self._object(self._path, self.envelope)
        elif not self._path:
            yield from self._array()
        else:
            raise BadData(f'{self._name} sent a bare list, with no "{self._path}". Unset `rows`.')
        if self._peek():
            raise self._broken()

    def _object(self, path: str, envelope: Record) -> Iterator[list[Any]]:
        self._take("{")
        while self._peek() != "}":
            if self._peek() != '"':
                raise self._broken()
            key = self._value()
            self._take(":")
            if key == path and self._peek() == "[":
                yield from self._array()
            elif path.startswith(f"{key}.") and self._peek() == "{":
                yield from self._object(path[len(key) + 1 :], envelope.setdefault(key, {}))
            else:
                envelope[key] = self._value()
            if self._peek() != "}":
                self._take(",")
        self._take("}")

    def _array(self) -> Iterator[list[Any]]:
        self.found = True
        self._take("[")
        while self._peek() != "]":
            if len(self._text) - self._at < _READ_CHARACTERS:
                self._read(_READ_CHARACTERS)
            yield self._many() or self._one_by_one()
            if self._peek() != "]":
                self._take(",")
        self._take("]")

    def _many(self) -> list[Any]:
        """Most of the buffer in one call. A cut that is not between two rows cannot parse."""
        if not self._boundary and (first := self._first_boundary()):
            self._boundary = first
        cut = self._text.rfind(self._boundary, self._at) if self._boundary else -1
        if cut > self._at:
            with suppress(ValueError, RecursionError):
                rows, end = _decode(f"[{self._text[self._at : cut + 1]}]")
                self._at += end - 2
                return list(rows)
        return []

    def _first_boundary(self) -> str | None:
        with suppress(ValueError, RecursionError):
            match = _BETWEEN_ROWS.match(self._text, _decode(self._text, self._at)[1] - 1)
            return match[0] if match else None
        return None

    def _one_by_one(self) -> list[Any]:
        buffered, rows = self._text, [self._value()]
        while self._peek() == "," and self._text is buffered:
            self._at += 1
            rows.append(self._value())
        return rows

    def _value(self) -> Any:
        self._peek()
        while True:
            with suppress(ValueError, RecursionError):
                value, end = _decode(self._text, self._at)
                # A number at the end of the buffer may go on in the next chunk.
                if self._text[end : end + 1] not in "0123456789.eE+-":
                    self._at = end
                    return value
            if (pending := len(self._text) - self._at) > MAX_VALUE_CHARACTERS:
                raise BadData(
                    f"{self._name} sent broken JSON, or one value of over 32 MB. "
                    "If that value is the list of rows, name it as `rows`."
                )
            if not self._read(max(pending, _READ_CHARACTERS)):
                raise self._broken()

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read(1):
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> None:
        if self._peek() != character:
            raise self._broken()
        self._at += 1

    def _read(self, at_least: int) -> bool:
        parts, size = [self._text[self._at :]], 0
        try:
            while size < at_least and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                size += len(chunk)
        except UnicodeDecodeError:
            raise BadData(f"{self._name} sent bytes that are not UTF-8, or was cut off.") from None
        if size:
            self._text, self._at = "".join(parts), 0
        return size > 0

    def _broken(self) -> BadData:
        return BadData(f"{self._name} sent JSON that is cut off or broken.")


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
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        # NUL stays bare, to be removed and counted like any other: jsonb refuses \u0000.
        return '"' + "\0".join(_quote(part)[1:-1] for part in value.split("\0")) + '"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{json_of(k)}:{json_of(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(json_of, value)) + "]"
    return _quote(value)


_quote = json.JSONEncoder(ensure_ascii=False).encode
