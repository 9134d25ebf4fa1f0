"""What every file format offers."""

from collections.abc import Mapping
from datetime import datetime
from typing import IO, Any, Protocol

from dds_pipelines.exports.series.extraction import Extract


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
