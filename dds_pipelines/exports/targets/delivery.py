"""Delivers a finished file to a target's `send_to`, and only then ends its run as a success."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import PermanentError, Unreachable
from dds_pipelines.exports.config.destination_spec import SendTo
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.config.target_spec import FileTarget
from dds_pipelines.exports.schedule import watchlist
from dds_pipelines.exports.sources.request import Watch
from dds_pipelines.exports.targets import publications
from dds_pipelines.exports.targets.protocol import PublishContext
from dds_pipelines.runs.model import Outcome
from dds_pipelines.storage.s3 import S3Folder


class Destination(Protocol):
    """A folder on a server."""

    def probe(self) -> None:
        """Raise a DdsError unless the folder can be reached. It leaves nothing there."""

    def send(self, path: Path, name: str, watch: Watch) -> None:
        """Store the file whole or not at all. Another file of that name raises FileExistsError."""


def open_destination(project_folder: ProjectFolder, spec: SendTo) -> Destination:
    """The folder that `send_to` names. It makes no connection yet."""
    if spec.parts.scheme == "s3":
        secret = spec.secret_access_key and spec.secret_access_key.get_secret_value()
        settings = spec.model_dump(include={"endpoint_url", "region", "access_key_id"})
        return _S3(S3Folder(spec.place, secret_access_key=secret or None, **settings))
    try:
        from dds_pipelines.exports.targets.sftp import SftpFolder
    except ImportError:
        raise PermanentError(
            "SFTP needs paramiko. Install it with `pip install 'dds-pipelines[sftp]'`."
        ) from None
    return SftpFolder(project_folder, spec)


@dataclass(frozen=True)
class _S3:
    folder: S3Folder

    def probe(self) -> None:
        self.folder.probe()

    def send(self, path: Path, name: str, watch: Watch) -> None:
        self.folder.upload(path, name, overwrite=False, on_cancel=watch.on_cancel)


def deliver(job: JobConfig, outcome: Outcome, context: PublishContext) -> Outcome:
    """Send the run's file, which is in the spool folder, and record the run's success."""
    target, platform, attempt = job.target, context.platform, context.attempt
    if isinstance(target, FileTarget) and target.send_to:
        path = job.project_folder.spool / outcome.result["file"]
        name, place = outcome.result.get("name", path.name), target.send_to.place
        try:
            open_destination(job.project_folder, target.send_to).send(path, name, attempt)
        except FileExistsError:
            publications.close(platform, attempt.run)
            raise Unreachable(
                f"{place} already has another file named {name}, which stays. The next attempt "
                "exports the window under the name of its next revision."
            ) from None
        sent = f"{place}/{name}"
        result, report = {**outcome.result, "sent_to": sent}, [*outcome.report, f"Sent to: {sent}"]
        outcome = replace(outcome, result=result, report=report)
    with platform.transaction():
        watchlist.record_success(platform, job, attempt, outcome, context.clock())
        publications.close(platform, attempt.run)
    return outcome
