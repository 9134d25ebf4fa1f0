"""Opens a table in a file of any supported format."""

from collections.abc import Collection
from pathlib import Path, PurePath
from typing import IO

from dds_pipelines.core.errors import BadData, Unreachable
from dds_pipelines.sources.csv.records import Opener
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.table import TabularFile

_FORMATS = {".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet"}


def open_table(
    source: Path | Opener,
    options: FileOptions | None = None,
    expected: Collection[str] = (),
    *,
    name: str | None = None,
    tolerant: bool = False,
) -> TabularFile:
    """Read the header. `expected` names help to find it, and replace the names that match them.

    `name` stands in messages, and its ending tells the format. For `tolerant`, see `TabularFile`.
    """
    options = options or FileOptions()
    file = name or (str(source) if isinstance(source, Path) else "The file")
    opener = opener_of(source) if isinstance(source, Path) else source
    match format_of(file, options):
        case "xlsx":
            from dds_pipelines.sources.xlsx.table import XlsxTable

            return XlsxTable(opener, file, options, expected, tolerant=tolerant)
        case "parquet":
            from dds_pipelines.sources.parquet_table import ParquetTable

            return ParquetTable(opener, file, options, expected)
        case None if (ending := PurePath(file).suffix.lower()) in (".xls", ".xlsb", ".ods"):
            raise BadData(f"{file}: {ending} workbooks are not read. Save it as .xlsx or CSV.")
    return CsvTable(opener, file, options, expected, tolerant=tolerant)


def format_of(name: str, options: FileOptions) -> str | None:
    """The stated format, or else the one that the name's ending tells. None for other endings."""
    return options.format or _FORMATS.get(PurePath(name).suffix.lower())


def opener_of(path: Path) -> Opener:
    """A function that opens the file, and raises Unreachable if it cannot."""

    def open_file() -> IO[bytes]:
        try:
            return path.open("rb")
        except OSError as error:
            raise Unreachable(f"Cannot read {path}: {error.strerror}.") from None

    return open_file
