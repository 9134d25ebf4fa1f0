"""DuckDB copies staging.ledger to Parquet, a folder per slice: URL FOLDER"""

import sys

import duckdb
from duckdb_extensions import import_extension

url, folder = sys.argv[1:]
import_extension("postgres_scanner")
database = duckdb.connect()
database.execute(f"ATTACH '{url}' AS target (TYPE postgres, READ_ONLY)")
database.execute(f"""
    COPY (FROM target.staging.ledger) TO '{folder}'
    (FORMAT parquet, PARTITION_BY ("DatenquellenID", _tenant, _fiscal_year))""")
