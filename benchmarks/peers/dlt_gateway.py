"""dlt's fastest way to mirror a table: connectorx streams Arrow, and ADBC loads Parquet.

Usage: dlt_gateway.py SOURCE_URL DATABASE_URL WORK_FOLDER
"""

import os
import sys

os.environ |= {
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "DATA_WRITER__FILE_MAX_ITEMS": "250000",
    "LOAD__WORKERS": "2",
}

import dlt
import sqlalchemy as sa
from dlt.sources.sql_database import sql_table

# dlt insists on a password, which these servers do not ask for.
source, url, work = (argument.replace("dds@", "dds:any@") for argument in sys.argv[1:])


def unbounded_as_text(query, table):
    """Otherwise connectorx drops digits of a numeric without a precision."""
    rate = sa.cast(table.c.rate, sa.Text).label("rate")
    return query.with_only_columns(*(rate if c.name == "rate" else c for c in table.c))


def text_type(kind):
    return sa.Text() if isinstance(kind, sa.Numeric) and kind.precision is None else kind


def float_type(kind):
    """connectorx reads SQLite's decimals as floats, which ADBC cannot write to a numeric."""
    return sa.Double() if isinstance(kind, sa.Numeric) else kind


options = {"backend_kwargs": {"return_type": "arrow_stream"}}
if source.startswith("postgres"):
    options |= {"query_adapter_callback": unbounded_as_text, "type_adapter_callback": text_type}
elif source.startswith("sqlite"):
    options["type_adapter_callback"] = float_type
    options["backend_kwargs"]["conn"] = "sqlite://" + source.removeprefix("sqlite:///")
engine = sa.create_engine(source.replace("postgresql:", "postgresql+psycopg2:"))
ledger = sql_table(engine, "ledger", backend="connectorx", chunk_size=100_000, **options)
pipeline = dlt.pipeline(
    "gateway", work, destination=dlt.destinations.postgres(url), dataset_name="staging"
)
pipeline.run(ledger, write_disposition="replace", loader_file_format="parquet")
