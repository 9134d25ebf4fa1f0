"""Sets pyarrow up for a process that does nothing but export."""

import sys

import pyarrow as pa

from dds_pipelines.core.allocation import reuse_freed_memory
from dds_pipelines.tabular.arrays import prefer_jemalloc


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ImportError(name)


def prepare_arrow() -> None:
    """Choose the allocators and keep pyarrow from importing pandas. Call it once, early."""
    reuse_freed_memory()
    prefer_jemalloc()
    # pyarrow tries once to import pandas, which takes as long as exporting a million values.
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
