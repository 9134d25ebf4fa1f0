"""Cuts a CSV stream into whole raw records, without parsing their fields."""

import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import starmap
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.resemblance import column_kinds, compare
from dds_pipelines.sources.table_shape import Lines
from dds_pipelines.tabular.arrays import bytes_of, from_offsets, matches, offsets_of

Opener = Callable[[], IO[bytes]]
Bytes = npt.NDArray[np.uint8]

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_SEARCHED_BYTES = 8 * 2**20
QUOTED = r'"(?:[^"]|"")*"'
_NO_QUOTING = "If quotes are plain text in this file, set `quoting` to false."
# The mark of UTF-32 starts with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
}


class Dialect(NamedTuple):
    """How a CSV file separates and quotes its fields."""

    delimiter: str
    padded: bool = False  # a space follows each delimiter, also before an opening quote
    quoted: bool = True  # if not, a quote is plain text

    def reader(self, lines: Iterable[str]) -> Any:
        """The standard library's reader, for a look at a few rows."""
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.delimiter != " ",
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
        )

    @property
    def escaped(self) -> str:
        return rf"\x{ord(self.delimiter):02x}"


@dataclass(frozen=True)
class RecordBlock:
    """Some whole records of a CSV file, not yet parsed, with their line numbers."""

    records: pa.BinaryArray  # each with its line end; blank rows are left out
    lines: Lines  # the line on which each record starts
    unended_line: int = 0  # that of the file's last record, if it lacks a line end

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def nbytes(self) -> int:
        return int(self.records.nbytes)

    def take(self, rows: Any) -> "RecordBlock":
        """The records at these places, or where this mask is true."""
        rows = np.asarray(rows)
        places = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows.astype(np.int64)
        return RecordBlock(self.records.take(places), self.lines[places], self.unended_line)

    def head(self, count: int) -> "RecordBlock":
        return RecordBlock(self.records[:count], self.lines[:count], self.unended_line)

    def raw(self) -> list[bytes]:
        """Each record as a Python object, such as a hash function takes."""
        data, cuts = bytes_of(self.records).to_pybytes(), offsets_of(self.records)
        bounds = (cuts - cuts[0]).tolist()
        return list(map(data.__getitem__, map(slice, bounds, bounds[1:])))


def marked_encoding(opener: Opener) -> str | None:
    """The encoding that the file's byte order mark names. It wins over the declared one."""
    with opener() as stream:
        start = stream.read(4)
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def utf8_chunks(opener: Opener, size: int, file: str, encoding: str) -> Iterator[bytes]:
    """The stream as UTF-8 without a BOM. If it claims to be UTF-8 already, it is not checked."""
    encoding = marked_encoding(opener) or encoding
    with opener() as stream:
        read: Callable[[int], bytes] = stream.read
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            text = io.TextIOWrapper(stream, encoding, newline="")

            def read(count: int) -> bytes:
                return text.read(count).encode()

        try:
            chunk = read(max(size, 4)).removeprefix(codecs.BOM_UTF8)
            while chunk:
                yield chunk
                chunk = read(size)
        except UnicodeError:
            raise wrong_encoding(file, encoding) from None


def refuse_garbling(opener: Opener, file: str, encoding: str) -> None:
    """Refuse a UTF-8 file under another encoding, which would read "ü" as "Ã¼" unnoticed."""
    if codecs.lookup(encoding).name.startswith("utf") or marked_encoding(opener):
        return
    with io.TextIOWrapper(opener(), "utf-8", newline="") as text, suppress(UnicodeDecodeError):
        if sum(not chunk.isascii() for chunk in iter(lambda: text.read(2**20), "")):
            raise BadData(
                f"{file} is saved as UTF-8, not as {encoding}. Set `encoding` to utf-8, or, if "
                'the other files are not UTF-8, save this one as "ANSI".'
            )


def wrong_encoding(place: str, encoding: str) -> BadData:
    """The error for bytes that are not text in this encoding."""
    return BadData(
        f"{place}: the bytes are not {encoding} text. Set `encoding` to the one that the "
        "file has, such as utf-8, windows-1252 or utf-16-le."
    )


def split_records(
    chunks: Iterator[bytes], dialect: Dialect, skip_lines: int, file: str, options: FileOptions
) -> Iterator[RecordBlock]:
    """The records below the first `skip_lines` lines, about one block per chunk."""
    splitter = _Splitter(dialect, skip_lines, file, options)
    # No variable keeps a block, which may be large, while the next one is read.
    yield from filter(None, starmap(splitter.add, _closed(chunks)))
    if block := splitter.cut():
        yield block
    if any(splitter.rest):
        raise open_quote(file, splitter.line)


class _Splitter:
    """The bytes that end no record yet, and the line on which they start."""

    def __init__(self, dialect: Dialect, skip_lines: int, file: str, options: FileOptions) -> None:
        self._dialect, self._skip_lines = dialect, skip_lines
        self._file, self._options = file, options
        self.rest, self.line, self._is_unended = [b""], 1, False

    def add(self, chunk: bytes, is_unended: bool) -> RecordBlock | None:
        self.rest.append(chunk)
        self._is_unended = is_unended
        # A very long record is searched for its end ever more seldom.
        is_due = 8 * (len(self.rest) - 1) * len(chunk) >= len(self.rest[0])
        return self.cut() if is_due else None

    def cut(self) -> RecordBlock | None:
        """The records that have ended."""
        data, dialect, file = b"".join(self.rest), self._dialect, self._file
        self.rest.clear()
        ends = _line_ends(data)
        if (skipped := min(self._skip_lines - self.line + 1, len(ends))) > 0:
            data, ends = data[ends[skipped - 1] :], ends[skipped:] - ends[skipped - 1]
            self.line += skipped
        closing = np.flatnonzero(~_inside_quotes(data, ends - 1, dialect))
        cuts = np.concatenate(([0], ends[closing])).astype(np.int32)
        lines = self.line + np.concatenate(([0], closing + 1))
        longest = self._options.max_line_bytes
        if len(too_long := np.flatnonzero(np.diff(cuts, append=len(data)) > longest)):
            raise BadData(
                f"{file}, line {lines[too_long[0]]}: the row is longer than `max_line_bytes` "
                f"({longest:,}). Look for a quote that is never closed. {_NO_QUOTING}"
            )
        self.rest, self.line = [data[cuts[-1] :]], int(lines[-1])
        if not len(closing):
            return None
        records = from_offsets(data, cuts, pa.binary())
        block = RecordBlock(records, lines[:-1], lines[-2] * self._is_unended)
        if len(spanning := block.take(np.diff(lines) > 1)):
            for _, message in stray_quotes(spanning, dialect, file):
                raise BadData(message)
            if self._options.quoting is None:
                _refuse_merged_rows(spanning, dialect, file)
        return _without_blank_rows(block, dialect)


def open_quote(file: str, line: int) -> BadData:
    """The error for a quote that opens a field on this line and is never closed."""
    return BadData(
        f"{file}, line {line}: a quote is never closed. The file may be cut off. {_NO_QUOTING}"
    )


def _refuse_merged_rows(block: RecordBlock, dialect: Dialect, file: str) -> None:
    """In a file without quoting, two inch marks would turn the rows between them into a field."""
    lines = pc.split_pattern_regex(block.records, r"[\r\n]+")
    marks = pc.count_substring(lines.values, dialect.delimiter).to_numpy()
    widths = field_counts(block, dialect)
    owners = pc.list_parent_indices(lines).to_numpy()
    is_row = (marks + 1 == widths[owners]) | (pc.binary_length(lines.values).to_numpy() == 0)
    is_rows = (np.bincount(owners, ~is_row) == 0) & (widths > 1)
    for place in np.flatnonzero(is_rows):
        texts = (line.decode(errors="replace") for line in lines[place].as_py() if line)
        first, *others = (text.replace('"', "").split(dialect.delimiter) for text in texts)
        fitting, misfitting = compare(first, column_kinds(others))
        if fitting >= misfitting:
            raise BadData(
                f"{file}, line {block.lines[place]}: a quoted field spans {len(others) + 1} lines "
                "that each look like a whole row. Set `quoting` to false if quotes are plain text "
                "in this file, or to true if they enclose fields."
            )


def field_counts(block: RecordBlock, dialect: Dialect) -> Lines:
    """Count the fields of each record."""
    bare = block.records
    if dialect.quoted:
        opening = rf"(^|{dialect.escaped}){' ?' * dialect.padded}"
        bare = pc.replace_substring_regex(bare, opening + QUOTED, r"\1")
    return np.asarray(pc.count_substring(bare, dialect.delimiter).to_numpy() + 1)


def _closed(chunks: Iterator[bytes]) -> Iterator[tuple[bytes, bool]]:
    """The chunks, and a last LF if the file lacks one. The flag marks a line end that was added."""
    chunk = b"\n"
    for chunk in chunks:
        yield chunk, False
    if not chunk.endswith(b"\n"):
        yield b"\n", not chunk.endswith(b"\r")


def _places(codes: Bytes, holds: np.ufunc, code: int) -> Lines:
    """Where the comparison holds. In parts, since a very long record's mask would double it."""
    starts = range(0, len(codes) + 1, _SEARCHED_BYTES)
    parts = [np.flatnonzero(holds(codes[at : at + _SEARCHED_BYTES], code)) for at in starts]
    return np.concatenate([*map(np.add, parts, starts)]) if parts[1:] else parts[0]


def _line_ends(data: bytes) -> Lines:
    """The place after each LF, CRLF or lone CR. A last CR may yet be followed by LF."""
    codes = np.frombuffer(data, np.uint8)
    if b"\r" not in data:
        return _places(codes, np.equal, _LF) + 1
    controls = _places(codes, np.less_equal, _CR)
    following = codes[np.minimum(controls + 1, len(codes) - 1)]
    lone_cr = (codes[controls] == _CR) & (following != _LF) & (controls + 1 < len(codes))
    return np.asarray(controls[(codes[controls] == _LF) | lone_cr] + 1)


def _inside_quotes(data: bytes, places: Lines, dialect: Dialect) -> npt.NDArray[np.bool_]:
    """Whether each place lies in a quoted field, by the rules of Arrow's parser.

    An even run of quotes changes nothing. An odd run after a delimiter opens or closes a field.
    Any other odd run closes a field or is plain text (5" disk): either way we are outside.
    """
    if not dialect.quoted or b'"' not in data:
        return np.zeros(len(places), np.bool_)
    codes = np.frombuffer(data, np.uint8)
    quotes = _places(codes, np.equal, _QUOTE)
    if _enclose_fields(quotes, codes, dialect):
        return np.asarray(np.searchsorted(quotes, places) & 1 == 1)
    runs = np.flatnonzero(np.diff(quotes, prepend=-2) != 1)
    odd = quotes[runs[np.diff(runs, append=len(quotes)) & 1 == 1]]
    before = codes[odd - 1]
    toggles = (before == ord(dialect.delimiter)) | (before == _LF) | (before == _CR) | (odd == 0)
    if dialect.padded:
        toggles |= (before == _SPACE) & (codes[odd - 2] == ord(dialect.delimiter))
    resets = np.concatenate(([0], np.flatnonzero(~toggles) + 1))
    passed = np.searchsorted(odd, places)
    since_reset = passed - resets[np.searchsorted(resets, passed, side="right") - 1]
    return np.asarray(since_reset & 1 == 1)


def _enclose_fields(quotes: Lines, codes: Bytes, dialect: Dialect) -> bool:
    """True where quotes open and close fields in turn, as programs write them."""
    is_edge = np.zeros(256, np.bool_)
    is_edge[[ord(dialect.delimiter), _QUOTE, _LF, _CR]] = True
    before, after = (
        codes.take(quotes[::2] - 1, mode="clip"),
        codes.take(quotes[1::2] + 1, mode="clip"),
    )
    return bool(is_edge.take(before).all() and is_edge.take(after).all())


def check_encoding(block: RecordBlock, file: str, encoding: str) -> None:
    """Refuse a record that is not valid UTF-8, and name its line."""
    try:
        block.records.cast(pa.string())
    except pa.ArrowInvalid:
        for line, record in zip(block.lines, block.raw(), strict=True):
            decoded(record, line, file, encoding)


def decoded(data: bytes, line: int, file: str, encoding: str) -> str:
    """Decode UTF-8 that starts on `line` and may end within a character."""
    try:
        return codecs.utf_8_decode(data)[0]
    except UnicodeDecodeError as error:
        line += len((data[: error.start] + b".").splitlines()) - 1
        raise wrong_encoding(f"{file}, line {line}", encoding) from None


def stray_quotes(block: RecordBlock, dialect: Dialect, file: str) -> Iterator[tuple[int, str]]:
    """Line and message for each stray quote, which Arrow would drop or let swallow more rows."""
    codes = np.frombuffer(bytes_of(block.records), np.uint8)
    if not dialect.quoted or _enclose_fields(_places(codes, np.equal, _QUOTE), codes, dialect):
        return
    field = rf'(?: ?{QUOTED} *|[^"\r\n{dialect.escaped}][^\r\n{dialect.escaped}]*|)'
    sound = matches(block.records, rf"^{field}(?:{dialect.escaped}{field})*[\r\n]+$")
    fault = "a quote opens a field and is not closed at its end"
    for line in block.lines[~np.asarray(sound)]:
        yield (
            line,
            f'{file}, line {line}: {fault}. Inside quotes, write a quote as "". {_NO_QUOTING}',
        )


def without_repeated_header(
    block: RecordBlock, header: Sequence[str], dialect: Dialect
) -> RecordBlock:
    """Drop repeats of the header, which files have that were joined end to end."""
    if len(header) < 2:  # a lone name may well be a value too
        return block
    initial = (header[0].strip() or dialect.delimiter).encode()[0]
    initials = [initial, initial ^ 0x20, _SPACE, _QUOTE, codecs.BOM_UTF8[0]]  # in either case
    return _without(block, _header_patterns(tuple(header[:50]), dialect), initials)


@lru_cache
def _header_patterns(header: tuple[str, ...], dialect: Dialect) -> list[str]:
    cells = ("".join(rf"\x{byte:02x}" for byte in cell.strip().encode()) for cell in header)
    fields = [rf' *"? *{cell} *"? *' for cell in cells]
    # The long pattern is slow to compile, so the first cell is tried by itself.
    return [
        rf"(?i)^(?:\xef\xbb\xbf)?{dialect.escaped.join(some)}[{dialect.escaped}\r\n]"
        for some in (fields[:1], fields)
    ]


def _without_blank_rows(block: RecordBlock, dialect: Dialect) -> RecordBlock:
    field = r"[\s\x1a]*" + r'(?:"\s*"\s*)?' * dialect.quoted
    initials = [*range(_SPACE + 1), _QUOTE, ord(dialect.delimiter)]
    return _without(block, [rf"^{field}(?:{dialect.escaped}{field})*$"], initials)


def _without(block: RecordBlock, patterns: list[str], initials: list[int]) -> RecordBlock:
    """Drops records that start with such a byte, perhaps after a quote, and fit all patterns."""
    codes, starts = np.frombuffer(block.records.buffers()[2], np.uint8), offsets_of(block.records)
    first = codes.take(starts[:-1])
    first = codes.take(starts[:-1] + (first == _QUOTE))
    is_initial = np.zeros(256, np.bool_)
    is_initial[initials] = True
    found = np.flatnonzero(is_initial.take(first))
    for pattern in patterns:
        if len(found):
            found = found[np.asarray(matches(block.records.take(found), pattern))]
    return block.take(np.delete(np.arange(len(block)), found)) if len(found) else block
