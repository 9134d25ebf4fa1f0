"""`dds up`: starts the platform's processes, restarts one that dies, and stops them all."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError, InvalidConfig, PermanentError, UsageError, describe
from dds_pipelines.orchestration.instance import dagster_environment, write_instance_settings
from dds_pipelines.runs.dagster_names import LOCATION
from dds_pipelines.server.child import GRACE_SECONDS
from dds_pipelines.server.service import Service
from dds_pipelines.storage.cluster import short_path
from dds_pipelines.storage.file_locks import try_exclusive
from dds_pipelines.storage.ports import why_not_listen

log = logging.getLogger(__name__)

_CODE_SERVER = "code-server"
_DAEMON = "dds_pipelines.orchestration.daemon"
_START_SECONDS = 300
_RESTART_PAUSE_SECONDS = 5


class Platform:
    """The code server, the daemon and the web server of one project."""

    def __init__(self, project_folder: ProjectFolder, host: str, port: int) -> None:
        self.project_folder, self.host, self.port = project_folder, host, port
        self._dagster_home = project_folder.private_folder("dagster")
        self._code_socket = short_path(self._dagster_home)
        self._services: list[Service] = []
        self._stopping = threading.Event()

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def run(self, prepare: Callable[[], None], announce: Callable[[str], None]) -> None:
        """Run until Ctrl-C or SIGTERM, and return when every process is gone.

        `prepare` is called before the processes start, and `announce` with the URL once they have.
        """
        with self._only_platform(), _on_stop_signal(self._stopping.set):
            if reason := why_not_listen(self.host, self.port):
                raise UsageError(f"{reason} Choose another with --port or --host.")
            self.project_folder.connect().close()
            (self.project_folder.var / "url").write_text(self.url)
            prepare()
            try:
                self._start()
                if not self._stopping.is_set():
                    announce(self.url)
                while not self._stopping.wait(1):
                    self._revive()
            finally:
                self._stop()

    def _start(self) -> None:
        write_instance_settings(self.project_folder)
        workspace = self._write_workspace()
        log.info("Starting the code server, the daemon and the web server")
        code = self._add(
            _CODE_SERVER,
            *("dagster", "code-server", "start", "--socket", str(self._code_socket)),
            *("--module-name", "dds_pipelines.definitions", "--location-name", LOCATION),
            *("--working-directory", str(self._dagster_home), "--max-workers", "16"),
        )
        self._await(code, self._code_socket.exists)
        web = self._add("web", f"{__package__}.web", self.host, str(self.port), str(workspace))
        self._add("daemon", _DAEMON, "run", "--workspace", str(workspace))
        self._await(web, self._port_answers)

    def _add(self, name: str, *command: str) -> Service:
        try:
            logs = self.project_folder.logs
        except InvalidConfig:
            logs = self.project_folder.private_folder("logs")
        service = Service(
            name, command, dagster_environment(self.project_folder), logs / f"{name}.log"
        )
        self._services.append(service)
        service.start()
        return service

    def _write_workspace(self) -> Path:
        self._code_socket.unlink(missing_ok=True)
        # A socket in a closed folder, because whoever reaches the code server can run code.
        server = {"socket": str(self._code_socket), "location_name": LOCATION}
        workspace = self._dagster_home / "workspace.yaml"
        workspace.write_text(yaml.safe_dump({"load_from": [{"grpc_server": server}]}))
        return workspace

    def _await(self, service: Service, is_ready: Callable[[], bool]) -> None:
        while not is_ready() and not self._stopping.wait(0.05):
            if not service.is_running or time.monotonic() - service.started > _START_SECONDS:
                raise PermanentError(
                    f"The {service.name} process did not start. The end of {service.log}:\n"
                    + service.last_words
                )

    def _revive(self) -> None:
        try:
            if (cluster := self.project_folder.cluster) and not cluster.is_running():
                log.warning("PostgreSQL is down; starting it again")
                cluster.acquire()
        except DdsError as error:
            log.error("%s", describe(error))
            self._stopping.wait(_RESTART_PAUSE_SECONDS)
        for service in self._services:
            rested = time.monotonic() - service.started > _RESTART_PAUSE_SECONDS
            if rested and not self._is_whole(service):
                log.warning(
                    "The %s process ended; starting it again (%s)", service.name, service.log
                )
                service.finish(deadline=0)
                if service.name == _CODE_SERVER:
                    self._code_socket.unlink(missing_ok=True)
                service.start()

    def _is_whole(self, service: Service) -> bool:
        # The code server is a proxy, and goes on listening when the process behind it has died.
        is_proxy = service.name == _CODE_SERVER and self._code_socket.exists()
        return service.is_running and (not is_proxy or service.has_child("grpc"))

    def _stop(self) -> None:
        log.info("Stopping")
        deadline = time.monotonic() + GRACE_SECONDS
        for service in reversed(self._services):
            service.interrupt()
        for service in reversed(self._services):
            service.finish(deadline)
        self._code_socket.unlink(missing_ok=True)

    def _port_answers(self) -> bool:
        with suppress(OSError), socket.create_connection((self.host, self.port), timeout=1):
            return True
        return False

    @contextmanager
    def _only_platform(self) -> Iterator[None]:
        with (self.project_folder.var / "up.lock").open("a+") as lock:
            if not try_exclusive(lock):
                lock.seek(0)
                raise UsageError(f"This project is already running: {lock.read()}")
            lock.truncate(0)
            lock.write(f"{self.url}, process {os.getpid()}.")
            lock.flush()
            yield


@contextmanager
def _on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a closed terminal is no reason to stop.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
