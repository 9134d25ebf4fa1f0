"""What the connectors of folders share."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from dds_pipelines.core.errors import BadData, Unreachable, suggest
from dds_pipelines.gateways.connector import Column, Context, Tenant
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import format_of
from dds_pipelines.sources.folders import File, state_of
from dds_pipelines.sources.table import Batch

STILL_SECONDS = 5
FILE_AND_LINE = (Column("_file"), Column("_line", "integer"))


def with_file_and_line(
    columns: Sequence[Column], batch: Batch
) -> tuple[list[Column], pa.RecordBatch]:
    """The columns and values of a batch, and after them where each row stands."""
    if taken := {column.name for column in FILE_AND_LINE} & {column.name for column in columns}:
        raise BadData(f"{batch.file} has a column {min(taken)} of its own. Unset `file_and_line`.")
    data = batch.data.append_column("_file", pa.repeat(batch.file, len(batch)))
    return [*columns, *FILE_AND_LINE], data.append_column("_line", pa.array(batch.lines))


@contextmanager
def unchanged(file: File) -> Iterator[None]:
    """Fail if the file has changed between its listing and the end of the block."""
    try:
        _await_rest(file)
        yield
    except OSError as error:
        raise Unreachable(f"Cannot read {file.path}: {error.strerror}.") from None
    if state_of(file.path) != file.state:
        raise BadData(f"{file.name} changed while it was read. Wait until it is complete.")


def _await_rest(file: File) -> None:
    """A new text file that ends within a line may be a copy that pauses, so it gets time."""
    age = time.time() - file.state[2] / 1e9 if file.state else STILL_SECONDS
    if (
        abs(age) >= STILL_SECONDS
        or file.unpack
        or file.damage
        or format_of(file.name, FileOptions())
    ):
        return
    with file.open() as stream:
        stream.seek(max(file.size - 2, 0))  # a line end has two bytes in UTF-16
        is_open = file.size and not set(stream.read(2)) & set(b"\r\n")
    if is_open:
        time.sleep(STILL_SECONDS - max(age, 0))


def tenants_of(slices: Iterable[tuple[object, object]]) -> list[Tenant]:
    """The tenants of these pairs of tenant and year, each with its years."""
    years: dict[str, set[int]] = {}
    for tenant, year in slices:
        if isinstance(tenant, str):
            years.setdefault(tenant, set()).update([year] if isinstance(year, int) else [])
    return [Tenant(key, years=sorted(years[key])) for key in sorted(years)]


def warn_of_unused_encodings(context: Context, tenants: Sequence[Tenant]) -> None:
    """A misspelt tenant's files would be read in the wrong encoding."""
    known = {name for tenant in tenants for name in (tenant.key, *tenant.aliases)}
    for name in sorted(context.spec.source.encodings.keys() - known):
        context.warn(f'`encodings` names "{name}", which is no tenant. {suggest(name, known)}')
