"""Chooses the format of a file target. Each is imported late, so that an export starts sooner."""

from typing import assert_never

from dds_pipelines.exports.config.target_spec import FileTarget
from dds_pipelines.exports.formats.protocol import Format


def open_format(spec: FileTarget) -> Format:
    """The format that the target's config describes."""
    match spec.format:
        case "zip":
            from dds_pipelines.exports.formats.zip import ZipFormat

            return ZipFormat(spec.preview_format)
        case "csv":
            from dds_pipelines.exports.formats.csv_layouts import BareCsvFormat

            return BareCsvFormat(spec.preview_format)
        case "xlsx":
            from dds_pipelines.exports.formats.xlsx import XlsxFormat

            return XlsxFormat()
        case "parquet":
            from dds_pipelines.exports.formats.parquet import ParquetFormat

            return ParquetFormat(spec.parquet)
        case _:
            assert_never(spec.format)
