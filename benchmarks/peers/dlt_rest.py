"""dlt's REST source: as documented, or tuned by turning each page into Arrow.

Usage: dlt_rest.py API_URL DATABASE_URL WORK_FOLDER rows|arrow
"""

import os
import sys

os.environ |= {
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "DATA_WRITER__FILE_MAX_ITEMS": "250000",
    "LOAD__WORKERS": "2",
    "NORMALIZE__WORKERS": "2" if sys.argv[-1] == "rows" else "1",
}

import dlt
from dlt.sources.rest_api import rest_api_resources


def main(api, url, work, mode):
    endpoint = {
        "path": "postings",
        "data_selector": "data",
        "paginator": {"type": "json_link", "next_url_path": "next"},
    }
    resource = {"name": "postings", "endpoint": endpoint, "write_disposition": "replace"}
    if mode == "rows":
        money = {"data_type": "decimal", "precision": 18, "scale": 2}
        resource["columns"] = {"amount": {**money}, "tax": {**money}, "day": {"data_type": "date"}}
    (source,) = rest_api_resources({"client": {"base_url": api}, "resources": [resource]})
    if mode == "arrow":
        source.add_step(as_arrow)
    pipeline = dlt.pipeline(
        "rest", work, destination=dlt.destinations.postgres(url), dataset_name="staging"
    )
    pipeline.run(source, loader_file_format="csv")


def as_arrow(page, meta=None):
    import pyarrow as pa

    table, money = pa.Table.from_pylist(page), pa.decimal128(18, 2)
    types = {
        "amount": money,
        "tax": money,
        "day": pa.date32(),
        "entered": pa.timestamp("us", "UTC"),
    }
    return table.cast(pa.schema((f.name, types.get(f.name, f.type)) for f in table.schema))


if __name__ == "__main__":
    main(*sys.argv[1:])
