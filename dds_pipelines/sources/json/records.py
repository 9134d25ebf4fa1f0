"""JSON objects, cut into fields whose values stay the text that was sent."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, compress, repeat
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from dds_pipelines.sources.json.values import DECODER, Record, json_of

_FIT_FOR_A_STRUCT = re.compile(r'[^\\"\0-\x1f]*')
_ABSENT = msgspec.Raw(b"")
_as_lines = msgspec.json.Encoder().encode_lines
_as_dicts = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


@dataclass(frozen=True)
class Records:
    """Some JSON objects, held by field. Iterating makes a dict of each, which is slow."""

    # One line of compact JSON for each row. It is empty where the row lacks the field.
    fields: dict[str, bytes]
    count: int

    @classmethod
    def of(cls, rows: Iterable[Record]) -> "Records":
        if isinstance(rows, Records):
            return rows
        return _by_field([{k: msgspec.Raw(json_of(v)) for k, v in row.items()} for row in rows])

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Record]:
        for row in self._rows():
            cells = zip(self.fields, row, strict=True)
            yield {name: DECODER.decode(cell.decode()) for name, cell in cells if cell}

    @property
    def names(self) -> Iterable[str]:
        return self.fields.keys()

    def lines(self, name: str) -> bytes:
        return self.fields.get(name) or b"\n" * self.count

    def values(self, name: str) -> list[Any]:
        cells = b",".join([cell or b"null" for cell in self.lines(name).splitlines()])
        return list(DECODER.decode(f"[{cells.decode()}]"))

    def first(self) -> dict[str, bytes]:
        return {name: lines[: lines.index(b"\n")] for name, lines in self.fields.items()}

    def last(self) -> dict[str, bytes]:
        return {name: lines[lines.rfind(b"\n", 0, -1) + 1 :] for name, lines in self.fields.items()}

    def where(self, wanted: Sequence[bool]) -> "Records":
        if all(wanted):
            return self
        if not any(wanted):
            return Records({}, 0)
        fields = {
            name: b"".join(compress(lines.splitlines(keepends=True), wanted))
            for name, lines in self.fields.items()
        }
        return Records(fields, sum(wanted))

    def with_fields(self, values: Mapping[str, str]) -> "Records":
        """Each row gets the same values."""
        added = {name: f"{json_of(text)}\n".encode() * self.count for name, text in values.items()}
        return Records(self.fields | added, self.count)

    def digests(self) -> Iterator[bytes]:
        """A hash of each row, whatever the order of its fields and the quotes of its numbers."""
        names = sorted(self.fields)
        ordered = Records({name: self.fields[name] for name in names}, self.count)
        titles = [name.encode(errors="surrogatepass") for name in names]
        for row in ordered._rows():
            cells = [(t, cell.strip(b'"')) for t, cell in zip(titles, row, strict=True) if cell]
            yield xxh3_128_digest(msgspec.msgpack.encode(cells))

    def _rows(self) -> Iterable[tuple[bytes, ...]]:
        columns = [lines.splitlines() for lines in self.fields.values()]
        return zip(*columns, strict=True) if columns else repeat((), self.count)


class Cutter:
    """Cuts JSON objects into fields. It learns a listing's fields, to need no dict per row."""

    def __init__(self) -> None:
        self._names: tuple[str, ...] = ()

    def cut(self, objects: bytes, *, nested: bool) -> Records:
        """From a JSON list. Raises ValueError if it is broken, TypeError if not of objects."""
        try:
            return self._cut(msgspec.json.format(objects, indent=-1) if nested else objects)
        except msgspec.DecodeError:
            # Servers also send NaN, bare control characters and half characters.
            rows = DECODER.decode(objects.decode())
        if not all(isinstance(row, dict) for row in rows):
            raise TypeError
        return Records.of(rows)

    def _cut(self, objects: bytes) -> Records:
        with suppress(msgspec.ValidationError):  # a new field
            rows, width = _decoder(self._names)(objects), len(self._names)
            cells = list(chain.from_iterable(map(msgspec.structs.astuple, rows)))
            fields = {name: _as_lines(cells[n::width]) for n, name in enumerate(self._names)}
            return Records(fields, len(rows))
        records = _by_field(_as_dicts(objects), self._names)
        self._names = tuple(filter(_FIT_FOR_A_STRUCT.fullmatch, records.names))
        return records


@lru_cache(32)
def _decoder(names: tuple[str, ...]) -> Callable[[bytes], list[Any]]:
    slots = {f"f{place}": name for place, name in enumerate(names)}
    row = msgspec.defstruct(
        "Row",
        [(slot, msgspec.Raw, _ABSENT) for slot in slots],
        rename=slots,
        forbid_unknown_fields=True,
        gc=False,
    )
    return msgspec.json.Decoder(list[row]).decode  # type: ignore[valid-type]


def _by_field(rows: list[dict[str, msgspec.Raw]], known: Iterable[str] = ()) -> Records:
    fields = {
        name: _as_lines(map(dict.get, rows, repeat(name), repeat(_ABSENT)))
        for name in dict.fromkeys(chain(known, *rows))
    }
    return Records(fields, len(rows))
