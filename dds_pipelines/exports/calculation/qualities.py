"""The quality of a calculated value: all flags of its inputs."""

from collections.abc import Sized

import numpy as np
import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.series.readings import Numbers

MOST_FLAGS = 1000
_JOINT = "|"


def merged(qualities: pa.Array | None, starts: Numbers) -> pa.Array | None:
    """The distinct flags of each stretch in one text, such as `estimated|measured`."""
    if qualities is None:
        return None
    encoded = qualities.dictionary_encode()
    require_few(encoded.dictionary)
    flags = encoded.dictionary.to_pylist()
    bits = np.array([1 << n for n in range(len(flags))], np.int64 if len(flags) < 64 else object)
    found = np.bitwise_or.reduceat(bits[np.asarray(encoded.indices)], starts)
    sets, rows = np.unique(found, return_inverse=True)

    def text(bits: int) -> str:
        parts = {part for n, f in enumerate(flags) if bits >> n & 1 for part in f.split(_JOINT)}
        return _JOINT.join(sorted(parts - {""}))

    return pa.array(list(map(text, sets.tolist())), pa.string()).take(rows)


def require_few(flags: Sized) -> None:
    """Refuse a column of free text, whose values could be neither merged nor counted."""
    if len(flags) > MOST_FLAGS:
        raise BadData(
            f"The values have over {MOST_FLAGS:,} different quality flags. "
            "Check that `quality_column` names a column of flags."
        )
