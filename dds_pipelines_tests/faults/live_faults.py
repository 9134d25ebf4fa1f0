"""Each fault strikes a live platform, and returns once its cause has passed."""

import errno
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.live import eventually


def kill(processes):
    assert processes, "the fault found nothing to strike"
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def postmaster(scenario):
    pid_file = scenario.project_folder.cluster.data / "postmaster.pid"
    return psutil.Process(int(pid_file.read_text().split()[0]))


def kill_workers(stage):
    kill(stage.platform.processes("spawn_main"))


def kill_code_server(stage):
    kill(stage.platform.processes("code-server"))


def kill_process_behind_code_server(stage):
    kill(stage.platform.processes("api grpc"))


def kill_daemon(stage):
    kill(stage.platform.processes("orchestration.daemon"))


def kill_web_server(stage):
    kill(stage.platform.processes("dds_pipelines.server.web"))


def kill_everything(stage):
    server = postmaster(stage.scenario)
    supervisor = psutil.Process(stage.platform.process.pid)
    victims = [supervisor, *stage.platform.processes(), server, *server.children()]
    kill(victims)
    stage.platform.stop()
    stage.platform.start()


def stop_and_start(stage):
    assert stage.platform.stop() == 0
    stage.platform.start()


def restart_postgres(stage):
    server = postmaster(stage.scenario)
    server.send_signal(stage.random.choice([signal.SIGINT, signal.SIGQUIT, signal.SIGKILL]))
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def users_location(stage):
    servers = stage.platform.processes("reports.py")
    assert servers, "the fault found nothing to strike"
    return servers


def kill_users_location(stage):
    kill(users_location(stage))


def freeze_users_location(stage):
    """Our flows must end without it."""
    servers = users_location(stage)
    for server in servers:
        server.suspend()
    try:
        eventually(lambda: not stage.scenario.states())
    finally:
        for server in servers:
            with suppress(psutil.NoSuchProcess):
                server.resume()


def fill_disk(stage):
    filler = stage.scenario.root.parent / "filler"
    with filler.open("wb", buffering=0) as file:
        until = time.monotonic() + 5
        # Again and again, since a failing run gives space back.
        while time.monotonic() < until:
            disk = os.statvfs(filler)
            try:
                os.posix_fallocate(
                    file.fileno(), filler.stat().st_size, max(disk.f_bavail * disk.f_frsize, 1)
                )
            except OSError as error:
                assert error.errno == errno.ENOSPC
                time.sleep(0.02)
    filler.unlink()


def stop_mail_server(stage):
    stage.mail.stop()
    eventually(lambda: not stage.scenario.states())
    stage.mail.start()


def start_twice(stage):
    start, end = stage.scenario.span
    commands = (
        ["export", "backfill", "meters", "--from", start, "--to", end, "--missing"],
        ["gateway", "run", "erp"],
        ["import", "run", "register"],
    )
    project = ["--project", str(stage.scenario.root), "--log-level", "error"]
    processes = [
        subprocess.Popen([*DDS, *project, *c], stdout=subprocess.DEVNULL) for c in commands
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]


def edit_config(stage):
    for name in ("exports/meters", "gateways/erp", "importers/register/layout"):
        stage.scenario.write(f"config/{name}.yaml", "half: [typed")
    time.sleep(stage.random.uniform(0.5, 6))
    stage.scenario.configure(f"edited in round {stage.scenario.round}")


FAULTS = (
    kill_workers,
    kill_users_location,
    freeze_users_location,
    kill_code_server,
    kill_process_behind_code_server,
    kill_daemon,
    kill_web_server,
    kill_everything,
    stop_and_start,
    restart_postgres,
    fill_disk,
    stop_mail_server,
    start_twice,
    edit_config,
)
