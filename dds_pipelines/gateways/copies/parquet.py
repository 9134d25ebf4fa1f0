"""A copy as Parquet files: TABLE/dds_source=1/dds_tenant=A/dds_year=2024/data.parquet.

The folders are not named after the columns. Readers would replace the columns by types guessed
from the names, and pandas passes over a folder that starts with an underscore.
"""

import os
import re
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.core.gathering import gathered
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.copies.columns import CopiedTable
from dds_pipelines.gateways.copies.destination import CopyDestination, check, total_of
from dds_pipelines.gateways.copies.spec import ParquetCopy
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT, digest
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.storage.durable import put_in_place
from dds_pipelines.storage.s3 import S3Folder

if TYPE_CHECKING:
    import pyarrow as pa

_FILE, _DRAFT = "data.parquet", ".draft-"
_NULL = "__HIVE_DEFAULT_PARTITION__"
# The most rows and bytes.
_ROW_GROUP = 500_000, 4 * 2**20
# Each keeps a file open.
_MOST_DRAFTS = 100
_LONGEST_NAME, _SAMPLE_ROWS = 200, 4000
# What a path, Windows or a reader's pattern would take for something else.
_UNSAFE = re.compile(r'^[._]|[. ]$|[\x00-\x1f/\\:*?"<>|%=\[\]]')


class ParquetDestination(CopyDestination):
    """Parquet files in a folder or on S3."""

    holds_nan = is_thread_safe = True

    def __init__(self, spec: ParquetCopy, home: ProjectFolder) -> None:
        self._home, self._place, self._lock = home, spec.place, threading.Lock()
        self._drafts: dict[str, _Draft] = {}
        secret = spec.secret_access_key and spec.secret_access_key.get_secret_value()
        login = spec.model_dump(include={"endpoint_url", "region", "access_key_id"})
        self._folder = (
            S3Folder(spec.path, **login, secret_access_key=secret or None)
            if spec.is_on_s3
            else _LocalFolder(home.path(spec.path))
        )

    def probe(self) -> None:
        self._folder.probe()

    def prepare(self, table: CopiedTable, before: Mapping[str, str]) -> None:
        """Remove the files of a time when the table was split in another way."""
        levels = _levels(self.address(table, TenantYear(None, None)))
        self._folder.delete([name for name in self.stamps(table) if _levels(name) != levels])

    def address(self, table: CopiedTable, key: TenantYear) -> str:
        names, path = table.types, _folder_of(table)
        if TENANT in names:
            path += f"dds_tenant={_value(key.tenant)}/"
        if FISCAL_YEAR in names:
            path += f"dds_year={_NULL if key.year is None else key.year}/"
        return path + _FILE

    def stamps(self, table: CopiedTable) -> dict[str, str]:
        sizes = self._folder.sizes(_folder_of(table))
        return {name: str(size) for name, size in sizes.items() if name.endswith(f"/{_FILE}")}

    def replace(
        self,
        table: CopiedTable,
        key: TenantYear,
        batches: Iterable["pa.RecordBatch"],
        expected: Totals,
    ) -> str:
        name = self.address(table, key)
        with _explained(name), closing(self._draft(name)) as draft:
            del self._drafts[name]
            for group in gathered(batches, lambda b: (len(b), b.nbytes), *_ROW_GROUP):
                draft.write(group)
            draft.finish()
            check(_totals(draft.path, list(expected.sums)), expected)
            size = draft.path.stat().st_size
            self._folder.upload(draft.path, name)
        return str(size)

    def write_ahead(
        self, table: CopiedTable, key: TenantYear, batches: list["pa.RecordBatch"]
    ) -> bool:
        name = self.address(table, key)
        if name not in self._drafts and len(self._drafts) >= _MOST_DRAFTS:
            return False
        with _explained(name):
            self._draft(name).write(batches)
        return True

    def drop_drafts(self) -> None:
        while self._drafts:
            self._drafts.popitem()[1].close()

    def _draft(self, name: str) -> "_Draft":
        with self._lock:
            if name not in self._drafts:
                self._drafts[name] = _Draft(self._draft_path(name))
            return self._drafts[name]

    def _draft_path(self, name: str) -> Path:
        """A free name, without what a killed run has left of the slice."""
        if isinstance(self._folder, _LocalFolder):
            return self._folder.cleared(name) / f"{_DRAFT}{uuid.uuid4().hex}"
        path = self._home.private_folder("tmp") / digest([self._place, name])
        path.unlink(missing_ok=True)
        return path

    def remove(self, table: CopiedTable, key: TenantYear) -> None:
        with _explained(name := self.address(table, key)):
            self._draft_path(name)
        self._folder.delete([name])


class _Draft:
    """A slice's file while it is written, by one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._writer: Any = None

    def write(self, row_group: list["pa.RecordBatch"]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with self._lock:
            self._writer = self._writer or pq.ParquetWriter(
                self.path,
                row_group[0].schema,
                store_decimal_as_integer=True,
                use_dictionary=_repetitive(row_group[0]),
                write_batch_size=2**14,
                write_page_checksum=True,
            )
            self._writer.write_table(pa.Table.from_batches(row_group))

    def finish(self) -> None:
        if self._writer:
            self._writer.close()

    def close(self) -> None:
        """Remove the file, unless it has been put in its place."""
        with suppress(OSError):
            self.finish()
        self.path.unlink(missing_ok=True)


class _LocalFolder:
    """A folder with the methods of `S3Folder`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def probe(self) -> None:
        nearest = next(path for path in (self._root, *self._root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise Unreachable(f"{nearest} is not a folder that can be written.")

    def sizes(self, start: str) -> dict[str, int]:
        with _explained(start):
            files = (self._root / start).rglob(_FILE)
            return {path.relative_to(self._root).as_posix(): path.stat().st_size for path in files}

    def cleared(self, name: str) -> Path:
        """The file's folder, without what a killed run has left there."""
        (folder := (self._root / name).parent).mkdir(parents=True, exist_ok=True)
        for draft in folder.glob(f"{_DRAFT}*"):
            draft.unlink()
        return folder

    def upload(self, path: Path, name: str) -> None:
        put_in_place(path, self._root / name)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with _explained(name):
                (self.cleared(name) / _FILE).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self._root / parent).rmdir()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise Unreachable(f"Cannot write {error.filename or name}: {reason}.") from None


def _folder_of(table: CopiedTable) -> str:
    name = _UNSAFE.sub(lambda sign: f"%{ord(sign[0]):02X}", table.name)
    return f"{name}/dds_source={table.source_id}/"


def _value(tenant: str | None) -> str:
    """The tenant as the value in a folder's name."""
    if tenant is None:
        return _NULL
    written = quote(tenant, safe="")
    if len(written) > _LONGEST_NAME or written == _NULL or written.endswith("."):
        return digest(tenant)
    return written


def _levels(name: str) -> list[str]:
    return [level.partition("=")[0] for level in name.split("/")]


def _repetitive(batch: "pa.RecordBatch") -> list[str]:
    """The columns that gain from a dictionary. For the others it would take a third of the time."""
    sample = batch[:_SAMPLE_ROWS]
    columns = zip(sample.schema.names, sample.columns, strict=True)
    return [
        name
        for name, values in columns
        if len(getattr(values, "storage", values).unique()) <= len(sample) // 2
    ]


def _totals(path: Path, summed: list[str]) -> Totals:
    """The count and the sums of the rows, read back from the file."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    if not path.exists():
        return Totals(0, dict.fromkeys(summed, total_of(())))
    sums = dict.fromkeys(summed, total_of(()))
    with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
        for batch in file.iter_batches(columns=summed, use_threads=False) if summed else ():
            for name in summed:
                values = batch[name]
                if values.type == pa.string():
                    parts = values.to_pylist()
                elif pa.types.is_decimal(values.type) and _is_small(values):
                    parts = [pc.sum(values).as_py()]
                else:
                    wide = pa.decimal256(76, getattr(values.type, "scale", 0))
                    parts = [pc.sum(values.cast(wide)).as_py()]
                sums[name] = total_of([sums[name], *parts])
        return Totals(file.metadata.num_rows, sums)


def _is_small(decimals: "pa.Array") -> bool:
    """Whether the sum of a batch is safe in their own type, in which it would wrap around."""
    import pyarrow.compute as pc

    if decimals.type.precision <= 30:
        return True
    ends = pc.min_max(decimals).as_py().values()
    return all(not end or end.adjusted() + decimals.type.scale < 30 for end in ends)
