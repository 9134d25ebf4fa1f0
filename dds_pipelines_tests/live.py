"""A real `dds up` for tests."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from dds_pipelines_tests.conftest import DDS


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.25)
    return value


def command(root, *arguments, **options):
    """Runs `dds` as a process of its own."""
    line = [*DDS, "--project", str(root), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


class LivePlatform:
    def __init__(self, root, program):
        self.root, self.program, self.port = root, program, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = self.login = self._token = None

    def start(self):
        line = [
            *self.program,
            "--project",
            str(self.root),
            "up",
            "--port",
            str(self.port),
            "--json",
        ]
        self.process = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer
        self.login = self.login or answer["login"]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.process.stdout.close()
        return self.process.wait(60)

    def processes(self, words=""):
        """Those that it has started, and whose command line holds the words."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if words in " ".join(process.cmdline()) else []
        return found

    @contextmanager
    def reported_on_failure(self):
        try:
            yield
        except Exception:
            self._report()
            raise

    def _report(self):
        parts = [command(self.root, *call).stdout for call in (["status"], ["runs", "list"])]
        for log in sorted(self.root.glob("var/logs/*.log")):
            lines = [
                line for line in log.read_text().splitlines() if not re.search("INFO|DEBUG", line)
            ]
            parts += [f"--- {log.name}", *lines[-25:]]
        sys.stderr.write("\n".join(parts))

    @property
    def headers(self):
        """Those of the system admin that the first start created."""
        if self.login and not self._token:
            self._token = command(self.root, "user", "token", self.login["email"]).stdout.strip()
        return {"Authorization": f"Bearer {self._token}"}

    def graphql(self, query, **variables):
        body = {"query": query, "variables": variables}
        answer = httpx.post(
            f"{self.url}/graphql", json=body, headers=self.headers, timeout=60
        ).json()
        assert "errors" not in answer, answer
        return answer["data"]


@contextmanager
def live_platform(root, program=DDS):
    platform = LivePlatform(root, program)
    try:
        platform.start()
        with platform.reported_on_failure():
            yield platform
    finally:
        if platform.process.poll() is None:
            platform.stop()
