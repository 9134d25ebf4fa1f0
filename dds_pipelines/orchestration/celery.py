"""Runs on other machines: dagster-celery's launcher, and the worker that answers it."""

import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self
from uuid import uuid4

import dagster as dg
from dagster._grpc.types import ExecuteRunArgs
from dagster._serdes import ConfigurableClassData, serialize_value, unpack_value
from dagster_celery.config import TASK_EXECUTE_JOB_NAME
from dagster_celery.launcher import CeleryRunLauncher

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.operations.dagster_home import broker_url
from dds_pipelines.orchestration.own_runs import end_dagster_run, is_cancelled
from dds_pipelines.orchestration.patches import overrides

_QUEUE = "dagster"


@overrides()
class WorkerLauncher(CeleryRunLauncher):
    """Sends each run to a `dds worker`, through the broker in DDS_BROKER_URL."""

    @classmethod
    def config_type(cls) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config_value(cls, inst_data: ConfigurableClassData, config_value: Any) -> Self:
        launcher = cls(
            default_queue=_QUEUE, broker=broker_url(ProjectFolder.find()), inst_data=inst_data
        )
        launcher.celery.conf.update(task_ignore_result=True, worker_disable_prefetch=True)
        return launcher

    def terminate(self, run_id: str) -> bool:
        """The worker watches the run's status, so a cancel needs no message that could be lost."""
        run = self._instance.get_run_by_id(run_id)
        if run is None or run.is_finished:
            return False
        self._instance.report_run_canceling(run)
        if run.status != dg.DagsterRunStatus.STARTED:
            self._instance.report_run_canceled(run)
        return True

    @property
    def supports_check_run_worker_health(self) -> bool:
        # Celery misses a dead worker. The ledger's locks do not.
        return False


def run_worker(concurrency: int) -> None:
    """Carry out runs from the broker until the process is stopped."""
    with dg.DagsterInstance.get() as instance:
        launcher = instance.run_launcher
        assert isinstance(launcher, WorkerLauncher)

        def execute(execute_job_args_packed: Any) -> None:
            _execute(instance, unpack_value(execute_job_args_packed, ExecuteRunArgs))

        launcher.celery.task(name=TASK_EXECUTE_JOB_NAME)(execute)
        options = ["--pool=threads", f"--concurrency={concurrency}", f"--queues={_QUEUE}"]
        options += [f"--hostname=dds-{uuid4().hex[:8]}@%h", "--without-mingle", "--without-gossip"]
        launcher.celery.worker_main(["worker", "--loglevel=INFO", *options])


def _execute(instance: dg.DagsterInstance, arguments: ExecuteRunArgs) -> None:
    """Execute a run in a process of its own, since a reused one would keep old definitions."""
    run = instance.get_run_by_id(arguments.run_id)
    if run is None or run.is_finished:
        return
    # Without the launcher's instance reference, the process uses this machine's settings.
    own = serialize_value(
        ExecuteRunArgs(job_origin=arguments.job_origin, run_id=run.run_id, instance_ref=None)
    )
    command = [sys.executable, "-P", "-m", "dagster", "api", "execute_run", own]
    interrupted = False
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            if not interrupted and process.returncode is None and is_cancelled(instance, run):
                process.send_signal(signal.SIGINT)
                interrupted = True
    end_dagster_run(instance, run, f"Its process ended with code {process.returncode}.")
