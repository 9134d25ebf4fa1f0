"""dlt reads each tenant's pages, with its parallel option on.

Usage: dlt_rest_tenants.py API_URL DATABASE_URL WORK_FOLDER TENANTS
"""

import sys

import dlt
from dlt.sources.helpers.rest_client import RESTClient
from dlt.sources.helpers.rest_client.paginators import JSONLinkPaginator

api, url, work, tenants = sys.argv[1:]
money = {"data_type": "decimal", "precision": 18, "scale": 2}
columns = {"amount": {**money}, "tax": {**money}, "day": {"data_type": "date"}}


def pages(tenant):
    client = RESTClient(api, paginator=JSONLinkPaginator("next"), data_selector="data")
    yield from client.paginate(f"{tenant}/postings")


resources = [
    dlt.resource(pages(n), name=f"t{n}", table_name="postings", columns=columns, parallelized=True)
    for n in range(int(tenants))
]
destination = dlt.destinations.postgres(url)
pipeline = dlt.pipeline("rest", work, destination=destination, dataset_name="staging")
pipeline.run(resources, loader_file_format="csv")
