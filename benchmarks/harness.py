"""Times whole processes in turn, and prints how they compare."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dds_pipelines.storage.cluster import Cluster
from dds_pipelines.storage.connections import connect
from dds_pipelines.storage.file_locks import exclusive

# BENCH_SCALE=0.1 gives a quick look at a tenth of the size.
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
_ROOT = Path(__file__).parent.parent
PEERS = Path(os.environ.get("BENCH_PEERS", _ROOT / ".venv-peers"))
_PEER_REQUIREMENTS = Path(__file__).with_name("peers.txt")
_NO_TELEMETRY = {"RUNTIME__DLTHUB_TELEMETRY": "false", "DO_NOT_TRACK": "1"}

# A fresh, small process starts the command: a child's peak memory begins at its parent's.
_METER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Contender:
    name: str
    # A string is run by bash.
    command: Sequence[object] | str
    # Neither is timed. `verify` raises if the output is wrong, and may return a remark.
    prepare: Callable[[], object] = lambda: None
    verify: Callable[[], str | None] = lambda: None


@dataclass(frozen=True)
class Bench:
    """A scratch folder and a PostgreSQL server that all contenders share."""

    folder: Path
    cluster: Cluster
    port: int

    def url(self, database: str) -> str:
        return f"postgresql://dds@127.0.0.1:{self.port}/{database}"

    def new_database(self, name: str) -> str:
        with connect(self.cluster.url) as admin:
            admin.execute(f'DROP DATABASE IF EXISTS "{name}" WITH (FORCE)')
            admin.execute(f'CREATE DATABASE "{name}"')
        return self.url(name)

    def checkpoint(self) -> None:
        """So that no contender pays for the writes of the one before."""
        with connect(self.cluster.url) as admin:
            admin.execute("CHECKPOINT")
        os.sync()

    def project(self, name: str, files: dict[str, str], database_url: str) -> Path:
        root = self.folder / name
        for relative, text in (files | {".env": f"DDS_DATABASE_URL={database_url}\n"}).items():
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            (root / relative).write_text(text)
        (root / "config").mkdir(exist_ok=True)
        subprocess.run(dds(root, "runs", "list"), check=True, capture_output=True)
        return root

    def compare(
        self, title: str, contenders: Sequence[Contender], rounds: int = ROUNDS
    ) -> dict[str, float]:
        """The first contender is ours. Returns the median seconds of each."""
        samples: dict[str, list[tuple[float, float, float]]] = {c.name: [] for c in contenders}
        remarks = {}
        for _ in range(rounds):
            for contender in contenders:
                contender.prepare()
                self.checkpoint()
                samples[contender.name].append(measure(contender.command))
                remarks[contender.name] = contender.verify() or ""
        medians = {n: [*map(statistics.median, zip(*s, strict=True))] for n, s in samples.items()}
        ours = medians[contenders[0].name][0]
        title += " (one round)" * (rounds == 1)
        print(f"\n### {title}\n\n| | seconds | CPU s | peak MB | time against ours | |")
        print("|---|---:|---:|---:|---:|---|")
        for name, (wall, cpu, peak) in medians.items():
            cells = f"{wall:.2f} | {cpu:.2f} | {peak:.0f} | {wall / ours:.2f}"
            print(f"| {name} | {cells} | {remarks[name]} |", flush=True)
        return {name: figures[0] for name, figures in medians.items()}


def scaled(size: int) -> int:
    return max(round(size * SCALE), 1)


def dds(project: Path, *arguments: object) -> list[str]:
    return [str(_users_dds()), "--project", str(project), *map(str, arguments)]


def measure(command: Sequence[object] | str) -> tuple[float, float, float]:
    """Seconds, CPU seconds without the database server's, and the largest process in MB."""
    line = ["bash", "-o", "pipefail", "-c", command] if isinstance(command, str) else command
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-I", "-c", _METER, *map(str, line)],
        capture_output=True,
        text=True,
        env=os.environ | _NO_TELEMETRY,
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    cpu, peak_kilobytes = map(float, done.stdout.split())
    return seconds, cpu, peak_kilobytes / 1024


def peer_python() -> Path:
    """The Python of the peers' own environment."""
    return _environment(PEERS, _PEER_REQUIREMENTS.read_text(), "-r", _PEER_REQUIREMENTS)


@cache
def _users_dds() -> Path:
    """Installed as users install it, unless BENCH_DDS names another `dds` command.

    Beside our test tools, pandera would load hypothesis too.
    """
    if installed := os.environ.get("BENCH_DDS"):
        return Path(installed)
    pins, package = _ROOT / "constraints.txt", f"{_ROOT}[mariadb,s3,sftp]"
    wanted = pins.read_text() + (_ROOT / "setup.py").read_text()
    # A folder left by an earlier build would bring modules that are gone.
    shutil.rmtree(_ROOT / "build", ignore_errors=True)
    python = _environment(_ROOT / ".venv-bench", wanted, "-c", pins, package)
    install = ["install", "-qq", "--no-deps", "--force-reinstall", _ROOT]
    subprocess.run([python, "-m", "pip", *install], check=True)
    return python.with_name("dds")


def _environment(folder: Path, wanted: str, *requirements: object) -> Path:
    """Its Python. It is installed on first use, and again when `wanted` changes."""
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    folder.mkdir(exist_ok=True)
    with exclusive(folder / "lock"):
        if not installed.exists() or installed.read_text() != wanted:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "-qq", *requirements], check=True)
            installed.write_text(wanted)
    return python


@contextmanager
def bench() -> Iterator[Bench]:
    """Over TCP on loopback, since not every peer can use a socket."""
    from dds_pipelines_tests.live import free_port

    with tempfile.TemporaryDirectory(prefix="dds-bench-") as scratch:
        cluster, port = Cluster(Path(scratch) / "postgres"), free_port()
        cluster.acquire()
        (cluster.data / "pg_hba.conf").write_text(
            "local all all trust\nhost all all 127.0.0.1/32 trust\n"
        )
        cluster.listen("127.0.0.1", port)
        try:
            yield Bench(Path(scratch), cluster, port)
        finally:
            cluster.release()
