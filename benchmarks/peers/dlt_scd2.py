"""dlt's `scd2` at its fastest: Arrow batches with a precomputed row hash, and two load workers.

Usage: dlt_scd2.py DELIVERY DATABASE_URL WORK_FOLDER TYPES_AS_JSON csv|parquet

A delivery is a ZIP, or a folder of CSV files that are named by their dates.
"""

import json
import os
import sys
import zipfile
from pathlib import Path

os.environ |= {
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "DATA_WRITER__FILE_MAX_ITEMS": "125000",
    "LOAD__WORKERS": "2",
}

import dlt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from xxhash import xxh3_128_hexdigest

ARROW_TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "decimal": pa.decimal128(18, 2),
    "boolean": pa.bool_(),
    "date": pa.date32(),
}
path, url, folder, types, file_format = sys.argv[1:]


def entities(file):
    columns = {name: ARROW_TYPES[kind] for name, kind in json.loads(types).items()}
    for batch in pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(block_size=16 * 2**20),
        pyarrow.csv.ParseOptions(delimiter=";"),
        pyarrow.csv.ConvertOptions(
            column_types=columns, strings_can_be_null=True, decimal_point=","
        ),
    ):
        texts = [column.cast(pa.string()) for column in batch.columns]
        rows = pc.binary_join_element_wise(*texts, "\x1f", null_handling="replace")
        hashes = map(xxh3_128_hexdigest, rows.view(pa.binary()).to_numpy(zero_copy_only=False))
        yield batch.append_column("row_hash", pa.array(list(hashes)))


def load(file, **settings):
    scd2 = {"disposition": "merge", "strategy": "scd2", "row_version_column_name": "row_hash"}
    resource = dlt.resource(entities(file), name="entities", write_disposition=scd2 | settings)
    pipeline.run(resource, loader_file_format=file_format)


# dlt insists on a password, which the server does not ask for.
url = url.replace("@", ":unused@")
# At the default work_mem, the second load does not end within minutes.
destination = dlt.destinations.postgres(f"{url}?options=-cwork_mem%3D256MB")
pipeline = dlt.pipeline("scd2", folder, destination=destination, dataset_name="register")
if Path(path).is_dir():
    for snapshot in sorted(Path(path).iterdir()):
        load(snapshot, boundary_timestamp=snapshot.stem)
else:
    with zipfile.ZipFile(path) as archive, archive.open("entities.csv") as file:
        load(file)
