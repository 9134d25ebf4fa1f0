"""UniqueCurrentKey. Its format is a promise to readers, and to every row already stored."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from dds_pipelines.tabular.arrays import amend, bytes_of
from dds_pipelines.tabular.columns import ColumnType

# An index entry holds 2,700 bytes at most.
LONGEST_KEY_BYTES = 1000
# One format per value, whatever the delivery's.
_NEEDLESS = {
    "decimal": (r"^-(0)(?:\.0+)?$|\.0+$|(\.\d*[1-9])0+$", r"\1\2"),
    "timestamp": (r"( 00:00:00)?\.000000$", ""),
    "timestamptz": (r"\.000000Z$", "Z"),
}


def key_text(values: pa.Array, kind: ColumnType) -> pa.Array:
    """Format typed values as parts of a key."""
    text = values.cast(pa.string())
    return pc.replace_substring_regex(text, *_NEEDLESS[kind]) if kind in _NEEDLESS else text


def key_of_parts(parts: Sequence[pa.Array]) -> pa.Array:
    """Join the key columns with `|`, and hash a key that is too long."""
    key = pc.binary_join_element_wise(*map(_escaped, parts), "|", null_handling="replace")
    too_long = pc.greater(pc.binary_length(key), LONGEST_KEY_BYTES)
    return amend(key, too_long, lambda long: pc.binary_join_element_wise("\\#", _hashed(long), ""))


def key_of_row(columns: Mapping[str, pa.Array]) -> pa.Array:
    """Hash each whole row, for a file without a key. Column order and empty fields do not count."""
    named = [pc.binary_join_element_wise(f"\0{n}", columns[n], "\0") for n in sorted(columns)]
    return _hashed(pc.binary_join_element_wise(*named, "", null_handling="replace"))


def _escaped(text: pa.Array) -> pa.Array:
    raw = bytes_of(text).to_pybytes()
    if b"|" not in raw and b"\\" not in raw:
        return text
    return pc.replace_substring_regex(text, r"[|\\]", r"\\\0")


def _hashed(text: pa.Array) -> pa.Array:
    values = text.view(pa.binary()).to_numpy(zero_copy_only=False)
    return pa.array(list(map(xxh3_128_hexdigest, values)), pa.string())
