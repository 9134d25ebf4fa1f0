"""What every file format offers."""

from collections.abc import Mapping
from datetime import datetime
from typing import IO, Any, Protocol

import pyarrow as pa

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.tabular.arrays import bytes_of, keep, mask_of


class DoesNotFit(PermanentError):
    """The format cannot hold the export without changing it."""

    shows_data = True


class Format(Protocol):
    """Writes one window as one file. It knows nothing of where the file goes."""

    @property
    def extension(self) -> str:
        """The ending of the file's name, with its dot."""

    def write(
        self, file: IO[bytes], extract: Extract, now: datetime, about: Mapping[str, Any]
    ) -> None:
        """Write the window to a seekable file, in one whole pass over `extract.tiles()`.

        `about` describes the run, for a format that has room for it.
        """


def numbers_of(tile: Readings, holder: str) -> pa.Array:
    """The values for a format with typed numbers, with null where one is empty or NaN."""
    if b"f" in bytes_of(tile.values).to_pybytes():
        raise DoesNotFit(f"{holder} cannot hold an infinite value. Use the format csv.")
    return keep(tile.values, mask_of(tile.is_number()))
