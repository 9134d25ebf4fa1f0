"""Small operations on Arrow arrays that the parsers and readers share."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Places = npt.NDArray[np.integer[Any]]

_TEXT = pa.string()


def prefer_jemalloc() -> None:
    """Arrow's default allocator holds on to 25 MB more for each thread, and to large rows."""
    if "jemalloc" in pa.supported_memory_backends():
        pa.set_memory_pool(pa.jemalloc_memory_pool())


def single(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The values as one array, not chunked."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def offsets_of(text: pa.Array) -> npt.NDArray[np.int32]:
    """The offsets of a string or binary array, without a copy."""
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, text.offset * 4)


def bytes_of(text: pa.Array) -> pa.Buffer:
    """All values of a string or binary array, end to end, without a copy."""
    if not len(text) or (data := text.buffers()[2]) is None:
        return pa.py_buffer(b"")
    start, end = offsets_of(text)[:: len(text)].tolist()
    return data.slice(start, end - start)


def from_offsets(data: Any, offsets: npt.NDArray[np.int32], kind: pa.DataType = _TEXT) -> pa.Array:
    """The reverse of `bytes_of` and `offsets_of`, also without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


def slices(data: Any, starts: Places, ends: Places, is_null: npt.NDArray[np.bool_]) -> pa.Array:
    """Parts of UTF-8 bytes, which follow one another with gaps."""
    cuts = np.empty(2 * len(starts), np.int32)
    cuts[0::2], cuts[1::2] = starts, ends
    rows = pa.array(np.arange(0, len(cuts), 2), mask=is_null if is_null.any() else None)
    return from_offsets(data, cuts).take(rows)


def mask_of(flags: npt.NDArray[np.bool_]) -> pa.Array:
    """Convert NumPy flags to an Arrow boolean array."""
    bits = pa.py_buffer(np.packbits(flags, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bits])


def matches(text: pa.Array, pattern: str) -> pa.Array:
    """Whether each value matches the pattern. The result is never null."""
    found = pc.match_substring_regex(text, pattern)
    return found.fill_null(False) if found.null_count else found


def keep(values: pa.Array, mask: pa.Array) -> pa.Array:
    """Keep the values where the mask is true, and make the others null."""
    if mask.true_count == len(mask):
        return values
    return pc.if_else(mask, values, pa.scalar(None, values.type))


def amend(values: pa.Array, mask: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply a costly change only to the values that need it."""
    if not mask.true_count:
        return values
    if mask.true_count == len(mask) - values.null_count:
        return change(values)
    return pc.replace_with_mask(values, mask, change(values.filter(mask)))


def map_distinct(values: pa.Array, change: Callable[[Any], str | None]) -> pa.Array:
    """Call a Python function once per distinct value, where Arrow has no kernel."""
    encoded = values.dictionary_encode()
    changed = [change(value) for value in encoded.dictionary.to_pylist()]
    return pa.array(changed, pa.string()).take(encoded.indices)


def first_row(mask: pa.Array) -> int | None:
    """The place of the first true value, or None."""
    return int(pc.index(mask, True).as_py()) if mask.true_count else None


def without_nul(text: pa.Array) -> tuple[pa.Array, int]:
    """Remove NUL, which PostgreSQL cannot store, and count the values that had one."""
    if np.frombuffer(bytes_of(text), np.uint8).all():
        return text, 0
    return pc.replace_substring(text, "\0", ""), pc.match_substring(text, "\0").true_count


def tidy(text: pa.Array) -> pa.Array:
    """Undo what editors and spreadsheets do to a value. What is then empty becomes null."""
    raw = bytes_of(text).to_pybytes()
    if b"=" in raw and b'"' in raw:
        text = amend(text, matches(text, r'^\s*="[^"]*"\s*$'), _unwrap)
    for line_end in ("\r\n", "\r"):
        if b"\r" in raw:
            text = pc.replace_substring(text, line_end, "\n")
            raw = bytes_of(text).to_pybytes()
    # The lead bytes of combining accents, Hangul letters and kana voicing marks.
    if any(lead in raw for lead in (b"\xcc", b"\xcd", b"\xe1", b"\xe3")):
        text = amend(text, matches(text, r"[\pM\x{1160}-\x{11ff}]"), _compose)
    if not raw.isascii():
        text = pc.utf8_trim_whitespace(text)
    elif b" " in raw or b"\t" in raw or b"\n" in raw:
        text = pc.ascii_trim_whitespace(text)
    cuts = offsets_of(text) if len(text) else np.zeros(1)
    if np.count_nonzero(cuts[1:] != cuts[:-1]) == len(text) - text.null_count:
        return text
    return keep(text, pc.not_equal(text, ""))


def _unwrap(text: pa.Array) -> pa.Array:
    return pc.binary_slice(pc.ascii_trim_whitespace(text).view(pa.binary()), 2, -1).view(text.type)


def _compose(text: pa.Array) -> pa.Array:
    return map_distinct(text, lambda value: unicodedata.normalize("NFC", value))
