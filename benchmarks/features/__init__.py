"""Each feature that has no race of its own: by command, through Dagster and from the pages.

`make bench ONLY=features` times each once on a small and once on a large input.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager

from benchmarks.features import exports, gateways, importers
from benchmarks.features.trial import WAYS, Times, Trial
from benchmarks.harness import bench, scaled
from dds_pipelines_tests.s3 import bucket
from dds_pipelines_tests.sshd import sshd

SIZES = (1000, max(scaled(500_000), 2000))
_FLOWS = (exports, gateways, importers)


def main() -> None:
    times: Times = defaultdict(lambda: defaultdict(list))
    for rows in SIZES:
        with bench() as stage, ExitStack() as servers:
            trial = Trial(stage, rows, times)
            server = servers.enter_context(contextmanager(sshd.__wrapped__)(trial.root))
            store = servers.enter_context(contextmanager(bucket.__wrapped__)())
            trial.places = {"sftp": server.send_to(), "s3": {"url": store.url, **store.settings}}
            for flow in _FLOWS:
                flow.prepare(trial)
            trial.let_files_settle()
            for flow in _FLOWS:
                flow.by_command(trial)
            with trial.live():
                for flow in _FLOWS:
                    flow.while_live(trial)
                for title, path in (("The health view", "/dds/"), ("The runs", "/dds/runs")):
                    trial.page(title, path)
                trial.page("The check of all connections", "/dds/check")
    print(f"\nSeconds for {SIZES[0]:,} rows; for {SIZES[1]:,} rows\n")
    print(f"| | {' | '.join(WAYS)} |\n|---|{'---:|' * len(WAYS)}")
    for title, by_way in times.items():
        print(f"| {title} | {' | '.join('; '.join(by_way[way]) for way in WAYS)} |")
