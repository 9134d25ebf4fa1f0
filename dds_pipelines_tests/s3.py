import itertools
import logging
from functools import partial

import boto3
import pytest
from moto.server import ThreadedMotoServer

from dds_pipelines_tests.live import free_port

_numbers = itertools.count()


class Bucket:
    """A new bucket on a local server. `settings` has explicit keys, so that none are looked for."""

    def __init__(self, port):
        self.port, self.name = port, f"bucket-{next(_numbers)}"
        self.url, endpoint = f"s3://{self.name}", f"http://127.0.0.1:{port}"
        self.settings = {"endpoint_url": endpoint, "region": "us-east-1"}
        self.settings |= {"access_key_id": "local-key", "secret_access_key": "local-secret"}
        session = boto3.Session("local-key", "local-secret", region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=endpoint)
        self.client.create_bucket(Bucket=self.name)

    def files(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", ())
        read = partial(self.client.get_object, Bucket=self.name)
        return {e["Key"].removeprefix(prefix): read(Key=e["Key"])["Body"].read() for e in listed}


@pytest.fixture
def bucket():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield Bucket(port)
    server.stop()
