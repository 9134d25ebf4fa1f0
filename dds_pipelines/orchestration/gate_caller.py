"""Who sent a request to Dagster, and whose job each of Dagster's things belongs to."""

from functools import cached_property
from typing import Any

import dagster as dg
from dagster._core.workspace.context import WorkspaceRequestContext
from starlette.requests import HTTPConnection

from dds_pipelines.orchestration.own_runs import note_pauses
from dds_pipelines.runs.dagster_names import ANY_ASSETS, LOCATION, dagster_name, stem
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.web.access import audit
from dds_pipelines.web.access.gate import client_address
from dds_pipelines.web.access.model import Account
from dds_pipelines.web.toolkit import ownership
from dds_pipelines.web.toolkit.site import Site

# Stands for what is no single job's own, or is of another code location. It is left to admins.
# What follows it is for the audit trail.
UNKNOWN = "?"


def located(name: str, location: str) -> str:
    """The name of a job, schedule, sensor or asset. Another location may use the same as ours."""
    return name if location == LOCATION else f"{UNKNOWN}{name} in {location}"


class Caller:
    """The user behind a request. Its methods take the name of a job, schedule or sensor."""

    def __init__(
        self, site: Site, request: HTTPConnection, workspace: WorkspaceRequestContext
    ) -> None:
        self._site, self._request, self.workspace = site, request, workspace
        self.account: Account = request.user

    def audit(self, action: str, subject: str, detail: str = "") -> None:
        address = client_address(self._request)
        with self._site.connection() as connection:
            audit.record(
                connection, self.account.email, address, f"Dagster: {action}", subject, detail
            )

    def note_pauses(self) -> None:
        """No sensor may be left running to tell the health view what has been stopped."""
        with self._site.connection() as connection:
            note_pauses(self.workspace.instance, self._site.project, Ledger(connection))

    def author_of(self, name: str) -> str | None:
        return self._jobs.get(stem(name), ("", None))[1]

    def title_of(self, name: str) -> str:
        if name.startswith(UNKNOWN):
            return name.removeprefix(UNKNOWN)
        title, suffix = self._jobs.get(stem(name), ("", None))[0], name.partition("__")[2]
        return f"{title} ({suffix})" if title and suffix else title or name

    def controls(self, name: str) -> bool:
        return self.account.controls(self.author_of(name))

    def name_of(self, selector: Any) -> str:
        """For an asset, a check, or one of Dagster's selectors."""
        if isinstance(selector, dg.AssetCheckKey):
            selector = selector.asset_key
        if not isinstance(selector, dg.AssetKey):
            fields = ("job_name", "schedule_name", "name")
            name = next(filter(None, (getattr(selector, field, None) for field in fields)), None)
            return located(name, selector.location_name) if name else UNKNOWN
        graph = self.workspace.asset_graph
        if not graph.has(selector):
            return UNKNOWN
        node = graph.get(selector).resolve_to_singular_repo_scoped_node()
        if (location := node.repository_handle.location_name) != LOCATION:
            return located(selector.to_user_string(), location)
        names = {stem(job) for job in node.job_names if not job.startswith(ANY_ASSETS)}
        return names.pop() if len(names) == 1 else UNKNOWN

    @cached_property
    def _jobs(self) -> dict[str, tuple[str, str | None]]:
        return {
            dagster_name(job): (f"{job.flow} {job.name}", ownership.author_of(job))
            for job in self._site.project.jobs
        }
