"""One supervised process and all that it starts."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

import psutil

from dds_pipelines.core.secrets import redact

_LOG_BYTES, _LOG_COPIES = 10 * 2**20, 3


class _LogFile(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk loses the line. The default prints a traceback for each."""


@dataclass(frozen=True)
class Command:
    """A Python module with its arguments, and where it runs."""

    line: Sequence[str]
    environment: Mapping[str, str]
    folder: Path
    python: str = sys.executable
    # Where it listens, if it is a code server.
    socket: Path | None = None
    restart_pause_seconds: int = 5


class Service:
    """A Python module that runs in a process group of its own, with its output in a log file."""

    def __init__(self, name: str, command: Command, log: Path) -> None:
        self.name, self.log, self.command = name, log, command
        self._file = _LogFile(log, maxBytes=_LOG_BYTES, backupCount=_LOG_COPIES)
        self._last_lines: deque[str] = deque(maxlen=5)
        self._process: subprocess.Popen[str] | None = None
        self.started = 0.0

    def start(self) -> None:
        self.started = time.monotonic()
        self._remove_socket()
        self._process = subprocess.Popen(
            [self.command.python, "-P", "-m", f"{__package__}.child", *self.command.line],
            env=self.command.environment,
            cwd=self.command.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        threading.Thread(target=self._record, args=[self._process.stdout], daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def is_listening(self) -> bool:
        return self.command.socket is not None and self.command.socket.exists()

    @property
    def is_whole(self) -> bool:
        """A code server is a proxy, and goes on listening when the process behind it has died."""
        if self._process and self.is_running and self.is_listening:
            with suppress(psutil.Error):
                children = psutil.Process(self._process.pid).children()
                alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
                return any("grpc" in child.cmdline() for child in alive)
        return self.is_running

    @property
    def last_words(self) -> str:
        return "\n".join(self._last_lines)

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def finish(self, deadline: float) -> None:
        """Wait for its processes until the deadline, then kill those that are left."""
        while self._members() and time.monotonic() < deadline:
            time.sleep(0.05)
        self._signal(signal.SIGKILL)
        while self._members():
            time.sleep(0.01)
        if self._process and self._process.stdin:
            self._process.stdin.close()
        self._process = None
        self._remove_socket()

    def _remove_socket(self) -> None:
        if self.command.socket:
            self.command.socket.unlink(missing_ok=True)

    def _members(self) -> list[int]:
        if self._process is None:
            return []
        self._process.poll()
        members = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                in_group = os.getpgid(pid) == self._process.pid
                if in_group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    members.append(pid)
        return members

    def _signal(self, number: int) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _record(self, output: IO[str]) -> None:
        with output:
            for line in output:
                self._last_lines.append(text := redact(line.rstrip()))
                self._file.handle(logging.makeLogRecord({"msg": text}))
