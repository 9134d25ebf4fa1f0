"""dlt's way to run at night: a cursor on an indexed version column, and a merge by key.

Usage: dlt_merge.py SOURCE_URL DATABASE_URL WORK_FOLDER LOADED_VERSION
"""

import os
import sys

os.environ |= {"DATA_WRITER__DISABLE_COMPRESSION": "true", "LOAD__WORKERS": "2"}

import dlt
import sqlalchemy as sa
from dlt.sources.sql_database import sql_table

# dlt insists on a password, which these servers do not ask for.
source, url, work = (argument.replace("dds@", "dds:any@") for argument in sys.argv[1:4])
# The benchmark fills the table itself, and says up to which version it has.
cursor = dlt.sources.incremental("version", initial_value=int(sys.argv[4]), range_start="open")
engine = sa.create_engine(source.replace("postgresql:", "postgresql+psycopg2:"))
ledger = sql_table(engine, "ledger", backend="pyarrow", incremental=cursor, chunk_size=100_000)
pipeline = dlt.pipeline(
    "night", work, destination=dlt.destinations.postgres(url), dataset_name="dlt"
)
pipeline.run(ledger, write_disposition="merge", primary_key="id", loader_file_format="csv")
