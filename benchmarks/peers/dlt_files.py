"""dlt's filesystem source, with one of its CSV readers or with one written for this file.

Usage: dlt_files.py FOLDER DATABASE_URL WORK_FOLDER pandas|duckdb|own
"""

import os
import sys

os.environ |= {
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "DATA_WRITER__FILE_MAX_ITEMS": "250000",
    "LOAD__WORKERS": "2",
}

import dlt
import pyarrow as pa
import pyarrow.csv
from dlt.sources.filesystem import filesystem, read_csv, read_csv_duckdb

folder, url, work, reader = sys.argv[1:]
MONEY = pa.decimal128(18, 2)
TYPES = {"account": pa.string(), "day": pa.date32(), "amount": MONEY, "tax": MONEY}


@dlt.transformer
def own_reader(files):
    options = pyarrow.csv.ConvertOptions(column_types=TYPES)
    blocks = pyarrow.csv.ReadOptions(block_size=8 * 2**20)
    for file in files:
        with file.open() as stream:
            yield from pyarrow.csv.open_csv(stream, blocks, convert_options=options)


pipeline = dlt.pipeline(
    "files", work, destination=dlt.destinations.postgres(url), dataset_name="staging"
)
types = {"account": "VARCHAR", "amount": "DECIMAL(18,2)", "tax": "DECIMAL(18,2)"}
readers = {
    "pandas": read_csv(dtype={"account": str}),
    "duckdb": read_csv_duckdb(chunk_size=100_000, use_pyarrow=True, dtype=types),
    "own": own_reader,
}
postings = filesystem(folder, file_glob="*.csv") | readers[reader]
load_format = "csv" if reader == "pandas" else "parquet"
pipeline.run(
    postings.with_name("postings"), write_disposition="replace", loader_file_format=load_format
)
