"""Reads the rows out of a JSON document while it arrives.

This scanner and records.py stand in for ijson. With ijson's C backend, a whole gateway run of
500,000 rows took 2.9 times as long.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.json.records import Cutter, Records
from dds_pipelines.sources.json.values import DECODER, Record
from dds_pipelines.tabular.arrays import from_offsets

MAX_VALUE_BYTES = 32 * 2**20
_READ_BYTES = 2**18
_SPACE = re.compile(rb"\s*")
_ESCAPED = re.compile(rb'\\[\\"]')


class JsonRows:
    """Iterates the objects of the list at a dotted path. Afterwards `envelope` holds all else."""

    def __init__(
        self, chunks: Iterable[bytes], path: str | None, name: str, cutter: Cutter | None = None
    ) -> None:
        self.envelope: Record = {}
        self.found = False
        self._chunks, self._cutter = iter(chunks), cutter or Cutter()
        self._path, self._name = path or "", name
        self._data, self._at = b"", 0

    def __iter__(self) -> Iterator[Records]:
        self._read(len(codecs.BOM_UTF8))
        self._data = self._data.removeprefix(codecs.BOM_UTF8)
        if self._peek() not in (b"[", b"{"):
            kind = {b"<": "XML or HTML", b"": "an empty body"}.get(self._peek(), "something else")
            raise BadData(f"{self._name} sent {kind} instead of a JSON list or object.")
        if self._peek() == b"{":
            yield from self._object(self._path, self.envelope)
        elif not self._path:
            yield from self._array()
        else:
            raise BadData(f'{self._name} sent a bare list, with no "{self._path}". Unset `rows`.')
        if self._peek():
            raise self._broken()

    def _object(self, path: str, envelope: Record) -> Iterator[Records]:
        self._take(b"{")
        while self._peek() != b"}":
            if self._peek() != b'"':
                raise self._broken()
            key = self._value()
            self._take(b":")
            if key == path and self._peek() == b"[":
                yield from self._array()
            elif path.startswith(f"{key}.") and self._peek() == b"{":
                yield from self._object(path[len(key) + 1 :], envelope.setdefault(key, {}))
            else:
                envelope[key] = self._value()
            if self._peek() != b"}":
                self._take(b",")
        self._take(b"}")

    def _array(self) -> Iterator[Records]:
        self.found = True
        self._take(b"[")
        while self._peek() != b"]":
            if self._peek() != b"{":
                self._value()
                raise self._no_objects()
            yield self._rows()
            if self._peek() != b"]":
                self._take(b",")
        self._take(b"]")

    def _rows(self) -> Records:
        """As many as the buffer holds whole."""
        self._read(_READ_BYTES - (len(self._data) - self._at))
        while not (extent := _whole_elements(self._data[self._at :]))[0]:
            self._read_more()
        length, depth = extent
        objects = b"".join([b"[", memoryview(self._data)[self._at : self._at + length], b"]"])
        self._at += length
        try:
            from_offsets(objects, np.array([0, len(objects)], np.int32)).validate(full=True)
            return self._cutter.cut(objects, nested=depth > 1)
        except pa.ArrowInvalid:
            raise self._no_utf8() from None
        except TypeError:
            raise self._no_objects() from None
        except (ValueError, RecursionError):
            raise self._broken() from None

    def _value(self) -> Any:
        self._peek()
        window = 256
        while True:
            try:
                text, _ = codecs.utf_8_decode(self._data[self._at : self._at + window])
            except UnicodeDecodeError:
                raise self._no_utf8() from None
            with suppress(ValueError, RecursionError):
                value, end = DECODER.raw_decode(text)
                # A number at the end of the window may go on.
                if text[end : end + 1] not in "0123456789.eE+-":
                    self._at += len(text[:end].encode())
                    return value
            if self._at + window >= len(self._data):
                self._read_more()
            window *= 4

    def _peek(self) -> bytes:
        while True:
            self._at = _SPACE.match(self._data, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._data) or not self._read(1):
                return self._data[self._at : self._at + 1]

    def _take(self, character: bytes) -> None:
        if self._peek() != character:
            raise self._broken()
        self._at += 1

    def _read_more(self) -> None:
        """For a value that is not yet whole."""
        if (pending := len(self._data) - self._at) > MAX_VALUE_BYTES:
            raise BadData(
                f"{self._name} sent broken JSON, or one value of over 32 MB. "
                "If that value is the list of rows, name it as `rows`."
            )
        if not self._read(max(pending, _READ_BYTES)):
            raise self._broken()

    def _read(self, at_least: int) -> bool:
        parts, size = [], 0
        while size < at_least and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        if size:
            self._data, self._at = b"".join([self._data[self._at :], *parts]), 0
        return size > 0

    def _broken(self) -> BadData:
        return BadData(f"{self._name} sent JSON that is cut off or broken.")

    def _no_objects(self) -> BadData:
        return BadData(f"{self._name} sent a list whose elements are not all objects.")

    def _no_utf8(self) -> BadData:
        return BadData(f"{self._name} sent bytes that are not UTF-8.")


def _whole_elements(data: bytes) -> tuple[int, int]:
    """Where the last whole object of a list ends, and how deep they nest. `data` starts with one.

    This only tells where to cut: the parser refuses whatever is not JSON.
    """
    codes = np.frombuffer(_ESCAPED.sub(b"__", data) if b"\\" in data else data, np.uint8)
    folded = codes | 0x20  # square brackets become braces
    brackets = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
    odd_quotes = np.bitwise_xor.reduceat((codes == ord('"')).view(np.uint8), brackets)
    brackets = brackets[np.bitwise_xor.accumulate(odd_quotes) == odd_quotes]  # outside strings
    depths = np.cumsum(np.where(folded[brackets] == ord("{"), 1, -1))
    if len(beyond := np.flatnonzero(depths < 0)):
        depths = depths[: beyond[0]]
    ends = brackets[np.flatnonzero(depths == 0)]
    return int(ends[-1]) + 1 if len(ends) else 0, int(depths.max())
