"""`dds up`: starts the platform's processes, restarts one that dies, and stops them all."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import DdsError, InvalidConfig, PermanentError, UsageError, describe
from dds_pipelines.operations.dagster_home import dagster_environment, write_instance_settings
from dds_pipelines.operations.workspace import OUR_MODULE, WORKSPACE_FILE, Location, other_locations
from dds_pipelines.runs.dagster_names import LOCATION, slug
from dds_pipelines.server.child import GRACE_SECONDS
from dds_pipelines.server.service import Command, Service
from dds_pipelines.storage.cluster import short_path
from dds_pipelines.storage.file_locks import try_exclusive
from dds_pipelines.storage.ports import why_not_listen

log = logging.getLogger(__name__)

_DAEMON = "dds_pipelines.orchestration.daemon"
_START_SECONDS = 300
_RESTART_PAUSE_SECONDS = 5


class Platform:
    """The code servers, the daemon and the web server of one project."""

    def __init__(self, project_folder: ProjectFolder, host: str, port: int) -> None:
        self.project_folder, self.host, self.port = project_folder, host, port
        self._dagster_home = project_folder.private_folder("dagster")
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
        log.info("Starting the code server, the daemon and the web server")
        home, environment = self._dagster_home, dagster_environment(self.project_folder)
        ours = Location(LOCATION, ("--module-name", OUR_MODULE, "--working-directory", str(home)))
        code = self._add("code-server", _code_server(ours, Command((), environment, home)))
        servers = [{"socket": str(code.command.socket), "location_name": LOCATION}]
        servers += self._start_other_locations(environment)
        workspace = home / WORKSPACE_FILE
        workspace.write_text(yaml.safe_dump({"load_from": [{"grpc_server": s} for s in servers]}))
        self._await(code, lambda: code.is_listening)
        line = (f"{__package__}.web", self.host, str(self.port), str(workspace))
        web = self._add("web", Command(line, environment, home))
        line = (_DAEMON, "run", "--workspace", str(workspace))
        self._add("daemon", Command(line, environment, home))
        self._await(web, self._port_answers)

    def _start_other_locations(self, environment: dict[str, str]) -> Iterator[dict[str, Any]]:
        """Yields where each is served. Nothing waits for them, so none can hold ours up."""
        project_folder = self.project_folder
        locations, problems = other_locations(project_folder)
        for problem in problems:
            log.error("%s", problem)
        environment = {n: v for n, v in project_folder.dotenv.items() if v} | environment
        environment["DDS_DATABASE_URL"] = project_folder.database_url
        for location in locations:
            if location.remote:
                yield location.remote
                continue
            # As if its Python environment were activated, so that programs such as dbt are found.
            path = os.pathsep.join([str(Path(location.python).parent), *os.get_exec_path()])
            variables = environment | {"PATH": path}
            base = Command((), variables, project_folder.root, restart_pause_seconds=60)
            command = _code_server(location, base)
            self._add(f"code-server-{slug(location.name)}", command)
            yield {"socket": str(command.socket), "location_name": location.name}

    def _add(self, name: str, command: Command) -> Service:
        try:
            logs = self.project_folder.logs
        except InvalidConfig:
            logs = self.project_folder.private_folder("logs")
        service = Service(name, command, logs / f"{name}.log")
        self._services.append(service)
        service.start()
        return service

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
            rested = time.monotonic() - service.started > service.command.restart_pause_seconds
            if rested and not service.is_whole:
                log.warning(
                    "The %s process ended; starting it again (%s)", service.name, service.log
                )
                service.finish(deadline=0)
                service.start()

    def _stop(self) -> None:
        log.info("Stopping")
        deadline = time.monotonic() + GRACE_SECONDS
        for service in reversed(self._services):
            service.interrupt()
        for service in reversed(self._services):
            service.finish(deadline)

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


def _code_server(location: Location, base: Command) -> Command:
    # A socket in a closed folder, because whoever reaches a code server can run code.
    socket = short_path(Path(base.environment["DAGSTER_HOME"], slug(location.name)))
    line = ["dagster", "code-server", "start", "--socket", str(socket), "--max-workers", "16"]
    line += ("--location-name", location.name, *location.options)
    return replace(base, line=line, socket=socket, python=location.python)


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
