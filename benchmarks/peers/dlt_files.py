"""dlt's filesystem source at its fastest: Arrow batches with declared types.

Usage: dlt_files.py FOLDER DATABASE_URL WORK_FOLDER csv|parquet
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
from dlt.sources.filesystem import filesystem

folder, url, work, load_format = sys.argv[1:]
MONEY = pa.decimal128(18, 2)
TYPES = {"account": pa.string(), "day": pa.date32(), "amount": MONEY, "tax": MONEY}


@dlt.transformer(name="postings", write_disposition="replace")
def postings(files):
    options = pyarrow.csv.ConvertOptions(column_types=TYPES)
    blocks = pyarrow.csv.ReadOptions(block_size=8 * 2**20)
    for file in files:
        with file.open() as stream:
            yield from pyarrow.csv.open_csv(stream, blocks, convert_options=options)


pipeline = dlt.pipeline(
    "files", work, destination=dlt.destinations.postgres(url), dataset_name="staging"
)
pipeline.run(filesystem(folder, file_glob="*.csv") | postings, loader_file_format=load_format)
