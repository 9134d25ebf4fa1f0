"""The reports of one gateway's verifications, in var/reports/."""

from datetime import datetime
from pathlib import Path

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.gateways.staging.names import digest


class StoredReports:
    """Names and removes a gateway's report files."""

    def __init__(self, project_folder: ProjectFolder, gateway_id: str) -> None:
        self._folder = project_folder.private_folder("reports")
        self._prefix = f"verify-{digest(gateway_id)[:12]}-"

    def of_run(self, run_id: int) -> Path:
        return self._folder / f"{self._prefix}{run_id}.html"

    def remove(self, before: datetime | None = None) -> None:
        # The pattern also takes in the drafts of killed runs.
        for path in self._folder.glob(f"*{self._prefix}*"):
            if before is None or path.stat().st_mtime < before.timestamp():
                path.unlink(missing_ok=True)
