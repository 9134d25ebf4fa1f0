"""The imports of the process from which the commands fork. Nothing else may import this."""

import gc
import importlib
import os
import pkgutil

from dds_pipelines.core import waiting

os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Before the others copy it.
waiting.LOGIN_SECONDS = 4

for name in ("cli", "runs", "exports", "gateways", "importers"):
    package = importlib.import_module(f"dds_pipelines.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
for name in ("boto3", "pandera.pandas", "pyarrow.parquet", "sqlalchemy.dialects.mysql", "pymysql"):
    importlib.import_module(name)
gc.freeze()
