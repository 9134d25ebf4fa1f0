"""`python -m benchmarks [NAME...]`: run it on an idle machine."""

import platform
import subprocess
import sys
from importlib import import_module

import psutil

from benchmarks.harness import ROUNDS, SCALE, peer_python
from dds_pipelines import __version__

NAMES = (
    "gateways",
    "nightly",
    "verify",
    "connectors",
    "copies",
    "importers",
    "exports",
    "features",
    "platform",
)

listing = subprocess.check_output([peer_python(), "-m", "pip", "freeze"], text=True).split()
peers = [
    entry for entry in listing if entry.startswith(("dlt=", "duckdb=", "connectorx=", "reladiff="))
]
print(f"dds-pipelines {__version__}, Python {platform.python_version()}, {', '.join(peers)}")
print(f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB")
print(f"Medians of {ROUNDS} rounds at scale {SCALE:g}")
for name in sys.argv[1:] or NAMES:
    import_module(f"benchmarks.{name}").main()
